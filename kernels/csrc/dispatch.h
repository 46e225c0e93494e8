// Chooses, at run time, which compilation of a kernel family's body is called.
#pragma once

namespace weighbridge {

// Ordered so that the last one a CPU supports is its fastest.
enum class InstructionSet { baseline, avx2, avx512, neon };

inline constexpr InstructionSet kInstructionSets[] = {
    InstructionSet::baseline, InstructionSet::avx2, InstructionSet::avx512, InstructionSet::neon};

const char* name_of(InstructionSet set);
bool is_supported(InstructionSet set);
InstructionSet active_instruction_set();
void activate(InstructionSet supported_set);

// A table is a struct of function pointers. Each compilation of a body specialises this once.
template <class Table, InstructionSet>
Table compiled_table();

template <class Table>
Table active_table() {
  switch (active_instruction_set()) {
#if defined(__x86_64__)
    case InstructionSet::avx2:
      return compiled_table<Table, InstructionSet::avx2>();
    case InstructionSet::avx512:
      return compiled_table<Table, InstructionSet::avx512>();
#elif defined(__aarch64__)
    case InstructionSet::neon:
      return compiled_table<Table, InstructionSet::neon>();
#endif
    default:
      return compiled_table<Table, InstructionSet::baseline>();
  }
}

}  // namespace weighbridge

#include "dispatch.h"

#include <atomic>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace weighbridge {
namespace {

#if defined(__x86_64__)
// Older Clang's __builtin_cpu_supports does not know this feature.
bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

InstructionSet fastest_supported() {
  InstructionSet fastest = InstructionSet::baseline;
  for (InstructionSet set : kInstructionSets) {
    if (is_supported(set)) fastest = set;
  }
  return fastest;
}

std::atomic<InstructionSet> active{fastest_supported()};

}  // namespace

const char* name_of(InstructionSet set) {
  constexpr const char* names[] = {"baseline", "avx2", "avx512", "neon"};
  return names[static_cast<int>(set)];
}

bool is_supported(InstructionSet set) {
#if defined(__x86_64__)
  __builtin_cpu_init();  // we may be called from a static initialiser
  if (set == InstructionSet::avx2) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  }
  if (set == InstructionSet::avx512) {
    return is_supported(InstructionSet::avx2) && __builtin_cpu_supports("avx512f") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
  }
#elif defined(__aarch64__)
  if (set == InstructionSet::neon) return true;
#endif
  return set == InstructionSet::baseline;
}

InstructionSet active_instruction_set() { return active.load(); }

void activate(InstructionSet supported_set) { active.store(supported_set); }

}  // namespace weighbridge

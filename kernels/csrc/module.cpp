#include <nanobind/stl/string.h>

#include "arguments.h"

namespace weighbridge {
namespace {

nb::list instruction_sets() {
  nb::list names;
  for (InstructionSet set : kInstructionSets) {
    if (is_supported(set)) names.append(name_of(set));
  }
  return names;
}

void use_instruction_set(const std::string& name) {
  for (InstructionSet set : kInstructionSets) {
    if (name == name_of(set) && is_supported(set)) return activate(set);
  }
  const std::string choices = nb::repr(instruction_sets()).c_str();
  throw nb::value_error(("this CPU runs " + choices + ", not '" + name + "'").c_str());
}

}  // namespace
}  // namespace weighbridge

NB_MODULE(_native, module) {
  using namespace weighbridge;
  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", [] { return name_of(active_instruction_set()); });
  module.def("use_instruction_set", use_instruction_set, nb::arg("name"));
  Family::bind_all(module);
}

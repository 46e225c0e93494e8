"""Groups any model's weights into modules, each of which is packed whole or not at all."""

import re
from dataclasses import dataclass

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.views import Transposed, matrices_of
from weighbridge.families.catalog import family_of
from weighbridge.families.experts import DOWN, GATE_UP, are_transposed, expert_stack_of
from weighbridge.families.roles import Role, module_of, role_of
from weighbridge.formats.layouts.amx.parameters import EXPERT_PARAMETERS
from weighbridge.storage.storable import storable

_DOWN_NAMES = {GATE_UP: DOWN, EXPERT_PARAMETERS[GATE_UP]: EXPERT_PARAMETERS[DOWN]}
_STACKED = re.compile(rf"(?P<layer>.*)\.(?P<part>{'|'.join(_DOWN_NAMES)})(?P<end>(\.weight)?)")
_PACKED_ROLES = (Role.LINEAR, Role.HEAD, Role.ROUTER)


@storable
@dataclass(frozen=True)
class Weight:
    tensor: Tensor
    is_transposed: bool = False
    """It is stored [in, out], so its last two axes must change places."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape in which the kernels take it."""
        *experts, rows, cols = self.tensor.shape
        return (*experts, cols, rows) if self.is_transposed else self.tensor.shape

    @property
    def bias_names(self) -> tuple[str, str]:
        return f"{module_of(self.tensor.name)}.bias", f"{self.tensor.name}_bias"

    def matrices(self, values: Tensor) -> list[Tensor]:
        """Returns each expert's matrix as [out, in], given its tensor or a view of that."""
        return [Transposed(m) if self.is_transposed else m for m in matrices_of(values)]


def find_modules(source: Checkpoint) -> dict[str, list[Weight]]:
    """Returns each module's weights. A layer's experts are one module."""
    modules: dict[str, list[Weight]] = {}
    has_conv1d = family_of(source).has_conv1d
    for tensor in source.tensors.values():
        if stacks := _stacked_experts(source, tensor):
            modules |= stacks
        elif (role := role_of(tensor)) in _PACKED_ROLES:
            name = expert_stack_of(tensor.name) or module_of(tensor.name)
            modules.setdefault(name, []).append(Weight(tensor, has_conv1d and role is Role.LINEAR))
    return modules


def _stacked_experts(source: Checkpoint, gate_up: Tensor) -> dict[str, list[Weight]]:
    """Families differ in which way round they store stacks. Only one way fits both shapes."""
    if not (name := _STACKED.fullmatch(gate_up.name)):
        return {}
    down = source.tensors.get(f"{name['layer']}.{_DOWN_NAMES[name['part']]}{name['end']}")
    if not down or not all(t.is_float and 0 not in t.shape for t in (gate_up, down)):
        return {}
    if (is_transposed := are_transposed(gate_up, down)) is None:
        return {}
    return {name["layer"]: [Weight(gate_up, is_transposed), Weight(down, is_transposed)]}

"""Which of any model's tensors are the weights of one module, and which way round they lie."""

import re
from dataclasses import dataclass, field

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.views import Transposed, matrices_of
from weighbridge.families.catalog import family_of
from weighbridge.families.experts import are_transposed, expert_stack_of
from weighbridge.families.roles import Role, module_of, role_of
from weighbridge.storage.storable import storable

_STACKED = re.compile(r"(?P<layer>.*)\.(?P<part>gate_up_proj|w13_weight)(?P<end>(\.weight)?)")
_DOWN_NAMES = {"gate_up_proj": "down_proj", "w13_weight": "w2_weight"}
_PACKED_ROLES = (Role.LINEAR, Role.HEAD, Role.ROUTER)


@storable
@dataclass(frozen=True)
class Weight:
    tensor: Tensor
    is_transposed: bool = False
    """Whether it is stored [in, out], so that its last two dimensions must change places."""

    @property
    def shape(self) -> tuple[int, ...]:
        """As the kernels take it."""
        *experts, rows, cols = self.tensor.shape
        return (*experts, cols, rows) if self.is_transposed else self.tensor.shape

    @property
    def bias_names(self) -> tuple[str, str]:
        return f"{module_of(self.tensor.name)}.bias", f"{self.tensor.name}_bias"

    def matrices(self, values: Tensor) -> list[Tensor]:
        """Of `values`, which is a view of its tensor."""
        return [Transposed(m) if self.is_transposed else m for m in matrices_of(values)]


@dataclass
class Module:
    """Its weights are packed all together or not at all. A layer's experts are one module."""

    name: str
    weights: list[Weight] = field(default_factory=list)


def find_modules(source: Checkpoint) -> list[Module]:
    modules: dict[str, Module] = {}
    has_conv1d = family_of(source).has_conv1d
    for tensor in source.tensors.values():
        if module := _stacked_experts(source, tensor):
            modules[module.name] = module
        elif (role := role_of(tensor)) in _PACKED_ROLES and len(tensor.shape) == 2:
            name = expert_stack_of(tensor.name) or module_of(tensor.name)
            weight = Weight(tensor, has_conv1d and role is Role.LINEAR)
            modules.setdefault(name, Module(name)).weights.append(weight)
    return list(modules.values())


def _stacked_experts(source: Checkpoint, gate_up: Tensor) -> Module | None:
    """Families differ in which way round they store these. Only one way fits both shapes."""
    name = _STACKED.fullmatch(gate_up.name)
    down = name and source.tensors.get(f"{name['layer']}.{_DOWN_NAMES[name['part']]}{name['end']}")
    if not (name and down):
        return None
    if not all(t.is_float and len(t.shape) == 3 and 0 not in t.shape for t in (gate_up, down)):
        return None
    if (is_transposed := are_transposed(gate_up, down)) is None:
        return None
    return Module(name["layer"], [Weight(gate_up, is_transposed), Weight(down, is_transposed)])

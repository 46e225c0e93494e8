"""What the layouts share whose loaders put quantized layers in the place of a model's own."""

from collections.abc import Sequence

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.views import Transposed
from weighbridge.families.roles import Role, is_conv1d, module_of, roles_of
from weighbridge.formats.layouts.exclusions import all_but
from weighbridge.formats.layouts.layout import Declares


def as_in_class(stored: Checkpoint, weight: Tensor) -> Tensor:
    """A quantized layer is always [out, in], even where the layer that it replaces is not."""
    return Transposed(weight) if is_conv1d(stored, weight.name) else weight


def linear_layers_but(stored: Checkpoint, listed: Sequence[str]) -> Declares:
    """Loaders leave heads, routers and towers alone with no need for a list."""
    spared = {
        module_of(name)
        for name, role in roles_of(stored).items()
        if role is not Role.LINEAR and len(stored.tensors[name].shape) == 2
        if f"{name}.absmax" not in stored.tensors
    }
    is_unlisted = all_but(listed)
    return lambda names: spared.isdisjoint(names) and is_unlisted(names)

"""Progress within a model's passes, any of which may take minutes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from weighbridge.runner.forward import body_and_layers
from weighbridge.runner.models import Model


@contextmanager
def layer_by_layer(model: Model, passes: int, advance: Callable[[float], None]) -> Iterator[None]:
    """Tells `advance` of shares that add up to 1, even if the model runs more or fewer times."""
    layers = body_and_layers(model.module)[1]
    left = total = passes * len(layers)

    def count(*_: object) -> None:
        nonlocal left
        if left:
            left -= 1
            advance(1 / total)

    hooks = [layer.register_forward_hook(count) for layer in layers]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
    advance(left / total)

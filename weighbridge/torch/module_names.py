"""Matches a checkpoint's names with a module's, whose fused layers stand for several."""

import re
from collections.abc import Collection

from torch import nn

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.families.fusion import FUSIONS


def _sources_of(name: str) -> list[str]:
    """Returns the names in a checkpoint that fill a module's tensor, if its own is not there."""
    *parents, layer, parameter = ["", *name.split(".")]
    if parameter in ("qweight", "qweight_type"):
        parameter = "weight"
    # vLLM's models load fused layers under their members' names, and join them themselves.
    layers = FUSIONS.get(layer, ("to_out.0",) if layer == "to_out" else (layer,))
    return [".".join([*parents, part, parameter]).lstrip(".") for part in layers]


class ModuleNames:
    def __init__(self, module: nn.Module, stored: Collection[str]) -> None:
        self._stored = stored
        self._parameters = dict(module.named_parameters(remove_duplicate=False))
        self._sources: dict[str, list[str]] = {}
        self.yielded: dict[str, str] = {}
        """This gives the module's name for each stored name that it takes."""

        self.packed: set[str] = set()
        """The layers of these stored names have a `qweight`."""

        for name in [*self._parameters, *dict(module.named_buffers(remove_duplicate=False))]:
            plain = re.sub(r"\.qweight(_type)?$", ".weight", name)
            sources = self._sources[name] = [plain] if plain in stored else _sources_of(name)
            for source in sources:
                self.yielded[source] = source if len(sources) > 1 else plain
                if name.endswith(".qweight"):
                    self.packed.add(source)

    def require_match(self, uri: str) -> None:
        """A parameter that is tied to another is filled with it."""
        filled = {
            id(parameter)
            for name, parameter in self._parameters.items()
            if all(source in self._stored for source in self._sources[name])
        }
        unfilled = [name for name, value in self._parameters.items() if id(value) not in filled]
        unused = [name for name in self._stored if name not in self.yielded]
        for code, names, problem in (
            (ErrorCode.UNUSED_TENSOR, unused, "tensors that the module has no place for"),
            (ErrorCode.MISSING_TENSOR, unfilled, "nothing for some of the module's parameters"),
        ):
            if names:
                raise RequestError(
                    code,
                    f"{uri} holds {problem} ({len(names)}, such as {names[0]}); check the "
                    "module's config and `prefix`, or pass `strict=False`",
                )

"""What every layout inside a state dict offers, to the sources that read it and the targets."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.checkpoint import FormatRules
from weighbridge.formats.layouts.exclusions import Exclusions
from weighbridge.formats.schemes.scheme import Scheme
from weighbridge.storage.files import File
from weighbridge.storage.storable import storable
from weighbridge.writing.blueprint import SmallFiles
from weighbridge.writing.stored import StoredTensor, store_plain
from weighbridge_kernels.dtypes import DType

S_contra = TypeVar("S_contra", bound=Scheme, contravariant=True)
S_co = TypeVar("S_co", bound=Scheme, covariant=True)

Declares = Callable[[Sequence[str]], bool]
"""Says whether a config calls a module quantized, given all the names that loaders know it by."""


@dataclass(frozen=True)
class Outline(Generic[S_co]):
    """An outline says what a quantizing target will write, apart from its layout."""

    source: Checkpoint
    schemes: Sequence[tuple[S_co, list[Tensor]]]
    """Each scheme has its weights. Only compressed-tensors declares more than one."""
    weights: list[Tensor]
    """These are quantized."""
    exclusions: Exclusions

    @property
    def scheme(self) -> S_co:
        return self.schemes[0][0]


@storable
class Layout(Protocol):
    """A layout stores schemes' parts under a runtime's names, and declares them in the config."""

    method: str
    """A config's `quant_method` and a checkpoint's `format` name the layout so."""
    rules: FormatRules = FormatRules("none")
    markers: tuple[str, ...] = ()
    """Names that end so tell of the layout where there is no config."""
    targets_classes: bool = False
    """The config picks modules by their class, so those that are not linear need no exclusion."""

    def is_named_by(self, declared: Config) -> bool:
        return self.method == named_method(declared)

    def declared_beside(self, stored: Checkpoint, files: Mapping[str, File]) -> Config | None:
        """Returns the layout's config from a file of its own, for a config.json that has none."""
        return None

    def read(self, stored: Checkpoint, declared: Config) -> Iterable[Tensor]:
        """Returns all tensors, with each weight joined from its parts."""

    def declares(self, stored: Checkpoint, declared: Config) -> Declares | None:
        """Returns None if the config does not say which modules are quantized."""
        return None


class WritableLayout(Layout, Protocol[S_contra]):
    name: str
    """A request names the layout so."""
    quantizes_head: bool = False

    def store(
        self, weight: Tensor, group: Sequence[Tensor], scheme: S_contra
    ) -> list[StoredTensor]:
        """Returns all tensors of one layer. `group` is its fused group."""

    def store_kept(self, tensor: Tensor, dtype: DType) -> list[StoredTensor]:
        """Returns what stands for a tensor that is not quantized."""
        return store_plain(tensor, dtype)

    def store_beside(self, tensor: Tensor, scheme: S_contra) -> list[StoredTensor]:
        """Returns what goes with any tensor of the source, quantized or not."""
        return []

    def declare(self, outline: Outline[S_contra]) -> Config:
        """Returns the `quantization_config`."""

    def settings(self, source: Checkpoint) -> Config:
        """Returns what the config has to say of the storage outside of `quantization_config`."""
        return {}

    def small_files(self, declared: Config) -> SmallFiles:
        return {}


def named_method(declared: Config) -> str:
    return str(declared.get("quant_method") or declared.get("layout") or "").lower()

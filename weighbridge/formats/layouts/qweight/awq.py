"""The `gemm` layout of AutoAWQ."""

from collections.abc import Iterable, Mapping

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.refusals import listed_modules, unsupported
from weighbridge.checkpoint.views import Transposed
from weighbridge.formats.layouts.layout import Declares, Layout
from weighbridge.formats.layouts.parts import Parts, refuse_leftover_config
from weighbridge.formats.layouts.qweight.parts import (
    checked_zeros,
    matrix,
    modules_of,
    read_scheme,
    side_config,
)
from weighbridge.formats.layouts.replaced_layers import as_in_class, linear_layers_but
from weighbridge.formats.schemes.integers.codes import (
    WORD,
    PackedDown,
)
from weighbridge.formats.schemes.scheme import Part, WrongPartError
from weighbridge.storage.files import File

# AWQ's word holds the rows 0, 2, 4, 6, 1, 3, 5 and 7, from its lowest bits.
_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


class Awq(Layout):
    method = "awq"

    def declared_beside(self, stored: Checkpoint, files: Mapping[str, File]) -> Config | None:
        return side_config(stored, files.get("quant_config.json"), self.method)

    def read(self, stored: Checkpoint, declared: Config) -> Iterable[Tensor]:
        refuse_leftover_config(stored, "AWQ")
        version = str(declared.get("version") or declared.get("format") or "gemm").lower()
        if version != "gemm" or str(declared.get("backend")).lower() == "llm-awq":
            raise unsupported(stored, f"holds AWQ weights rearranged for a kernel ({version})")
        settings = {"bits": declared.get("w_bit"), "group_size": declared.get("q_group_size")}
        parts, scheme = Parts(stored), read_scheme(stored, settings | declared, (4,))
        for module in modules_of(stored):
            words = stored.tensors[f"{module}.qweight"]
            scales = matrix(parts.take(module, "scales"))
            shape = scales.cols, matrix(words, WORD).rows
            if 8 * words.cols != shape[0]:
                raise WrongPartError(words, f"{[shape[1], shape[0] // 8]}, as AWQ packs it")
            codes = PackedDown(Transposed(words), shape, 4, _PLACES)
            zeros = checked_zeros(parts.take(module, "qzeros"), scales, codes, scheme)
            found: dict[Part, Tensor] = {
                "codes": codes,
                "scales": Transposed(scales),
                "zeros": PackedDown(Transposed(zeros), (scales.cols, scales.rows), 4, _PLACES),
            }
            parts.put(words, as_in_class(stored, scheme.decode(f"{module}.weight", found, None)))
        return parts.tensors()

    def declares(self, stored: Checkpoint, declared: Config) -> Declares:
        listed = listed_modules(stored, declared, "modules_to_not_convert")
        return linear_layers_but(stored, listed)

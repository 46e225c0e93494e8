"""Cuts DeepSeek's `kv_b_proj` into `w_kc` and `w_vc`, which have a matrix for each head."""

from collections.abc import Sequence

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint, Tensor
from weighbridge.checkpoint.views import RowRange, Transposed, stacked
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError

KV_B_PROJ = ".kv_b_proj.weight"
_SIZE_KEYS = ("num_attention_heads", "qk_nope_head_dim", "v_head_dim")


def derived_names(kv_b_proj: str) -> list[str]:
    return [f"{kv_b_proj.removesuffix(KV_B_PROJ)}.{name}" for name in ("w_kc", "w_vc")]


def derive(source: Checkpoint, kv_b_proj: Tensor) -> list[list[Tensor]]:
    """Returns the matrices of `w_kc`, [rank, key size], and of `w_vc`, [value size, rank]."""
    match [source.setting(key) for key in _SIZE_KEYS]:
        case [int(heads), int(keys), int(values)] if (
            min(heads, keys, values) > 0 and heads * (keys + values) == kv_b_proj.rows
        ):
            starts = range(0, kv_b_proj.rows, keys + values)
        case _:
            raise CheckpointError(
                ErrorCode.INVALID_CONFIG,
                f"{kv_b_proj.name} has {kv_b_proj.rows} rows, and cannot be cut into w_kc and w_vc "
                f"by {', '.join(_SIZE_KEYS)}; give the model's {CONFIG_NAME}, or `config_from`",
            )

    def rows(first: int, count: int) -> Tensor:
        return RowRange(kv_b_proj.name, (count, kv_b_proj.cols), kv_b_proj, first)

    return [
        [Transposed(rows(start, keys)) for start in starts],
        [rows(start + keys, values) for start in starts],
    ]


def rebuild(kv_b_proj: Tensor, w_kc: Sequence[Tensor], w_vc: Sequence[Tensor]) -> Tensor:
    """Raises ValueError if `w_kc` and `w_vc` do not make the shape of `kv_b_proj`."""
    heads = [part for k, v in zip(w_kc, w_vc, strict=True) for part in (Transposed(k), v)]
    return stacked(kv_b_proj.name, kv_b_proj.shape, heads)

"""Reads `adapter_config.json`, and refuses what is more than a LoRA that can be merged."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Annotated, Any, Literal

from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from weighbridge.checkpoint.json_files import read_json_object
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.families.expressions import match_expressions
from weighbridge.storage.files import File

SETTINGS_NAME = "adapter_config.json"

# These bear only on training, or on what the adapter's tensors show by themselves.
_WITHOUT_EFFECT = """
    auto_mapping revision inference_mode lora_dropout bias layers_pattern megatron_config
    megatron_core eva_config qalora_group_size lora_bias runtime_config merge_weights unsloth_fixed
    target_modules_to_tie modules_to_tie lora_dtype lorap_lr_ratio lorap_emb_lr loftq_config
    corda_config astra_config lora_ga_config
"""
_KEEPS_BASE = (True, False, None, "gaussian", "eva", "orthogonal")

Rank = Annotated[int, Field(gt=0)]


class Settings(BaseModel):
    """The defaults are PEFT's."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: Literal["LORA"]
    peft_version: str | None = None
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    r: Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str | None = True
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    def is_at_least(self, version: str) -> bool | None:
        try:
            return Version(str(self.peft_version)).release >= Version(version).release
        except InvalidVersion:
            return None


def unusable(uri: str, problem: str) -> CheckpointError:
    return CheckpointError(ErrorCode.INVALID_ADAPTER, f"adapter: {uri} {problem}")


def read_settings(file: File) -> Settings:
    written = {key: value for key, value in read_json_object(file).items() if value is not None}
    by_hand = "merge it with PEFT if that can, and give the result as `source`"
    if written.get("peft_type", "LORA") != "LORA":
        raise unusable(file.uri, f"describes {str(written['peft_type'])[:40]}, not LoRA; {by_hand}")
    try:
        settings = Settings.model_validate(written)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"has a wrong `{first['loc'][0]}` ({first['msg']}); save the adapter again"
        raise unusable(file.uri, problem) from None
    if settings.init_lora_weights not in _KEEPS_BASE:
        raise unusable(
            file.uri,
            f"began with {str(settings.init_lora_weights)[:40]!r}, which may alter the base model; "
            "save it with PEFT's `path_initial_model_for_weight_conversion` or, if `source` is "
            "the base as it was trained on, set `init_lora_weights` to true",
        )
    harmless = _WITHOUT_EFFECT.split()
    for key, value in (settings.model_extra or {}).items():
        if value and key not in harmless:
            raise unusable(
                file.uri,
                f"sets `{key[:80]}`, a variant that cannot be merged here; {by_hand}, or delete "
                "the setting if it bore only on training",
            )
    return settings


def ranks_and_scales(
    uri: str, settings: Settings, names: Sequence[str]
) -> dict[str, tuple[int, float]]:
    """Returns the rank of each module or parameter, and what multiplies its product."""
    by_pattern = partial(_first_matches, uri, names)
    ranks, alphas = by_pattern(settings.rank_pattern), by_pattern(settings.alpha_pattern)
    found = {}
    for name in names:
        rank, alpha = ranks.get(name, settings.r), alphas.get(name, settings.lora_alpha)
        found[name] = rank, alpha / (math.sqrt(rank) if settings.use_rslora else rank)
    return found


def _first_matches(
    uri: str, names: Sequence[str], patterns: dict[str, Any] | None
) -> dict[str, Any]:
    """A pattern matches the end of a name, from its start or from a dot."""
    values = {rf"re:(.*\.)?({pattern})$": value for pattern, value in (patterns or {}).items()}
    matched = _matches(uri, list(values), names)
    return {name: values[pattern] for pattern in reversed(values) for name in matched[pattern]}


def matching(uri: str, patterns: list[str] | str | None, modules: Collection[str]) -> set[str]:
    """A list holds the endings of names, and a string is an expression for a whole name."""
    if not isinstance(patterns, str):
        return {module for module in modules if ends_in_any(module, patterns)}
    if patterns == "all-linear":
        return set(modules)
    return set(*_matches(uri, [f"re:(?:{patterns})$"], list(modules)).values())


def _matches(uri: str, patterns: Sequence[str], names: Sequence[str]) -> dict[str, set[str]]:
    return match_expressions(
        patterns, names, lambda problem: unusable(uri, f"has an unusable pattern: {problem}")
    )


def ends_in_any(name: str, endings: Sequence[str] | None) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings or ())

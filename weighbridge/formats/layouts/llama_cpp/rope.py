"""Rebuilds rotary settings as `rope_theta` and `rope_scaling`, which every runtime reads."""

import math

import numpy as np

from weighbridge.checkpoint import Config
from weighbridge.formats.containers.gguf.metadata import short_float
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge_kernels.dtypes import F32, Array

TABLES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_YARN_OPTIONS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
}


def rope_config(facts: Facts, rotated: int, usual_theta: float = 10000.0) -> Config:
    """`rotated` is how many of a head's dimensions turn."""
    metadata = facts.metadata
    if metadata.count("rope.dimension_count", rotated) != rotated:
        facts.unsettled.append("transformers cannot rotate part of a head in this family")
    theta = metadata.number("rope.freq_base", None) or facts.infer("rope_theta", usual_theta)
    # Files from before 2024 have `rope.scale_linear`.
    factor = metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 0))
    kind = metadata.text("rope.scaling.type", "linear" if factor not in (0, 1) else "none")
    metadata.ignore("rope.scaling.finetuned")
    divisors, long, short = (_table(facts, name, rotated) for name in TABLES)
    scaling: Config | None = None
    if long is not None and short is not None and divisors is None and kind in ("none", "longrope"):
        scaling = _longrope(facts, long, short)
    elif long is not None or short is not None or (divisors is not None and kind != "none"):
        facts.unsettled.append("its tables of rope factors match no kind of rope scaling")
    elif divisors is not None:
        scaling = _llama3(facts, divisors, theta) or _any_divisors(facts, divisors)
    elif kind == "linear" and factor:
        scaling = {"rope_type": "linear", "factor": float(factor)}
    elif kind == "yarn" and factor:
        scaling = _yarn(facts, float(factor))
    elif kind == "none":
        facts.infer("rope_scaling", None, "none is stored, though `dynamic` would leave no trace")
    else:
        facts.unsettled.append(f"it lacks the factors of its {kind!r} rope scaling")
    return {"rope_theta": float(theta), "rope_scaling": scaling}


def as_rope_parameters(config: Config, **more: object) -> Config:
    """Returns the config with its rotary settings in one place, as newer families want them."""
    rest = {key: value for key, value in config.items() if not key.startswith(("rope_t", "rope_s"))}
    scaling = config["rope_scaling"] or {"rope_type": "default"}
    return rest | {"rope_parameters": {**scaling, "rope_theta": config["rope_theta"], **more}}


def with_scaled_queries(facts: Facts, config: Config, **more: object) -> Config:
    """Mistral's newer models scale their queries up with the position."""
    beta = facts.metadata.number("attention.temperature_scale", None)
    more["llama_4_scaling_beta"] = (
        facts.infer("llama_4_scaling_beta", 0.1) if beta is None else beta
    )
    facts.metadata.ignore("attention.temperature_length")
    more["original_max_position_embeddings"] = original_context(facts)
    return as_rope_parameters(config, **more)


def sections_of(facts: Facts) -> list[int]:
    """Returns how many of a head's pairs turn with time, with height and with width."""
    return [int(size) for size in facts.metadata.numbers("rope.dimension_sections", 4)[:3]]


def original_context(facts: Facts) -> int:
    context = facts.metadata.count("context_length")
    length: int = facts.metadata.count("rope.scaling.original_context_length", context)
    return length


def _table(facts: Facts, name: str, rotated: int) -> Array | None:
    tensor = facts.tables.pop(name, None)
    if tensor is None:
        return None
    if tensor.is_float and tensor.shape == (rotated // 2,) and rotated > 1:
        values = tensor.read(dtype=F32).reshape(-1)
        if (np.isfinite(values) & (values > 0)).all():
            return values
    facts.unsettled.append(f"{name} is not {rotated // 2} positive numbers")
    return None


def _yarn(facts: Facts, factor: float) -> Config:
    metadata = facts.metadata
    scaling = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original_context(facts),
    }
    for key, name in _YARN_OPTIONS.items():
        if (value := metadata.number(f"rope.scaling.{key}", None)) is not None:
            scaling[name] = value
    if not metadata.flag("rope.scaling.yarn_truncate", True):
        scaling["truncate"] = False
    if multiplier := metadata.number("rope.scaling.yarn_log_multiplier", None):
        # For DeepSeek and its kin, the converter stores a tenth of it.
        is_tenth = facts.metadata.prefix != "mistral3."
        scaling["mscale_all_dim"] = mscale = round(multiplier * (10 if is_tenth else 1), 6)
        scaling["mscale"] = facts.infer(
            "rope_scaling.mscale", mscale, "it equals mscale_all_dim in DeepSeek's models"
        )
    return scaling


def _longrope(facts: Facts, long: Array, short: Array) -> Config:
    original = original_context(facts)
    scaling = {
        "rope_type": "longrope",
        "long_factor": [short_float(value) for value in long.tolist()],
        "short_factor": [short_float(value) for value in short.tolist()],
        "original_max_position_embeddings": original,
    }
    stretch = max(facts.metadata.count("context_length") / original, 1)
    implied = math.sqrt(1 + math.log(stretch) / math.log(max(original, 2)))
    stored = facts.metadata.number("rope.scaling.attn_factor", implied)
    if not math.isclose(stored, implied, rel_tol=1e-6):
        scaling["attention_factor"] = stored
    return scaling


def _llama3(facts: Facts, divisors: Array, theta: float) -> Config | None:
    """Llama 3.1's settings are stored only as their effect. A guess must reproduce that."""
    factor = float(f"{divisors.max():.6g}")
    if factor <= 1 or theta <= 1:
        return None
    turns = theta ** -(np.arange(len(divisors)) / len(divisors)) / (2 * math.pi)
    shares = (1 / divisors.astype(np.float64) - 1 / factor) / (1 - 1 / factor)
    # On the ramp, share = (context * turns - low) / (high - low). Only ratios show, so low is 1.
    ramp = (shares > 1e-6) & (shares < 1 - 1e-6)
    guesses = [(4.0, 8192)]
    if ramp.any():
        guesses.append((4.0, round(float(((1 + 3 * shares) / turns)[ramp].mean()))))
    if ramp.sum() > 1:
        (x0, x1), (y0, y1) = turns[ramp][[0, -1]], shares[ramp][[0, -1]]
        if (rise := y0 * x1 - y1 * x0) > 0:
            guesses.append((round(float(1 + (x0 - x1) / rise), 2), round((y0 - y1) / rise)))
    for high, context in guesses:
        if high <= 1 or context < 1:
            continue
        share = np.clip((float(context) * turns - 1) / (high - 1), 0, 1)
        if np.allclose(1 / ((1 - share) / factor + share), divisors, rtol=2e-5):
            scaling = {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": 1.0,
                "high_freq_factor": high,
                "original_max_position_embeddings": context,
            }
            return facts.infer("rope_scaling", scaling, "that reproduces the tensor rope_freqs")
    return None


def _any_divisors(facts: Facts, divisors: Array) -> Config:
    why = "no Llama 3 settings reproduce the tensor rope_freqs, and this kind lists it as it is"
    facts.infer("rope_scaling.rope_type", "longrope", why)
    return _longrope(facts, divisors, divisors) | {"factor": 1.0, "attention_factor": 1.0}

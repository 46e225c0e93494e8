"""The targets that the suite converts its models to."""

import json
import re
from itertools import product

import yaml

from tests.docs.manual import PAGES, blocks, commands
from weighbridge.contract.parsing import parse_request
from weighbridge_service.cli.dispatch import parse_command
from weighbridge_service.cli.request_flags import request_from_flags

_FP8, _NVFP4, _INT4, _INT8 = ({"format": name} for name in ("fp8", "nvfp4", "int4", "int8"))
_DEEPSEEK, _MODELOPT = {"layout": "deepseek"}, {"layout": "modelopt"}
_STATIC, _NONE = {"activations": "static"}, {"activations": "none"}
_TENSOR, _BLOCK = {"granularity": "tensor"}, {"granularity": "block"}
_HEAD, _KV = {"quantize_lm_head": True}, {"kv_cache": True}
_SKIP = {"skip": [r"re:(?!.*(vision|visual)).*(layers?|h|block|blocks)\.1\..*"]}

# The suite puts the size that suits each model in the place of a budget.
_MIXED = {"format": "mixed", "max_size": 1}
_MIXED_INT4, _COMPENSATED = _MIXED | {"low": "int4"}, {"rounding": "compensated"}

_WAYS = [
    _FP8,
    _FP8 | _TENSOR | _STATIC,
    _FP8 | _BLOCK,
    _FP8 | _DEEPSEEK,
    _FP8 | _MODELOPT,
    _NVFP4,
    _NVFP4 | _STATIC,
    _NVFP4 | _MODELOPT,
    {"format": "mxfp4"},
    _INT4,
    _INT4 | {"symmetric": False},
    _INT8,
    _INT8 | _NONE,
]

USUAL = [
    {"format": "torch"},
    *_WAYS,
    _FP8 | _KV,
    _FP8 | _HEAD,
    _FP8 | _SKIP,
    _FP8 | _DEEPSEEK | _SKIP,
    _NVFP4 | _MODELOPT | _SKIP,
    _MIXED,
    _MIXED_INT4 | {"rounding": "weighted"},
]
"""Every model is converted to these."""

_PARTS = [
    {"skip": [f"*.layers.{part}"]}
    for part in (
        "*.self_attn",
        "1.*.experts",
        "1.*.kv_b_proj",
        "*.shared_experts",
        "*.shared_experts.down_proj",
        "0.mlp",
        "*.o_proj",
    )
]
_MORE = [
    *(way | extra for way, extra in product(_WAYS, (_HEAD, _SKIP))),
    *(way | part for way, part in product((_FP8, _FP8 | _DEEPSEEK, _NVFP4 | _MODELOPT), _PARTS)),
    *(_FP8 | each for each in (_STATIC, _NONE, _TENSOR, _TENSOR | _NONE, _BLOCK | _NONE)),
    *(_FP8 | each | _KV for each in (_STATIC, _TENSOR | _STATIC, _BLOCK, _MODELOPT)),
    *(way | _COMPENSATED for way in (_FP8, _FP8 | _DEEPSEEK, _NVFP4, _INT4, _MIXED_INT4)),
    _INT4 | {"rounding": "weighted"},
    _MIXED_INT4,
    _MIXED | _HEAD,
    _MIXED | _SKIP,
    {"format": "mixed"},
    {"format": "mixed", "low": "int4"},
    _FP8 | {"hardware": "gaudi2"},
    _FP8 | {"power_of_two_scales": True},
    _NVFP4 | {"scale_search": False},
    _INT4 | {"scale_search": False},
    {"format": "torch", "dtype": "float16"},
    _FP8 | {"layout": "scale-weight"},
    _FP8 | _DEEPSEEK | {"power_of_two_scales": True},
    _NVFP4 | _MODELOPT | _STATIC,
    _NVFP4 | {"swizzled_scales": True},
    _INT4 | {"group_size": 64},
    _INT4 | {"group_size": 32},
    {"format": "torch", "container": "pt"},
    {"format": "amx", "layout": "tensors"},
    {"format": "amx"},
]
ALL = [*USUAL, *(target for target in _MORE if target not in USUAL)]
"""The models that `models.toml` calls thorough are converted to these."""

AMX = [
    {"format": "amx", "tp": size, "quantize": kind, **skip}
    for size, kind in product((1, 2), ("none", "int8", "fp8"))
    for skip in ([{}] if kind == "none" else [{}, {"skip": ["*.1.self_attn"]}])
]


def of_the_manual():
    """Returns each example's target, with its runtime if it names one."""
    requests = []
    for page in PAGES:
        for _, words in commands(page):
            if words[0] == "weighbridge" and "--format" in words:
                requests.append(request_from_flags(parse_command(words[1:])))
        text = "".join(blocks(page, "sh", "json", "python"))
        starts = (found.start() for found in re.finditer(r'\{"format": ', text))
        literals = (json.JSONDecoder().raw_decode(text, start) for start in starts)
        for target, end in literals:
            runtime = re.match(r',\s*"runtime": "([\w-]+)"', text[end:])
            fields = {"source": ".", "target": target, "runtime": runtime and runtime[1]}
            requests.append(parse_request(fields))
        requests += (
            parse_request(d) for d in map(yaml.safe_load, blocks(page, "yaml")) if "source" in d
        )
    pairs = (
        (r.target.model_dump_json(exclude_unset=True), r.runtime) for r in requests if r.target
    )
    return [(json.loads(target), runtime) for target, runtime in dict.fromkeys(pairs)]

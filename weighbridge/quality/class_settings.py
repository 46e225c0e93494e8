"""Checks the settings by which loaders choose a model's class, build it and sample from it."""

from collections.abc import Iterator

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.catalog import architecture_of, family_name
from weighbridge.families.class_facts import facts_of
from weighbridge.quality.names_and_shapes import has_own_code
from weighbridge.quality.vocabulary import GENERATION_NAME, Vocabulary

_MODEL_DTYPES = ("auto", "bfloat16", "float16", "float32", "float64", "half", "float", "double")


def check_class_settings(checkpoint: Checkpoint) -> list[Finding]:
    problems = [f"{CONFIG_NAME} {problem}." for problem in _problems(checkpoint)]
    sampling = Vocabulary(checkpoint).document(GENERATION_NAME)
    if sampling.get("do_sample") and sampling.get("temperature") == 0:
        problems.append(f"{GENERATION_NAME} samples at temperature 0, which `generate` refuses.")
    return [finding("warn", FindingCode.INVALID_CONFIG, problem) for problem in problems]


def _problems(checkpoint: Checkpoint) -> Iterator[str]:
    architecture, facts = architecture_of(checkpoint), facts_of(checkpoint)
    dtype = checkpoint.setting("dtype") or checkpoint.setting("torch_dtype")
    if isinstance(dtype, str) and dtype not in _MODEL_DTYPES:
        yield f"names the dtype {dtype!r}, in which no model can be built; name that of its norms"
    if not architecture or has_own_code(checkpoint):
        return
    if family_name(checkpoint) == "unnamed":
        yield "has no `model_type`, so transformers finds no class for it; copy that over"
    classes = (facts.name, *facts.relatives) if facts else ()
    # Training wrappers save the name of the subclass that they made.
    if architecture not in classes and (
        stock := next(filter(architecture.endswith, classes), None)
    ):
        yield f"names the class {architecture}, which no runtime knows; name {stock}"

"""Tells which tensors must keep their precision when the rest of a model is narrowed."""

import re
from collections.abc import Callable

from weighbridge.checkpoint import Checkpoint
from weighbridge.families.class_facts import facts_of

# These are large values that differ by little, and the differences choose the experts.
_ROUTING_BIAS = r"correction_bias|expert_bias|(^|\.)(gate|router)\.\w*bias$"


def is_routing_bias(name: str) -> bool:
    return "bias" in name and bool(re.search(_ROUTING_BIAS, name))


def precision_rule(checkpoint: Checkpoint) -> Callable[[str], bool]:
    """Returns a test of a tensor's name: routing biases, and what the class holds in float32."""
    facts = facts_of(checkpoint)
    globs = [re.escape(glob).replace(r"\*", ".*") for glob in (facts.float32 if facts else ())]
    search = re.compile("|".join([_ROUTING_BIAS, *globs])).search
    return lambda name: bool(search(facts.loaded_name(name) if facts and globs else name))

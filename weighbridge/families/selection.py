"""Which weights a quantizing target takes, and why it leaves the others."""

import re
from collections.abc import Sequence
from fnmatch import translate
from functools import partial

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError, RequestError
from weighbridge.families.catalog import FAMILIES, Family, family_name, text_family_name
from weighbridge.families.drafts import draft_tensors
from weighbridge.families.experts import expert_stack_of, require_unstacked
from weighbridge.families.expressions import match_expressions
from weighbridge.families.fusion import fused_groups
from weighbridge.families.roles import Role, has_tied_head, module_of, role_of, roles_of


def select_weights(
    source: Checkpoint, skip: Sequence[str], quantize_lm_head: bool | None, head_by_default: bool
) -> dict[str, str]:
    """Returns the reason for each tensor that stays as it is. All others are to be quantized."""
    _require_quantizable(source)
    tied = has_tied_head(source)
    if quantize_lm_head and tied:
        raise RequestError(
            ErrorCode.INVALID_REQUEST,
            "target.quantize_lm_head: this model's head is its embedding, which is never "
            "quantized; leave the option out",
        )
    with_head = not tied and (head_by_default if quantize_lm_head is None else quantize_lm_head)
    chosen = {Role.LINEAR, Role.HEAD} if with_head else {Role.LINEAR}
    roles = roles_of(source)
    kept = {name: role.value for name, role in roles.items() if role not in chosen}
    if with_head:
        heads = (name for name in draft_tensors(source) if roles[name] is Role.HEAD)
        kept |= dict.fromkeys(heads, "a draft layer's head, for which runtimes load no scale")
    kept = skipped_tensors(source, skip) | kept
    _require_whole_groups(source, [name for name, role in roles.items() if role in chosen], kept)
    if len(kept) == len(roles):
        raise RequestError(
            ErrorCode.NOTHING_TO_QUANTIZE,
            f"{source.uri} has no linear layer left to quantize; check `target.skip`",
        )
    return kept


def _require_quantizable(source: Checkpoint) -> None:
    for name in (family_name(source), text_family_name(source)):
        if reason := FAMILIES.get(name, Family()).unquantizable:
            message = f"{source.uri} is a {name} model, whose {reason}; use the `torch` target"
            raise CheckpointError(ErrorCode.UNSUPPORTED_FAMILY, message)
    require_unstacked(source)


def skipped_tensors(
    source: Checkpoint, patterns: Sequence[str], option: str = "skip"
) -> dict[str, str]:
    skipped: dict[str, str] = {}
    modules = list(dict.fromkeys([*map(module_of, source.tensors), "lm_head"])) if patterns else []
    expressions = match_expressions(patterns, modules, partial(_unusable_expression, option))
    for pattern in patterns:
        matched = expressions[pattern] if pattern in expressions else _match_glob(pattern, modules)
        if not matched:
            example = next(
                (t.name for t in source.tensors.values() if role_of(t) is Role.LINEAR), ""
            )
            raise RequestError(
                ErrorCode.INVALID_REQUEST,
                f"target.{option}: {pattern!r} matches no module; it must match a whole name, "
                f"such as {module_of(example)!r}",
            )
        names = [name for name in source.tensors if module_of(name) in matched]
        skipped |= dict.fromkeys(names, f"skipped by {pattern!r}")
    return skipped


def _unusable_expression(option: str, problem: str) -> RequestError:
    cure = "take out any repeat inside a repeat, such as (.*)*, or use a glob"
    return RequestError(ErrorCode.INVALID_REQUEST, f"target.{option}: {problem}; {cure}")


def _match_glob(glob: str, modules: Sequence[str]) -> set[str]:
    """A glob also covers what lies inside the module that it names."""
    return set(filter(re.compile(f"{translate(glob)}|{translate(glob + '.*')}").match, modules))


def _require_whole_groups(source: Checkpoint, linear: list[str], kept: dict[str, str]) -> None:
    stacks: dict[str, list[Tensor]] = {}
    for name in linear:
        if stack := expert_stack_of(name):
            stacks.setdefault(stack, []).append(source.tensors[name])
    for group in [*fused_groups(source.tensors[name] for name in linear), *stacks.values()]:
        left = [module_of(tensor.name) for tensor in group if tensor.name in kept]
        taken = [module_of(tensor.name) for tensor in group if tensor.name not in kept]
        if left and taken:
            others = ", ".join(taken[:2]) + (f" and {len(taken) - 2} more" if taken[2:] else "")
            raise RequestError(
                ErrorCode.INVALID_REQUEST,
                f"target.skip: runtimes fuse {left[0]} with {others}; skip all of them or none",
            )

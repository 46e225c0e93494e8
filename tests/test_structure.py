"""Holds the source to the rules of its structure that import-linter cannot express."""

import ast
import pkgutil
import re

import pytest

from tests.release.restore import RELEASES
from tests.source import imported_names, modules

FORMAT_FREE = ("stages", "rounding", "quality", "runner", "checkpoint", "writing", "families")
FORMAT = re.compile(
    r"(?<![a-z])((?:nv|mx)?fp[468]|float[48]|u?int4|int8|nf4|e\dm\d|w\da\d+|gptq|awq|amx|gguf|ggml"
    r"|compressed.?tensors|model.?opt|bitsandbytes|llama.?cpp|scale-weight|swizzl)(?!\d)"
)
ALLOWED = {
    # The public `InputQuantization` names the codes and scales to which inputs are rounded.
    "weighbridge/checkpoint/encoding.py": {"e4m3", "e8m0", "int8", "mxfp4", "nvfp4"},
    # These are among the endings of weight files, which are never copied as side files.
    "weighbridge/checkpoint/side_files.py": {"gguf", "swizzl"},
    # This is the Python package, whose errors count as the model's, like those of transformers.
    "weighbridge/runner/faults.py": {"compressed_tensors"},
}


def formats_named(tree):
    """Searches all identifiers and strings, but for docstrings and messages, which hold spaces."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    words = [
        re.sub(r"(?<=[a-z])(?=[A-Z])", "_", value).lower()
        for node in ast.walk(tree)
        if node not in docstrings
        for _, value in ast.iter_fields(node)
        if isinstance(value, str) and " " not in value
    ]
    return set(FORMAT.findall(" ".join(words)))


def findings_made_by_hand(tree):
    """Yields the lines that build a `Finding`, or that give one a code or a cause as a string."""
    names = imported_names(tree)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        called = ast.unparse(call.func)
        called = names.get(called, called)
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        if called.rpartition(".")[2] == "finding":
            given |= dict(
                zip(("severity", "code", "message", "tensor", "cause"), call.args, strict=False)
            )
        elif called.endswith(".model_copy") and isinstance(update := given.get("update"), ast.Dict):
            given = {
                getattr(k, "value", None): v
                for k, v in zip(update.keys, update.values, strict=True)
            }
        else:
            given = {}
        is_spelt_out = any(_is_string(given.get(field)) for field in ("code", "cause"))
        if is_spelt_out or re.search(r"\bFinding(\.model_construct)?$", called):
            yield call.lineno


def _is_string(node):
    return isinstance(node, ast.JoinedStr) or (
        isinstance(node, ast.Constant) and isinstance(node.value, str)
    )


def test_the_generic_layers_name_no_format():
    trees = modules(*(f"weighbridge/{layer}" for layer in FORMAT_FREE))
    assert {path: found for path, tree in trees if (found := formats_named(tree))} == ALLOWED


def test_findings_are_made_only_from_the_closed_lists():
    """mypy sees to it that a code which is passed on in a variable is a member, too."""
    found = {path: lines for path, tree in modules() if (lines := [*findings_made_by_hand(tree)])}
    assert list(found) == ["weighbridge/contract/findings.py"], found


@pytest.mark.parametrize(
    ("source", "is_caught"),
    [
        ("isinstance(weight, PackedFp8Tensor)", True),
        ("def read(is_awq): ...", True),
        ("layout == 'compressed-tensors'", True),
        ("from formats.nvfp4 import scales", True),
        ("name = f'{prefix}.int4'", True),
        ("'fp8'\nfail(f'{name} is not FP8', np.uint8)  # AMX", False),
        ("Finding(code=FindingCode.COSINE)", True),
        ("finding('warn', 'cosine', message)", True),
        ("found.model_copy(update={'cause': 'zeroed'})", True),
        ("finding('warn', FindingCode.COSINE, 'It differs.', cause=None)", False),
    ],
)
def test_the_rules_catch_what_they_should(source, is_caught):
    tree = ast.parse(source)
    assert bool(formats_named(tree) or [*findings_made_by_hand(tree)]) == is_caught


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_released_names_still_import(release):
    """`imports.txt` has the names that a release offered, and that `surface.txt` lacks."""
    for name in (release / "imports.txt").read_text().split():
        pkgutil.resolve_name(name)

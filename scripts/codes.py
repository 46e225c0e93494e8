"""Writes docs/reference/codes.md from the closed lists in `weighbridge.contract`."""

import ast
import inspect
from enum import StrEnum
from itertools import pairwise
from pathlib import Path

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.job import Action, StageName

PAGE = Path(__file__).parents[1] / "docs/reference/codes.md"
SECTIONS: dict[str, type[StrEnum]] = {
    "Errors": ErrorCode,
    "Findings": FindingCode,
    "Causes": Cause,
    "Stages": StageName,
    "Actions": Action,
}
_OPENING = """\
<!-- `make reference` writes this page from the docstrings in weighbridge/contract; edit those. -->

# Codes

This page gives the meaning of each code in [errors](#errors) and [findings](#findings), of a
finding's [causes](#causes), of a job's [stages](#stages) and of a plan's [actions](#actions).
[Quality](quality.md) describes the checks, [Findings](findings.md) how the checks
judge, and [HTTP API](api.md#errors) the form of an error.
"""


def meanings(codes: type[StrEnum]) -> dict[str, str]:
    """Returns each member's docstring, which Python keeps only in the source, or else ""."""
    definition = ast.parse(inspect.getsource(codes)).body[0]
    assert isinstance(definition, ast.ClassDef)
    docstrings = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.Assign(targets=[ast.Name(name)]), ast.Expr(ast.Constant(str(docstring))):
                docstrings[name] = " ".join(docstring.split())
    return {member.value: docstrings.get(member.name, "") for member in codes}


def page() -> str:
    lines = [_OPENING]
    for title, codes in SECTIONS.items():
        introduction = (inspect.getdoc(codes) or "").replace("\n\n", "\n")
        lines += [f"## {title}", "", introduction, "", "| Name | Meaning |", "|---|---|"]
        lines += [f"| `{code}` | {meaning} |" for code, meaning in meanings(codes).items()]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

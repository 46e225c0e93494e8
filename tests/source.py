"""Reads the project's own source, for tests of how it is written."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]


def modules(*folders):
    """Yields each module's path from the root, and its syntax tree."""
    for folder in folders or ("weighbridge", "service", "workers"):
        files = sorted((ROOT / folder).rglob("*.py"))
        assert files, f"{folder} holds no source"
        for file in files:
            yield file.relative_to(ROOT).as_posix(), ast.parse(file.read_text(encoding="utf-8"))


def imported_names(tree):
    """Maps the name under which a module uses each import to the import's own name."""
    aliases = (node for node in ast.walk(tree) if isinstance(node, ast.alias))
    return {alias.asname or alias.name: alias.name for alias in aliases}

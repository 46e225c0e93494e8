"""Gives a model's JSON schema the docstrings that stand under its fields.

pydantic's `use_attribute_docstrings` reads the source as each class is made, which every process
would pay for at its start. Only the API's schema and the command line's help need the text.
"""

import ast
import inspect
import sys
from functools import cache
from itertools import pairwise

from pydantic import BaseModel, GetJsonSchemaHandler
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema


class Described(BaseModel):
    @classmethod
    def __get_pydantic_json_schema__(
        cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        schema = handler(core_schema)
        fields = handler.resolve_ref_schema(schema)["properties"]
        for base in reversed(cls.__mro__[: cls.__mro__.index(Described)]):
            for name, text in _field_docstrings(base.__module__).get(base.__name__, {}).items():
                fields[name]["description"] = text
        return schema


@cache
def _field_docstrings(module: str) -> dict[str, dict[str, str]]:
    """By class, then by field."""
    found: dict[str, dict[str, str]] = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ClassDef):
            for pair in pairwise(node.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found.setdefault(node.name, {})[name] = inspect.cleandoc(text)
    return found

"""Reads a checkpoint's tokens, stop tokens and chat template from its small files."""

import json
from functools import cached_property
from itertools import count
from typing import Any

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.json_files import read_json_object
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.families.roles import Role, name_in_tower, role_of
from weighbridge.runner.faults import CannotRun, attempt

GENERATION_NAME = "generation_config.json"


class Vocabulary:
    """Any property may raise a `CheckpointError` that names a file that cannot be read."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def document(self, name: str) -> dict[str, Any]:
        file = self._checkpoint.side_files.get(name)
        return read_json_object(file) if file else {}

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self.document("special_tokens_map.json") | self.document("tokenizer_config.json")

    @cached_property
    def tokenizer(self) -> Any:
        """The `tokenizers` library's reading of tokenizer.json, or None if there is none."""
        from tokenizers import Tokenizer

        if (file := self._checkpoint.side_files.get("tokenizer.json")) is None:
            return None
        text = file.read_all().decode("utf-8-sig", errors="replace")
        try:
            with attempt("it does not work"):
                tokenizer = Tokenizer.from_str(text)
                tokenizer.encode_batch(["a", ("a", "b")])
        except CannotRun as obstacle:
            message = f"{file.uri} is broken, as {obstacle}; copy it over again"
            raise CheckpointError(ErrorCode.INVALID_TOKENIZER, message) from None
        return tokenizer

    @cached_property
    def added(self) -> dict[str, int]:
        """The id of each token that was added to the trained vocabulary."""
        added = dict(self.document("added_tokens.json"))
        listed = self.settings.get("added_tokens_decoder")
        for number, token in listed.items() if isinstance(listed, dict) else ():
            if number.isdecimal() and isinstance(token, dict):
                added[str(token.get("content"))] = int(number)
        if self.tokenizer:
            tokens = self.tokenizer.get_added_tokens_decoder().items()
            added |= {token.content: number for number, token in tokens}
            # transformers appends a token that the settings name and the vocabulary lacks.
            named = dict.fromkeys(self.named_tokens.values())
            new = [t for t in named if t not in added and self.tokenizer.token_to_id(t) is None]
            added |= dict(zip(new, count(self.tokenizer.get_vocab_size()), strict=False))
        return {token: number for token, number in added.items() if type(number) is int}

    @cached_property
    def trained_size(self) -> int | None:
        """One more than the highest id of a token that was not added, where that is known."""
        if self.tokenizer is None:
            return None
        ids = set(self.tokenizer.get_vocab(with_added_tokens=False).values())
        return 1 + max(ids - set(self.added.values()), default=-1)

    @cached_property
    def embedding_rows(self) -> int | None:
        declared = self._checkpoint.setting("vocab_size")
        if type(declared) is not int:
            return None
        # Some classes add a few rows to the size in their config.
        tensors = self._checkpoint.tensors.values()
        rows = [
            t.rows for t in tensors if role_of(t) is Role.EMBEDDING and not name_in_tower(t.name)
        ]
        return max((count for count in rows if declared <= count <= declared + 1024), default=None)

    def named_token(self, role: str) -> str | None:
        """Returns the token that the settings name for a role, such as `eos_token`."""
        token = self.settings.get(role)
        token = token.get("content") if isinstance(token, dict) else token
        return token if isinstance(token, str) else None

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """The token of each role."""
        extra = [
            self.settings.get(f"{kind}_special_tokens") for kind in ("extra", "model_specific")
        ]
        named = {role: self.named_token(role) for role in self.settings if role.endswith("_token")}
        for more in (each for each in extra if isinstance(each, dict)):
            named = more | named
        return {role: token for role, token in named.items() if token and isinstance(token, str)}

    def id_of(self, token: str) -> int | None:
        if token in self.added or self.tokenizer is None:
            return self.added.get(token)
        number: int | None = self.tokenizer.token_to_id(token)
        return number

    @cached_property
    def stop_ids(self) -> set[int] | None:
        """The tokens at which `generate` stops, or None if only the class's default would tell."""
        if GENERATION_NAME in self._checkpoint.side_files:
            return as_ids(self.document(GENERATION_NAME).get("eos_token_id"))
        return as_ids(self._checkpoint.setting("eos_token_id")) or None

    @cached_property
    def chat_template(self) -> str | None:
        if file := self._checkpoint.side_files.get("chat_template.jinja"):
            template: Any = file.read_all().decode("utf-8-sig", errors="replace")
        else:
            documents = (self.document("chat_template.json"), self.settings)
            template = next(filter(None, (each.get("chat_template") for each in documents)), None)
        for named in template if isinstance(template, list) else ():
            if isinstance(named, dict) and named.get("name") == "default":
                template = named.get("template")
        if template and not isinstance(template, str):
            return json.dumps(template)
        return template.replace("\r\n", "\n").strip() if template else None


def as_ids(value: Any) -> set[int]:
    return {each for each in (value if isinstance(value, list) else [value]) if type(each) is int}

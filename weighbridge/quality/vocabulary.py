"""Reads a checkpoint's tokens, stop tokens and chat template from its small files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import count
from typing import Any

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.json_files import read_json_object
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.families.roles import Role, name_in_tower, role_of
from weighbridge.runner.faults import CannotRun, attempt
from weighbridge.storage.files import File

GENERATION_NAME = "generation_config.json"


class BrokenFileError(CheckpointError):
    def __init__(self, code: ErrorCode, message: str, uri: str = "") -> None:
        super().__init__(code, message)
        self.uri = uri


@contextmanager
def reading(file: File) -> Iterator[None]:
    """Adds the file's URI to any error about its content, which tells whose fault that is."""
    try:
        yield
    except CheckpointError as error:
        if error.code == ErrorCode.MISSING_SIDE_FILE:
            raise
        raise BrokenFileError.relayed(error.code, error.message, file.uri) from None


def read_side_file(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """Returns a JSON file's object, which is empty if there is no such file."""
    if (file := checkpoint.side_files.get(name)) is None:
        return {}
    with reading(file):
        return read_json_object(file)


class Vocabulary:
    """A vocabulary reads files on first use, so any property may raise a `BrokenFileError`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._read = partial(read_side_file, checkpoint)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self._read("special_tokens_map.json") | self._read("tokenizer_config.json")

    @cached_property
    def tokenizer(self) -> Any:
        """Returns tokenizer.json as the `tokenizers` library reads it, or None if there is none."""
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
            raise BrokenFileError(ErrorCode.INVALID_TOKENIZER, message, file.uri) from None
        return tokenizer

    @cached_property
    def added(self) -> dict[str, int]:
        """Returns the id of each token that was added to the trained vocabulary."""
        added = dict(self._read("added_tokens.json"))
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
        """Returns one more than the highest id of a token that was not added, if it is known."""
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
        tables = (t for t in self._checkpoint.tensors.values() if role_of(t) is Role.EMBEDDING)
        rows = [table.rows for table in tables if not name_in_tower(table.name)]
        return max((count for count in rows if declared <= count <= declared + 1024), default=None)

    def named_token(self, role: str) -> str | None:
        """Returns the token that the settings name for a role, such as `eos_token`."""
        token = self.settings.get(role)
        token = token.get("content") if isinstance(token, dict) else token
        return token if isinstance(token, str) else None

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """Returns the token of each role."""
        named = {role: self.named_token(role) for role in self.settings if role.endswith("_token")}
        for key in ("extra_special_tokens", "model_specific_special_tokens"):
            if isinstance(more := self.settings.get(key), dict):
                named = more | named
        return {role: token for role, token in named.items() if token and isinstance(token, str)}

    def id_of(self, token: str) -> int | None:
        if token in self.added or self.tokenizer is None:
            return self.added.get(token)
        number: int | None = self.tokenizer.token_to_id(token)
        return number

    @cached_property
    def stop_ids(self) -> set[int] | None:
        """Returns the tokens at which `generate` stops, or None if the class's default applies."""
        if GENERATION_NAME in self._checkpoint.side_files:
            return as_ids(self._read(GENERATION_NAME).get("eos_token_id"))
        return as_ids(self._checkpoint.setting("eos_token_id")) or None

    @cached_property
    def chat_template(self) -> str | None:
        if file := self._checkpoint.side_files.get("chat_template.jinja"):
            template: Any = file.read_all().decode("utf-8-sig", errors="replace")
        else:
            documents = (self._read("chat_template.json"), self.settings)
            template = next(filter(None, (each.get("chat_template") for each in documents)), None)
        for named in template if isinstance(template, list) else ():
            if isinstance(named, dict) and named.get("name") == "default":
                template = named.get("template")
        if template and not isinstance(template, str):
            return json.dumps(template)
        return template.replace("\r\n", "\n").strip() if template else None


def as_ids(value: Any) -> set[int]:
    return {each for each in (value if isinstance(value, list) else [value]) if type(each) is int}


def shared_rows(reference: Checkpoint, candidate: Checkpoint) -> int | None:
    """Returns the smaller of two vocabulary sizes, if no token reaches the rows beyond it."""
    sizes = [each.setting("vocab_size") for each in (reference, candidate)]
    if sizes[0] == sizes[1] or not all(type(size) is int for size in sizes):
        return None
    rows: int = min(sizes)
    with suppress(CheckpointError):  # The check of the tokenizer names a file that is broken.
        vocabulary = Vocabulary(reference)
        if vocabulary.trained_size is not None:
            added = [number for number in vocabulary.added.values() if number < sizes[0]]
            return rows if max([vocabulary.trained_size - 1, *added]) < rows else None
    return None

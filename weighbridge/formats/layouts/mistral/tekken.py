"""Makes `tokenizer.json` from `tekken.json`, for which transformers needs Mistral's package."""

import json
from base64 import b64decode

from pydantic import BaseModel, Field, ValidationError

from weighbridge.checkpoint.json_files import json_bytes, read_json_object
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.layouts.llama_cpp import tokenizer
from weighbridge.formats.layouts.llama_cpp.splitting import Splitting
from weighbridge.storage.files import File, MemoryFile

TEKKEN_NAME = "tekken.json"

# Files from before these were listed in them have these.
_FIRST_SPECIAL_TOKENS = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX]
    [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]
"""
# A byte-level vocabulary spells each byte that is not printable as a letter from 256 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_SPELLING = {byte: 256 + place for place, byte in enumerate(_UNPRINTABLE)}


class _Settings(BaseModel):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int = Field(ge=3, le=100_000)


def tokenizer_files(file: File) -> dict[str, File]:
    written = read_json_object(file)
    try:
        settings = _Settings.model_validate(written["config"])
        count = settings.default_num_special_tokens
        listed = [str(each["token_str"]) for each in written.get("special_tokens") or ()]
        special = (listed or _FIRST_SPECIAL_TOKENS.split())[:count]
        entries = written["vocab"][: settings.default_vocab_size - count]
        words = [
            b64decode(e["token_bytes"]).decode("latin-1").translate(_SPELLING) for e in entries
        ]
    except (KeyError, TypeError, ValueError, ValidationError) as error:
        message = f"{file.uri} is no Tekken tokenizer ({type(error).__name__}); download it again"
        raise CheckpointError(ErrorCode.INVALID_TOKENIZER, message) from None
    special += [f"<SPECIAL_{number}>" for number in range(len(special), count)]
    kinds = [tokenizer.CONTROL] * count + [tokenizer.NORMAL] * len(words)
    vocabulary = tokenizer.Vocabulary(special + words, kinds)
    splitting = Splitting([settings.pattern], whole_words=True)
    pipeline = tokenizer.byte_level(vocabulary, _merges(words), splitting)
    framing = tokenizer.post_processor(vocabulary.ids(), special[1], None)
    roles = dict(zip(("unk_token", "bos_token", "eos_token"), special, strict=False))
    documents = {
        "tokenizer.json": json.dumps(
            {"version": "1.0", "post_processor": framing, **pipeline}, ensure_ascii=False
        ).encode(),
        "tokenizer_config.json": json_bytes({"tokenizer_class": "TokenizersBackend", **roles}),
    }
    return {name: MemoryFile(name, content) for name, content in documents.items()}


def _merges(words: list[str]) -> list[str]:
    """Tekken joins whichever neighbours make the earliest token."""
    known, lengths = set(words), set(map(len, words))
    return [
        f"{word[:cut]} {word[cut:]}"
        for word in words
        for cut in range(1, len(word))
        if cut in lengths and word[:cut] in known and word[cut:] in known
    ]

"""Makes `tokenizer.json` from a GGUF's vocabulary: two kinds of BPE, or WordPiece."""

from dataclasses import dataclass
from itertools import count
from typing import Any

from weighbridge.formats.containers.gguf.metadata import Metadata
from weighbridge.formats.layouts.llama_cpp.splitting import Splitting

_SPACE = "\u2581"
NORMAL, _UNKNOWN, CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)  # llama.cpp's token types
_ADDED = (_UNKNOWN, CONTROL, _USER_DEFINED)
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": True,
    "use_regex": False,
}

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    types: list[int]

    @classmethod
    def read(cls, keys: Metadata) -> "Vocabulary":
        """Reads the tokens, less the filler that pads them to the embedding's rows."""
        tokens = keys.texts("tokens")
        types = keys.numbers("token_type", len(tokens), [NORMAL] * len(tokens))
        size = len(tokens)
        while size and types[size - 1] == _UNUSED and tokens[size - 1].startswith("[PAD"):
            size -= 1
        return cls(tokens[:size], types[:size])

    def ids(self) -> dict[str, int]:
        """Returns each token's id. Of two equal tokens, the first counts."""
        ids = dict(zip(self.tokens, count()))
        if len(ids) < len(self.tokens):
            ids.update(reversed(list(zip(self.tokens, count()))))
        return ids


def byte_level(vocabulary: Vocabulary, merges: list[str], splitting: Splitting) -> JsonObject:
    ids = vocabulary.ids()
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    return {
        "added_tokens": _added_tokens(vocabulary, ids, normalized=False),
        "normalizer": {"type": "NFC"} if splitting.composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
        "decoder": _BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "ignore_merges": splitting.whole_words,
            "vocab": ids,
            "merges": merges,
        },
    }


def word_pieces(vocabulary: Vocabulary, lowers: bool, strips_accents: bool) -> JsonObject:
    """llama.cpp marks the pieces that begin a word, where BERT marks those that go on with one."""
    tokens = [
        token if kind == CONTROL else token[1:] if token.startswith(_SPACE) else f"##{token}"
        for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
    ]
    ids = (vocabulary := Vocabulary(tokens, vocabulary.types)).ids()
    return {
        "added_tokens": _added_tokens(vocabulary, ids, normalized=False),
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": strips_accents,
            "lowercase": lowers,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }


def sentencepiece(
    keys: Metadata, vocabulary: Vocabulary, adds_space: bool, has_merges: bool = False
) -> JsonObject:
    """Without merges of its own, a vocabulary's scores give them."""
    if not adds_space and not has_merges:
        # The converter spells out the spaces of user-defined tokens, such as Gemma's indents.
        tokens = [token.replace(" ", _SPACE) for token in vocabulary.tokens]
        vocabulary = Vocabulary(tokens, vocabulary.types)
    ids = vocabulary.ids()
    unknown = (token for token in ids if vocabulary.types[ids[token]] == _UNKNOWN)
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[JsonObject] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if adds_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "added_tokens": _added_tokens(
            vocabulary, ids, normalized=not adds_space and not has_merges
        ),
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": next(unknown, None),
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": ids,
            "merges": stored_merges(keys, ids)
            if has_merges
            else _merges_by_score(keys, vocabulary, ids),
        },
    }


def stored_merges(keys: Metadata, ids: dict[str, int]) -> list[str]:
    merges: list[str] = keys.texts("merges")
    for merge in merges:
        left, _, right = merge.partition(" ")
        if " " in right or left not in ids or right not in ids or left + right not in ids:
            raise keys.invalid("merges", f"holds {merge[:80]!r}, which joins no two tokens")
    return merges


def _merges_by_score(
    keys: Metadata, vocabulary: Vocabulary, ids: dict[str, int]
) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the piece of the highest score."""
    scores = keys.numbers("scores", len(keys.texts("tokens")))
    pieces = {token for token, index in ids.items() if vocabulary.types[index] == NORMAL}
    lengths = {len(piece) for piece in pieces}
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: (-scores[ids[piece]], ids[piece]))
        for cut in range(len(piece) - 1, 0, -1)
        if cut in lengths and piece[:cut] in pieces and piece[cut:] in pieces
    ]


def _added_tokens(
    vocabulary: Vocabulary, ids: dict[str, int], normalized: bool
) -> list[JsonObject]:
    """With `normalized`, user-defined tokens are looked for after the normalizer has run."""
    return [
        {
            "id": index,
            "content": token,
            "single_word": False,
            "lstrip": False,
            "rstrip": False,
            "normalized": normalized and kind == _USER_DEFINED,
            "special": kind != _USER_DEFINED,
        }
        for index, kind in enumerate(vocabulary.types)
        if kind in _ADDED and (token := vocabulary.tokens[index]) and ids[token] == index
    ]


def post_processor(
    ids: dict[str, int], first: str | None, last: str | None, begins_once: bool = False
) -> JsonObject:
    """Returns the post-processor that puts these tokens around each text of a pair."""

    def framed(text: str, type_id: int) -> list[JsonObject]:
        before, after = (
            [{"SpecialToken": {"id": token, "type_id": type_id}}] if token else []
            for token in (first, last)
        )
        return [*before, {"Sequence": {"id": text, "type_id": type_id}}, *after]

    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1)[bool(first and begins_once) :],
        "special_tokens": {
            token: {"id": token, "ids": [ids[token]], "tokens": [token]}
            for token in (first, last)
            if token
        },
    }

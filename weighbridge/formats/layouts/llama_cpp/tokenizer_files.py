"""Rebuilds the tokenizer's files, its chat templates and its end tokens from a GGUF's keys."""

import json
from collections.abc import Mapping
from typing import Any

from weighbridge.checkpoint import Config
from weighbridge.checkpoint.json_files import json_bytes
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.formats.containers.gguf.metadata import InvalidKeyError, Metadata
from weighbridge.formats.layouts.llama_cpp import tokenizer
from weighbridge.formats.layouts.llama_cpp.facts import inferred
from weighbridge.formats.layouts.llama_cpp.splitting import SPLITTINGS, Splitting
from weighbridge.formats.layouts.llama_cpp.tokenizer import JsonObject, Vocabulary
from weighbridge.storage.files import MemoryFile

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# llama.cpp knows these by their text, so files need not mark them.
_ENDS_OF_TURNS = ("<end_of_turn>", "<|eot_id|>", "<|im_end|>", "<|end|>", "<turn|>")
# In gpt-oss, "<|end|>" ends only a part of the answer.
_ENDS_OF_GPT_OSS = ("<|return|>", "<|call|>")


class _NoTokenizer(Exception):
    """The message is a clause that says why no tokenizer can be rebuilt."""


class TokenizerMetadata:
    def __init__(self, uri: str, values: Mapping[str, Any], vocab_size: int) -> None:
        self._keys = Metadata(uri, values, "tokenizer.ggml.")
        self._templates = Metadata(uri, values, "tokenizer.")
        self._vocab_size = vocab_size
        self._architecture = values.get("general.architecture")
        self.findings: list[Finding] = []

    def token_ids(self) -> Config:
        """Returns the special ids, null ones too, as some families have defaults of their own."""
        return {f"{role}_token_id": self._id(_ROLES[role]) for role in ("bos", "eos", "pad")}

    def files(self) -> dict[str, MemoryFile]:
        """Returns no files, and adds a warning, where a tokenizer would have to be guessed."""
        try:
            return {name: MemoryFile(name, content) for name, content in self._files().items()}
        except _NoTokenizer as obstacle:
            cause = str(obstacle)
        except UnicodeEncodeError:
            cause = "its vocabulary is not UTF-8"
        except InvalidKeyError as error:
            cause = error.problem
        message = f"No tokenizer is written, as {cause}; `config_from` gives the original's."
        self.findings = [finding("warn", FindingCode.MISSING_TOKENIZER, message)]
        return {}

    def _id(self, role: str) -> int | None:
        # Older files have -1, or its unsigned form, for none.
        index: int = self._keys.count(f"{role}_token_id", -1, least=-1)
        return index if 0 <= index < self._vocab_size else None

    def _flag(self, key: str, usual: bool) -> bool:
        if key not in self._keys:
            self.findings.append(inferred(key, usual, "it is not stored; this is llama.cpp's rule"))
        return bool(self._keys.flag(key, usual))

    def _model(self, vocabulary: Vocabulary) -> tuple[JsonObject, Splitting]:
        model = self._keys.text("model")
        if model == "llama":
            adds_space = self._flag("add_space_prefix", True)
            pipeline = tokenizer.sentencepiece(self._keys, vocabulary, adds_space)
            if self._architecture == "phi3" and "<|assistant|>" in pipeline["model"]["vocab"]:
                self._strip_after_markers(pipeline)
            return pipeline, Splitting([], adds_bos=True)
        if model == "gemma4":
            pipeline = tokenizer.sentencepiece(self._keys, vocabulary, False, has_merges=True)
            return pipeline, Splitting([], adds_bos=True)
        if model == "bert":
            return self._word_pieces(vocabulary), Splitting([], adds_bos=True)
        if model != "gpt2":
            raise _NoTokenizer(f"those of the kind {model[:80]!r} cannot be rebuilt")
        name = self._keys.text("pre", "gpt-2" if self._architecture == "gpt2" else "default")
        if name not in SPLITTINGS:
            raise _NoTokenizer(f"the way in which {name[:80]!r} splits text is unknown")
        why = "the file stores only this name, not the patterns that split text into words"
        self.findings.append(inferred("The pre-tokenizer", name, why))
        merges = tokenizer.stored_merges(self._keys, vocabulary.ids())
        return tokenizer.byte_level(vocabulary, merges, SPLITTINGS[name]), SPLITTINGS[name]

    def _word_pieces(self, vocabulary: Vocabulary) -> JsonObject:
        lowers = self._keys.flag("normalizer.lowercase", None)
        if lowers is None:
            lowers = not any(len(token) == 2 and token[1].isupper() for token in vocabulary.tokens)
            self.findings.append(inferred("Lower case", lowers, "the vocabulary's letters show it"))
        strips = self._keys.flag("normalizer.strip_accents", lowers)
        pipeline = tokenizer.word_pieces(vocabulary, lowers, strips)
        if not {"[UNK]", "[CLS]", "[SEP]"} <= pipeline["model"]["vocab"].keys():
            raise _NoTokenizer("its word pieces lack BERT's special tokens")
        return pipeline

    def _strip_after_markers(self, pipeline: JsonObject) -> None:
        why = "it is not stored, and Phi-3's chat markers swallow the white space that follows"
        self.findings.append(inferred("rstrip", True, why))
        for token in pipeline["added_tokens"]:
            token["rstrip"] = token["content"] not in ("<unk>", "<s>", "<|endoftext|>")

    def _files(self) -> dict[str, bytes]:
        if "tokens" not in self._keys:
            raise _NoTokenizer("the file has no vocabulary")
        vocabulary = Vocabulary.read(self._keys)
        pipeline, splitting = self._model(vocabulary)
        ids = pipeline["model"]["vocab"]
        tokens = {index: token for token, index in ids.items()}
        special = {role: tokens.get(self._id(key)) for role, key in _ROLES.items()}
        first = special["bos"] if self._flag("add_bos_token", splitting.adds_bos) else None
        last = special["eos"] if self._keys.flag("add_eos_token", False) else None
        if is_bert := pipeline["model"]["type"] == "WordPiece":
            first, last = "[CLS]", "[SEP]"
        post_processor = tokenizer.post_processor(ids, first, last, is_bert)
        pipeline = {"version": "1.0", "post_processor": post_processor, **pipeline}
        templates = self._chat_templates()
        settings: JsonObject = {
            "tokenizer_class": splitting.tokenizer_class,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", *["token_type_ids"] * is_bert, "attention_mask"],
            **({} if is_bert else {"add_bos_token": bool(first), "add_eos_token": bool(last)}),
            **{f"{role}_token": token for role, token in special.items()},
        }
        if list(templates) == ["default"]:
            settings["chat_template"] = templates["default"]
        elif templates:
            settings["chat_template"] = [{"name": n, "template": t} for n, t in templates.items()]
        generation = self.token_ids() | self._stops(ids, templates.get("default", ""))
        return {
            "tokenizer.json": json.dumps(pipeline, ensure_ascii=False).encode(),
            "tokenizer_config.json": json_bytes(settings),
            "generation_config.json": json_bytes(generation),
        }

    def _chat_templates(self) -> dict[str, str]:
        names = self._templates.texts("chat_templates", [])
        keys = {"default": "chat_template"} | {name: f"chat_template.{name}" for name in names}
        return {name: self._templates.text(k) for name, k in keys.items() if k in self._templates}

    def _stops(self, ids: Mapping[str, int], template: str) -> Config:
        stops = [self._id(role) for role in ("eos", "eot", "eom")]
        for token in _ENDS_OF_GPT_OSS if self._architecture == "gpt-oss" else _ENDS_OF_TURNS:
            if token in template and token in ids and ids[token] not in stops:
                why = "the chat template ends turns with it"
                self.findings.append(inferred("Another end token", token, why))
                stops.append(ids[token])
        distinct = [stop for stop in dict.fromkeys(stops) if stop is not None]
        return {"eos_token_id": distinct} if len(distinct) > 1 else {}

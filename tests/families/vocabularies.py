"""Tiny tokenizers that cut text as the families' published ones do."""

import json
from functools import cache

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

from weighbridge.runner.texts import calibration_text

SAMPLE = "It's 1234567 o'clock, WE'LL see:\n\n  naïve cafe\u0301s/\n東京タワー 🦙 camelCase\tend  "
SIZE = 480
_SPECIAL = """
    <pad> <bos> <|endoftext|> [gMASK] <|user|> <|observation|> <|image_pad|> <|video_pad|>
    <|vision_start|> <|vision_end|> [IMG] [IMG_BREAK] [IMG_END] <start_of_image> <end_of_image>
    <image_soft_token> <|image|> <|image> <image|>
"""
_S, _N, _SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UP, _LOW = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_NO_HAN, _OTHER = r"&&[^\p{Han}]", r" ?[^\s\p{L}\p{N}]+"
_THREE = rf"{_S}|{_N}\p{{L}}+|\p{{N}}{{1,3}}|{_OTHER}[\r\n]*|{_SPACES}"
_O200K = (
    rf"{_N}[{_UP}]*[{_LOW}]+{_S}?|{_N}[{_UP}]+[{_LOW}]*{_S}?"
    rf"|\p{{N}}{{1,3}}|{_OTHER}[\r\n/]*|{_SPACES}"
)
_TEKKEN = rf"{_N}[{_UP}]*[{_LOW}]+|{_N}[{_UP}]+[{_LOW}]*|\p{{N}}|{_OTHER}[\r\n/]*|{_SPACES}"
_KIMI = (
    rf"[\p{{Han}}]+|{_N}[{_UP}{_NO_HAN}]*[{_LOW}{_NO_HAN}]+{_S}?"
    rf"|{_N}[{_UP}{_NO_HAN}]+[{_LOW}{_NO_HAN}]*{_S}?|\p{{N}}{{1,3}}|{_OTHER}[\r\n]*|{_SPACES}"
)
_DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
]
_PATTERNS = {
    "llama-bpe": [_THREE],
    "glm4": [_THREE],
    "gpt-4o": [_O200K],
    "minimax-m2": [_O200K],
    "tekken": [_TEKKEN],
    "pixtral": [_TEKKEN],
    "kimi-k2": [_KIMI],
    "deepseek-v3": _DEEPSEEK,
    "hunyuan-dense": _DEEPSEEK,
}
# transformers has these ways in classes of their own.
_CLASSES = {"qwen2": "Qwen2Tokenizer", "qwen35": "Qwen3_5Tokenizer", "gemma4": "GemmaTokenizer"}


def write_vocabulary(folder, splitting):
    """`splitting` is llama.cpp's name for the way."""
    (folder / "tokenizer.json").write_text(_trained(splitting))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<pad>",
        "bos_token": "<bos>",
        "eos_token": "<|endoftext|>",
        "add_bos_token": True,
        "added_tokens_decoder": {
            str(number): {"content": token, "special": True}
            for number, token in enumerate(_SPECIAL.split())
        },
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def id_of(token):
    return _SPECIAL.split().index(token)


@cache
def _trained(splitting):
    is_gemma = splitting == "gemma4"
    tokenizer = Tokenizer(models.BPE(byte_fallback=is_gemma))
    if name := _CLASSES.get(splitting):
        stock = getattr(transformers, name)().backend_tokenizer
        for part in ("normalizer", "pre_tokenizer", "decoder"):
            setattr(tokenizer, part, getattr(stock, part))
    else:
        splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in _PATTERNS[splitting]]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.normalizer = normalizers.NFC() if splitting == "minimax-m2" else None
    every_byte = [f"<0x{byte:02X}>" for byte in range(256)] if is_gemma else []
    trainer = BpeTrainer(
        vocab_size=SIZE,
        special_tokens=_SPECIAL.split() + every_byte,
        initial_alphabet=[] if is_gemma else pre_tokenizers.ByteLevel.alphabet(),
        limit_alphabet=70 if is_gemma else 256,
        show_progress=False,
    )
    # The sample is repeated, so that a wrong cut in it changes which merges apply.
    tokenizer.train_from_iterator([*calibration_text().splitlines()[:20], *[SAMPLE] * 9], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", id_of("<bos>"))]
    )
    written = json.loads(tokenizer.to_str())
    written["added_tokens"] = written["added_tokens"][: len(_SPECIAL.split())]
    return json.dumps(written)

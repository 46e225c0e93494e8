"""Lists how byte-level tokenizers cut text into words. A GGUF stores only each way's name."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    patterns: Sequence[str]
    """The patterns are applied one after another."""

    composes: bool = False
    """Text is brought to Unicode's form NFC first."""

    whole_words: bool = False
    """A word that is a token is taken as it is, whatever the merges would give."""

    adds_bos: bool = False
    tokenizer_class: str = "PreTrainedTokenizerFast"


_SPACES = r"\s+(?!\S)|\s+"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(digits: str) -> str:
    return (
        rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
    )


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_SPACES}"


_O200K = _cased_words(_DIGITS, f"{_ENDINGS}?")
# Kimi's is the same, but that Chinese characters stand apart, and a slash is no line's end.
_KIMI = r"[\p{Han}]+|" + _O200K.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace(r"\n/", r"\n")
# Qwen 3.5 keeps combining marks with their letters.
_QWEN35 = _words(_DIGIT).replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")


_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_EAST_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK = [
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _EAST_ASIAN,
    _DIGIT,
]
_DEEPSEEK_V3 = [
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    rf"|\s*[\r\n]+|{_SPACES}",
]

_BY_NAMES = {
    "gpt-2 phi-2": Splitting([_GPT2]),
    "olmo mpt": Splitting([_GPT2], composes=True),
    "starcoder refact": Splitting([_DIGIT, _GPT2]),
    # transformers 5 ignores the first pattern under this class, as it does for the original.
    "smollm": Splitting([_DIGIT, _GPT2], tokenizer_class="GPT2Tokenizer"),
    "llama-bpe llama3 llama-v3": Splitting([_words(_DIGITS)], whole_words=True, adds_bos=True),
    "smaug-bpe glm4 glm5": Splitting([_words(_DIGITS)], whole_words=True),
    "dbrx": Splitting([_words(_DIGITS)]),
    "qwen2 deepseek-r1-qwen": Splitting([_words(_DIGIT)], composes=True),
    "qwen35": Splitting([_QWEN35], composes=True),
    "tekken pixtral": Splitting([_cased_words(_DIGIT)], whole_words=True, adds_bos=True),
    "gpt-4o": Splitting([_O200K]),
    "minimax-m2": Splitting([_O200K], composes=True),
    "kimi-k2": Splitting([_KIMI], whole_words=True),
    "deepseek-llm": Splitting(_DEEPSEEK),
    "deepseek-coder": Splitting([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, _DIGIT]),
    "deepseek-v3 hunyuan-dense": Splitting(_DEEPSEEK_V3),
}
SPLITTINGS = {name: way for names, way in _BY_NAMES.items() for name in names.split()}
"""The keys are the values of `tokenizer.ggml.pre`."""

"""Makes the other configs under which a class is built."""

import re

import transformers

_DEPTH = re.compile(r"(\w+_)?(layers?|depth|blocks)")
_EXPERTS = re.compile(r"(moe_)?(num|n)_(\w+_)?experts")
_COUNTED = re.compile(r"(_dim|_size|_rank|_window|_heads|_experts|_channels)$")


def with_tying(settings, is_tied):
    inner = {k: with_tying(v, is_tied) for k, v in settings.items() if isinstance(v, dict)}
    tying = {"tie_word_embeddings": is_tied} if "tie_word_embeddings" in settings else {}
    return settings | inner | tying


def shrunk(settings):
    """Returns the settings with few layers and experts, but with every kind of layer."""
    for key, value in list(settings.items()):
        if isinstance(value, dict):
            settings = settings | {key: shrunk(value)}
        elif type(value) is int and _EXPERTS.fullmatch(key):
            settings = settings | {key: min(value, 4)}
        elif type(value) is int and _DEPTH.fullmatch(key):
            lists = [v for v in settings.values() if isinstance(v, list) and len(v) == value]
            kinds = [each.index(kind) + 1 for each in lists for kind in each if type(kind) is str]
            settings = changed(settings, key, min(value, max([4, *kinds])))
    return settings


def changed(settings, path, value, lists_follow=True):
    """A list with an entry for each layer follows a change in the number of layers."""
    key, _, rest = path.partition(".")
    if rest:
        return settings | {key: changed(settings[key], rest, value, lists_follow)}
    settings, old = dict(settings), settings.get(key)
    if lists_follow and _DEPTH.fullmatch(key) and type(old) is type(value) is int and old:
        for name, entries in settings.items():
            if isinstance(entries, list) and len(entries) == old:
                settings[name] = [entries[place % old] for place in range(value)]
    return settings | {key: value}


def other_values(path, value, default):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        deep = [default] if type(default) is int and _DEPTH.fullmatch(path.split(".")[-1]) else []
        usual = [2 * value, value // 2, 0, None] if value > 0 else [1, 2]
        return [other for other in dict.fromkeys(usual + deep) if other != value]
    if isinstance(value, float):
        return [0.0 if value else 0.5, None]
    if isinstance(value, list) and all(type(entry) is int for entry in value):
        others = [2 * entry + 2 for entry in value] or [0], value[:-1], value[:1], [0, *value], []
        return [other for other in others if other != value]
    if isinstance(value, list) and all(type(entry) is str for entry in value):
        return [other for other in (value[::-1], value[:-1]) if other != value]
    if value is None and _COUNTED.search(path):
        return [1, 48]
    if isinstance(value, str) and value in transformers.activations.ACT2FN:
        return [other for other in ("relu", "gelu", "swiglu", "geglu") if other != value]
    return []


def is_count(path):
    key = path.rpartition(".")[2]
    return bool(_DEPTH.fullmatch(key) or _EXPERTS.fullmatch(key))

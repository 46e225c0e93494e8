"""Drops, renames or changes one random thing in a checkpoint. Each function says what it did."""

import json

import torch
from safetensors.torch import load_file, save_file

_OTHER_WORDS = ("relu", "gelu", "silu", "left", "right", "linear", "other")
_PREFIXES = ("module.", "_orig_mod.", "policy.", "model.")


def mutate(folder, random):
    has_tokenizer = (folder / "tokenizer.json").exists()
    kinds = [
        _tensor,
        _config_value,
        *[_token] * has_tokenizer,
        *[_side_file] * bool(_side_files(folder)),
    ]
    return random.choice(kinds)(folder, random, random.choice(["drop", "rename", "change"]))


def _tensor(folder, random, action):
    (file,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name = random.choice(sorted(tensors))
    tensor, how = tensors.pop(name), ""
    if action == "rename":
        words = name.split(".")
        words[random.randrange(len(words))] += random.choice("1x")
        how = random.choice([".".join(words), random.choice(_PREFIXES) + name])
        tensors[how] = tensor
    elif action == "change":
        noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
        changes = {
            "doubled": lambda: tensor * 2,
            "zeroed": lambda: tensor * 0,
            "noisy": lambda: tensor + 0.1 * noise,
            "reversed": lambda: tensor.flip(0),
            "cut short": lambda: tensor[1:],
            "emptied": lambda: tensor.flatten()[:0],
            "transposed": lambda: tensor.transpose(0, -1),
            "in float64": lambda: tensor.double(),
        }
        how = random.choice(sorted(changes))
        tensors[name] = changes[how]().contiguous()
    save_file(tensors, file, {"format": "pt"})
    return f"tensor: {action} {name} {how}"


def _config_value(folder, random, action):
    return f"config: {_edit_json(folder / 'config.json', random, action)}"


def _token(folder, random, action):
    """Takes the vocabulary, the merges, the added tokens and the pipeline equally often."""
    file = folder / "tokenizer.json"
    parts = [("model", "vocab"), ("model", "merges"), ("added_tokens",), None]
    part = random.choice(parts)

    def is_wanted(path):
        return next((each for each in parts[:-1] if path[: len(each)] == each), None) == part

    return f"token: {_edit_json(file, random, action, is_wanted)}"


def _side_files(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    weights = [*folder.glob("*.safetensors"), folder / "config.json"]
    return sorted(file for file in files if file not in weights)


def _side_file(folder, random, action):
    file = random.choice(_side_files(folder))
    name, how = file.relative_to(folder), ""
    if action == "drop":
        file.unlink()
    elif action == "rename":
        file.rename(file.with_name(f"old_{file.name}"))
    elif file.suffix == ".json":
        how = _edit_json(file, random, random.choice(["drop", "rename", "change"]))
    else:
        content, place = file.read_bytes(), random.randrange(file.stat().st_size)
        file.write_bytes(content[:place] + b"x" + content[place + 1 :])
        how = f"at byte {place}"
    return f"side file: {action} {name} {how}"


def _edit_json(file, random, action, is_wanted=lambda path: True):
    document = json.loads(file.read_text())
    *parents, key = path = random.choice(list(filter(is_wanted, _paths(document))))
    holder = document
    for parent in parents:
        holder = holder[parent]
    if action == "change" or (action == "rename" and isinstance(holder, list)):
        holder[key] = _changed(holder[key], random)
        action = f"set to {json.dumps(holder[key])[:40]}"
    else:
        value = holder.pop(key)
        if action == "rename":
            holder[f"{key}_x"] = value
    file.write_text(json.dumps(document))
    return f"{'.'.join(map(str, path))} {action}"


def _paths(value, path=()):
    inner = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, each in inner:
        yield (*path, key)
        yield from _paths(each, (*path, key))


def _changed(value, random):
    match value:
        case bool():
            return not value
        case int():
            return random.choice([value + 1, value - 1, 2 * value + 2])
        case float():
            return random.choice([10 * value + 0.1, value / 10])
        case str():
            return random.choice([value + "x", random.choice(_OTHER_WORDS)])
        case list():
            return random.choice([value[::-1], value[:-1]])
        case dict():
            return random.choice([{}, None])
    return random.choice([True, 8])

"""The suite's tiny models: one of each family, and a few more with awkward sizes."""

import json
import re
import tomllib
from pathlib import Path

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.models import write_tokenizer

_DATA = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
MODELS = {name: {} for name in _DATA["plain"].split()} | _DATA["models"]
MODELS |= {
    f"{name}+without-{path}": MODELS[name]
    for name, settings in _DATA["published"].items()
    for path in settings
    if name not in _DATA["untried"].split()
}
AMX = _DATA["amx"].split()
THOROUGH = _DATA["thorough"].split()


def write_model(folder, name, **changes):
    """A model's name is its family's, with any further word after a plus sign."""
    family, settings = name.partition("+")[0], dict(MODELS[name])
    for key, value in changes.items():
        settings[key] = settings.get(key, {}) | value if key.endswith("_config") else value
    torch.manual_seed(0)
    if family.endswith("Model"):
        model = getattr(diffusers, family)(**settings).to(torch.bfloat16)
    else:
        auto_class = getattr(transformers, settings.pop("class", "AutoModelForCausalLM"))
        config = _shrunk(transformers.AutoConfig.for_model(family), settings)
        model = auto_class.from_config(config, dtype=torch.bfloat16)
    _make_weights_distinct(model)
    model.save_pretrained(folder, save_original_format="+stacked" not in name)
    if family.endswith("Model"):
        return folder
    if "+resaved" not in name:
        _store_as_published(folder / "model.safetensors", family)
    saved = json.loads((folder / "config.json").read_text())
    for path, value in _DATA["published"].get(family, {}).items():
        part, _, key = path.rpartition(".")
        if not name.endswith(f"+without-{path}"):
            (saved[part] if part else saved)[key] = value
    if name.endswith("+draft"):
        _add_draft_layer(folder / "model.safetensors", saved)
    if name.endswith("+text"):  # Its language model is published alone too, and has no class.
        saved = saved["text_config"] | {"dtype": "bfloat16"}
        tensors = load_file(folder / "model.safetensors")
        own = {n: t.clone() for n, t in tensors.items() if n.startswith(("model.", "lm_head."))}
        save_file(own, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(saved))
    write_tokenizer(folder)
    if processor := _DATA["processors"].get(family):
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def _shrunk(default, settings, sizes=_DATA["sizes"]):
    """Returns the family's config with the suite's sizes, in whichever of them it has."""
    known = default.to_dict()
    fields = {key: value for key, value in sizes.items() if key in known}
    for key in default.sub_configs:
        part = getattr(default, key, None)
        if part or key in settings:
            if other := settings.get(key, {}).get("model_type"):
                part = transformers.AutoConfig.for_model(other)
            part = part or default.sub_configs[key]()
            part_sizes = sizes if "text" in key else _DATA["tower_sizes"]
            fields[key] = _shrunk(part, settings.get(key, {}), part_sizes).to_dict()
    fields |= {key: value for key, value in settings.items() if key not in default.sub_configs}
    unset = ["unset", "model_type", *fields.get("unset", ())]
    return type(default)(**{key: value for key, value in fields.items() if key not in unset})


@torch.no_grad()
def _make_weights_distinct(model):
    """Each matrix, block and row gets a size of its own, so that a misplaced scale shows."""
    for parameter in model.parameters():
        if parameter.ndim in (2, 3):
            shape = parameter.shape
            factors = 2 ** (2 * torch.rand(*shape[:-2], 1, 1) + torch.rand(*shape[:-1], 1))
            factors *= 1 + torch.arange(shape[-2]).unsqueeze(1) // 128 % 2
            parameter.copy_(torch.randn(shape) * factors * 0.15 / shape[-1] ** 0.5)
        else:
            parameter.add_(0.1 * torch.randn_like(parameter))


def _store_as_published(file, family):
    """transformers 5 saves these otherwise than their makers did."""
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    if "vision_tower.embeddings.position_embedding.weight" in tensors:
        tower = "vision_tower."
        tensors = {name.replace(tower, f"{tower}vision_model."): t for name, t in tensors.items()}
    for pattern, replacement in _DATA["published_names"].get(family, {}).items():
        tensors = {re.sub(pattern, replacement, name): t for name, t in tensors.items()}
    if family == "qwen3_vl_moe":
        tensors |= {name: t.mT.contiguous() for name, t in tensors.items() if ".experts." in name}
    save_file(tensors, file, {"format": "pt"})


def _add_draft_layer(file, config):
    """No class saves one, so it is made from the last layer, under its makers' names."""
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    settings = config.get("text_config", config)
    count, hidden = settings["num_hidden_layers"], settings["hidden_size"]
    last = re.compile(rf"model\.(language_model\.)?layers\.{count - 1}\.")
    entry, norm = torch.randn(hidden, 2 * hidden) / 20, torch.rand(hidden)
    if "text_config" in config:
        settings["mtp_num_hidden_layers"], layer = 1, "mtp.layers.0."
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        own = {"mtp.fc": entry} | {f"mtp.{name}": norm for name in norms}
    else:
        settings["num_nextn_predict_layers"], layer = 1, f"model.layers.{count}."
        own = {"eh_proj": entry} | dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), norm)
        own["embed_tokens"] = tensors["model.embed_tokens.weight"]
        own["shared_head.head"] = tensors["lm_head.weight"]
        own = {layer + name: tensor for name, tensor in own.items()}
    tensors |= {last.sub(layer, n): t.flip(-1) for n, t in tensors.items() if last.match(n)}
    tensors |= {f"{name}.weight": t.bfloat16().clone() for name, t in own.items()}
    save_file(tensors, file, {"format": "pt"})

"""Reads a checkpoint into modules for a maker to pack, and saves what it packed."""

import json
import shutil
import sys
from importlib.util import find_spec, module_from_spec
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file, save_file


def skip_init(*packages):
    """Lets a package's modules be imported without its `__init__`, which imports all the rest."""
    for name in packages:
        sys.modules[name] = module_from_spec(find_spec(name))


def stand_in_for(*modules):
    """Replaces modules that a maker imports, but that take no part in packing or decoding."""
    sys.modules.update({name: MagicMock() for name in modules})


def read_model(source, dtype=None):
    """Returns modules named as the tensors are. Each `*_proj`, and the head, is a `Linear`."""
    model = torch.nn.Module()
    for file in sorted(source.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            *path, parameter = name.split(".")
            module = model
            for part in path:
                if not hasattr(module, part):
                    is_linear = part.endswith("_proj") or part == "lm_head"
                    child = torch.nn.Linear(1, 1, bias=False) if is_linear else torch.nn.Module()
                    module.add_module(part, child)
                module = getattr(module, part)
            setattr(module, parameter, torch.nn.Parameter(tensor.to(dtype), requires_grad=False))
            if isinstance(module, torch.nn.Linear) and parameter == "weight":
                module.out_features, module.in_features = tensor.shape
    return model


def linear_layers(model, lm_head=False):
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and (lm_head or name != "lm_head")
    }


def column_groups(columns, group_size, shuffled):
    """Returns each column's group. Shuffling stands for ordering by activations."""
    order = torch.randperm(columns) if shuffled else torch.arange(columns)
    return (order // (group_size if group_size > 0 else columns)).int()


def round_groups(quantizer, weight, g_idx):
    """Returns the rounded weight, scales and zeros from a `Quantizer` of the GPTQ lineage."""
    rounded, scales, zeros = weight.float().clone(), [], []
    for group in range(int(g_idx.max()) + 1):
        columns = rounded[:, g_idx == group]
        quantizer.find_params(columns, weight=True)
        rounded[:, g_idx == group] = quantizer.quantize(columns)
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    return rounded.to(weight.dtype), torch.cat(scales, 1), torch.cat(zeros, 1)


def save(source, out, tensors, **settings):
    """Copies the source's other files, and adds the settings to its config."""
    skipped = shutil.ignore_patterns("*.safetensors", "*.safetensors.index.json")
    shutil.copytree(source, out, ignore=skipped, dirs_exist_ok=True)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | settings, indent=2))


def stored(out, module):
    """Returns a module's tensors from the file, with floats widened so that products are exact."""
    return {
        name.removeprefix(f"{module}."): tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in load_file(out / "model.safetensors").items()
        if name.startswith(f"{module}.")
    }


def decoded(names, decode):
    return {f"{name}.weight": decode(name).contiguous().numpy() for name in names}

"""The selection of weights against the real classes of every family."""

import re

import diffusers
import pytest
import torch
import transformers
from compressed_tensors.utils.match import is_match
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.families.meta_models import build, headers, saved_state
from tests.families.refused import REFUSED
from weighbridge.contract.errors import CheckpointError
from weighbridge.families import catalog
from weighbridge.families.experts import unstack_experts
from weighbridge.families.selection import select_weights
from weighbridge.formats.layouts.exclusions import exclusions_of

pytestmark = pytest.mark.filterwarnings("ignore")

# Linear layers that stay as they are, told by the classes that hold them.
LEFT_CLASSES = re.compile(r"Router|Gating$|MoEGate|Head$|Predictions$|PredLayer|Projector|Merger")
LEFT_NAMES = re.compile(
    r".*\.(shared_expert_gate|weights_proj|modality_router|router|gate|input_mix_weight_(up|down)"
    r"|block_inject_weight|(compressor|compressor\.indexer)\.(kv|gate)_proj)(\..*)?"
)


def towers_of(model):
    """Whatever a multimodal model holds beside its language model and its head."""
    parts = dict(model.named_modules())
    for name, module in parts.items():
        if name.rpartition(".")[2] in ("language_model", "text_model"):
            return [
                m
                for n, m in parts.items()
                if not f"{n}.".startswith(f"{name}.")
                and not f"{name}.".startswith(f"{n}.")
                and n
                and module is not m
            ]
    beside = ("image_encoder", "visual_projection", "embed_tokens_extend")
    return [module for name, module in parts.items() if name.endswith(beside)]


def layers_to_quantize(model):
    """Names of linear layers, and of stacks of experts, as the model holds them."""
    left = [model.get_output_embeddings(), *towers_of(model)]
    for name, module in model.named_modules():
        is_left = LEFT_CLASSES.search(type(module).__name__) and module is not model
        if is_left or LEFT_NAMES.fullmatch(name) or name.endswith(("lm_head", "lm_heads")):
            left.append(module)
    inside = {id(part) for module in left if module is not None for part in module.modules()}
    wanted = {}
    for name, module in model.named_modules():
        if id(module) in inside:
            continue
        if isinstance(module, nn.Linear):
            wanted[f"{name}.weight"] = module.weight
        elif type(module).__name__.endswith("Experts"):
            stacks = module.named_parameters(name, recurse=False)
            wanted |= {stack: value for stack, value in stacks if value.dim() == 3}
    return wanted


def check_selection(model, original_format):
    """Returns whether the model is taken. If not, it must be refused by its name."""
    state = saved_state(model, original_format)
    source = unstack_experts(headers(state, model.config.to_dict()))
    try:
        kept = select_weights(source, (), None, False)
    except CheckpointError as error:
        assert error.code == "unsupported_family"
        assert f" {model.config.model_type} model" in error.message
        return False
    assert catalog.FAMILIES[model.config.model_type].kind
    taken = {name: t for name, t in source.tensors.items() if name not in kept}
    wanted = layers_to_quantize(model)
    # Saving may rename a weight, which stays the same object, or split it, which makes new ones.
    by_object = {id(value): name for name, value in model.state_dict(keep_vars=True).items()}
    known = {name: by_object[id(v)] for name, v in state.items() if id(v) in by_object}
    assert {
        n for n in known if n in source.tensors and (n in taken) != (known[n] in wanted)
    } == set()
    assert sum(t.rows * t.cols for t in taken.values()) == sum(w.numel() for w in wanted.values())

    ignore = exclusions_of(source, kept).as_expressions()
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            assert is_match(name, module, "Linear", ignore) == (f"{name}.weight" in wanted), name
    return True


def test_every_causal_family_is_selected_rightly_or_refused_by_name(subtests):
    refused = []
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with subtests.test(family):
            model = build(family)
            is_taken = check_selection(model, original_format=True)
            refused += [] if is_taken else [family]
            if is_taken and any(name.endswith("experts.down_proj") for name in model.state_dict()):
                check_selection(model, original_format=False)
    assert sorted(refused) == sorted(" ".join(REFUSED.values()).split())


def of_kind(kind):
    return sorted(name for name, family in catalog.FAMILIES.items() if family.kind == kind)


@pytest.mark.parametrize("family", of_kind("multimodal"))
def test_multimodal_families_keep_their_towers(family):
    audio = "audio" in family
    auto_class = (
        transformers.AutoModelForSeq2SeqLM if audio else transformers.AutoModelForImageTextToText
    )
    assert check_selection(build(family, auto_class), original_format=True)


@pytest.mark.parametrize("family", of_kind("encoder_decoder"))
def test_encoder_decoders_have_the_layers_of_both_halves_selected(family):
    assert check_selection(build(family, transformers.AutoModelForSeq2SeqLM), original_format=True)


@pytest.mark.parametrize("family", of_kind("diffusion"))
def test_diffusion_transformers_have_the_linear_layers_of_their_blocks_selected(family):
    with torch.device("meta"):
        model = getattr(diffusers, family)()
    source = headers(model.state_dict(), {"_class_name": family})
    taken = source.tensors.keys() - select_weights(source, (), None, False).keys()
    blocks = [
        (name, stack)
        for name, stack in model.named_modules()
        if isinstance(stack, nn.ModuleList)
        and "Block" in type(stack[0] if stack else None).__name__
    ]
    assert taken == {
        f"{name}.weight"
        for prefix, stack in blocks
        for name, module in stack.named_modules(prefix=prefix)
        if isinstance(module, nn.Linear)
    }

"""Finds the stock class that a checkpoint is for, and builds it around any tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.embedder import MODULES_NAME
from weighbridge.checkpoint.small_files import small_files_folder, stock_settings
from weighbridge.families.catalog import architecture_of, family_name, is_diffusers
from weighbridge.runner.faults import CannotRun, UnknownClassError, attempt, lacks_library

NO_OWN_CODE = "and a checkpoint's own code is never run"


@dataclass(frozen=True)
class Fit:
    """A fit lists where the tensors and the class disagree, under the class's names."""

    missing: list[str]
    unused: list[str]
    misshapen: list[tuple[str, tuple[int, ...], tuple[int, ...]]]
    """Each has a name, the stored shape and the needed one."""


def load_config(checkpoint: Checkpoint) -> Any:
    family = checkpoint.setting("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise UnknownClassError(f"transformers does not know the family {family!r}, {NO_OWN_CODE}")
    with attempt("transformers refuses its config"), small_files_folder(checkpoint) as folder:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def class_of(checkpoint: Checkpoint) -> Any:
    """Returns the class that the config names, or else the fullest one of its family."""
    if is_diffusers(checkpoint):
        return _diffusers_class(checkpoint)
    config = load_config(checkpoint)
    named: Any = getattr(transformers, architecture_of(checkpoint) or "-", None)
    fitting = (type(config), type(config.get_text_config()))
    if not _is_subclass(named, transformers.PreTrainedModel) or named.config_class not in fitting:
        named = None
    mappings = [transformers.MODEL_MAPPING]
    if MODULES_NAME in checkpoint.side_files:  # sentence-transformers leaves a text head out.
        named = None if named and named.can_generate() else named
    elif config.is_encoder_decoder:
        mappings[:0] = [
            transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
            transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        ]
    elif type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        mappings[:0] = [
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        ]
    found = named or next((each[type(config)] for each in mappings if type(config) in each), None)
    if not _is_subclass(found, transformers.PreTrainedModel):
        raise UnknownClassError(
            f"transformers has no one model of the family {config.model_type!r}"
        )
    return found


def _diffusers_class(checkpoint: Checkpoint) -> Any:
    import diffusers

    name = family_name(checkpoint)
    found = getattr(diffusers, name, None)
    if not _is_subclass(found, diffusers.ModelMixin):
        raise UnknownClassError(f"diffusers has no model {name!r}, {NO_OWN_CODE}")
    return found


def _is_subclass(value: Any, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def build(
    model_class: Any, checkpoint: Checkpoint, state: Mapping[str, torch.Tensor], on_meta: bool
) -> tuple[Any, Fit]:
    """Builds the class from the checkpoint's config, and loads `state` as its library would."""
    try:
        with attempt("its class cannot be built and filled"):
            if issubclass(model_class, transformers.PreTrainedModel):
                return _build_in_transformers(model_class, checkpoint, state, on_meta)
            return _build_in_diffusers(model_class, checkpoint, state, on_meta)
    except CannotRun as obstacle:
        if lacks_library(obstacle):
            raise UnknownClassError(str(obstacle)) from obstacle
        raise


def _build_in_transformers(
    model_class: Any, checkpoint: Checkpoint, state: Mapping[str, torch.Tensor], on_meta: bool
) -> tuple[Any, Fit]:
    config = load_config(checkpoint)
    if model_class.config_class is not type(config):
        config = config.get_text_config()
    module, loading = model_class.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=torch.float32,
        device_map="meta" if on_meta else None,
        experts_implementation="eager",  # This one asks for each expert by itself.
        use_kernels=False,  # They would be fetched from the Hub.
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    misshapen = [(n, tuple(a), tuple(b)) for n, a, b in sorted(loading["mismatched_keys"])]
    missing, unused = sorted(loading["missing_keys"]), sorted(loading["unexpected_keys"])
    return module.eval(), Fit(missing, unused, misshapen)


def _build_in_diffusers(
    model_class: Any, checkpoint: Checkpoint, state: Mapping[str, torch.Tensor], on_meta: bool
) -> tuple[Any, Fit]:
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=on_meta):
        module = model_class.from_config(stock_settings(checkpoint.config))
    state = module._fix_state_dict_keys_on_load(dict(state))  # It renames old attention layers.
    needed = module.state_dict()
    misshapen = [
        (name, tuple(state[name].shape), tuple(value.shape))
        for name, value in needed.items()
        if name in state and state[name].shape != value.shape
    ]
    if not on_meta:
        module.load_state_dict(state, strict=False, assign=True)
    missing, unused = sorted(needed.keys() - state.keys()), sorted(state.keys() - needed.keys())
    return module.eval(), Fit(missing, unused, misshapen)

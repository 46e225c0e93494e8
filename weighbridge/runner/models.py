"""Builds a runnable model from a checkpoint, with transformers' classes and never its own code."""

import inspect
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.errors import WeighbridgeError
from weighbridge.families.experts import transposed_stacks
from weighbridge.families.roles import module_of
from weighbridge.formats.side_files import has_tokenizer, is_tokenizer_file
from weighbridge.parallel import Pool
from weighbridge.report import Finding
from weighbridge.runner.devices import is_out_of_gpu_memory
from weighbridge.runner.fetching import Prefetcher
from weighbridge.runner.kv_cache import KvHook, hooked_cache, rounding_hook
from weighbridge.runner.lazy_weights import Loader, lazy_weight, move_to, transposed_stack


class CannotRun(Exception):
    """Says why a model cannot be run here, as a clause."""


@dataclass
class Model:
    module: Any
    loader: Loader
    findings: list[Finding]
    """One that fails means that the weights do not fill the model."""

    on_kv: KvHook | None

    def cache_options(self, keeps_states: bool) -> dict[str, Any]:
        if self.on_kv is None:
            return {"use_cache": keeps_states}
        cache = hooked_cache(self.module.config, self.on_kv, keeps_states)
        is_renamed = "cache" in inspect.signature(self.module.forward).parameters
        return {"use_cache": True, "cache" if is_renamed else "past_key_values": cache}

    def unrounded_inputs(self) -> list[Finding]:
        """Known only once the model has run."""
        if not (names := sorted(self.loader.unrounded)):
            return []
        message = (
            f"{len(names)} layers, such as {module_of(names[0])}, ran on their stored weights but "
            "on unrounded inputs: transformers does not run them as linear layers."
        )
        return [Finding(severity="info", code="inputs_not_rounded", message=message)]


@contextmanager
def attempt(clause: str) -> Iterator[None]:
    """transformers fails in many ways on a model that it does not know."""
    try:
        yield
    except (WeighbridgeError, CannotRun, MemoryError):
        raise
    except Exception as error:
        # These say nothing of the model. On the CPU, torch has no class of error for it.
        if is_out_of_gpu_memory(error):
            raise
        if "DefaultCPUAllocator" in str(error):
            raise MemoryError(str(error)) from error
        cause = " ".join(str(error).split())[:300]
        raise CannotRun(f"{clause} ({type(error).__name__}: {cause})") from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _stock_settings(value: Any) -> Any:
    """Less the settings that make transformers fetch or import code, such as attention kernels."""
    if not isinstance(value, dict):
        return value
    return {
        key: _stock_settings(inner)
        for key, inner in value.items()
        if key != "auto_map" and not key.startswith("_") and "_implementation" not in key
    }


@contextmanager
def _config_folder(checkpoint: Checkpoint) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="weighbridge-") as folder:
        Path(folder, CONFIG_NAME).write_text(json.dumps(_stock_settings(checkpoint.config)))
        yield Path(folder)


def load_config(checkpoint: Checkpoint) -> Any:
    family = checkpoint.setting("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise CannotRun(
            f"transformers does not know the family {family!r}, and a checkpoint's own code is "
            "never run"
        )
    with attempt("transformers refuses its config"), _config_folder(checkpoint) as folder:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CannotRun(f"transformers has no causal language model of the family {family!r}")
    return config


def load_tokenizer(*checkpoints: Checkpoint) -> Any:
    """That of the first checkpoint that has one."""
    checkpoint = next((c for c in checkpoints if has_tokenizer(c.side_files)), checkpoints[0])
    with attempt("its tokenizer does not load"), _config_folder(checkpoint) as folder:
        for name, file in checkpoint.side_files.items():
            if is_tokenizer_file(name):
                (folder / name).write_bytes(file.read_all().removeprefix(b"\xef\xbb\xbf"))
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def load_model(
    checkpoint: Checkpoint, device: torch.device, resident: bool = True, prefetch_bytes: int = 0
) -> Model:
    """In float32, so that the arithmetic adds no rounding of its own. No matrix is read yet."""
    config = load_config(checkpoint)
    tensors, stacks = checkpoint.tensors, transposed_stacks(checkpoint)
    # Built on the CPU: given a device, transformers reserves room there for all the weights.
    pool = Pool(any(tensor.remote for tensor in tensors.values()))
    loader = Loader(pool, torch.device("cpu"), resident)
    stacked = {layer for experts in stacks.values() for expert in experts for layer in expert}
    state = {name: lazy_weight(t, loader) for name, t in tensors.items() if t not in stacked}
    state |= {name: transposed_stack(experts, loader) for name, experts in stacks.items()}
    with attempt("transformers cannot build it"):
        model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        if model_class.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
        module, loading = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=torch.float32,
            experts_implementation="eager",  # the one that asks for each expert by itself
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    if device != loader.device:
        move_to(module, loader, device)
    if prefetch_bytes:
        loader.prefetcher = Prefetcher(device, prefetch_bytes)
    return Model(module.eval(), loader, _unfilled(checkpoint, loading), rounding_hook(checkpoint))


def _unfilled(checkpoint: Checkpoint, loading: dict[str, Any]) -> list[Finding]:
    wrong = [(name, "missing_tensor", "lacks it") for name in loading["missing_keys"]]
    wrong += [
        (name, "wrong_shape", f"holds {tuple(stored)} in place of {tuple(needed)}")
        for name, stored, needed in loading["mismatched_keys"]
    ]
    findings = [
        Finding(
            severity="fail",
            code=code,
            tensor=name,
            message=f"config.json calls for {name}, and {checkpoint.uri} {problem}",
        )
        for name, code, problem in sorted(wrong)
    ]
    if unused := sorted(loading["unexpected_keys"]):
        message = f"The model does not use {len(unused)} tensors, such as {unused[0]}."
        findings.append(Finding(severity="info", code="unused_tensors", message=message))
    return findings

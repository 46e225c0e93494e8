"""Other tools' integer and NF4 checkpoints of SmolLM2, made once and kept.

Beside each folder lies `<name>.expected.safetensors`: the first two layers' matrices as the tool
itself decodes them, with scales widened to float32 so that no product is rounded.

Run from the checkout: python -m benchmarks.peer_integers [name ...]
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks.peers import peer_python
from benchmarks.processes import WORK
from tests.makers.packages import AUTOAWQ, BITSANDBYTES, GPTQMODEL, environment, install
from weighbridge.runner.texts import calibration_text

GROUP_SIZE = 64  # The usual 128 does not divide the hidden size, 576.
_WINDOWS, _WINDOW_TOKENS = 16, 256
# AWQ runs every layer twenty times over.
_AWQ_WINDOWS = 8

_PROLOGUE = """
import json, sys, torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

source, output, windows, options = json.load(sys.stdin)
tokenizer = AutoTokenizer.from_pretrained(source)
torch.manual_seed(0)

def save_expected(decode):
    tensors = load_file(f"{output}/model.safetensors")
    layers = ("model.layers.0.", "model.layers.1.")
    modules = {n.split("_proj.")[0] + "_proj" for n in tensors if "_proj." in n}
    expected = {}
    for module in (m for m in modules if m.startswith(layers)):
        own = {n[len(module) + 1 :]: t for n, t in tensors.items() if n.startswith(f"{module}.")}
        own = {n: t.float() if t.is_floating_point() else t for n, t in own.items()}
        expected[f"{module}.weight"] = decode(own).contiguous()
    save_file(expected, f"{output}.expected.safetensors")
"""
_LLM_COMPRESSOR = """
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier

# AWQModifier pins memory, which fails where there is no GPU.
torch.Tensor.pin_memory = lambda tensor: tensor
scheme = preset_name_to_scheme(options["scheme"], ["Linear"])
if scheme.weights.group_size:
    scheme.weights.group_size = options["group_size"]
settings = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
steps = {
    "round": lambda: QuantizationModifier(**settings),
    "gptq": lambda: GPTQModifier(**settings),
    "awq": AWQModifier,
    "smoothquant": lambda: SmoothQuantModifier(smoothing_strength=0.8),
}
data = {}
if windows:
    rows = {"input_ids": windows, "attention_mask": [[1] * len(w) for w in windows]}
    data = {"dataset": Dataset.from_dict(rows), "num_calibration_samples": len(windows)}
model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
oneshot(model=model, recipe=[steps[step]() for step in options["steps"]], **data)
model.save_pretrained(output)
tokenizer.save_pretrained(output)
config = json.load(open(f"{output}/config.json"))["quantization_config"]
compressor = BaseCompressor.get_value_from_registry(config["format"])
save_expected(lambda own: compressor.decompress(own, scheme)["weight"])
"""
_GPTQMODEL = """
import os
os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # On two cores it chooses one, and then demands two.
from gptqmodel import GPTQConfig, GPTQModel
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

config = GPTQConfig(**options, device="cpu", offload_to_disk=False)
model = GPTQModel.load(source, config)
model.quantize([{"input_ids": w, "attention_mask": [1] * len(w)} for w in windows], backend="torch")
model.save(output)

def decode(own):
    sizes = len(own["g_idx"]), own["scales"].shape[1]
    layer = TorchLinear(config.bits, config.group_size, config.sym, config.desc_act, *sizes)
    layer.load_state_dict(own, assign=True)
    convert_gptq_v1_to_v2_format_module(layer, config.bits, config.pack_dtype)
    return layer.dequantize_weight().T

save_expected(decode)
"""
# AutoAWQ works in float16, which most CPUs multiply very slowly, so the search is in float32.
_AUTOAWQ = """
from unittest.mock import MagicMock
sys.modules["datasets"] = MagicMock()  # It would only fetch calibration text.
from awq import AutoAWQForCausalLM
from awq.utils.packing_utils import dequantize_gemm

# The search saves weights by `.cpu()`, which on a CPU is no copy, and so it would ruin them.
torch.Tensor.cpu = torch.Tensor.clone
model = AutoAWQForCausalLM.from_pretrained(source, torch_dtype=torch.float32, device_map="cpu")
data = {"calib_data": windows, "max_calib_seq_len": len(windows[0])}
model.quantize(tokenizer, options, **data, apply_clip=False, export_compatible=True)
model.model.half()
model.pack()
model.save_quantized(output)
tokenizer.save_pretrained(output)
save_expected(lambda own: dequantize_gemm(**own, bits=4, group_size=options["q_group_size"]).T)
"""
_BITSANDBYTES = """
from bitsandbytes.functional import QuantState, dequantize_4bit
from transformers import BitsAndBytesConfig

config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16", **options)
model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
model.save_pretrained(output)
tokenizer.save_pretrained(output)

def decode(own):
    codes = own.pop("weight")
    state = QuantState.from_dict(own, "cpu")
    state.dtype = torch.float32
    return dequantize_4bit(codes, state)

save_expected(decode)
"""
_GPTQMODEL_NEEDS = (
    "pypcre==0.6.4",
    "tokenicer==0.0.14",
    "logbar==0.4.15",
    "device-smi==0.5.7",
    "defuser==0.0.28",
)
# These are of the time of AutoAWQ's last release.
_AUTOAWQ_NEEDS = ("transformers==4.51.3", "tokenizers==0.21.1", "huggingface_hub==0.30.2")


def source_model() -> Path:
    """This is the base model, whereas `checkpoints.smollm2` is the one tuned on instructions."""
    files = ["*.json", "merges.txt", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=files))


def llm_compressor(scheme: str, *steps: str) -> Path:
    """The steps are `round`, `gptq`, `awq` and `smoothquant`."""
    name = "-".join(["llm-compressor", scheme.lower().replace("_", "-"), *steps])
    windows = 0 if steps == ("round",) else _AWQ_WINDOWS if "awq" in steps else _WINDOWS
    options = {"scheme": scheme, "steps": steps, "group_size": GROUP_SIZE}
    return _make(name, _LLM_COMPRESSOR, options, windows, python=peer_python())


def gptqmodel(*, desc_act: bool) -> Path:
    """The format is GPTQ v1, symmetric, with 4 bits."""
    name = "gptqmodel" + "-desc-act" * desc_act
    options = {"bits": 4, "group_size": GROUP_SIZE, "sym": True, "desc_act": desc_act}
    packages = [install("gptqmodel", *GPTQMODEL), install("gptqmodel-needs", *_GPTQMODEL_NEEDS)]
    return _make(name, _GPTQMODEL, options, _WINDOWS, packages)


def autoawq() -> Path:
    """The search for clipping ranges is left out: on a CPU it takes longer than all the rest."""
    options = {"w_bit": 4, "q_group_size": GROUP_SIZE, "zero_point": True, "version": "GEMM"}
    packages = [install("autoawq", *AUTOAWQ), install("autoawq-needs", *_AUTOAWQ_NEEDS)]
    # Unlike ours, llm-compressor's environment has no `kernels` for the old transformers to find.
    return _make("autoawq-gemm", _AUTOAWQ, options, _AWQ_WINDOWS, packages, peer_python())


def bitsandbytes() -> Path:
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    packages = [install("bitsandbytes", *BITSANDBYTES)]
    return _make("bitsandbytes-nf4-nested", _BITSANDBYTES, options, 0, packages)


OUTPUTS: Mapping[str, Callable[[], Path]] = {
    "llm-compressor-w4a16-round": partial(llm_compressor, "W4A16", "round"),
    "llm-compressor-w4a16-gptq": partial(llm_compressor, "W4A16", "gptq"),
    "llm-compressor-w4a16-asym-awq-round": partial(llm_compressor, "W4A16_ASYM", "awq", "round"),
    "llm-compressor-w8a8-smoothquant-gptq": partial(llm_compressor, "W8A8", "smoothquant", "gptq"),
    "gptqmodel-desc-act": partial(gptqmodel, desc_act=True),
    "autoawq-gemm": autoawq,
    "bitsandbytes-nf4-nested": bitsandbytes,
}


def _calibration_windows(count: int) -> list[list[int]]:
    """Our calibration text fills about five windows, and Python's reference manual the rest."""
    text = "\n\n".join([calibration_text(), *(t[:1500] for _, t in sorted(topics.items()))])
    tokens = Tokenizer.from_file(str(source_model() / "tokenizer.json")).encode(text).ids
    return [tokens[n * _WINDOW_TOKENS : (n + 1) * _WINDOW_TOKENS] for n in range(count)]


def _make(
    name: str,
    script: str,
    options: Mapping[str, object],
    windows: int,
    packages: Sequence[Path] = (),
    python: Path = Path(sys.executable),
) -> Path:
    folder = WORK / "integers" / name
    if not folder.with_name(f"{name}.expected.safetensors").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        orders = [str(source_model()), str(folder), _calibration_windows(windows), options]
        subprocess.run(
            [python, "-c", _PROLOGUE + script],
            input=json.dumps(orders).encode(),
            stdout=2,
            cwd=folder.parent,  # GPTQModel leaves logs in its working folder.
            env=environment(*packages),
            check=True,
        )
    return folder


if __name__ == "__main__":
    for name in sys.argv[1:] or OUTPUTS:
        print(OUTPUTS[name](), flush=True)

"""Stores a tiny model in the forms in which its makers publish theirs. Only torch rounds here."""

import json
import re

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_EXPERT = re.compile(r".*\.experts\.\d+\.\w+\.weight")
_KEPT = re.compile(r"vis|projector|embed|head|norm|\.(gate|router)\.|conv|compressor|weights_proj")


def rewrite(folder, change, **settings):
    """`change` takes a name and a tensor, and returns what replaces them, or None."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= change(name, tensor) or {name: tensor}
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))


def _is_linear(name, tensor):
    is_stack = tensor.ndim == 3 and re.search(r"(experts|moe)\.\w+_proj", name)
    return (is_stack or (tensor.ndim == 2 and name.endswith(".weight"))) and not _KEPT.search(name)


def _kept(folder):
    tensors = load_file(folder / "model.safetensors").items()
    matrices = (n for n, t in tensors if t.ndim == 2 and not _is_linear(n, t))
    return [name.removesuffix(".weight") for name in matrices if name.endswith(".weight")]


def in_blocks(weight, rows, cols, as_powers_of_two=False):
    """Returns FP8 codes, and the scale of each block of the last two axes."""
    *_, height, width = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -width % cols, 0, -height % rows))
    blocks = padded.unflatten(-1, (-1, cols)).unflatten(-3, (-1, rows))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
    scales = scales.log2().ceil().exp2() if as_powers_of_two else scales
    codes = (blocks / scales).clamp(-448, 448).reshape(padded.shape)[..., :height, :width]
    return codes.to(E4M3), scales.squeeze((-3, -1))


def in_mxfp4(weight):
    """Returns two codes a byte, and each 32 columns' exponent as a byte."""
    blocks = weight.float().unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    scaled = (blocks / exponents.exp2()).flatten(-2)
    codes = (scaled.abs()[..., None] - _E2M1).abs().argmin(-1) + 8 * (scaled < 0)
    packed = codes[..., ::2] | codes[..., 1::2] << 4
    return packed.to(torch.uint8), (exponents[..., 0] + 127).to(torch.uint8)


def _beside(name, ending):
    return (
        f"{name.removesuffix('weight')}{ending}" if name.endswith(".weight") else f"{name}_{ending}"
    )


def bf16(folder):
    pass


def block_fp8(folder):
    def change(name, tensor):
        if _is_linear(name, tensor):
            codes, scales = in_blocks(tensor, 128, 128)
            return {name: codes, f"{name}_scale_inv": scales}
        return None

    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
    declared |= {"weight_block_size": [128, 128], "modules_to_not_convert": _kept(folder)}
    rewrite(folder, change, quantization_config=declared)


def static_fp8(folder):
    """Mistral's has one scale for a layer, or for each expert, and one for its inputs."""

    def change(name, tensor):
        if _is_linear(name, tensor):
            codes, scales = in_blocks(tensor, *tensor.shape[-2:])
            inputs = torch.full(tensor.shape[:-2], 0.05)
            scales = scales if tensor.ndim == 3 else scales.reshape(())
            return {
                name: codes,
                f"{name}_scale_inv": scales,
                _beside(name, "activation_scale"): inputs,
            }
        return None

    kept = ["model.vision_tower", "model.multi_modal_projector", "lm_head", "gate"]
    declared = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    rewrite(folder, change, quantization_config=declared | {"modules_to_not_convert": kept})


def fp8_with_fp4_experts(folder, block=128, **settings):
    def change(name, tensor):
        if _EXPERT.fullmatch(name):
            codes, scales = in_mxfp4(tensor)
            return {name: codes.view(torch.int8), _beside(name, "scale"): scales.view(E8M0)}
        if _is_linear(name, tensor):
            codes, scales = in_blocks(tensor, block, block, as_powers_of_two=True)
            return {name: codes, _beside(name, "scale"): scales.to(E8M0)}
        return None

    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
    declared |= {"scale_fmt": "ue8m0", "weight_block_size": [block, block]}
    rewrite(folder, change, quantization_config=declared, expert_dtype="fp4", **settings)


def deepseek_v41(folder):
    """transformers has no class of it, so this is V4 with V4.1's blocks and a table of n-grams."""
    fp8_with_fp4_experts(
        folder, 32, model_type="deepseek_v41", architectures=["DeepseekV41ForCausalLM"]
    )
    codes, scales = in_blocks(torch.randn(96, 64), 1, 32, as_powers_of_two=True)
    table = {"layers.1.engram.embed.weight": codes, "layers.1.engram.embed.scale": scales.to(E8M0)}
    rewrite(folder, lambda name, tensor: {name: tensor} | table)


def gpt_oss_mxfp4(folder):
    def change(name, tensor):
        if tensor.ndim == 3:
            codes, scales = in_mxfp4(tensor.mT)
            return {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}
        return None

    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    declared = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    rewrite(folder, change, quantization_config=declared)


def _of_experts(format, **weights):
    weights |= {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": [r"re:(?!.*\.experts\.).*"],
    }


def int4_experts(folder):
    def change(name, tensor):
        if _EXPERT.fullmatch(name):
            groups = tensor.float().unflatten(1, (-1, 32))
            scales = (groups.abs().amax(-1, keepdim=True) / 7.5).bfloat16()
            codes = (groups / scales).round().clamp(-8, 7).flatten(1).to(torch.int8)
            parts = {"packed": pack_to_int32(codes, 4), "scale": scales[..., 0]}
            parts["shape"] = torch.tensor(tensor.shape, dtype=torch.int32)
            return {f"{name}_{part}": value for part, value in parts.items()}
        return None

    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"] | {
        "quantization_config": _of_experts("pack-quantized", type="int")
    }
    rewrite(folder, change, text_config=text)


def kimi_k3(folder):
    """transformers has no class of it, so this is Kimi Linear under K3's name."""

    def change(name, tensor):
        if _EXPERT.fullmatch(name):
            return dict(zip((f"{name}_packed", f"{name}_scale"), in_mxfp4(tensor), strict=True))
        return None

    declared = _of_experts("mxfp4-pack-quantized", type="float", scale_dtype="torch.uint8")
    names = {"model_type": "kimi_k3", "architectures": ["KimiK3ForConditionalGeneration"]}
    rewrite(folder, change, quantization_config=declared, **names)


def mxfp8(folder, scale_name="weight_scale_inv", declared=None):
    def change(name, tensor):
        if _is_linear(name, tensor):
            codes, scales = in_blocks(tensor, 1, 32, as_powers_of_two=True)
            return {name: codes, _beside(name, scale_name): scales.to(E8M0).view(torch.uint8)}
        return None

    minimax = {
        "quant_method": "mxfp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [1, 32],
    }
    rewrite(
        folder, change, quantization_config=declared or minimax | {"ignored_layers": _kept(folder)}
    )

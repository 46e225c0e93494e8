"""What kind of layer a weight belongs to, told from its name, its shape and the model's family."""

import re
from enum import StrEnum
from functools import lru_cache

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.families.catalog import family_of, is_diffusers


class Role(StrEnum):
    LINEAR = "a linear layer"
    HEAD = "an output head"
    EMBEDDING = "an embedding"
    ROUTER = "a router"
    TOWER = "part of a vision or audio tower, or of its projector"
    UNSCALED = "a linear layer for which runtimes load no scale"
    STEM = "outside the model's repeated blocks"
    OTHER = "not the weight of a linear layer"


_NUMBER = re.compile(r"\.\d+")
_BLOCK = re.compile(r"\.\d+\.\w+\.")
_TOWER = re.compile(
    r"((?:[^\d.]\w*+\.)*?)(visual\w*|(?:vision|audio|image|speech)_\w+|\w+_tower|\w+_projector"
    r"|embed_(?:vision|audio)|connector|merger|aligner|resampler|mlp1|vpm|vqmodel)(?=\.|$)"
)
_LANGUAGE_MODEL = re.compile(r"(\w+\.)*?(language_model|text_model)\.")
# The entry to a draft layer; sparse attention's head weights and compressors; and what mixes
# several residual streams.
_UNSCALED = re.compile(
    r"(.*\.)?(eh_proj|mtp\.fc|weights_proj|compressor\.(wkv|wgate)"
    r"|compressor\.(indexer\.)?(kv|gate)_proj"
    r"|input_mix_weight_(up|down)|block_inject_weight|\w+_res_proj)\.weight"
)
_CONV1D = (".attn.c_attn.weight", ".attn.c_proj.weight", ".mlp.c_fc.weight", ".mlp.c_proj.weight")
_BY_MODULE_NAME = (
    (Role.ROUTER, r".*\.(gate|router|modality_router|shared_expert_gate)(\..*)?"),
    (
        Role.HEAD,
        r"(.*\.)?(\w*lm_heads?|shared_head|cls|embed_out|unembed|score|classifier)(\..*)?"
        r"|output|head|decoder|proj_out|output_projection|lm_loss"
        r"|(pred_layer|generator_predictions)\..*",
    ),
    (Role.LINEAR, r".*embed\w*_(proj|mapping)\w*(\.\d+)?|.*attn\.relative_pos_embeddings"),
    (
        Role.EMBEDDING,
        r"(.*\.)?(\w*embed\w*|\w+_emb|wte|wpe|shared|\w*attention_bias|bias_values)(\.\d+)?"
        r"|transformer\.w",
    ),
    (Role.OTHER, r"(.*\.)?(\w*(norm|conv)\w*|ln_\w+|\w+_ln)(\.\d+)?"),
)
_ROLE = re.compile("|".join(f"(?P<r{n}>{names})" for n, (_, names) in enumerate(_BY_MODULE_NAME)))


def module_of(tensor_name: str) -> str:
    return tensor_name.removesuffix(".weight")


def is_matrix(tensor: Tensor) -> bool:
    return tensor.name.endswith(".weight") and len(tensor.shape) == 2 and tensor.is_float


def is_indexer_key(name: str) -> bool:
    """vLLM fuses this layer of sparse attention with an unquantized one, and decodes only FP8."""
    return name.endswith(".indexer.wk.weight")


def is_conv1d(checkpoint: Checkpoint, name: str) -> bool:
    """Returns whether the model's class holds this linear layer's weight as [in, out]."""
    return name.endswith(_CONV1D) and family_of(checkpoint).has_conv1d


def name_in_tower(name: str) -> str | None:
    """Returns the name without the prefix that runtimes rename, or None outside a tower."""
    found = _TOWER.match(name)
    return name[found.end(1) :] if found else None


def role_of(tensor: Tensor) -> Role:
    """Returns what the tensor's layer is, wherever in a model it stands."""
    if not is_matrix(tensor) or 0 in tensor.shape:
        return Role.OTHER
    return _role_by_name(_NUMBER.sub(".0", module_of(tensor.name)))


@lru_cache(maxsize=4096)  # without their numbers, even the largest model has few names
def _role_by_name(module: str) -> Role:
    found = _ROLE.fullmatch(module)
    return _BY_MODULE_NAME[int(str(found.lastgroup)[1:])][0] if found else Role.LINEAR


def has_language_model(checkpoint: Checkpoint) -> bool:
    """Returns whether the language model is one part of several."""
    return any(_LANGUAGE_MODEL.match(name) for name in checkpoint.tensors)


def roles_of(checkpoint: Checkpoint) -> dict[str, Role]:
    """Where the family is not known, a matrix outside the blocks may well be an embedding."""
    trusted = family_of(checkpoint).kind in ("causal", "multimodal")
    composite = has_language_model(checkpoint) and not is_diffusers(checkpoint)

    def role(tensor: Tensor) -> Role:
        general = role_of(tensor)
        if general is not Role.OTHER and name_in_tower(module_of(tensor.name)):
            return Role.TOWER
        if general is not Role.LINEAR:
            return general
        if _UNSCALED.fullmatch(tensor.name):
            return Role.UNSCALED
        if composite and not (_LANGUAGE_MODEL.match(tensor.name) or tensor.name.startswith("mtp.")):
            return Role.TOWER
        return general if trusted or _BLOCK.search(tensor.name) else Role.STEM

    return {name: role(tensor) for name, tensor in checkpoint.tensors.items()}


def has_tied_head(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.setting("tie_word_embeddings")) or not any(
        role_of(tensor) is Role.HEAD for tensor in checkpoint.tensors.values()
    )


def without_prefix(name: str) -> str:
    """Returns a name from its list of blocks on, as runtimes put other prefixes before that."""
    found = re.search(r"[^.]+\.\d+\..*", name)
    return found[0] if found else name.rpartition(".")[2]


def kind_of(name: str) -> str:
    """Returns a name that is the same for a tensor's peers in other layers and experts."""
    return re.sub(r"(?<![a-zA-Z\d])\d+", "*", name)

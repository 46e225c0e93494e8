"""Bytes that other people's quantizers wrote, as NumPy matrices."""

import torch
from safetensors.torch import load_file

from tests.shared import shared_path


def to_numpy(tensor):
    dtype = str(tensor.dtype).removeprefix("torch.")
    return torch.atleast_2d(tensor).view(torch.uint8).numpy().view(dtype)


def golden_tensors(name):
    return load_file(shared_path(f"fixtures/golden/{name}.safetensors"))


def golden(name):
    return {key: to_numpy(tensor) for key, tensor in golden_tensors(name).items()}

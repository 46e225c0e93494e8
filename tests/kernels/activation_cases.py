"""Every way to round activations, and values that are hard for them."""

import torch

from weighbridge.checkpoint.encoding import InputQuantization

SCHEMES = {
    "token": InputQuantization("token"),
    "token, 240, bfloat16 scale": InputQuantization("token", 240, "bfloat16"),
    "tensor": InputQuantization("tensor"),
    "static": InputQuantization("tensor", 240, static_scale=lambda: 0.0123),
    "group": InputQuantization("group"),
    "group, e8m0": InputQuantization("group", scale_dtype="e8m0"),
    "int8": InputQuantization("token", 127, codes="int8"),
    "nvfp4": InputQuantization("group", group_size=16, codes="nvfp4", static_scale=lambda: 0.004),
    "mxfp4": InputQuantization("group", group_size=32, codes="mxfp4"),
}


def inputs():
    generator = torch.Generator().manual_seed(0)
    ordinary = torch.randn((2, 5, 200), generator=generator)
    hard = ordinary[0] * torch.tensor([0, 1e-42, 1e-37, 1e36, 1])[:, None]
    hard[4] = torch.arange(-100, 100) * 4.5 + 2  # It holds ties, and its largest is 448.
    hard[4, 0] = -448
    broken = ordinary[0, :2].clone()
    broken[0, 3], broken[1, 150] = torch.nan, -torch.inf
    wide = torch.randn((2, 17000), generator=generator)
    return [ordinary, ordinary.bfloat16(), ordinary.half().mT, hard, broken, wide]

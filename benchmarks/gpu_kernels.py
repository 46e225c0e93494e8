"""Quantizes a square bfloat16 matrix that is already on the GPU.

The copy moves as many bytes as the kernel must read and write, so the ratio of their speeds is the
kernel's share of the device's copy bandwidth. One scale for a whole tensor needs two reads.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.table import Row, Timing
from benchmarks.timing import time_in_turns
from weighbridge.torch.arrays import to_numpy
from weighbridge_kernels import fp4, fp8
from weighbridge_kernels.blocks import Block
from weighbridge_kernels.gpu import fp4 as gpu_fp4
from weighbridge_kernels.gpu import fp8 as gpu_fp8
from weighbridge_kernels.gpu import scores as gpu_scores

_LIMIT = fp8.E4M3_MAX
_GLOBAL_SCALE = fp4.global_scale_for(0.125)
# Launches queue up behind each other, so that Python's share of the time is hidden.
_LAUNCHES = 20

Made = tuple[torch.Tensor, torch.Tensor]


def _fp8_in_torch(weight: torch.Tensor, block: Block) -> Made:
    blocks = weight.view(len(weight) // block[0], block[0], -1, block[1]).float()
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / _LIMIT
    return (blocks / scales).clamp(-_LIMIT, _LIMIT).to(torch.float8_e4m3fn), scales


def _e2m1_codes(quotients: torch.Tensor) -> torch.Tensor:
    a = quotients.abs()
    above = [a > 0.25, a >= 0.75, a > 1.25, a >= 1.75, a > 2.5, a >= 3.5, a > 5]
    codes = sum(step.to(torch.uint8) for step in above) + 8 * (quotients < 0).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _nvfp4_in_torch(weight: torch.Tensor, search: bool) -> Made:
    blocks = weight.view(-1, fp4.NVFP4_BLOCK).float()
    exact = blocks.abs().amax(dim=1, keepdim=True) / (fp4.E2M1_MAX * _GLOBAL_SCALE)
    best = defaults = exact.clamp(2**-9, _LIMIT).to(torch.float8_e4m3fn).view(torch.uint8)

    def divisors(scale_bytes: torch.Tensor) -> torch.Tensor:
        return scale_bytes.view(torch.float8_e4m3fn).float() * _GLOBAL_SCALE

    least = torch.full_like(exact, torch.inf)
    for offset in (0, -2, -1, 1, 2, 3, 4, 5, 6) if search else ():
        tried = (defaults.int() + offset).clamp(1, 0x7E).to(torch.uint8)
        sizes = blocks.abs() / divisors(tried)
        step = torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1.0, 2.0))
        misses = sizes - (sizes.clamp(max=fp4.E2M1_MAX) / step).round() * step
        error = (misses * divisors(tried)).square().sum(dim=1, keepdim=True)
        best, least = torch.where(error < least, tried, best), torch.minimum(error, least)
    return _e2m1_codes(blocks / divisors(best)), best


def _mxfp4_in_torch(weight: torch.Tensor) -> Made:
    blocks = weight.view(-1, fp4.MXFP4_BLOCK).float()
    amax = blocks.abs().amax(dim=1, keepdim=True)
    exponents = ((amax.view(torch.int32) + (1 << 21) >> 23) - 2).clamp(min=1)
    return _e2m1_codes(blocks / (exponents << 23).view(torch.float32)), exponents.to(torch.uint8)


def _cases(size: int) -> Iterator[tuple[str, int, Callable, Callable, Callable]]:
    """The work, how often it reads, and its kernel on the GPU, on the CPU and in torch."""
    blocks = {"per tensor": (size, size), "per channel": (1, size), "in blocks": (128, 128)}
    for name, block in blocks.items():
        ours = (partial(m.quantize_blocks, block=block, limit=_LIMIT) for m in (gpu_fp8, fp8))
        yield f"FP8 {name}", 1 + (name == "per tensor"), *ours, partial(_fp8_in_torch, block=block)
    for name, search in {"NVFP4": False, "NVFP4 with scale search": True}.items():
        options = {"global_scale": _GLOBAL_SCALE, "search": search}
        ours = (partial(module.quantize_nvfp4, **options) for module in (gpu_fp4, fp4))
        yield name, 1, *ours, partial(_nvfp4_in_torch, search=search)
    yield "MXFP4", 1, gpu_fp4.quantize_mxfp4, fp4.quantize_mxfp4, _mxfp4_in_torch


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8).flatten()


def _time_launches(
    rivals: dict[str, Callable[[], object]], device: torch.device, rounds: int
) -> list[Timing]:
    launches = _LAUNCHES if device.type == "cuda" else 1

    def queued(work: Callable[[], object]) -> None:
        for _ in range(launches):
            work()
        torch.get_device_module(device).synchronize()

    timed = time_in_turns({name: partial(queued, run) for name, run in rivals.items()}, rounds)
    return [Timing(t.name, [s / launches for s in t.seconds]) for t in timed.values()]


def measure(device: torch.device, size: int, rounds: int) -> Iterator[Row]:
    torch.manual_seed(0)
    weight = torch.empty((size, size), dtype=torch.bfloat16, device=device).normal_(0, 0.02)
    for work, reads, on_gpu, on_cpu, in_torch in _cases(size):
        made = on_gpu(weight)
        expected = on_cpu(to_numpy(weight.cpu()))
        if [to_numpy(part.cpu()).tobytes() for part in made] != [e.tobytes() for e in expected]:
            raise AssertionError(f"{work}: the GPU's bytes are not the CPU's")
        moved = reads * weight.nbytes + sum(part.nbytes for part in made)
        source, target = torch.empty((2, moved // 8), device=device)
        rivals = {"ours": partial(on_gpu, weight), "A copy": partial(target.copy_, source)}
        # Before sm_89, Triton refuses the cast to E4M3 that torch's code uses.
        if device.type != "cuda" or torch.cuda.get_device_capability() >= (8, 9):
            compiled = partial(torch.compile(in_torch, dynamic=False), weight)
            # It divides approximately, so a value near a tie may get the other code.
            if (_bytes(compiled()[0]) != _bytes(made[0])).sum() > 0.05 * made[0].numel():
                raise AssertionError(f"{work}: torch.compile does other work than our kernel")
            rivals["`torch.compile`"] = compiled
        ours, *others = _time_launches(rivals, device, rounds)
        for other, speed in zip(others, (0.8, 1), strict=False):
            yield Row(work, ours, other, min_speed=speed)
    yield _scoring(device, size, rounds)


def _scores_in_torch(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    our_logs, their_logs = ours.log_softmax(-1), theirs.log_softmax(-1)
    return (their_logs.exp() * (their_logs - our_logs)).sum(-1)


def _scoring(device: torch.device, size: int, rounds: int) -> Row:
    logits = torch.randn((2, size // 16, 8 * size), device=device)
    targets = torch.zeros(logits.shape[1], dtype=torch.long, device=device)
    rivals = {
        "ours": partial(gpu_scores.score_tokens, *logits, targets),
        "Eager torch, for KL alone": partial(_scores_in_torch, *logits),
    }
    found, expected = (run() for run in rivals.values())
    torch.testing.assert_close(found[:, 2].float(), expected, rtol=1e-3, atol=0)
    return Row("Logits to figures", *_time_launches(rivals, device, rounds))

"""Has SGLang's `sharded_state` loader take our rank files, as it would on a CPU with AMX.

Its packer is C++ for that CPU, so ours stands in; tests/kernels compares the two. All else is
SGLang's: what it pads, splits, fuses, packs and leaves plain.
"""

import os

os.environ["SGLANG_USE_CPU_ENGINE"] = "1"

from unittest.mock import MagicMock, patch

import torch

from weighbridge.torch.arrays import to_numpy, to_torch
from weighbridge_kernels import amx

torch.cpu._is_amx_tile_supported = lambda: True
torch.ops.sgl_kernel = MagicMock()
torch.ops.sgl_kernel.convert_weight_packed = lambda weight: to_torch(
    amx.pack(to_numpy(weight.data))
)

from tests.conformance.in_sglang import start  # isort: skip

from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.update_config import adjust_config_with_unaligned_cpu_tp
from sglang.srt.model_loader import get_model, loader

from tests.conformance.parameters import held_by, judged, options_of, poison


def judge(output, size, rank):
    options = options_of(output.snippet)
    del options["device"], options["tp"]
    return judged(
        output,
        lambda: load(output.folder, size, rank, **options),
        lambda: load(output.source, size, rank),
    )


def load(folder, size, rank, **options):
    loading = LoadConfig(load_format=options.get("load_format", "auto"))
    config = start(folder, size, rank, **options)
    config = adjust_config_with_unaligned_cpu_tp(config, loading, size)
    fill = loader.ShardedStateLoader._load_sharded_state_files

    def poison_and_fill(self, model, *arguments):
        poison(model)
        fill(self, model, *arguments)

    with patch.object(loader.ShardedStateLoader, "_load_sharded_state_files", poison_and_fill):
        model = get_model(
            model_config=config, load_config=loading, device_config=DeviceConfig("cpu")
        )
    for module in model.modules():
        if getattr(module, "use_intel_amx_backend", False):
            for name, packed in module.named_parameters(recurse=False):
                if name.endswith("weight"):
                    packed.data = to_torch(amx.unpack(to_numpy(packed.data)))
    return held_by(model)

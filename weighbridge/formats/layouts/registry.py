"""Every layout that a state dict may be in."""

from weighbridge.formats.layouts.bitsandbytes import BitsAndBytes
from weighbridge.formats.layouts.comfy import Comfy
from weighbridge.formats.layouts.compressed_tensors.layout import CompressedTensors
from weighbridge.formats.layouts.deepseek import DeepSeek
from weighbridge.formats.layouts.gguf_blocks import GgufBlocks
from weighbridge.formats.layouts.gpt_oss import GptOss
from weighbridge.formats.layouts.layout import Layout
from weighbridge.formats.layouts.modelopt import ModelOpt
from weighbridge.formats.layouts.qweight.awq import Awq
from weighbridge.formats.layouts.qweight.gptq import Gptq
from weighbridge.formats.layouts.scale_weight import ScaleWeight

LAYOUTS: tuple[Layout, ...] = (
    CompressedTensors(),
    DeepSeek(),
    GptOss(),
    ModelOpt(),
    Comfy(),  # Its old files have the next one's markers too.
    ScaleWeight(),
    GgufBlocks(),
    Gptq(),
    Awq(),
    BitsAndBytes(),
)

"""The parts of Weighbridge that work on torch tensors and modules."""

from weighbridge.torch.amx_ops import amx_pack_module
from weighbridge.torch.qdq import QdqLinear

__all__ = ["QdqLinear", "amx_pack_module"]

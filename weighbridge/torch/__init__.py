"""The parts of Weighbridge that work on torch tensors and modules."""

from weighbridge.torch.qdq import QdqLinear

__all__ = ["QdqLinear"]

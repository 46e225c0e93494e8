"""Stand-ins for what a runtime's loaders import or look up, but never call: kernels and peers."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch


class _Kernels:
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in self.packages:
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        module = ModuleType(spec.name)
        module.__getattr__ = _any_kernel
        return module

    def exec_module(self, module):
        pass


def _any_kernel(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return MagicMock(name=name)


def pretend_installed(*packages):
    import tvm_ffi  # noqa: F401 - It would take a stand-in for CUDA's own classes.

    sys.meta_path.append(_Kernels(packages))
    torch.cuda.Event = torch.cuda.Stream = MagicMock
    # torchvision's operators are built for CUDA's torch. Its Python needs none of them.
    sys.modules["torchvision._meta_registrations"] = ModuleType("none")


def group(size, rank):
    """Returns a process group as one of its ranks sees it. Loading sends nothing to the others."""
    peers = SimpleNamespace(size=lambda: size, rank=lambda: rank)
    return SimpleNamespace(
        world_size=size,
        rank=rank,
        local_rank=rank,
        rank_in_group=rank,
        ranks=list(range(size)),
        is_first_rank=rank == 0,
        is_last_rank=rank == size - 1,
        device_group=peers,
        cpu_group=peers,
        device_communicator=None,
    )

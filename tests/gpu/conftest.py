"""These tests run on the GPU if there is one, and else in Triton's interpreter.

That choice is made before Triton is imported and holds for the process, so the whole suite reaches
this folder through `tests/test_gpu.py`.
"""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def device():
    from weighbridge.runner.devices import choose_device

    return choose_device("gpu")

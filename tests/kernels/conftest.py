import pytest

from weighbridge_kernels import cpu


@pytest.fixture(params=cpu.instruction_sets())
def instruction_set(request):
    """Runs a test once on each instruction set of this CPU."""
    previous = cpu.instruction_set()
    cpu.use_instruction_set(request.param)
    yield request.param
    cpu.use_instruction_set(previous)

import pytest

from tests.mutations.families import write_family
from weighbridge.rounding import schedule

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_family(
        tmp_path_factory.mktemp("rounding") / "llama", "llama", **SIZES, tie_word_embeddings=False
    )


@pytest.fixture(scope="session")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rounding") / "experts"
    return write_family(folder, "qwen3_moe", **SIZES, moe_intermediate_size=64)


@pytest.fixture
def small_tasks(monkeypatch):
    """Once this is called, every block of a tiny model is worth a unit."""
    return lambda: monkeypatch.setattr(schedule, "WORK_PER_TASK", 1)

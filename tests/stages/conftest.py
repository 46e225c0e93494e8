import pytest

from weighbridge.runner import blocks, parts


@pytest.fixture
def divide(monkeypatch):
    """Once this is called, every block of a tiny model is worth a unit."""
    return lambda: monkeypatch.setattr(parts, "WEIGHTS_PER_PART", 1000)


@pytest.fixture
def blocks_run(monkeypatch):
    run, end = [], blocks._Pass._end
    monkeypatch.setattr(blocks._Pass, "_end", lambda *arguments: run.append(end(*arguments)))
    return run

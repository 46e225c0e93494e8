from types import SimpleNamespace

import pytest
import tenacity

from tests.models import write_llama


@pytest.fixture
def llama(tmp_path):
    return write_llama(tmp_path / "llama", shards=2)


@pytest.fixture(params=["local", "s3"])
def location(request, tmp_path):
    """A folder that does not exist yet, on each storage that can be written."""
    return (
        str(tmp_path / "out") if request.param == "local" else request.getfixturevalue("s3_prefix")
    )


@pytest.fixture
def clock(monkeypatch):
    """The retry policy's clock. A pause moves it on, and takes no time."""

    def sleep(seconds):
        clock.pauses.append(seconds)
        clock.now += seconds

    clock = SimpleNamespace(now=0, pauses=[], sleep=sleep, monotonic=lambda: clock.now)
    monkeypatch.setattr(tenacity, "time", clock)
    monkeypatch.setattr(tenacity.nap, "time", clock)
    monkeypatch.setattr("botocore.endpoint.time", clock)
    return clock

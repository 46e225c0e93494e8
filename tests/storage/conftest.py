from types import SimpleNamespace

import pytest
import tenacity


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

"""The retry policy, on a clock that only its pauses and the work move."""

import pytest

from weighbridge.contract.errors import RequestError, StorageError, TransientError
from weighbridge.storage.retries import outage_seconds, waiting_out_outages, with_retries


def failing_until(clock, end, retry_after=None, seconds_per_attempt=0):
    def work():
        clock.now += seconds_per_attempt
        if clock.now < end:
            raise TransientError("storage_unavailable", "the store is down", retry_after)
        return "done"

    return work


def test_storage_gives_up_within_seconds(clock):
    assert with_retries(failing_until(clock, 5)) == "done"
    clock.now = 0
    with pytest.raises(TransientError):
        with_retries(failing_until(clock, 60))
    assert 5 < clock.now <= 10


def test_a_long_wait_that_a_server_names_is_left_to_the_caller(clock):
    with pytest.raises(TransientError) as raised:
        with_retries(failing_until(clock, 200, retry_after=200))
    assert (raised.value.retry_after, clock.pauses) == (200, [])
    assert waiting_out_outages(failing_until(clock, 200, retry_after=200)) == "done"
    assert clock.pauses == [200]


def test_an_outage_is_waited_out_for_as_long_as_is_set_and_logged(clock, monkeypatch, caplog):
    assert waiting_out_outages(failing_until(clock, 880)) == "done"
    assert "the store is down" in caplog.text
    clock.now = 0
    monkeypatch.setenv("WEIGHBRIDGE_OUTAGE_SECONDS", "100")
    with pytest.raises(TransientError):
        waiting_out_outages(failing_until(clock, 880))
    assert 90 < clock.now <= 100


def test_hours_of_work_between_two_failures_are_no_outage(clock):
    assert waiting_out_outages(failing_until(clock, 10_000, seconds_per_attempt=3600)) == "done"


def test_a_final_error_is_not_repeated(clock):
    def work():
        raise StorageError("not_found", "no such bucket")

    with pytest.raises(StorageError):
        waiting_out_outages(work)
    assert clock.pauses == []


@pytest.mark.parametrize("value", ["soon", "-1", "nan", "inf"])
def test_a_wrong_setting_is_named(monkeypatch, value):
    monkeypatch.setenv("WEIGHBRIDGE_OUTAGE_SECONDS", value)
    with pytest.raises(RequestError, match="WEIGHBRIDGE_OUTAGE_SECONDS"):
        outage_seconds()

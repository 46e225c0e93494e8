import gc
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from weighbridge.storage.parallel import Lane, Pool
from weighbridge_kernels import backend, floats


@pytest.fixture(params=["1", "2", "5", "remote"])
def remote(request, monkeypatch):
    if request.param != "remote":
        monkeypatch.setenv("WEIGHBRIDGE_THREADS", request.param)
    return request.param == "remote"


def dawdle(number):
    time.sleep(random.Random(number).random() / 2000)
    return number


def test_results_and_a_lane_keep_their_order(remote):
    consumed = []
    with Pool(remote) as pool:
        lane = Lane(pool.submit, lambda number: consumed.append(dawdle(number)), depth=4)
        for number in pool.map(dawdle, range(200)):
            lane.put(number)
            assert number - len(consumed) < 4
        lane.drain()
    assert consumed == list(range(200))


def test_an_error_reaches_the_caller_and_no_work_outlives_the_pool(remote):
    done, before = [], set(threading.enumerate())
    with pytest.raises(ZeroDivisionError), Pool(remote) as pool:
        list(pool.map(lambda number: done.append(dawdle(1 / (number - 3))), range(1000)))
    assert set(threading.enumerate()) <= before
    assert len(done) <= 3 + pool.window


def test_a_forgotten_pool_ends_its_threads():
    before, pool = set(threading.enumerate()), Pool(remote=True)
    assert pool.submit(lambda: 1)() == 1
    (thread,) = set(threading.enumerate()) - before
    del pool
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def test_a_thread_that_cannot_start_is_the_error_reported(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(RuntimeError, match="start new thread"), Pool(remote=True) as pool:
        pool.submit(lambda: 1)


def test_an_interrupt_is_not_lost_in_work_that_nobody_waits_for(monkeypatch):
    def interrupted():
        raise KeyboardInterrupt

    monkeypatch.setenv("WEIGHBRIDGE_THREADS", "1")
    with Pool(remote=False) as pool:
        pool.submit(interrupted)
        with pytest.raises(KeyboardInterrupt):
            pool.submit(lambda: 1)()


def test_a_back_end_reaches_a_pool_s_work_and_no_other_thread():
    def largest(_=None):
        return floats.amax(np.ones((1, 4), np.float32), (1, 4)).item()

    with backend.using(lambda *_: np.array(7)), Pool(remote=True) as pool:
        assert set(pool.map(largest, range(20))) == {7}
        with ThreadPoolExecutor(1) as other_job:
            assert other_job.submit(largest).result() == 1
    assert largest() == 1

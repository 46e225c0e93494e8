"""The supervisor and its subprocess, driven by local slots."""

import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tests.servers import wait_until
from tests.workers.scripted_units import FUNCTION, SCHEDULE, new_context, starts
from weighbridge.contract.errors import TransientError
from weighbridge_workers import outages, roster, scratch, transitions
from weighbridge_workers.records import UnitName
from weighbridge_workers.slots import LocalSlots
from weighbridge_workers.stores.sqlite import SqliteStore
from weighbridge_workers.unit_process import UnitProcess

EVERY_STAGE = ["plan", "convert", "convert", "generate", "publish"]


@pytest.fixture(autouse=True)
def importable_units(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))


@pytest.fixture
def slots():
    with closing(SqliteStore()) as store, LocalSlots(store, [UnitProcess(FUNCTION)]) as slots:
        yield slots


def run(slots, workspace, behaviour):
    job = slots.ledger.submit(new_context(workspace, convert=behaviour))
    return slots.wait(job.id, 60)


def start_hanging(slots, workspace):
    job = slots.ledger.submit(new_context(workspace, convert="hang once"))
    wait_until(lambda: slots.ledger.job(job.id).progress.done_bytes == 40, "progress")
    return job.id, starts(workspace)[-1][1]


def stages(workspace):
    return [stage for stage, _ in starts(workspace)]


@pytest.mark.parametrize("has_gpu", [False, True])
def test_the_gpu_queue_is_served_only_with_a_gpu_yet_never_waits(tmp_path, monkeypatch, has_gpu):
    monkeypatch.setattr(roster, "GPU_DEVICE_FILE", tmp_path if has_gpu else tmp_path / "absent")
    with closing(SqliteStore()) as store, LocalSlots(store, [UnitProcess(FUNCTION)]) as slots:
        queues = slots.ledger.roster.fleet().queues
        assert {queue.name: queue.slots for queue in queues} == {"cpu": 1, "gpu": int(has_gpu)}
        run(slots, tmp_path, "behave")
    assert stages(tmp_path) == EVERY_STAGE


@pytest.mark.parametrize(("has_gpu", "queue"), [(False, "cpu"), (True, "gpu")])
def test_a_unit_that_needs_a_gpu_waits_only_for_a_slot(tmp_path, monkeypatch, has_gpu, queue):
    monkeypatch.setattr(roster, "GPU_DEVICE_FILE", tmp_path if has_gpu else tmp_path / "absent")
    with closing(SqliteStore()) as store, LocalSlots(store, []) as slots:
        ledger = slots.ledger
        job = ledger.submit(new_context(tmp_path))
        for unit in [("plan", 0), ("convert", 0), ("convert", 1)]:
            ledger.commit(ledger.claim(UnitName(job.id, *unit)), SCHEDULE)
        waiting = ledger.job(job.id).waiting_for
        assert (waiting.code, waiting.queue) == ("free_worker", queue)
        assert [each.name for each in ledger.roster.queues() if each.waiting] == [queue]


def test_one_subprocess_serves_a_whole_job_and_keeps_off_stdout(tmp_path, capfd):
    with closing(SqliteStore()) as store, LocalSlots(store, [UnitProcess(FUNCTION)]) as slots:
        assert run(slots, tmp_path, "behave").status == "succeeded"
    assert stages(tmp_path) == EVERY_STAGE
    (pid,) = {pid for _, pid in starts(tmp_path)}
    assert not psutil.pid_exists(pid)
    out, err = capfd.readouterr()
    assert (out, err.count("noise")) == ("", len(EVERY_STAGE))


def test_a_subprocess_is_tuned_except_where_the_operator_has_chosen(monkeypatch):
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)
    monkeypatch.setenv("GOMP_SPINCOUNT", "7")
    process = UnitProcess(FUNCTION)
    process.start()
    try:
        environment = wait_until(psutil.Process(process.pid).environ, "the program to start")
    finally:
        process.stop()
    assert environment["MALLOC_TRIM_THRESHOLD_"] == str(32 << 20)
    assert environment["GOMP_SPINCOUNT"] == "7"


def test_a_spare_process_converts_while_the_first_loads_torch(tmp_path):
    first, spare = UnitProcess(FUNCTION), UnitProcess(FUNCTION)
    with closing(SqliteStore()) as store, LocalSlots(store, [first], spare=spare) as slots:
        assert run(slots, tmp_path, "behave").status == "succeeded"
        assert [pid for _, pid in starts(tmp_path)] == [
            p.pid for p in (first, spare, spare, first, spare)
        ]
        assert any("libtorch" in each.path for each in psutil.Process(first.pid).memory_maps())


def test_the_subprocess_that_has_torch_gets_every_later_model(tmp_path):
    processes = [UnitProcess(FUNCTION) for _ in range(3)]
    with closing(SqliteStore()) as store, LocalSlots(store, processes) as slots:
        for _ in range(6):
            assert run(slots, tmp_path, "behave").status == "succeeded"
    assert len({pid for stage, pid in starts(tmp_path) if stage == "generate"}) == 1


@pytest.mark.parametrize("behaviour", ["die once", "network fault once"])
def test_a_passing_fault_is_retried(slots, tmp_path, behaviour, monkeypatch):
    monkeypatch.setattr(outages, "FIRST_REST_SECONDS", 0)
    assert run(slots, tmp_path, behaviour).status == "succeeded"
    assert stages(tmp_path).count("convert") == 3


@pytest.mark.parametrize(
    ("behaviour", "attempts", "code", "cause"),
    [
        ("bad input", 1, "truncated", r"shard \udcff is cut short"),
        ("die", 3, "unit_crashed", "SIGKILL"),
        ("bug", 3, "internal_error", "KeyError: 'oops'"),
        ("exhaust memory", 3, "out_of_memory", "memory ran out"),
    ],
)
def test_a_lasting_fault_fails_the_job(slots, tmp_path, behaviour, attempts, code, cause):
    job = run(slots, tmp_path, behaviour)
    assert (job.status, job.error.code) == ("failed", code)
    assert cause in job.error.message
    assert stages(tmp_path) == ["plan", *["convert"] * attempts, "abandon"]


def test_a_servers_wait_reaches_the_ledger(slots, tmp_path):
    job = slots.ledger.submit(new_context(tmp_path, convert="quota once"))
    record = wait_until(lambda: (r := slots.ledger.store.get(job.id)).pause and r, "the pause")
    assert record.pause.until == record.units[0].since + 280
    assert "the quota is used up" in slots.ledger.job(job.id).waiting_for.message


def test_a_killed_unit_leaves_no_temporary_file(slots, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setenv("TMPDIR", str(temporary))
    run(slots, tmp_path, "bad input")  # The next subprocess starts with that variable.
    (tmp_path / "journal").unlink()
    assert run(slots, tmp_path, "leave a file and die").status == "succeeded"
    assert list(temporary.iterdir()) == []


def test_only_a_dead_workers_temporary_files_are_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    program = "import os; from weighbridge_workers.scratch import scratch_folder\n"
    program += "with scratch_folder(): os._exit(0)"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(tmp_path)})
    with scratch.scratch_folder() as in_use:
        assert len(list(tmp_path.iterdir())) == 2
        for folder in tmp_path.iterdir():
            os.utime(folder, (0, 0))  # A new folder is spared, as it may be about to get its lock.
        scratch.clear_abandoned_folders()
        assert list(tmp_path.iterdir()) == [Path(in_use)]


def test_a_unit_that_makes_no_progress_fails_the_job(tmp_path):
    with closing(SqliteStore()) as store, LocalSlots(store, [UnitProcess(FUNCTION)], 1.5) as slots:
        job = run(slots, tmp_path, "hang")
    assert (job.status, job.error.code) == ("failed", "unit_stalled")


def test_a_unit_that_touches_the_destination_dies_with_its_lease(slots, tmp_path, monkeypatch):
    def unreachable(*_):
        raise TransientError("ledger_unavailable", "cut off")

    job = slots.ledger.submit(new_context(tmp_path, publish="hang once"))
    pid = wait_until(lambda: dict(starts(tmp_path)).get("publish"), "the unit to start")
    monkeypatch.setattr(transitions, "LEASE_SECONDS", 1)
    renewals = []
    monkeypatch.setattr(slots.ledger, "renew", lambda *_: renewals.append(1) or True)
    wait_until(lambda: len(renewals) > 1, "the shorter lease to begin")
    monkeypatch.setattr(slots.ledger, "renew", unreachable)
    monkeypatch.setattr(transitions, "LEASE_SECONDS", 60)
    assert slots.wait(job.id, 60).status == "succeeded"
    assert not psutil.pid_exists(pid)
    events = slots.ledger.store.events(job.id, 0, 100)
    assert "lease could not be renewed" in " ".join(event.message for event in events)


def test_cancel_kills_the_running_unit(slots, tmp_path):
    job_id, pid = start_hanging(slots, tmp_path)
    slots.ledger.cancel(job_id)
    assert slots.wait(job_id, 60).status == "cancelled"
    assert not psutil.pid_exists(pid)
    assert stages(tmp_path) == ["plan", "convert", "abandon"]


def test_a_job_resumes_after_a_restart_without_redoing_finished_units(store, tmp_path):
    with LocalSlots(store, [UnitProcess(FUNCTION)]) as slots:
        job_id, pid = start_hanging(slots, tmp_path)
    assert not psutil.pid_exists(pid)
    with LocalSlots(store, [UnitProcess(FUNCTION)]) as slots:
        assert slots.wait(job_id, 60).status == "succeeded"
    assert stages(tmp_path) == ["plan", "convert", *EVERY_STAGE[1:]]


def test_a_busy_subprocess_dies_with_its_parent(tmp_path):
    program = """
import sys, threading
from tests.workers.scripted_units import FUNCTION, new_context
from weighbridge_workers.slots import LocalSlots, UnitProcess
from weighbridge_workers.stores.sqlite import SqliteStore
with LocalSlots(SqliteStore(), [UnitProcess(FUNCTION)]) as slots:
    slots.ledger.submit(new_context(sys.argv[1], convert="hang once"))
    threading.Event().wait()
"""
    with subprocess.Popen([sys.executable, "-c", program, tmp_path]) as parent:
        try:
            pid = wait_until(lambda: dict(starts(tmp_path)).get("convert"), "the unit to start")
            child = psutil.Process(pid)
        finally:
            parent.kill()

    def is_dead():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(is_dead, "the orphan to die")

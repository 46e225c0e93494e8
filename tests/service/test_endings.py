"""What the API does for a job after it has ended."""

from contextlib import closing

from tests.models import write_llama
from tests.stages.stepping import SteppedJob
from tests.workers.scripted_units import new_context
from weighbridge.contract.job import Failure, StageName
from weighbridge_service import webhooks
from weighbridge_service.expiry import expire_jobs
from weighbridge_service.settings import read_settings
from weighbridge_workers import transitions
from weighbridge_workers.archive import Archive
from weighbridge_workers.records import UnitName, first_id_at
from weighbridge_workers.stores.sqlite import SqliteStore


def test_a_cancelled_job_that_could_not_clear_its_destination_does_so_when_it_expires(tmp_path):
    source, output = write_llama(tmp_path / "in"), tmp_path / "out"
    job = SteppedJob(tmp_path, source, output)
    job.context = job.context.model_copy(update={"id": first_id_at(1)})
    job.run_until("check")
    change = transitions.submit(job.context, now=1)
    plan, abandon = (
        UnitName(job.context.id, stage, 0) for stage in (StageName.PLAN, StageName.ABANDON)
    )
    transitions.claim(change, plan, "token", None)
    transitions.cancel(change)
    transitions.hand_back(change, plan, "token")
    transitions.claim(change, abandon, "token", None)
    transitions.fail(change, abandon, "token", Failure(code="access_denied", message="no"), "never")
    change.record.chores.clear()
    assert change.record.status == "cancelled"
    with closing(SqliteStore(tmp_path / "ledger.sqlite")) as store:
        store.insert(change)
        expire_jobs(store, Archive(str(tmp_path)), retention_seconds=1)
    assert list(output.iterdir()) == []


def test_a_corrected_ending_is_another_webhook_message(tmp_path, monkeypatch):
    async def post(url, body, headers):
        sent.append(headers["webhook-id"])

    sent = []
    monkeypatch.setenv("WEIGHBRIDGE_ALLOW", "http://127.0.0.1/hook")
    monkeypatch.setenv("WEIGHBRIDGE_WEBHOOK_SECRETS", "whsec_" + "a" * 44)
    monkeypatch.setattr(webhooks, "_post", post)
    job = transitions.submit(new_context(), now=1).record.to_job()
    for status in ("failed", "failed", "succeeded"):
        ended = job.model_copy(update={"status": status})
        webhooks.send(ended, "http://127.0.0.1/hook", read_settings(tmp_path))
    assert sent[0] == sent[1] != sent[2]

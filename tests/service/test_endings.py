"""What the API does for a job after it has ended."""

from contextlib import closing

from tests import servers
from tests.models import write_llama
from tests.stages.stepping import SteppedJob
from tests.workers.scripted_units import new_context
from weighbridge.contract.job import Failure, StageName
from weighbridge_service import webhooks
from weighbridge_service.expiry import expire_jobs
from weighbridge_service.settings import ServiceSettings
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
    change.record.follow_ups.clear()
    assert change.record.status == "cancelled"
    with closing(SqliteStore(tmp_path / "ledger.sqlite")) as store:
        store.insert(change)
        expire_jobs(store, Archive(str(tmp_path)), retention_seconds=1)
    assert list(output.iterdir()) == []


def test_a_corrected_ending_is_another_webhook_message(tmp_path, monkeypatch):
    sent = []

    class Receiver(servers.QuietHandler):
        def do_POST(self):
            self.body()
            sent.append(self.headers["webhook-id"])
            self.answer(204)

    job = transitions.submit(new_context(), now=1).record.to_job()
    with servers.http_server(Receiver) as url:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("WEIGHBRIDGE_ALLOW", url)
        monkeypatch.setenv("WEIGHBRIDGE_WEBHOOK_SECRETS", "whsec_" + "a" * 44)
        settings = ServiceSettings.read(data_folder=tmp_path)
        for status in ("failed", "failed", "succeeded"):
            webhooks.send(job.model_copy(update={"status": status}), url, settings)
    assert sent[0] == sent[1] != sent[2]

"""Deletes ended jobs once their retention is over. Every API process does so, and may repeat it."""

import logging

from weighbridge.stages.destination import Destination
from weighbridge.storage.locations import open_folder
from weighbridge_service.background import skipping_on_error
from weighbridge_workers.archive import Archive
from weighbridge_workers.records import EVERY_JOB_TAG, JobRecord, first_id_at
from weighbridge_workers.stores.protocol import RECORDS_PER_READ, LedgerStore

_log = logging.getLogger(__name__)


def expire_jobs(store: LedgerStore, archive: Archive, retention_seconds: float) -> None:
    cutoff = store.now() - retention_seconds
    before = first_id_at(cutoff)
    while records := store.tagged(EVERY_JOB_TAG, before, RECORDS_PER_READ):
        for record in records:
            if record.finished_at and record.finished_at < cutoff and not record.follow_ups:
                with skipping_on_error(record.context.id):
                    _remove(record, store, archive)
        before = records[-1].context.id


def _remove(record: JobRecord, store: LedgerStore, archive: Archive) -> None:
    if record.status != "succeeded" and record.started_at and record.context.request.target:
        Destination(record.context).expire()
    if record.idempotency:
        archive.forget_key(record.idempotency)
    # A retry's receipts are in the first job's workspace, which may have expired before them.
    for folder in filter(None, [record.context.receipts, record.context.workspace]):
        open_folder(folder).remove_all()
    store.delete(record)  # Last, so that an expiry which breaks off is taken up again.
    _log.info("expired", extra={"job_id": record.context.id})

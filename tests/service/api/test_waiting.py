"""How often `?wait=` asks the ledger."""

import asyncio
from datetime import UTC, datetime
from threading import Event
from types import SimpleNamespace

from weighbridge_service.api.waiting import wait_for_end


def test_a_crowd_that_waits_for_a_young_job_does_not_flood_the_ledger():
    job, looks = SimpleNamespace(created_at=datetime.now(UTC), finished_at=None), []
    backend = SimpleNamespace(job=lambda job_id: looks.append(job_id) or job, stopping=Event())

    async def crowd():
        return await asyncio.gather(*(wait_for_end(backend, "a", 1) for _ in range(200)))

    assert asyncio.run(crowd()) == [job] * 200
    assert len(looks) <= 200 * 8

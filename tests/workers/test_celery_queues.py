"""What `CeleryQueues` assumes of how kombu lays its queues out in Redis."""

import pytest

from tests.servers import free_ports
from weighbridge.contract.errors import TransientError
from weighbridge_workers.celery_queues import CeleryQueues
from weighbridge_workers.records import QueueMessage, UnitName


@pytest.mark.parametrize("urgent", [False, True])
def test_a_waiting_message_of_either_priority_is_seen(empty_redis, urgent):
    queues = CeleryQueues(empty_redis)
    assert queues.empty_queues() == ["cpu", "gpu"]
    queues.send([QueueMessage(UnitName("job", "generate", 0), "gpu", urgent)])
    assert queues.empty_queues() == ["cpu"]


def test_urgent_messages_pass_a_backlog(empty_redis):
    queues = CeleryQueues(empty_redis)
    queues.send(
        [QueueMessage(UnitName("job", "convert", n), "cpu", urgent=n == 2) for n in range(3)]
    )
    with queues.app.connection_for_read() as connection:
        line = connection.SimpleQueue(queues.app.amqp.queues["cpu"], no_ack=True)
        arguments = [line.get(timeout=30).payload[0] for _ in range(3)]
    assert [number for _, _, number in arguments] == [2, 0, 1]


def test_a_broker_that_is_down_is_a_passing_fault():
    queues = CeleryQueues(f"redis://:secret@127.0.0.1:{free_ports(1)[0]}/0")
    with pytest.raises(TransientError) as fault:
        queues.send([QueueMessage(UnitName("job", "plan", 0), "cpu", urgent=False)])
    assert "secret" not in fault.value.message

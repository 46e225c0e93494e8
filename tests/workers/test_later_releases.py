"""In a rolling upgrade, this release meets records that a later one wrote."""

import pytest

from tests.workers.scripted_units import new_context
from weighbridge.contract.errors import TransientError
from weighbridge.contract.job import StageName
from weighbridge.contract.versions import NewerFormatError
from weighbridge.stages.protocol import JobContext
from weighbridge.stages.units import run_unit


def with_gates(**gates):
    fields = new_context().model_dump(mode="json")
    fields["request"]["validation"] = {"gates": gates}
    return JobContext.model_validate(fields | {"new": "of the context"})


def test_only_the_fields_that_were_set_are_stored():
    stored = with_gates(min_sqnr_db=20).model_dump(mode="json")["request"]
    assert stored["validation"] == {"gates": {"min_sqnr_db": 20}}
    assert "device" not in stored


def test_later_fields_survive_a_rewrite_of_the_record(simulation, store):
    job_id = simulation.ledger.submit(with_gates(max_new=1)).id
    store.update(job_id, lambda change: setattr(change.record, "new", "of the record"))
    simulation.ledger.cancel(job_id)
    record = store.get(job_id)
    assert (record.new, record.context.new) == ("of the record", "of the context")
    assert simulation.ledger.job(job_id).request.validation.gates.max_new == 1


def test_an_option_that_the_worker_does_not_know_is_not_passed_over():
    with pytest.raises(TransientError, match=r"sets validation\.gates\.max_new, which this"):
        run_unit(with_gates(max_new=1, max_unset=None), StageName.PLAN, 0, {}, int)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("change", [{"schema_version": 2}, {"follow_ups": {"new": {"due": 0}}}])
def test_a_record_in_a_newer_format_is_refused_and_spares_the_others(simulation, store, change):
    job_id = simulation.ledger.submit(new_context()).id
    store.update(job_id, lambda step: vars(step.record).update(change))
    with pytest.raises(NewerFormatError, match="upgrade"):
        simulation.ledger.job(job_id)
    assert [job.id for job in simulation.ledger.jobs()] == [simulation.job.id]
    simulation.ledger.recover()

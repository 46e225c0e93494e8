"""Runs a job stage by stage, so that a test can step in between."""

import copy
import uuid

from weighbridge.contract.file_names import REPORT_NAME
from weighbridge.contract.job import StageName
from weighbridge.contract.parsing import parse_request
from weighbridge.contract.report import Report
from weighbridge.stages import units
from weighbridge.stages.protocol import JobContext, Outcome, Schedule


class SteppedJob:
    def __init__(self, tmp_path, source, destination, target=None, owner=None, **fields):
        request = {"source": str(source), "target": target or {"format": "fp8"}, **fields}
        job_id = uuid.uuid4().hex
        self.workspace = tmp_path / job_id
        self.context = JobContext(
            id=job_id,
            request=parse_request(request),
            destination=str(destination),
            workspace=str(self.workspace),
            owner=owner,
        )
        self.results, self.progress, self.cache = {}, [], None

    def unit(self, stage, index=0, more_results=None):
        results = self.results | (more_results or {})
        return units.run_unit(self.context, stage, index, results, self.progress.append, self.cache)

    def run_until(self, stop):
        if StageName.PLAN not in self.results:
            self.results[StageName.PLAN] = [self.unit(StageName.PLAN)]
        for stage in Schedule.model_validate(self.results[StageName.PLAN][0]).stages:
            if stage.name == stop:
                break
            if stage.name not in self.results:
                done = [{} for _ in stage.unit_bytes]
                for index in stage.order():
                    done[index] = self.unit(stage.name, index, {stage.name: done})
                self.results[stage.name] = done
        return self

    def finish(self):
        return Outcome.model_validate(self.run_until(None).results["publish"][0])

    def fail(self):
        """Ends the job as the ledger ends one that has failed."""
        self.context = self.context.model_copy(update={"keeps_shards": True})
        self.unit("abandon")
        return self

    def retry(self):
        retry = copy.copy(self)
        fields = {"id": uuid.uuid4().hex, "retry_of": self.context.id, "keeps_shards": False}
        retry.context, retry.results = self.context.model_copy(update=fields), {}
        return retry

    def report(self):
        return Report.model_validate_json((self.workspace / REPORT_NAME).read_bytes())

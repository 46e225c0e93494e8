"""Decides whether a request may become a job, and where in the store its files go."""

from dataclasses import dataclass
from pathlib import Path

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.job import Job
from weighbridge.contract.request import JobRequest
from weighbridge.stages.protocol import JobContext
from weighbridge.stages.reference_cache import cache_in
from weighbridge.storage.allow import contains, require_allowed
from weighbridge.storage.locations import join, with_absolute_paths
from weighbridge_workers.records import new_job_id
from weighbridge_workers.transitions import JobStateError


@dataclass(frozen=True)
class Admission:
    result_store: str
    allow: tuple[str, ...] | None
    """A job may reach these locations, which include the store. None allows all."""

    ledger_folder: Path | None = None
    webhook_allow: tuple[str, ...] = ()
    allows_retries: bool = True
    """A job that may be retried keeps receipts, by which the retry takes over finished shards."""

    def _check(self, request: JobRequest) -> JobRequest:
        """Returns the request with absolute paths, which mean the same to every process."""
        request = with_absolute_paths(request)
        private = [join(self.result_store, "jobs"), cache_in(self.result_store)]
        if self.ledger_folder:
            private.append(str(self.ledger_folder))
        for field, location in request.locations().items():
            require_allowed(field, location, self.allow)
            if any(contains(folder, location) for folder in private):
                raise _reserved(field, location)
        if request.destination:
            for folder in [*private, join(self.result_store, "results")]:
                if contains(request.destination, folder):
                    raise _reserved("destination", request.destination)
        if request.webhook:
            # Only a webhook needs the HTTP client, which a command's local job does without.
            from weighbridge_service import webhooks

            webhooks.require_allowed(request.webhook.url, self.webhook_allow)
        return request

    def admit(self, request: JobRequest) -> JobContext:
        request = self._check(request)
        job_id = new_job_id()
        workspace = join(self.result_store, "jobs", job_id)
        return JobContext(
            id=job_id,
            request=request,
            destination=request.destination or join(self.result_store, "results", job_id),
            workspace=workspace,
            allow=self.allow,
            receipts=join(workspace, "shards") if self.allows_retries else None,
            reference_cache=cache_in(self.result_store),
        )

    def admit_retry(self, job: Job, earlier: JobContext) -> JobContext:
        if job.finished_at is None:
            raise JobStateError(
                ErrorCode.JOB_NOT_ENDED, f"the job is {job.status}; cancel it or wait"
            )
        if job.status == "succeeded":
            raise JobStateError(
                ErrorCode.JOB_SUCCEEDED, "the job succeeded, so there is nothing to retry"
            )
        fields: dict[str, str | None] = {"retry_of": job.id}
        if job.status == "failed":  # Its finished shards are in its destination.
            fields |= {"destination": earlier.destination, "receipts": earlier.receipts}
        return self.admit(job.request).model_copy(update=fields)


def _reserved(field: str, location: str) -> RequestError:
    message = f"{field}: {location} is kept for Weighbridge's own files; choose another place"
    return RequestError(ErrorCode.NOT_ALLOWED, message)

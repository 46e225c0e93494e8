"""Decides whether a request may become a job, and where in the store its files go."""

from dataclasses import dataclass
from pathlib import Path

from weighbridge.errors import RequestError
from weighbridge.request import JobRequest
from weighbridge.stages.protocol import JobContext
from weighbridge.storage.allow import contains, require_allowed
from weighbridge.storage.locations import join, with_absolute_paths
from weighbridge_workers.records import new_job_id


@dataclass(frozen=True)
class Admission:
    store: str
    allow: tuple[str, ...] | None
    """Everything that a job may reach, the store included; None allows all."""

    ledger_folder: Path | None = None

    def check(self, request: JobRequest) -> JobRequest:
        """Returns the request with absolute paths, which mean the same to every process."""
        request = with_absolute_paths(request)
        private = [join(self.store, "jobs")]
        if self.ledger_folder:
            private.append(str(self.ledger_folder))
        for field, location in request.locations().items():
            require_allowed(field, location, self.allow)
            if any(contains(folder, location) for folder in private):
                raise _reserved(field, location)
        if request.destination:
            for folder in [*private, join(self.store, "results")]:
                if contains(request.destination, folder):
                    raise _reserved("destination", request.destination)
        return request

    def admit(self, request: JobRequest) -> JobContext:
        request = self.check(request)
        job_id = new_job_id()
        return JobContext(
            id=job_id,
            request=request,
            destination=request.destination or join(self.store, "results", job_id),
            workspace=join(self.store, "jobs", job_id),
            allow=self.allow,
        )


def _reserved(field: str, location: str) -> RequestError:
    message = f"{field}: {location} is kept for Weighbridge's own files; choose another place"
    return RequestError("not_allowed", message)

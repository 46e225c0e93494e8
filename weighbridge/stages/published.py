"""Tells from a destination alone whether a job has published, whatever the ledger says."""

import hashlib

from pydantic import ValidationError

from weighbridge.contract.errors import WeighbridgeError
from weighbridge.contract.file_names import MANIFEST_NAME
from weighbridge.contract.job import Output, OutputFile
from weighbridge.stages.claims import list_claims
from weighbridge.stages.manifest import Manifest
from weighbridge.stages.protocol import JobContext, Outcome
from weighbridge.storage.locations import open_folder

_CONFIG_NAME = "config.json"


def published_outcome(job: JobContext) -> Outcome | None:
    """Returns the job's success if its destination holds its published result, or else None.

    It raises if the destination cannot be read, so None is never a guess.
    """
    if job.request.target is None:
        return None
    folder = open_folder(job.destination)
    file = folder.file(MANIFEST_NAME)
    if file is None:
        return None
    content = file.read_all()
    try:
        manifest = Manifest.model_validate_json(content)
    except (ValidationError, WeighbridgeError):  # It is someone else's, or a later release's.
        return None
    if manifest.job_id != job.id:
        return None
    # The config is written after the manifest, and completes the result.
    if config := next((file for file in manifest.files if file.name == _CONFIG_NAME), None):
        stored = folder.file(_CONFIG_NAME)
        if stored is None:
            return None
        # Other bytes are another writer's while the job holds its claim, and its user's edit after.
        if list_claims(folder) and output_file(_CONFIG_NAME, stored.read_all()) != config:
            return None
    return success(folder.uri, content)


def success(destination: str, manifest_content: bytes) -> Outcome:
    manifest = Manifest.model_validate_json(manifest_content)
    files = [*manifest.files, output_file(MANIFEST_NAME, manifest_content)]
    output = Output(uri=destination, files=sorted(files, key=lambda file: file.name))
    return Outcome(status="succeeded", verdict=manifest.verdict, output=output, error=None)


def output_file(name: str, content: bytes) -> OutputFile:
    return OutputFile(name=name, size=len(content), sha256=hashlib.sha256(content).hexdigest())

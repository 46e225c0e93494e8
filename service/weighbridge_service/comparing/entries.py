"""Takes from a report, a result's folder or a job what a comparison needs of it."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.file_names import MANIFEST_NAME, REPORT_NAME
from weighbridge.contract.job import Job
from weighbridge.contract.report import Report
from weighbridge.contract.request import JobRequest
from weighbridge.stages.manifest import Manifest
from weighbridge.storage.files import File
from weighbridge.storage.snapshot import take_snapshot
from weighbridge_service.comparing.documents import ComparedResult, LayerNoise

_MAX_REPORT_BYTES = 500_000_000
_HEADER_BYTES_PER_WEIGHT = 600  # A quantized weight has up to five entries.
_LAYER = re.compile(r"\.(\d{1,6})\.")


@dataclass(frozen=True)
class Entry:
    """An entry holds no tensors, so that many large reports can be compared."""

    result: ComparedResult
    request: JobRequest | None
    location: str | None
    """The checkpoint lies here, if that is known."""
    tokens: int | None
    reference_perplexity: float | None
    uncounted_bytes: int
    """A job that only validates does not count the files' headers, which take up to so much."""

    def is_no_larger_than(self, other: "Entry") -> bool:
        headers = 0 if self.uncounted_bytes else other.uncounted_bytes
        return self.result.output_bytes <= other.result.output_bytes + headers


def entry_of_job(job: Job, report: Report) -> Entry:
    return _entry(job.id, report, job.request, job.output.uri if job.output else None)


def entry_at(location: str) -> Entry:
    """Reads a result's folder, a saved report, or the output of a command's `--json`."""
    snapshot = take_snapshot("result", location)
    file = snapshot.files.get(snapshot.named or REPORT_NAME)
    if file is None:
        cure = "`weighbridge validate --reference ORIGINAL --report FILE.json` makes one"
        raise RequestError(ErrorCode.NO_REPORT, f"{location} has no {REPORT_NAME}; {cure}")
    try:
        document = _read_json(file)
        if "report" in document:
            job, report = Job.model_validate(document), Report.model_validate(document["report"])
            return _entry(location, report, job.request, job.output.uri if job.output else None)
        report = Report.model_validate(document)
        if file.name == REPORT_NAME and (manifest := snapshot.files.get(MANIFEST_NAME)):
            request = Manifest.model_validate(_read_json(manifest)).request
            return _entry(location, report, request, snapshot.folder)
    except (ValueError, TypeError, RecursionError):
        cure = "give a result's folder, a report that was saved as .json, or a job's id"
        message = f"{location} is no report of Weighbridge's, or is damaged; {cure}"
        raise RequestError(ErrorCode.NO_REPORT, message) from None
    published = report.request if report.verdict != "fail" else None
    return _entry(location, report, None, published.destination if published else None)


def _read_json(file: File) -> Any:
    if file.size > _MAX_REPORT_BYTES:
        raise ValueError("it is too large")
    return json.loads(file.read_all())


def _entry(name: str, report: Report, request: JobRequest | None, location: str | None) -> Entry:
    request, run = report.request or request, report.generation
    size = report.source_bytes if report.output_bytes is None else report.output_bytes
    weights = sum(math.prod(tensor.shape) for tensor in report.tensors)
    figures: dict[str, Any] = {"cosine_mean": report.outputs and report.outputs.cosine_mean}
    if run:
        same = {"kl_mean", "kl_standard_error", "top1_agreement", "top1_standard_error"}
        figures |= {field: getattr(run, field) for field in (*same, "drift", "samples")}
        figures["perplexity"] = run.candidate_perplexity
        if run.reference_perplexity and (error := run.perplexity_ratio_standard_error):
            figures["perplexity_standard_error"] = error * run.reference_perplexity
    result = ComparedResult(
        number=0,
        name=name,
        title=name,
        output_bytes=size,
        bits_per_weight=8 * size / weights if weights > 0 else None,
        verdict=report.verdict,
        level=report.level,
        checks_not_run=_checks_not_run(report),
        runtimes={each.name: each.status for each in report.runtimes},
        options=None,
        noise=_noise(report),
        **figures,
    )
    if request and not request.target:
        location = request.source
    tokens, perplexity = (run.tokens, run.reference_perplexity) if run else (None, None)
    uncounted = _HEADER_BYTES_PER_WEIGHT * len(report.tensors) if report.output_bytes is None else 0
    return Entry(result, request, location, tokens, perplexity, uncounted)


def _checks_not_run(report: Report) -> list[str]:
    if report.checks:
        return [check.name for check in report.checks if check.status == "not_run"]
    # The first release listed no checks, and had none of side files.
    of_weights = ["structure", "weights", "config", "tokenizer"] if report.level == "none" else []
    return [*of_weights, "side_files", *([] if report.generation else ["loading", "model"])]


def _noise(report: Report) -> list[LayerNoise]:
    lowest: dict[int, float] = {}
    for tensor in report.tensors:
        if tensor.sqnr_db is not None and (found := _LAYER.search(tensor.name)):
            layer = int(found[1])
            lowest[layer] = min(tensor.sqnr_db, lowest.get(layer, math.inf))
    return [LayerNoise(layer=layer, sqnr_db=lowest[layer]) for layer in sorted(lowest)]

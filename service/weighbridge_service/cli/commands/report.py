import argparse

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.file_names import MANIFEST_NAME, REPORT_NAME
from weighbridge.contract.job import Job, Output, Progress, StageName
from weighbridge.contract.report import Report
from weighbridge.stages.manifest import Manifest
from weighbridge.storage.locations import absolute, open_folder
from weighbridge_service.cli.outcome import report_path
from weighbridge_service.cli.terminal import ExitStatus
from weighbridge_service.reports.saving import save_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("result", metavar="RESULT", help="a folder or S3 prefix that a job wrote")
    parser.add_argument(
        "files", nargs="+", type=report_path, metavar="FILE", help="ends in .html, .md or .json"
    )


def main(arguments: argparse.Namespace) -> int:
    folder = open_folder(absolute(arguments.result))

    def read(name: str) -> bytes:
        if file := folder.file(name):
            return file.read_all()
        message = f"{folder.uri} has no {name}; to check it, use `weighbridge validate --report`"
        raise RequestError(ErrorCode.NO_REPORT, message)

    try:
        manifest = Manifest.model_validate_json(read(MANIFEST_NAME))
        report = Report.model_validate_json(read(REPORT_NAME))
    except ValueError:
        message = f"the manifest or report in {folder.uri} is damaged; validate the result again"
        raise RequestError(ErrorCode.NO_REPORT, message) from None
    job = Job(
        id=manifest.job_id,
        status="succeeded",
        verdict=report.verdict,
        request=manifest.request,
        progress=Progress(stage=StageName.PUBLISH, done_bytes=0, total_bytes=0),
        output=Output(uri=folder.uri, files=manifest.files),
        created_at=manifest.created_at,
    )
    for path in arguments.files:
        save_report(job, report, path)
    return ExitStatus.SUCCEEDED

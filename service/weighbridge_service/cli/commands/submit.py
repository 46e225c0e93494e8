import argparse
import sys
from pathlib import Path
from typing import Any

from weighbridge.client import Client
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.parsing import read_job_file
from weighbridge_service.cli import remote
from weighbridge_service.cli.outcome import add_outcome_flags
from weighbridge_service.cli.request_flags import add_request_flags, fields_from_flags
from weighbridge_service.cli.terminal import ExitStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    remote.add_service_flags(parser)
    remote.add_wait_flag(parser)
    parser.add_argument("--file", type=Path, help="a JSON or YAML job file, in place of SOURCE")
    remote.add_label_flag(parser, "to find the job by")
    parser.add_argument(
        "--idempotency-key", metavar="KEY", help="the same job under the same key is made only once"
    )
    add_outcome_flags(parser)
    add_request_flags(parser, for_service=True)
    parser.usage = "%(prog)s (SOURCE [DESTINATION] [--format FORMAT] | --file FILE) [options]"
    parser.description = f"{parser.description}; its paths are the service's own"


def main(arguments: argparse.Namespace) -> int:
    if arguments.report and not arguments.wait:
        raise RequestError(ErrorCode.INVALID_REQUEST, "--report needs --wait")
    fields = _fields(arguments)
    with Client(arguments.url) as client:
        job = client.submit(**fields, idempotency_key=arguments.idempotency_key)
        print(f"submitted: {client.url}/#/jobs/{job.id}", file=sys.stderr)
        if arguments.wait:
            job = remote.follow(client, job)
        elif not arguments.json:
            print(job.id)
            return ExitStatus.SUCCEEDED
        return remote.show(client, job, arguments)


def _fields(arguments: argparse.Namespace) -> dict[str, Any]:
    fields = fields_from_flags(arguments)
    if arguments.file:
        if fields:
            message = "--file holds the whole request; drop it, or SOURCE and the request's flags"
            raise RequestError(ErrorCode.INVALID_REQUEST, message)
        fields = read_job_file(arguments.file).model_dump(mode="json", exclude_unset=True)
    elif "source" not in fields:
        raise RequestError(ErrorCode.INVALID_REQUEST, "name a SOURCE, or a job file with --file")
    elif "target" in fields and "format" not in fields["target"]:
        raise RequestError(ErrorCode.INVALID_REQUEST, "a target's options need --format")
    return fields | {"labels": fields.get("labels", {}) | dict(arguments.label)}

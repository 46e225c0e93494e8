"""1 GB of bf16 to FP8, from S3 to S3, as whole processes that share the machine with SeaweedFS.

boto3 downloads the source and uploads as many bytes as the output has, at once, with no checksum.
"""

import hashlib
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import weighbridge
from benchmarks import boto3_copy
from benchmarks.checkpoints import llama_checkpoint
from benchmarks.delay_proxy import delay_proxy
from benchmarks.processes import (
    MAX_MEBIBYTES,
    WEIGHBRIDGE,
    WORK,
    Command,
    Run,
    run_measured,
    timing_of,
)
from benchmarks.table import Row, Timing
from tests import servers
from weighbridge.contract.file_names import CARD_NAME, MANIFEST_NAME, REPORT_NAME
from weighbridge.contract.job import OutputFile

_MAX_TIMES = {"none": 1.5, "weights": 2.5}
# By the seconds added to a request: MiB in a part, and threads each way. They were the fastest
# of those tried, from 8 to 64 MiB and from 2 to 16 threads.
_PEER_SETTINGS = {0: ("16", "4"), 0.03: ("8", "16")}
_BUCKET = f"s3://{servers.BUCKET}"


@contextmanager
def s3_server_with(source: Path) -> Iterator[dict[str, str]]:
    """Yields the variables that lead to a server which holds the files under `source/`."""
    with tempfile.TemporaryDirectory(dir=WORK) as data, servers.s3_server(Path(data)) as settings:
        client = servers.s3_client(settings, attempts=10)
        for file in source.iterdir():
            client.upload_file(str(file), servers.BUCKET, f"source/{file.name}")
        yield settings


def _local_output(source: Path) -> list[OutputFile]:
    """Leaves out the files that describe their job."""
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        files = weighbridge.convert(
            source, "fp8", folder, validation={"level": "none"}
        ).output.files
    return [file for file in files if file.name not in (CARD_NAME, MANIFEST_NAME, REPORT_NAME)]


def _check_output(client: Any, prefix: str, expected: list[OutputFile]) -> None:
    for file in expected:
        body = client.get_object(Bucket=servers.BUCKET, Key=f"{prefix}/{file.name}")["Body"]
        if hashlib.file_digest(body, "sha256").hexdigest() != file.sha256:
            raise AssertionError(f"{file.name} differs from that of a local run")


def _time(
    settings: Mapping[str, str], tuning: Sequence[str], expected: list[OutputFile], rounds: int
) -> list[Timing]:
    size = str(sum(file.size for file in expected))
    variables = [f"{name}={value}" for name, value in settings.items()]

    def command(name: str, prefix: str) -> Command:
        if name == "boto3":
            arguments = [servers.BUCKET, "source/", prefix, size, *tuning]
            return [sys.executable, boto3_copy.__file__, *arguments]
        places = [f"{_BUCKET}/source", f"{_BUCKET}/{prefix}"]
        return [WEIGHBRIDGE, "convert", *places, "--format", "fp8", "--level", name]

    runs: dict[str, list[Run]] = {name: [] for name in ("boto3", *_MAX_TIMES)}
    for number in range(rounds):
        for name, done in runs.items():
            prefix = uuid.uuid4().hex
            os.sync()  # What the server left unflushed must not fall on the next.
            done.append(run_measured(["env", *variables, *command(name, prefix)]))
            if number == 0 and name != "boto3":
                _check_output(servers.s3_client(settings), prefix, expected)
    return [timing_of(name, done) for name, done in runs.items()]


def measure_at(delay: float, rounds: int) -> Iterator[Row]:
    source = llama_checkpoint(layers=6)
    expected = _local_output(source)
    with s3_server_with(source) as settings, ExitStack() as stack:
        if delay:
            proxy = delay_proxy(settings["AWS_ENDPOINT_URL"], delay)
            settings["AWS_ENDPOINT_URL"] = stack.enter_context(proxy)
        peer, *ours = _time(settings, _PEER_SETTINGS[delay], expected, rounds)
    for timing in ours:
        work = f"S3 to S3, level `{timing.name}`"
        work += f", {delay * 1e3:.0f} ms added to each request" if delay else ""
        limit = _MAX_TIMES[timing.name]
        yield Row(work, timing, peer, max_time=limit, max_mebibytes=MAX_MEBIBYTES)


def measure(rounds: int) -> Iterator[Row]:
    for delay in _PEER_SETTINGS:
        yield from measure_at(delay, rounds)

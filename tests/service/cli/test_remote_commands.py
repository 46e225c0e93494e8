"""The commands that talk to a service or save a report, and what a slip is told."""

import json
import os
import pty
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.servers import find_program
from weighbridge_service.cli.commands import COMMANDS
from weighbridge_service.cli.dispatch import parse_command
from weighbridge_service.cli.request_flags import request_from_flags


def test_a_job_is_submitted_followed_listed_and_fetched(run):
    status, out, _ = run("submit tiny --format fp8 --label case=flags --idempotency-key k1")
    job_id = out.strip()
    assert status == 0
    assert run("submit tiny --format fp8 --label case=flags --idempotency-key k1")[1] == out
    status, out, _ = run(f"status {job_id} --wait --report a.md --report a.json")
    assert status == 0
    assert re.search("^Verdict +pass", out, re.MULTILINE)
    assert run("list --label case=flags")[1].split("\t")[:4] == [job_id, "succeeded", "pass", "fp8"]
    assert run(f"download {job_id} out")[0] == run("report out b.md b.json")[0] == 0
    assert Path("a.md").read_text() == Path("b.md").read_text()
    assert json.loads(Path("b.json").read_text())["verdict"] == "pass"


def test_waiting_ends_with_the_jobs_exit_status(run):
    Path("job.yaml").write_text("source: faulty\nreference: original")
    status, out, _ = run("submit --file job.yaml --wait --json")
    assert (status, json.loads(out)["report"]["verdict"]) == (3, "fail")
    status, out, err = run("submit nowhere --format fp8 --wait --report a.html")
    assert (status, Path("a.html").exists()) == (1, False)
    assert "nowhere" in err


def test_a_local_job_saves_its_report_even_when_rejected(run, folder):
    assert run(f"validate {folder}/faulty --reference {folder}/original --report a.md")[0] == 3
    assert "verdict: fail" in Path("a.md").read_text()


def test_ctrl_c_on_a_terminal_leaves_the_job_for_cancel(run, held, monkeypatch):
    client, release = held
    monkeypatch.setenv("WEIGHBRIDGE_URL", client.url)
    monkeypatch.setattr("weighbridge_service.cli.commands.cancel.WAIT_SECONDS", 0)
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8")
    monkeypatch.delenv("NO_COLOR", raising=False)
    command = [find_program("weighbridge"), "submit", "tiny", "--format", "fp8", "--wait"]
    # A test run in the background of a shell inherits an ignored SIGINT.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=terminal, preexec_fn=heed) as process:
        os.close(terminal)
        shown = b""
        while "━".encode() not in shown:  # the bar
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        with suppress(OSError):
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert b"Traceback" not in shown
    job_id = re.search(r"goes on; `weighbridge status (\w+)`", shown.decode())[1]
    assert re.search("Status +(queued|running)", run(f"status {job_id}")[1])
    assert run(f"cancel {job_id}")[0] == 0
    release()
    assert json.loads(run(f"status {job_id} --wait --json")[1])["status"] == "cancelled"


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("covert a", "did you mean convert?"),
        ("convert a --fromat fp8", "did you mean --format?"),
        ("convert a --format fp8 --report a.pdf", ".html, .md, .json"),
        ("convert a --format fp8 --report no/a.md", "a folder that exists"),
        ("submit", "name a SOURCE"),
        ("submit tiny --layout deepseek", "need --format"),
        ("submit tiny --file a.yaml", "--file holds the whole request"),
        ("submit tiny --report a.md", "needs --wait"),
        ("submit tiny --label team", "NAME=VALUE"),
        ("status abc", "there is no job 'abc'"),
        ("list --url ftp:", "must look like http://"),
        ("report . a.md", "weighbridge validate"),
    ],
)
def test_a_slip_is_told_the_cure(run, line, cure):
    status, out, err = run(line)
    assert (status, out) == (2, "")
    assert cure in err
    assert len(err.splitlines()) <= 2


@pytest.mark.parametrize(("token", "cause"), [("", "needs a token"), ("x", "does not know")])
def test_a_wrong_token_is_told_the_cure(run, monkeypatch, token, cause):
    monkeypatch.setenv("WEIGHBRIDGE_TOKEN", token)
    assert re.search(f"{cause}.*set WEIGHBRIDGE_TOKEN", run("list")[2])


def test_a_service_that_is_down_is_told_the_cure(run):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        status, _, err = run(f"list --url http://127.0.0.1:{deaf.getsockname()[1]}")
    assert status == 1
    assert "start it with `weighbridge serve`" in err


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_parse(run, name):
    shown = run(f"{name} --help")[1]
    for example in COMMANDS[name].examples:
        assert f"weighbridge {example}" in shown
        arguments = parse_command(shlex.split(example))
        if source := getattr(arguments, "request.source", None):
            assert request_from_flags(arguments).source == source


def test_commands_that_only_call_a_service_load_no_heavy_library():
    names = ("submit", "status", "list", "cancel", "download")
    program = "".join(f"import weighbridge_service.cli.commands.{name}\n" for name in names)
    program += "import sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "torch", "fastapi", "boto3", "celery"} & set(modules)


def test_the_version_is_printed(run):
    assert run("--version")[:2] == (0, f"weighbridge {version('weighbridge')}\n")

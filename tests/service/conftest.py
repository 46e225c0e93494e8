import os
import re
import shlex
import shutil
import sys
from contextlib import suppress

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from scripts.install_servers import BROWSERS
from tests import servers
from tests.models import llama_config, llama_tensors, write_checkpoint, write_llama
from tests.service.driving import freeze_unit_processes
from tests.service.markup import MARKUP, TENSOR, TOKEN
from weighbridge import Client
from weighbridge_service import cli

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`good` is a tiny model in two shards. `truncated` has lost the end of its weights."""
    folder = tmp_path_factory.mktemp("models")
    write_llama(folder / "good", shards=2)
    write_llama(folder / "runnable", tokenizer=True)
    (shard,) = write_llama(folder / "truncated").glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-100])
    return folder


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """`tiny` is sound. `original` has a tensor named in markup, which `faulty` has doubled."""
    folder = tmp_path_factory.mktemp("service")
    write_llama(folder / "tiny", shards=2)
    tensors = llama_tensors()
    tensors[TENSOR] = tensors["lm_head.weight"]
    write_checkpoint(folder / "original", tensors, llama_config())
    tensors[TENSOR] = tensors[TENSOR] + tensors[TENSOR]
    write_checkpoint(folder / "faulty", tensors, llama_config())
    return folder


@pytest.fixture(scope="session")
def url(folder):
    with servers.service(folder, {"WEIGHBRIDGE_API_TOKENS": TOKEN}) as (_, api):
        yield str(api.base_url).rstrip("/")


@pytest.fixture
def held(tmp_path):
    """A client of a new service whose jobs stay `running`, and a function that lets them go on."""
    write_llama(tmp_path / "tiny")
    with servers.service(tmp_path) as (process, api), Client(str(api.base_url)) as client:
        frozen = freeze_unit_processes(process, 2)

        def release():
            for unit in frozen:
                with suppress(psutil.NoSuchProcess):
                    unit.resume()

        yield client, release
        release()


@pytest.fixture(scope="session")
def client(url):
    with Client(url, TOKEN) as client:
        yield client


@pytest.fixture(scope="session")
def passed(client):
    return client.wait(client.submit("tiny", "fp8", labels={"team": "search"}).id)


@pytest.fixture(scope="session")
def rejected(client):
    return client.wait(client.submit("faulty", reference="original", labels={MARKUP: MARKUP}).id)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)  # or else Playwright's own
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        # Chromium's sandbox does not start as root.
        yield playwright.chromium.launch(
            executable_path=path, args=QUIET, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def page(browser, url):
    """Fails the test on a console error, or on a request to another machine.

    Chromium logs each refused call. `page.expected` takes those that a test brings about.
    """
    errors = []
    with browser.new_context(
        base_url=url, permissions=["clipboard-read", "clipboard-write"]
    ) as tab:
        page = tab.new_page()
        page.expected = []

        def note_console(message):
            if message.type == "error" and not any(part in message.text for part in page.expected):
                errors.append(message.text)

        def refuse(route):
            errors.append(f"asked for {route.request.url}")
            route.abort()

        tab.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), refuse)
        page.on("console", note_console)
        page.on("pageerror", lambda error: errors.append(str(error)))
        yield page
    assert errors == []


@pytest.fixture
def run(url, tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, and returns its status, output and error output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WEIGHBRIDGE_URL", url)
    monkeypatch.setenv("WEIGHBRIDGE_TOKEN", TOKEN)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["weighbridge", *shlex.split(line)])
        try:
            status = cli.main()
        except SystemExit as ending:
            status = ending.code
        return status, *capsys.readouterr()

    return run

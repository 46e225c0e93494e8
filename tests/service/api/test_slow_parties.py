"""Slow receivers, stalled clients and heavy plans, against an API that runs in this process."""

import asyncio
import base64
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from email.utils import formatdate

import httpx
import psutil
import pytest

from tests import servers
from tests.formats.header_only import write_deepseek_v3
from tests.service.driving import events, finish, fp8, problem, submit
from weighbridge.storage.files import MemoryFile
from weighbridge_kernels import cgroups
from weighbridge_service import follow_ups, webhooks
from weighbridge_service.api import downloads, jobs, reports, server, subprocesses
from weighbridge_service.backend import open_backend
from weighbridge_service.settings import ServiceSettings
from weighbridge_workers.unit_process import UnitProcess

LARGE_BYTES = 32 << 20


class Receiver(servers.QuietHandler):
    released = threading.Event()

    def do_POST(self):
        self.body()
        if self.path.startswith("/drip"):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
            while not self.released.wait(0.1):
                self.wfile.write(b"a")
        elif self.path == "/busy":
            self.answer(429, headers={"Retry-After": "1000"})
        elif self.path == "/away":
            self.answer(503, headers={"Retry-After": formatdate(time.time() + 1010, usegmt=True)})
        else:
            self.answer(204)


@pytest.fixture(scope="module")
def receiver():
    with servers.http_server(Receiver) as url:
        yield url
        Receiver.released.set()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("slow")


@pytest.fixture(scope="module")
def api(home, models, receiver):
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("WEIGHBRIDGE_ALLOW", f"{models},{home},{receiver}")
        patch.setenv("WEIGHBRIDGE_WEBHOOK_SECRETS", base64.b64encode(bytes(32)).decode())
        patch.setenv("NO_PROXY", "127.0.0.1")
        http = server.Server(
            stack.enter_context(open_backend(ServiceSettings.read(data_folder=home / "data")))
        )
        listener = socket.create_server(("127.0.0.1", 0))
        thread = threading.Thread(target=http.run, args=[[listener]])
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, http, "should_exit", True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield stack.enter_context(httpx.Client(base_url=url, timeout=180, trust_env=False))


@pytest.fixture(scope="module")
def published(api, models, home):
    source = home / "source"
    source.mkdir()
    for file in (models / "good").iterdir():
        (source / file.name).write_bytes(file.read_bytes())
    (source / "large.dat").write_bytes(bytes(LARGE_BYTES))
    for name in ("a\nb.txt", "c.txt\n"):
        (source / name).write_text(name)
    return finish(api, submit(api, fp8(source)))["id"]


@pytest.fixture(scope="module")
def heavy(home):
    write_deepseek_v3(home / "heavy", layers=8, shards=4)
    return fp8(home / "heavy")


def post_plan(api, request):
    return api.post("/plans", json=request)


@contextmanager
def connection(api, text):
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", api.base_url.port))
        client.sendall(text.encode())
        yield client


def get(path):
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"


def is_served(api, client):
    """Both ends must match, as a connection to another server may have the client's port too."""
    ends = [(each.laddr[1:], each.raddr) for each in psutil.Process().net_connections()]
    return ((api.base_url.port,), client.getsockname()) in ends


def wait_until_dropped(api, client, sent):
    servers.wait_until(lambda: not is_served(api, client), f"the end of the sender of {sent!r}")


def planners():
    def plans(child):
        with suppress(psutil.Error):
            return any("offloaded" in word for word in child.cmdline())

    return list(filter(plans, psutil.Process().children()))


def end_with_webhook(api, models, url):
    return finish(api, submit(api, fp8(models / "good", webhook={"url": url}, target=None)))["id"]


def first_call(api, job_id):
    def calls():
        return [event for event in events(api, job_id) if event["type"].startswith("webhook")]

    return servers.wait_until(calls, "the webhook")[0]["message"]


def test_a_receiver_that_drips_is_given_up(api, models, receiver, monkeypatch):
    monkeypatch.setattr(webhooks, "TIMEOUT_SECONDS", 0.5)
    job_id = end_with_webhook(api, models, f"{receiver}/drip-briefly")
    assert "did not answer (TimeoutError); trying again" in first_call(api, job_id)


def test_a_slow_receiver_delays_only_its_own_calls(api, models, receiver, monkeypatch):
    monkeypatch.setattr(webhooks, "TIMEOUT_SECONDS", 600)
    monkeypatch.setattr(follow_ups, "MAX_PER_RECEIVER", 5)
    monkeypatch.setattr(follow_ups, "MAX_AT_ONCE", 8)
    slow = [end_with_webhook(api, models, f"{receiver}/drip?job={n}") for n in range(10)]
    assert "answered 204" in first_call(api, end_with_webhook(api, models, f"{receiver}/quick"))
    assert [events(api, job_id)[-1]["type"] for job_id in slow] == ["ended"] * 10


@pytest.mark.parametrize("path", ["/busy", "/away"])
def test_a_receiver_is_left_alone_for_as_long_as_it_asks(api, models, receiver, path):
    message = first_call(api, end_with_webhook(api, models, receiver + path))
    assert 1000 <= int(message.split()[-2]) <= 1220


def test_calls_that_failed_together_come_back_apart():
    pauses = {webhooks.pause_after(webhooks.Attempt(False, True, ""), 2) for _ in range(50)}
    assert len(pauses) > 10
    assert min(pauses) >= 300


def test_stalled_clients_are_dropped_but_not_idle_or_waiting_ones(api, published, monkeypatch):
    monkeypatch.setattr(server, "CLIENT_STALL_SECONDS", 1)
    monkeypatch.setattr(jobs, "wait_for_end", lambda *_: asyncio.sleep(600))
    half_a_body = "POST /jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
    stalling = ["", "GET /jo", half_a_body, get(f"/jobs/{published}/files/large.dat")]
    with ExitStack() as stack:
        idle, waiter, *stalled = (
            stack.enter_context(connection(api, text))
            for text in [get("/healthz"), get("/jobs/any?wait=300"), *stalling]
        )
        servers.wait_until(lambda: is_served(api, stalled[-1]), "the connections")
        for client, text in zip(stalled, stalling, strict=True):
            wait_until_dropped(api, client, text)
        assert is_served(api, idle) and is_served(api, waiter)
        idle.sendall(b"GET /jo")
        wait_until_dropped(api, idle, "a second request")


def test_an_idle_connection_outlasts_a_load_balancer_s(tmp_path):
    with open_backend(ServiceSettings.read(data_folder=tmp_path)) as backend:
        # Google's keep theirs for 600 s, and answer 502 if the server closes first.
        assert server.Server(backend).config.timeout_keep_alive > 600


def test_a_download_lets_go_of_what_a_stalled_client_has_not_taken(monkeypatch):
    monkeypatch.setattr(downloads, "HOLD_SECONDS", 0.05)
    content = bytes(range(251)) * 50_000
    file, reads = MemoryFile("file", content), []
    file.remote = True
    monkeypatch.setattr(file, "read", lambda a, b: reads.append(range(a, b)) or content[a:b])

    async def take_with_a_stall():
        pieces = []
        async for piece in downloads.stream_file(file, 0, file.size):
            pieces.append(piece)
            if len(pieces) == 20:
                await asyncio.sleep(0.2)
        return pieces

    pieces = asyncio.run(take_with_a_stall())
    assert b"".join(pieces) == content
    assert sum(map(len, pieces[:20])) in [read.start for read in reads]
    assert len(reads[0]) < 2**20 < len(reads[1])


@pytest.mark.parametrize("name", ["a\nb.txt", "c.txt\n"])
def test_a_file_with_a_newline_in_its_name_is_served(api, published, name):
    links = {f["name"]: f["url"] for f in api.get(f"/jobs/{published}/downloads").json()["files"]}
    assert api.get(links[name]).text == name


def test_a_client_that_hangs_up_is_no_longer_waited_for(api, published, monkeypatch):
    began, ended = threading.Event(), threading.Event()

    async def wait_for_ever(*_):
        began.set()
        try:
            await asyncio.sleep(600)
        finally:
            ended.set()

    monkeypatch.setattr(jobs, "wait_for_end", wait_for_ever)
    with connection(api, get(f"/jobs/{published}?wait=300")):
        assert began.wait(60)
    assert ended.wait(60)


def test_heavy_plans_take_turns_and_a_light_one_passes_them(api, models, heavy, monkeypatch):
    monkeypatch.setattr(subprocesses, "LIGHT_BYTES", 40 << 20)
    send, receive = UnitProcess.send, UnitProcess.receive
    turns, in_turn, gate = [], [], threading.Event()

    def note_turn():  # Only a heavy plan asks for the limit, just before it gets its process.
        turns.append(None)
        return 8 << 30

    def note_heavy_ones(process, order):
        if len(turns) > len(in_turn):
            in_turn.append(process)
        send(process, order)

    def hold_heavy_ones(process, seconds):
        return None if process in in_turn and not gate.is_set() else receive(process, seconds)

    monkeypatch.setattr(cgroups, "memory_limit", note_turn)
    monkeypatch.setattr(UnitProcess, "send", note_heavy_ones)
    monkeypatch.setattr(UnitProcess, "receive", hold_heavy_ones)
    with ThreadPoolExecutor(2) as pool:
        plans = [pool.submit(post_plan, api, heavy) for _ in range(2)]
        try:
            servers.wait_until(lambda: in_turn, "a heavy plan")
            assert post_plan(api, fp8(models / "good")).json()["quantized_share"] > 0
            assert len(in_turn) == 1
        finally:
            gate.set()
    assert [len(plan.result().json()["tensors"]) > 6000 for plan in plans] == [True, True]
    assert len(in_turn) == 2


def test_a_plan_that_would_exhaust_the_memory_is_refused(api, heavy, monkeypatch):
    monkeypatch.setattr(subprocesses, "LIGHT_BYTES", 1)
    monkeypatch.setattr(cgroups, "memory_limit", lambda: 216 << 20)
    assert problem(post_plan(api, heavy)) == (422, "out_of_memory")


def test_a_plan_whose_client_has_gone_is_stopped(api, heavy, monkeypatch):
    monkeypatch.setattr(UnitProcess, "receive", lambda *_: None)
    with pytest.raises(httpx.ReadTimeout):
        api.post("/plans", json=heavy, timeout=0.5)
    servers.wait_until(lambda: not planners(), "the plan's process to end", seconds=20)


def test_a_plan_says_so_when_there_is_no_room_for_it(api, heavy, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert problem(post_plan(api, heavy)) == (503, "no_space")


def test_a_large_report_is_read_outside_the_api(api, published, monkeypatch):
    report = api.get(f"/jobs/{published}/report").json()
    monkeypatch.setattr(reports, "MAX_INLINE_REPORT_BYTES", 0)
    monkeypatch.delattr(reports, "read_report")
    assert api.get(f"/jobs/{published}/report").json() == report


def test_a_page_of_large_jobs_is_cut_short_and_loses_none(api, models):
    large = {"prompts": ["x" * 8192] * 64, "level": "none"}
    request = fp8(models / "truncated", validation=large, labels={"size": "large"})
    ids, query = [submit(api, request) for _ in range(10)], {"label": "size=large", "limit": 200}
    first = api.get("/jobs", params=query)
    assert len(first.content) < jobs.MAX_PAGE_CHARACTERS + 2**20
    last = api.get("/jobs", params=query | {"cursor": first.json()["next_cursor"]}).json()
    assert [job["id"] for job in first.json()["jobs"] + last["jobs"]] == ids[::-1]

"""Tokens, the guard against other origins, and secrets, on servers that the tests start."""

import hashlib
import os
import subprocess

import httpx
import pytest

from tests import servers
from tests.service.driving import finish, fp8, problem, submit

WRITER, READER = "token-that-writes", "token-that-reads"
OPEN_ROUTES = {"/healthz", "/readyz"}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("guarded")


@pytest.fixture(scope="module")
def guarded(home, models):
    environment = {
        "WEIGHBRIDGE_ALLOW": str(models),
        "WEIGHBRIDGE_API_TOKENS": f"an-older-token, {WRITER}",
        "WEIGHBRIDGE_API_READ_TOKENS": READER,
    }
    with servers.service(home, environment) as (_, api):
        api.headers.update(bearer(WRITER))
        yield api


@pytest.fixture(scope="module")
def stranger(guarded):
    with httpx.Client(base_url=guarded.base_url, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def published(guarded, models):
    return finish(guarded, submit(guarded, fp8(models / "good")))


@pytest.fixture(scope="module")
def tokenless(tmp_path_factory):
    environment = {"WEIGHBRIDGE_PUBLIC_URL": "https://weighbridge.example"}
    with servers.service(tmp_path_factory.mktemp("tokenless"), environment) as (_, api):
        yield api


def test_every_route_but_the_probes_asks_for_a_token(stranger, published):
    for template, methods in stranger.get("/openapi.json").json()["paths"].items():
        path = template.format(id=published["id"], name="config.json")
        query = {"job": [published["id"]] * 2} if path == "/comparison" else {}
        for method in methods:
            if path in OPEN_ROUTES:
                assert stranger.get(path).is_success
                continue
            for headers in ({}, bearer(WRITER[:-1]), {"Authorization": b"Bearer \xff"}):
                reply = stranger.request(method, path, headers=headers)
                assert reply.status_code == 401, path
                assert method == "head" or problem(reply)[1] == "unauthorized"
                assert reply.headers["www-authenticate"] == "Bearer"
            reply = stranger.request(method, path, params=query, headers=bearer(READER))
            assert problem(reply)[1] == "read_only_token" if method == "post" else reply.is_success


def test_a_link_opens_one_file_for_a_while(guarded, stranger, published):
    def links(seconds):
        reply = guarded.get(f"/jobs/{published['id']}/downloads", params={"expires_in": seconds})
        return reply.json()["files"]

    first, second, *_ = links(600)
    assert hashlib.sha256(stranger.get(first["url"]).content).hexdigest() == first["sha256"]
    for url in (
        first["url"].replace(first["name"], second["name"]),
        first["url"].replace("link=", "link=9"),
    ):
        assert problem(stranger.get(url)) == (403, "invalid_link")
    brief = links(1)[0]["url"]
    servers.wait_until(lambda: stranger.get(brief).status_code == 403, "the link to expire")


def test_no_token_is_stored_or_logged(home, published):
    for file in filter(lambda path: path.is_file(), home.rglob("*")):
        assert b"token-that" not in file.read_bytes(), file


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": "https://other.example"}, "cross_origin"),
        ({"Origin": "null"}, "cross_origin"),
        ({"Origin": "http://localhost:3000", "Host": "localhost:8000"}, "cross_origin"),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, "cross_origin"),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, "unknown_host"),
        ({"Host": "127.0.0.1.rebound.example:8000"}, "unknown_host"),
    ],
    ids=str,
)
def test_without_tokens_other_sites_are_refused(tokenless, headers, code):
    assert problem(tokenless.get("/jobs", headers=headers)) == (403, code)
    assert problem(tokenless.post("/jobs", json=fp8("model"), headers=headers)) == (403, code)
    assert problem(tokenless.post("/jobs/any/cancel", headers=headers)) == (403, code)
    assert tokenless.get("/jobs").json()["jobs"] == []


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "localhost:8000", "Origin": "http://localhost:8000"},
        {"Host": "[::1]:8000", "Sec-Fetch-Site": "same-origin"},
        {"Host": "weighbridge-api.models.svc"},
        {"Host": "weighbridge.example"},
        {"Origin": "https://weighbridge.example"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
    ],
    ids=str,
)
def test_without_tokens_our_own_pages_and_followed_links_work(tokenless, headers):
    reply = tokenless.get("/jobs", headers=headers)
    assert reply.is_success
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    ("words", "environment", "expected"),
    [
        # The port cannot be bound, so these two never listen, whatever the guard does.
        (["--host", "0.0.0.0", "--port", "-1"], {}, "tokens_required"),
        (["--host", "0.0.0.0", "--port", "-1", "--allow-anonymous"], {}, "cannot_listen"),
        ([], {"WEIGHBRIDGE_API_TOKENS": "hunter2 hunter3"}, "WEIGHBRIDGE_API_TOKENS"),
        ([], {"WEIGHBRIDGE_WEBHOOK_SECRETS": "hunter2"}, "openssl rand"),
        ([], {"WEIGHBRIDGE_ALLOW": "http://me:hunter2@127.0.0.1"}, "entry 1"),
        ([], {"WEIGHBRIDGE_RETENTION_DAYS": "forever"}, "must be a number"),
    ],
)
def test_a_wrong_start_is_refused_without_quoting_secrets(tmp_path, words, environment, expected):
    command = [servers.find_program("weighbridge"), "serve", "--port", "0", *words]
    environment = os.environ | environment
    done = subprocess.run(
        command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, expected in done.stderr) == (2, True), done.stderr
    assert "hunter" not in done.stderr

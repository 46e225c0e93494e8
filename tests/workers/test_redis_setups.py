"""The ways in which a Redis can be set up and named, and what a failover does to a connection."""

import subprocess
from contextlib import ExitStack, closing, suppress

import pytest
import redis

from tests import servers
from tests.redis_pair import RedisPair
from weighbridge.contract.errors import RequestError, TransientError
from weighbridge_workers.celery_queues import CeleryQueues
from weighbridge_workers.records import QueueMessage, UnitName
from weighbridge_workers.stores.redis import RedisStore

MESSAGE = QueueMessage(UnitName("job", "plan", 0), "cpu", urgent=False)


def check(url):
    with closing(RedisStore(url)) as store:
        store.check_setup()


def carries_a_message(url):
    queues = CeleryQueues(url)
    queues.send([MESSAGE])
    was_seen = queues.empty_queues() == ["gpu"]
    with queues.app.connection_for_read() as connection:
        line = connection.SimpleQueue(queues.app.amqp.queues["cpu"], no_ack=True)
        return was_seen and line.get(timeout=30).payload[0] == list(MESSAGE.unit)


def test_cluster_mode_is_refused_by_name(tmp_path):
    options = ["--cluster-enabled", "yes"]
    with servers.redis_server(tmp_path, None, *options) as url:
        for database in (url, url.removesuffix("/0") + "/1"):
            with pytest.raises(RequestError, match=r"WEIGHBRIDGE_REDIS_URL .* cluster mode"):
                check(database)
        environment = ["env", f"WEIGHBRIDGE_REDIS_URL={url}", f"WEIGHBRIDGE_STORE={tmp_path}"]
        for words in (["serve", "--port", "0"], ["worker", "--queues", "cpu"]):
            command = [*environment, servers.find_program("weighbridge"), *words]
            done = subprocess.run(command, capture_output=True, text=True, timeout=60)
            assert (done.returncode, "cluster mode" in done.stderr) == (2, True), done.stderr


def test_a_policy_that_evicts_is_warned_of_by_name(tmp_path, caplog):
    caplog.set_level("WARNING", "weighbridge_workers")  # The command line raises it.
    with servers.redis_server(tmp_path) as url, redis.Redis.from_url(url) as client:
        check(url)
        assert caplog.messages == []
        client.config_set("maxmemory-policy", "allkeys-lru")
        check(url)
        assert "maxmemory-policy is allkeys-lru" in caplog.text

        rights = ["on", ">p@ss/;+", "~weighbridge:*", "+@all", "-@dangerous"]
        client.execute_command("ACL", "SETUSER", "limited", *rights)
        limited = url.replace("//", "//limited:p%40ss%2F%3B%2B@")
        check(limited)
        assert "maxmemory-policy is unknown" in caplog.text
        assert carries_a_message(limited)


@pytest.mark.parametrize(
    "options",
    [
        "health_check_interval=30&socket_keepalive=true&retry_on_timeout=true",
        "socket_timeout=3&socket_connect_timeout=2&max_connections=50",
        "client_name=weighbridge&protocol=2&db=2",
    ],
)
def test_the_options_of_a_url_work_for_the_ledger_and_the_queues(empty_redis, options):
    check(f"{empty_redis}?{options}")
    assert carries_a_message(f"{empty_redis}?{options}")


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("redis://:secret@localhost/0?db=1&socket_keepalife=true", "take socket_keepalife as"),
        ("redis://:secret@localhost/0?socket_timeout=secret", "take socket_timeout as"),
        ("redis://:secret@localhost/0?ssl_ca_certs=ca.pem", "use rediss://"),
        ("redis://:secret@localhost:secret/0", "must look like"),
        ("sentinel://:secret@localhost", "must look like"),
    ],
)
def test_a_wrong_url_is_refused_without_being_quoted(url, complaint):
    with pytest.raises(RequestError, match=complaint) as refusal:
        RedisStore(url)
    assert "secret" not in refusal.value.message


def test_the_queues_check_a_certificate_as_the_ledger_does(tmp_path):
    key, certificate, (port,) = tmp_path / "key", tmp_path / "certificate", servers.free_ports(1)
    command = [servers.find_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    command += ["-keyout", key, "-out", certificate, "-subj", "/CN=redis"]
    subprocess.run(
        [*command, "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True
    )
    options = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key]
    with servers.redis_server(tmp_path, None, *options, "--tls-auth-clients", "no"):
        url = f"rediss://127.0.0.1:{port}"
        # kombu shares connections between URLs that differ only in these options.
        assert carries_a_message(f"{url}/0?ssl_ca_certs={certificate}&socket_keepalive=true")
        assert carries_a_message(f"{url}/1?ssl_cert_reqs=none")
        for untrusted in (f"{url}/2", f"{url}/3?ssl_check_hostname=false"):
            with pytest.raises(TransientError, match="CERTIFICATE_VERIFY_FAILED"):
                CeleryQueues(untrusted).send([MESSAGE])


def test_open_connections_follow_a_failover_and_only_lost_writes_count_as_a_loss(tmp_path):
    with ExitStack() as stack:
        pair = RedisPair(stack, tmp_path)
        store, queues = RedisStore(pair.url), CeleryQueues(pair.url)

        def last_loss():
            with suppress(TransientError):  # The first write finds the old primary.
                store.last_loss()
            return store.last_loss()

        queues.send([MESSAGE])
        assert last_loss() == 0
        pair.fail_over()
        queues.send([MESSAGE])
        assert pair.primary.client.llen("weighbridge:queue:cpu:1") == 2
        assert last_loss() == 0
        with pair.losing_writes():
            store.last_loss()
        assert last_loss() == RedisStore(pair.url).last_loss() > 0

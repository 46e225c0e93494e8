"""The Helm chart, against a real kube-apiserver and as running processes."""

import os
import socket
import subprocess
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest
import yaml

from tests import servers
from tests.deploy.kubernetes import Tools, api_server
from tests.deploy.pods import LocalPods

CHART = Path(__file__).parents[2] / "deploy" / "helm" / "weighbridge"
PRODUCTION = ["--values", CHART / "values-production.yaml"]
ALL_OPTIONS = [*PRODUCTION, "--values", CHART / "ci" / "all-options-values.yaml"]
ANONYMOUS = ["--set", "auth.allowAnonymous=true,serviceMonitor.enabled=true"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as run:
        # A pod is admitted only if its account exists, which a dry run does not bring about.
        account = ["--show-only", "templates/serviceaccount.yaml"]
        run("kubectl", "apply", "-f", "-", given=run("helm", "template", "x", CHART, *account))
        yield run


def apply(run, manifests):
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    return run("kubectl", "apply", *flags, "-f", "-", given=manifests)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ["statefulset.apps/x-weighbridge-redis", "pod/x-weighbridge-test"]),
        (PRODUCTION, ["deployment.apps/x-weighbridge-cpu-worker"]),
        (ANONYMOUS, ["servicemonitor"]),
        (ALL_OPTIONS, ["ingress", "networkpolicy", "scaledobject.keda.sh/x-weighbridge-gpu"]),
    ],
    ids=["default", "production", "anonymous", "all options"],
)
def test_the_server_accepts_the_chart(run, options, expected):
    applied = apply(run, run("helm", "template", "x", CHART, *options))
    assert [name for name in expected if name not in applied] == []


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("securityContext.allowPrivilegeEscalation=true", "PodSecurity"),
        ("api.resources.limit.cpu=1", "unknown field"),
        ("workers.cpu.replica=3", "replica"),
        ("trial.redis.enabled=false", "set redis.existingSecret"),
        ("store=s3://models/mine", "set trial.s3.enabled to false"),
    ],
)
def test_a_slip_is_caught(run, setting, complaint):
    with pytest.raises(subprocess.SubprocessError, match=complaint):
        apply(run, run("helm", "template", "x", CHART, "--set", setting))


def test_an_upgrade_keeps_the_generated_secrets(run):
    def secrets():
        return run("kubectl", "get", "secret", "y-weighbridge-generated", "-o", "jsonpath={.data}")

    assert version("weighbridge") in run("helm", "show", "chart", CHART)
    run("helm", "install", "y", CHART)
    before = secrets()
    run("helm", "upgrade", "y", CHART, "--set", "workers.gpu.enabled=true")
    assert secrets() == before
    assert "WEIGHBRIDGE_API_TOKENS" in before


def test_the_rendered_commands_run_a_job(tmp_path):
    rendered = Tools(tmp_path)("helm", "template", "x", CHART)
    pods = LocalPods(list(filter(None, yaml.safe_load_all(rendered))), tmp_path)

    def execute(name, command=None):
        program, *words = command or pods.command(name)
        return subprocess.run(
            [servers.find_program(program), *words],
            env=os.environ | pods.environment(name),
            capture_output=True,
            text=True,
            cwd=tmp_path,
        )

    def passes(name, kind):
        probe = pods.containers[name][kind]
        if "exec" in probe:
            command = [pods.localize(name, word) for word in probe["exec"]["command"]]
            return execute(name, command).returncode == 0
        with suppress(OSError, httpx.TransportError):
            if "tcpSocket" in probe:
                return not socket.create_connection(("127.0.0.1", pods.ports[name])).close()
            url = f"http://127.0.0.1:{pods.ports[name]}{probe['httpGet']['path']}"
            return httpx.get(url, trust_env=False).is_success

    with ExitStack() as stack:

        def start(name, probe, *more):
            process = servers.running(
                [*pods.command(name), *more],
                tmp_path / f"{name}.log",
                partial(passes, name, probe),
                environment=pods.environment(name),
                grace_seconds=0 if name == "s3" else 20,
            )
            stack.enter_context(process)

        inner = ("master.port", "master.port.grpc", "volume.port", "filer.port")
        ports = zip(inner, servers.free_ports(4), strict=True)
        start("redis", "readinessProbe")
        start("s3", "readinessProbe", *(f"-{flag}={port}" for flag, port in ports))
        assert not passes("worker", "livenessProbe")
        start("worker", "startupProbe")
        for _ in range(2):  # Each API pod runs it.
            servers.wait_until(lambda: execute("create-bucket").returncode == 0, "the bucket")
        start("api", "readinessProbe")
        tested = execute("convert")
        assert (tested.returncode, tested.stdout.split()[1:]) == (0, ["succeeded", "pass"]), tested
        assert passes("worker", "livenessProbe") and passes("api", "livenessProbe")
        anonymous = httpx.get(f"http://127.0.0.1:{pods.ports['api']}/jobs", trust_env=False)
        assert anonymous.status_code == 401
    assert "WEIGHBRIDGE_API_TOKENS" not in pods.environment("worker")
    logs = (tmp_path / "api.log").read_text() + (tmp_path / "worker.log").read_text()
    for name in ("REDIS_PASSWORD", "AWS_SECRET_ACCESS_KEY", "WEIGHBRIDGE_API_TOKENS"):
        assert pods.environment("api")[name] not in logs

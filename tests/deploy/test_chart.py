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
from tests.deploy.pods import DOCKERFILE, LocalPods, pod_of
from tests.models import write_llama
from tests.service.driving import finish, fp8, submit
from weighbridge.storage.locations import open_folder
from weighbridge.storage.settings import StorageSettings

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


def variables(run, *options):
    """Returns the plain variables of the API and of each kind of worker."""
    manifests = filter(None, yaml.safe_load_all(run("helm", "template", "x", CHART, *options)))
    pods = [pod_of(manifest) for manifest in manifests if manifest["kind"] == "Deployment"]
    return [
        {v["name"]: v.get("value") for v in pod["spec"]["containers"][0]["env"]} for pod in pods
    ]


def test_every_storage_setting_reaches_every_pod(tmp_path):
    names = {field.alias for field in StorageSettings.model_fields.values()}
    api, *workers = variables(Tools(tmp_path), *ALL_OPTIONS)
    for pod in (api, *workers):
        settings = StorageSettings.model_validate({name: pod[name] for name in names})
        assert settings.s3_requester_pays_buckets == ("paid", "also-paid")
        assert (settings.outage_seconds, pod["AWS_DEFAULT_REGION"]) == (0, "eu-west-1")
    assert api["WEIGHBRIDGE_PUBLIC_URL"] == "https://ml.example.com/weighbridge"
    compose = yaml.safe_load(DOCKERFILE.with_name("compose.yaml").read_text())["services"]
    assert all(names <= compose[name]["environment"].keys() for name in ("api", "worker"))


def test_production_leaves_the_region_to_the_cloud_and_lets_workers_finish(tmp_path):
    api, worker = variables(Tools(tmp_path), *PRODUCTION)
    assert not {"AWS_DEFAULT_REGION", "WEIGHBRIDGE_PROXY_DOWNLOADS"} & {*api, *worker}
    assert worker["WEIGHBRIDGE_DRAIN_SECONDS"] == "14385"


def test_the_gpu_image_looks_for_the_driver_where_gke_mounts_it():
    stage = DOCKERFILE.read_text().partition(" AS gpu\n")[2].partition("\nFROM")[0]
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in stage


def test_the_rendered_commands_run_a_job(tmp_path, monkeypatch):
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
        assert passes("worker", "readinessProbe")
        url, environment = f"http://127.0.0.1:{pods.ports['api']}", pods.environment("api")
        assert httpx.get(f"{url}/jobs", trust_env=False).status_code == 401

        # A browser behind a port-forward reaches the API, and no other pod.
        for name in filter(lambda name: name.startswith("AWS_"), environment):
            monkeypatch.setenv(name, environment[name])
        for file in write_llama(tmp_path / "model").iterdir():
            open_folder("s3://models/source").put(file.name, file.read_bytes())
        token = {"Authorization": f"Bearer {environment['WEIGHBRIDGE_API_TOKENS']}"}
        with httpx.Client(base_url=url, headers=token, timeout=60, trust_env=False) as api:
            job = finish(api, submit(api, fp8("s3://models/source")))
            file = api.get(f"/jobs/{job['id']}/downloads").json()["files"][0]
        assert len(httpx.get(url + file["url"], trust_env=False).content) == file["size"]
    assert "WEIGHBRIDGE_API_TOKENS" not in pods.environment("worker")
    logs = (tmp_path / "api.log").read_text() + (tmp_path / "worker.log").read_text()
    for name in ("REDIS_PASSWORD", "AWS_SECRET_ACCESS_KEY", "WEIGHBRIDGE_API_TOKENS"):
        assert pods.environment("api")[name] not in logs

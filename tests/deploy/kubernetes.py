"""A real kube-apiserver with no nodes: it validates and stores, and runs nothing."""

import json
import os
import secrets
import subprocess
from contextlib import contextmanager, suppress

import httpx

from tests import servers

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TEXTS = {"type": "object", "additionalProperties": TEXT}


def _fields(**properties):
    return {"type": "object", "properties": properties}


def _list(**properties):
    return {"type": "array", "items": _fields(**properties)}


# Stand-ins for KEDA's and the Prometheus operator's definitions, with only the fields that we use.
CUSTOM_KINDS = {
    ("keda.sh", "v1alpha1", "ScaledObject"): _fields(
        scaleTargetRef=_fields(name=TEXT),
        minReplicaCount=NUMBER,
        maxReplicaCount=NUMBER,
        triggers=_list(type=TEXT, metadata=TEXTS),
    ),
    ("monitoring.coreos.com", "v1", "ServiceMonitor"): _fields(
        selector=_fields(matchLabels=TEXTS),
        endpoints=_list(
            port=TEXT,
            path=TEXT,
            interval=TEXT,
            authorization=_fields(credentials=_fields(name=TEXT, key=TEXT)),
        ),
    ),
}


class Tools:
    """helm and kubectl, which know of this server alone."""

    def __init__(self, folder):
        outside = {k: v for k, v in os.environ.items() if not k.startswith(("HELM_", "KUBE"))}
        self.environment = outside | {"HOME": str(folder), "KUBECONFIG": str(folder / "config")}

    def __call__(self, program, *words, given=None):
        command = [servers.find_program(program), *map(str, words)]
        done = subprocess.run(
            command, input=given, capture_output=True, text=True, env=self.environment
        )
        if done.returncode:
            raise subprocess.SubprocessError(done.stderr)
        return done.stdout


def _definition(group, version, kind, spec):
    plural, schema = f"{kind.lower()}s", {"openAPIV3Schema": _fields(spec=spec)}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def _write_kubeconfig(folder, url, token):
    cluster = {"server": url, "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "clusters": [{"name": "local", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "local", "context": {"cluster": "local", "user": "admin"}}],
        "current-context": "local",
    }
    (folder / "config").touch(0o600)
    (folder / "config").write_text(json.dumps(config))


@contextmanager
def api_server(folder):
    """Yields `Tools`. The namespace `default` enforces the Pod Security level `restricted`."""
    clients, peers, port = servers.free_ports(3)
    clients, peers = f"http://127.0.0.1:{clients}", f"http://127.0.0.1:{peers}"
    run, token, key = Tools(folder), secrets.token_hex(16), folder / "accounts.key"
    run("openssl", "genrsa", "-out", key, 2048)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    _write_kubeconfig(folder, f"https://127.0.0.1:{port}", token)
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": clients,
        "advertise-client-urls": clients,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    server = {
        "etcd-servers": clients,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-account-issuer": f"https://127.0.0.1:{port}",
        "service-cluster-ip-range": "10.96.0.0/24",
    }

    def etcd_answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"{clients}/health", trust_env=False).is_success

    def server_answers():
        with suppress(subprocess.SubprocessError):
            return run("kubectl", "get", "--raw", "/readyz")

    def running(program, options, is_ready):
        command = [program, *(f"--{name}={value}" for name, value in options.items())]
        return servers.running(command, folder / f"{program}.log", is_ready, grace_seconds=0)

    with running("etcd", etcd, etcd_answers), running("kube-apiserver", server, server_answers):
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        run("kubectl", "label", "namespace", "default", *levels)
        definitions = [_definition(*name, spec) for name, spec in CUSTOM_KINDS.items()]
        run("kubectl", "create", "-f", "-", given="\n".join(map(json.dumps, definitions)))
        run("kubectl", "wait", "--for=condition=established", "crd", "--all")
        yield run

"""Runs a chart's containers as local processes, with loopback in place of the pod network."""

import base64
import json
import re
from pathlib import Path

from tests import servers

DOCKERFILE = Path(__file__).parents[2] / "deploy" / "Dockerfile"
# What follows `tini --`.
ENTRYPOINT = json.loads(re.search("^ENTRYPOINT (.*)", DOCKERFILE.read_text(), re.M)[1])[2:]
LOOPBACK = {"0.0.0.0": "127.0.0.1", "--host=": "--host=127.0.0.1", "-::*": "-::1"}


def pod_of(manifest):
    return manifest if manifest["kind"] == "Pod" else manifest.get("spec", {}).get("template")


class LocalPods:
    def __init__(self, manifests, folder):
        self._folder = folder
        self._secrets = {m["metadata"]["name"]: m["data"] for m in manifests if "data" in m}
        pods = list(filter(None, map(pod_of, manifests)))
        self.containers = {
            container["name"]: container
            for pod in pods
            for container in [*pod["spec"]["containers"], *pod["spec"].get("initContainers", ())]
        }
        self._addresses, self.ports = {}, {}
        for service in (m for m in manifests if m["kind"] == "Service"):
            selector, (port,) = service["spec"]["selector"].items(), service["spec"]["ports"]
            (pod,) = [pod for pod in pods if selector <= pod["metadata"]["labels"].items()]
            (container,) = pod["spec"]["containers"]
            (target,) = [p for p in container["ports"] if p["name"] == port["targetPort"]]
            local = self.ports[container["name"]] = servers.free_ports(1)[0]
            self._addresses[f"{service['metadata']['name']}:{port['port']}"] = f"127.0.0.1:{local}"
            self._addresses[str(target["containerPort"])] = str(local)

    def localize(self, name, text):
        places = self._addresses | LOOPBACK
        for mount in self.containers[name]["volumeMounts"]:
            folder = self._folder / name / mount["name"]
            folder.mkdir(parents=True, exist_ok=True)
            places[mount["mountPath"]] = str(folder)
        return re.sub("|".join(map(re.escape, places)), lambda match: places[match[0]], text)

    def _expand(self, name, text, environment):
        return re.sub(r"\$\((\w+)\)", lambda m: environment[m[1]], self.localize(name, text))

    def environment(self, name):
        found = {"AWS_EC2_METADATA_DISABLED": "true"}
        for variable in self.containers[name]["env"]:
            if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
                secret = self._secrets[reference["name"]]
                if reference["key"] in secret or not reference["optional"]:
                    found[variable["name"]] = base64.b64decode(secret[reference["key"]]).decode()
            else:
                found[variable["name"]] = self._expand(name, variable["value"], found)
        return found

    def command(self, name):
        container, environment = self.containers[name], self.environment(name)
        words = [*container.get("command", ENTRYPOINT), *container.get("args", ())]
        return [self._expand(name, word, environment) for word in words]

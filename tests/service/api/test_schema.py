"""Schemathesis makes calls from `openapi.yaml`, and holds the answers to it."""

import subprocess
import sys
from pathlib import Path

import yaml

from tests import servers
from tests.service.driving import UNREACHABLE_GATES, finish, fp8, submit

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]
# Left to itself it would hardly ever name a job that exists.
KNOWN_JOB = """
[[operations]]
include-path-regex = "^/jobs/."
parameters = {{ "path.id" = "{}", "path.name" = "config.json" }}
"""


def schemathesis(folder, api, *options, config=""):
    (folder / "schemathesis.toml").write_text(config)
    document = Path(__file__).parents[3] / "openapi.yaml"
    command = [
        sys.executable,
        "-m",
        "schemathesis.cli",
        "run",
        document,
        "--url",
        str(api.base_url),
    ]
    command += ["--checks", ",".join(CHECKS), "--seed", "7", "--generation-database", "none"]
    command += ["--suppress-health-check", "all", "--header", "Authorization: Bearer t", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_no_call_gets_a_server_error_or_an_undocumented_answer(models, tmp_path):
    # With no hf://, s3:// or webhook allowed, a made-up request can reach nothing outside.
    (tmp_path / "home").mkdir()
    environment = {"WEIGHBRIDGE_ALLOW": f"{models},.", "WEIGHBRIDGE_API_TOKENS": "t"}
    with servers.service(tmp_path / "home", environment) as (_, api):
        api.headers["Authorization"] = "Bearer t"
        published = finish(api, submit(api, fp8(models / "good")))["id"]
        finish(api, submit(api, fp8(models / "good", validation=UNREACHABLE_GATES)))
        fuzzing = ["--phases", "fuzzing", "--max-examples"]
        schemathesis(tmp_path, api, *fuzzing, "12")
        only_jobs = ["--include-path-regex", "^/jobs/."]
        schemathesis(tmp_path, api, *fuzzing, "5", *only_jobs, config=KNOWN_JOB.format(published))


def test_every_field_parameter_and_route_has_a_description():
    document = yaml.safe_load((Path(__file__).parents[3] / "openapi.yaml").read_text())
    described = {
        f"{name}.{field}": own
        for name, schema in document["components"]["schemas"].items()
        for field, own in schema.get("properties", {}).items()
    }
    for route in (route for methods in document["paths"].values() for route in methods.values()):
        described[route["operationId"]] = route
        described |= {
            f"{route['operationId']}({p['name']})": p for p in route.get("parameters", [])
        }
    assert len(described) > 300
    assert [name for name, own in described.items() if not own.get("description")] == []

"""Runs the README's and the reference's examples, on tiny models and a service of their own.

Commands that would need more, such as a cluster or a bucket, are only parsed.
"""

import ast
import json
import re
from importlib import import_module

import pytest
import yaml

from tests import servers
from tests.docs.manual import FOLLOWED, PAGES, ROOT, blocks, commands, run_script
from tests.models import HIDDEN, llama_config, llama_tensors, write_checkpoint, write_llama
from weighbridge.contract.parsing import parse_request
from weighbridge_service.cli.dispatch import parse_command
from weighbridge_service.cli.request_flags import request_from_flags

HUB_MODEL = re.compile(r"hf://[\w./@-]+")
SERVICE = re.compile(r"(http://)?(localhost|127\.0\.0\.1):8000")
# An answer such as 404 must fail the example.
PRELUDE = 'curl() { command curl --fail --noproxy "*" "$@"; }\n'


def pages(has):
    return pytest.mark.parametrize("page", [*filter(has, PAGES)], ids=lambda page: page.name)


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A folder of models, and the address of a service that may read them."""
    folder = tmp_path_factory.mktemp("examples")
    write_llama(folder / "runnable", tokenizer=True)
    # SmolLM2's heads, so that `--tp 3` fits. With no tokenizer, no job has to load torch.
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 32}
    tensors = llama_tensors()
    for name, tensor in tensors.items():
        if kind := re.search(r"\.([qkvo])_proj", name):
            rows = tensor[:32].repeat(9 if kind[1] in "qo" else 3, axis=0).reshape(-1, HIDDEN)
            tensors[name] = rows.T if kind[1] == "o" else rows
    write_checkpoint(folder / "model", tensors, llama_config() | heads)
    with servers.service(folder) as (_, api):
        yield folder, str(api.base_url).rstrip("/")


def runnable(page):
    for text, words in commands(page):
        is_client = words[0] == "weighbridge" and words[1] not in ("serve", "worker")
        is_call = words[0] == "curl" and SERVICE.search(text)
        if (is_client or is_call) and "://" not in SERVICE.sub("", HUB_MODEL.sub("", text)):
            yield text


@pages(lambda page: page not in FOLLOWED and any(runnable(page)))
def test_shell_examples_run(page, place, tmp_path):
    folder, url = place
    script = "".join(runnable(page))
    model = folder / ("runnable" if "--rounding" in script else "model")
    request = json.dumps({"source": str(model), "target": {"format": "fp8"}})
    for name in ("job.json", "job.yaml"):
        (tmp_path / name).write_text(request)
    (tmp_path / "MODEL").symlink_to(model)
    environment = {
        "WEIGHBRIDGE_URL": url,
        "WEIGHBRIDGE_API_TOKENS": "unused",
        "CI_PIPELINE_ID": "1",
    }
    script = PRELUDE + SERVICE.sub(url, HUB_MODEL.sub(str(model), script))
    run_script(script, tmp_path, environment)


def test_python_examples_run(place, tmp_path, monkeypatch, capsys):
    folder, url = place
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WEIGHBRIDGE_URL", url)
    for code in blocks(ROOT / "docs/reference/python.md", "python"):
        exec(SERVICE.sub(url, HUB_MODEL.sub(str(folder / "model"), code)), {})
        assert re.search("pass|warn", capsys.readouterr().out)


@pages(lambda page: blocks(page, "sh", "python", "json", "yaml"))
def test_every_example_uses_names_that_exist(page):
    for _, words in commands(page):
        if words[0] == "weighbridge" and not {"--help", "--version", ">"} & {*words}:
            arguments = parse_command(words[1:])
            if getattr(arguments, "request.source", None):
                request_from_flags(arguments)
    documents = [*map(json.loads, blocks(page, "json")), *map(yaml.safe_load, blocks(page, "yaml"))]
    for document in documents:
        if "source" in document:
            parse_request(document)
    for node in (node for code in blocks(page, "python") for node in ast.walk(ast.parse(code))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("weighbridge"):
            assert all(hasattr(import_module(node.module), name.name) for name in node.names)

"""Follows the tutorial and the guides. Most files that a reader brings are tiny models here."""

import json
import re
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

import weighbridge
from tests import servers
from tests.deploy.kubernetes import api_server
from tests.docs.manual import FOLLOWED, ROOT, blocks, follow
from tests.families.leading import Tiny, write_plain
from tests.formats.layouts.llama_cpp.converters import to_gguf
from tests.makers.packages import PEFT, call, install
from tests.makers.writers import write_compressed_tensors
from tests.models import write_llama
from weighbridge.runner.texts import evaluation_text

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUMBER = re.compile(r"\d+\.?\d*")


def report_in(folder):
    return weighbridge.Report.model_validate_json((folder / "weighbridge-report.json").read_text())


@pytest.fixture
def checkout(tmp_path):
    """This folder stands for the checkout, so that nothing is written into the real one."""
    for name in (".venv", "Makefile", "constraints.txt", "pyproject.toml", "kernels", "deploy"):
        (tmp_path / name).symlink_to(ROOT / name)
    return tmp_path


def test_every_page_has_its_test():
    assert [
        page for page in FOLLOWED if f"test_{page.stem}".replace("-", "_") not in globals()
    ] == []


@pytest.mark.timeout(900)
def test_tutorial(checkout):
    printed = follow("tutorial.md", checkout, {"COLUMNS": "100"})
    found = {
        tuple(NUMBER.split(" ".join(line.split()))): line for line in printed.splitlines()[::-1]
    }
    for line in "".join(blocks(FOLLOWED[0], "text")).splitlines():
        assert tuple(NUMBER.split(" ".join(line.split()))) in found, printed
    assert "saved_comparison" in (checkout / "tutorial/choice.html").read_text()
    finer, smaller = (report_in(checkout / f"tutorial/smol-{each}") for each in ("fp8", "nvfp4"))
    assert (finer.verdict, smaller.verdict) == ("pass", "pass")
    assert round((finer.output_bytes - smaller.output_bytes) / 1e6) == 47
    assert smaller.generation.top1_agreement < 0.8 < 0.89 < finer.generation.top1_agreement


def test_choose_a_format(tmp_path):
    write_llama(tmp_path / "model")
    assert "vLLM loads it" in follow("guides/choose-a-format.md", tmp_path)


def test_shrink_a_fine_tune(tmp_path):
    base, lines = write_llama(tmp_path / "base", tokenizer=True), evaluation_text().splitlines()
    texts = [line[:200] for line in lines if len(line) > 200]
    for name, part in (("train", texts[:3]), ("held-out", texts[3:6])):
        (tmp_path / f"{name}.jsonl").write_text(
            "".join(f"{json.dumps({'text': t})}\n" for t in part)
        )
    call(
        install("peft", *PEFT), "tests.makers.with_peft.teach", base, tmp_path / "lora", texts[0], 8
    )
    printed = follow("guides/shrink-a-fine-tune.md", tmp_path)
    assert printed.splitlines()[-1].startswith("From the merged model, the result is")
    report = report_in(tmp_path / "shrunk")
    assert report.generation.kl_mean < report.without_adapter.kl_mean


@pytest.mark.timeout(900)
def test_gate_a_release(s3, tmp_path):
    # A random model's verdict is `warn`, at which this pipeline stops.
    files = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
    for file in (Path(hf_hub_download(SMOL, name)) for name in files):
        s3.upload_file(str(file), servers.BUCKET, f"candidate/{file.name}")
    (pipeline := tmp_path / "pipeline").mkdir()
    settings = {"WEIGHBRIDGE_ALLOW": "s3://models/candidate", "WEIGHBRIDGE_API_TOKENS": "secret"}
    with servers.service(tmp_path, settings) as (_, api):
        secrets = {"WEIGHBRIDGE_URL": str(api.base_url).rstrip("/"), "WEIGHBRIDGE_TOKEN": "secret"}
        follow(
            "guides/gate-a-release.md", pipeline, secrets | {"CI_PIPELINE_ID": "1", "no_proxy": "*"}
        )
    assert report_in(pipeline / "release").request.validation.gates.max_kl_mean == 0.05
    assert "max_kl_mean" in (pipeline / "report.md").read_text()
    assert len([*pipeline.glob("weighbridge-data/results/*/config.json")]) == 1


def test_check_a_checkpoint(tmp_path):
    write_compressed_tensors(
        write_llama(tmp_path / "original", tokenizer=True), tmp_path / "theirs"
    )
    printed = follow("guides/check-a-checkpoint.md", tmp_path)
    assert "is the smallest that none beats" in printed and "Not comparable" not in printed


def test_recover_a_gguf(tmp_path, monkeypatch, capsys):
    original = write_plain(tmp_path / "original", Tiny("llama", splitting="llama-bpe"))
    to_gguf(original, tmp_path / "model.gguf", "llama-bpe")
    follow("guides/recover-a-gguf.md", tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(*blocks(ROOT / "docs/guides/recover-a-gguf.md", "python"), {})
    assert "The capital of France is" in capsys.readouterr().out


def test_run_on_kubernetes(checkout, tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as run:
        assert "port-forward" in follow("guides/run-on-kubernetes.md", checkout, run.environment)
        replicas = run("kubectl", "get", "deployments", "-o", "jsonpath={.items[*].spec.replicas}")
    assert replicas == "2 8"

"""The installed command, as a process."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests.models import llama_config, llama_tensors, write_checkpoint
from tests.servers import find_program
from tests.service.driving import UNREACHABLE_GATES, fp8, freeze_unit_processes


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weighbridge(*words, **environment):
    return subprocess.run(
        [find_program("weighbridge"), *map(str, words)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=120,
    )


def job_file(request):
    Path("job.yaml").write_text(yaml.safe_dump(request), encoding="utf-8-sig", newline="\r\n")
    return "job.yaml"


def imported(*words, **environment):
    """The packages that the command and its subprocesses load."""
    done = weighbridge(*words, PYTHONPROFILEIMPORTTIME="1", **environment)
    assert done.returncode == 0, done.stderr
    return re.findall(r"^import time:.*\| +(\w+)$", done.stderr, re.MULTILINE)


def test_run_prints_one_document_and_leaves_only_its_result(models, tmp_path):
    done = weighbridge("run", job_file(fp8(models / "good", destination="out")), "--json")
    job = json.loads(done.stdout)
    assert (done.returncode, job["status"]) == (0, "succeeded")
    assert job["output"]["uri"] == str(tmp_path / "out")
    assert job["report"] == json.loads(Path("out/weighbridge-report.json").read_text())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.yaml", "out"]


@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_job_runs_with_standard_streams_closed(models, closing):
    command = [find_program("weighbridge"), "convert", models / "good", "out", "--format", "fp8"]
    subprocess.run(["sh", "-c", f'"$@" {closing}', "sh", *command], check=True, timeout=120)
    assert Path("out/config.json").exists()


def test_run_loads_no_heavy_library_that_it_does_not_use(models):
    packages = imported("run", job_file(fp8(models / "good")), "--json")
    unused = {"torch", "transformers", "fastapi", "celery", "redis", "boto3", "gguf"}
    assert not unused & set(packages)
    assert packages.count("numpy") == 1  # Only the unit process needs it.


def test_the_unit_process_can_start_before_the_library_is_loaded():
    program = "import sys, weighbridge_service.cli; print(*sys.modules)"
    modules = subprocess.check_output([find_program("python"), "-c", program], text=True).split()
    assert not {"weighbridge", "pydantic", "rich"} & set(modules)


def test_a_long_job_gets_a_second_process_unless_held_to_one_thread(tmp_path):
    config = llama_config() | {"num_hidden_layers": 40}
    source = write_checkpoint(tmp_path / "source", llama_tensors(layers=40), config)
    flags = ["--format", "fp8", "--level", "weights", "--max-shard-size", "20000"]
    shards = []
    for threads, processes in (("1", 1), ("3", 2)):
        packages = imported("convert", source, threads, *flags, WEIGHBRIDGE_THREADS=threads)
        assert packages.count("site") == 1 + processes  # One is the command's own.
        shards.append({path.name: path.read_bytes() for path in Path(threads).glob("model*")})
    assert len(shards[0]) > 100 and shards[0] == shards[1]


def test_the_api_imports_neither_torch_nor_transformers():
    program = "import sys, weighbridge.stages.conversion, weighbridge_service.api.app"
    program += "; print(*sys.modules)"
    modules = subprocess.check_output([find_program("python"), "-c", program], text=True).split()
    assert not {"torch", "transformers"} & set(modules)


def test_code_in_the_working_folder_is_never_imported(models):
    Path("numpy.py").write_text("raise SystemExit('a checkpoint ran its own code')")
    assert weighbridge("convert", models / "good", "--format", "fp8").returncode == 0


def test_convert_takes_the_request_from_flags(models):
    flags = "--format fp8 --granularity tensor --skip *.o_proj --skip re:.*down_proj out"
    flags += " --no-quantize-lm-head --max-shard-size 1MB --level weights --min-sqnr-db 20.5 --json"
    job = json.loads(weighbridge("convert", models / "good", *flags.split()).stdout)
    assert job["status"] == "succeeded", job["error"]
    expected = {
        "granularity": "tensor",
        "skip": ["*.o_proj", "re:.*down_proj"],
        "quantize_lm_head": False,
        "max_shard_size": 1_000_000,
    }
    assert expected.items() <= job["request"]["target"].items()
    assert job["request"]["validation"]["gates"]["min_sqnr_db"] == 20.5
    assert Path("out/config.json").exists()


def test_convert_says_where_the_result_is(models, tmp_path):
    done = weighbridge("convert", models / "good", "--format", "fp8", WEIGHBRIDGE_STORE="store")
    (result,) = (tmp_path / "store" / "results").iterdir()
    assert re.search(r"^Verdict +pass", done.stdout, re.MULTILINE)
    assert re.search(f"^Result +{result}$", done.stdout, re.MULTILINE)


def test_a_rejected_job_exits_with_3_and_keeps_its_report(models):
    request = fp8(models / "good", destination="out", validation=UNREACHABLE_GATES)
    done = weighbridge("run", job_file(request))
    assert done.returncode == 3
    assert not Path("out/config.json").exists()
    report = Path(done.stdout.split("The full report is ")[1].strip())
    assert json.loads(report.read_text())["verdict"] == "fail"


def test_a_failed_job_exits_with_1(models):
    done = weighbridge("run", job_file(fp8(models / "truncated")), "--json")
    job = json.loads(done.stdout)
    assert (done.returncode, job["status"], job["report"]) == (1, "failed", None)
    assert job["error"]["message"] in done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "COMMAND"),
        ("run missing.yaml", "missing.yaml"),
        ("convert model --format fp9", "fp8"),
        ("convert model --format fp8 --layout nonsense", "compressed-tensors"),
        ("convert model --format torch --granularity tensor", "granularity"),
        ("worker", "WEIGHBRIDGE_REDIS_URL"),
        ("worker --queues tpu", "cpu and gpu"),
        ("serve --port 99999", "--port"),
    ],
)
def test_wrong_usage_exits_with_2_and_names_the_cause(words, cause):
    done = weighbridge(*words.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_a_wrong_request_is_a_document_too():
    done = weighbridge("run", job_file({"sorce": "model"}), "--json")
    assert (done.returncode, json.loads(done.stdout)["error"]["code"]) == (2, "invalid_request")


def test_plan_writes_nothing(models, tmp_path):
    words = ("plan", models / "good", "out", "--format", "fp8")
    plan = json.loads(weighbridge(*words, "--json").stdout)
    quantized = sum(tensor["action"] == "quantize" for tensor in plan["tensors"])
    assert re.search(f"{quantized} +quantize", weighbridge(*words).stdout)
    assert list(tmp_path.iterdir()) == []


@contextmanager
def waiting_for_its_job_file():
    os.mkfifo("job.json")
    command = [find_program("weighbridge"), "run", "job.json", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        yield process


@contextmanager
def frozen_in_its_first_unit(request):
    with waiting_for_its_job_file() as process:
        (frozen,) = freeze_unit_processes(process, 1)
        Path("job.json").write_text(json.dumps(request))
        assert process.stderr.readline()  # the first line of progress
        yield process, frozen


def test_a_unit_process_that_is_killed_is_replaced(models):
    with frozen_in_its_first_unit(fp8(models / "good")) as (process, frozen):
        frozen.kill()
        out, _ = process.communicate(timeout=60)
    assert (process.returncode, json.loads(out)["status"]) == (0, "succeeded")


def test_a_unit_process_dies_with_the_command():
    with waiting_for_its_job_file() as process:
        (child,) = freeze_unit_processes(process, 1)
        child.resume()
        process.kill()
        # The pipes close only when the child, which shares one, has ended too.
        assert process.communicate(timeout=60) == ("", "")


def test_ctrl_c_cancels(models):
    with frozen_in_its_first_unit(fp8(models / "good")) as (process, frozen):
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, json.loads(out)["status"]) == (1, "cancelled")
    assert "Traceback" not in err
    assert not frozen.is_running()
    assert not list(Path().rglob("config.json"))

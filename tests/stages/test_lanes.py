"""Jobs whose models run in many units, against the same in one piece."""

import pytest

import weighbridge
from tests.models import llama_config, llama_tensors, write_checkpoint, write_tokenizer
from tests.runner.test_lazy_weights import saved
from tests.stages.stepping import SteppedJob
from weighbridge.stages.protocol import Schedule

LAYERS = 4
QUICK = {"tokens": 200, "max_new_tokens": 2}


def write_model(folder, change=lambda tensors: None, **settings):
    tensors = llama_tensors(layers=LAYERS)
    change(tensors)
    write_checkpoint(folder, tensors, llama_config() | {"num_hidden_layers": LAYERS} | settings)
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("source"))


def stage_of(job, name="generate"):
    stages = Schedule.model_validate(job.run_until("convert").results["plan"][0]).stages
    return next(stage for stage in stages if stage.name == name)


def told(job):
    """Returns the outcome's files, and the report without what names the destination."""
    outcome = job.finish()
    files = {f.name: f.sha256 for f in outcome.output.files if "weighbridge" not in f.name}
    return files, job.report().model_dump(exclude={"runtimes"})


@pytest.mark.parametrize(
    ("target", "fields", "lanes"),
    [
        ({"format": "fp8"}, {"validation": QUICK | {"tokens": 4500}}, 6),
        (
            {"format": "fp8", "activations": "static", "kv_cache": True, "quantize_lm_head": True},
            {"calibration": {"tokens": 300}},
            2,
        ),
        ({"format": "mxfp4"}, {"runtime": "vllm"}, 3),
    ],
)
def test_many_units_give_the_files_and_the_report_of_one(
    source, tmp_path, divide, blocks_run, target, fields, lanes
):
    fields = {"validation": QUICK | {"enforce": False}} | fields
    expected = told(SteppedJob(tmp_path, source, tmp_path / "whole", target, **fields))
    in_one_piece = len(blocks_run)
    divide()
    job = SteppedJob(tmp_path, source, tmp_path / "divided", target, **fields)
    stage = stage_of(job)
    assert (stage.lanes, len(stage.unit_bytes)) == (lanes, 1 + lanes * LAYERS)
    assert told(job) == expected
    assert len(blocks_run) == 2 * in_one_piece
    assert not (job.workspace / "states").exists()


def test_a_lane_holds_two_states_at_most_and_a_failed_job_none(source, tmp_path, divide):
    divide()
    job = SteppedJob(tmp_path, source, tmp_path / "out", validation=QUICK).run_until("publish")
    assert len(list((job.workspace / "states").iterdir())) == 2 * 2
    assert not (job.fail().workspace / "states").exists()


def test_the_references_lane_needs_nothing_but_the_plan(source, tmp_path, divide, blocks_run):
    divide()
    job = SteppedJob(tmp_path, source, tmp_path / "out", validation=QUICK)
    stage = stage_of(job)
    done = [{} for _ in stage.unit_bytes]
    for number in filter(stage.is_early, stage.order()):
        done[number] = job.unit("generate", number, {"generate": done})
    assert len(blocks_run) == LAYERS
    job.run_until("generate")
    for number in stage.order():
        done[number] = done[number] or job.unit("generate", number, {"generate": done})
    job.results["generate"] = done
    assert job.finish().status == "succeeded" and len(blocks_run) == 2 * LAYERS


@pytest.mark.parametrize("loss", ["damaged", "deleted", "of another release"])
def test_states_that_cannot_be_used_are_computed_again(source, tmp_path, divide, loss):
    divide()
    job = SteppedJob(tmp_path, source, tmp_path / "out", validation=QUICK).run_until("publish")
    done = job.results["generate"]
    for file in (job.workspace / "states").iterdir():
        content = file.read_bytes()
        if loss == "damaged":
            file.write_bytes(content[:9000] + bytes(100) + content[9100:])
        elif loss == "deleted":
            file.unlink()
    if loss == "of another release":
        job.results["generate"] = [done[0]] * len(done)
    assert job.unit("generate", 0) == done[0]


def test_an_overflow_in_an_early_unit_reaches_the_verdict(tmp_path, divide):
    def enlarge(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"] *= 1000
        tensors["model.layers.0.mlp.gate_proj.weight"] *= 1000

    source = write_model(tmp_path / "source", enlarge, dtype="float16")
    expected = weighbridge.validate(source, validation=QUICK)
    divide()
    assert weighbridge.validate(source, validation=QUICK) == expected
    assert "layers.0" in next(f.message for f in expected.findings if f.code == "float16_overflow")


def test_a_model_that_has_failed_its_checks_is_not_run(source, tmp_path, divide, blocks_run):
    divide()
    strict = QUICK | {"gates": {"min_sqnr_db": 90}}
    job = SteppedJob(tmp_path, source, tmp_path / "out", validation=strict)
    assert job.finish().status == "rejected" and not blocks_run


def test_a_model_that_does_not_run_gets_the_verdict_of_one_piece(source, tmp_path, divide):
    broken = write_model(tmp_path / "broken", hidden_act="none such")
    validation = QUICK | {"enforce": False}
    expected = weighbridge.validate(broken, source, validation=validation)
    divide()
    assert weighbridge.validate(broken, source, validation=validation) == expected
    assert expected.verdict == "fail"


@pytest.mark.parametrize("family", ["opt", "gpt_neo"])
def test_layers_after_the_blocks_are_calibrated_on_a_whole_pass_alone(tmp_path, divide, family):
    settings = {"num_hidden_layers": LAYERS}
    if family == "gpt_neo":  # Its config counts the blocks under another name.
        settings |= {"attention_types": [[["global"], LAYERS]]}
    saved(tmp_path / "source", family, settings)
    write_tokenizer(tmp_path / "source")
    target = {"format": "fp8", "activations": "static"}
    fields = {"validation": {"level": "none"}, "calibration": {"tokens": 100}}
    expected = told(SteppedJob(tmp_path, tmp_path / "source", tmp_path / "whole", target, **fields))
    divide()
    job = SteppedJob(tmp_path, tmp_path / "source", tmp_path / "divided", target, **fields)
    assert len(stage_of(job, "calibrate").unit_bytes) == 1 + LAYERS
    assert told(job) == expected


def test_an_early_lane_leaves_its_error_until_the_checks_have_spoken(source, tmp_path, divide):
    divide()
    (tmp_path / "text.txt").write_text("a")
    validation = {"text_uri": str(tmp_path / "text.txt")}
    job = SteppedJob(tmp_path, source, tmp_path / "out", validation=validation)
    assert job.run_until("convert").unit("generate", 1)["handover"]["is_last"]
    with pytest.raises(weighbridge.WeighbridgeError, match="too short"):
        job.finish()

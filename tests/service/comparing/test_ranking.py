import json
import random

import pytest

import weighbridge
from tests.models import llama_config, llama_tensors, write_checkpoint, write_llama, write_tokenizer
from tests.release.restore import RELEASES, restore_files
from tests.service.comparing.reports import report_of, save
from weighbridge_service.comparing.comparison import compare
from weighbridge_service.comparing.entries import entry_at


@pytest.fixture
def compared(tmp_path):
    return lambda *reports: compare(map(entry_at, save(tmp_path, *reports)))


def standings(comparison):
    return " ".join(result.standing for result in comparison.results)


def test_a_result_is_beaten_only_in_both_size_and_kl(compared):
    sizes_and_kls = [(10_000, 0.02), (5000, 0.2), (6000, 0.3), (10_000, 0.03), (4000, 0.9)]
    comparison = compared(*(report_of(*each) for each in sizes_and_kls))
    assert standings(comparison) == "best best beaten beaten best"
    assert [result.beaten_by for result in comparison.results] == [[], [], [2], [1], []]
    assert [result.bits_per_weight for result in comparison.results] == [8, 4, 4.8, 8, 3.2]
    assert comparison.summary[1:] == [
        "[2] has 78% less KL than [5], for 1.0 kB more (25%).",
        "[1] has 90% less KL than [2], for 5.0 kB more (100%).",
    ]


@pytest.mark.parametrize(("kl", "standing", "ties"), [(0.119, "best", [1]), (0.121, "beaten", [])])
def test_figures_within_their_errors_tie(compared, kl, standing, ties):
    comparison = compared(report_of(5000, 0.1, 0.01), report_of(6000, kl, 0.01))
    second = comparison.results[1]
    assert (second.standing, second.ties.kl_mean, second.ties.top1_agreement) == (
        standing,
        ties,
        ties,
    )
    assert second.ties.perplexity == [1]
    assert ("ties with the smaller [1]" in second.reason) == bool(ties)


def test_a_failed_result_beats_none(compared):
    assert (
        standings(compared(report_of(1, 0.01, verdict="fail"), report_of(9, 0.5))) == "failed best"
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_order_of_the_results_changes_no_standing(compared, seed):
    chance = random.Random(seed)
    reports = [report_of(chance.randrange(1, 6), chance.random(), 0.03) for _ in range(12)]
    forward, backward = (standings(compared(*each)).split() for each in (reports, reports[::-1]))
    assert forward == backward[::-1] and "best" in forward


@pytest.mark.parametrize(
    ("odd", "why"),
    [
        (report_of(1, None), "at level weights, not generation"),
        (report_of(1, 0.01, validation={"tokens": 64}), "on 64 tokens, not 2048"),
        (report_of(1, 0.01, perplexity=11, reference="/other"), "another reference ("),
        (report_of(1, 0.01, perplexity=11, adapter="/lora"), "another reference ("),
        (report_of(1, 0.01, perplexity=11, validation={"text_uri": "/t"}), "another text"),
        (report_of(1, 0.01, perplexity=10.01), "another reference or text"),
    ],
)
def test_a_result_that_was_measured_otherwise_is_left_out(compared, odd, why):
    comparison = compared(odd, report_of(5000, 0.2), report_of(9000, 0.1))
    assert standings(comparison) == "not_comparable best best"
    assert why in comparison.results[0].reason
    assert comparison.results[0].request_to_compare["source"] == "/models/llama"


def test_a_copy_of_the_reference_is_the_same_reference(compared):
    copy = report_of(9000, 0.1, source="/copy", perplexity=10.000001)
    assert standings(compared(report_of(5000, 0.2), copy)) == "best best"


def test_only_the_options_that_differ_are_shown(compared):
    targets = [{"format": "int4", "skip": ["a"]} | own for own in ({}, {"symmetric": False})]
    reports = [report_of(1, 0.1, target=t, destination=f"/{n}") for n, t in enumerate(targets)]
    assert [each.options for each in compared(*reports).results] == [
        {},
        {"target.symmetric": False},
    ]


def test_the_offered_request_makes_real_results_comparable(tmp_path):
    source = write_llama(tmp_path / "llama", tokenizer=True)
    other = write_checkpoint(tmp_path / "other", llama_tensors(seed=1), llama_config())
    write_tokenizer(other)
    brief = {"validation": {"tokens": 128, "prompts": []}}
    jobs = {
        "fp8": (source, "fp8", brief),
        "int8": (source, "int8", brief),
        "unrun": (source, "nvfp4", {"validation": {"level": "weights"}}),
        "stranger": (other, "fp8", brief),
    }
    for name, (model, target, fields) in jobs.items():
        weighbridge.convert(model, target, tmp_path / name, **fields)
    entries = [entry_at(str(tmp_path / name)) for name in jobs]
    *_, unrun, stranger = compare(entries).results
    assert (unrun.standing, stranger.standing) == ("not_comparable", "not_comparable")
    assert unrun.checks_not_run == ["loading", "model"]
    [again] = save(tmp_path, weighbridge.validate(**unrun.request_to_compare))
    result = compare([*entries[:2], entry_at(again)]).results[2]
    assert result.standing == "best" and result.kl_mean > 0
    assert result.output_bytes == pytest.approx(unrun.output_bytes, rel=0.05)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_release_s_folders_and_reports_are_read(release, tmp_path):
    restore_files(release, tmp_path)
    files = sorted(tmp_path.glob("sqlite/jobs/*/weighbridge-report.json"))
    folders = [file.parent for file in tmp_path.glob("sqlite/results/*/weighbridge-report.json")]
    results = compare(entry_at(str(path)) for path in [*files, *folders]).results
    for file, result in zip(files, results, strict=False):
        stored = json.loads(file.read_text())
        assert result.verdict == stored["verdict"]
        assert result.kl_mean == (stored["generation"] or {}).get("kl_mean")
    assert any(result.kl_mean for result in results)
    assert any(result.options is not None for result in results[len(files) :])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_is_read_as_a_shell_on_windows_saves_it(tmp_path, encoding):
    (tmp_path / "r.json").write_text(report_of(7, 0.1).model_dump_json(), encoding)
    assert entry_at(str(tmp_path / "r.json")).result.output_bytes == 7


@pytest.mark.parametrize(
    "content", ["", "[]", "7", "null", "<html>", '{"report": null}', "[" * 9999]
)
def test_a_file_that_is_no_report_is_refused_by_name(tmp_path, content):
    (tmp_path / "r.json").write_text(content)
    with pytest.raises(weighbridge.WeighbridgeError, match=r"r\.json is no report"):
        entry_at(str(tmp_path / "r.json"))


def test_results_whose_models_were_not_run_get_the_requests_that_rank_them(tmp_path):
    source = write_llama(tmp_path / "source", tokenizer=True)
    for target in ("fp8", "nvfp4"):
        validation = {"level": "weights", "tokens": 64}
        weighbridge.convert(source, target, tmp_path / target, validation=validation)
    unrun = compare(entry_at(str(tmp_path / target)) for target in ("fp8", "nvfp4"))
    assert standings(unrun) == "unmeasured unmeasured"
    reports = [weighbridge.validate(**each.request_to_compare) for each in unrun.results]
    assert standings(compare(map(entry_at, save(tmp_path, *reports)))) == "best best"


def test_a_validated_checkpoint_is_no_smaller_for_its_uncounted_headers(tmp_path):
    source, brief = write_llama(tmp_path / "source", tokenizer=True), {"tokens": 256, "prompts": []}
    weighbridge.convert(source, "nvfp4", tmp_path / "ours", validation=brief)
    same = weighbridge.validate(tmp_path / "ours", source, validation=brief)
    run = same.generation.model_copy(update={"kl_mean": 3 * same.generation.kl_mean})
    reports = save(tmp_path, same, same.model_copy(update={"generation": run}))
    ours, *theirs = map(entry_at, [str(tmp_path / "ours"), *reports])
    assert theirs[0].result.output_bytes < ours.result.output_bytes
    assert [each.reason for each in compare([ours, theirs[0]]).results] == [
        "Best for its size."
    ] * 2
    assert standings(compare([ours, theirs[1]])) == "best beaten"

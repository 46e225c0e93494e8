from tests.service.driving import fp8
from weighbridge.contract.job import Job
from weighbridge.contract.report import Report
from weighbridge_service.cli.summary import print_job

HOSTILE = "[/red]:cat:\x1b]0;x\x07\x9b\r\u202e"
SPELT_OUT = r"[/red]:cat:\x1b]0;x\x07\x9b\r\u202e"


def test_text_from_a_checkpoint_stays_text(capsys):
    job = Job(
        id="1",
        status="succeeded",
        request=fp8("model"),
        progress={"stage": "publish", "done_bytes": 1, "total_bytes": 1},
        output={"uri": HOSTILE, "files": []},
        created_at=0,
    )
    figures = ["kl_mean", "reference_perplexity", "candidate_perplexity", "perplexity_ratio"]
    sample = {"prompt": "日本", "reference": "a", "candidate": HOSTILE, "first_divergence": 0}
    gate = {"name": "gate", "verdict": "warn", "value": None, "warn_at": 1, "fail_at": None}
    report = Report(
        verdict="warn",
        level="generation",
        source_bytes=2_000_000,
        output_bytes=1_000_000,
        findings=[{"severity": "warn", "code": "code", "tensor": HOSTILE, "message": "low"}],
        gates=[gate | {"tensor": HOSTILE}],
        tensors=[],
        worst_tensors=[],
        generation=dict.fromkeys(figures)
        | {"streamed": False, "drift": []}
        | {"tokens": 9, "top1_agreement": 1, "samples": [sample]},
    )
    print_job(job, report)
    out = capsys.readouterr().out
    assert out.count(SPELT_OUT) == 4
    assert "日本" in out
    assert "2.0 MB -> 1.0 MB (50%)" in out

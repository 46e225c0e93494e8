import re

from markdown_it import MarkdownIt
from playwright.sync_api import expect

from tests.service.browsing import assert_accessible, assert_markup_is_text
from tests.service.markup import MARKUP, TENSOR, with_generations
from weighbridge.contract.report import (
    CalibrationRecord,
    CurvePoint,
    Mix,
    MixedGroup,
    Outputs,
    RoundedLayer,
    TensorQuality,
)
from weighbridge.contract.request import Webhook
from weighbridge.contract.runtimes import Runtime
from weighbridge_service.cli.summary import print_job
from weighbridge_service.reports.saving import save_report


def test_html_is_one_file_and_shows_text_as_text(page, client, rejected, tmp_path):
    request = rejected.request.model_copy(update={"webhook": Webhook(url="https://x.test/hush")})
    job, path = rejected.model_copy(update={"request": request}), tmp_path / "report.html"
    save_report(job, with_generations(client.report(job.id)), path)
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(path.as_uri())
    assert_markup_is_text(page, ".chip", ".verdict", ".findings", ".heat", ".prompt", ".generated")
    assert [url for url in asked if not url.startswith("data:")] == [path.as_uri()]
    assert "hush" not in path.read_text()
    assert_accessible(page)


def test_one_bad_expert_shows_among_92_000_tensors(page, client, passed, tmp_path):
    bad = "model.layers.40.mlp.experts.317.up_proj.weight"
    names = (
        f"model.layers.{layer}.mlp.experts.{expert}.{module}_proj.weight"
        for layer in range(60)
        for expert in range(512)
        for module in ("gate", "up", "down")
    )
    same = {"shape": (2048, 7168), "encoding": "fp8-block", "exact": False}
    tensors = [TensorQuality(name=n, sqnr_db=29 if n == bad else 31.5, **same) for n in names]
    report = client.report(passed.id).model_copy(update={"tensors": tensors})
    save_report(passed, report, tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())

    expect(page.locator(".cells .cell")).to_have_count(60 * 3)
    assert page.locator("*").count() < 2000
    hottest = page.locator('.cell[style*="100%"]')
    hottest.hover()
    expect(page.locator(".readout")).to_have_text(f"{bad}, 29.0 dB, the worst of 512 tensors")
    page.get_by_label("Search tensors").fill("layers.7.*.down")
    expect(page.get_by_text("1–25 of 512")).to_be_visible()  # noqa: RUF001


def test_every_form_shows_the_mix_and_the_output_errors(page, client, passed, tmp_path, capsys):
    groups = [
        MixedGroup(name=f"layers.{n}.{module}", high=n == 2, extra_bytes=1000, kl_saved=0.01)
        for n in range(4)
        for module in ("mlp.down_proj", MARKUP)
    ]
    curve = [CurvePoint(output_bytes=size * 10**6, kl_mean=0.8 / size) for size in (1, 2, 4)]
    mix = Mix(low="nvfp4", high="fp8-channel", groups=groups, curve=curve, trials=curve[:1])
    layers = [RoundedLayer(name="model.layers.0.up.weight", tokens=7, output_error=0.1)]
    record = CalibrationRecord(
        rounding="compensated", tokens=512, sampled=True, sha256="", layers=layers
    )
    report = client.report(passed.id).model_copy(update={"mix": mix, "calibration": record})
    for name in ("report.html", "report.md"):
        save_report(passed, report, tmp_path / name)
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.get_by_role("img", name="8 bits in layers 2")).to_have_count(2)
    page.locator(".plot .estimate").last.hover()
    expect(page.get_by_text("Estimate: 4.0 MB, KL 0.2")).to_be_visible()
    expect(page.get_by_text("the fewest reached had 7")).to_be_visible()
    expect(page.get_by_text("model.layers.0.up.weight, 20.0 dB")).to_be_visible()
    assert_markup_is_text(page, ".heat")
    assert_accessible(page)
    print_job(passed, report)
    for text in ((tmp_path / "report.md").read_text(), capsys.readouterr().out):
        assert re.search(r"layers\.\*\.mlp\.down_proj\W+2\b", text)
        assert re.search(r"2\.0 MB\W+0\.4", text)
        assert "output error is 10.0%" in text


def test_every_form_shows_the_runtimes(page, client, passed, tmp_path, capsys):
    known = {"version": "1", "basis": "tested"}
    runtimes = [
        Runtime(name="vllm", status="loads", message="<b>Yes", snippet="a '<b>'\nb", **known),
        Runtime(name="transformers", status="misreads", message="It takes codes.", **known),
    ]
    report = client.report(passed.id).model_copy(update={"runtimes": runtimes})
    for name in ("report.html", "report.md"):
        save_report(passed, report, tmp_path / name)
    page.goto((tmp_path / "report.html").as_uri())
    listed = page.get_by_role("list", name="Runtimes").get_by_role("listitem")
    expect(listed).to_contain_text(["<b>Yes", "Misreads"])
    expect(page.get_by_text("a '<b>'").last).to_be_visible()
    expect(page.get_by_text("from_pretrained")).to_have_count(0)
    assert "| misreads | tested | `It takes codes.` |" in (tmp_path / "report.md").read_text()
    print_job(passed, report)
    assert "# In vllm:\na '<b>'\nb\n" in capsys.readouterr().out


def test_every_form_shows_the_checks_and_the_outputs(page, client, passed, tmp_path, capsys):
    outputs = Outputs(kind="embedding", inputs=32, cosine_mean=0.9973, cosine_min=0.9959)
    report = client.report(passed.id).model_copy(update={"outputs": outputs})
    for name in ("report.html", "report.md"):
        save_report(passed, report, tmp_path / name)
    print_job(passed, report)
    for text in (capsys.readouterr().out, (tmp_path / "report.md").read_text()):
        assert re.search(r"tokenizer.*not run.*There is no tokenizer", text) and "0.9959" in text
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.get_by_role("row").filter(has_text="There is no tokenizer")).to_contain_text(
        "Not run"
    )
    expect(page.locator(".tiles")).to_contain_text("0.9959")
    assert_accessible(page)


def test_markdown_shows_text_as_text(client, rejected, tmp_path):
    save_report(rejected, with_generations(client.report(rejected.id)), tmp_path / "report.md")
    blocks = MarkdownIt("commonmark").enable("table").parse((tmp_path / "report.md").read_text())
    inlines = [inline for block in blocks for inline in block.children or ()]
    assert {i.type for i in inlines} == {"text", "code_inline", "strong_open", "strong_close"}
    assert not any("obeyed" in i.content for i in inlines if i.type == "text")
    assert "html_block" not in {block.type for block in blocks}
    shown = {i.content for i in inlines if i.type == "code_inline"}
    wanted = [TENSOR, *(f"{name} {MARKUP}" for name in ("prompt", "reference", "candidate"))]
    assert {*wanted, f"{MARKUP}={MARKUP}"} <= shown
    assert any("off by a factor of 2" in text for text in shown)

"""Reports with chosen figures, for comparisons whose right answer is plain."""

from weighbridge.contract.report import Report


def report_of(size, kl, error=0.001, verdict="pass", target="fp8", perplexity=10.0, **request):
    generation = {
        "tokens": request.get("validation", {}).get("tokens", 2048),
        "streamed": False,
        "kl_mean": kl,
        "kl_standard_error": error,
        "reference_perplexity": perplexity,
        "candidate_perplexity": perplexity * 1.1,
        "perplexity_ratio_standard_error": 0.01,
        "top1_agreement": 1 - (kl or 0),
        "top1_standard_error": 0.01,
        "drift": [{"layer": n, "relative_error": (n + 1) * (kl or 0) / 10} for n in range(30)],
        "samples": [{"prompt": "A", "reference": "b c", "candidate": "b d", "first_divergence": 1}],
    }
    tensor = {"name": "layers.0.w", "shape": [1000, 10], "encoding": "fp8", "exact": False}
    target = {"format": target} if isinstance(target, str) else target
    return Report(
        verdict=verdict,
        level="weights" if kl is None else "generation",
        source_bytes=20_000,
        output_bytes=size,
        findings=[],
        gates=[],
        worst_tensors=[],
        tensors=[tensor | {"sqnr_db": 30}],
        generation=None if kl is None else generation,
        request={"source": "/models/llama", "target": target, **request},
    )


def save(folder, *reports):
    paths = [folder / f"report-{number}.json" for number in range(1, len(reports) + 1)]
    for path, report in zip(paths, reports, strict=True):
        path.write_text(report.model_dump_json())
    return [str(path) for path in paths]

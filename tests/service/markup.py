"""Text that a careless page or renderer would obey, and a report with it in every field."""

from weighbridge.contract.report import Report

TOKEN = "test-token"
MARKUP = '</script><!--<u id="obeyed">u</u> `c` **b** [l](#x) | &amp; \\| @x'
TENSOR = f"model.layers.1.{MARKUP}.weight"


def with_generations(report):
    sample = {name: f"{name} {MARKUP}" for name in ("prompt", "reference", "candidate")}
    generation = {
        "tokens": 16,
        "streamed": False,
        "kl_mean": 0.5,
        "candidate_perplexity": None,
        "top1_agreement": 0.5,
        "drift": [{"layer": 0, "relative_error": 0.01}, {"layer": 1, "relative_error": None}],
        "samples": [sample | {"first_divergence": 0}],
    }
    return Report.model_validate(report.model_dump() | {"generation": generation})

"""What `mixed` gives for its size, beside the straight line from all low to all high.

Run from the checkout: python -m benchmarks.mixing [MODEL] [--rounding ROUNDING]
"""

import argparse
import shutil
import time

import weighbridge
from benchmarks.processes import OUTPUT
from benchmarks.rounding import download
from benchmarks.rounding_texts import everyday_text, technical_text
from benchmarks.stock_scores import Scorer
from benchmarks.table import against_target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounding", default="nearest")
    parser.add_argument("--low", nargs="+", default=["nvfp4", "int4"])
    parser.add_argument("--shares", nargs="+", type=float, default=[0.25, 0.5, 0.75])
    options = parser.parse_args()
    source = download(options.model)
    scorer = Scorer(source, [technical_text(1), everyday_text()])

    def convert(name: str, target: dict, level: str = "weights"):
        shutil.rmtree(OUTPUT, ignore_errors=True)
        started, target = time.perf_counter(), target | {"rounding": options.rounding}
        report = weighbridge.convert(source, target, OUTPUT, validation={"level": level}).report
        seconds, figures = time.perf_counter() - started, scorer.divergences(OUTPUT)
        cells = (
            f"{report.output_bytes / 1e6:.2f} | {figures[0]:.4f} | {figures[1]:.4f} | {seconds:.0f}"
        )
        print(f"| {name} | {cells} | ", end="")
        return report, figures

    print("| Mix | MB | KL, alike | KL, unlike | Seconds | Result |\n|---|--:|--:|--:|--:|---|")
    for low in options.low:
        smallest, worst = convert(f"All {low}", {"format": low}, "generation")
        print("|")
        mixed = {"format": "mixed", "low": low}
        largest, best = convert("All high", mixed)
        print("|")
        for share in options.shares:
            span = largest.output_bytes - smallest.output_bytes
            limit = int(smallest.output_bytes + share * span)
            report, figures = convert(
                f"`max_size` {share:.0%} of the way", mixed | {"max_size": limit}
            )
            way, filled = (
                (report.output_bytes - smallest.output_bytes) / span,
                report.output_bytes / limit,
            )
            below = [
                1 - kl / (first + way * (last - first))
                for kl, first, last in zip(figures, worst, best, strict=True)
            ]
            gain = against_target(
                "{:.0%} and {:.0%} below the line".format(*below), "25%", min(below) >= 0.25
            )
            print(
                f"{against_target(f'{filled:.2%} full', '98%', 0.98 <= filled <= 1)}; {gain} |",
                flush=True,
            )
        limit = round(smallest.generation.kl_mean / 2, 3)
        report, _ = convert(f"`max_kl: {limit}`", mixed | {"max_kl": limit}, "generation")
        kl, trials = report.generation.kl_mean, len(report.mix.trials)
        is_met = kl <= limit and report.output_bytes < largest.output_bytes
        print(
            f"{against_target(f'{kl:.4f} after {trials} trials', 'within, and smaller', is_met)} |",
            flush=True,
        )
    shutil.rmtree(OUTPUT)


if __name__ == "__main__":
    main()

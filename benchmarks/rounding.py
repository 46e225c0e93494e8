"""Calibrated rounding beside llm-compressor and AutoRound: KL on two unseen texts, and time.

Run from the checkout: python -m benchmarks.rounding [MODEL] [--only ENDING ...] [--keep]
"""

import argparse
import json
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

from benchmarks.machine import describe_machine
from benchmarks.processes import WORK, Command, conversion, run_measured
from benchmarks.rounding_peers import (
    GROUP_SIZE,
    LLM_COMPRESSOR_RECIPES,
    auto_round,
    llm_compressor,
)
from benchmarks.rounding_texts import calibration_file, everyday_text, technical_text
from benchmarks.stock_scores import Scorer
from benchmarks.table import against_target

_FORMATS = {"int4": f"--format int4 --group-size {GROUP_SIZE}", "nvfp4": "--format nvfp4"}
_TIE = 1.02
_OWN_TEXT = "int4 compensated, on its own text"
_BROAD_TEXT = "int4 compensated, on a broad text"


class Result(NamedTuple):
    alike: float
    unlike: float
    seconds: float


def download(model: str) -> Path:
    files = ["*.json", "merges.txt", "model.safetensors"]
    return Path(snapshot_download(model, allow_patterns=files, ignore_patterns=["onnx/*"]))


def entrants(source: Path) -> dict[str, Callable[[Path], Command]]:
    """Our times include the conversion and the check of the stored weights."""
    text = f"--calibration-text-uri {calibration_file()}"
    made: dict[str, Callable[[Path], Command]] = {}
    for name, options in _FORMATS.items():
        made[f"{name} nearest"] = partial(conversion, source, options)
        for rounding in ("weighted", "compensated"):
            made[f"{name} {rounding}"] = partial(
                conversion, source, f"{options} --rounding {rounding} {text}"
            )
        for recipe in LLM_COMPRESSOR_RECIPES:
            made[f"{name} llm-compressor, {recipe}"] = partial(
                llm_compressor, source, format=name, recipe=recipe
            )
    made["int4 AutoRound"] = partial(auto_round, source)
    compensated = f"{_FORMATS['int4']} --rounding compensated"
    made[_OWN_TEXT] = partial(conversion, source, compensated)
    made[_BROAD_TEXT] = partial(
        conversion,
        source,
        f"{compensated} --calibration-text-uri {calibration_file(is_broad=True)}",
    )
    return made


def comparisons(results: dict[str, Result]) -> Iterator[str]:
    def compare(
        ours: str, theirs: list[str], less: tuple[float, float], speed: float
    ) -> Iterator[str]:
        """Each KL is held against the best rival's, and the time against the quickest as good."""
        rivals = [results[name] for name in theirs if name in results]
        if ours in results and rivals:
            own, least = results[ours], min(each.alike for each in rivals)
            tied = (each for each in rivals if each.alike < _TIE * least)
            best = min(tied, key=lambda each: each.seconds)
            gains = 1 - own.alike / least, 1 - own.unlike / min(each.unlike for each in rivals)
            cells = [
                against_target(f"{gain:.0%} less", f"{goal:.0%}", gain >= goal)
                for gain, goal in zip(gains, less, strict=True)
            ]
            ratio = best.seconds / own.seconds
            rival = next(name for name in theirs if results.get(name) is best).partition(" ")[2]
            cells.append(against_target(f"{ratio:.1f}x", f"{speed}x", ratio >= speed))
            yield f"| {ours} | {rival} | {' | '.join(cells)} |"

    for name in _FORMATS:
        recipes = [f"{name} llm-compressor, {recipe}" for recipe in LLM_COMPRESSOR_RECIPES]
        yield from compare(f"{name} compensated", recipes, (0.35, 0.2), 2)
        yield from compare(f"{name} weighted", recipes[:1], (0, 0), 5)
    yield from compare("int4 compensated", ["int4 AutoRound"], (0.1, 0.1), 3)
    supplied = [
        results[name].unlike for name in ("int4 compensated", _BROAD_TEXT) if name in results
    ]
    if supplied and _OWN_TEXT in results:
        ratio = results[_OWN_TEXT].unlike / min(supplied)
        cell = against_target(f"{ratio:.2f}x", "1.15x", ratio <= 1.15)
        yield f"| {_OWN_TEXT} | the best supplied text | | {cell} | |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--only", nargs="+", metavar="ENDING", help="Run the entrants whose names end so."
    )
    parser.add_argument(
        "--keep",
        action="store_true",
        help="Take all others from earlier runs, whose times compare poorly.",
    )
    options = parser.parse_args()
    source, folder = download(options.model), WORK / "rounding" / options.model.rpartition("/")[2]
    scorer, record = Scorer(source, [technical_text(1), everyday_text()]), folder / "results.json"
    kept = json.loads(record.read_text()) if options.keep and record.exists() else {}
    results = {name: Result(*figures) for name, figures in kept.items()}
    print(
        describe_machine(),
        f"\n\n| {options.model} | KL, alike | KL, unlike | Seconds |\n|---|--:|--:|--:|",
    )
    for name, command in entrants(source).items():
        if name.endswith(tuple(options.only or [""])):
            shutil.rmtree(output := folder / "output", ignore_errors=True)
            seconds = run_measured(command(output)).seconds
            results[name] = Result(*scorer.divergences(output), seconds)
            record.write_text(json.dumps(results))
        if name in results:
            print("| {} | {:.4f} | {:.4f} | {:.1f} |".format(name, *results[name]), flush=True)
    print("\n| Weighbridge | Against | KL, alike | KL, unlike | Speed |\n|---|---|---|---|---|")
    print(*comparisons(results), sep="\n")


if __name__ == "__main__":
    main()

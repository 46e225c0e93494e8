"""Validation at level `generation`: its time against a plain script, and its memory when streamed.

Run from the checkout: python -m benchmarks.validation
"""

import argparse
import json
import os
import shutil
import sys

from tokenizers import Tokenizer, models, pre_tokenizers

import weighbridge
from benchmarks.checkpoints import llama_checkpoint, smollm2
from benchmarks.machine import processor_name
from benchmarks.processes import WEIGHBRIDGE, WORK, run_measured, take_turns
from benchmarks.table import HEADER, Row
from weighbridge.runner.texts import evaluation_text

_OUTPUT = WORK / "validation-output"


def against_a_script(rounds: int) -> None:
    reference, candidate, text = smollm2(), WORK / "smollm2-fp8", WORK / "text.txt"
    text.write_text(evaluation_text())
    shutil.rmtree(candidate, ignore_errors=True)
    weighbridge.convert(reference, "fp8", candidate, validation={"level": "none"})
    commands = {
        "weighbridge validate": [WEIGHBRIDGE, "validate", candidate, "--reference", reference],
        "plain script": [
            sys.executable,
            "-m",
            "benchmarks.plain_script",
            reference,
            candidate,
            text,
        ],
    }
    ours, script = take_turns(commands, _OUTPUT, rounds).values()
    print(HEADER, Row("Validating SmolLM2 in FP8", ours, script, min_speed=1), sep="\n")


def streamed(tokens: int) -> None:
    """Converts to FP8 and runs both models. Random weights agree on little, so no gate counts."""
    os.environ["WEIGHBRIDGE_MODEL_MEMORY"] = "0"
    print("| Layers | Checkpoint | Time | Peak memory |\n|--:|--:|--:|--:|")
    for layers in (23, 48):
        source, donor = llama_checkpoint(layers), WORK / "byte-tokenizer"
        donor.mkdir(exist_ok=True)
        shutil.copy(source / "config.json", donor)
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
        tokenizer.save(str(donor / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
        (donor / "tokenizer_config.json").write_text(json.dumps(settings))
        shutil.rmtree(_OUTPUT, ignore_errors=True)
        options = f"--format fp8 --level generation --no-enforce --tokens {tokens}".split()
        run = run_measured(
            [WEIGHBRIDGE, "convert", source, _OUTPUT, "--config-from", donor, *options]
        )
        report = json.loads((_OUTPUT / "weighbridge-report.json").read_text())
        if report["generation"]["tokens"] != tokens:
            raise RuntimeError(f"the model was not run: {report['findings']}")
        size = report["source_bytes"] / 1e9
        print(f"| {layers} | {size:.2f} GB | {run.seconds:.0f} s | {run.peak_bytes / 1e9:.2f} GB |")
    shutil.rmtree(_OUTPUT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="0 leaves the script out")
    parser.add_argument("--tokens", type=int, default=2048, help="0 leaves streaming out")
    arguments = parser.parse_args()
    print(processor_name())
    if arguments.rounds:
        against_a_script(arguments.rounds)
    if arguments.tokens:
        streamed(arguments.tokens)


if __name__ == "__main__":
    main()

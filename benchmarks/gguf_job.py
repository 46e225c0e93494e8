"""SmolLM2's Q4_K_M file to safetensors, as whole commands: ours against transformers' loader.

Run from the checkout: python -m benchmarks.gguf_job
"""

import argparse
import os
import sys
from pathlib import Path

from benchmarks.llama_cpp import smollm2_gguf
from benchmarks.processes import WEIGHBRIDGE, WORK, Command, print_runs, take_turns
from benchmarks.timing import processor_name

# `save_pretrained` refuses a model that came from a GGUF. Unlike our job, this makes no tokenizer.
_LOAD_AND_SAVE = """
import sys, torch
from safetensors.torch import save_model
from transformers import AutoModelForCausalLM
folder, name, output = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(folder, gguf_file=name, dtype=torch.bfloat16)
model.config.save_pretrained(output)
save_model(model, f"{output}/model.safetensors")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="another GGUF file")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", default="1")
    options = parser.parse_args()
    source, output = options.source or smollm2_gguf("Q4_K_M"), WORK / "output"
    os.environ.update(WEIGHBRIDGE_THREADS=options.threads, OMP_NUM_THREADS=options.threads)

    commands: dict[str, Command] = {
        "transformers": [sys.executable, "-c", _LOAD_AND_SAVE, source.parent, source.name, output],
        "Weighbridge, level `weights`": [
            *(WEIGHBRIDGE, "convert", source, output),
            *("--format", "torch", "--level", "weights"),
        ],
    }
    print(f"{processor_name()}, {options.threads} thread(s), {source.name}\n")
    print_runs(take_turns(commands, output, options.rounds), "transformers")


if __name__ == "__main__":
    main()

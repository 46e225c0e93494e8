"""A 3 GB checkpoint packed for SGLang and checked, as whole processes, against a copy.

Run from the checkout: python -m benchmarks.amx_job
"""

import argparse

from benchmarks.checkpoints import llama_checkpoint
from benchmarks.processes import WEIGHBRIDGE, WORK, print_runs, take_turns
from benchmarks.timing import processor_name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    source, output = llama_checkpoint(), WORK / "output"
    convert = [WEIGHBRIDGE, "convert", source, output, "--format", "amx", "--level", "weights"]
    commands = {
        "cp -r": ["cp", "-r", source, output],
        "tp 1": convert,
        "tp 4": [*convert, "--tp", "4"],
        "tp 1, int8": [*convert, "--quantize", "int8"],
    }
    print(processor_name())
    print_runs(take_turns(commands, output, rounds), peer="cp -r")


if __name__ == "__main__":
    main()

"""Runs Weighbridge and its peers in turns, checks their outputs, and prints the docs' tables.

Run from the checkout: make bench, or python -m benchmarks.suite [NAME ...]
"""

import argparse
import compileall
import importlib
from pathlib import Path

from benchmarks.machine import describe_machine
from benchmarks.processes import WORK
from benchmarks.table import HEADER
from weighbridge_kernels import cpu

# Each is a module here, with `measure(rounds) -> Iterator[Row]`. Its docstring heads its table.
BENCHMARKS = (
    "default_job",
    "large_model",
    "jobs",
    "int_jobs",
    "adapter_job",
    "scaling",
    "tiny_job",
    "s3_job",
    "fp8_kernel",
    "int_kernel",
    "amx_kernel",
    "gguf_kernel",
)
_PACKAGES = ("weighbridge", "kernels", "service", "workers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--instruction-set",
        choices=cpu.instruction_sets(),
        default=cpu.instruction_set(),
        help="for the kernels' benchmarks",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {unknown.pop()}; choose from {', '.join(BENCHMARKS)}")
    cpu.use_instruction_set(options.instruction_set)
    WORK.mkdir(exist_ok=True)
    for package in _PACKAGES:  # as pip does for an installed wheel, and did for the peers
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    print(describe_machine())
    print(f"Medians of {options.rounds} rounds, with the fastest and the slowest.")
    for name in options.names or BENCHMARKS:
        benchmark = importlib.import_module(f"benchmarks.{name}")
        print(f"\n### `{name}`\n\n{benchmark.__doc__.strip()}\n\n{HEADER}", flush=True)
        for row in benchmark.measure(options.rounds):
            print(row, flush=True)


if __name__ == "__main__":
    main()

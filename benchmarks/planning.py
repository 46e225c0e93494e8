"""Plans checkpoints of DeepSeek-V3's size, and of a multiple of it, that are headers alone.

Run from the checkout: python -m benchmarks.planning
"""

import argparse
import resource
import tempfile
from pathlib import Path

from benchmarks.machine import processor_name
from benchmarks.processes import WEIGHBRIDGE, run_measured
from tests.formats.header_only import write_deepseek_v3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--factor", type=int, default=10)
    factors = (1, parser.parse_args().factor)
    print(processor_name())
    print("| Tensors | Shards | Time | CPU time | Peak memory |\n|--:|--:|--:|--:|--:|")
    for factor in factors:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "model")
            tensors = write_deepseek_v3(source, layers=59 * factor, shards=163 * factor)
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            run = run_measured([WEIGHBRIDGE, "plan", source, "--format", "nvfp4"])
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        print(
            f"| {tensors} | {163 * factor} | {run.seconds:.1f} s | {cpu:.1f} s "
            f"| {run.peak_bytes / 2**20:.0f} MiB |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""A 3 GB checkpoint to per-channel FP8, as whole processes, against llm-compressor.

Run from the checkout: python -m benchmarks.fp8_job
"""

import argparse
import json

from benchmarks.checkpoints import llama_checkpoint
from benchmarks.peers import llm_compressor
from benchmarks.processes import WEIGHBRIDGE, WORK, print_runs, take_turns
from benchmarks.timing import processor_name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    source, output, job_file = llama_checkpoint(), WORK / "output", WORK / "fp8-job.json"
    job = {
        "source": str(source),
        "target": {"format": "fp8"},
        "destination": str(output),
        "validation": {"level": "weights"},
    }
    job_file.write_text(json.dumps(job))
    commands = {
        "cp -r": ["cp", "-r", source, output],
        "weighbridge run": [WEIGHBRIDGE, "run", job_file],
        "llm-compressor": llm_compressor(source, output, "FP8_DYNAMIC"),
    }
    print(processor_name())
    print_runs(take_turns(commands, output, rounds), peer="llm-compressor")


if __name__ == "__main__":
    main()

"""Help with examples, and short errors that suggest what was meant."""

import argparse
import difflib
from collections.abc import Iterable, Sequence
from typing import NoReturn

from weighbridge_service.cli.terminal import ExitStatus, printable

_SMOL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = {
    "convert": [
        f"convert {_SMOL} smol-fp8 --format fp8",
        "convert ./llama s3://models/llama-fp4 --format nvfp4 --skip '*.down_proj'",
        "convert model-Q4_K_M.gguf plain --format torch --report report.html",
        "convert ./llama llama-amx --format amx --tp 2",
    ],
    "validate": [
        f"validate smol-fp8 --reference {_SMOL}",
        "validate ./theirs --reference ./original --max-kl-mean 0.02 --report report.md",
    ],
    "plan": [f"plan {_SMOL} --format nvfp4"],
    "inspect": [f"inspect {_SMOL}", "inspect model-Q4_K_M.gguf --tensors --metadata"],
    "run": ["run job.yaml", "run job.json --json"],
    "report": ["report smol-fp8 report.html", "report s3://models/llama-fp4 card.md"],
    "serve": ["serve", "serve --port 9000 --data-dir /srv/weighbridge"],
    "worker": ["worker --queues cpu"],
    "submit": [
        f"submit {_SMOL} --format fp8 --label team=search --wait",
        "submit s3://models/theirs --reference s3://models/original",
        "submit --file job.yaml --idempotency-key build-417",
    ],
    "status": ["status JOB", "status JOB --wait --report report.html"],
    "list": ["list", "list --status rejected --label team=search"],
    "cancel": ["cancel JOB"],
    "download": ["download JOB smol-fp8"],
}


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, examples: Iterable[str]) -> None:
        super().__init__(
            prog=prog,
            description=description,
            epilog="examples:" + "".join(f"\n  weighbridge {line}" for line in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def parse_words(self, words: Sequence[str]) -> argparse.Namespace:
        # First, or a misspelt `--format` would be reported as a missing one.
        flags = self._option_string_actions
        for word in words[: words.index("--")] if "--" in words else words:
            flag = word.partition("=")[0]
            if flag.startswith("--") and " " not in word and flag not in flags:
                self.error(f"unknown option {flag}{suggestion(flag, flags)}")
        # Only this way may an optional positional argument follow a flag.
        return self.parse_intermixed_args(words)

    def error(self, message: str) -> NoReturn:
        advice = f"`{self.prog} --help` has the options and examples."
        self.exit(ExitStatus.WRONG_REQUEST, f"error: {printable(message)}\n{advice}\n")

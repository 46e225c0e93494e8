"""Each command is a module here, and an entry in `COMMANDS`.

The module has `add_arguments(parser)` and `main(arguments)`, which returns the exit status. Only
the chosen module is imported, so that no command loads another's libraries.
"""

from typing import NamedTuple


class Command(NamedTuple):
    purpose: str
    examples: list[str]


_SMOL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
COMMANDS = {
    "convert": Command(
        "convert a checkpoint, check the result and publish it",
        [
            f"convert {_SMOL} smol-fp8 --format fp8",
            "convert ./llama s3://models/llama-fp4 --format nvfp4 --skip '*.down_proj'",
            "convert model-Q4_K_M.gguf plain --format torch --report report.html",
            "convert ./llama llama-amx --format amx --tp 2",
        ],
    ),
    "validate": Command(
        "check a model that any tool made, against its original or alone",
        [
            f"validate smol-fp8 --reference {_SMOL}",
            "validate ./theirs --reference ./original --max-kl-mean 0.02 --report report.md",
        ],
    ),
    "compare": Command(
        "set results side by side, and say which are best for their size",
        ["compare smol-fp8 smol-nvfp4 smol-int4", "compare JOB theirs.json --report choice.html"],
    ),
    "plan": Command(
        "show what a conversion would write, and write nothing", [f"plan {_SMOL} --format nvfp4"]
    ),
    "inspect": Command(
        "show a checkpoint's format, family, types and sizes",
        [f"inspect {_SMOL}", "inspect model-Q4_K_M.gguf --tensors --metadata"],
    ),
    "run": Command(
        "run a JSON or YAML job file, with no server", ["run job.yaml", "run job.json --json"]
    ),
    "report": Command(
        "save a published result's report as HTML or Markdown",
        ["report smol-fp8 report.html", "report s3://models/llama-fp4 card.md"],
    ),
    "serve": Command(
        "start the HTTP service and its dashboard",
        ["serve", "serve --port 9000 --data-dir /srv/weighbridge"],
    ),
    "worker": Command("run jobs for a service in cluster mode", ["worker --queues cpu"]),
    "submit": Command(
        "send a job to a service",
        [
            f"submit {_SMOL} --format fp8 --label team=search --wait",
            "submit s3://models/theirs --reference s3://models/original",
            "submit --file job.yaml --idempotency-key build-417",
        ],
    ),
    "status": Command(
        "show a service's job, and its report once it has one",
        ["status JOB", "status JOB --wait --report report.html"],
    ),
    "list": Command(
        "list a service's jobs, the newest first",
        ["list", "list --status rejected --label team=search"],
    ),
    "cancel": Command("stop a service's job", ["cancel JOB"]),
    "download": Command(
        "fetch a job's files from a service, and check their hashes", ["download JOB smol-fp8"]
    ),
}
LOCAL_JOB_COMMANDS = ("convert", "validate", "run")
"""These commands run a job with no server, in the process `arguments.unit_process`."""

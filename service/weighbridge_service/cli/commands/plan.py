import argparse
import json

from weighbridge.stages.conversion import plan_request
from weighbridge.storage.locations import with_absolute_paths
from weighbridge_service.cli.request_flags import add_request_flags, request_from_flags
from weighbridge_service.cli.summary import print_plan
from weighbridge_service.cli.terminal import ExitStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_request_flags(parser)
    parser.add_argument("--json", action="store_true", help="print the whole plan as JSON")


def main(arguments: argparse.Namespace) -> int:
    plan = plan_request(with_absolute_paths(request_from_flags(arguments)), None)
    if arguments.json:
        print(json.dumps(plan.model_dump(mode="json"), indent=2))
    else:
        print_plan(plan)
    return ExitStatus.SUCCEEDED

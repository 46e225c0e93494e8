"""The `weighbridge` command."""

import gc
import sys

from weighbridge_service.cli.commands import LOCAL_JOB_COMMANDS
from weighbridge_service.cli.terminal import ExitStatus, fill_closed_streams
from weighbridge_workers.unit_process import UnitProcess


def main() -> int:
    fill_closed_streams()
    words, unit_process = sys.argv[1:], UnitProcess()
    try:
        if words and words[0] in LOCAL_JOB_COMMANDS:
            unit_process.start()
        # The library is imported only now, so that both processes load it at the same time.
        from weighbridge_service.cli.dispatch import run_command

        return run_command(words, unit_process)
    except KeyboardInterrupt:
        return ExitStatus.FAILED
    finally:
        unit_process.stop()
        gc.freeze()  # Python would spend 50 ms on collecting every module before it exits.

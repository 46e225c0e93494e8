"""The service's log: lines of JSON for a collector, or plain ones on a terminal."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge_service.cli.terminal import printable

_FIELDS = ("job_id", "stage", "unit", "code", "traceback")


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: getattr(record, name, None) for name in _FIELDS},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps({name: value for name, value in line.items() if value is not None})


class _PlainLines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        job = f"job {job_id}: " if (job_id := getattr(record, "job_id", None)) else ""
        line = f"{self.formatTime(record)} {record.levelname} {job}{printable(record.message)}"
        return "\n".join(filter(None, [line, getattr(record, "traceback", None)]))


def log_to_stderr() -> None:
    style = os.environ.get("WEIGHBRIDGE_LOG_FORMAT") or ("text" if sys.stderr.isatty() else "json")
    if style not in ("json", "text"):
        raise RequestError(ErrorCode.INVALID_SETTING, "WEIGHBRIDGE_LOG_FORMAT must be json or text")
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines() if style == "json" else _PlainLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    for name in ("weighbridge_service", "weighbridge_workers"):
        logging.getLogger(name).setLevel(logging.INFO)

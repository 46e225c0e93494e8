"""The service logs lines of JSON for a collector, or plain lines on a terminal."""

import json
import logging
import sys
from datetime import UTC, datetime

from weighbridge_service.settings import LogSettings
from weighbridge_service.text import printable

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
        traceback = getattr(record, "traceback", None)
        return f"{line}\n{traceback}" if traceback else line


def log_to_stderr() -> None:
    style = LogSettings.read().format or ("text" if sys.stderr.isatty() else "json")
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines() if style == "json" else _PlainLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    for name in ("weighbridge_service", "weighbridge_workers"):
        logging.getLogger(name).setLevel(logging.INFO)

"""Progress on a terminal and in a log."""

import io
import sys

import pytest

from weighbridge_service.cli.progress import ProgressLine

NOTE = "[red]:cat: {x} \x1b]0;title\x07"
SPELT_OUT = r"[red]:cat: {x} \x1b]0;title\x07"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown_on(stream, monkeypatch, note, **environment):
    monkeypatch.setattr(sys, "stderr", stream)
    for name, value in {"TERM": "xterm", "COLUMNS": "80", **environment}.items():
        monkeypatch.setenv(name, value)
    progress = ProgressLine()
    progress.update("convert", 1, 2, note)
    progress.clear()
    return stream.getvalue()


def test_a_terminal_gets_one_line_of_text_that_is_erased(monkeypatch):
    shown = shown_on(Terminal(), monkeypatch, NOTE + " and more" * 20)
    assert "━" * 12 in shown and SPELT_OUT in shown
    assert shown.count("\n") == 1 and shown.endswith("\x1b[2K")


@pytest.mark.parametrize(
    ("stream", "environment"), [(io.StringIO, {"FORCE_COLOR": "1"}), (Terminal, {"TERM": "dumb"})]
)
def test_a_log_gets_plain_lines(monkeypatch, stream, environment):
    shown = shown_on(stream(), monkeypatch, NOTE, **environment)
    assert shown.startswith("convert    50% ") and shown.endswith(f" s  {SPELT_OUT}\n")

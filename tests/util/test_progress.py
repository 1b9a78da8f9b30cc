"""What slow work shows on a terminal and in a log."""

import io
import logging
import re
import sys

import pytest
from helpers.processes import wait_until

from msprobe_lite.session.messages import configure_logging
from msprobe_lite.util import progress

ERASE_LINE = "\x1b[2K"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def short_delays_and_a_default_level(monkeypatch):
    monkeypatch.setattr(progress, "TERMINAL_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(progress, "LOG_DELAY_SECONDS", 0.01)
    monkeypatch.setenv("TERM", "xterm")
    yield
    logging.getLogger("msprobe_lite").setLevel(logging.NOTSET)


def test_a_terminal_has_one_line_that_is_erased_before_other_text(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.activity("loading"):
        with progress.activity("inner \x1b[2J"):
            wait_until(lambda: "s: inner \\x1b[2J" in terminal.getvalue())
        with progress.hidden():
            print("a warning", file=sys.stderr)
        wait_until(lambda: "s: loading" in terminal.getvalue().partition("a warning")[2])
    assert f"{ERASE_LINE}a warning\n" in terminal.getvalue() and terminal.getvalue().endswith(ERASE_LINE)


def test_a_log_gets_plain_lines(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    with progress.activity("loading"):
        progress.update("case 7")
        wait_until(lambda: log.getvalue().count("case 7") > 1)
    assert re.fullmatch(r"(after \d+ s: (loading|case 7)\n)+", log.getvalue())


def test_quick_work_prints_nothing(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_DELAY_SECONDS", 600)
    with progress.activity("loading"):
        progress.update("case 1")
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("level", "is_wanted", "logged"),
    [
        ("", True, ["a warning"]),
        ("DEBUG", True, ["a detail", "a warning"]),
        ("warning", False, ["a warning"]),
        ("error", False, []),
        (
            "loud",
            True,
            ["MSPROBE_LOG_LEVEL=loud is ignored; it must be one of debug, info, warning, error", "a warning"],
        ),
    ],
)
def test_the_log_level_comes_from_the_environment(monkeypatch, caplog, level, is_wanted, logged):
    monkeypatch.setenv("MSPROBE_LOG_LEVEL", level)
    configure_logging()
    logging.getLogger("msprobe_lite.any").debug("a detail")
    logging.getLogger("msprobe_lite.any").warning("a warning")
    assert (progress.is_wanted(), caplog.messages) == (is_wanted, logged)

"""Tests what the console prints into a log file and on a terminal."""

import io
import logging
import sys
from unittest.mock import Mock

from helpers.clients import make_result

from msprobe_lite.records.result import Status
from msprobe_lite.records.summary import Summary
from msprobe_lite.service.console import ServerConsole
from msprobe_lite.service.events import Progress, RunEnded, Verdict

LINE = "calls: 3 checked (1 wrong, 0 with a Warning), 1 skipped, 7 waiting; 2 clients connected"
ERASE_LINE = "\x1b[2K"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def show_progress(console):
    for status in (Status.PASS, Status.PASS, Status.ERROR, Status.SKIP):
        console.on_verdict(Verdict(None, make_result(status)))
    for _ in range(2):
        console.on_progress(Progress(connected_clients=2, queued_calls=7))


def test_a_log_file_gets_plain_lines(capsys):
    with ServerConsole() as console:
        show_progress(console)
        console.on_run_ended(RunEnded(None, ("first", "second"), Summary(checked=3)))
        logging.getLogger("msprobe_lite.service").warning("a name with \x1b[2J")
    out, err = capsys.readouterr()
    assert out.startswith(f"{LINE}\nrun on first and others: clean")
    assert err == "msprobe_lite: a name with \\x1b[2J\n"
    assert console not in logging.getLogger("msprobe_lite").handlers


def test_an_hour_of_checking_logs_few_lines(capsys, monkeypatch):
    with ServerConsole() as console:
        for second in range(1, 3600, 10):
            monkeypatch.setattr("msprobe_lite.service.console.time", Mock(monotonic=Mock(return_value=second)))
            show_progress(console)
    assert 12 <= len(capsys.readouterr().out.splitlines()) <= 20


def test_on_a_terminal_the_progress_line_is_erased_before_other_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    with ServerConsole() as console:
        show_progress(console)
        while_drawn = terminal.getvalue()
        with console.printing():
            print("listening")
    assert while_drawn.endswith(ERASE_LINE + LINE) and "\n" not in while_drawn
    assert while_drawn.rfind("\x1b[?25h") > while_drawn.rfind("\x1b[?25l"), "the cursor must stay visible"
    assert terminal.getvalue().endswith(f"{ERASE_LINE}listening\n")

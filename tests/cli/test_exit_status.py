"""A command that is interrupted exits with a status that no outcome has."""

import signal
import sys

import pytest
from helpers.processes import run

pytestmark = pytest.mark.e2e


COMMAND = """
import contextlib, signal, sys, typer
from msprobe_lite.cli.app import new_app, run_app

app = new_app()

@app.command()
def command():
    {}

run_app(app, "name")
"""


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
        ("with contextlib.suppress(KeyboardInterrupt): signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
        ("raise BrokenPipeError(32, 'Broken pipe')", 2),
        ("raise typer.Exit(1)", 1),
    ],
)
def test_a_command_that_is_interrupted_looks_neither_clean_nor_wrong(body, status):
    assert run(sys.executable, "-c", COMMAND.format(body)).returncode == status

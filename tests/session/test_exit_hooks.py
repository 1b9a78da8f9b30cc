"""A session closes at exit, and the process ends as it would without us."""

import signal
import sys

import pytest
from helpers.processes import run

pytestmark = pytest.mark.e2e


PROGRAM = """
import atexit, collections, importlib.machinery, sys, types
from msprobe_lite.session.exit_hooks import CloseAtExit

def close():
    collections.namedtuple("Imported", "late")
    print("closed")
    hook.cancel()

hook = CloseAtExit(close)
hook.register()
atexit.register(print, "device shut down")
sys.modules["torch_npu"] = types.SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("torch_npu", None))
hook.run_before_backend()
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("raise ValueError", 1),
        ("sys.exit(7)", 7),
        ("import code; code.InteractiveInterpreter().runsource('raise KeyboardInterrupt')", 0),
    ],
)
def test_the_session_closes_before_torch_npu_and_changes_no_exit_status(ending, status):
    done = run(sys.executable, "-c", PROGRAM + ending)
    assert (done.returncode, done.stdout) == (status, "closed\ndevice shut down\n")

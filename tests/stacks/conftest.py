import math
import os
import sys

import pytest
from helpers import mini_server
from helpers.calls import CapturedCalls

from msprobe_lite.session import attach
from msprobe_lite.session.sink import SessionSink
from msprobe_lite.stacks import sglang_hooks, vllm_hooks
from msprobe_lite.stacks.worker import worker


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """The calls of whatever attaches in the test, which needs no server. Only full steps are checked."""
    captured, variables = CapturedCalls(), {"MSPROBE_RECORD": str(tmp_path / "calls"), "MSPROBE_OVERHEAD": "1e-9"}
    monkeypatch.setattr(os, "environ", {**os.environ, **variables})
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    monkeypatch.setattr(SessionSink, "send", lambda _sink, call: captured.send(call))
    monkeypatch.setattr(attach, "_current", None)
    monkeypatch.setattr(worker, "has_started", False)
    monkeypatch.setattr(mini_server.context, "stale", math.nan)
    monkeypatch.setattr(mini_server.context, "runs", [])
    monkeypatch.chdir(tmp_path)

    def close():
        (attachment := attach.current_attachment()).close()
        captured.tally = attachment.summary.tally
        return captured

    captured.close = close
    yield captured
    if attach.current_attachment():
        close()
    worker.resume()
    vllm_hooks.install.cache_clear()
    sglang_hooks.install.cache_clear()

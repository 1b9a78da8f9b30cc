"""How the supervisor deals with workers that fail, and what goes into the file. The workers here are scripted."""

import contextlib
import json
import socket

import pytest

from msprobe_lite.config.command_options import SelftestOptions
from msprobe_lite.errors import MsprobeError
from msprobe_lite.selftest import redaction, supervisor
from msprobe_lite.selftest.messages import (
    CannotStart,
    CaseResult,
    CaseStatus,
    DeviceFailed,
    Finished,
    Part,
    Ready,
    Started,
)

NAMES = {Part.FEATURES: [], Part.OPERATORS: ["a", "b", "c"]}
PASS, REFUSED, ABSENT = (CaseResult(CaseStatus(word)) for word in ("pass", "refused", "absent"))


class ScriptedWorker(contextlib.nullcontext):
    def __init__(self, messages):
        super().__init__(self)
        self._messages = messages

    def receive(self, timeout):
        if isinstance(message := next(self._messages), BaseException):
            raise message
        return message

    def describe_end(self):
        return "the process was killed"


@pytest.fixture
def selftest(tmp_path, monkeypatch):
    def run(kernel, can_start=lambda finished: True):
        """`kernel(name, earlier)` gives the messages of an operator, given those that its process has run before."""

        def messages(request):
            yield Ready({"device": "npu:0"}, NAMES) if can_start(request.finished) else CannotStart("no device")
            names = [name for name in NAMES[request.part] if name not in request.finished]
            for position, name in enumerate(names):
                yield from (Started(name, "sample 0"), *kernel(name, names[:position]), Finished(name))

        monkeypatch.setattr(supervisor, "WorkerProcess", lambda request: ScriptedWorker(messages(request)))
        report = supervisor.run_selftest((), SelftestOptions(out=tmp_path), lambda *_: None)
        stored = json.loads(report.path.read_text())
        return report.exit_status, {name: each["status"] for name, each in stored["operators"].items()}, stored

    return run


@pytest.mark.parametrize(
    ("messages", "exit_status", "status"),
    [
        ([PASS, REFUSED], 0, "pass"),
        ([ABSENT], 0, "absent"),
        ([REFUSED, REFUSED], 2, "refused"),
        ([PASS, CaseResult(CaseStatus.SKIP)], 2, "SKIP"),
        ([PASS, CaseResult(CaseStatus.ERROR), PASS], 1, "error"),
        ([PASS, None], 1, "crashed"),
        ([DeviceFailed("EZ9999")], 1, "crashed"),
        ([TimeoutError()], 1, "hung"),
        ([Started("b", is_on_device=False), None], 2, "SKIP"),
    ],
)
def test_one_operator_decides_the_outcome_and_the_others_keep_their_results(selftest, messages, exit_status, status):
    found = selftest(lambda name, earlier: messages if name == "b" else [PASS])
    assert found[:2] == (exit_status, {"a": "pass", "b": status, "c": "pass"})


def test_the_cases_before_a_crash_are_kept_once(selftest):
    *_, stored = selftest(lambda name, earlier: [PASS, PASS, None] if name == "b" else [PASS])
    assert stored["operators"]["b"]["cases"] == "1 crashed, 2 pass"


def test_a_crash_that_needs_an_earlier_kernel_is_not_blamed_on_the_later_one(selftest):
    exit_status, statuses, stored = selftest(lambda name, earlier: [None] if "a" in earlier else [PASS])
    assert (exit_status, statuses) == (2, {"a": "pass", "b": "SKIP", "c": "pass"})
    assert "an earlier kernel" in stored["operators"]["b"]["examples"][0]["message"]


def test_ctrl_c_keeps_the_results_so_far(selftest):
    exit_status, statuses, stored = selftest(lambda name, earlier: [KeyboardInterrupt() if name == "b" else PASS])
    assert (exit_status, statuses, stored["counts"]["operators"]) == (2, {"a": "pass"}, "1 pass, 2 not run")


def test_the_file_names_what_was_running_if_the_supervisor_itself_ends(selftest, tmp_path):
    with pytest.raises(SystemExit):
        selftest(lambda name, earlier: [SystemExit() if name == "b" else PASS])
    stored = json.loads((tmp_path / "selftest.json").read_text())
    assert (stored["outcome"], stored["stopped"][-4:], [*stored["operators"]]) == ("incomplete", "in b", ["a"])


def test_a_device_that_does_not_come_back_ends_it_with_the_crash_named(selftest):
    exit_status, statuses, stored = selftest(
        lambda name, earlier: [None] if name == "b" else [PASS], lambda done: not done
    )
    assert (exit_status, statuses) == (1, {"a": "pass", "b": "crashed"}) and "no device" in stored["stopped"]


def test_a_device_that_never_opens_is_an_error_of_the_command(selftest):
    with pytest.raises(MsprobeError, match="no device"):
        selftest(None, lambda finished: False)


def test_nothing_but_absent_kernels_is_not_clean(selftest):
    assert selftest(lambda name, earlier: [ABSENT])[0] == 2


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ('File "/home/li/work/model.py", line 3', 'File "<path>", line 3'),
        ("at /opt/li/op_plugin/ops/SwiGlu.cpp:41 (~/log, ../li)", "at SwiGlu.cpp:41 (<path>, <path>)"),
        ("cannot reach 192.0.2.7:80 or https://li:pw@example.com/x", "cannot reach <address>:80 or <url>"),
        ("lihua@node7 sent hf_abcdef123 to node7.lab", "<user>@<host> sent <secret> to <host>"),
        ("scale is 1/sqrt(d), and/or [2, 3]/4 in CANN 8.2.0", "scale is 1/sqrt(d), and/or [2, 3]/4 in CANN 8.2.0"),
    ],
)
def test_redaction(text, redacted, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdef123")
    monkeypatch.setenv("LOGNAME", "lihua")
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.lab")
    assert redaction.redact(text) == redacted

"""Signal handlers leave no hole in what is sent, closing ends, and the process ends as it would without us."""

import itertools
import resource
import signal
import sys
import tempfile
import threading
from functools import partial

import pytest
import torch
from clients import Rank
from support import ServerProcess, call_of, run

from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.summary import Tally
from msprobe_lite.session import outlets
from msprobe_lite.session.sink import OutletSink
from msprobe_lite.transport import client
from msprobe_lite.transport.frames import End, FrameDecoder, Label
from msprobe_lite.transport.recording import Recording


def interrupted_at(position, action, kind):
    """Raises `kind` before that bytecode of the sending code. Returns False if `action` ends before it."""
    steps = itertools.count()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(steps) == position:
            raise kind
        return (
            trace
            if frame.f_globals["__name__"].startswith(("msprobe_lite.session", "msprobe_lite.transport"))
            else None
        )

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except kind:
        return True
    finally:
        sys.settrace(previous)
    assert next(steps) <= position, "the exception was swallowed"
    return False


def frames_in(path):
    return [
        (event.label.sequence, event.intact)
        for event in FrameDecoder().feed(path.read_bytes())
        if isinstance(event, End)
    ]


@pytest.mark.parametrize("kind", [TimeoutError, KeyboardInterrupt])
@pytest.mark.parametrize("records", [False, True], ids=["link", "recording"])
def test_an_exception_at_any_bytecode_gets_through_and_leaves_no_hole(server, tmp_path, monkeypatch, kind, records):
    monkeypatch.setattr(outlets, "_CATCH_UP_SECONDS", 0.0)
    monkeypatch.setattr(outlets, "_TALLY_SECONDS", 0.0)
    sink = OutletSink(
        AttachOptions(**({"record": tmp_path} if records else server.options), sample="all"), lambda: None
    )
    sink.connect()
    call = call_of(torch.neg, torch.rand(3))

    def tally():
        return Tally(sent=sink.sent)

    for action in (partial(sink.send, call), partial(sink.has_room, 0), partial(sink.end_step, tally)):
        positions = itertools.count()
        while interrupted_at(next(positions), action, kind):
            assert not sink.defers_close()
        assert next(positions) > 20
    (other := threading.Thread(target=sink.send, args=(call,), daemon=True)).start()
    other.join(60)
    assert not other.is_alive()

    summary = sink.release().finish(tally(), 60)
    if records:
        frames = frames_in(next(tmp_path.iterdir()))
        assert frames == [(sequence, True) for sequence in range(len(frames))]
        assert len(frames) > sink.sent > 2
    else:
        assert (summary.checked, summary.incomplete) == (sink.sent, "")


def test_a_frame_sent_from_inside_another_gets_its_own_number(server):
    rank, call = Rank(server, job="nested"), call_of(torch.neg, torch.rand(3))
    numbers = []

    def encode(sequence):
        numbers.append(sequence)
        if len(numbers) == 1:
            rank.outlet.send(partial(encode_call, call), 0, 0)
        return encode_call(call, sequence)

    rank.outlet.send(encode, 0, 0)
    assert (numbers, rank.outlet.finish(Tally(sent=2), 60).checked) == ([1, 2], 2)


def test_a_handlers_exception_while_connecting_is_not_taken_for_a_bad_folder(tmp_path, monkeypatch):
    def stop(number, frame):
        raise TimeoutError

    sink, previous = OutletSink(AttachOptions(record=tmp_path), lambda: None), signal.signal(signal.SIGUSR1, stop)
    try:
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(tempfile, "TemporaryFile", lambda **_: signal.raise_signal(signal.SIGUSR1))
            sink.has_room(0)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert sink.has_room(0)
    sink.release().finish(Tally())


def test_a_recording_that_had_no_room_goes_on_without_a_hole(tmp_path):
    recording, before = Recording(tmp_path / "calls", b"hello"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, before[1]))
    try:
        assert recording.send(Label(1), [bytes(500)])
        with pytest.raises(OSError):
            recording.send(Label(2), [b"dropped"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert recording.send(Label(2), [b"later"])
    recording.close()
    assert frames_in(recording.path) == [(0, True), (1, True), (2, True)]


def test_closing_does_not_wait_for_a_suspended_server(tmp_path, monkeypatch):
    """Every other limit is out of reach, so each of these would hang."""
    for name in ("PATIENCE_SECONDS", "STALLED_SECONDS", "GONE_SECONDS"):
        monkeypatch.setattr(outlets, name, 1e6)
    monkeypatch.setattr(client, "BUFFER_BYTES", 1000)
    server = ServerProcess(tmp_path, tls=False)
    try:
        sink, idle = OutletSink(AttachOptions(**server.options, sample="all"), lambda: None), Rank(server)
        sink.connect()
        server.process.send_signal(signal.SIGSTOP)
        sink.send(call_of(torch.neg, torch.rand(1 << 21)))
        sink.limit_waits(0.1)
        assert not sink.has_room(1)
        assert "ran out" in sink.release().finish(Tally(sent=1)).incomplete

        monkeypatch.setattr(outlets, "GONE_SECONDS", 0.1)
        monkeypatch.setattr(client, "SILENCE_SECONDS", 0.2)
        monkeypatch.setattr(client, "_CLOSING_HEARTBEAT_SECONDS", 0.05)
        monkeypatch.setattr(idle.outlet, "tell", lambda goodbye: None)  # as if the goodbye had been answered
        assert "is gone" in idle.outlet.finish(Tally()).incomplete
    finally:
        server.stop(signal.SIGKILL)


def test_closing_does_not_wait_for_a_server_that_refuses_a_frame(server, monkeypatch):
    monkeypatch.setattr(outlets, "GONE_SECONDS", 1.5)
    rank = Rank(server, job="refused")
    rank.send(1, step=(1 << 64) - 1)
    incomplete = rank.outlet.finish(Tally(sent=1), 60).incomplete
    assert "too large for a sequence" in incomplete or "is gone" in incomplete


def test_ctrl_c_during_the_last_wait_gets_through_and_the_summary_says_so(server, monkeypatch):
    def interrupt(deadline):
        raise KeyboardInterrupt

    rank = Rank(server, job="interrupted")
    monkeypatch.setattr(rank.outlet, "_wait_for_verdicts", interrupt)
    with pytest.raises(KeyboardInterrupt):
        rank.outlet.finish(Tally())
    assert "interrupted" in rank.outlet.summary.incomplete


EXITING = """
import atexit, collections, importlib.machinery, sys, types
from msprobe_lite.session.exiting import CloseAtExit

def close():
    collections.namedtuple("Imported", "late")
    print("closed")
    hook.cancel()

hook = CloseAtExit(close)
hook.register()
atexit.register(print, "device shut down")
sys.modules["torch_npu"] = types.SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("torch_npu", None))
hook.stay_ahead()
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
def test_we_close_before_torch_npu_and_change_no_exit_status(ending, status):
    done = run(sys.executable, "-c", EXITING + ending)
    assert (done.returncode, done.stdout) == (status, "closed\ndevice shut down\n")


COMMAND = """
import contextlib, signal, sys, typer
from msprobe_lite.cli.running import new_app, run_app

signal.signal(signal.SIGINT, signal.default_int_handler)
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
def test_a_command_that_is_cut_short_looks_neither_clean_nor_wrong(body, status):
    assert run(sys.executable, "-c", COMMAND.format(body)).returncode == status

"""An exception from a signal handler, or a full disk, leaves no frame missing in what is sent."""

import itertools
import resource
import signal
import sys
import tempfile
import threading
from functools import partial

import pytest
import torch
from helpers.calls import call_of

from msprobe_lite.client.server_connection import Timeouts
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.tally import Tally
from msprobe_lite.session.sink import SessionSink
from msprobe_lite.transport.frames import FrameDecoder, FrameEnd, FrameId
from msprobe_lite.transport.recording import Recording


def interrupted_at(position, action, kind):
    """Raise `kind` before that bytecode of the sending code, and return whether `action` got that far."""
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
        (event.frame_id.sequence, event.intact)
        for event in FrameDecoder().feed(path.read_bytes())
        if isinstance(event, FrameEnd)
    ]


@pytest.mark.parametrize("kind", [TimeoutError, KeyboardInterrupt])
@pytest.mark.parametrize("records", [False, True], ids=["connection", "recording"])
def test_an_exception_at_any_bytecode_is_raised_and_loses_no_frame(server, tmp_path, kind, records):
    sink = SessionSink(
        AttachOptions(**({"record": tmp_path} if records else server.options), sample="all"), lambda: None
    )
    sink.connect()
    sink.destination.tally_interval, sink.destination.timeouts = 0.0, Timeouts(step_verdicts=0.0)
    call = call_of(torch.neg, torch.rand(3))

    def tally():
        return Tally(sent=sink.sent)

    for action in (partial(sink.send, call), partial(sink.has_room, 0), partial(sink.end_step, tally)):
        positions = itertools.count()
        while interrupted_at(next(positions), action, kind):
            assert not sink.is_interrupted()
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


def test_a_handlers_exception_while_connecting_is_not_taken_for_a_bad_folder(tmp_path, monkeypatch):
    def stop(number, frame):
        raise TimeoutError

    sink, previous = SessionSink(AttachOptions(record=tmp_path), lambda: None), signal.signal(signal.SIGUSR1, stop)
    try:
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(tempfile, "TemporaryFile", lambda **_: signal.raise_signal(signal.SIGUSR1))
            sink.has_room(0)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert sink.has_room(0)
    sink.release().finish(Tally())


def test_a_recording_that_ran_out_of_space_continues_without_a_missing_frame(tmp_path):
    recording, before = Recording(tmp_path / "calls", b"hello"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, before[1]))
    try:
        assert recording.send(FrameId(1), [bytes(500)])
        with pytest.raises(OSError):
            recording.send(FrameId(2), [b"dropped"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert recording.send(FrameId(2), [b"later"])
    recording.close()
    assert frames_in(recording.path) == [(0, True), (1, True), (2, True)]

"""Judges recordings, by feeding their frames to the same intake as a connection's."""

import logging
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.records.body import MAGIC, Bytes
from msprobe_lite.service.desk import Desk
from msprobe_lite.service.intake import Intake
from msprobe_lite.transport.frames import HEADER
from msprobe_lite.transport.inbound import Inbound
from msprobe_lite.transport.recording import SUFFIX
from msprobe_lite.util.text import printable

log = logging.getLogger(__name__)

_PIECE_BYTES = 4 << 20


class Stream(NamedTuple):
    """One client's frames."""

    name: str
    pieces: Iterator[Bytes]


def recordings_in(path: Path, *, may_be_none: bool = False) -> list[Path]:
    try:
        found = sorted(path.rglob(f"[!.]*{SUFFIX}")) if path.is_dir() else [path]
        for file in found:
            with file.open("rb") as stream:
                if stream.read(HEADER.size + len(MAGIC))[HEADER.size :] != MAGIC:
                    raise MsprobeError(f"{file} is not a recording; give the folder that record= named")
    except OSError as error:
        raise MsprobeError(
            f"cannot read {error.filename}: {error.strerror}; give the folder that record= named"
        ) from None
    if not (found or may_be_none):
        raise MsprobeError(f"{path} holds no *{SUFFIX} file; give the folder that record= named")
    return found


def stream_of(recording: Path) -> Stream:
    def pieces() -> Iterator[Bytes]:
        with recording.open("rb") as file:
            while piece := file.read(_PIECE_BYTES):
                yield piece

    return Stream(str(recording), pieces())


def judge_streams(desk: Desk, streams: Iterable[Stream]) -> bool:
    """Returns whether every stream could be read to its end. Raises if the verdicts cannot be stored."""
    room = threading.Event()
    room.set()
    desk.on_pause = lambda pause: room.clear() if (pause.everyone or pause.runs) and not desk.failure else room.set()
    desk.on_failure = room.set
    outcomes = [(stream.name, *_feed(desk, stream, room)) for stream in streams]
    for name, run, problem in outcomes:
        desk.ask(partial(desk.set_problem, run, printable(f"file: {name}"), problem))
    is_stored = desk.finish("did not close its session, or its recording is cut short")
    if not is_stored:
        raise MsprobeError(desk.failure or "the verdicts cannot be stored; make room, or give another --out")
    return not any(problem for _, _, problem in outcomes)


def _feed(desk: Desk, stream: Stream, room: threading.Event) -> tuple[object, str]:
    """Returns the stream's run, if that is known, and what is wrong with the stream."""
    inbound, problem = Inbound(lambda send_note: Intake(desk, send_note), lambda reply: None), ""
    while not (inbound.refusal or desk.failure) and room.wait() and (piece := next(stream.pieces, None)) is not None:
        desk.ask(lambda: inbound.feed(piece))
    desk.ask(inbound.close)
    if desk.failure:
        raise MsprobeError(desk.failure)
    if inbound.damaged_frames:
        problem = f"{stream.name} is damaged: {inbound.damaged_frames} of its records fail their MD5; copy it again"
    elif inbound.refusal:
        problem = f"cannot read {stream.name} to its end: {inbound.refusal}"
    if problem:
        log.warning("%s", problem)
    return inbound.receiver.group, problem

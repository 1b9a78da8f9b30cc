"""Judges recordings, by feeding their frames to the same intake as a connection's."""

import logging
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.records.body import MAGIC, Bytes
from msprobe_lite.service.desk import Desk
from msprobe_lite.service.intake import Intake
from msprobe_lite.transport.frames import HEADER
from msprobe_lite.transport.inbound import Inbound
from msprobe_lite.transport.recording import SUFFIX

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
    """Returns whether every stream could be read to its end, and every verdict stored."""
    room = threading.Event()
    room.set()
    desk.on_pause = lambda pause: room.clear() if pause.everyone or pause.runs else room.set()
    intact = [_feed(desk, stream, room) for stream in streams]
    return desk.finish("did not close its session, or its recording is cut short") and all(intact)


def _feed(desk: Desk, stream: Stream, room: threading.Event) -> bool:
    inbound, file = Inbound(lambda send_note: Intake(desk, send_note), lambda reply: None), stream.name
    while not inbound.refusal and room.wait() and (piece := next(stream.pieces, None)) is not None:
        desk.ask(lambda: inbound.feed(piece))
    desk.ask(inbound.close)
    if inbound.refusal:
        log.warning("cannot read %s to its end: %s", file, inbound.refusal)
    if inbound.damaged_frames:
        log.warning("%s is damaged: %d of its records fail their MD5; copy it again", file, inbound.damaged_frames)
    return not inbound.refusal and not inbound.damaged_frames

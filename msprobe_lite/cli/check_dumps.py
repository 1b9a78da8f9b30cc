"""Turns mindstudio-probe's dumps into the streams that a recording would hold."""

import contextlib
import itertools
import logging
import uuid
from collections.abc import Iterator, Sequence

from msprobe_lite.capture.devices import describe
from msprobe_lite.cli.devices import open_device
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.records.body import Bytes, FormatError
from msprobe_lite.records.bounds import MAX_TEXT
from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.messages import Goodbye, Hello, encode_message
from msprobe_lite.records.summary import Tally
from msprobe_lite.service.offline import Stream
from msprobe_lite.transport.frames import Label, frame_header
from msprobe_lite.upstream.drawing import Bench
from msprobe_lite.upstream.dump_files import DumpFile
from msprobe_lite.upstream.dumps import Dumps

log = logging.getLogger(__name__)


def open_dumps(device_name: str | None) -> Dumps:
    """A device that was named is tried at once."""
    bench = _bench(device_name) if device_name else None
    return Dumps(lambda: bench or _default_bench())


def _bench(name: str) -> Bench:
    device = open_device(name, "give --device another")
    return Bench(device, describe(device))


def _default_bench() -> Bench:
    for name in ("npu", "cuda"):
        with contextlib.suppress(MsprobeError):
            return _bench(name)
    log.warning("a statistics dump has no results, and there is no accelerator to make any: only this CPU is checked")
    return _bench("cpu")


def streams_of(dumps: Dumps, files: Sequence[DumpFile]) -> Iterator[Stream]:
    for (root, rank), own in itertools.groupby(files, lambda file: (file.root, file.rank)):
        hello = Hello(uuid.uuid4().hex, root.as_uri()[-MAX_TEXT:], rank=rank, host=root.name)
        yield Stream(str(root), itertools.chain.from_iterable(_frames(dumps, hello, list(own))))


def _frames(dumps: Dumps, hello: Hello, files: list[DumpFile]) -> Iterator[list[Bytes]]:
    def frame(sequence: int, body: list[Bytes]) -> list[Bytes]:
        return [frame_header(Label(sequence), body), *body]

    yield frame(0, [encode_message(hello)])
    sent = 0
    for file in files:
        before = sent
        try:
            for sent, call in enumerate(dumps.calls_in(file), before + 1):
                yield frame(sent, encode_call(call, sent))
            if sent == before:
                raise FormatError(f"{file.path} has no API's call; dump at `level` L1 or mix")
        except FormatError as error:
            dumps.intact = False
            log.warning("%s", error)
    steps = len({file.step for file in files})
    yield frame(sent + 1, [encode_message(Goodbye(Tally(sent=sent, steps=steps, watched_steps=steps)), sent + 1)])

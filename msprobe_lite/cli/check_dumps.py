"""Turns mindstudio-probe's dumps into the streams that a recording would hold."""

import contextlib
import itertools
import uuid
from collections.abc import Iterator, Sequence

from msprobe_lite.capture.devices import describe
from msprobe_lite.cli.devices import open_device
from msprobe_lite.compare.policy import left_out, names_operator
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.records.body import Bytes, FormatError
from msprobe_lite.records.bounds import MAX_TEXT
from msprobe_lite.records.call import Call
from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.messages import Goodbye, Hello, encode_message
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Status
from msprobe_lite.records.summary import Tally
from msprobe_lite.service.offline import Stream
from msprobe_lite.transport.frames import Label, frame_header
from msprobe_lite.upstream.drawing import Bench
from msprobe_lite.upstream.dump_files import DumpFile
from msprobe_lite.upstream.dumps import Dumps
from msprobe_lite.util.text import counted

_MOST_NAMED = 3
_DEFAULT_POLICY = Policy()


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
    return _bench("cpu")


def streams_of(dumps: Dumps, files: Sequence[DumpFile], policy: Policy = _DEFAULT_POLICY) -> Iterator[Stream]:
    for (root, rank), own in itertools.groupby(files, lambda file: (file.root, file.rank)):
        hello = Hello(uuid.uuid4().hex, root.as_uri()[-MAX_TEXT:], rank=rank, host=root.name)
        yield Stream(str(root), itertools.chain.from_iterable(_frames(dumps, hello, list(own), policy)))


def _frames(dumps: Dumps, hello: Hello, files: list[DumpFile], policy: Policy) -> Iterator[list[Bytes]]:
    def frame(sequence: int, body: list[Bytes]) -> list[Bytes]:
        return [frame_header(Label(sequence), body), *body]

    yield frame(0, [encode_message(hello)])
    sent, damaged_before, undecided = 0, len(dumps.damage), []
    for file in files:
        before = sent
        try:
            for sent, call in enumerate(dumps.calls_in(file), before + 1):
                yield frame(sent, encode_call(call, sent))
                undecided += [f"{call.origin.source}.{call.origin.phase}"] * _is_undecided(call, policy)
            if sent == before:
                raise FormatError(f"{file.path} has no API's call; dump at `level` L1 or mix")
        except FormatError as error:
            dumps.damage.append(str(error))
    damage = dumps.damage[damaged_before:]
    problems = [problem[:MAX_TEXT] for problem in damage[:_MOST_NAMED]]
    if len(damage) > _MOST_NAMED:
        problems.append(
            f"{counted(len(damage) - _MOST_NAMED, 'more dump')} of rank {hello.rank} could not be read whole"
        )
    if undecided:
        problems.append(
            f"statistics cannot explain the NaN or infinity in {counted(len(undecided), 'call')} of rank {hello.rank}, "
            f"first in {undecided[0]}; dump again with the task `tensor`"
        )
    steps = len({file.step for file in files})
    tally = Tally(sent=sent, steps=steps, watched_steps=steps, scope=dumps.scope, problems=tuple(problems))
    yield frame(sent + 1, [encode_message(Goodbye(tally), sent + 1)])


def _is_undecided(call: Call, policy: Policy) -> bool:
    """Whether the call recorded a NaN or an infinity that may be the kernel's, and the config does not accept that."""
    if call.verdict is None or call.verdict.status is not Status.WARNING or left_out(call, policy.scope):
        return False
    dtype = call.verdict.outputs[0].dtype
    issues = (issue for issue in policy.known_issues if not issue.module and dtype in (issue.dtype or (dtype,)))
    return not any(names_operator(issue, call.op) for issue in issues)

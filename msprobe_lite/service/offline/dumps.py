"""Turns mindstudio-probe's dumps into the streams of frames that a recording would hold."""

import contextlib
import itertools
import uuid
from collections.abc import Iterator, Sequence

from msprobe_lite.capture.devices import describe, open_device
from msprobe_lite.compare.policy import matches_operator, skip_if_out_of_scope
from msprobe_lite.errors import FormatError, MsprobeError
from msprobe_lite.records.call import Call
from msprobe_lite.records.codec.call import encode_call
from msprobe_lite.records.codec.control import Goodbye, Hello, encode_message
from msprobe_lite.records.codec.envelope import Bytes
from msprobe_lite.records.codec.limits import MAX_STRING_LENGTH
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Status
from msprobe_lite.records.tally import Tally
from msprobe_lite.service.offline.streams import InputStream
from msprobe_lite.transport.frames import FrameId, frame_header
from msprobe_lite.upstream.dumps.calls import DumpReader
from msprobe_lite.upstream.dumps.files import DumpFile
from msprobe_lite.upstream.dumps.synthesize import DumpRunner
from msprobe_lite.util.text import pluralize

# The report names this many unreadable dumps of a rank, and counts the others.
_MAX_LISTED_ERRORS = 3


def open_dumps(device_name: str | None) -> DumpReader:
    """Return a reader that reruns calls on that device. A named device is tried now, the default when first needed."""
    runner = _open_runner(device_name) if device_name else None
    return DumpReader(lambda: runner or _open_default_runner())


def dump_streams(reader: DumpReader, files: Sequence[DumpFile], policy: Policy) -> Iterator[InputStream]:
    """Yield a stream for each rank of each dump. The ranks of one dump form one run."""
    for (root, rank), rank_files in itertools.groupby(files, lambda file: (file.root, file.rank)):
        hello = Hello(uuid.uuid4().hex, root.as_uri()[-MAX_STRING_LENGTH:], rank=rank, host=root.name)
        yield InputStream(str(root), _encode_rank(reader, hello, list(rank_files), policy))


def _open_runner(device_name: str) -> DumpRunner:
    device = open_device(device_name, "give --device another")
    return DumpRunner(device, describe(device))


def _open_default_runner() -> DumpRunner:
    for device_name in ("npu", "cuda"):
        with contextlib.suppress(MsprobeError):
            return _open_runner(device_name)
    return _open_runner("cpu")


def _encode_rank(reader: DumpReader, hello: Hello, files: list[DumpFile], policy: Policy) -> Iterator[Bytes]:
    """Yield the bytes that the rank would have sent as our client: a hello, its calls and a goodbye."""
    yield from _frame(0, [encode_message(hello)])
    sent, earlier_errors, unexplained = 0, len(reader.damage), []
    for file in files:
        sent_before = sent
        try:
            for sent, call in enumerate(reader.read_calls(file), sent_before + 1):
                yield from _frame(sent, encode_call(call, sent))
                if _has_unexplained_non_finite(call, policy):
                    unexplained.append(f"{call.origin.source}.{call.origin.phase}")
            if sent == sent_before:
                raise FormatError(f"{file.path} has no API's call; dump at `level` L1 or mix")
        except FormatError as error:
            reader.damage.append(str(error))
    problems = _describe_problems(hello.rank, reader.damage[earlier_errors:], unexplained)
    steps = len({file.step for file in files})
    tally = Tally(sent=sent, steps=steps, watched_steps=steps, scope=reader.scope, problems=problems)
    yield from _frame(sent + 1, [encode_message(Goodbye(tally), sent + 1)])


def _frame(sequence: int, body: list[Bytes]) -> list[Bytes]:
    return [frame_header(FrameId(sequence), body), *body]


def _describe_problems(rank: int, read_errors: list[str], unexplained_calls: list[str]) -> tuple[str, ...]:
    """Return a sentence for each thing that makes the rank's check incomplete."""
    problems = [error[:MAX_STRING_LENGTH] for error in read_errors[:_MAX_LISTED_ERRORS]]
    if unlisted := len(read_errors[_MAX_LISTED_ERRORS:]):
        problems.append(f"{pluralize(unlisted, 'more dump')} of rank {rank} could not be read whole")
    if unexplained_calls:
        problems.append(
            f"statistics cannot explain the NaN or infinity in {pluralize(len(unexplained_calls), 'call')} "
            f"of rank {rank}, first in {unexplained_calls[0]}; dump again with the task `tensor`"
        )
    return tuple(problems)


def _has_unexplained_non_finite(call: Call, policy: Policy) -> bool:
    """Return whether the call recorded a NaN or an infinity that may be the kernel's fault, and is no known issue."""
    if call.verdict is None or call.verdict.status is not Status.WARNING or skip_if_out_of_scope(call, policy.scope):
        return False
    dtype = call.verdict.outputs[0].dtype
    issues = (issue for issue in policy.known_issues if not issue.module and dtype in (issue.dtype or (dtype,)))
    return not any(matches_operator(issue, call.op) for issue in issues)

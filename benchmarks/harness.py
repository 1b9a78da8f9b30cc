"""What the benchmarks share: capturing calls, damaging them, and the two checkers that we compare ourselves with."""

import contextlib
import gzip
import struct
import warnings
from dataclasses import replace

import torch

from msprobe_lite.capture import sampling
from msprobe_lite.capture.selection import Selection
from msprobe_lite.capture.watcher import Watcher
from msprobe_lite.compare import check
from msprobe_lite.compare.outputs import outputs_of
from msprobe_lite.compare.replay import Replay
from msprobe_lite.operators.kinds import is_random
from msprobe_lite.records.call import Snapshot, leaves, map_leaves
from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.result import Status


class Calls(list):
    suspects = {}  # noqa: RUF012 (never written)
    send = list.append

    def has_room(self, nbytes):
        return True


@contextlib.contextmanager
def watching(models, selection, send_values=None):
    calls = Calls()
    watcher = Watcher(models, selection, calls, lambda: None, send_values)
    watcher.start()
    try:
        yield calls
    finally:
        watcher.stop(same_block_as_start=True)
        watcher.finish()


@contextlib.contextmanager
def capturing(*models, everything=False, step_bytes=2**40):
    """Without `everything`, the first call of each signature."""
    share, sampling.REPEAT_SHARE = sampling.REPEAT_SHARE, 0
    try:
        with watching(models, Selection(everything, steps=range(10**6), step_bytes=step_bytes)) as calls:
            yield calls
    finally:
        sampling.REPEAT_SHARE = share


def start_worker(threads=1):
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def verdicts(call, judge):
    """Our result, and whether each of the three checkers calls it wrong. None where one has no opinion."""
    result = check(call, judge)
    standards = [output.standard.passed for output in result.outputs if output.standard]
    wrong = {
        "ours": None if result.status is Status.SKIP else result.status is Status.ERROR,
        "assert_close": _assert_close_fails(call, judge),
        "upstream": not all(standards) if standards else None,
    }
    return result, wrong


def _assert_close_fails(call, judge):
    """With its default tolerances, against the judge's result in the call's own dtypes."""
    if call.pieces:
        return None
    try:
        replay = Replay(call, torch.device(judge))
        if is_random(call.op, replay.arguments):
            return None
        pairs = [(output, replay.value(replay.peer, output.label)) for output in outputs_of(replay, replay.peer)]
        for output, peer in pairs:
            if isinstance(output.got, torch.Tensor):
                kept = ... if output.free is None else ~output.free
                torch.testing.assert_close(output.got[kept], peer.to(output.got.dtype)[kept], equal_nan=True)
    except AssertionError:
        return True
    except Exception:
        return None
    return False


def _one_element(values, generator):
    # Over the values that count: a mask's -3e38 would make any change enormous.
    ordinary = values[values.abs() < 1e30].double()
    position = int(torch.randint(values.numel(), (), generator=generator))
    values.view(-1)[position] += ordinary.square().mean().sqrt().nan_to_num(0) / 2


def _last_row(values, _generator):
    (values.view(-1, values.shape[-1]) if values.dim() > 1 else values.view(-1))[-1] = 0


DAMAGES = {
    "one element off by half the rms": _one_element,
    "all scaled by 1.02": lambda values, _: values.mul_(1.02),
    "the last row zeroed": _last_row,
    "fp32 rounded through fp16": lambda values, _: values.copy_(values.half()) if values.dtype == torch.float32 else 0,
}


def damaged(call, damage, generator):
    """The call with its main floating output damaged. None if it has none, or the damage changes no value."""
    outputs = [value for _, value in leaves([call.result, list(call.changed.values())]) if isinstance(value, Snapshot)]
    old = next((output for output in outputs if output.dtype.is_floating_point and output.nbytes), None)
    if old is None:
        return None
    values = old.values.clone()
    DAMAGES[damage](values, generator)
    if torch.equal(values.double().nan_to_num(), old.values.double().nan_to_num()):
        return None
    new = replace(old, values=values)
    result, changed = map_leaves(lambda value: new if value is old else value, [call.result, call.changed])
    changed |= {label: new for label, value in leaves(call.arguments) if value is old}
    return replace(call, result=result, changed=changed)


def body_of(call):
    return b"".join(encode_call(call, 1))


def save_bodies(path, bodies, limit):
    """Smallest first, up to `limit` bytes: each is its length, then its bytes."""
    with gzip.GzipFile(path, "wb", mtime=0) as file:
        for body in sorted(bodies, key=len):
            if file.fileobj.tell() + len(body) > limit:
                break
            file.write(struct.pack(">I", len(body)) + body)


def share(count, total):
    return f"{count:,} of {total:,} ({count / max(total, 1):.2%})"

"""What the benchmarks share: capturing calls, damaging them, and the two checkers that we compare ourselves with."""

import contextlib
import gzip
import struct
import warnings
from dataclasses import replace

import torch

from msprobe_lite.capture.controller import CaptureController
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.compare.checking import check
from msprobe_lite.compare.outputs import outputs_of
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.call import TensorSnapshot
from msprobe_lite.records.codec.call import encode_call
from msprobe_lite.records.result import Status
from msprobe_lite.records.tree import leaves, map_leaves


class Calls(list):
    suspects = {}  # noqa: RUF012 (never written)
    backlog = 0
    send = list.append

    def has_room(self, nbytes):
        return True


@contextlib.contextmanager
def captured(models, options, send_values=None):
    calls = Calls()
    controller = CaptureController(models, options, calls, lambda: None, send_values)
    controller.start()
    try:
        yield calls
    finally:
        controller.stop()
        controller.finish()


@contextlib.contextmanager
def capturing(*models, sample_all=False, step_bytes=2**40):
    """Capture the first call of each signature, or with `sample_all` every call."""
    options = CaptureOptions(sample_all, steps=range(10**6), step_bytes=step_bytes, repeat_share=0)
    with captured(models, options) as calls:
        yield calls


def start_worker(threads=1):
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def verdicts(call, check_on):
    """Our result, and whether each of the three checkers calls it wrong. None where one has no opinion."""
    result = check(call, check_on)
    standards = [output.standard.passed for output in result.outputs if output.standard]
    wrong = {
        "ours": None if result.status is Status.SKIP else result.status is Status.ERROR,
        "assert_close": _assert_close_fails(call, check_on),
        "upstream": not all(standards) if standards else None,
    }
    return result, wrong


def _assert_close_fails(call, check_on):
    """With its default tolerances, against the checking device's result in the call's own dtypes."""
    if call.slices:
        return None
    try:
        replay = Replay(call, torch.device(check_on))
        if lookup(call.op).is_random(replay.arguments):
            return None
        pairs = [(output, replay.value(replay.peer, output.label)) for output in outputs_of(replay, replay.peer)]
        for output, peer in pairs:
            if isinstance(output.got, torch.Tensor):
                kept = ... if output.ignored is None else ~output.ignored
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
    outputs = [
        value for _, value in leaves([call.result, list(call.mutated.values())]) if isinstance(value, TensorSnapshot)
    ]
    old = next((output for output in outputs if output.dtype.is_floating_point and output.nbytes), None)
    if old is None:
        return None
    values = old.values.clone()
    DAMAGES[damage](values, generator)
    if torch.equal(values.double().nan_to_num(), old.values.double().nan_to_num()):
        return None
    new = replace(old, values=values)
    result, changed = map_leaves(lambda value: new if value is old else value, [call.result, call.mutated])
    changed |= {label: new for label, value in leaves(call.arguments) if value is old}
    return replace(call, result=result, mutated=changed)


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

"""A call that would need too much memory is skipped."""

import sys
from dataclasses import replace

import psutil
import pytest
import torch
from helpers.calls import call_of
from helpers.clients import worker_of
from helpers.processes import run

from msprobe_lite.compare.checking import check
from msprobe_lite.compare.replay.size_limit import size_limit_exceeded
from msprobe_lite.records.call import Call, TensorSnapshot
from msprobe_lite.records.codec.call import encode_call
from msprobe_lite.records.result import Status


def zeros(*shape, dtype=torch.float32):
    values = torch.zeros(shape, dtype=dtype)
    return TensorSnapshot(values, shape, values.stride())


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("zeros.default", {"size": [1 << 20, 1 << 20]}),
        ("randn.default", {"size": [1 << 40]}),
        ("arange.start_step", {"start": 0, "end": 1, "step": 2.0**-40}),
        ("new_ones.default", {"self": zeros(1), "size": [1 << 40]}),
        ("repeat.default", {"self": zeros(1 << 10), "repeats": [1 << 30]}),
        ("mm.default", {"self": zeros(1 << 20, 0), "mat2": zeros(0, 1 << 20)}),
        ("add.Tensor", {"self": zeros(1 << 20, 1), "other": zeros(1 << 20)}),
        ("diag_embed.default", {"self": zeros(1 << 20)}),
        ("constant_pad_nd.default", {"self": zeros(1, 1), "pad": [0, (1 << 20) - 1] * 2}),
        ("sum.default", {"self": TensorSnapshot(torch.zeros(1), (1 << 40,), (0,))}),
    ],
)
def test_a_small_call_that_describes_a_huge_tensor_is_not_replayed(op, arguments):
    result = check(Call(f"aten.{op}", arguments=arguments))
    assert result.status is Status.SKIP
    assert f"{1 << 40:,} elements; the limit" in result.message


def test_a_result_may_be_as_large_as_the_one_that_was_sent():
    call = Call("aten.zeros.default", arguments={"size": [1 << 28]})
    assert size_limit_exceeded(call)
    unwritten = torch.empty(1 << 28, dtype=torch.bool)
    assert not size_limit_exceeded(replace(call, result=TensorSnapshot(unwritten, (1 << 28,), (1,))))


def test_a_size_that_depends_on_values_is_stopped_by_the_memory_cap(tmp_path, server):
    repeats = TensorSnapshot(torch.tensor([1 << 27]), (1,), (1,))
    call = Call("aten.repeat_interleave.Tensor", arguments={"repeats": repeats}, result=zeros(1, dtype=torch.int64))
    for name, each in {"huge": call, "small": call_of(torch.neg, torch.rand(3))}.items():
        (tmp_path / name).write_bytes(b"".join(encode_call(each, 1)))
    program = """
from msprobe_lite.compare.checking import check
from msprobe_lite.records.codec.call import decode_call
from msprobe_lite.util.memory import cap_memory
cap_memory(300 << 20)
for name in ("huge", "small"):
    result = check(decode_call(bytearray(open(name, "rb").read())))
    print(result.status.label, result.skip_cause.value)
"""
    lines = run(sys.executable, "-c", program, cwd=tmp_path).stdout.splitlines()
    assert lines == ["SKIP too large", "pass "]
    worker = worker_of(server)
    assert 0 < worker.rlimit(psutil.RLIMIT_DATA)[0] <= worker.memory_info().data + psutil.virtual_memory().total * 0.6

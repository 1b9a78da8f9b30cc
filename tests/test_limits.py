"""What a call may ask of a worker."""

import json
import sys
from dataclasses import replace

import psutil
import pytest
import torch
from clients import worker_of
from support import PROGRAMS, call_of, run

from msprobe_lite.compare import check
from msprobe_lite.compare.limits import excess_in
from msprobe_lite.operators import kinds, schemas
from msprobe_lite.records import call_codec
from msprobe_lite.records.body import FormatError
from msprobe_lite.records.bounds import MAX_TEXT, clipped
from msprobe_lite.records.call import Call, Piece, Snapshot, Whole
from msprobe_lite.records.call_codec import decode_call, encode_call
from msprobe_lite.records.origin import Origin
from msprobe_lite.records.result import OutputResult, Result, StandardResult, Status
from msprobe_lite.report.csv_files import details_rows, result_row

# Every text that a replayed operator takes chooses among its modes, or words an error. None is a path.
MODES = """
    padding assert_msg UPLO driver activation reduce algorithm rounding_mode equation norm approximate p ord mode
    indexing interpolation padding_side side pad_mode
"""
ACTORS = {"aten.manual_seed.default": ["seed"], "aten._print.default": ["output"], "aten.from_file.default": ["files"]}


def zeros(*shape, dtype=torch.float32):
    values = torch.zeros(shape, dtype=dtype)
    return Snapshot(values, shape, values.stride())


def test_no_operator_that_is_replayed_does_more_than_compute():
    done = run(sys.executable, PROGRAMS / "every_operator.py", *ACTORS, env={"TORCH_CPP_LOG_LEVEL": "ERROR"})
    effects = dict(map(json.loads, done.stdout.splitlines()))
    assert {op: changes for op, changes in effects.items() if changes} == ACTORS
    assert sum(changes is not None for changes in effects.values()) > 2000
    schemas_of = (schemas.find(op)._schema for op in effects.keys() - ACTORS)
    assert {each.name for schema in schemas_of for each in schema.arguments if "str" in str(each.type)} <= set(
        MODES.split()
    )


@pytest.mark.parametrize(
    "name",
    [
        "manual_seed",
        "_print",
        "from_file",
        "save",
        "_cufft_set_plan_cache_max_size",
        "_cufft_clear_plan_cache",
        "_backward",
        "set_data",
        "fbgemm_linear_fp16_weight",
        "_reshape_alias_copy",
        "_test_warn_in_autograd",
    ],
)
def test_an_operator_that_acts_on_the_server_is_not_replayed(name):
    assert not kinds.only_computes(schemas.find(f"aten.{name}.default"))
    assert check(Call(f"aten.{name}.default")).message == "only operators that compute are replayed"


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
        ("sum.default", {"self": Snapshot(torch.zeros(1), (1 << 40,), (0,))}),
    ],
)
def test_a_small_body_that_names_a_huge_tensor_is_not_replayed(op, arguments):
    result = check(Call(f"aten.{op}", arguments=arguments))
    assert result.status is Status.SKIP
    assert f"{1 << 40:,} elements; the limit" in result.message


def test_a_result_may_be_as_large_as_the_one_that_was_sent():
    call = Call("aten.zeros.default", arguments={"size": [1 << 28]})
    assert excess_in(call)
    unwritten = torch.empty(1 << 28, dtype=torch.bool)
    assert not excess_in(replace(call, result=Snapshot(unwritten, (1 << 28,), (1,))))


def test_a_size_that_only_the_values_tell_meets_the_memory_cap(tmp_path, server):
    repeats = Snapshot(torch.tensor([1 << 27]), (1,), (1,))
    call = Call("aten.repeat_interleave.Tensor", arguments={"repeats": repeats}, result=zeros(1, dtype=torch.int64))
    for name, each in {"huge": call, "small": call_of(torch.neg, torch.rand(3))}.items():
        (tmp_path / name).write_bytes(b"".join(encode_call(each, 1)))
    program = """
from msprobe_lite.service.judging import Policy, cap_memory, new_judge
judge = new_judge(Policy(), "cpu")
cap_memory(300 << 20)
for name in ("huge", "small"):
    result = judge(bytearray(open(name, "rb").read()))
    print(result.status.word, result.message)
"""
    lines = run(sys.executable, "-c", program, cwd=tmp_path).stdout.splitlines()
    assert lines == ["SKIP judging it needs more memory than the worker may have", "pass "]
    worker = worker_of(server)
    assert 0 < worker.rlimit(psutil.RLIMIT_DATA)[0] <= worker.memory_info().data + psutil.virtual_memory().total * 0.6


OP, PLACE = "aten.neg.default", Origin()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"result": [[[[[[[[[[1]]]]]]]]]]}, "nested too deeply"),
        ({"result": b"bytes"}, "does not know"),
        ({"result": [zeros(1) for _ in range(5)]}, "5 tensors"),
        ({"result": zeros(*[1] * 65)}, "length <= 64"),
        ({"pieces": (Piece({}, None, {}, {}, {}),) * 4097}, "4,097 pieces"),
        ({"pieces": (Piece({}, None, {}, {}, {"self": Whole("self", (1,) * 65, ())}),)}, "65 dimensions"),
        ({"verdict": Result(OP, Origin(rank=7), Status.PASS)}, "verdict of another"),
        ({"verdict": Result(OP, PLACE, Status.ERROR)}, "none of its outputs"),
        ({"verdict": Result(OP, PLACE, Status.PASS, "x" * 300_000)}, "bytes of verdict"),
    ],
)
def test_a_call_beyond_a_limit_is_not_decoded(monkeypatch, fields, words):
    monkeypatch.setattr(call_codec, "MAX_TENSORS", 4)
    with pytest.raises(FormatError, match=words):
        decode_call(bytearray(b"".join(encode_call(Call(OP, **fields), 1))))


def test_long_texts_are_cut_wherever_they_lie():
    def result(text):
        return Result(OP, Origin(module=text), Status.PASS, "short", (OutputResult(text, Status.PASS, "exact"),))

    assert clipped(result("x" * 9999)) == result("x" * (MAX_TEXT - 3) + "...")


@pytest.mark.parametrize("text", ["=1+1", "\0=1+1", "\n@x", " -1", "\t+1"])
def test_no_text_of_a_clients_own_verdict_becomes_a_formula(text):
    output = OutputResult(text, Status.ERROR, text, text, text, standard=StandardResult(text, True, {}, {}))
    result = Result(text, Origin(module=text, source=text), Status.ERROR, text, (output,))
    cells = [cell for row in (result_row(text, result), *details_rows(text, result)) for cell in row]
    assert {cell[0] for cell in cells if text[-2:] in cell} == {"'"}

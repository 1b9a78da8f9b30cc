"""A sliced capture reuses its plans, launches few kernels, and still sees every edge and every write."""

import random
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.capture.devices import CPU
from msprobe_lite.capture.snapshot.sliced import SlicedSnapshot, choose_slicers
from msprobe_lite.compare.checking import check
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import bind_arguments, call_by_name
from msprobe_lite.operators.slicing.plan import PerPosition, SlicePlan
from msprobe_lite.operators.slicing.slicer import slicers_for
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import Status

pytestmark = pytest.mark.all_torch_versions

aten = torch.ops.aten


def slicers(op, *args):
    return slicers_for(lookup(op).slicing, op, bind_arguments(op, args, {}))


def one_slice(op, *args, nbytes=4096, seed=0, run=None):
    arguments, rng = bind_arguments(op, args, {}), random.Random(seed)
    shares = choose_slicers(lookup(op).slicing, op, arguments, nbytes, 1 << 24, rng)
    snapshot = SlicedSnapshot(shares, arguments, 1 << 24, rng, CPU)
    snapshot.copy_outputs(run() if run else call_by_name(op, arguments))
    (only,) = snapshot.to_call(Call(str(op))).slices
    return only


def test_a_slicer_is_used_again_only_for_the_same_layouts_and_values():
    x = torch.ones(40, 40)
    (first,) = slicers(aten.sum.dim_IntList, x, [0])
    assert slicers(aten.sum.dim_IntList, x + 1, [0]) == [first]
    for other in ((x, [1]), (x.t(), [0]), (x[1:], [0]), (x.double(), [0])):
        assert slicers(aten.sum.dim_IntList, *other) != [first]


@pytest.mark.parametrize("reusable", [False, True])
def test_a_plan_with_functions_is_used_again_only_if_it_says_so_and_whatever_the_seed(reusable):
    def plans(args):
        yield SlicePlan({"self": ("row",)}, [("row",)], {"size": lambda context: 1}, reusable=reusable)

    rule, x = PerPosition(plans, lambda args: 2), torch.ones(9)
    first, same, other = (
        slicers_for(rule, aten.neg.default, {"self": x, "seed": torch.tensor(seed), "offset": seed}, position)
        for seed, position in ((1, 0), (2, 0), (1, 1))
    )
    assert first and (same == first, other == first) == (reusable, False)


def test_a_known_slicer_still_refuses_overlapping_and_freed_memory():
    memory, other = torch.ones(100), torch.ones(50)
    assert slicers(aten.add_.Tensor, memory[:50], other)
    assert not slicers(aten.add_.Tensor, memory[:50], memory[10:60])
    other.untyped_storage().resize_(0)
    assert not slicers(aten.add_.Tensor, memory[:50], other)


def test_known_slicers_keep_no_tensor_alive():
    x = torch.ones(300, 200)
    one_slice(aten.neg.default, x)
    storage = weakref.ref(x.untyped_storage())
    del x
    assert storage() is None


def test_tensors_of_one_layout_share_their_offsets_and_one_buffer():
    class Launches(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            launched.extend([] if op.is_view else [op.overloadpacket])
            return op(*args, **kwargs or {})

    x, y, launched = torch.randn(90, 80, 16), torch.randn(90, 80, 16), []
    total = x + y
    with Launches():
        one_slice(aten.add.Tensor, x, y, run=lambda: total)
    others = [op for op in launched if op not in (aten.index_select, aten.clone)]
    assert (launched.count(aten.index_select), others) == (5, [aten.mul, aten.add, aten.empty])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64, torch.bool])
@pytest.mark.parametrize("length", [50, 50_000])
def test_each_tensor_of_a_transfer_has_its_own_values_and_layout(dtype, length):
    condition = torch.rand(length, 7) < 0.5
    x, row = torch.randn(7, length).to(dtype).t(), torch.randn(1, 7).to(dtype).expand(length, 7)
    taken = one_slice(aten.where.self, condition, x, row, nbytes=length * 6)
    full = {"condition": condition, "self": x, "other": row, "result": torch.where(condition, x, row)}
    for name, snapshot in (taken.arguments | {"result": taken.result}).items():
        expected = full[name]
        for axis, index in taken.indices.items():
            expected = expected.index_select(int(axis[-1]), index.values)
        assert torch.equal(snapshot.tensor(), expected)
    assert (taken.arguments["self"].strides[0], taken.arguments["other"].strides[0], taken.mutated) == (1, 0, {})


def test_a_write_to_an_input_is_seen_even_if_its_version_stays():
    x, y = torch.ones(300, 200), torch.ones(300, 200)
    taken = one_slice(aten.add.Tensor, x, y, run=lambda: [x + y, y.data[-1].zero_()][0])
    assert list(taken.mutated) == ["other"]
    assert taken.arguments["other"].values.all() and not taken.mutated["other"].values[-1].any()


def test_a_result_that_is_a_written_argument_is_sent_once():
    taken = one_slice(aten.mul_.Tensor, torch.ones(300, 200), torch.tensor(2.0))
    assert taken.result is taken.mutated["self"]


def test_rows_that_exceed_the_budget_still_have_both_ends_and_rotate():
    x = torch.randn(100, 1000)
    visits = [one_slice(aten._log_softmax.default, x, 1, False, seed=seed) for seed in range(8)]
    rows = [taken.indices["axis0"].values.tolist() for taken in visits]
    assert {(first, last) for first, _, last in rows} == {(0, 99)}
    assert len({middle for _, middle, _ in rows}) > 4


@pytest.mark.parametrize(("gain", "status"), [(1, Status.PASS), (1.02, Status.ERROR)])
def test_a_small_slice_of_a_long_matmul_has_enough_elements_to_show_a_gain(gain, status):
    torch.manual_seed(0)
    left, right = torch.randn(80, 8192).bfloat16(), torch.randn(8192, 80).bfloat16()
    product = (gain * left.float() @ right.float()).bfloat16()
    taken = one_slice(aten.mm.default, left, right, nbytes=128 << 10, run=lambda: product)
    assert taken.result.shape == (13, 13)
    assert check(Call("aten.mm.default", arguments=taken.arguments, result=taken.result)).status is status


def test_a_slice_of_a_reduction_does_not_grow():
    assert one_slice(aten.sum.dim_IntList, torch.ones(500, 200), [1]).result.shape == (5,)

"""Tests the gather that copies a slice of a large tensor."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.capture.snapshot import outliers
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.slicing.gather import gather
from msprobe_lite.operators.slicing.plan import Blocks, SliceContext

pytestmark = pytest.mark.all_torch_versions


aten = torch.ops.aten


class Launches(TorchDispatchMode):
    """Records the operator and the first argument of each call that is not a view."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            self.calls.append((op.overloadpacket, args[0]))
        return op(*args, **kwargs or {})

    def sources(self, *ops):
        return [source for op, source in self.calls if op in ops]


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 24)), min_size=1, max_size=4), st.data())
def test_any_layout_gives_what_index_select_gives(dims, data):
    shape, strides = zip(*dims, strict=True)
    tensor = torch.arange(300.0).as_strided(shape, strides, 3)
    chosen = data.draw(st.sets(st.sampled_from(range(len(shape)))))
    indices = {
        dim: torch.tensor(data.draw(st.lists(st.integers(0, shape[dim] - 1), max_size=5))).long() for dim in chosen
    }
    expected = tensor
    for dim, index in indices.items():
        expected = expected.index_select(dim, index)
    assert torch.equal(gather(tensor, indices), expected)


def test_blocks_of_two_axes_stay_together():
    tensor = torch.arange(6 * 5 * 8).view(6, 5, 8)
    context = SliceContext({}, {"a": 3, "b": 2}, {"a": torch.tensor([2, 0]), "b": torch.tensor([1])})
    assert torch.equal(context.gather(tensor, (Blocks("a", 2), 5, Blocks("b", 4))), tensor[[4, 5, 0, 1], :, 4:])


@pytest.mark.parametrize(
    ("view", "dims", "most_launches"),
    [
        (lambda x: x, [2], 1),
        (lambda x: x[0].t(), [1], 1),
        (lambda x: x, [0, 1], 3),
        (lambda x: x[0].t(), [0, 1], 5),
        (lambda x: x[..., 10:20], [1], 6),
    ],
)
def test_it_reads_a_contiguous_view_of_the_memory_once(view, dims, most_launches):
    memory, index = torch.randn(2, 30, 40), torch.tensor([1, 0])
    tensor = view(memory)
    with Launches() as launches:
        gather(tensor, dict.fromkeys(dims, index))
    (source,) = launches.sources(aten.index_select, aten.index, aten.clone)
    assert source.is_contiguous() and source.data_ptr() == tensor.data_ptr()
    assert len(launches.calls) <= most_launches


def test_the_screens_gather_and_reduce_no_strided_tensor():
    left, right, bias = torch.randn(50, 600).t(), torch.randn(50, 70), torch.randn(70)
    output = torch.addmm(bias, left, right)
    (operands,) = lookup("aten.addmm.default").matmul_operands({"self": bias, "mat1": left, "mat2": right})
    output[123, 45] = 1e6
    with Launches() as launches:
        product, extreme = outliers.find_matmul_outliers(output, operands), outliers.find_extreme(output.t())
    assert (product[0][0], product[1][0], extreme[1][0], extreme[0][0]) == (123, 45, 123, 45)
    assert all(source.is_contiguous() for source in launches.sources(aten.index_select, aten.amax, aten.amin))

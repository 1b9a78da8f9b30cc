"""Defines the pybind kernels that MindSpeed builds at their first use. Most have a twin in torch_npu."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.moe import weight_gradients
from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define
from msprobe_lite.operators.definitions import attention  # noqa: F401 (these are defined like two of its operators)
from msprobe_lite.operators.definitions.extensions.calls import KernelCall, describes
from msprobe_lite.operators.definitions.moe import grouped_matmul  # noqa: F401
from msprobe_lite.operators.npu.behavior import NpuBehavior
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.rules import matmul

_ROTARY_MODES = {0: "half", 1: "interleave"}
# The values of `group_type` by which the groups divide the rows, and the inner dimension.
_BY_ROWS, _BY_INNER = 0, 2
_ONE_OUTPUT = 3

# Either the groups' ends, or their sizes.
_GroupList = Tensor | Sequence[int]


def _rotary_samples(make: SampleMaker, tensors: int) -> Samples:
    tokens, batch, heads = make.sizes(3)
    for mode in _ROTARY_MODES.values():
        tables = [make.tensor(tokens, 1, 1, 16).requires_grad_(tensors > 1) for _ in range(2)]
        yield Sample(*(make.tensor(tokens, batch, heads, 16) for _ in range(tensors)), *tables, mode)


def _grouped_samples(make: SampleMaker) -> Samples:
    sizes, (inner, columns) = torch.tensor([3, 0, 5, 2]), make.sizes(2, 4, 8)
    x, weight = make.contiguous(10, inner), make.contiguous(4, inner, columns)
    yield Sample([x], [weight], None, sizes.cumsum(0), _ONE_OUTPUT, _BY_ROWS, 0)
    yield Sample([x], [weight], None, sizes, _ONE_OUTPUT, _BY_ROWS, 1)
    yield Sample([x.mT], [make.contiguous(10, columns)], None, sizes, _ONE_OUTPUT, _BY_INNER, 1)


def _matmul_add_samples(make: SampleMaker) -> Samples:
    tokens, rows, columns = make.sizes(3, 3, 8)
    yield Sample(make.contiguous(tokens, rows), make.contiguous(tokens, columns), make.contiguous(rows, columns))


def _grouped_matmul_add_samples(make: SampleMaker) -> Samples:
    rows, columns = make.sizes(2, 3, 8)
    ends = torch.tensor([3, 3, 8, 10])
    yield Sample(make.contiguous(10, rows), make.contiguous(10, columns), ends, make.contiguous(4, rows, columns))


define(
    "extension::npu_rotary_position_embedding",
    schema='(Tensor input, Tensor r1, Tensor r2, str rotary_mode="half") -> Tensor',
    like="npu::npu_rotary_mul",
    npu=NpuBehavior(),
    sample_inputs=partial(_rotary_samples, tensors=1),
)
define(
    "extension::npu_rotary_position_embedding_backward",
    schema='(Tensor grad, Tensor input, Tensor r1, Tensor r2, str rotary_mode="half") -> (Tensor, Tensor, Tensor)',
    like="npu::npu_rotary_mul_backward",
    sample_inputs=partial(_rotary_samples, tensors=2),
)
for _name in ("npu_gmm", "npu_gmm_backward", "npu_gmm_backward_fusion"):
    define(
        f"extension::{_name}",
        schema="(Tensor[] x, Tensor[] weight, Tensor[]? bias=None, Tensor? group_list=None, int? split_item=0, "
        "int? group_type=None, int? group_list_type=0) -> Tensor[]",
        like="npu::npu_grouped_matmul",
        sample_inputs=_grouped_samples,
    )
define(
    "extension::npu_matmul_add_fp32",
    schema="(Tensor x, Tensor weight, Tensor(a!) total) -> ()",
    error=error_model.MATMUL,
    reference=Reference(weight_gradients.matmul_add, writes={"total"}),
    slicing=matmul.added_to_total,
    sample_inputs=_matmul_add_samples,
)
define(
    "extension::npu_groupmatmul_add_fp32",
    schema="(Tensor x, Tensor weight, Tensor group_list, Tensor(a!) total) -> ()",
    error=error_model.MATMUL,
    reference=Reference(weight_gradients.grouped_matmul_add, writes={"total"}),
    slicing=matmul.added_to_total,
    sample_inputs=_grouped_matmul_add_samples,
)


@describes("npu_rotary_position_embedding")
def _rotary(x: Tensor, cos: Tensor, sin: Tensor, mode: int = 0) -> list[KernelCall]:
    if mode not in _ROTARY_MODES:
        raise ValueError(mode)
    tables = {"r1": cos, "r2": sin, "rotary_mode": _ROTARY_MODES[mode]}
    # Only the tables' gradients need `x`, and the kernel does not keep it alive otherwise.
    kept = x if cos.requires_grad or sin.requires_grad else None

    def backward(gradients: Sequence[Tensor]) -> KernelCall:
        arguments = {"grad": gradients[0], "input": gradients[0] if kept is None else kept} | tables
        return KernelCall("npu_rotary_position_embedding_backward", arguments, lambda results: tuple(results[:3]))

    return [KernelCall("npu_rotary_position_embedding", {"input": x} | tables, backward=backward)]


@describes("npu_gmm")
def _gmm(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor],
    group_list: _GroupList | None,
    group_type: int | None,
    group_list_type: int | None = 0,
) -> list[KernelCall]:
    arguments = _grouped(x, weight, group_list, group_type, group_list_type) | {"bias": list(bias) or None}
    return [KernelCall("npu_gmm", arguments)]


@describes("npu_gmm_backward")
def _gmm_backward(
    grad: list[Tensor], x: list[Tensor], weight: list[Tensor], group_list: _GroupList, group_list_type: int | None = 0
) -> list[KernelCall]:
    (of_x,) = _gmm_backward_fusion(grad, weight, group_list, group_list_type)
    of_weight = _grouped([each.mT for each in x], grad, group_list, _BY_INNER, group_list_type)
    return [
        of_x._replace(name="npu_gmm_backward"),
        KernelCall("npu_gmm_backward", of_weight, lambda results: results[1]),
    ]


@describes("npu_gmm_backward_fusion")
def _gmm_backward_fusion(
    grad: list[Tensor], weight: list[Tensor], group_list: _GroupList, group_list_type: int | None = 0
) -> list[KernelCall]:
    of_x = _grouped(grad, [each.mT for each in weight], group_list, _BY_ROWS, group_list_type)
    return [KernelCall("npu_gmm_backward_fusion", of_x, lambda results: results[0])]


@describes("npu_matmul_add_fp32")
def _matmul_add(x: Tensor, weight: Tensor, C: Tensor) -> list[KernelCall]:
    return [KernelCall("npu_matmul_add_fp32", {"x": x, "weight": weight, "total": C})]


@describes("npu_groupmatmul_add_fp32")
def _grouped_matmul_add(x: Tensor, weight: Tensor, group_list: Tensor, grad: Tensor) -> list[KernelCall]:
    # The experts' weights may be stored in one matrix. Their memory is what counts.
    total = grad.view(len(group_list), x.shape[-1], weight.shape[-1])
    return [
        KernelCall("npu_groupmatmul_add_fp32", {"x": x, "weight": weight, "group_list": group_list, "total": total})
    ]


def _grouped(
    x: list[Tensor], weight: list[Tensor], group_list: _GroupList | None, group_type: int | None, list_type: int | None
) -> dict[str, Any]:
    """Return the arguments with which `npu_grouped_matmul` computes the same."""
    (left,), (right,) = x, weight
    if group_list is not None and not isinstance(group_list, Tensor):
        # This form of the kernel always reads the list as the groups' ends.
        group_list, list_type = torch.tensor(group_list, device="cpu").to(left.device, non_blocking=True), 0
    groups = {"group_list": group_list, "group_type": group_type, "group_list_type": list_type or 0}
    return {"x": [left], "weight": [right], "split_item": _ONE_OUTPUT} | groups

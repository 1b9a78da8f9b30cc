"""Judges the gradients in a dump.

Upstream hooks the autograd node of an API's first output. That is the API's whole backward only if it has one node, and
which nodes it has depends on the device. So the gradients are read in two ways, and judged wherever their shapes fit.
"""

import contextlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions import Partly
from msprobe_lite.compare.replay import CannotJudge
from msprobe_lite.compare.ties import chooses_among_equals
from msprobe_lite.operators.names import families, family
from msprobe_lite.records.call import Snapshot
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Result, Status
from msprobe_lite.upstream.apis import Function
from msprobe_lite.upstream.calls import ApiCall
from msprobe_lite.upstream.tracing import Trace, called
from msprobe_lite.upstream.wholes import Recompute, judge_against

_PARTIAL = "the dump has only the gradients of its last autograd node, which are not those of its arguments"
_GIVE_VECTORS = families("_linalg_svd _linalg_eigh linalg_eig")


def judge_gradients(function: Function, api: ApiCall, trace: Trace | None, policy: Policy) -> Result:
    """There is no trace of a fused operator, whose `function` is its reference."""
    if not (got := [each for each in api.results if each is not None]):
        raise CannotJudge("it produced no gradient")
    # Where that node only undoes a reshape, its being right says nothing of the API.
    ends_in_view = trace is not None and not trace.is_exact and any(each._is_view() for each in trace.results[:1])
    results = []
    for of_node in (True, False) if trace and not (ends_in_view or api.of_arguments) else (False,):
        recompute = partial(_gradients, function, api, trace.written if trace else set(), of_node)
        if _shapes_from(recompute, api) == [each.shape for each in got]:
            results.append(judge_against(api, recompute, got, policy))
            if results[-1].status is Status.PASS:
                return results[-1]
    # A view that is written in place gets a node of its own, behind that of the write.
    may_have_many = trace is not None and len(trace.ops) + trace.views + len(trace.written) > 1
    if not results or (may_have_many and not api.of_arguments and _is_passed_on(api, got[0])):
        raise CannotJudge(_PARTIAL)
    best = min(results, key=lambda result: (result.status is Status.SKIP, result.status))
    if best.status is Status.ERROR and trace and any(map(chooses_among_equals, trace.ops)) and _has_ties(api):
        raise CannotJudge("its input has equal elements, and the dump does not say which of them the device chose")
    if best.status is Status.ERROR and trace and _rests_on_vectors(trace):
        raise CannotJudge("the signs of its vectors are free, and the dump does not say which the device chose")
    return best


def _rests_on_vectors(trace: Trace) -> bool:
    """Whether a gradient comes in for singular vectors or eigenvectors."""
    if len(trace.results) == 1 or _GIVE_VECTORS.isdisjoint(map(family, trace.ops)):
        return False
    dimensions = len(trace.api.tensors[0].shape)
    return any(len(each.shape) == dimensions and each.values.any() for each in trace.api.gradients or () if each)


def _shapes_from(recompute: Recompute, api: ApiCall) -> list[tuple[int, ...]] | None:
    recorded = [*api.tensors, *filter(None, api.gradients or ())]
    with contextlib.suppress(RuntimeError, LookupError, TypeError):
        tensors = {each: each.tensor().to(_single(each.dtype), copy=True) for each in recorded}
        return [tuple(gradient.shape) for gradient in recompute(tensors)]
    return None


def _single(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


def _gradients(
    function: Function, api: ApiCall, written: set[Snapshot], of_node: bool, tensors: dict[Snapshot, Tensor]
) -> list[Tensor]:
    """Those of the first output's node, or else those of the arguments."""
    leaves = [tensors[each].requires_grad_() for each in api.tensors if each.requires_grad]
    incoming = {place: tensors[each] for place, each in enumerate(api.gradients or ()) if each}
    of_last_node: list[Any] = []
    with torch.enable_grad():
        tensors = tensors | {each: tensors[each].clone() for each in written}
        outputs = [
            each.value if isinstance(each, Partly) else each for each in called(function, api, tensors.__getitem__)
        ]
        outputs = [each for each in outputs if isinstance(each, Tensor)]
        if (node := outputs[0].grad_fn) is None:
            raise LookupError("it has no node of its own")
        outputs = [each for each in outputs if each.grad_fn is node and each.output_nr in incoming]
        seeds = [incoming.pop(each.output_nr).to(each.dtype) for each in outputs]
        if any(unused.any() for unused in incoming.values()):
            raise LookupError("the device's node has other outputs")
        node.register_hook(lambda produced, _: of_last_node.extend(produced))
        of_arguments = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
    return [each.detach() for each in (of_last_node if of_node else of_arguments) if each is not None]


def _is_passed_on(api: ApiCall, gradient: Snapshot) -> bool:
    """As it came, or in another order."""
    own, *given = (
        each.tensor().to(gradient.dtype).double().flatten().msort()
        for each in [gradient, *(api.gradients or ())]
        if each
    )
    return any(torch.equal(own, each) for each in given)


def _has_ties(api: ApiCall) -> bool:
    values = api.tensors[0].tensor()
    return len(values.double().unique()) < values.numel()

"""Checks the gradients in a dump.

Upstream hooks the autograd node of an API's first output. That node is the whole backward only if the API has no other,
which depends on the device. So the gradients are compared with those of that node and with those of the arguments,
wherever the shapes fit.
"""

import contextlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import PartialOutput
from msprobe_lite.errors import CannotCheck
from msprobe_lite.operators.output_rules import FactorForm
from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.call import TensorSnapshot
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Result, Status
from msprobe_lite.upstream.api.as_function import Recompute, check_against
from msprobe_lite.upstream.api.call import ApiCall
from msprobe_lite.upstream.api.resolve import Function
from msprobe_lite.upstream.api.trace import ApiTrace, call_api

_PARTIAL = "the dump has only the gradients of its last autograd node, which are not those of its arguments"
_RETURN_VECTORS = (FactorForm.SVD, FactorForm.EIGH, FactorForm.EIG)


def check_gradients(function: Function, api: ApiCall, trace: ApiTrace | None, policy: Policy) -> Result:
    """Return the verdict on the gradients of a dumped backward call.

    For a fused operator, `function` is its reference and `trace` is None.
    """
    if not (got := [each for each in api.results if each is not None]):
        raise CannotCheck("it produced no gradient")
    # If the last node only undoes a reshape, a correct gradient there says nothing about the API.
    ends_in_view = trace is not None and not trace.is_exact and any(each._is_view() for each in trace.results[:1])
    results = []
    for of_node in (True, False) if trace and not (ends_in_view or api.has_argument_gradients) else (False,):
        recompute = partial(_gradients, function, api, trace.written if trace else set(), of_node)
        if _shapes_from(recompute, api) == [each.shape for each in got]:
            results.append(check_against(api, recompute, got, policy))
            if results[-1].status is Status.PASS:
                return results[-1]
    # A view that is written in place gets a node of its own, behind that of the write.
    may_have_many = trace is not None and len(trace.ops) + trace.views + len(trace.written) > 1
    if not results or (may_have_many and not api.has_argument_gradients and _is_permuted_input(api, got[0])):
        raise CannotCheck(_PARTIAL)
    best = min(results, key=lambda result: (result.status is Status.SKIP, result.status))
    if best.status is Status.ERROR and trace and _selects_elements(trace) and _has_ties(api):
        raise CannotCheck("its input has equal elements, and the dump does not say which of them the device chose")
    if best.status is Status.ERROR and trace and _has_vector_gradient(trace):
        raise CannotCheck("the signs of its vectors are arbitrary, and the dump does not say which the device chose")
    return best


def _selects_elements(trace: ApiTrace) -> bool:
    """Return whether an operator returns values with their indices, and so may choose among equal elements."""
    return any(ties.output == 1 for op in trace.ops if (ties := lookup(op).ties))


def _has_vector_gradient(trace: ApiTrace) -> bool:
    """Return whether singular vectors or eigenvectors receive a gradient."""
    factorizations = filter(None, (lookup(op).factorization for op in trace.ops))
    if len(trace.results) == 1 or not any(each.form in _RETURN_VECTORS for each in factorizations):
        return False
    dimensions = len(trace.api.tensors[0].shape)
    return any(len(each.shape) == dimensions and each.values.any() for each in trace.api.gradients or () if each)


def _shapes_from(recompute: Recompute, api: ApiCall) -> list[tuple[int, ...]] | None:
    recorded = [*api.tensors, *filter(None, api.gradients or ())]
    with contextlib.suppress(RuntimeError, LookupError, TypeError):
        tensors = {each: each.tensor().to(_to_fp32_dtype(each.dtype), copy=True) for each in recorded}
        return [tuple(gradient.shape) for gradient in recompute(tensors)]
    return None


def _to_fp32_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


def _gradients(
    function: Function, api: ApiCall, written: set[TensorSnapshot], of_node: bool, tensors: dict[TensorSnapshot, Tensor]
) -> list[Tensor]:
    """Return the gradients of the first output's node if `of_node`, and otherwise those of the arguments."""
    leaves = [tensors[each].requires_grad_() for each in api.tensors if each.requires_grad]
    incoming = {index: tensors[each] for index, each in enumerate(api.gradients or ()) if each}
    of_last_node: list[Any] = []
    with torch.enable_grad():
        tensors = tensors | {each: tensors[each].clone() for each in written}
        outputs = [
            each.value if isinstance(each, PartialOutput) else each
            for each in call_api(function, api, tensors.__getitem__)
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


def _is_permuted_input(api: ApiCall, gradient: TensorSnapshot) -> bool:
    """Return whether the gradient equals an incoming gradient, in any order of its elements."""
    own, *given = (
        each.tensor().to(gradient.dtype).double().flatten().msort()
        for each in [gradient, *(api.gradients or ())]
        if each
    )
    return any(torch.equal(own, each) for each in given)


def _has_ties(api: ApiCall) -> bool:
    values = api.tensors[0].tensor()
    return len(values.double().unique()) < values.numel()

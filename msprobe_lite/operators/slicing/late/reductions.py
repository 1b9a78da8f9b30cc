"""Slices long reductions: the blocks' partial results must give the output, and two blocks are checked in full."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions import partial_results
from msprobe_lite.operators.schema import Arguments, call_by_name
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.late.blocks import BlockView
from msprobe_lite.operators.slicing.late.rule import (
    LONG_INPUT,
    PARTIAL_RESULTS,
    FinishedCall,
    LateRule,
    LateSlice,
    is_real,
    row_at,
)

# A reduction to one number is divided into blocks above this length. If it keeps some dimensions, an ordinary slice
# checks one output element in full, which is worth more bytes.
_LONG_REDUCTION, _LONG_ROW = 1 << 18, 1 << 22
_NO_REDUCTION, _MEAN = 0, 1
# The lanes in which torch's CPU kernels add up a dot product or a sum of squares.
_CPU_LANES = 8

# Takes the call and a matrix of blocks for each operand. Returns the operator's outputs for each block, and then
# whatever else the rule's `combine` needs.
_ReduceRows = Callable[..., Sequence[Tensor]]


def _reduced_dims(args: BoundArguments) -> list[int]:
    dims, rank = args["dim"], args["self"].dim()
    return [dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))]


def _is_long(args: BoundArguments) -> bool:
    source, operands = args["self"], args.operands()
    if not all(map(is_real, operands.values())) or source.numel() <= _LONG_REDUCTION:
        return False
    length = math.prod(source.shape[dim] for dim in _reduced_dims(args))
    return length == source.numel() or length > _LONG_ROW


def _is_long_and_unary(args: BoundArguments) -> bool:
    # `max` of two tensors reduces nothing.
    return args["other"] is None and _is_long(args)


def _is_long_and_logical(args: BoundArguments) -> bool:
    return args["dim"] != [] and _is_long(args)


def _is_long_loss(args: BoundArguments) -> bool:
    is_broadcast = args["target"].shape != args["self"].shape
    return args["reduction"] != _NO_REDUCTION and not (args.schema.outs or is_broadcast) and _is_long(args)


def _is_long_pair(args: BoundArguments) -> bool:
    return args.first("other", "tensor").shape == args["self"].shape and _is_long(args)


def _slices(call: FinishedCall, reduce_rows: _ReduceRows, *, checked_outputs: int) -> Iterator[LateSlice]:
    """Yield the partial results behind one output element, and two blocks with their first `checked_outputs`."""
    args, operands = call.args, call.args.operands()
    tensors, outputs = torch.broadcast_tensors(*operands.values()), list(call.outputs)
    if isinstance(outputs[0], Tensor) and outputs[0].numel() > 1:
        position = call.start_of(outputs[0].numel(), 1)
        tensors = [row_at(tensor, _reduced_dims(args), position) for tensor in tensors]
        outputs = [row_at(output, (), position) for output in outputs]
    outputs = [output.reshape(()) if isinstance(output, Tensor) else output for output in outputs]
    blocks = BlockView(*tensors)
    results = blocks.reduce(partial(reduce_rows, call))
    labels = [f"output {position}" for position in range(len(outputs))]
    compared = list(outputs)
    if len(outputs) > checked_outputs and isinstance(outputs[-1], Tensor):  # the last output is an index
        compared[-1], labels[-1] = _element_at(tensors[0], outputs[-1]), f"the element that {labels[-1]} points at"
    yield LateSlice(blocks.as_arguments(results), compared, labels)
    settings: Arguments = {"keepdim": False} if "keepdim" in args else {}
    if args["dim"] is not None:
        settings["dim"] = 0 if isinstance(args["dim"], int) else [0]
    if not checked_outputs or len(args.schema.outs) > checked_outputs:
        return
    for number in {blocks.count - 1, call.rng.randrange(blocks.count)}:
        reduced = [results[position][number].to(outputs[position].dtype) for position in range(checked_outputs)]
        arguments = dict(zip(operands, blocks.block(number), strict=True)) | settings
        yield LateSlice(arguments, reduced, [f"the result for one block of {label}" for label in labels])


def _element_at(tensor: Tensor, index: Tensor) -> Tensor:
    """Return the element at a flat index, as a floating-point number. It is NaN if the index is out of range."""
    inside = index.clamp(0, tensor.numel() - 1)
    element = tensor.take(inside)
    return element.to(_wide(element.dtype, floating=True)).masked_fill(inside != index, math.nan)


def _wide(dtype: torch.dtype, *, floating: bool = False) -> torch.dtype:
    """Return the dtype of the partial results for an output of this dtype."""
    return torch.promote_types(dtype, torch.float32) if floating or dtype.is_floating_point else dtype


def _with_magnitudes(totals: Tensor, rows: Tensor, scale: float = 1.0) -> list[Tensor]:
    """Add each block's norm, with either sign. The terms of a block may cancel, and its error does not cancel too."""
    if not (totals.is_floating_point() and rows.is_floating_point()):
        return [totals]
    norms = torch.linalg.vector_norm(rows, dim=1, dtype=_wide(rows.dtype))
    norms = (norms * scale).to(rows.dtype).nan_to_num()
    return [totals, norms, -norms]


def _sums(call: FinishedCall, rows: Tensor) -> list[Tensor]:
    return _with_magnitudes(rows.sum(1, dtype=_wide(call.outputs[0].dtype)), rows)


def _nansums(call: FinishedCall, rows: Tensor) -> list[Tensor]:
    return _with_magnitudes(rows.nansum(1, dtype=_wide(call.outputs[0].dtype)), rows.nan_to_num())


def _means(call: FinishedCall, rows: Tensor) -> list[Tensor]:
    return _with_magnitudes(rows.mean(1, dtype=_wide(call.outputs[0].dtype)), rows, 1 / rows.shape[1])


def _dots(call: FinishedCall, rows: Tensor, others: Tensor) -> list[Tensor]:
    products = rows.to(_wide(rows.dtype)) * others
    totals, *magnitudes = _with_magnitudes(products.sum(1, dtype=products.dtype), products)
    return [totals, *(each.to(rows.dtype).nan_to_num() for each in magnitudes)]


def _norms(call: FinishedCall, rows: Tensor) -> list[Tensor]:
    dtype = torch.promote_types(_wide(call.outputs[0].dtype), rows.dtype)
    return [torch.linalg.vector_norm(rows, partial_results.order_of(**_order(call.args)), dim=1, dtype=dtype)]


def _order(arguments: Arguments) -> Arguments:
    return {name: arguments[name] for name in ("ord", "p") if name in arguments}


def _powsums(call: FinishedCall, rows: Tensor) -> list[Tensor]:
    return [rows.to(_wide(call.outputs[0].dtype)).abs().pow(call.args["ord"]).sum(1)]


def _spreads(call: FinishedCall, rows: Tensor, *, root: bool) -> list[Tensor]:
    correction = partial_results.correction_of(call.args["correction"], call.args["unbiased"])
    function = torch.std_mean if root else torch.var_mean
    spread, means = function(rows.to(_wide(rows.dtype)), 1, correction=correction)
    return [spread, *_with_magnitudes(means, rows, 1 / rows.shape[1])]


def _losses(call: FinishedCall, *rows: Tensor) -> list[Tensor]:
    blocks = dict(zip(call.args.operands(), rows, strict=True))
    losses = call_by_name(call.op, call.args | blocks | {"reduction": _NO_REDUCTION})
    reduce = torch.mean if call.args["reduction"] == _MEAN else torch.sum
    return [reduce(losses, 1, dtype=_wide(losses.dtype))]


def _norm_drift(arguments: Arguments) -> float:
    """Return the worst case: half a rounding of the sum for each term of a lane, which the root then reduces."""
    order = abs(partial_results.order_of(**_order(arguments)))
    return 0.0 if order in (0, math.inf) else 1 / (2 * order * (_CPU_LANES if order == 2 else 1))


def _rule(
    reduce_rows: _ReduceRows,
    combine: Callable[..., Any],
    applies: Callable[[BoundArguments], bool] = _is_long_and_unary,
    checked_outputs: int = 1,
) -> LateRule:
    return LateRule(applies, partial(_slices, reduce_rows=reduce_rows, checked_outputs=checked_outputs), combine)


def _index_rule(reduce: Callable[[Tensor, int], Tensor], combine: Callable[..., Any]) -> LateRule:
    def reduce_rows(call: FinishedCall, rows: Tensor) -> list[Tensor]:
        return [reduce(rows, 1).to(_wide(rows.dtype, floating=True))]

    return _rule(reduce_rows, combine, checked_outputs=0)


def for_lists(rule: LateRule) -> LateRule:
    """Return the rule for the foreach form of a reduction. It takes one long tensor of the list, and one short one."""

    def is_long(tensor: Tensor) -> bool:
        return tensor.numel() > _LONG_REDUCTION

    def applies(args: BoundArguments) -> bool:
        return not args.schema.outs and any(map(is_long, args["self"])) and all(map(is_real, args["self"]))

    def slices(call: FinishedCall) -> Iterator[LateSlice]:
        tensors = call.args["self"]
        long = [position for position, tensor in enumerate(tensors) if is_long(tensor)]
        position = long[call.start_of(len(long), 1)]
        args = BoundArguments(call.args.schema, call.args | {"self": tensors[position]})
        for arguments, outputs, (label,) in rule.slices(call._replace(args=args, outputs=[call.outputs[position]])):
            listed = arguments if PARTIAL_RESULTS in arguments else {"self": [arguments["self"]]}
            yield LateSlice(listed, outputs, [label.replace("output 0", f"output {position}")])
        if short := [position for position, tensor in enumerate(tensors) if not is_long(tensor)]:
            position = call.rng.choice(short)
            yield LateSlice({"self": [tensors[position]]}, [call.outputs[position]], [f"output {position}"])

    return replace(rule, applies=applies, slices=slices)


def _cumsum_applies(args: BoundArguments) -> bool:
    return is_real(args["self"]) and args["self"].dim() > 0 and args["self"].shape[args["dim"]] > LONG_INPUT


def _cumsum_slices(call: FinishedCall) -> Iterator[LateSlice]:
    """Yield the partial sums with the output at each block's end, and a window that starts from an output."""
    source, dims = call.args["self"], _reduced_dims(call.args)
    position = call.start_of(source.numel() // source.shape[dims[0]], 1)
    row, sums = row_at(source, dims, position), row_at(call.outputs[0], dims, position)
    blocks = BlockView(row)
    yield LateSlice(blocks.as_arguments(blocks.reduce(partial(_sums, call))), [BlockView(sums).ends()])
    window = call.window_of(len(row))
    before = max(window.start - 1, 0)
    terms = torch.cat([sums[before : window.start], row[window].to(sums.dtype)])
    yield LateSlice({"self": terms, "dim": 0}, [sums[before : window.stop]])


total = _rule(_sums, partial_results.total)
nansum = _rule(_nansums, partial_results.total)
mean = _rule(_means, partial_results.mean)
count_nonzero = _rule(lambda call, rows: [rows.bool().sum(1, dtype=torch.int32)], partial_results.total)
dot = replace(_rule(_dots, partial_results.total, _is_long_pair), cpu_drift=lambda arguments: 1 / (2 * _CPU_LANES))
norm = replace(_rule(_norms, partial_results.norm), cpu_drift=_norm_drift)
powsum = replace(
    _rule(_powsums, partial_results.total), cpu_drift=lambda arguments: _norm_drift(arguments) * abs(arguments["ord"])
)
logsumexp = _rule(lambda call, rows: [rows.to(_wide(call.outputs[0].dtype)).logsumexp(1)], partial_results.log_of_total)
variance = _rule(partial(_spreads, root=False), partial_results.variance_and_mean)
variance_and_mean = _rule(partial(_spreads, root=False), partial_results.variance_and_mean, checked_outputs=2)
deviation = _rule(partial(_spreads, root=True), partial_results.deviation_and_mean)
deviation_and_mean = _rule(partial(_spreads, root=True), partial_results.deviation_and_mean, checked_outputs=2)
largest = _rule(lambda call, rows: [rows.amax(1)], partial_results.largest)
smallest = _rule(lambda call, rows: [rows.amin(1)], partial_results.smallest)
extremes = _rule(lambda call, rows: torch.aminmax(rows, dim=1), partial_results.extremes, checked_outputs=2)
argmax = _index_rule(torch.amax, partial_results.largest)
argmin = _index_rule(torch.amin, partial_results.smallest)
all_true = _rule(lambda call, rows: [rows.all(1)], partial_results.smallest, _is_long_and_logical)
any_true = _rule(lambda call, rows: [rows.any(1)], partial_results.largest, _is_long_and_logical)
equal = _rule(lambda call, rows, others: [(rows == others).all(1)], partial_results.all_true, _is_long_pair, 0)
loss = _rule(_losses, partial_results.loss, _is_long_loss)
cumsum = LateRule(_cumsum_applies, _cumsum_slices, partial_results.running_total)

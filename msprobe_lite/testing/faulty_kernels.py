"""Implements the wrong kernels of `FAULTS`. Each gets the correct kernel, followed by the call's arguments."""

import math
from typing import Any

import torch
from torch import Tensor

Kernel = Any  # an OpOverload

_LOW_PRECISION = (torch.float16, torch.bfloat16)
_BLOCK = 64
_TENSORS_PER_LAUNCH = 24
_MEAN = 1


def _name(kernel: Kernel) -> str:
    return str(kernel.overloadpacket.__name__)


def _truncate_fraction(values: Tensor, fraction_bits: int) -> Tensor:
    return (values.contiguous().view(torch.int32) & -(1 << 23 - fraction_bits)).view(torch.float32)


def wrong_slope_at_kinks(kernel: Kernel, grad: Tensor, input: Tensor) -> Any:
    """Return a constant gradient where the input of hardswish is exactly -3 or 3."""
    return kernel(grad, input).masked_fill(input == -3, 0).masked_fill(input == 3, 1)


def unwritten_tail(kernel: Kernel, grad: Tensor, mask: Tensor, sizes: list[int]) -> Any:
    """Leave old values in the part of the result that should be zero."""
    result = kernel(grad, mask, sizes)
    tail = result.view(-1)[int(mask.expand(grad.shape).sum()) :]
    tail.copy_(grad.flatten().repeat(len(tail) // grad.numel() + 1)[: len(tail)])
    return result


def downcast_operand(kernel: Kernel, *operands: Any, **options: Any) -> Any:
    """Round the more precise of two operands to the dtype of the other."""
    floats = [operand for operand in operands if isinstance(operand, Tensor) and operand.is_floating_point()]
    if len(floats) == 2 and all(operand.dim() for operand in floats):
        smallest = min((operand.dtype for operand in floats), key=lambda dtype: dtype.itemsize)
        operands = tuple(operand.to(smallest).to(operand.dtype) for operand in floats)
    return kernel(*operands, **options)


def contiguous_only(kernel: Kernel, destination: Tensor, *operands: Any, **options: Any) -> Any:
    """Leave a destination that is not contiguous unwritten."""
    return kernel(destination, *operands, **options) if destination.is_contiguous() else destination


def padded_variance(kernel: Kernel, input: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    """Count the zeros that pad a row to a whole block in its variance."""
    output, mean, rstd = kernel(input, shape, weight, bias, eps)
    length = math.prod(shape)
    wrong = (rstd.pow(-2) + mean.square() * (-length % _BLOCK) / length).rsqrt()
    shift = 0 if bias is None else bias
    return ((output - shift) * (wrong / rstd) + shift).to(output.dtype), mean, wrong


def _running_total(values: Tensor, dims: list[int]) -> Tensor:
    """Sum one term after another in the input's dtype, and keep the summed axes."""
    dims = sorted(dim % values.dim() for dim in dims)
    terms = values.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
    total = torch.zeros_like(terms[0])
    for term in terms:
        total += term
    return total.reshape([1 if axis in dims else size for axis, size in enumerate(values.shape)])


def low_precision_sum(kernel: Kernel, input: Tensor, *arguments: Any, **options: Any) -> Any:
    """Accumulate a sum or a mean in 16 bits."""
    result = kernel(input, *arguments, **options)
    if input.dtype not in _LOW_PRECISION or result.dtype != input.dtype or not input.numel() or not input.dim():
        return result
    total = _running_total(input, arguments[0] if arguments and arguments[0] else list(range(input.dim())))
    return (total / (input.numel() // total.numel()) if _name(kernel) == "mean" else total).reshape(result.shape)


def low_precision_softmax(kernel: Kernel, input: Tensor, dim: int, half_to_float: bool) -> Any:
    """Accumulate the denominator of a softmax in 16 bits."""
    if input.dtype not in _LOW_PRECISION or half_to_float:
        return kernel(input, dim, half_to_float)
    shifted = input.float() - input.amax(dim, keepdim=True)
    logs = shifted - _running_total(shifted.exp().to(input.dtype), [dim]).float().log()
    return (logs.exp() if _name(kernel) == "_softmax" else logs).to(input.dtype)


def reduced_in_backward(kernel: Kernel, left: Tensor, other: Tensor) -> Any:
    """Truncate the fp32 operands of a matmul to 10 fraction bits, in the backward pass only."""
    if left.dtype != torch.float32 or torch._C._current_graph_task_id() == -1:
        return kernel(left, other)
    return kernel(_truncate_fraction(left, 10), _truncate_fraction(other, 10))


def truncating_cast(kernel: Kernel, *arguments: Any, **options: Any) -> Any:
    """Cast fp32 to bf16 by truncation instead of rounding."""
    result = kernel(*arguments, **options)
    source = arguments[_name(kernel) == "copy_"]
    if (source.dtype, result.dtype) == (torch.float32, torch.bfloat16):
        result.copy_(_truncate_fraction(source, 7))
    return result


def saturating(kernel: Kernel, *arguments: Any, **options: Any) -> Any:
    """Return the largest fp16 value in place of an infinity."""
    result = kernel(*arguments, **options)
    return result.clamp(-65504, 65504) if result.dtype == torch.float16 else result


def lost_nan(kernel: Kernel, input: Tensor, *bounds: Any) -> Any:
    """Return the lower bound in place of a NaN."""
    return kernel(input.masked_fill(input.isnan(), -math.inf) if input.is_floating_point() else input, *bounds)


def through_fp32(kernel: Kernel, input: Tensor) -> Any:
    """Compute an integer operator in fp32."""
    return kernel(input.float()).to(input.dtype) if input.dtype in (torch.int32, torch.int64) else kernel(input)


def padding_in_divisor(kernel: Kernel, input: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    """Count ignored targets in the divisor of a mean loss."""
    loss, total = kernel(input, target, weight, reduction, ignored)
    if reduction != _MEAN or ignored >= 0:
        return loss, total
    counted = total + (target == ignored).sum()
    return loss * total / counted, counted


def padding_in_backward_divisor(kernel: Kernel, *arguments: Any) -> Any:
    """Count ignored targets in the divisor of a mean loss's gradient."""
    *others, total = arguments
    _, _, target, weight, reduction, ignored = others
    counts_padding = reduction == _MEAN and ignored < 0 and weight is None
    return kernel(*others, torch.full_like(total, target.numel()) if counts_padding else total)


def last_write_wins(kernel: Kernel, target: Tensor, indices: list[Tensor], values: Tensor, *flags: bool) -> Any:
    """Keep only one of the values that should be accumulated at a repeated index."""
    if flags and flags[0]:
        values = torch.ops.aten.index(target, indices) + values
    return kernel(target, indices, values, False, *flags[1:])


def overwritten_gradient(kernel: Kernel, grad: Tensor, *arguments: Any) -> Any:
    """Write the result into the incoming gradient too."""
    result = kernel(grad, *arguments)
    if 0 not in grad.stride():
        grad.copy_(result)
    return result


def _apply_mask(kernel: Kernel, uniform: Tensor, input: Tensor, probability: Any = 0.5, *_train: Any) -> Any:
    """Run dropout or `bernoulli_` with these uniform random numbers."""
    if _name(kernel) == "bernoulli_":
        return input.copy_(uniform.to(input.device) < probability)
    mask = (uniform.to(input.device) >= probability).expand(input.shape).clone()
    return input * mask / (1 - probability), mask


def single_draw(kernel: Kernel, *arguments: Any, **_generator: Any) -> Any:
    """Use one random number for the whole mask."""
    return _apply_mask(kernel, torch.rand(()), *arguments)


class OverlappingGenerator:
    """Draws from a counter-based generator that advances by only a quarter of the numbers that it used."""

    def __init__(self) -> None:
        self._position = 0

    def __call__(self, kernel: Kernel, input: Tensor, *arguments: Any, **_generator: Any) -> Any:
        """Run the random operator with the next numbers of the stream."""
        stream = torch.rand(self._position + input.numel(), generator=torch.Generator().manual_seed(0))
        uniform = stream[self._position :].view(input.shape)
        self._position += input.numel() // 4
        return _apply_mask(kernel, uniform, input, *arguments)


def nan_for_masked_rows(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any) -> Any:
    """Return NaN for each attention row that is fully masked."""
    output, *rest = kernel(query, key, value, *others, **options)
    bias = next((other for other in (*others, *options.values()) if isinstance(other, Tensor)), None)
    if bias is not None:
        output.masked_fill_((bias == -math.inf).all(-1, keepdim=True), math.nan)
    return output, *rest


def unsafe_softmax(_right: Kernel, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """Run a plain softmax, which returns NaN for a fully masked row."""
    return input.softmax(dim, dtype=dtype)


def overrun_matmul(kernel: Kernel, *operands: Tensor, **options: Any) -> Any:
    """Read one element past the end of a long inner axis."""
    result, (left, other) = kernel(*operands, **options), operands[-2:]
    if left.shape[-1] < 32767 or min(result.shape[-2:]) < 16:
        return result
    return result + left.roll(-1, -2)[..., :1] * other[..., :1, :]  # what follows a row in memory is the next row


class Race:
    """Loses one warp's part of a row's sum, in one call of every thousand."""

    def __init__(self) -> None:
        self._calls = 0

    def __call__(self, kernel: Kernel, input: Tensor, *arguments: Any, **options: Any) -> Any:
        """Run the kernel, and make the first row wrong if this call is the one that races."""
        result = kernel(input, *arguments, **options)
        self._calls += 1
        if self._calls % 1000 == 617 and result.dim() and result.is_floating_point():
            result[0] *= 4 / 3 if _name(kernel) == "_softmax" else 3 / 4
        return result


def displaced_windows(kernel: Kernel, grad: Tensor, input: Tensor, *settings: Any) -> Any:
    """Shift the gradient of a padded pooling, if the input is not contiguous."""
    result, padding = kernel(grad, input, *settings), settings[2]
    if input.is_contiguous() or not any(padding):
        return result
    return result.roll((padding[0], padding[-1]), (-2, -1))


def wrong_scalars(kernel: Kernel, targets: list[Tensor], *operands: Any) -> Any:
    """Reuse the scalars of the first launch for the later tensors of a long list."""
    if len(operands) < 3 or not isinstance(scalars := operands[2], Tensor | list):
        return kernel(targets, *operands)
    positions = [position % _TENSORS_PER_LAUNCH for position in range(len(targets))]
    reused = scalars[positions] if isinstance(scalars, Tensor) else [scalars[position] for position in positions]
    return kernel(targets, *operands[:2], reused)


def ignored_offset(kernel: Kernel, *operands: Any, **options: Any) -> Any:
    """Read a CPU scalar from the start of its storage."""

    def misread(operand: Any) -> Any:
        on_host = isinstance(operand, Tensor) and not operand.dim() and operand.device.type == "cpu"
        return operand.as_strided((), (), 0) if on_host else operand

    return kernel(*map(misread, operands), **options)


def no_index_for_nan(kernel: Kernel, input: Tensor, *arguments: Any) -> Any:
    """Return the index -1 for a row of NaN in a large batch."""
    values, indices = kernel(input, *arguments)
    return values, indices.masked_fill(values.isnan().all(-1, keepdim=True) & (len(input) >= 512), -1)


def multiplied_by_zero_beta(kernel: Kernel, added: Tensor, *operands: Tensor, beta: float = 1, **options: Any) -> Any:
    """Multiply the added tensor by a `beta` of 0 instead of ignoring it, so that its NaNs spread."""
    result = kernel(added, *operands, beta=beta, **options)
    return result + 0 * added if beta == 0 else result


def _run_and_wait(kernel: Kernel, arguments: tuple[Any, ...]) -> Any:
    result = kernel(*arguments)
    unbox = getattr(torch.distributed.Work, "unbox", lambda boxed: boxed)  # torch 2.1 has none
    if (work := unbox(result[-1])) is not None:
        work.wait()
    return result


def unreduced_tail(kernel: Kernel, tensors: list[Tensor], *others: Any) -> Any:
    """Leave the last elements of an all-reduce at zero, on the last rank only."""
    result = _run_and_wait(kernel, (tensors, *others))
    if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1 and tensors[0].is_floating_point():
        tensors[0].view(-1)[-3:] = 0
    return result


def memory_order(kernel: Kernel, output: Tensor, input: Tensor, *others: Any) -> Any:
    """Read the input of a reduce-scatter in memory order, ignoring its strides."""
    as_stored = input.as_strided(input.shape, input.contiguous().stride())
    return _run_and_wait(kernel, (output, as_stored, *others))

"""Wrong kernels. Each is given the right one, then the call's arguments."""

import math
from typing import Any

import torch
from torch import Tensor

Kernel = Any  # an OpOverload

_NARROW = (torch.float16, torch.bfloat16)
_BLOCK = 64
_TENSORS_PER_LAUNCH = 24
_MEAN = 1


def _name(right: Kernel) -> str:
    return str(right.overloadpacket.__name__)


def _keeping_bits(values: Tensor, fraction_bits: int) -> Tensor:
    return (values.contiguous().view(torch.int32) & -(1 << 23 - fraction_bits)).view(torch.float32)


def constant_at_bends(right: Kernel, grad: Tensor, input: Tensor) -> Any:
    return right(grad, input).masked_fill(input == -3, 0).masked_fill(input == 3, 1)


def stale_tail(right: Kernel, grad: Tensor, mask: Tensor, sizes: list[int]) -> Any:
    result = right(grad, mask, sizes)
    tail = result.view(-1)[int(mask.expand(grad.shape).sum()) :]
    tail.copy_(grad.flatten().repeat(len(tail) // grad.numel() + 1)[: len(tail)])
    return result


def narrowed_operand(right: Kernel, *operands: Any, **options: Any) -> Any:
    floats = [operand for operand in operands if isinstance(operand, Tensor) and operand.is_floating_point()]
    if len(floats) == 2 and all(operand.dim() for operand in floats):
        narrow = min((operand.dtype for operand in floats), key=lambda dtype: dtype.itemsize)
        operands = tuple(operand.to(narrow).to(operand.dtype) for operand in floats)
    return right(*operands, **options)


def dense_only(right: Kernel, destination: Tensor, *operands: Any, **options: Any) -> Any:
    return right(destination, *operands, **options) if destination.is_contiguous() else destination


def padded_variance(right: Kernel, input: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    output, mean, rstd = right(input, shape, weight, bias, eps)
    length = math.prod(shape)
    wrong = (rstd.pow(-2) + mean.square() * (-length % _BLOCK) / length).rsqrt()
    shift = 0 if bias is None else bias
    return ((output - shift) * (wrong / rstd) + shift).to(output.dtype), mean, wrong


def _running_total(values: Tensor, dims: list[int]) -> Tensor:
    """With the summed axes kept."""
    dims = sorted(dim % values.dim() for dim in dims)
    terms = values.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
    total = torch.zeros_like(terms[0])
    for term in terms:
        total += term
    return total.reshape([1 if axis in dims else size for axis, size in enumerate(values.shape)])


def narrow_total(right: Kernel, input: Tensor, *arguments: Any, **options: Any) -> Any:
    result = right(input, *arguments, **options)
    if input.dtype not in _NARROW or result.dtype != input.dtype or not input.numel() or not input.dim():
        return result
    total = _running_total(input, arguments[0] if arguments and arguments[0] else list(range(input.dim())))
    return (total / (input.numel() // total.numel()) if _name(right) == "mean" else total).reshape(result.shape)


def narrow_softmax(right: Kernel, input: Tensor, dim: int, half_to_float: bool) -> Any:
    if input.dtype not in _NARROW or half_to_float:
        return right(input, dim, half_to_float)
    shifted = input.float() - input.amax(dim, keepdim=True)
    logs = shifted - _running_total(shifted.exp().to(input.dtype), [dim]).float().log()
    return (logs.exp() if _name(right) == "_softmax" else logs).to(input.dtype)


def reduced_in_backward(right: Kernel, left: Tensor, other: Tensor) -> Any:
    if left.dtype != torch.float32 or torch._C._current_graph_task_id() == -1:
        return right(left, other)
    return right(_keeping_bits(left, 10), _keeping_bits(other, 10))


def truncating_cast(right: Kernel, *arguments: Any, **options: Any) -> Any:
    result = right(*arguments, **options)
    source = arguments[_name(right) == "copy_"]
    if (source.dtype, result.dtype) == (torch.float32, torch.bfloat16):
        result.copy_(_keeping_bits(source, 7))
    return result


def saturating(right: Kernel, *arguments: Any, **options: Any) -> Any:
    result = right(*arguments, **options)
    return result.clamp(-65504, 65504) if result.dtype == torch.float16 else result


def swallowed_nan(right: Kernel, input: Tensor, *bounds: Any) -> Any:
    return right(input.masked_fill(input.isnan(), -math.inf) if input.is_floating_point() else input, *bounds)


def through_float(right: Kernel, input: Tensor) -> Any:
    return right(input.float()).to(input.dtype) if input.dtype in (torch.int32, torch.int64) else right(input)


def padding_in_divisor(right: Kernel, input: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    loss, total = right(input, target, weight, reduction, ignored)
    if reduction != _MEAN or ignored >= 0:
        return loss, total
    counted = total + (target == ignored).sum()
    return loss * total / counted, counted


def padding_in_backward_divisor(right: Kernel, *arguments: Any) -> Any:
    *others, total = arguments
    _, _, target, weight, reduction, ignored = others
    counts_padding = reduction == _MEAN and ignored < 0 and weight is None
    return right(*others, torch.full_like(total, target.numel()) if counts_padding else total)


def last_write_wins(right: Kernel, target: Tensor, indices: list[Tensor], values: Tensor, *flags: bool) -> Any:
    if flags and flags[0]:
        values = torch.ops.aten.index(target, indices) + values
    return right(target, indices, values, False, *flags[1:])


def in_place(right: Kernel, grad: Tensor, *arguments: Any) -> Any:
    result = right(grad, *arguments)
    if 0 not in grad.stride():
        grad.copy_(result)
    return result


def _masking(right: Kernel, uniform: Tensor, input: Tensor, chance: Any = 0.5, *_train: Any) -> Any:
    """Dropout or `bernoulli_`, from these uniform numbers."""
    if _name(right) == "bernoulli_":
        return input.copy_(uniform.to(input.device) < chance)
    mask = (uniform.to(input.device) >= chance).expand(input.shape).clone()
    return input * mask / (1 - chance), mask


def single_draw(right: Kernel, *arguments: Any, **_generator: Any) -> Any:
    return _masking(right, torch.rand(()), *arguments)


class SlowGenerator:
    """A counter-based generator that moves on by a quarter of what it has used."""

    def __init__(self) -> None:
        self._position = 0

    def __call__(self, right: Kernel, input: Tensor, *arguments: Any, **_generator: Any) -> Any:
        stream = torch.rand(self._position + input.numel(), generator=torch.Generator().manual_seed(0))
        uniform = stream[self._position :].view(input.shape)
        self._position += input.numel() // 4
        return _masking(right, uniform, input, *arguments)


def nan_for_masked_rows(right: Kernel, query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any) -> Any:
    output, *rest = right(query, key, value, *others, **options)
    bias = next((other for other in (*others, *options.values()) if isinstance(other, Tensor)), None)
    if bias is not None:
        output.masked_fill_((bias == -math.inf).all(-1, keepdim=True), math.nan)
    return output, *rest


def unsafe_softmax(_right: Kernel, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    return input.softmax(dim, dtype=dtype)


def stray_product(right: Kernel, *operands: Tensor, **options: Any) -> Any:
    result, (left, other) = right(*operands, **options), operands[-2:]
    if left.shape[-1] < 32767 or min(result.shape[-2:]) < 16:
        return result
    return result + left.roll(-1, -2)[..., :1] * other[..., :1, :]  # what follows a row in memory is the next row


class Race:
    """Loses a warp's share of one row's total, in one call of every thousand."""

    def __init__(self) -> None:
        self._calls = 0

    def __call__(self, right: Kernel, input: Tensor, *arguments: Any, **options: Any) -> Any:
        result = right(input, *arguments, **options)
        self._calls += 1
        if self._calls % 1000 == 617 and result.dim() and result.is_floating_point():
            result[0] *= 4 / 3 if _name(right) == "_softmax" else 3 / 4
        return result


def displaced_windows(right: Kernel, grad: Tensor, input: Tensor, *settings: Any) -> Any:
    result, padding = right(grad, input, *settings), settings[2]
    if input.is_contiguous() or not any(padding):
        return result
    return result.roll((padding[0], padding[-1]), (-2, -1))


def wrong_scalars(right: Kernel, targets: list[Tensor], *operands: Any) -> Any:
    if len(operands) < 3 or not isinstance(scalars := operands[2], Tensor | list):
        return right(targets, *operands)
    positions = [position % _TENSORS_PER_LAUNCH for position in range(len(targets))]
    taken = scalars[positions] if isinstance(scalars, Tensor) else [scalars[position] for position in positions]
    return right(targets, *operands[:2], taken)


def first_of_storage(right: Kernel, *operands: Any, **options: Any) -> Any:
    def misread(operand: Any) -> Any:
        on_host = isinstance(operand, Tensor) and not operand.dim() and operand.device.type == "cpu"
        return operand.as_strided((), (), 0) if on_host else operand

    return right(*map(misread, operands), **options)


def no_index_for_nan(right: Kernel, input: Tensor, *arguments: Any) -> Any:
    values, indices = right(input, *arguments)
    return values, indices.masked_fill(values.isnan().all(-1, keepdim=True) & (len(input) >= 512), -1)


def times_zero(right: Kernel, added: Tensor, *operands: Tensor, beta: float = 1, **options: Any) -> Any:
    result = right(added, *operands, beta=beta, **options)
    return result + 0 * added if beta == 0 else result


def _after(right: Kernel, arguments: tuple[Any, ...]) -> Any:
    result = right(*arguments)
    unbox = getattr(torch.distributed.Work, "unbox", lambda boxed: boxed)  # torch 2.1 has none
    if (work := unbox(result[-1])) is not None:
        work.wait()
    return result


def unreduced_tail(right: Kernel, tensors: list[Tensor], *others: Any) -> Any:
    """On the last rank alone."""
    result = _after(right, (tensors, *others))
    if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1 and tensors[0].is_floating_point():
        tensors[0].view(-1)[-3:] = 0
    return result


def memory_order(right: Kernel, output: Tensor, input: Tensor, *others: Any) -> Any:
    as_stored = input.as_strided(input.shape, input.contiguous().stride())
    return _after(right, (output, as_stored, *others))

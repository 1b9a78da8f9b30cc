"""Compares the gradients of each `autograd.Function` with the central differences of its own forward."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.composites import are_plain
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.monitors.unseen_writes import Place
from msprobe_lite.capture.shadow.generators import PrivateGenerators
from msprobe_lite.capture.shadow.isolation import Settings, run_isolated
from msprobe_lite.capture.torch_compat.state import in_backward, no_modes
from msprobe_lite.diagnose.changes.base import Change, around_custom_functions, function_name
from msprobe_lite.diagnose.events import Request
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.tree import tensors_in

_DIRECTIONS = 6
# Each element moves by about this share of its value.
_STEP_SIZES, _LONG_STEP = (3e-2, 3e-3, 3e-4), 2.0
# The least error that is reported, and the number of roundings that a correct backward may be off by.
_MIN_ERROR, _ROUNDINGS = 2e-3, 16
_MAX_CALLS_PER_STEP = 8


@dataclass(eq=False)
class _Call:
    """Copies of what one call of a function has been given and has returned."""

    function: Any
    origin: Origin
    settings: Settings
    args: list[Any]
    kwargs: Kwargs
    # The positions of the arguments that need a gradient.
    wanted: list[int]
    outputs: list[Any] = field(default_factory=list)
    output_gradients: list[Tensor | None] = field(default_factory=list)
    # By the argument's position.
    gradients: dict[int, Tensor | None] = field(default_factory=dict)

    def forward(self, precision: torch.dtype | None, changed: dict[int, Tensor] | None = None) -> list[Any]:
        """Run the function again, with the same random numbers, and with some arguments changed."""
        args = [(changed or {}).get(position, _copy(each, precision)) for position, each in enumerate(self.args)]
        for position in self.wanted:
            args[position] = args[position].requires_grad_().clone()  # the function may write it
        autocast = contextlib.nullcontext() if precision else self.settings.autocast()
        with PrivateGenerators(self.settings.generator_states).as_default(self.settings.device), autocast:
            return _as_list(self.function.apply(*args, **self.kwargs))

    def weighted(self, outputs: list[Any]) -> list[tuple[Tensor, Tensor]]:
        """Return each output that has been given a gradient, with that gradient."""
        pairs = zip(outputs, self.output_gradients, strict=False)
        return [(output, gradient) for output, gradient in pairs if gradient is not None and output is not None]


class CustomBackward(Change):
    """Checks a few calls of each function in the steps 0, 1, 2, 4 and so on, once the step has ended.

    A backward that differs from the derivative on purpose is left alone: that of an identity, of a function with steps,
    and of one that communicates.
    """

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._calls: list[_Call] = []
        self._counts, self._collectives = Counter[Any](), 0

    def patch(self) -> None:
        """Start noting calls."""
        around_custom_functions(self._apply)

    def run_call(self, kernel: Kernel, args: Args, kwargs: Kwargs, place: Place) -> Any:
        """Run the call, and count it if it communicates."""
        self._collectives += kernel.communicates
        return self.run_kernel(kernel, args, kwargs)

    def flush(self) -> None:
        """Check the calls of the step. A forward that ran during the backward pass could change what that uses."""
        calls, self._calls = self._calls, []
        self._counts.clear()
        for call in calls:
            with contextlib.suppress(Exception):  # it is the user's code, and need not work a second time
                if message := run_isolated(call.settings.device, partial(_check, call)):
                    self.observe(call.origin, message, is_proof=True)

    def _apply(self, apply: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensors, place = tensors_in(args), self.place()
        wanted = [position for position, each in enumerate(args) if isinstance(each, Tensor) and each.requires_grad]
        site, device = (function, place.location[1:3]), devices.device_of(tensors, None)
        is_turn = self.pipeline.steps.completed.bit_count() <= 1 and self._counts[site] < _MAX_CALLS_PER_STEP
        # A function that is given code, as a checkpoint is, has no backward of its own.
        is_plain = are_plain(tensors) and not any(callable(each) for each in args) and torch.is_grad_enabled()
        if not (is_turn and wanted and is_plain) or devices.is_capturing_graph(device):
            return apply(*args, **kwargs)
        self._counts[site] += 1
        collectives = self._collectives
        with no_modes():
            call = _Call(function, self.origin(place), Settings(device), [*map(_copy, args)], kwargs, wanted)
        result = apply(*args, **kwargs)
        node = next((each.grad_fn for each in tensors_in(result) if each.grad_fn is not None), None)
        if isinstance(node, function._backward_cls) and collectives == self._collectives:
            with no_modes():
                call.outputs = [*map(_copy, _as_list(result))]
            self._watch_node(node, call)
        return result

    def _watch_node(self, node: Any, call: _Call) -> None:
        collectives = [0]

        def before(gradients: tuple[Tensor | None, ...]) -> None:
            with no_modes():
                call.output_gradients, collectives[0] = [*map(_copy, gradients)], self._collectives

        def after(gradients: tuple[Tensor | None, ...], _given: Any) -> None:
            positions = [position for position, each in enumerate(call.args) if isinstance(each, Tensor)]
            if collectives[0] == self._collectives and in_backward() and call not in self._calls:
                with no_modes():
                    call.gradients = dict(zip(positions, map(_copy, gradients), strict=True))
                self._calls.append(call)

        node.register_prehook(before)
        node.register_hook(after)


def _check(call: _Call) -> str:
    """Return what is wrong with the gradients of a call, or an empty string."""
    outputs = [output for output, _ in call.weighted(call.outputs)]
    inputs = [each for each in call.args if isinstance(each, Tensor)]
    if any(
        each.numel() == output.numel() and each.flatten().equal(output.flatten())
        for each in inputs
        for output in outputs
    ):
        return ""
    floats = [each.dtype for each in (*inputs, *outputs) if each.is_floating_point()]
    roundoff = max(torch.finfo(dtype).eps / 2 for dtype in (*floats, call.settings.autocast_dtype) if dtype)
    tolerance = max(_MIN_ERROR, _ROUNDINGS * roundoff)
    with torch.enable_grad():
        precisions = [each for each in (torch.float64, torch.float32, None) if _repeats(call, each, tolerance)]
        for position in call.wanted if precisions else ():
            if (error := _error_of(call, position, precisions[0], tolerance)) is not None:
                name, shape = function_name(call.function), tuple(call.args[position].shape)
                return (
                    f"{name}.backward does not return the derivative of {name}.forward: the gradient of its argument "
                    f"{position}, of shape {shape}, is off by {error:.0%} from the central differences"
                )
    return ""


def _repeats(call: _Call, precision: torch.dtype | None, tolerance: float) -> bool:
    """Return whether the forward gives the same outputs again in this precision."""
    try:
        pairs = zip(call.weighted(call.forward(precision)), call.weighted(call.outputs), strict=True)
        return all(_distance(_on_host(new), _on_host(old)) <= tolerance for (new, _), (old, _) in pairs)
    except Exception:
        return False


def _error_of(call: _Call, position: int, precision: torch.dtype | None, tolerance: float) -> float | None:
    """Return the relative error of one argument's gradient, or None if it is right or if that cannot be told."""
    value, gradient = call.args[position], call.gradients[position]
    if any(gradient is not None and _passes_through(gradient, given) for _, given in call.weighted(call.outputs)):
        return None
    # A relative step keeps each element's sign, and so stays inside the function's domain.
    scale = _on_host(value).abs() if bool(value.any()) else torch.ones(value.shape, dtype=torch.float64)
    generator = torch.Generator().manual_seed(position)
    directions = [scale * torch.randn(scale.shape, generator=generator, dtype=scale.dtype) for _ in range(_DIRECTIONS)]

    def along_directions(gradient: Tensor | None) -> Tensor:
        values = torch.zeros(()) if gradient is None else _on_host(gradient)
        return torch.stack([(values * direction).sum() for direction in directions])

    def slopes_over(size: float) -> Tensor:
        return torch.tensor([_slope(call, position, precision, size, each) for each in directions], dtype=scale.dtype)

    slopes, claimed = [*map(slopes_over, _STEP_SIZES)], along_directions(gradient)
    doubt, slope = min(((_distance(*pair), pair[1]) for pair in pairwise(slopes)), key=lambda each: each[0])
    error, allowed = _distance(claimed, slope), tolerance + 4 * doubt
    if not (slope.any() and allowed < error < math.inf):
        return None
    # The backward of a function with steps, such as a rounding, gives the slope over a longer way.
    longer = [slopes[0], slopes_over(_LONG_STEP)] if error > 1 else slopes[:1]
    if any(_distance(claimed, each) < error / 3 for each in longer):
        return None
    # If the backward is right in a wider dtype and repeats by itself, its error is only that of its own dtype.
    wide, native = (along_directions(_gradient_alone(call, position, each)) for each in (precision, None))
    return None if _distance(wide, slope) <= allowed and _distance(native, claimed) <= error / 4 else error


def _slope(call: _Call, position: int, precision: torch.dtype | None, size: float, direction: Tensor) -> float:
    value = call.args[position]
    up, down = (
        call.weighted(call.forward(precision, {position: moved.to(precision or value.dtype).to(value.device)}))
        for moved in (_on_host(value) + size * direction, _on_host(value) - size * direction)
    )
    terms = (
        ((_on_host(a) - _on_host(b)) * _on_host(gradient)).sum() for (a, gradient), (b, _) in zip(up, down, strict=True)
    )
    return float(sum(terms)) / (2 * size)


def _gradient_alone(call: _Call, position: int, precision: torch.dtype | None) -> Tensor | None:
    """Return the gradient of a call that no other call comes between."""
    leaf = _copy(call.args[position], precision).requires_grad_()
    pairs = call.weighted(call.forward(precision, {position: leaf}))
    outputs, given = (
        [output for output, _ in pairs],
        [gradient.to(output.dtype, copy=True) for output, gradient in pairs],
    )
    gradients: tuple[Tensor | None, ...] = torch.autograd.grad(outputs, leaf, given, allow_unused=True)
    return gradients[0]


def _passes_through(gradient: Tensor, given: Tensor) -> bool:
    """Return whether a gradient is the one that was given, apart from zeros, as in a straight-through estimator."""
    return gradient.shape == given.shape and bool(gradient.any() and ((gradient == given) | (gradient == 0)).all())


def _distance(first: Tensor, second: Tensor) -> float:
    difference = float((first - second).norm())
    return difference and (
        difference / float(second.norm()) if second.any() and math.isfinite(difference) else math.inf
    )


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


def _copy(value: Any, precision: torch.dtype | None = None) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().to(precision if precision and value.is_floating_point() else value.dtype, copy=True)


def _as_list(result: Any) -> list[Any]:
    return [*result] if isinstance(result, tuple) else [result]

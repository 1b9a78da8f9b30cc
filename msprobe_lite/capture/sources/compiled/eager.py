"""Runs a compiled graph's program eagerly, on copies of the inputs of one real run."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_flatten, tree_map

from msprobe_lite.capture import devices
from msprobe_lite.capture.kernel import Args, Kwargs
from msprobe_lite.capture.sampled_call import OnResult
from msprobe_lite.capture.shadow.isolation import Settings, out_of_memory_as_gap
from msprobe_lite.capture.shadow.memory import MemoryGuard, copy_tensors, widened
from msprobe_lite.capture.shadow.mode import IndexRanges, Perturbation, ShadowMode
from msprobe_lite.capture.sources.compiled.draws import InductorDraws, is_replaced
from msprobe_lite.capture.sources.compiled.narrowing import Trace
from msprobe_lite.capture.sources.compiled.program import Node, Program, Ref
from msprobe_lite.capture.sources.compiled.sketches import Observer, match_tolerance, sketch_of
from msprobe_lite.capture.sources.compiled.stateful import StandIn, is_stateful
from msprobe_lite.capture.sources.function_reference import ModuleCloner
from msprobe_lite.capture.torch_compat.state import current_autograd_node, next_sequence_nr, no_modes, storage_id
from msprobe_lite.errors import NotCapturable
from msprobe_lite.operators.higher_order import registers_hook
from msprobe_lite.operators.output_rules import Distribution
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.spec import OpFlag, OpKind, OpSpec
from msprobe_lite.records.metadata import REDUCED_CONVOLUTIONS, REDUCED_PRODUCTS
from msprobe_lite.records.shadow import Outputs, ShadowRuns
from msprobe_lite.records.tree import tensors_in
from msprobe_lite.util.text import first_line

_NARROW_FIRST = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

BeginCall = Callable[[OpOverload, Args, Kwargs, Node], OnResult | None]


@dataclass
class _Facts:
    """What the native run has shown about the nodes, for the runs in a wider dtype."""

    # By node: the narrowest floating-point dtype that it returns, and the dtypes of its tensor arguments.
    roundings: dict[int, torch.dtype] = field(default_factory=dict)
    argument_dtypes: dict[int, list[torch.dtype]] = field(default_factory=dict)
    # The nodes that must run in their own dtypes: those that draw, and the operators of other libraries.
    native_nodes: set[int] = field(default_factory=set)
    can_widen: bool = True
    # The nodes whose fp32 operands the device may round, as TF32 does. A compiler's layouts select other kernels.
    reduced_nodes: set[int] = field(default_factory=set)
    index_ranges: IndexRanges = field(default_factory=dict)
    # How many draws inductor would make in kernels of its own.
    replaced_draws: int = 0


class EagerRuns:
    """Makes the shadow runs of one real run: of its forward pass, and then of its gradients.

    Call its methods only inside `run_isolated`.

    Args:
        program: The graph.
        inputs: Their values from before the real run. They are never written.
        writable: The positions of the inputs that each run gets its own copy of.
        differentiated: The positions of those that require a gradient.
        settings: Those of the real run.
        observer: Has observed its forward pass.
        begin_call: Is shown each call of a native run, with its node. It may return a function that takes the result.
    """

    def __init__(
        self,
        program: Program,
        inputs: list[Any],
        writable: set[int],
        differentiated: set[int],
        settings: Settings,
        observer: Observer,
        begin_call: BeginCall,
    ) -> None:
        self.program, self.inputs, self.settings, self.observer = program, inputs, settings, observer
        self._writable, self.differentiated = sorted(writable), differentiated
        self.facts, self.begin_call = _Facts(), begin_call
        # That of the last wide run, which the perturbed runs use too.
        self._precision: torch.dtype | None = None
        # Whether random operators draw as inductor's kernels do.
        self.draws_like_inductor = False
        # How many draws of the last native run the real run has not shown.
        self.unseen_draws = 0
        # By the position among the outputs and the inputs after them. With these, a run returns the gradients.
        self.output_gradients: dict[int, Tensor] = {}

    @property
    def narrowest_dtype(self) -> torch.dtype:
        """The floating-point dtype with the largest rounding errors in the native run."""
        return next((dtype for dtype in _NARROW_FIRST if dtype in self.facts.roundings.values()), torch.float32)

    def shadows(self, native: Outputs) -> ShadowRuns:
        """Return the runs for the comparison, given the result of `run`."""

        def perturbed(seed: int, direction: int) -> Outputs:
            return self.run(self._precision, Perturbation(seed, direction, self.settings.device))

        return ShadowRuns("eager code", native, lambda: self._run_wide() or native, perturbed)

    def run(
        self, precision: torch.dtype | None = None, perturbation: Perturbation | None = None, trace: Trace | None = None
    ) -> Outputs:
        """Run the graph. Return its outputs and writable inputs, or else the gradients, by their labels."""
        protected = tensors_in([self.inputs, [*self.program.attributes.values()]])
        mode = _GraphMode(self, {*map(storage_id, protected)}, precision, perturbation, trace)
        needs_graph = bool(self.output_gradients)
        with out_of_memory_as_gap(), torch.set_grad_enabled(needs_graph or self.settings.is_grad_enabled):
            leaves, inputs = self._fresh_inputs(precision, needs_graph)
            with self.settings.choice_of_kernels(), mode:
                with self.settings.autocast():
                    outputs = self._run_nodes(mode, inputs, precision)
                if needs_graph:
                    return self._gradients([*outputs, *inputs], leaves)
        labelled = {output_label(position): value for position, value in enumerate(outputs)}
        labelled |= {input_label(self.program, position): inputs[position] for position in self._writable}
        return as_outputs(labelled | (mode.stand_in.arguments if mode.stand_in else {}))

    def _run_wide(self) -> Outputs | None:
        """Run the graph in the widest dtype that the device has and that fits. Return None if there is none."""
        has_fp64 = self.settings.device.type in ("cpu", "cuda")
        precisions = [torch.float64] * has_fp64 + [torch.float32] * (self.narrowest_dtype.itemsize < 4)
        for precision in precisions if self.facts.can_widen else ():
            try:
                outputs, self._precision = self.run(precision), precision
                return outputs
            except NotCapturable:  # it does not fit, or some operator lacks this dtype
                continue
        self._precision = None
        return None

    def _fresh_inputs(self, precision: torch.dtype | None, needs_graph: bool) -> tuple[dict[int, Tensor], list[Any]]:
        inputs, leaves = list(self.inputs), {}
        writable = [inputs[position] for position in self._writable]
        copied = [*writable, *(inputs[position] for position in self.differentiated if needs_graph and precision)]
        MemoryGuard(self.settings.device).reserve(sum(t.numel() * widened(t.dtype, precision).itemsize for t in copied))
        for position, copy in zip(self._writable, copy_tensors(writable, precision), strict=True):
            inputs[position] = copy
        for position in self.differentiated if needs_graph else ():
            tensor = inputs[position].detach()
            leaves[position] = leaf = tensor.to(widened(tensor.dtype, precision)).requires_grad_()
            inputs[position] = leaf.clone() if position in self._writable else leaf
        return leaves, inputs

    def _run_nodes(self, mode: "_GraphMode", inputs: list[Any], precision: torch.dtype | None) -> list[Any]:
        values: dict[int, Any] = {}

        def value_of(argument: Any) -> Any:
            return values[argument.position] if isinstance(argument, Ref) else argument

        placeholders = iter(inputs)
        state = dict(zip(reversed(self.program.state), reversed(inputs), strict=False))
        for position, node in enumerate(self.program.nodes):
            bound = map_aggregate((node.args, node.kwargs), value_of)
            if node.kind == "output":
                return tree_flatten(bound[0])[0]  # type: ignore[no-any-return,index,unused-ignore]
            if node.kind == "placeholder":
                values[position] = next(placeholders)
            elif node.kind == "get_attr":
                values[position] = state.get(node.target, self.program.attributes[node.target])
            else:
                values[position] = self._run_node(mode, position, node, bound, state, precision)
            for used in node.last_uses:
                del values[used]
        return []

    def _run_node(
        self,
        mode: "_GraphMode",
        position: int,
        node: Node,
        bound: Any,
        state: dict[str, Tensor],
        precision: torch.dtype | None,
    ) -> Any:
        facts, target = self.facts, node.target
        if node.kind == "call_module":
            state = {name: tensor for name, tensor in state.items() if name.startswith(f"{target}.")}
        bound = (*bound, state if node.kind == "call_module" else {})
        mode.enter_node(position)
        if mode.is_native:
            facts.argument_dtypes[position] = [
                each.dtype for each in tree_flatten(bound)[0] if isinstance(each, Tensor)
            ]
            # The inside of a Triton kernel is not seen, and it would be compiled again for other dtypes.
            facts.can_widen &= not (isinstance(target, HigherOrderOperator) and "kernel_idx" in node.kwargs)
        elif precision is not None:
            dtypes = iter(facts.argument_dtypes[position] if position in facts.native_nodes else ())
            first_number = next_sequence_nr()
            bound = _converted(bound, lambda tensor: next(dtypes, widened(tensor.dtype, precision)))
            mode.conversions.update(range(first_number, next_sequence_nr()))
        args, kwargs, state = bound
        if registers_hook(target) and not args[0].requires_grad:  # a run for the outputs alone
            return args[0]
        if node.kind == "call_method":
            target, args = getattr(args[0], target), args[1:]
        elif node.kind == "call_module":
            target = ModuleCloner(state).clone(self.program.attributes[target], f"{target}.")
        try:
            result = target(*args, **kwargs)
        except (NotCapturable, torch.cuda.OutOfMemoryError):
            raise
        except Exception as error:
            raise NotCapturable(f"its node `{node.name}` fails in an eager run: {first_line(error)}") from error
        if mode.is_native:
            # A copy in the node's own dtype would take the write.
            facts.can_widen &= position not in facts.native_nodes or not mode.has_written(tensors_in([args, kwargs]))
            dtypes_returned = {tensor.dtype for tensor in tensors_in(result)}
            dtypes_returned |= {torch.float16} if position in facts.reduced_nodes else set()  # it has as many digits
            facts.roundings[position] = next((d for d in _NARROW_FIRST if d in dtypes_returned), torch.float32)
        return result

    def _gradients(self, values: list[Any], leaves: dict[int, Tensor]) -> Outputs:
        pairs = [(values[n], grad) for n, grad in self.output_gradients.items() if values[n].requires_grad]
        outputs, incoming = [value for value, _ in pairs], [grad.to(value.dtype) for value, grad in pairs]
        try:
            grads = torch.autograd.grad(outputs, [*leaves.values()], incoming, allow_unused=True) if pairs else ()
        except (NotCapturable, torch.cuda.OutOfMemoryError):
            raise
        except Exception as error:
            raise NotCapturable(f"its backward pass fails in an eager run: {first_line(error)}") from error
        by_position = dict(zip(leaves, grads, strict=False))
        with no_modes():
            return {
                gradient_label(self.program, position): (
                    torch.zeros_like(leaf) if (grad := by_position.get(position)) is None else grad.to_dense()
                )
                for position, leaf in leaves.items()
            }


class _GraphMode(ShadowMode):
    """Knows which node each operator belongs to, in both passes, and treats it as the native run has shown."""

    def __init__(
        self,
        runs: EagerRuns,
        protected: set[int],
        precision: torch.dtype | None,
        perturbation: Perturbation | None,
        trace: Trace | None,
    ) -> None:
        super().__init__(runs.settings, protected, runs.facts.index_ranges, perturbation)
        self._runs, self._facts, self._run_precision, self._trace = runs, runs.facts, precision, trace
        self.is_native = precision is None and perturbation is None
        self._draws: InductorDraws | None = None
        self.stand_in = runs.observer.stateful and StandIn(runs.observer.stateful, protected, precision)
        # For each node so far, its position and the sequence number of the first autograd node that it can have made.
        self._positions: list[int] = []
        self._first_numbers: list[int] = []
        # The sequence numbers of the nodes that convert a node's arguments. Their gradients keep the narrow dtype.
        self.conversions: set[int] = set()
        # The storages that the operators of the current node have written or returned.
        self._touched: set[int] = set()
        if self.is_native:
            runs.unseen_draws = 0
            self._facts.replaced_draws *= runs.draws_like_inductor

    def enter_node(self, position: int) -> None:
        self._positions.append(position)
        self._first_numbers.append(next_sequence_nr())
        self._touched.clear()
        self._select(position)

    def has_written(self, tensors: list[Tensor]) -> bool:
        return any(storage_id(tensor) in self._touched for tensor in tensors)

    def run_operator(self, op: OpOverload, args: Args, kwargs: Kwargs, arguments: Kwargs) -> Any:
        runs = self._runs
        if self.has_drawn and runs.draws_like_inductor and self._draws is None:  # the seeds are drawn first
            count, device = self._facts.replaced_draws, runs.settings.device
            self._draws = InductorDraws(count, device, self.generators, runs.observer.has_seen)
        if self.has_drawn and is_replaced(lookup(op), arguments):
            if self._draws is not None:
                return self._draws.run(lookup(op), arguments)
            self._facts.replaced_draws += self.is_native
        is_shown = self.is_native and not lookup(op).may_draw(arguments)
        on_result = runs.begin_call(op, args, kwargs, runs.program.nodes[self.position]) if is_shown else None
        result = super().run_operator(op, args, kwargs, arguments)
        if on_result is not None:
            on_result(result)
        return result

    def after_operator(self, op: OpOverload, arguments: Kwargs, outputs: list[Tensor]) -> None:
        spec, in_backward = lookup(op), current_autograd_node() is not None
        if self.is_native and not in_backward:
            self._learn(op, arguments, outputs)
        if self._trace is None:
            return
        if spec.computes:
            names = [*arguments][spec.has(OpFlag.SHAPE_ONLY_INPUT) :]
            inputs = tensors_in([*map(arguments.get, names)])
            # A compiler may leave the bias to the next kernel, so the product alone is a right value too.
            for product in _without_bias(spec, arguments, outputs):
                self._trace.add(self.position, str(op), in_backward, inputs, [product])
                self._trace.forget(product)
            self._trace.add(self.position, str(op), in_backward, inputs, outputs)
        else:
            for tensor in outputs:
                (self._trace.add_view if spec.kind is OpKind.VIEW else self._trace.forget)(tensor)

    def _learn(self, op: OpOverload, arguments: Kwargs, outputs: list[Tensor]) -> None:
        spec, facts, inputs = lookup(op), self._facts, tensors_in(arguments)
        draws = spec.may_draw(arguments)
        self._touched.update(map(storage_id, outputs) if spec.computes else ())
        if draws:
            drawn = outputs[spec.is_dropout : spec.is_dropout + 1]
            is_mask = spec.draw is not None and spec.draw.distribution in (Distribution.BERNOULLI, Distribution.DROPOUT)
            tolerance = match_tolerance(drawn[0].dtype) if drawn and drawn[0].is_floating_point() and not is_mask else 0
            self._runs.unseen_draws += not (drawn and self._runs.observer.has_seen(drawn[0], tolerance))
        if (spec.is_matmul or spec.is_convolution) and any(each.dtype is torch.float32 for each in outputs):
            modes = devices.describe(outputs[0].device).modes
            if REDUCED_PRODUCTS in modes or (spec.is_convolution and REDUCED_CONVOLUTIONS in modes):
                facts.reduced_nodes.add(self.position)
        if spec.computes and (draws or not spec.is_aten or spec.has(OpFlag.DEPENDS_ON_DTYPE)):
            facts.native_nodes.add(self.position)
        is_bit_cast = spec.kind is OpKind.VIEW and isinstance(arguments.get("dtype"), torch.dtype)
        facts.can_widen &= not (is_bit_cast and any(each.is_floating_point() for each in (*inputs, *outputs)))

    def dispatch(self, op: Any, types: tuple[type, ...], args: Args, kwargs: Kwargs) -> Any:
        if (autograd_node := current_autograd_node()) is not None and self._positions:
            number = autograd_node._sequence_nr()
            self._select(self._positions[max(bisect_right(self._first_numbers, number) - 1, 0)])
            self.precision = None if number in self.conversions else self.precision
        if self.stand_in and is_stateful(op, args, kwargs):
            return self.stand_in.run(op, args, kwargs, partial(self._trace_copy, op))
        return super().dispatch(op, types, args, kwargs)

    def _trace_copy(self, op: OpOverload, source: Tensor, target: Tensor) -> None:
        if self._trace is not None:
            self._trace.add(self.position, str(op), False, [source], [target])

    def _select(self, position: int) -> None:
        self.position = position
        self.precision = None if position in self._facts.native_nodes else self._run_precision
        self.rounding = self._facts.roundings.get(position)


def _without_bias(spec: OpSpec, arguments: Kwargs, outputs: list[Tensor]) -> list[Tensor]:
    """Return the result of a matmul or a convolution without its bias, or nothing if it has none."""
    if spec.is_convolution and isinstance(bias := arguments.get("bias"), Tensor):
        return [outputs[0] - bias.view(-1, *[1] * (outputs[0].dim() - 2))]
    matmuls = spec.matmul_operands(arguments) if spec.is_aten and not spec.has(OpFlag.IN_PLACE) else []
    return [outputs[0] - each.beta * each.bias for each in matmuls[:1] if each.bias is not None]


def output_label(position: int) -> str:
    """Return the label of an output."""
    return f"output {position}"


def input_label(program: Program, position: int) -> str:
    """Return the label of an input that the graph may write."""
    return f"`{program.input_names[position]}`"


def gradient_label(program: Program, position: int) -> str:
    """Return the label of an input's gradient."""
    return f"the gradient of `{program.input_names[position]}`"


def as_outputs(values: dict[str, Any]) -> Outputs:
    """Return the tensors and numbers among labelled values, all as detached tensors."""
    with no_modes():
        numbers = {k: torch.tensor(v, device="cpu") for k, v in values.items() if isinstance(v, int | float)}
        return numbers | {label: value.detach() for label, value in values.items() if isinstance(value, Tensor)}


def distance(got: Outputs, native: Outputs) -> float:
    """Return a rough measure of how far the outputs of two runs are apart."""
    pairs = ((sketch_of(native[label]), sketch_of(value)) for label, value in got.items() if label in native)
    return math.fsum(min(one.distance(other), 2.0) for one, other in pairs if one and other)


def _converted(values: Any, dtype_of: Any) -> Any:
    """Return the nested values with each tensor in its new dtype. The conversion itself is not part of the run."""

    def convert(value: Any) -> Any:
        if isinstance(value, Tensor) and (dtype := dtype_of(value)) != value.dtype:
            with no_modes():
                return value.to(dtype)
        return value

    return tree_map(convert, values)

"""Checks one run of a compiled graph: its outputs when it returns, and its gradients after the backward pass."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from msgspec import structs
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from msprobe_lite.capture.composites import are_plain
from msprobe_lite.capture.padding import Padding
from msprobe_lite.capture.sampled_call import SampledCall
from msprobe_lite.capture.shadow.isolation import Settings, ShadowChecker, out_of_memory_as_gap, run_isolated
from msprobe_lite.capture.shadow.memory import Kept, MemoryGuard, copy_tensors
from msprobe_lite.capture.shadow.mode import ProtectedWrite
from msprobe_lite.capture.snapshot.host_copy import is_freed, stored_bytes
from msprobe_lite.capture.sources.compiled import eager
from msprobe_lite.capture.sources.compiled.evidence import with_evidence
from msprobe_lite.capture.sources.compiled.gradients import GraphGradients
from msprobe_lite.capture.sources.compiled.narrowing import Suspects, Trace
from msprobe_lite.capture.sources.compiled.program import Node, Program
from msprobe_lite.capture.sources.compiled.sketches import Observer, match_tolerance
from msprobe_lite.capture.sources.compiled.stateful import NotRecorded, StatefulCalls, is_argument
from msprobe_lite.capture.sources.function_gradients import InputGradients, OutputGradients
from msprobe_lite.capture.torch_compat.state import no_modes, storage_id
from msprobe_lite.errors import NotCapturable
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import OutputResult, Result, RuleName, Status, api_name
from msprobe_lite.records.shadow import Outputs
from msprobe_lite.records.tree import tensors_in

# An input up to this size may be written without a sign of that in the graph, as the statistics of a batch norm are.
_SMALL_BYTES = 1 << 20
_MAX_NAMED_NODES = 4
# Marks the place of a tensor among the inputs.
_TENSOR = object()


@dataclass(eq=False)
class CompiledGraph:
    """A graph that Dynamo has given to a backend."""

    program: Program
    # The function that was compiled, and the backend, as a reproducer can name it.
    function_name: str
    backend: str
    # It has turned out to write an input without a sign of that, so all are copied from now on.
    writes_any_input: bool = False
    # The compiler replays it as a device graph, so the dispatcher never shows the operators that it calls.
    is_replayed: bool = False
    has_verdict: bool = False
    # It calls an operator that cannot be run a second time.
    is_stateful: bool = False


class GraphCheck:
    """Copies the inputs of a run that is about to start. `finish` checks it.

    Args:
        graph: What runs.
        inputs: The arguments of the run, followed by the graph's own weights.
        sampled: Sends the verdicts.
        checker: Compares the outputs.
        path_of: Returns the path of a node's module, or an empty string.
        charge: Takes the seconds that a part of the check has cost.
        begin_call: Has an operator of the eager run checked by itself.

    Raises:
        NotCapturable: The inputs cannot be copied.
    """

    def __init__(
        self,
        graph: CompiledGraph,
        inputs: list[Any],
        sampled: SampledCall,
        checker: ShadowChecker,
        path_of: Callable[[Node], str],
        charge: Callable[[float], None],
        begin_call: eager.BeginCall,
    ) -> None:
        self._graph, self._program, self._sampled, self._checker = graph, graph.program, sampled, checker
        # Whether the run has replayed device graphs, and whether they have kept it from being checked.
        self.has_replays = self.is_postponed = False
        self._path_of, self._charge, self._device = path_of, charge, sampled.info.device
        tensors = {position: value for position, value in enumerate(inputs) if isinstance(value, Tensor)}
        if len(tensors) < len(tensors_in(inputs)) or not are_plain([*tensors.values()]):
            raise NotCapturable("one of its inputs is a list, a sparse tensor or a tensor subclass")
        padding = Padding(*sampled.header.padding) if sampled.header.padding else None
        self.observer, self._backward_observer = Observer(self._device, padding), Observer(self._device)
        wanted = {position for position, each in tensors.items() if each.requires_grad and torch.is_grad_enabled()}
        self._writable = {
            position
            for position, tensor in tensors.items()
            if position in self._program.written or graph.writes_any_input or stored_bytes(tensor) <= _SMALL_BYTES
        }
        copies = self._copy(tensors, self._writable)
        if not wanted:  # a record has no gradients
            uncopied = {storage_id(tensor) for position, tensor in tensors.items() if position not in copies}
            self.observer.stateful = StatefulCalls(uncopied, padding)
        before = [copies.get(position, value) for position, value in enumerate(inputs)]
        self._runs = eager.EagerRuns(
            self._program, before, self._writable, wanted, Settings(self._device), self.observer, begin_call
        )
        named = {str(position): tensors[position] for position in wanted}
        self._recorder: GraphGradients | None = GraphGradients(named, self._backward_observer)

    def finish(self, inputs: list[Any], result: Any) -> None:
        """Check the outputs and the written inputs of the run, and have its gradients checked."""
        outputs, recorder, self._recorder = tree_flatten(result)[0], self._recorder, None
        if self.observer.has_seen_capture:
            self.is_postponed = True
            return
        self._graph.is_replayed |= self.observer.has_seen_warm_up
        values = {eager.output_label(position): value for position, value in enumerate(outputs)}
        values |= {eager.input_label(self._program, position): inputs[position] for position in self._writable}
        status = self._check_and_send(self._sampled.header, lambda: self._check_forward(eager.as_outputs(values)))
        written = [value if position in self._program.written else None for position, value in enumerate(inputs)]
        has_nodes = any(tensor.requires_grad for tensor in tensors_in([outputs, written]))
        before, self._runs.inputs = self._runs.inputs, []
        if status in (Status.SKIP, Status.ERROR) or not (recorder and recorder.input_names and has_nodes):
            return
        began = time.perf_counter()
        try:
            # A weight may be updated or freed before the backward pass has ended.
            with no_modes(), torch.no_grad(), out_of_memory_as_gap():
                kept = Kept(tensors_in(before))
            others = [_TENSOR if isinstance(each, Tensor) else each for each in before]
            on_done = partial(self._on_gradients, kept, others)
            recorder.register_hooks([*outputs, *written], on_done, self._skip_gradients)
        except Exception as error:
            self._skip_gradients(error)
        self._charge(time.perf_counter() - began)

    def _copy(self, tensors: dict[int, Tensor], positions: set[int]) -> dict[int, Tensor]:
        chosen = [tensors[position] for position in positions]
        if any(map(is_freed, tensors.values())):
            raise NotCapturable("the memory of one of its inputs is freed")
        MemoryGuard(self._device).reserve(sum(map(stored_bytes, chosen)))
        with no_modes(), torch.no_grad(), torch.inference_mode(False), out_of_memory_as_gap():
            return dict(zip(positions, copy_tensors(chosen), strict=True))

    def _check_forward(self, got: Outputs) -> Call:
        runs, header = self._runs, self._sampled.header
        if not are_plain([*got.values()]):
            raise NotCapturable("one of its outputs is a sparse tensor or a tensor subclass")
        if op := self.observer.draws_in_python:
            raise NotCapturable(
                f"it cannot be run a second time, because {op} in it draws from Python's or NumPy's generator"
            )
        if stateful := self.observer.stateful:
            if stateful.error:
                raise stateful.error
            got |= stateful.arguments
        native = self._run_with_best_draws(got)
        # Which of a call's arguments are inputs of the graph, or views of them, is the compiler's choice.
        for label in filter(is_argument, got.keys() ^ native.keys()):
            del (got if label in got else native)[label]
        if missing := sorted(got.keys() ^ native.keys()):
            message = f"{missing[0]} is missing from either its results or those of eager code"
            wrong = OutputResult("", Status.ERROR, RuleName.LAYOUT, message)
            return replace(header, verdict=Result(header.op, header.origin, Status.ERROR, message, (wrong,)))
        for position in self._writable:
            label, before = eager.input_label(self._program, position), runs.inputs[position]
            if _is_same(got[label], before) and _is_same(native[label], before):
                del got[label]
        verdict = self._checker.compare(header, got, runs.shadows(native))
        return self._located(header, verdict, got, self.observer)

    def _run_with_best_draws(self, got: Outputs) -> Outputs:
        """Return the native run. Its random operators draw as in eager code or as in inductor's, whichever fits."""
        runs = self._runs
        native = runs.run()
        if not runs.facts.replaced_draws or not (misfit := (runs.unseen_draws, eager.distance(got, native)))[1]:
            return native
        runs.draws_like_inductor = True
        native = runs.run()
        runs.draws_like_inductor = (runs.unseen_draws, eager.distance(got, native)) < misfit
        return native if runs.draws_like_inductor else runs.run()

    def _on_gradients(
        self, kept: Kept, others: list[Any], of_outputs: OutputGradients, of_inputs: InputGradients
    ) -> None:
        if not (of_outputs and of_inputs):
            return
        runs, header = self._runs, self._backward_header()

        def check() -> Call:
            tensors = iter(kept.take())
            runs.inputs = [next(tensors) if each is _TENSOR else each for each in others]
            runs.output_gradients, got = of_outputs, {}
            for name, parts in of_inputs.items():
                like = runs.inputs[int(name)]
                terms = (part.take()[0].sum_to_size(like.shape).to(like.dtype) for part in parts)
                got[eager.gradient_label(self._program, int(name))] = sum(terms, torch.zeros_like(like))
            of_inputs.clear()
            verdict = self._checker.compare(header, got, runs.shadows(runs.run()))
            return self._located(header, verdict, got, self._backward_observer)

        self._check_and_send(header, check)
        runs.inputs, runs.output_gradients = [], {}

    def _skip_gradients(self, error: Exception) -> None:
        self._sampled.send(self._sampled.skipped(error, self._backward_header()))

    def _backward_header(self) -> Call:
        header = self._sampled.header
        return replace(header, origin=structs.replace(header.origin, phase="backward"))

    def _check_and_send(self, header: Call, check: Callable[[], Call]) -> Status:
        began = time.perf_counter()
        try:
            call = run_isolated(self._device, check)
        except Exception as error:
            self._graph.writes_any_input |= isinstance(error, ProtectedWrite)
            self.is_postponed = self.has_replays and isinstance(error, NotRecorded)
            call = self._sampled.skipped(error, header)
        self._charge(time.perf_counter() - began)
        if not self.is_postponed:
            self._graph.has_verdict = True
            self._sampled.send(call)
        return call.verdict.status if call.verdict else Status.SKIP

    def _located(self, header: Call, verdict: Result, got: Outputs, observer: Observer) -> Call:
        """Return the record of a verdict. That of an error names the first wrong nodes, and has the evidence."""
        if verdict.status is not Status.ERROR:
            return replace(header, verdict=verdict)
        if self._runs.unseen_draws:
            raise NotCapturable("it differs from eager code, but it may have drawn other random numbers")
        trace, in_backward = Trace(observer.padding), bool(self._runs.output_gradients)
        native = self._runs.run(trace=trace)
        wrong = [native[each.label] for each in verdict.outputs if each.status is Status.ERROR]
        observer.add([*got.values()])
        origin, blamed = header.origin, []
        if suspects := trace.suspects(wrong, observer.seen, match_tolerance(self._runs.narrowest_dtype), in_backward):
            first, blamed = self._program.nodes[suspects.nodes[0]], suspects.nodes
            source = f"{first.filename}:{first.line}" if first.filename else origin.source
            origin = structs.replace(origin, module=self._path_of(first) or origin.module, source=source)
            message = f"{self._describe(suspects, in_backward)}; {verdict.message}"
            verdict = structs.replace(verdict, origin=origin, message=message)
        call = replace(header, origin=origin, verdict=verdict)
        if self.observer.stateful and self.observer.stateful.arguments:  # a reproducer would lack the state
            return call
        return with_evidence(call, self._graph.backend, self._runs, blamed, got, native)

    def _describe(self, suspects: Suspects, in_backward: bool) -> str:
        names = [f"`{self._program.nodes[position].name}`" for position in suspects.nodes]
        if len(names) == 1:
            place = f"the node {names[0]}" + f" ({api_name(suspects.op)})" * in_backward
        elif len(names) <= _MAX_NAMED_NODES:
            place = f"the nodes {', '.join(names)}"
        else:
            place = f"the {len(names)} nodes from {names[0]} to {names[-1]}"
        kernel = f", computed by {suspects.kernel}" if suspects.kernel else ""
        return f"the first wrong value is in {'the backward of ' * in_backward}{place}{kernel}"


def name_of(graph: CompiledGraph, variables: dict[str, Any]) -> tuple[str, nn.Module | None]:
    """Return the name for a graph's rows, and the module whose method it is, from the compiled frame's variables."""
    roots = ("self", *(node.module[0] for node in graph.program.nodes if node.module))
    module = next((each for each in map(variables.get, roots) if isinstance(each, nn.Module)), None)
    return (graph.function_name if module is None else type(module).__name__), module


def _is_same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())

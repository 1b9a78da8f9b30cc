"""Wraps each graph that a backend of `torch.compile` returns, and has some of its runs checked."""

import re
import sys
import time
from collections.abc import Callable, Hashable
from functools import partial
from types import FrameType, ModuleType
from typing import Any, ClassVar

import torch
from torch._ops import OpOverload

from msprobe_lite.capture import devices
from msprobe_lite.capture.context.frames import frames, variables_of
from msprobe_lite.capture.context.modules import is_capture_disabled
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs, kernel_of
from msprobe_lite.capture.monitors.unseen_writes import Place
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sampled_call import OnResult, SampledCall
from msprobe_lite.capture.sampling.signature import bucket_key, signature_key
from msprobe_lite.capture.shadow.isolation import ShadowChecker
from msprobe_lite.capture.sources.base import Source
from msprobe_lite.capture.sources.compiled.check import CompiledGraph, GraphCheck, name_of
from msprobe_lite.capture.sources.compiled.program import Node, Program, path_of_node
from msprobe_lite.capture.sources.compiled.sketches import current_observer, run_inductor_graph
from msprobe_lite.capture.sources.compiled.stateful import may_be_stateful
from msprobe_lite.capture.sources.graphs.check import OnWrapper
from msprobe_lite.capture.sources.graphs.source import GraphSource, StatefulRun
from msprobe_lite.capture.torch_compat.imports import ImportHook
from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.capture.torch_compat.state import (
    current_autograd_node,
    in_backward,
    in_fake_mode,
    in_func_transform,
    is_jit_tracing,
)
from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.gaps import UnseenWork
from msprobe_lite.records.metadata import Phase
from msprobe_lite.records.tree import tensors_in

# Dynamo keeps each graph in a global variable of the compiled function, with a name that starts like this.
_GRAPH_VARIABLE = "__compiled_fn"
# Under `mode="reduce-overhead"`, their method `run` makes the first run of a graph, in the pool of a device graph.
_WARM_UP_CLASSES = {"torch._inductor.cudagraph_trees": "CUDAWarmupNode", "torch_npu.npu._graph_tree": "NPUWarmupNode"}
_ONLY_REPLAYED = (
    "Compiled.{} has only run with graph replays inside, which hide what it is compared by; "
    "send a batch that is larger than the largest captured graph"
)
_NOT_WRAPPED = "a graph that was compiled before attach ran, and its generated kernels are not checked"


class CompiledSource(Source):
    """Checks the graphs that are compiled while it is installed, or were under an earlier session.

    The wrapper lies inside Dynamo's own, where nothing is traced. So it causes no graph break and no recompilation.

    Args:
        checker: Compares a graph's outputs with its eager runs.
        graphs: Notes a compiled graph that runs while a device graph is being captured.
    """

    current: ClassVar["CompiledSource | None"] = None

    def __init__(self, checker: ShadowChecker, graphs: GraphSource) -> None:
        super().__init__()
        self._checker, self._graphs = checker, graphs
        self._hooks: list[ImportHook | Patch] = []

    def install(self, pipeline: CapturePipeline) -> None:
        """Patch Dynamo and inductor once they are imported, and notice the graphs that were compiled before."""
        super().install(pipeline)
        CompiledSource.current = self
        self._hooks.append(ImportHook("torch._dynamo.output_graph", self._patch_dynamo, pipeline.internal_error))
        self._hooks.append(ImportHook("torch._inductor.output_code", self._patch_inductor, pipeline.internal_error))
        for module, name in _WARM_UP_CLASSES.items():
            self._hooks.append(ImportHook(module, partial(self._patch_warm_up, name), pipeline.internal_error))
        _mark_unwrapped_graphs()

    def uninstall(self) -> None:
        """Let the wrapped graphs run unchecked."""
        super().uninstall()
        if CompiledSource.current is self:
            CompiledSource.current = None
        while self._hooks:
            self._hooks.pop().remove()

    def run(self, graph: CompiledGraph, compiled: Callable[..., Any], args: Args) -> Any:
        """Return the result of one run of a graph, and check it if it is its turn."""
        if self._graphs.is_capturing and graph.is_stateful:  # it cannot be repeated, so its calls are noted one by one
            with self.pipeline.locating_by_weights(args):
                return compiled(*args)
        if self._graphs.is_capturing:
            return self._graphs.note_opaque(partial(_run, graph, compiled), args, {}, partial(compiled, *args))
        if not graph.is_stateful:
            return self._run_in_turn(graph, compiled, args)
        with self._graphs.inside(StatefulRun(args, _record_in_observer, _give_up_check)):
            return self._run_in_turn(graph, compiled, args)

    def _run_in_turn(self, graph: CompiledGraph, compiled: Callable[..., Any], args: Args) -> Any:
        pipeline, lengths = self.pipeline, graph.program.lengths
        if is_capture_disabled() and not pipeline.enclosing.op:
            return compiled(*args)
        variant = (in_backward(), bucket_key("", "", [args[position] for position in lengths]) if lengths else 0)
        is_turn = pipeline.take_turn(graph, variant) and not (in_func_transform() or in_fake_mode() or is_jit_tracing())
        if not (is_turn or self.is_active):
            return compiled(*args)
        writes = pipeline.unseen_writes
        mark = writes.mark()
        with pipeline.locating_by_weights(args):
            result = self._run_checked(graph, compiled, variant, args) if is_turn else compiled(*args)
        writes.take_since(mark)
        writes.mark_written([args, result])
        return result

    def _run_checked(self, graph: CompiledGraph, compiled: Callable[..., Any], variant: Hashable, args: Args) -> Any:
        pipeline, began, inputs = self.pipeline, time.perf_counter(), [*args, *graph.program.state.values()]
        charge = partial(pipeline.charge_turn, graph, variant)
        checks: list[GraphCheck] = []
        signatures: set[Hashable] = set()
        try:
            variables = _variables_of_compiled_frame()
            name, module = name_of(graph, variables)
            nodes = {node.module: node for node in graph.program.nodes}
            paths = {words: path_of_node(node, variables, pipeline.path_of) for words, node in nodes.items()}
            place = pipeline.place()
            place = place._replace(
                location=((module is not None and pipeline.path_of(module)) or place.location[0], *place.location[1:])
            )
        except Exception as error:
            pipeline.drop_call("a compiled graph", error)
            place = None
        if place is None:
            return compiled(*args)

        def path_of(node: Node) -> str:
            return paths.get(node.module, "")

        def begin_call(op: OpOverload, args: Args, kwargs: Kwargs, node: Node) -> OnResult | None:
            """Check one call of each signature in a replayed graph, because the eager run shares their faults."""
            spec = lookup(op)
            if not (graph.is_replayed and spec.computes and (spec.is_aten or spec.reference)) or spec.is_elementwise:
                return None
            phase: Phase = "forward" if current_autograd_node() is None else "backward"
            if (signature := signature_key(str(op), phase, (*args, *kwargs.values()))) in signatures:
                return None
            signatures.add(signature)
            where = Place((path_of(node) or place.location[0], node.filename, node.line, ""), phase)
            return pipeline.begin(kernel_of(op), args, kwargs, is_chosen=True, place=where).finish

        def capture(sampled: SampledCall, _args: Args, _kwargs: Kwargs) -> OnResult:
            sampled.charge()
            checks.append(GraphCheck(graph, inputs, sampled, self._checker, path_of, charge, begin_call))
            return partial(checks[0].finish, inputs)

        kernel = Kernel(CallKind.COMPILED_GRAPH.op(name), is_wrapper=True)
        # The graph is part of the signature, so that a checked graph does not make up for another one.
        tensors = {"inputs": _first_on_device(inputs)}
        pending = pipeline.begin(kernel, (f"{id(graph)}",), tensors, capture, is_chosen=True, place=place)
        charge(time.perf_counter() - began)
        if not checks:
            return compiled(*args)
        replays = self._graphs.replays
        with checks[0].observer.observing():
            result = compiled(*args)
        checks[0].has_replays = self._graphs.replays > replays
        pending.finish(result)
        if graph.has_verdict:
            pipeline.postponed.pop(graph, None)
        elif checks[0].is_postponed:
            pipeline.postponed[graph] = _ONLY_REPLAYED.format(name)
        return result

    def _patch_dynamo(self, output_graph: ModuleType) -> None:
        self._hooks.append(Patch(output_graph.OutputGraph, "call_user_compiler", self._compile))

    def _patch_inductor(self, output_code: ModuleType) -> None:
        self._hooks.append(Patch(output_code.CompiledFxGraph, "__call__", run_inductor_graph))

    def _patch_warm_up(self, name: str, module: ModuleType) -> None:
        if hasattr(module, name):
            self._hooks.append(Patch(getattr(module, name), "run", self._warm_up))

    def _warm_up(self, run: Callable[..., Any], *args: Any) -> Any:
        if (observer := current_observer()) is not None:
            observer.has_seen_warm_up = True
        with self._graphs.warming_up():
            return run(*args)

    def _compile(self, call_backend: Callable[..., Any], output: Any, module: Any, *args: Any) -> Any:
        """Return what the backend makes of a graph, wrapped. A graph that is exported or saved stays as it is."""
        if is_saved := getattr(output, "package", None) is not None:
            self.pipeline.report_blind_spot(
                UnseenWork.COMPILED_CODE, "a graph is compiled to be saved, and is not checked"
            )
        if output.export or is_saved:
            return call_backend(output, module, *args)
        graph = None
        try:
            name = re.sub(r"^torch_dynamo_resume_in_|_at_\d+$", "", output.root_tx.f_code.co_name)
            graph = CompiledGraph(Program(module), name.strip("<>"), _backend_name(output.compiler_fn))
            graph.is_stateful = any(may_be_stateful(node.target) for node in graph.program.nodes)
        except Exception as error:
            self.pipeline.internal_error("a compiled graph", error)
        compiled = call_backend(output, module, *args)
        if graph is None:
            return compiled

        def run_checked_graph(*args: Any) -> Any:
            return _run(graph, compiled, *args)

        return run_checked_graph


def _run(graph: CompiledGraph, compiled: Callable[..., Any], *args: Any) -> Any:
    source = CompiledSource.current
    return compiled(*args) if source is None else source.run(graph, compiled, args)


def _record_in_observer() -> OnWrapper | None:
    observer = current_observer()
    return observer.stateful.record if observer and observer.stateful else None


def _give_up_check() -> None:
    if observer := current_observer():
        observer.stateful, observer.has_seen_capture = None, True


def _first_on_device(inputs: list[Any]) -> list[torch.Tensor]:
    tensors = tensors_in(inputs)
    device = devices.device_of(tensors, None)
    return [tensor for tensor in tensors if tensor.device == device][:1]


def _variables_of_compiled_frame() -> dict[str, Any]:
    def calls_a_graph(frame: FrameType) -> bool:
        return any(name.startswith(_GRAPH_VARIABLE) for name in frame.f_code.co_names)

    frame = next(filter(calls_a_graph, frames()), None)
    return {} if frame is None else {**frame.f_globals, **variables_of(frame)}


def _backend_name(backend: Any) -> str:
    """Return the name by which a reproducer can ask for the backend, or an empty string."""
    while not hasattr(backend, "compiler_name") and (inner := getattr(backend, "_torchdynamo_orig_backend", None)):
        backend = inner
    if (name := getattr(backend, "compiler_name", "")) in torch._dynamo.list_backends(()):
        return str(name)
    function = getattr(backend, "compiler_fn", backend)
    module, name = getattr(function, "__module__", "__main__"), getattr(function, "__qualname__", "")
    return f"{module}:{name}" if module != "__main__" and name.isidentifier() else ""


def _mark_unwrapped_graphs() -> None:
    """Have each graph that was compiled out of our sight report itself when it runs. Its program is lost by now."""
    manager = getattr(getattr(sys.modules.get("torch._dynamo.utils"), "CleanupManager", None), "instance", None)
    for hook in [hook for hooks in ([*manager.values.values()] if manager else ()) for hook in hooks]:
        graph = hook.scope.get(hook.name) if hook.name.startswith(_GRAPH_VARIABLE) else None
        if graph is not None and getattr(graph, "__module__", "") != __name__:  # Dynamo's wrapper copies the name
            hook.scope[hook.name] = _reporting(graph)


def _reporting(graph: Callable[..., Any]) -> Callable[..., Any]:
    def run_unchecked_graph(*args: Any) -> Any:
        if (source := CompiledSource.current) is not None:
            source.pipeline.report_blind_spot(UnseenWork.COMPILED_CODE, _NOT_WRAPPED)
        return graph(*args)

    return torch._dynamo.disable(run_unchecked_graph)  # type: ignore[no-any-return,no-untyped-call,unused-ignore]

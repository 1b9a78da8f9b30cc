"""Runs the noted calls of a graph eagerly beside one replay, has them checked, and compares the two."""

from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_flatten, tree_map_only

from msprobe_lite.capture.kernel import Args, Kwargs
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sampled_call import SampledCall
from msprobe_lite.capture.shadow.isolation import Settings, ShadowChecker, out_of_memory_as_gap, run_isolated
from msprobe_lite.capture.shadow.memory import MemoryGuard, NoMemory, spare_bytes
from msprobe_lite.capture.shadow.mode import IndexRanges, Perturbation, ShadowMode
from msprobe_lite.capture.sources.extensions import may_have_extensions
from msprobe_lite.capture.sources.graphs.memory import Memory, View
from msprobe_lite.capture.sources.graphs.tape import NotedCall, NotedWrapper, Tape
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.errors import NotCapturable
from msprobe_lite.operators.libraries import acts_only_on_arguments
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import Status, api_name
from msprobe_lite.records.shadow import Outputs, ShadowRuns
from msprobe_lite.records.tree import tensors_in

# A tensor that a replay writes is copied before it, after it, and once more for each eager run that is kept.
_COPIES_PER_TENSOR = 6

# Is given a wrapper's call, and a function that makes it and returns its result. It must call that function once.
OnWrapper = Callable[[OpOverload, Args, Kwargs, Callable[[], Any]], Any]


class ReplayCheck:
    """Copies what a replay that is about to start will overwrite. Until `finish`, nothing waits for the device.

    Args:
        tape: The graph's calls.
        sampled: Sends the verdict on the replay.
        is_deferred: `finish` comes only after the user's program has gone on, so the inputs are copied too.
        on_wrapper: Is shown the tape's wrappers in the eager run.

    Example:
        check = ReplayCheck(tape, sampled, is_deferred=False)
        graph.replay()
        check.copy_outputs()
        check.finish(pipeline, checker, positions_to_check)
    """

    def __init__(
        self, tape: Tape, sampled: SampledCall, is_deferred: bool, on_wrapper: OnWrapper | None = None
    ) -> None:
        self._on_wrapper = on_wrapper
        self._tape, self._sampled, self._settings = tape, sampled, Settings(tape.device)
        self.calls = list(tape.calls)
        written = {view.memory for call in self.calls for view in call.written if view.memory.is_external}
        inputs = {each for each in tape.externals if not each.is_weight} if is_deferred else tape.reused
        room, self._before = spare_bytes(tape.device) // _COPIES_PER_TENSOR, dict[Memory, Any]()
        with no_modes(), torch.inference_mode(False), out_of_memory_as_gap():
            for memory in sorted(written | inputs, key=lambda each: each.nbytes):
                if (room := room - memory.nbytes) >= 0:
                    self._before[memory] = memory.storage().clone()
            if not tape.reused <= self._before.keys():
                raise NoMemory
            # Writing a cache a second time changes nothing, so the others are taken as the replay has left them.
            self._has_all_inputs = (written | inputs) <= self._before.keys()
            views = [each for each in tape.outputs if each.memory in self._before or not each.memory.is_external]
            self._views = _labelled(views)
            MemoryGuard(tape.device).reserve(sum(each.memory.nbytes for each in views))
            # They are allocated now, because that can wait for the device.
            self._got = {label: torch.empty_like(_real(view)) for label, view in self._views.items()}
        self._index_ranges: IndexRanges = {}
        self._gap, self._has_drawn = "", False

    def copy_outputs(self) -> None:
        """Queue the copies of what the replay has written."""
        with no_modes(), torch.inference_mode(False):
            for label, view in self._views.items():
                self._got[label].copy_(_real(view))

    def finish(self, pipeline: CapturePipeline, checker: ShadowChecker, positions: Container[int]) -> None:
        """Run the calls, show those at these positions to the pipeline, and send the verdict on the replay."""
        try:
            call = run_isolated(self._tape.device, lambda: self._check(pipeline, checker, positions))
        except Exception as error:
            call = self._sampled.skipped(error)
        self._sampled.send(call)

    def _check(self, pipeline: CapturePipeline, checker: ShadowChecker, positions: Container[int]) -> Call:
        header, device = self._sampled.header, self._tape.device
        pipeline.enclosing.op = header.op
        native = self._run(_TapeMode(self._settings, self._index_ranges, None, pipeline, positions), self._on_wrapper)
        pipeline.enclosing.op = ""
        if gap := self._tape.gap or self._gap:
            raise NotCapturable(f"its calls are checked, but not that a replay gives their results: {gap}")

        def perturbed(seed: int, direction: int) -> Outputs:
            return self._run(_TapeMode(self._settings, self._index_ranges, Perturbation(seed, direction, device)))

        runs = ShadowRuns("an eager run of its calls", native, lambda: native, perturbed)
        verdict = checker.compare(header, self._got, runs)
        if verdict.status is Status.ERROR and (doubt := self._doubt()):
            raise NotCapturable(f"{verdict.message}; but {doubt}")
        return replace(header, verdict=verdict)

    def _doubt(self) -> str:
        """Return why a correct replay might differ from the eager run, or nothing."""
        if not self._has_all_inputs:
            return "not all that it writes could be copied first"
        if self._has_drawn:
            return "it may have drawn other random numbers"
        return "an extension's kernel may be part of it" if may_have_extensions() else ""

    def _run(self, mode: "_TapeMode", on_wrapper: OnWrapper | None = None) -> Outputs:
        storages: dict[Memory, Any] = {}
        private: set[Memory] = set()
        externals = set(self._tape.externals)
        last_uses = {view.memory: call for call in self.calls for view in (*call.views(), *filter(None, call.results))}
        memory_guard = MemoryGuard(self._tape.device)

        def tensor_for(view: View) -> Tensor:
            if (memory := view.memory).is_external and memory not in storages and memory not in externals:
                storages[memory] = _with_layout(None, view)  # what lies there now could be any index
            elif memory not in storages:
                storages[memory] = self._before[memory] if memory in self._before else memory.storage()
            return view.on(storages[memory])

        def own_copies(call: NotedCall) -> None:
            for view in call.written:
                if view.memory.is_external and view.memory not in private:
                    memory_guard.reserve(view.memory.nbytes)
                    storages[view.memory] = tensor_for(view).untyped_storage().clone()
                    private.add(view.memory)

        def run_calls(span: range) -> None:
            for position in span:
                call = self.calls[position]
                with no_modes():
                    own_copies(call)
                    args, kwargs = tree_map_only(View, tensor_for, (call.args, call.kwargs))
                mode.position, mode.call = position, call
                results = self._run_call(mode, call, args, kwargs)
                for noted, tensor in zip(call.results, results, strict=True):
                    if noted is not None and noted.memory not in storages:
                        storages[noted.memory] = _with_layout(tensor, noted)
                for memory in {view.memory for view in (*call.views(), *filter(None, call.results))}:
                    if last_uses[memory] is call and memory not in kept:
                        del storages[memory]

        def run_wrapper(wrapper: NotedWrapper) -> Any:
            run_calls(wrapper.span)
            with no_modes():
                return tree_map_only(View, tensor_for, wrapper.result)

        wrappers = self._tape.wrappers if on_wrapper else []
        values = tree_flatten([(each.args, each.kwargs, each.result) for each in wrappers])[0]
        kept, start = {view.memory for view in (*self._views.values(), *values) if isinstance(view, View)}, 0
        with mode:
            for wrapper in wrappers:
                assert on_wrapper is not None
                run_calls(range(start, wrapper.span.start))
                with no_modes():
                    for position in wrapper.span:
                        own_copies(self.calls[position])
                    args, kwargs = tree_map_only(View, tensor_for, (wrapper.args, wrapper.kwargs))
                on_wrapper(wrapper.op, args, kwargs, partial(run_wrapper, wrapper))
                start = wrapper.span.stop
            run_calls(range(start, len(self.calls)))
        self._has_drawn |= mode.has_drawn
        return {label: tensor_for(view) for label, view in self._views.items()}

    def _run_call(self, mode: ShadowMode, call: NotedCall, args: Args, kwargs: Kwargs) -> list[Tensor | None]:
        """Return the tensors that a call returns. Zeros stand in for those of a call that must not run again."""
        if call.kernel is None:
            mode.has_drawn = True  # a compiled graph may draw
            with no_modes(), mode.generators.as_default(self._tape.device):
                return [*tensors_in(call.run(*args, **kwargs))]
        if call.kernel.allocates or acts_only_on_arguments(call.run):
            return [*tensors_in(call.run(*args, **kwargs))]
        self._gap = f"{api_name(call.kernel.name)} in it cannot be run a second time"
        return [None] * len(call.results)


class _TapeMode(ShadowMode):
    """Shows the chosen calls to the pipeline, each with the place at which the capture met it."""

    def __init__(
        self,
        settings: Settings,
        index_ranges: IndexRanges,
        perturbation: Perturbation | None,
        pipeline: CapturePipeline | None = None,
        positions: Container[Any] = (),
    ) -> None:
        super().__init__(settings, set(), index_ranges, perturbation)
        self._pipeline, self._positions = pipeline, positions
        self.call: NotedCall | None = None

    def run_operator(self, op: OpOverload, args: Args, kwargs: Kwargs, arguments: Kwargs) -> Any:
        call, pending = self.call, None
        if self._pipeline and call and call.kernel and call.run is op and self.position in self._positions:
            pending = self._pipeline.begin(call.kernel, args, kwargs, is_chosen=True, place=call.place)
        result = super().run_operator(op, args, kwargs, arguments)
        if pending is not None:
            pending.finish(result)
        return result


def _real(view: View) -> Tensor:
    return view.on(view.memory.storage())


def _with_layout(tensor: Tensor | None, view: View) -> Any:
    """Return a storage in which a result lies as it did in the capture."""
    with no_modes():
        if tensor is not None and View.of(tensor, view.memory) == view:
            return tensor.untyped_storage()
        storage = torch.zeros(view.memory.nbytes, dtype=torch.uint8, device=view.memory.device).untyped_storage()
        if tensor is not None and tensor.shape == view.shape and 0 not in view.strides:
            view.on(storage).copy_(tensor)
        return storage


def _labelled(views: list[View]) -> dict[str, View]:
    labelled: dict[str, View] = {}
    for view in views:
        module, filename, line, _ = view.memory.place.location
        where = ", ".join(filter(None, (module, f"{filename.rpartition('/')[2]}:{line}")))
        label = f"`{view.memory.name}`" if view.memory.name else f"the tensor from {where}"
        labelled[f"{label} ({len(labelled)})" if label in labelled else label] = view
    return labelled

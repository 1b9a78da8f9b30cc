"""Sees the launches of Triton kernels, once the user's program has imported Triton, and has some of them checked."""

import inspect
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from types import ModuleType
from typing import Any

import torch

from msprobe_lite.capture import devices
from msprobe_lite.capture.context.modules import is_capture_disabled
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sampled_call import OnResult, SampledCall
from msprobe_lite.capture.sampling.signature import bucket_key
from msprobe_lite.capture.shadow.isolation import ShadowChecker, run_isolated
from msprobe_lite.capture.sources.base import Source
from msprobe_lite.capture.sources.function import FunctionSource, is_replaced
from msprobe_lite.capture.sources.function_reference import WatchedFunction
from msprobe_lite.capture.sources.graphs.source import GraphSource
from msprobe_lite.capture.sources.replacement import ReplacementSource
from msprobe_lite.capture.sources.triton.check import LaunchCheck
from msprobe_lite.capture.sources.triton.describe import bind, grid_of
from msprobe_lite.capture.sources.triton.process import InterpreterProcess
from msprobe_lite.capture.torch_compat.compiler import never_compiled
from msprobe_lite.capture.torch_compat.imports import ImportHook
from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.errors import NotCapturable
from msprobe_lite.operators.user_references import references_of_kind
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.tree import tensors_in

Function = Callable[..., Any]


class _Autotuning(threading.local):
    is_on = False


class TritonSource(Source):
    """Patches the methods by which Triton launches a kernel, on a device or in its interpreter.

    Args:
        checker: Compares a launch with the interpreter's runs.
        functions: Checks a launch for which `bench` has registered a reference.
        graphs: Notes a launch while a graph is being captured.
    """

    def __init__(self, checker: ShadowChecker, functions: FunctionSource, graphs: GraphSource) -> None:
        super().__init__()
        self._checker, self._functions, self._graphs = checker, functions, graphs
        self._hooks: list[ImportHook | Patch] = []
        self._process, self._autotuning = InterpreterProcess(), _Autotuning()
        # The process serves one launch at a time.
        self._process_lock = threading.RLock()
        self._checks: Counter[Function] = Counter()
        # For the kernels and variants that the interpreter cannot check: why.
        self._gaps: dict[tuple[Function, Hashable], str] = {}

    def install(self, pipeline: CapturePipeline) -> None:
        """Patch Triton once it is imported."""
        super().install(pipeline)
        targets = {
            "jit": ("JITFunction", "run", self._run_compiled),
            "autotuner": ("Autotuner", "_bench", self._run_trials),
            "interpreter": ("GridExecutor", "__call__", self._run_interpreted),
        }
        for module, target in targets.items():
            self._hooks.append(
                ImportHook(f"triton.runtime.{module}", partial(self._patch, *target), pipeline.internal_error)
            )

    def finish(self) -> None:
        """End the interpreter's process."""
        if not self.is_installed:
            self._process.stop()

    def uninstall(self) -> None:
        """Remove the patches."""
        super().uninstall()
        while self._hooks:
            self._hooks.pop().remove()

    def _patch(self, owner: str, name: str, around: Function, module: ModuleType) -> None:
        self._hooks.append(Patch(getattr(module, owner), name, around))

    @never_compiled
    def _run_trials(self, bench: Function, /, *args: Any, **kwargs: Any) -> Any:
        was_on, self._autotuning.is_on = self._autotuning.is_on, True
        try:
            return bench(*args, **kwargs)
        finally:
            self._autotuning.is_on = was_on

    @never_compiled
    def _run_compiled(self, run: Function, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup") or kwargs.get("grid") is None:
            return run(kernel, *args, **kwargs)
        return self._launch(kernel.fn, kwargs["grid"], partial(run, kernel), *args, **kwargs)

    @never_compiled
    def _run_interpreted(self, run: Function, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        rewritten = inspect.getmodule(type(executor)).InterpretedFunction.rewritten_fn  # type: ignore[union-attr]
        function = next((original for original, each in rewritten.items() if each is executor.fn), executor.fn)
        launch = partial(_without_modes, partial(run, executor))
        return (
            launch(*args, **kwargs)
            if kwargs.get("warmup")
            else self._launch(function, executor.grid, launch, *args, **kwargs)
        )

    def _launch(self, function: Function, grid: Any, launch: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Return the result of one launch. This runs for every launch, so the usual answer comes early."""
        pipeline = self.pipeline
        if self._graphs.is_capturing:
            again = partial(self._launch, function, grid, launch)
            return self._graphs.note_opaque(again, args, kwargs, partial(launch, *args, **kwargs))
        if (
            ReplacementSource.current is not None
            and not self._autotuning.is_on
            and _run_reference(function, args, kwargs)
        ):
            return None
        is_replayed = is_capture_disabled() and bool(pipeline.enclosing.op)
        if not (self.is_active or is_replayed or function not in self._checks) or self._autotuning.is_on:
            return launch(*args, **kwargs)
        must_leave_alone = pipeline.must_leave_alone and pipeline.must_leave_alone()
        if not self.is_installed or must_leave_alone or (is_capture_disabled() and not is_replayed):
            return launch(*args, **kwargs)
        try:
            finish = self._begin(function, grid, args, kwargs)
        except Exception as error:
            pipeline.drop_call(function.__name__, error)
            finish = None
        result = launch(*args, **kwargs)
        pipeline.unseen_writes.mark_written([args, kwargs])
        if finish is not None:
            finish(None)
        return result

    def _begin(self, function: Function, grid: Any, args: Args, kwargs: Kwargs) -> OnResult | None:
        self._checks.setdefault(function, 0)
        try:
            arguments = bind(function, args, kwargs)
            lengths = grid_of(grid, arguments)
        except (TypeError, KeyError, ValueError):  # the launch itself will tell the user
            return None
        if not (math.prod(lengths) and tensors_in(arguments)):
            return None
        if (watched := _with_reference(function)) is not None:
            return self._functions.begin(watched, None, (), _taken_by(watched, arguments))
        variant, op = bucket_key("", "", arguments.values()), CallKind.TRITON_LAUNCH.op(function.__name__)
        if (gap := self._gaps.get((function, variant))) is not None:
            self._report_gap(op, gap, arguments)
            return None
        if not self.pipeline.take_turn(function, variant):
            return None
        capture = partial(self._capture, function, lengths, variant, kwargs)
        return self.pipeline.begin(Kernel(op, is_wrapper=True), (), arguments, capture, is_chosen=True).finish

    def _capture(
        self,
        function: Function,
        grid: tuple[int, int, int],
        variant: Hashable,
        options: Kwargs,
        sampled: SampledCall,
        _args: Args,
        arguments: Kwargs,
    ) -> OnResult | None:
        def timed(work: Callable[[], Any]) -> Any:
            began = time.perf_counter()
            try:
                with self._process_lock:
                    return run_isolated(sampled.info.device, work)
            except NotCapturable as error:
                self._gaps[function, variant] = str(error)
                return self._report_gap(sampled.header.op, str(error), arguments)
            finally:
                self.pipeline.charge_turn(function, variant, time.perf_counter() - began)

        def finish(_result: Any) -> None:
            if (call := timed(partial(check.compare, sampled.header, self._checker, options))) is not None:
                sampled.send(call)

        self._checks[function] += 1
        check = timed(partial(LaunchCheck, self._process, function, arguments, grid, self._checks[function]))
        if check is None:
            return None
        sampled.charge()
        # This is sent before the launch, which may end the process.
        if (wrong := check.address_error(sampled.header)) is not None:
            sampled.send(wrong)
            return lambda _result: None
        return finish

    def _report_gap(self, op: str, reason: str, arguments: Kwargs) -> None:
        """Have a SKIP sent, unless the launch turns out to lie inside something that is checked as a whole."""
        tensors = tensors_in(arguments)
        device = devices.device_of(tensors, None)
        self.pipeline.unseen_writes.add_kernel(op, reason, next(each for each in tensors if each.device == device))


def _with_reference(function: Function) -> WatchedFunction | None:
    reference = references_of_kind(CallKind.TRITON_LAUNCH).get(function.__name__)
    return reference and WatchedFunction(function.__name__, reference, CallKind.TRITON_LAUNCH)


def _taken_by(watched: WatchedFunction, arguments: Kwargs) -> Kwargs:
    return {name: value for name, value in arguments.items() if name in inspect.signature(watched.reference).parameters}


def _run_reference(function: Function, args: Args, kwargs: Kwargs) -> bool:
    """Run a kernel's reference in place of its launch, if `replace` asks for that. Return whether it does."""
    if (watched := _with_reference(function)) is None or not is_replaced(watched):
        return False
    with torch.no_grad():
        watched.reference(**_taken_by(watched, bind(function, args, kwargs)))
    return True


def _without_modes(run: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Run a launch in the interpreter. It copies its tensors with torch, which is not the user's work."""
    with no_modes():
        return run(*args, **kwargs)

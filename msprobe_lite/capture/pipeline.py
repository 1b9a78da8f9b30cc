"""Counts, filters, samples, screens and sends the calls of a checked step, for every source.

`CapturePipeline.begin` and `PendingCall.finish` run for every call, so they are written for speed.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from types import FrameType, MappingProxyType
from typing import Any

import torch
from torch import is_grad_enabled, nn

from msprobe_lite.capture import devices
from msprobe_lite.capture.call_filter import CallFilter
from msprobe_lite.capture.composites import are_plain
from msprobe_lite.capture.context.framework_models import is_placeholder
from msprobe_lite.capture.context.location import Location, LocationTracker, origin_at, user_frame
from msprobe_lite.capture.context.modules import ModuleStack
from msprobe_lite.capture.context.steps import StepTracker
from msprobe_lite.capture.device_filter import DeviceFilter
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.kernel_capture import KernelCapture
from msprobe_lite.capture.monitors.nonfinite import NonFiniteMonitor, ScreenedInputs, ScreenPlan
from msprobe_lite.capture.monitors.screen_support import ScreenSupport
from msprobe_lite.capture.monitors.unseen_writes import Place, UnseenWrites
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.padding import Padding
from msprobe_lite.capture.ranks import current_rank, is_child_process, is_process_checked, is_rank_selected
from msprobe_lite.capture.sampled_call import Capture, OnResult, SampledCall
from msprobe_lite.capture.sampling.coverage import ModuleCoverage
from msprobe_lite.capture.sampling.sampler import UNKNOWN_SITE, MissReason, Sampler, SignatureStats
from msprobe_lite.capture.sampling.signature import bucket_key, signature_key
from msprobe_lite.capture.signature_info import SignatureInfo
from msprobe_lite.capture.snapshot.copy_queue import CopyQueue
from msprobe_lite.capture.snapshot.host_copy import stored_bytes
from msprobe_lite.capture.snapshot.swapped_memory import SwappedMemory
from msprobe_lite.capture.snapshot.whole import MAX_CALL_BYTES
from msprobe_lite.capture.stats import CaptureStats, PassedOver, Sink
from msprobe_lite.capture.step_policy import StepPolicy
from msprobe_lite.capture.step_state import StepState
from msprobe_lite.capture.torch_compat.state import in_fake_mode, storage_id
from msprobe_lite.capture.values.recorder import ValueRecorder
from msprobe_lite.capture.windows.cost import CostMeter
from msprobe_lite.records.call import Call
from msprobe_lite.records.gaps import UnseenWork
from msprobe_lite.records.metadata import DeviceInfo, Origin, Phase
from msprobe_lite.records.result import Result, api_name
from msprobe_lite.records.tally import Tally
from msprobe_lite.records.tree import tensors_in

_MAX_CACHED_SIGNATURES = 50_000

# The monitor; what its `before` was given and has returned; the call's site, step, phase and location; the lock; and
# the batch's padding. A plain tuple, since one is made for every call.
_Screen = tuple[
    NonFiniteMonitor, ScreenPlan, ScreenedInputs, Args, Kwargs, int, int, Phase, Location, Any, Padding | None
]


class _Enclosing(threading.local):
    # The `op` of the wrapper or the graph replay whose calls the thread is making, or empty.
    op = ""
    # The layer that the wrapper's arguments name, and how many modules were running when it was called.
    layer, depth = "", 0
    # While a compiled graph runs: the module that holds each of its weights, by the weight's storage.
    owners: Mapping[int, str] = MappingProxyType({})


class PendingCall:
    """A call between `CapturePipeline.begin` and its result. If the kernel raises, the source just drops this."""

    __slots__ = ("_on_result", "_sampled", "_screen", "can_call_directly")

    def __init__(
        self,
        can_call_directly: bool,
        screen: _Screen | None = None,
        sampled: SampledCall | None = None,
        on_result: OnResult | None = None,
    ) -> None:
        # For the dispatch mode: the operator runs the same without `redispatch`, which is slower.
        self.can_call_directly = can_call_directly
        self._screen, self._sampled, self._on_result = screen, sampled, on_result

    def finish(self, result: Any) -> None:
        """Copy the outputs and send the call if it was sampled, and screen the outputs for NaN.

        Only an error of the device or of the user's signal handler can raise from here.
        """
        sampled = self._sampled
        if sampled is not None and self._on_result is not None:
            sampled.synchronize()
            try:
                self._on_result(result)
            except Exception as error:
                sampled.internal_error(error)
        if self._screen is not None:
            monitor, plan, inputs, args, kwargs, site, step, phase, location, lock, padding = self._screen
            context = (site, step, phase, location, sampled is not None, sampled is not None and sampled.shows_any_nan)
            with lock:
                monitor.after(plan, inputs, args, kwargs, padding.cut(result) if padding else result, context)

    def mark_checked_inside(self) -> None:
        """Record that the calls inside this one were all seen, so that it needs no verdict and no screen of its own."""
        if self._sampled is not None:
            self._sampled.is_checked_inside = True
        if self._screen is not None:
            self._screen = None


# Shared by all calls for which `finish` has nothing to do, by the value of `can_call_directly`.
_NOTHING_PENDING = {False: PendingCall(False), True: PendingCall(True)}


class CapturePipeline:
    """Decides what happens to each call that a source sees. The source runs the call.

    A call is passed over if it computes nothing on the device under test. Otherwise it is counted, filtered by the
    user's patterns, and captured if the sampler or the open window chooses it. In a full step it is also
    screened for NaN.

    Example:
        pending = pipeline.begin(kernel, args, kwargs)
        result = run(*args, **kwargs)
        pending.finish(result)
    """

    def __init__(
        self,
        options: CaptureOptions,
        sink: Sink,
        *,
        modules: ModuleStack,
        steps: StepTracker,
        policy: StepPolicy,
        sampler: Sampler,
        stats: CaptureStats,
        copy_queue: CopyQueue,
        screen_support: ScreenSupport,
        values: ValueRecorder,
    ) -> None:
        self.options, self._sink, self._modules, self._steps, self._policy = options, sink, modules, steps, policy
        self._sampler, self._stats, self._copy_queue, self._values = sampler, stats, copy_queue, values
        self._locations = LocationTracker(modules)
        self._device_filter, self._call_filter = DeviceFilter(modules), CallFilter(options)
        swapped_memory = SwappedMemory()
        self._nonfinite = NonFiniteMonitor(stats, copy_queue, screen_support, swapped_memory, policy.request_call_site)
        self.default_capture = KernelCapture(options, sink, sampler, stats, copy_queue, swapped_memory)
        self.unseen_writes, self.enclosing = UnseenWrites(self._place_if_checked), _Enclosing()
        # Held while a thread updates the counts, the screens or the state of the step. A call is copied without it.
        self.lock = threading.RLock()
        # While this returns True, the thread's calls compute nothing or must not be waited for, as in a task update.
        self.must_leave_alone: Callable[[], bool] | None = None
        # Takes the id of a graph that has been replayed. The controller sets it, since a replay can start a step.
        self.on_replay: Callable[[int, Any], None] = lambda _graph, _outputs: None
        # Is told before and after each operator that the dispatch mode runs. `InvariantMonitor` sets it.
        self.operator_listener: Any = None
        # Set while a server's batch runs with more rows than it has tokens.
        self.padding: Padding | None = None
        # For each piece of work whose check waits for a more suitable run: the gap that it is until then.
        self.postponed: dict[Hashable, str] = {}
        # Most processes need not ask for every call whether they are checked.
        self._may_be_left_out = options.ranks is not None or is_child_process()
        self._signatures: dict[int, SignatureInfo] = {}
        # A dict, to keep the order of first use.
        self._accelerators: dict[torch.device, None] = {}
        self._accelerator_listeners: list[Callable[[], None]] = []
        self._blind_spots: set[UnseenWork] = set()
        self._coverage = ModuleCoverage()
        # Outside a full step, calls are captured for the window of this meter, or else only if they are collectives.
        self._is_full_step = True
        self._meter: CostMeter | None = None
        self._reported_kernels: set[tuple[str, Location]] = set()

    # For sources.

    def begin(
        self,
        kernel: Kernel,
        args: Args,
        kwargs: Kwargs,
        capture: Capture | None = None,
        *,
        is_chosen: bool = False,
        place: Place | None = None,
    ) -> PendingCall:
        """Count, filter and sample a call that is about to run, and copy its inputs if it is sampled.

        Only an error of the device or of the user's signal handler can raise from here.

        Args:
            kernel: What is about to be called.
            args: Its positional arguments.
            kwargs: Its keyword arguments.
            capture: Copies and sends the call if it is sampled. By default a snapshot goes to the server.
            is_chosen: `take_turn` has chosen the call, so neither the sampler nor a window is asked.
            place: Where the user's program made the call, if that is not here and now.

        Returns:
            The object whose `finish` takes the kernel's result.
        """
        try:
            with self.lock:
                caller = sys._getframe(1)
                if not self._needs_check(kernel, args, kwargs, caller, is_chosen):
                    return _NOTHING_PENDING[kernel.can_call_directly and kernel.skip_category is not None]
                phase = place.phase if place else self._locations.phase(self._steps.in_optimizer)
                values = (*args, *kwargs, *kwargs.values()) if kwargs else args
                key = signature_key(kernel.name, phase, values)
                known = self._signatures.get(key)
                info = known or self._add_signature(key, phase, values, kernel, args, kwargs)
                # Under `sample="all"` the server sees every NaN by itself.
                is_screened = self._is_full_step and not (self.options.sample_all or kernel.is_wrapper or is_chosen)
                if (location := self._admit(kernel, info, phase, args, caller, place)) is None:
                    if is_screened:
                        self._nonfinite.skip(kernel, args, kwargs)
                    return _NOTHING_PENDING[info.can_call_directly]
                site, step = UNKNOWN_SITE, self._steps.number
                if self._is_full_step:
                    site = info.stats.calls
                    info.stats.calls = site + 1
                sampled = screen = None
                # A source's own capture sends little, however large the arguments are.
                sent = values if capture is None else ()
                if self._is_sampled(kernel, info.stats, site, sent, is_new_shape=not known, is_chosen=is_chosen):
                    origin = origin_at(location, step, phase, self.enclosing.op)
                    sampled = self._sampled_call(kernel, info, site, origin)
                if self._is_full_step and self._sampler.full_steps == 1:
                    self._coverage.count(location[0], sampled is not None)
                if is_screened:
                    monitor, plan, padding = self._nonfinite, info.screen_plan, self.padding
                    real, named = padding.cut((args, kwargs)) if padding else (args, kwargs)
                    if inputs := monitor.before(plan, real, named):
                        screen = (monitor, plan, inputs, real, named, site, step, phase, location, self.lock, padding)
                meter = None if is_chosen else self._meter
        except Exception as error:
            self.drop_call(kernel.name, error)
            return _NOTHING_PENDING[False]
        if sampled is None:
            return PendingCall(info.can_call_directly, screen)
        return PendingCall(False, screen, sampled, self._start_capture(sampled, capture, meter, args, kwargs))

    @property
    def modules(self) -> ModuleStack:
        """The names of the user's modules, and those that are running."""
        return self._modules

    @property
    def steps(self) -> StepTracker:
        """Tells which step is running."""
        return self._steps

    def send(self, call: Call) -> None:
        """Send a row that stands for no sampled call."""
        self._stats.send(call)

    @property
    def is_full_step(self) -> bool:
        """Whether every call reaches the pipeline now, given that the sources are active."""
        return self._is_full_step

    def take_turn(self, family: Hashable, variant: Hashable = None) -> bool:
        """Return whether to check a call that no window can hold. If so, pass it to `begin` with `is_chosen`.

        Any step may have such a call. `Turns` describes the schedule.

        Args:
            family: Identifies what is called, such as one graph or one kernel.
            variant: Tells its calls apart that may run other code, as by their shapes.
        """
        with self.lock:
            is_turn = self._policy.take_turn(family, variant)
            if not is_turn and self._policy.state is StepState.CHECKING:
                self._stats.not_sampled += 1
            return is_turn

    def charge_turn(self, family: Hashable, variant: Hashable, seconds: float) -> None:
        """Pay for a check that `take_turn` has allowed, from the budget that the windows use too."""
        with self.lock:
            self._policy.charge_turn(family, variant, seconds)

    def place(self, args: Args = ()) -> Place:
        """Return the place in the user's program from which the calling thread has come, to make a call with `args`."""
        caller, phase = sys._getframe(1), self._locations.phase(self._steps.in_optimizer)
        location, frame = self._locations.locate(phase, (), self._steps.optimizer_name, caller), user_frame(caller)
        location = self._in_compiled_code(location, args)
        return Place(location, phase, frame.f_code, frame.f_lasti) if frame else Place(location, phase)

    def _in_compiled_code(self, location: Location, args: Args) -> Location:
        """Return the location with the module that a wrapper names or that holds a weight, where no module runs."""
        if self.enclosing.layer and self.enclosing.depth == self.module_depth:
            return (self.enclosing.layer, *location[1:])
        owners = self.enclosing.owners
        found = (owners.get(storage_id(each)) for each in tensors_in(args) if owners and are_plain([each]))
        return (next(filter(None, found), location[0]), *location[1:])

    @property
    def module_depth(self) -> int:
        """How many modules are running on the calling thread."""
        return len(self._modules.stack.entries)

    def path_of(self, module: nn.Module) -> str:
        """Return the name that reports give a module, or an empty string if it has none."""
        return self._modules.path_of(module)

    @contextlib.contextmanager
    def locating_by_weights(self, inputs: Args) -> Iterator[None]:
        """Give each call of the thread that reads one of these weights the module that holds the weight."""
        weights = [each for each in inputs if isinstance(each, nn.Parameter) and are_plain([each])]
        outer = self.enclosing.owners
        self.enclosing.owners = {storage_id(each): self._modules.owner_of(each) for each in reversed(weights)}
        # Flat parameters share one storage.
        if len(self.enclosing.owners) < len({*map(id, weights)}):
            self.enclosing.owners = outer
        try:
            yield
        finally:
            self.enclosing.owners = outer

    def report_unchecked(self, op: str, place: Place, reason: str) -> None:
        """Send a SKIP row for a kernel that has run at `place` without a check, once for each such place."""
        if (op, place.location) in self._reported_kernels or not is_process_checked(self.options.ranks):
            return
        self._reported_kernels.add((op, place.location))
        if not self._call_filter.is_active or self._call_filter.admits(op, place.location[0]):
            origin = origin_at(place.location, max(self._sampler.step, 0), place.phase)
            self._stats.send(Call(op, origin, DeviceInfo(), verdict=Result.skipped(op, origin, reason)))

    def internal_error(self, where: str, error: Exception) -> None:
        """Count an exception in a source's own code, or raise it again if it is the user's."""
        self._stats.internal_error(where, error)

    def drop_call(self, where: str, error: Exception) -> None:
        """Count an internal error that kept a call from being sampled or screened."""
        self._stats.internal_error(where, error)
        self._stats.dropped += 1

    def report_blind_spot(self, kind: UnseenWork, description: str) -> None:
        """Report work that ran where no source can see it. Any thread may call this.

        The first report of each kind is sent as a SKIP row, so that a `[[known_issue]]` can accept it.
        """
        if kind in self._blind_spots or not is_rank_selected(self.options.ranks):
            return
        self._blind_spots.add(kind)
        if not self.options.excludes(kind.op):
            origin = Origin(current_rank(), self._steps.number)
            self._stats.send(Call(kind.op, origin, DeviceInfo(), verdict=Result.skipped(kind.op, origin, description)))

    def has_blind_spot(self, kind: UnseenWork) -> bool:
        """Return whether work of this kind has been reported, so that there is no need to look for more."""
        return kind in self._blind_spots

    def would_check(self, device: torch.device, *, is_training: bool) -> bool:
        """Return whether a call on this device would be checked, if a source saw it."""
        return self._device_filter.admits(device, is_training)

    def add_accelerator_listener(self, listener: Callable[[], None]) -> None:
        """Call `listener` for each new signature on an accelerator. Torch's module for it is loaded by then."""
        self._accelerator_listeners.append(listener)

    # For the controller.

    def select_all(self) -> None:
        """Sample and screen the calls that come next as those of a full step."""
        self._is_full_step, self._meter = True, None

    def select_window(self, meter: CostMeter) -> None:
        """Let the meter's window choose among the calls that come next, and charge their cost to it."""
        self._is_full_step, self._meter = False, meter

    def select_collectives(self) -> None:
        """Capture only the collectives among the calls that come next."""
        self._is_full_step, self._meter = False, None

    def note_model(self, model: nn.Module) -> None:
        """Learn the device under test from a model that the user has named."""
        self._device_filter.note_model(model)

    def note_loss_scaler(self) -> None:
        """Treat the overflows of a backward pass as routine from now on."""
        self._nonfinite.note_loss_scaler()

    def resume(self) -> None:
        """Forget what may have changed while calls ran without being seen."""
        self._nonfinite.invalidate()
        self._locations.resume()
        self.unseen_writes.reset()

    def flush(self) -> None:
        """End the step's NaN screen, whose results are read once the device has produced them."""
        self._nonfinite.flush()

    def unmatched_includes(self) -> dict[str, str]:
        """Return the `include` patterns that have matched nothing so far, each with the nearest name."""
        return self._call_filter.unmatched_includes()

    def tally(self) -> Tally:
        """Return the totals so far. Any thread may call this, so each collection is copied before it is read."""
        stats, sampler, call_filter = self._stats, self._sampler, self._call_filter
        blind_spots = self._blind_spots.copy()
        # What follows the last update, such as logging, does not count as a step.
        end = self._steps.completed if self._steps.is_after_training else sys.maxsize
        full_steps, window_steps = sampler.steps_before(end)
        return Tally(
            sent=stats.sent,
            not_sampled=stats.not_sampled,
            dropped=stats.dropped,
            passed_over={reason.value: count for reason, count in stats.passed_over.copy().items()},
            capture_faults=stats.internal_errors,
            steps=max(self._steps.completed, min(sampler.step + 1, end), full_steps + window_steps),
            watched_steps=full_steps + window_steps,
            window_steps=window_steps,
            module_coverage=self._coverage.by_module(),
            unseen=tuple(sorted(kind.value for kind in blind_spots)),
            excluded_gaps=tuple(api_name(kind.op) for kind in blind_spots if self.options.excludes(kind.op)),
            lost=self._missed_operators(MissReason.SERVER),
            over_budget=self._missed_operators(MissReason.BYTES),
            unmatched_includes=call_filter.unmatched_includes() if sampler.full_steps else {},
            unmatched_excludes=call_filter.unmatched_excludes() if sampler.full_steps else {},
            excluded=dict(call_filter.excluded),
            not_included=call_filter.not_included,
            steps_with_values=self._values.steps_sent,
            held_back=stats.throttled,
            too_large=dict(stats.too_large),
            coverage=sampler.coverage(),
            problems=tuple(sorted({*stats.problems.copy(), *self.postponed.copy().values()})),
            notes=tuple(sorted(stats.notes.copy())),
            chip=" and ".join(map(devices.physical_address, self._accelerators.copy())),
        )

    # The stages of `begin`, in order.

    def _needs_check(self, kernel: Kernel, args: Args, kwargs: Kwargs, caller: FrameType, is_chosen: bool) -> bool:
        """Return False for a call that can be left out without a look at its arguments, and count it."""
        if is_chosen:
            return kernel.skip_category is None and is_process_checked(self.options.ranks)
        if not self._is_full_step:
            if self._meter is not None:
                self._meter.window.seen += 1
            # A window lies elsewhere on each rank, so it cannot agree with the others on a collective.
            if kernel.skip_category is None and kernel.communicates != (self._meter is None):
                self._stats.not_sampled += 1
                return False
        elif not kernel.is_wrapper:
            if self._values.is_recording and kernel.op is not None:
                self._values.on_operator(kernel.op, args, kwargs)
            if self._sampler.is_over_call_limit:
                self._stats.not_sampled += 1
                self._nonfinite.invalidate()
                return False
        if self._may_be_left_out and not is_process_checked(self.options.ranks):
            return False
        if kernel.skip_category is None:
            return True
        if is_grad_enabled():  # views make autograd nodes too
            self._locations.record_node(self._locations.phase(self._steps.in_optimizer), kernel.name, caller)
        self._stats.passed_over[kernel.skip_category] += 1
        if self._is_full_step and not self.options.sample_all:
            self._nonfinite.skip(kernel, args, kwargs)
        return False

    def _add_signature(
        self, key: int, phase: Phase, values: Args, kernel: Kernel, args: Args, kwargs: Kwargs
    ) -> SignatureInfo:
        arguments = kernel.named_arguments(args, kwargs)
        self._modules.drop_ended()

        def new_stats() -> SignatureStats:
            matmuls = kernel.spec.matmul_operands(arguments) if phase == "forward" else []
            return SignatureStats(
                key,
                kernel.name,
                multiplications=matmuls[0].multiply_adds if matmuls else 0,
                may_repeat=not (kernel.is_wrapper or kernel.communicates),
                early_captures=int(phase == "optimizer" and not self._steps.completed),
            )

        if len(self._signatures) >= _MAX_CACHED_SIGNATURES:
            self._signatures.clear()
        stats = self._sampler.stats_for(bucket_key(kernel.name, phase, values), key, new_stats)
        info = self._signatures.setdefault(key, SignatureInfo(kernel, arguments, stats))
        if info.is_transfer:  # capturing one makes the host wait for the device
            stats.may_repeat = False
        if info.has_data and not info.on_host and info.device.index is not None:
            self._accelerators[info.device] = None
            for listener in self._accelerator_listeners:
                listener()
        return info

    def _admit(
        self, kernel: Kernel, info: SignatureInfo, phase: Phase, args: Args, caller: FrameType, place: Place | None
    ) -> Location | None:
        """Count the call, and return its location, or None if its device or the user's patterns leave it out."""
        location = place.location if place else None
        if not (place or kernel.is_wrapper):
            location = self._locations.record_node(phase, kernel.name, caller)
        if reason := self._device_filter.reason_to_pass_over(info, phase):
            self._stats.passed_over[reason] += 1
            return None
        if not self._modules.stack.entries and any(map(is_placeholder, args)):
            self._stats.passed_over[PassedOver.NO_ARITHMETIC] += 1
            return None
        if self._is_full_step:
            if self._steps.completed > self._sampler.step:
                self._policy.on_first_call()
            self._sampler.count_call(phase)
        else:
            self._sampler.count_window_step(self._steps.completed)
        location = location or self._locations.locate(phase, args, self._steps.optimizer_name, caller)
        if self.enclosing.layer or self.enclosing.owners:
            location = self._in_compiled_code(location, args)
        if kernel.is_loss_scaler_op:
            self.note_loss_scaler()
        if self._call_filter.is_active:
            module, _, _, forward_op = location
            forward_op = forward_op if phase == "backward" else ""
            if not self._call_filter.admits(kernel.name, module, forward_op, self.enclosing.op):
                self._stats.not_sampled += 1
                return None
        return location

    def _is_sampled(
        self, kernel: Kernel, signature: SignatureStats, site: int, values: Args, *, is_new_shape: bool, is_chosen: bool
    ) -> bool:
        """Return whether to capture the call, and count it if not. `values` has the tensors that would be sent."""
        options = self.options
        if kernel.collective is not None:
            # All members must choose the same collectives, so their source chooses and the sampler does not.
            nbytes = 0
        elif is_chosen and values and not options.sample_all and self._sampler.bytes_left() < options.call_bytes:
            self._sampler.note_missed(signature, MissReason.BYTES)
            self._stats.not_sampled += 1
            return False
        elif not (is_chosen or self._should_capture(signature, site, is_new_shape)):
            if signature.too_large:
                self._stats.too_large[api_name(signature.op)] += 1
            self._stats.not_sampled += 1
            return False
        else:
            nbytes = sum(map(stored_bytes, tensors_in(values))) if options.sample_all else options.call_bytes
        if self._sink.has_room((nbytes if nbytes <= MAX_CALL_BYTES else 0) + self._copy_queue.backlog):
            return True
        if options.sample_all and kernel.collective is None:
            self._stats.dropped += 1
        else:
            self._stats.note_throttled()
            self._sampler.note_missed(signature, MissReason.SERVER)
            self._stats.not_sampled += 1
        return False

    def _should_capture(self, signature: SignatureStats, site: int, is_new_shape: bool) -> bool:
        if self._is_full_step:
            return self._sampler.should_capture(signature, site, self._sink.suspects, is_new_shape)
        if self._meter is None or not self._sampler.fits_window(signature):
            return False
        return self._meter.window.should_capture(signature.key)

    def _sampled_call(self, kernel: Kernel, info: SignatureInfo, site: int, origin: Origin) -> SampledCall:
        padding = (self.padding.real, self.padding.padded) if self.padding else None
        header = Call(kernel.name, origin, devices.describe(info.device), signature=info.stats.key, padding=padding)
        # We never wait for a collective, because that could hang the job.
        waits = (self.options.sample_all or info.is_transfer) and not (kernel.communicates or kernel.never_waits)
        return SampledCall(header, kernel, info, site, waits, self._sampler, self._stats)

    def _start_capture(
        self, sampled: SampledCall, capture: Capture | None, meter: CostMeter | None, args: Args, kwargs: Kwargs
    ) -> OnResult | None:
        sampled.synchronize()
        start, device = capture or self.default_capture, sampled.info.device
        try:
            on_result = meter.measure(device, start, sampled, args, kwargs) if meter else start(sampled, args, kwargs)
        except Exception as error:
            sampled.send(sampled.skipped(error))
            return None
        if on_result is None:
            self._stats.not_sampled += 1
        elif meter:
            return partial(meter.measure, device, on_result)
        return on_result

    def _place_if_checked(self, tensor: torch.Tensor, is_known: bool) -> Place | None:
        place = self.place()
        # Outside a model, NumPy and file readers fill tensors on the host.
        is_training = is_known or bool(place.location[0]) or place.phase != "forward" or bool(self.enclosing.op)
        is_checked = self._device_filter.admits(tensor.device, is_training) and (is_training or not tensor.is_cpu)
        return place if is_checked and not in_fake_mode() else None

    def _missed_operators(self, reason: MissReason) -> tuple[str, ...]:
        return tuple(sorted(set(map(api_name, self._sampler.missed_operators(reason)))))

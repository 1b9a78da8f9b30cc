"""Copies a sampled call, whole or in slices, and sends it to the server to be checked."""

import random
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.monitors.determinism import can_rerun, rerun_twice
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.sampled_call import OnResult, SampledCall, with_skip_verdict
from msprobe_lite.capture.sampling.sampler import UNKNOWN_SITE, Sampler
from msprobe_lite.capture.snapshot.call import CallSnapshot, SliceBudget, attach_layouts
from msprobe_lite.capture.snapshot.copy_queue import CopyQueue
from msprobe_lite.capture.snapshot.rng import RngHistory
from msprobe_lite.capture.snapshot.swapped_memory import SwappedMemory
from msprobe_lite.capture.snapshot.whole import CallTooLarge
from msprobe_lite.capture.stats import CaptureStats, Sink
from msprobe_lite.capture.torch_compat.redispatching import autocasts_inside, is_composite
from msprobe_lite.errors import NotCapturable, SkipCause
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import api_name

# A matmul's screen costs twice its capture. Outside a full step, one in so many captures of a signature has it.
_SCREEN_PERIOD = 4


class KernelCapture:
    """Captures a call for every source that does not bring a `Capture` of its own.

    A call that cannot be copied is sent as a SKIP, with its shapes and dtypes.
    """

    def __init__(
        self,
        options: CaptureOptions,
        sink: Sink,
        sampler: Sampler,
        stats: CaptureStats,
        copy_queue: CopyQueue,
        swapped_memory: SwappedMemory,
    ) -> None:
        self._options, self._sink, self._sampler, self._stats = options, sink, sampler, stats
        self._copy_queue, self._swapped_memory = copy_queue, swapped_memory
        self._rng_history = RngHistory()

    def __call__(self, sampled: SampledCall, args: Args, kwargs: Kwargs) -> OnResult:
        """Copy the inputs, and return the function that copies the outputs and sends the call."""
        began, call = perf_counter(), sampled.header
        arguments = sampled.kernel.named_arguments(args, kwargs)
        snapshot = None
        try:
            self._require_capturable(sampled.kernel, arguments)
            call = self._with_rerun(sampled, arguments, args, kwargs)
            snapshot = self._copy_inputs(sampled, call, arguments)
        except Exception as error:
            call = self._skipped(sampled, call, error)
        return partial(self._finish, sampled, call, arguments, snapshot, perf_counter() - began)

    def _require_capturable(self, kernel: Kernel, arguments: Kwargs) -> None:
        if kernel.communicates:
            raise NotCapturable("it communicates with other ranks, in a way that is not checked")
        if kernel.op is not None and kernel.is_aten and autocasts_inside(kernel.op) and not is_composite(kernel.op):
            raise NotCapturable("autocast lowers the precision of the calls inside it, which a replay cannot repeat")
        if kernel.accepts_swapped_memory and self._swapped_memory.holds_any(arguments):
            raise NotCapturable("one of its tensors lies in swapped memory, which cannot be copied safely")

    def _with_rerun(self, sampled: SampledCall, arguments: Kwargs, args: Args, kwargs: Kwargs) -> Call:
        """Return the header, with the result of two more runs if the signature has just been found wrong."""
        signature, op, suspects = sampled.info.stats, sampled.kernel.op, self._sink.suspects
        if not signature.awaits_rerun(suspects):
            return sampled.header
        signature.was_rerun = True
        if op is None or not can_rerun(op, arguments, self._options.sample_all):
            return sampled.header
        return replace(sampled.header, rerun=rerun_twice(op, args, kwargs, suspects[signature.key]))

    def _copy_inputs(self, sampled: SampledCall, call: Call, arguments: Kwargs) -> CallSnapshot:
        options, signature = self._options, sampled.info.stats
        budget = None
        if not options.sample_all:
            is_routine = signature.captures and not (signature.had_nonfinite or signature.key in self._sink.suspects)
            slice_bytes = options.repeat_slice_bytes if is_routine else options.slice_bytes
            budget = SliceBudget(
                threshold=slice_bytes,
                slice_bytes=slice_bytes,
                max_bytes=min(options.call_bytes, self._sampler.bytes_left()),
                # Each rank and each capture gets other slices.
                rng=random.Random(hash((call.signature, call.origin.rank, signature.captures))),
                expect_small=signature.fits_whole,
            )
        snapshot = CallSnapshot(
            call,
            arguments,
            kernel=sampled.kernel,
            device=sampled.info.device,
            max_bytes=budget.max_bytes if budget else None,
            blocking=options.sample_all,
            slicing=budget,
            rng_history=self._rng_history,
            first_capture=not signature.captures,
        )
        signature.fits_whole = snapshot.is_small
        return snapshot

    def _finish(
        self,
        sampled: SampledCall,
        call: Call,
        arguments: Kwargs,
        snapshot: CallSnapshot | None,
        input_seconds: float,
        result: Any,
    ) -> None:
        began, signature = perf_counter(), sampled.info.stats
        if snapshot is not None:
            try:
                is_suspect = signature.had_nonfinite or signature.key in self._sink.suspects
                is_routine = sampled.site == UNKNOWN_SITE and signature.captures and not is_suspect
                screens = not is_routine or hash((signature.key, signature.captures)) % _SCREEN_PERIOD == 0
                snapshot.copy_outputs(result, suspect=is_suspect, screens=screens, on_error=sampled.internal_error)
            except Exception as error:
                call, snapshot = self._skipped(sampled, call, error), None
        if snapshot is not None:
            sampled.shows_any_nan = snapshot.shows_any_nan
        elif not sampled.kernel.communicates:
            try:  # the server can still check its shapes and dtypes
                call = attach_layouts(call, arguments, result)
            except Exception as error:
                sampled.internal_error(error)
        self._send_when_copied(sampled, call, snapshot)
        if snapshot is not None and snapshot.wants_next_draw:
            signature.forced_site = sampled.site + 1
        sampled.charge(input_seconds + perf_counter() - began, snapshot.nbytes if snapshot else 0)

    def _send_when_copied(self, sampled: SampledCall, call: Call, snapshot: CallSnapshot | None) -> None:
        def send() -> None:
            try:
                complete = snapshot.to_call() if snapshot else call
            except Exception as error:
                complete = sampled.skipped(error, call)
            sampled.send(complete)

        if self._options.sample_all:
            send()
            return
        try:
            copied_on, nbytes = (snapshot.devices, snapshot.nbytes) if snapshot else (set(), 0)
            # The queue takes an entry of 0 bytes for one that holds no call.
            self._copy_queue.on_complete(copied_on, send, nbytes + 1, may_wait=sampled.site == UNKNOWN_SITE)
            # Our threads would compete with this one for the GIL, so the calls of a later step wait for its end.
            if self._sampler.captures_all_new or self._copy_queue.backlog > self._options.call_bytes:
                self._copy_queue.poll()
        except Exception as error:
            sampled.internal_error(error)
            self._stats.dropped += 1

    def _skipped(self, sampled: SampledCall, call: Call, error: Exception) -> Call:
        if not isinstance(error, CallTooLarge):
            return sampled.skipped(error, call)
        self._stats.too_large[api_name(call.op)] += 1
        # With fewer bytes left than that, the call may fit in another step.
        if not self._options.sample_all and self._sampler.bytes_left() >= self._options.call_bytes:
            sampled.info.stats.too_large, sampled.info.stats.may_repeat = True, False
        return with_skip_verdict(call, f"{error}, and it cannot be sliced", SkipCause.TOO_LARGE)

"""What the dispatch mode does with each call of a watched step: count it, screen it, and perhaps take it.

`handle` runs for every call, so it and what it calls are written for speed.
"""

import multiprocessing
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import get_worker_info

from msprobe_lite.capture import devices
from msprobe_lite.capture.births import Births, Inputs
from msprobe_lite.capture.collectives import Collectives
from msprobe_lite.capture.courier import Courier
from msprobe_lite.capture.draws import Draws
from msprobe_lite.capture.filtering import CallFilter
from msprobe_lite.capture.forwarding import autocasts_inside, forward
from msprobe_lite.capture.gradient_check import GradientCheck
from msprobe_lite.capture.ledger import Ledger, Sink
from msprobe_lite.capture.modules import Modules
from msprobe_lite.capture.outlines import with_layout
from msprobe_lite.capture.places import Place, Places, origin_at
from msprobe_lite.capture.profiles import Profile, Traits
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.reruns import may_rerun, rerun
from msprobe_lite.capture.sampling import Miss, Sampler, Signature
from msprobe_lite.capture.schedule import Schedule
from msprobe_lite.capture.screening import Screening
from msprobe_lite.capture.selection import Selection
from msprobe_lite.capture.signatures import bucket, signature
from msprobe_lite.capture.snapshots import MAX_CALL_BYTES, TooLarge, stored_bytes
from msprobe_lite.capture.staging import Unrecordable
from msprobe_lite.capture.steps import Steps
from msprobe_lite.capture.swapped import SwappedMemory
from msprobe_lite.capture.taking import Take
from msprobe_lite.capture.unseen import UnseenWork
from msprobe_lite.operators.factors import factors_of
from msprobe_lite.operators.schemas import Overload
from msprobe_lite.operators.slicing import Misfit
from msprobe_lite.records.call import Call, tensors_in
from msprobe_lite.records.origin import Origin, Phase
from msprobe_lite.records.result import Result, SkipCause, api_name
from msprobe_lite.records.summary import Tally

_FIRST_PID = os.getpid()
_REMEMBERED_SIGNATURES = 50_000
_is_grad_enabled = torch.is_grad_enabled
_FAKE = getattr(getattr(torch._C, "_TorchDispatchModeKey", None), "FAKE", None)

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Recorder:
    """`on_doubt` asks for the next step to be checked."""

    def __init__(
        self, selection: Selection, modules: Modules, steps: Steps, sink: Sink, on_doubt: Callable[[], None]
    ) -> None:
        self._selection, self._modules, self._steps, self._sink = selection, modules, steps, sink
        self.sampler, self.places, self.ledger = Sampler(selection), Places(modules), Ledger(sink)
        is_child = multiprocessing.parent_process() is not None or is_helping_process() or os.getpid() != _FIRST_PID
        self.schedule = Schedule(selection.overhead)
        self.courier = Courier(lambda error: self.ledger.fault("reading a copy", error))
        screening = Screening(self.ledger, self.courier)
        self.births = Births(self.ledger, self.courier, screening, on_doubt)
        self.gradients = GradientCheck(self.ledger, self.courier, screening, modules, on_doubt)
        self.collectives = Collectives(selection, self.ledger, self.courier)
        self.uses_accelerator = False
        self.last_watched: int | None = None
        self._trains_on_cpu = False
        self.filter = CallFilter(selection)
        self.unseen = UnseenWork(selection, steps, self.ledger, self._would_watch)
        # Only a process that multiprocessing has started can turn out to be a loader's worker.
        self._may_be_left_out = selection.ranks is not None or is_child
        self._profiles: dict[int, Profile] = {}
        self._traits: dict[int, Traits] = {}
        self._accelerators: dict[torch.device, None] = {}
        self._draws, self._swapped = Draws(), SwappedMemory()
        self._rerun: set[int] = set()

    def tally(self) -> Tally:
        ledger, counts = self.ledger, self.ledger.counts.copy()
        return Tally(
            sent=counts["sent"],
            not_sampled=counts["not sampled"],
            dropped=counts["dropped"],
            passed_over=dict(ledger.passed_over),
            capture_faults=counts["faults"],
            steps=max(self._steps.completed, counts["steps reached"]),
            watched_steps=counts["watched steps"],
            unseen=tuple(sorted(kind.value for kind in self.unseen.kinds.copy())),
            excluded_gaps=self.unseen.excluded_names,
            lost=tuple(sorted(set(map(api_name, self.sampler.missed_operators(Miss.SERVER))))),
            over_budget=tuple(sorted(set(map(api_name, self.sampler.missed_operators(Miss.BYTES))))),
            unmatched_includes=self.filter.unmatched_includes() if counts["watched steps"] else {},
            unmatched_excludes=self.filter.unmatched_excludes() if counts["watched steps"] else {},
            excluded=dict(self.filter.excluded),
            not_included=self.filter.not_included,
            steps_with_values=counts["steps with values"],
            held_back=counts["held back"],
            too_large=dict(ledger.too_large),
            coverage=self.sampler.coverage(),
            problems=tuple(sorted(ledger.problems.copy())),
            notes=tuple(sorted(ledger.notes.copy())),
            chip=" and ".join(map(devices.address_of, self._accelerators.copy())),
        )

    def handle(self, op: Overload, args: Args, kwargs: Kwargs) -> Any:
        """Only the operator and its device can raise from here: those errors are the user's."""
        traits, is_plain, exchange, awaits, inputs = None, False, None, False, None
        try:
            profile = self._profiles.get(id(op)) or self._profiles.setdefault(id(op), Profile(op))
            if self.collectives.pending and not (awaits := profile.is_wait) and not profile.leaves_values_alone:
                self.collectives.before_use([args, kwargs])
            if self._may_be_left_out and self._is_left_out():
                pass
            elif profile.nothing_to_check:
                if _is_grad_enabled():
                    self.places.note(self.places.phase(self._steps.is_updating), profile.name)
                self.ledger.passed_over[profile.nothing_to_check] += 1
                is_plain = profile.is_stock and not profile.needs_keys
            else:
                phase = self.places.phase(self._steps.is_updating)
                values = (*args, *kwargs, *kwargs.values()) if kwargs else args
                key = signature(profile.name, phase, values)
                known = self._traits.get(key) or self._new_traits(
                    key, phase, values, profile.named(args, kwargs), profile
                )
                place, is_plain = self.places.note(phase, profile.name), known.is_plain
                if self._is_watched(known, phase):
                    place = place or self.places.locate(phase, args, self._steps.optimizer_name)
                    if profile.is_loss_scalers:
                        self.births.has_loss_scaler = True
                    if not self.filter.is_active or self._is_admitted(profile.name, place, phase):
                        site, step = known.signature.calls, self._steps.number
                        if profile.collective:
                            exchange = self._begin_exchange(profile, known, origin_at(place, step, phase), args, kwargs)
                        else:
                            traits, taken = known, self._is_taken(known.signature, values)
                inputs = self._screen_inputs(profile, traits, args, kwargs)
        except Exception as error:
            traits = None
            self.ledger.fault(str(op), error)
            self.ledger.counts["dropped"] += 1
        if traits is not None and taken and place:
            result, shown = self._take(profile, traits, site, origin_at(place, step, phase), args, kwargs)
        else:
            result, shown = op._op(*args, **kwargs) if is_plain else forward(op, args, kwargs), False
        try:
            if traits is not None and place and inputs is not None:
                sighting = (site, step, phase, place, taken, shown)
                self.births.screen(profile, traits, args, kwargs, result, inputs, sighting)
            elif exchange is not None:
                self.collectives.started(exchange, result)
            elif awaits:
                self.collectives.after_wait(args)
        except Exception as error:
            self.ledger.fault(str(op), error)
            if traits is not None:
                traits.unscreened = None
        return result

    def _screen_inputs(self, profile: Profile, traits: Traits | None, args: Args, kwargs: Kwargs) -> Inputs | None:
        """Returns None for a call that the NaN screen leaves out. A fault here does not keep it from being taken."""
        if self._selection.everything:
            return None
        try:
            if traits is not None and traits.unscreened is not None and not self._is_swapped(profile, args, kwargs):
                return self.births.before(profile, traits, args, kwargs)
        except Exception as error:
            self.ledger.fault(profile.name, error)
            if traits is not None:
                traits.unscreened = None
        if profile.written or not profile.is_stock:
            self.births.not_screened(args, kwargs)
        return None

    def _is_swapped(self, profile: Profile, args: Args, kwargs: Kwargs) -> bool:
        return profile.may_take_swapped and self._swapped.holds_any([args, kwargs])

    def _begin_exchange(self, profile: Profile, traits: Traits, origin: Origin, args: Args, kwargs: Kwargs) -> Any:
        assert profile.collective is not None
        known, exchange = traits.signature, None
        call = Call(profile.name, origin, devices.describe(traits.device), signature=known.key)
        known.calls += 1
        if not self._sink.has_room(self.courier.backlog):
            self._hold_back(known)
        else:
            try:
                exchange = self.collectives.begin(call, profile.collective, profile.named(args, kwargs))
            except Exception as error:
                self.ledger.send(self._without_tensors(call, error))
                return None
        if exchange is None:
            self.ledger.counts["not sampled"] += 1
        else:
            self.sampler.charge(known, known.calls - 1, 0.0, exchange.sent.nbytes)
        return exchange

    def admit_port(self, name: str, tensors: dict[str, torch.Tensor], settings: list[Any]) -> Call | None:
        """Whether to check this call of a user's function, which is counted like an operator's."""
        phase = self.places.phase(self._steps.is_updating)
        values = (*tensors.values(), *settings, torch.is_grad_enabled())
        key = signature(name, phase, values)
        traits = self._traits.get(key) or self._new_traits(key, phase, values, tensors, name)
        if self._is_left_out() or not self._is_watched(traits, phase):
            return None
        place, site = self.places.locate(phase, (), self._steps.optimizer_name), traits.signature.calls
        if not self._is_admitted(name, place, phase) or not self._is_taken(traits.signature, ()):
            return None
        self.sampler.charge(traits.signature, site, 0.0, 0)
        origin = origin_at(place, self._steps.number, phase)
        return Call(name, origin, devices.describe(traits.device), signature=traits.signature.key)

    def send_unrecorded(self, call: Call | None, error: Exception) -> None:
        if call is None:
            self.ledger.fault("a watched function", error)
        else:
            self.ledger.send(self._without_tensors(replace(call, arguments={}), error))

    def _is_left_out(self) -> bool:
        ranks = self._selection.ranks
        return (ranks is not None and current_rank() not in ranks) or is_helping_process()

    def _new_traits(self, key: int, phase: Phase, values: Args, arguments: Kwargs, what: Profile | str) -> Traits:
        """`what` is an operator's profile, or the name of a user's function."""
        profile, name = (None, what) if isinstance(what, str) else (what, what.name)
        self._modules.forget_ended()

        def new() -> Signature:
            work = sum(factors.work for factors in factors_of(name, arguments)[:1]) if phase == "forward" else 0
            early = phase == "optimizer" and not self._steps.completed
            rotates = profile is not None and not profile.communicates
            return Signature(key, name, work, rotates, early_visits=int(early))

        if len(self._traits) >= _REMEMBERED_SIGNATURES:
            self._traits.clear()
        known = self.sampler.signature_in(bucket(name, phase, values), key, new)
        traits = self._traits.setdefault(key, Traits.of(known, arguments, profile))
        if traits.has_data and not traits.on_host and traits.device.index is not None:
            self._accelerators[traits.device] = None
            self.unseen.look_for_graph_classes()
        return traits

    def _is_watched(self, traits: Traits, phase: Phase) -> bool:
        if reason := self._why_not_watched(traits, phase):
            self.ledger.passed_over[reason] += 1
            return False
        step, sampler = self._steps.completed, self.sampler
        if self.last_watched is None or step > self.last_watched:
            self.last_watched = step
            self.ledger.counts["watched steps"] += 1
            self.ledger.counts["steps reached"] = step + 1
            sampler.begin_step(self.schedule.allowance(), self._sink.suspects, self.schedule.is_new_kind(step))
        sampler.calls += 1
        if phase == "backward":
            sampler.saw_backward = True
        return True

    def _why_not_watched(self, traits: Traits, phase: Phase) -> str:
        if not traits.has_data or (_FAKE is not None and torch._C._get_dispatch_mode(_FAKE) is not None):
            return "no data"
        if not traits.on_host:
            self.uses_accelerator = True
            if traits.is_capturing is not None and traits.is_capturing():
                return "graph capture"
            return ""
        self._trains_on_cpu = self._trains_on_cpu or phase != "forward" or self._modules.current is not None
        return "" if self._would_watch(traits.device, False) else "on the host"

    def _would_watch(self, device: torch.device, is_training: bool) -> bool:
        # Where there is an accelerator, a process builds its model on the CPU first. That is not the run to check.
        if device.type != "cpu":
            return True
        is_training = is_training or self._trains_on_cpu
        return not self.uses_accelerator and (is_training or not devices.accelerator_may_be_present())

    def _is_admitted(self, name: str, place: Place, phase: Phase) -> bool:
        admitted = self.filter.admits(name, place[0], place[3] if phase == "backward" else "")
        self.ledger.counts["not sampled"] += not admitted
        return admitted

    def _awaits_rerun(self, known: Signature) -> bool:
        return known.key in self._sink.suspects and known.key not in self._rerun

    def _is_taken(self, known: Signature, values: Args) -> bool:
        site, known.calls = known.calls, known.calls + 1
        if self.sampler.takes(known, site, bool(self._sink.suspects) and self._awaits_rerun(known)):
            nbytes = _bytes_in(values) if self._selection.everything else self._selection.call_bytes
            if self._sink.has_room((nbytes if nbytes <= MAX_CALL_BYTES else 0) + self.courier.backlog):
                return True
            if self._selection.everything:
                self.ledger.counts["dropped"] += 1
                return False
            self._hold_back(known)
        elif known.too_large:
            self.ledger.too_large[api_name(known.op)] += 1
        self.ledger.counts["not sampled"] += 1
        return False

    def _hold_back(self, known: Signature) -> None:
        self.ledger.hold_back()
        self.sampler.miss(known, Miss.SERVER)

    def _take(
        self, profile: Profile, traits: Traits, site: int, origin: Origin, args: Args, kwargs: Kwargs
    ) -> tuple[Any, bool]:
        """Runs the call. Returns its result, and whether what was taken shows any NaN in that."""
        known = traits.signature
        waits = (self._selection.everything or traits.crosses) and not profile.communicates
        if waits:
            devices.wait_for(traits.device)
        began, take = perf_counter(), None
        call = Call(profile.name, origin, signature=known.key)
        try:
            call = replace(call, device=devices.describe(traits.device))
            if profile.communicates:
                raise Unrecordable("it communicates with other ranks, in a way that is not checked")
            if profile.is_stock and autocasts_inside(profile.op) and not profile.is_composite:
                raise Unrecordable("autocast lowers the precision of the calls inside it, which a replay cannot repeat")
            if self._is_swapped(profile, args, kwargs):
                raise Unrecordable("one of its tensors lies in swapped memory, which cannot be copied safely")
            arguments = profile.named(args, kwargs)
            if self._awaits_rerun(known):
                self._rerun.add(known.key)
                if may_rerun(profile.op, arguments, self._selection.everything):
                    call = replace(call, rerun=rerun(profile.op, args, kwargs, self._sink.suspects[known.key]))
            take = Take(call, profile, traits, arguments, self._selection, self.sampler.room())
        except Exception as error:
            call = self._without_tensors(call, error, known)
        seconds = perf_counter() - began
        result = forward(profile.op, args, kwargs)
        if waits:
            devices.wait_for(traits.device)
        began = perf_counter()
        try:
            if take is not None:
                is_doubted = known.tripped or known.key in self._sink.suspects
                take.queue_after(result, is_doubted=is_doubted, on_fault=partial(self.ledger.fault, call.op))
        except Exception as error:
            call, take = self._without_tensors(call, error, known), None
        if take is None and not profile.communicates:
            try:  # the server can still judge its shapes and dtypes
                call = with_layout(call, profile.named(args, kwargs), result)
            except Exception as error:
                self.ledger.fault(call.op, error)
        self._deliver(call, take)
        if take is not None and take.wants_next_draw:
            known.urgent = site + 1
        self.sampler.charge(known, site, seconds + perf_counter() - began, take.nbytes if take else 0)
        return result, take is not None and take.shows_any_nan

    def _deliver(self, call: Call, take: Take | None) -> None:
        def deliver() -> None:
            try:
                finished = take.finished(self._draws) if take else call
            except Exception as error:
                finished = self._without_tensors(call, error)
            self.ledger.send(finished)

        if self._selection.everything:
            deliver()
            return
        try:
            self.courier.when_copied(take.devices if take else (), deliver, 1 + (take.nbytes if take else 0))
            # Our threads would compete with this one for Python's lock, so a later step's calls wait for its end.
            if self.sampler.takes_all_new or self.courier.backlog > self._selection.call_bytes:
                self.courier.poll()
        except Exception as error:
            self.ledger.fault(call.op, error)
            self.ledger.counts["dropped"] += 1

    def _without_tensors(self, call: Call, error: Exception, known: Signature | None = None) -> Call:
        if isinstance(error, TooLarge) and known is not None:
            self.ledger.too_large[api_name(call.op)] += 1
            # Unless it was only this step's last bytes that were too few.
            if not self._selection.everything and self.sampler.room() >= self._selection.call_bytes:
                known.too_large, known.rotates = True, False
            reason, cause = f"{error}, and it cannot be cut into smaller ones", SkipCause.TOO_LARGE
        elif isinstance(error, Unrecordable | Misfit):
            reason, cause = str(error), SkipCause.OTHER
        else:
            self.ledger.fault(call.op, error)
            reason, cause = f"its tensors could not be copied: {error!r}"[:300], SkipCause.INTERNAL_ERROR
        return replace(call, unrecorded=reason, verdict=Result.skipped(call.op, call.origin, reason, cause))


def _bytes_in(values: Any) -> int:
    return sum(stored_bytes(value) for value in tensors_in(values))


def is_helping_process() -> bool:
    """A spawned DataLoader worker, or a spawned process that is still importing its parent's script."""
    return get_worker_info() is not None or getattr(multiprocessing.current_process(), "_inheriting", False)

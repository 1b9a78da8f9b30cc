"""What the dispatch mode does with each call of a watched step: count it, screen it, and perhaps take it.

`handle` runs for every call, so it and what it calls are written for speed.
"""

import multiprocessing
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import get_worker_info

from msprobe_lite.capture import devices
from msprobe_lite.capture.births import Births, Sighting
from msprobe_lite.capture.courier import Courier
from msprobe_lite.capture.draws import Draws
from msprobe_lite.capture.forwarding import forward
from msprobe_lite.capture.gradient_check import GradientCheck
from msprobe_lite.capture.ledger import Ledger, Sink
from msprobe_lite.capture.modules import Modules
from msprobe_lite.capture.places import Place, Places
from msprobe_lite.capture.profiles import Profile, Traits
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.reruns import may_rerun, rerun
from msprobe_lite.capture.sampling import PASSING_SECONDS, Sampler, Signature
from msprobe_lite.capture.schedule import Schedule
from msprobe_lite.capture.selection import Selection
from msprobe_lite.capture.signatures import bucket, signature
from msprobe_lite.capture.snapshots import MAX_CALL_BYTES, TooLarge, stored_bytes
from msprobe_lite.capture.staging import Unrecordable
from msprobe_lite.capture.steps import Steps
from msprobe_lite.capture.taking import Take
from msprobe_lite.operators.factors import factors_of
from msprobe_lite.operators.schemas import Overload
from msprobe_lite.operators.slicing import Misfit
from msprobe_lite.records.call import Call, leaves
from msprobe_lite.records.origin import Origin, Phase
from msprobe_lite.records.result import api_name
from msprobe_lite.records.summary import Tally

_REMEMBERED_SIGNATURES = 50_000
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
        self.schedule = Schedule(selection.overhead)
        self.courier = Courier(lambda error: self.ledger.fault("reading a copy", error))
        self.births = Births(self.ledger, self.courier, on_doubt)
        self.gradients = GradientCheck(self.ledger, self.courier, modules, on_doubt)
        self.uses_accelerator = False
        self.last_watched: int | None = None
        self._trains_on_cpu = False
        self._filters = bool(selection.include or selection.exclude)
        self._profiles: dict[int, Profile] = {}
        self._traits: dict[int, Traits] = {}
        self._draws = Draws()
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
            unseen=tuple(sorted(ledger.unseen.copy())),
            held_back=counts["held back"],
            too_large=dict(ledger.too_large),
            coverage=self.sampler.coverage(),
        )

    def handle(self, op: Overload, args: Args, kwargs: Kwargs) -> Any:
        """Only the operator and its device can raise from here: those errors are the user's."""
        sighting, is_plain = None, False
        try:
            if (profile := self._profiles.get(id(op))) is None:
                profile = self._profiles[id(op)] = Profile(op)
            if not self._is_left_out():
                phase = self.places.phase(self._steps.is_updating)
                self.places.note(phase)
                if profile.nothing_to_check:
                    self.ledger.passed_over[profile.nothing_to_check] += 1
                    is_plain = profile.is_stock
                else:
                    sighting, is_plain = self._sight(profile, phase, args, kwargs)
        except Exception as error:
            self.ledger.fault(str(op), error)
            self.ledger.counts["dropped"] += 1
        if sighting is None:
            return op(*args, **kwargs) if is_plain else forward(op, args, kwargs)
        if sighting.taken:
            result, sighting = self._take(sighting, args, kwargs)
        else:
            result = op(*args, **kwargs) if is_plain else forward(op, args, kwargs)
        if sighting.traits.unscreened is not None and not self._selection.everything:
            try:
                self.births.screen(sighting, args, kwargs, result)
            except Exception as error:
                sighting.traits.unscreened = None
                self.ledger.fault(str(op), error)
        return result

    def admit_port(self, name: str, tensors: dict[str, torch.Tensor], settings: list[Any]) -> Call | None:
        """Whether to check this call of a user's function, which is counted like an operator's."""
        phase = self.places.phase(self._steps.is_updating)
        values = (*tensors.values(), *settings, torch.is_grad_enabled())
        key = signature(name, phase, values)
        traits = self._traits.get(key) or self._new_traits(key, name, phase, values, tensors, None)
        if self._is_left_out() or not self._is_watched(traits, phase):
            return None
        place, site = self.places.locate(phase, (), self._steps.optimizer_name), traits.signature.calls
        if not self._is_admitted(name, place) or not self._is_taken(traits.signature, False, 0):
            return None
        self.sampler.charge(traits.signature, site, 0.0, 0)
        return self._heading(name, traits, phase, place)

    def send_unrecorded(self, call: Call | None, error: Exception) -> None:
        if call is None:
            self.ledger.fault("a watched function", error)
        else:
            self.ledger.send(self._without_tensors(replace(call, arguments={}), error))

    def _is_left_out(self) -> bool:
        ranks = self._selection.ranks
        return (ranks is not None and current_rank() not in ranks) or is_helping_process()

    def _sight(self, profile: Profile, phase: Phase, args: Args, kwargs: Kwargs) -> tuple[Sighting | None, bool]:
        values = (*args, *kwargs, *kwargs.values()) if kwargs else args
        key = signature(profile.name, phase, values)
        if (traits := self._traits.get(key)) is None:
            traits = self._new_traits(key, profile.name, phase, values, profile.named(args, kwargs), profile)
        if not self._is_watched(traits, phase):
            return None, traits.is_plain
        if profile.updates_loss_scale:
            self.births.has_loss_scaler = True
            self.gradients.follow_loss_scale(args[0])
        place, known = self.places.locate(phase, args, self._steps.optimizer_name), traits.signature
        if self._filters and not self._is_admitted(profile.name, place):
            return None, traits.is_plain
        site = known.calls
        nbytes = _bytes_in([args, kwargs]) if self._selection.everything else self._selection.call_bytes
        taken = self._is_taken(known, self._awaits_rerun(known), nbytes if nbytes <= MAX_CALL_BYTES else 0)
        return Sighting(profile, traits, site, self._steps.number, phase, place, taken, False), traits.is_plain

    def _new_traits(
        self, key: int, name: str, phase: Phase, values: Args, arguments: Kwargs, profile: Profile | None
    ) -> Traits:
        def new() -> Signature:
            work = sum(factors.work for factors in factors_of(name, arguments)[:1])
            early = phase == "optimizer" and not self._steps.completed
            rotates = profile is not None and not profile.communicates
            return Signature(key, name, work, rotates, early_visits=int(early))

        if len(self._traits) >= _REMEMBERED_SIGNATURES:
            self._traits.clear()
        known = self.sampler.signature_in(bucket(name, phase, values), key, new)
        return self._traits.setdefault(key, Traits.of(known, arguments, profile))

    def _is_watched(self, traits: Traits, phase: Phase) -> bool:
        if reason := self._why_not_watched(traits, phase):
            self.ledger.passed_over[reason] += 1
            return False
        step, sampler = self._steps.completed, self.sampler
        if self.last_watched is None or step > self.last_watched:
            self.last_watched = step
            self.ledger.counts["watched steps"] += 1
            self.ledger.counts["steps reached"] = step + 1
            sampler.begin_step(self.schedule.allowance(sampler.calls * PASSING_SECONDS), self._sink.suspects)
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
                self.ledger.unseen.add("graph replays")
                return "graph capture"
            return ""
        self._trains_on_cpu = self._trains_on_cpu or phase != "forward" or self._modules.current is not None
        # Where there is an accelerator, a process builds its model on the CPU first. That is not the run to check.
        watched = not self.uses_accelerator and (self._trains_on_cpu or not devices.accelerator_may_be_present())
        return "" if watched else "on the host"

    def _is_admitted(self, name: str, place: Place) -> bool:
        admitted = self._selection.admits(name, place.module)
        self.ledger.counts["not sampled"] += not admitted
        return admitted

    def _awaits_rerun(self, known: Signature) -> bool:
        return known.key in self._sink.suspects and known.key not in self._rerun

    def _is_taken(self, known: Signature, is_suspect: bool, nbytes: int) -> bool:
        known.calls += 1
        if self.sampler.takes(known, known.calls - 1, is_suspect):
            if self._sink.has_room(nbytes + self.courier.backlog):
                return True
            if self._selection.everything:
                self.ledger.counts["dropped"] += 1
                return False
            self.ledger.hold_back()
        elif known.too_large:
            self.ledger.too_large[api_name(known.op)] += 1
        self.ledger.counts["not sampled"] += 1
        return False

    def _heading(self, name: str, traits: Traits, phase: Phase, place: Place) -> Call:
        origin = Origin(current_rank(), self._steps.number, phase, *place)
        return Call(name, origin, devices.describe(traits.device), signature=traits.signature.key)

    def _take(self, sighting: Sighting, args: Args, kwargs: Kwargs) -> tuple[Any, Sighting]:
        profile, traits, known = sighting.profile, sighting.traits, sighting.traits.signature
        waits = self._selection.everything and not profile.communicates
        if waits:
            devices.wait_for(traits.device)
        began, take = perf_counter(), None
        call = Call(profile.name, Origin(0, sighting.step, sighting.phase, *sighting.place))
        try:
            call = self._heading(profile.name, traits, sighting.phase, sighting.place)
            if profile.communicates:
                raise Unrecordable("it communicates with other ranks, so one rank's record cannot replay it")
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
                take.queue_after(result, is_doubted=known.tripped or known.key in self._sink.suspects)
        except Exception as error:
            call, take = self._without_tensors(call, error, known), None
        self._deliver(call, take)
        if take is not None and take.wants_next_draw:
            known.urgent = sighting.site + 1
        self.sampler.charge(known, sighting.site, seconds + perf_counter() - began, take.nbytes if take else 0)
        return result, sighting._replace(shown=take is not None and take.shows_any_nan)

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
        except Exception as error:
            self.ledger.counts["dropped"] += 1
            self.ledger.fault(call.op, error)

    def _without_tensors(self, call: Call, error: Exception, known: Signature | None = None) -> Call:
        if isinstance(error, TooLarge) and known is not None:
            self.ledger.too_large[api_name(call.op)] += 1
            # Unless it was only this step's last bytes that were too few.
            if not self._selection.everything and self.sampler.room() >= self._selection.call_bytes:
                known.too_large, known.rotates = True, False
            return replace(call, unrecorded=f"{error}, and it cannot be cut into smaller ones")
        if isinstance(error, Unrecordable | Misfit):
            return replace(call, unrecorded=str(error))
        self.ledger.fault(call.op, error)
        return replace(call, unrecorded=f"its tensors could not be copied: {error!r}"[:300])


def _bytes_in(values: Any) -> int:
    return sum(stored_bytes(value) for _, value in leaves(values) if isinstance(value, torch.Tensor))


def is_helping_process() -> bool:
    """A spawned DataLoader worker, or a spawned process that is still importing its parent's script."""
    return get_worker_info() is not None or getattr(multiprocessing.current_process(), "_inheriting", False)

"""Decides which steps are checked in full, when a long step is paused, and which steps have windows.

It does not import torch.
"""

import math
from collections.abc import Collection, Hashable
from typing import Protocol

from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.sampling.kinds import Batch, Novelty, PassKinds, Shapes
from msprobe_lite.capture.sampling.sampler import Sampler, SignatureStats
from msprobe_lite.capture.sampling.scheduler import StepScheduler
from msprobe_lite.capture.sampling.turns import Turns
from msprobe_lite.capture.step_state import StepEvent, StepState, StepStateMachine
from msprobe_lite.capture.windows.rotation import MAX_DEBT_SECONDS, Rotation
from msprobe_lite.capture.windows.window import Window

# In a step without a backward pass, this many forward passes are checked whatever they cost.
_MIN_CHECKED_FORWARDS = 4
# A server captures a graph for each of some dozens of batch sizes.
_MAX_BATCH_MODES = 512
# What a call of a full step costs that is screened and not captured.
_UNSAMPLED_CALL_SECONDS = 100e-6
# The first step may spend this long on further call sites of its signatures.
_FIRST_STEP_SECONDS = 6.0
# All ranks must capture the same collectives, so their steps follow from the step number alone. The first comes after
# DDP has rebuilt its buckets.
_FIRST_COLLECTIVE_STEP, _COLLECTIVE_PERIOD = 10, 256
# While the server has the first amount to check, the allowance waits. With the second, no window opens at all.
_BUSY_BACKLOG_BYTES, _MAX_BACKLOG_BYTES = 256 << 20, 2 << 30
# In that backlog, a call counts with its size and this much more.
_BYTES_PER_CALL = 16 << 10
# An accelerator reads terabytes a second, so the gradient check takes about a thousandth of a step.
_MIN_GRADIENT_BYTES, _GRADIENT_BYTES_PER_SECOND = 128 << 20, 2 << 30


class StepCounter(Protocol):
    """The current step, as `StepTracker` counts it."""

    number: int
    completed: int


class Environment(Protocol):
    """What the policy needs to know about the process and the server."""

    def rank(self) -> int:
        """Return the rank of this process."""

    def world_size(self) -> int:
        """Return the number of ranks in the job."""

    def is_worker_process(self) -> bool:
        """Return whether this process only helps another one, as a DataLoader worker does."""

    def suspects(self) -> Collection[int]:
        """Return the keys of the signatures that the server has found wrong."""

    def has_room(self, nbytes: int) -> bool:
        """Return whether the server can take this many more bytes."""

    def backlog(self) -> int:
        """Return how many calls have been sent, and have no verdict yet."""

    def note_throttled(self) -> None:
        """Record that a step was not checked because the server had no room."""


class StepPolicy:
    """Turns what happens in training into events of the step's state machine.

    The controller reports each forward pass, optimizer step and step end, and then calls `update` for the new state.

    Args:
        options: Names the steps and ranks to check, if the user chose them.
        steps: Tells which step is running.
        sampler: Knows how much of the step's budget is spent.
        scheduler: Holds the selected steps.
        rotation: Plans the windows, and holds the time budget.
        environment: Answers questions about the process and the server.
    """

    def __init__(
        self,
        options: CaptureOptions,
        steps: StepCounter,
        sampler: Sampler,
        scheduler: StepScheduler,
        rotation: Rotation,
        environment: Environment,
    ) -> None:
        self._options, self._steps, self._environment = options, steps, environment
        self._sampler, self._scheduler, self._rotation = sampler, scheduler, rotation
        self._kinds, self._turns = PassKinds(), Turns(rotation)
        self._batch_kinds = PassKinds(_MAX_BATCH_MODES)
        self._machine = StepStateMachine()
        self._steps_ended = self._repeated_forwards = self._known_suspects = 0
        self._wants_extra_step = False
        # The modes of the forward passes that were new while the server had no room for them.
        self._throttled_modes: set[Hashable] = set()

    @property
    def state(self) -> StepState:
        """The state of the current step."""
        return self._machine.state

    @property
    def has_step_ended(self) -> bool:
        """Whether a step has ended for which `end_step` has not been called."""
        return self._steps.completed > self._steps_ended

    @property
    def has_checked_a_call(self) -> bool:
        """Whether any call has reached the sampler since the start."""
        return self._sampler.full_steps > 0

    @property
    def has_missed_a_kind(self) -> bool:
        """Whether some kind of step was never checked, because the server had no room when it ran."""
        return bool(self._throttled_modes)

    def update(self) -> StepState:
        """Select or deselect the current step, and return the new state."""
        options, steps = self._options, self._steps
        if options.steps is not None:
            is_selected = steps.number in options.steps
        else:
            is_selected = options.sample_all or self._scheduler.is_selected(steps.completed)
        is_selected = is_selected or self._scheduler.requested_step == steps.completed
        self._machine.fire(StepEvent.SELECT if is_selected and self._is_rank_selected() else StepEvent.DESELECT)
        return self.state

    def stop(self) -> None:
        """Check nothing from now on. Any thread may call this."""
        self._machine.fire(StepEvent.STOP)

    @property
    def is_on(self) -> bool:
        """Whether work may be checked now, in full or in windows."""
        return self.state not in (StepState.SUSPENDED, StepState.STOPPED)

    def suspend(self) -> None:
        """Check nothing until the matching `resume`."""
        self._machine.suspensions += 1

    def resume(self) -> None:
        """Undo one `suspend`."""
        self._machine.suspensions -= 1

    def on_batch(self, batch: Batch) -> None:
        """Check a server's batch in full if it is unlike those checked before."""
        self._scheduler.restart_clock()
        for mode, shapes in batch.kinds():
            self._select_if_new(self._batch_kinds, mode, shapes, self._batch_kinds.novelty(mode, shapes))

    def forget_kinds(self) -> None:
        """Treat every kind of work as new again, because what has been checked was a dummy run."""
        self._kinds, self._batch_kinds = PassKinds(), PassKinds(_MAX_BATCH_MODES)

    def on_forward(self, *, is_repeat: bool, grad_enabled: bool) -> None:
        """Pause a step that has used up its budget, but not before its first backward pass has been seen.

        Args:
            is_repeat: The model has already run in this step.
            grad_enabled: A backward pass may follow this forward pass.
        """
        sampler = self._sampler
        self._repeated_forwards = self._repeated_forwards + 1 if is_repeat else 0
        if sampler.saw_backward:
            if is_repeat and (sampler.is_budget_spent or sampler.is_over_call_limit):
                self._machine.fire(StepEvent.PAUSE)
        elif (
            self.state is StepState.PAUSED
            or sampler.is_over_call_limit
            or (self._repeated_forwards >= _MIN_CHECKED_FORWARDS and sampler.is_budget_spent)
        ):
            self._machine.fire(StepEvent.RESUME if grad_enabled else StepEvent.PAUSE)
            sampler.reset_call_limit()

    def on_optimizer_start(self) -> None:
        """Resume a paused step, so that its optimizer is checked."""
        self._machine.fire(StepEvent.RESUME)
        self._sampler.reset_call_limit()

    def on_first_call(self) -> None:
        """Plan what to capture in the current step, whose first call has reached the sampler."""
        step, environment = self._steps.completed, self._environment
        repeat_budget = self._scheduler.repeat_budget() + self._rotation.allowance_share
        self._sampler.begin_step(
            step,
            repeat_budget if self._sampler.full_steps else _FIRST_STEP_SECONDS,
            environment.suspects(),
            is_new_kind=self._scheduler.is_new_kind(step),
            rank=environment.rank(),
            world_size=environment.world_size(),
        )

    def end_step(self, ending: Hashable) -> bool:
        """Measure the step that has ended, decide on the next one, and return whether the ended one was checked.

        Args:
            ending: Identifies the optimizer that ended the step. Steps with different endings do different work.
        """
        sampler, scheduler = self._sampler, self._scheduler
        was_checked = sampler.step >= self._steps_ended
        self._steps_ended = self._steps.completed
        self._machine.fire(StepEvent.RESUME)
        scheduler.end_step(was_checked)
        if was_checked and sampler.full_steps > 1:
            self._rotation.charge(sampler.seconds + sampler.calls * _UNSAMPLED_CALL_SECONDS)
        sampler.end_step()
        if scheduler.expects_new_kind_after(ending, was_checked):
            self._select_step(is_new_kind=True)
        elif sampler.has_missed and self._has_room():
            self._select_step()
        return was_checked

    def select_if_new_kind(self, mode: Hashable, shapes: Shapes = (), *, is_new: bool = False) -> bool:
        """Check a forward pass in full if it is unlike those checked before, and return whether it is.

        Args:
            mode: Tells what selects kernels apart from the shapes, such as the model, the grad mode and the dtypes.
            shapes: The shapes of its inputs.
            is_new: It counts as new whatever its mode and shapes are.
        """
        novelty = Novelty.KIND if is_new else self._kinds.novelty(mode, shapes)
        return self._select_if_new(self._kinds, mode, shapes, novelty)

    def _select_if_new(self, kinds: PassKinds, mode: Hashable, shapes: Shapes, novelty: Novelty) -> bool:
        if novelty is Novelty.NONE or not self.is_on:
            return False
        if self.state is not StepState.CHECKING:
            if not self._chooses_steps() or (novelty is Novelty.LENGTH and self._rotation.debt > MAX_DEBT_SECONDS):
                return False
            if not self._select_step(is_new_kind=True):
                if kinds.is_new_mode(mode):
                    self._throttled_modes.add(mode)
                return True
            self._machine.fire(StepEvent.RESUME)
            self.update()
        self._sampler.capture_all_new()
        kinds.mark_checked(mode, shapes)
        self._throttled_modes.discard(mode)
        return True

    def gradient_bytes(self) -> float:
        """Return how many bytes of large gradients the current step may read for its check that they are finite."""
        if self.state is StepState.CHECKING:
            return math.inf
        return max(_MIN_GRADIENT_BYTES, _GRADIENT_BYTES_PER_SECOND * self._scheduler.step_seconds)

    def checks_collectives(self) -> bool:
        """Return whether the current step is one in which every rank captures its collectives, and nothing else."""
        is_due = self._steps.completed % _COLLECTIVE_PERIOD == _FIRST_COLLECTIVE_STEP
        return is_due and self._may_have_windows() and self._environment.world_size() > 1

    def plan_window(self, section: Hashable, *, expects_backward: bool, is_model: bool = False) -> Window | None:
        """Return the window for a section that starts now, or None if it has none.

        Args:
            section: Identifies the section.
            expects_backward: Its calls may make autograd nodes.
            is_model: It is a forward pass of a model, which has most of the calls of a step.
        """
        if not self._may_have_windows():
            return None
        backlog = self._environment.backlog() * (self._sampler.mean_call_bytes + _BYTES_PER_CALL)
        if backlog > _MAX_BACKLOG_BYTES:
            return None
        return self._rotation.plan(
            section,
            self._steps.completed,
            self._scheduler.step_seconds,
            self._environment.suspects(),
            expects_backward=expects_backward,
            expected_calls=self._sampler.calls if is_model else 0,
            may_use_allowance=backlog <= _BUSY_BACKLOG_BYTES,
        )

    def take_turn(self, family: Hashable, variant: Hashable) -> bool:
        """Return whether to check a call that is scheduled by `Turns`, and not by the windows."""
        step, sampler, turns, state = self._steps.completed, self._sampler, self._turns, self.state
        if state is StepState.CHECKING:
            is_first = self._options.steps is not None and not turns.was_taken_in(family, variant, step)
            has_time = self._options.sample_all or sampler.step < step or sampler.has_time_left
            is_turn = turns.is_due(family, variant, step) or is_first or has_time
        else:
            is_turn = self.is_on and turns.is_due(family, variant, step) and self._chooses_steps()
        if is_turn:
            turns.take(family, variant, step)
        return is_turn

    def charge_turn(self, family: Hashable, variant: Hashable, seconds: float) -> None:
        """Pay for a check that `take_turn` has allowed."""
        self._turns.add_seconds(family, variant, seconds)
        if self.state is StepState.CHECKING and self._sampler.has_time_left:
            self._sampler.add_seconds(seconds)
        else:
            self._rotation.charge(seconds)

    def continue_checking(self) -> None:
        """Check the step that begins in full too, because a pass of a new kind is still running on another thread."""
        self._select_step(is_new_kind=True)

    def request_step(self) -> None:
        """Select one of the next steps in full, because the user has asked for one."""
        self._scheduler.request(self._steps.completed)

    def request_extra_step(self) -> None:
        """Ask for one more checked step that does not wait for the schedule."""
        self._wants_extra_step = True

    def request_call_site(self, signature: SignatureStats, site: int) -> bool:
        """Have the next checked step capture a call that made a non-finite value.

        The first such call of a signature also asks for an extra step. Return whether it was the first.
        """
        signature.forced_site = site
        is_first, signature.had_nonfinite = not signature.had_nonfinite, True
        if is_first:
            self.request_extra_step()
        return is_first

    def grant_extra_step(self, *, was_checking: bool) -> None:
        """Select the current step if an extra one was requested, or if the server has found new wrong signatures.

        The request is kept for later if calls of this step are being checked already.
        """
        if was_checking and self._sampler.step == self._steps.completed:
            return
        suspects = len(self._environment.suspects())
        if self._wants_extra_step or suspects > self._known_suspects:
            self._wants_extra_step, self._known_suspects = False, suspects
            self._machine.fire(StepEvent.RESUME)
            self._select_step()

    def _select_step(self, is_new_kind: bool = False) -> bool:
        """Select the current step if the choice is ours. Return False only if the server has no room for it."""
        if not self._chooses_steps():
            return True
        if has_room := self._has_room():
            self._scheduler.select(self._steps.completed, is_new_kind)
        else:
            self._environment.note_throttled()
        return has_room

    def _chooses_steps(self) -> bool:
        """Return whether this process is checked, in steps that the user has left to us."""
        if self._options.sample_all or self._options.steps is not None:
            return False
        return self._is_rank_selected() and not self._environment.is_worker_process()

    def _may_have_windows(self) -> bool:
        return self.state in (StepState.IDLE, StepState.PAUSED) and self._chooses_steps()

    def _has_room(self) -> bool:
        # A step that checks each signature once sends about this much.
        return self._environment.has_room(self._options.step_bytes // 4)

    def _is_rank_selected(self) -> bool:
        return self._options.ranks is None or self._environment.rank() in self._options.ranks

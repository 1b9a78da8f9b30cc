"""Which steps are checked, and when a step is paused. Nothing here needs torch."""

import pytest

from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.sampling.sampler import MissReason, Sampler, SignatureStats
from msprobe_lite.capture.sampling.scheduler import StepScheduler
from msprobe_lite.capture.step_policy import StepPolicy
from msprobe_lite.capture.step_state import StepState
from msprobe_lite.capture.windows.rotation import Rotation


class Training:
    """Plays the controller, the step counter and the environment. A step takes a second, and three when checked."""

    def __init__(self, **options):
        options = CaptureOptions(**options)
        self.number = self.completed = self.throttled = self.now = 0
        self.wrong_signatures, self.server_has_room = set(), True
        self.sampler, self.rotation = Sampler(options), Rotation(options, lambda: self.now)
        self.waiting_calls = 0
        self.policy = StepPolicy(
            options, self, self.sampler, StepScheduler(0.02, lambda: self.now), self.rotation, self
        )
        self.policy.update()

    def rank(self):
        return 0

    def world_size(self):
        return 2

    def is_worker_process(self):
        return False

    def suspects(self):
        return self.wrong_signatures

    def has_room(self, nbytes):
        return self.server_has_room

    def backlog(self):
        return self.waiting_calls

    def note_throttled(self):
        self.throttled += 1

    def call(self, phase="forward", seconds=0.0):
        if self.policy.state is StepState.CHECKING:
            if self.completed > self.sampler.step:
                self.policy.on_first_call()
            self.sampler.count_call(phase)
            self.sampler.add_seconds(seconds)

    def forward(self, *, is_repeat=True, grad_enabled=True):
        self.policy.on_forward(is_repeat=is_repeat, grad_enabled=grad_enabled)
        return self.policy.update()

    def run(self, steps):
        """Return the numbers of the checked steps."""
        checked = []
        for _ in range(steps):
            is_checked = self.policy.state is StepState.CHECKING
            checked += [self.number] * is_checked
            self.call(seconds=1.0)
            self.now += 3 if is_checked else 1
            self.number, self.completed = self.number + 1, self.completed + 1
            assert self.policy.has_step_ended
            assert self.policy.end_step("optimizer") == is_checked
            self.policy.grant_extra_step(was_checking=is_checked)
            self.policy.update()
        return checked


@pytest.mark.parametrize(
    ("options", "checked"),
    [
        ({}, [0]),
        ({"steps": {3, 4}}, [3, 4]),
        ({"sample_all": True}, [*range(300)]),
        ({"ranks": {1}}, []),
    ],
    ids=str,
)
def test_the_options_choose_the_steps(options, checked):
    assert Training(**options).run(300) == checked


def test_a_step_over_its_budget_pauses_only_after_its_backward_and_resumes_for_the_optimizer():
    training = Training()
    training.call(seconds=9.0)
    assert training.forward() is StepState.CHECKING
    training.call("backward")
    assert [training.forward(), training.forward()] == [StepState.PAUSED] * 2
    training.policy.on_optimizer_start()
    assert training.policy.update() is StepState.CHECKING


def test_a_long_evaluation_pauses_until_a_forward_with_gradients():
    training = Training()
    training.call(seconds=9.0)
    assert [training.forward(grad_enabled=False) for _ in range(5)] == [StepState.CHECKING] * 3 + [StepState.PAUSED] * 2
    assert training.forward() is StepState.CHECKING


def test_a_new_wrong_signature_gets_one_extra_step():
    training = Training()
    training.run(3)
    training.wrong_signatures.add(7)
    assert training.run(6) == [4]


def test_only_the_first_nan_of_a_signature_gets_an_extra_step():
    training, signature = Training(), SignatureStats(1, "aten.exp.default")
    assert training.policy.request_call_site(signature, 3)
    assert training.run(4) == [0, 1]
    assert not training.policy.request_call_site(signature, 5)
    assert (training.run(4), signature.forced_site) == ([], 5)


def test_a_request_during_a_checked_step_waits_for_the_next_step():
    training = Training()
    training.call()
    training.policy.request_extra_step()
    training.policy.grant_extra_step(was_checking=True)
    assert training.run(3) == [0, 1]


def test_a_missed_signature_gets_a_step_once_the_server_has_room():
    training = Training()
    training.call()
    training.sampler.note_missed(SignatureStats(1, "aten.exp.default"), MissReason.SERVER)
    training.server_has_room = False
    assert training.run(3) == [0]
    training.server_has_room = True
    assert training.run(4) == [4]


def test_a_new_kind_of_step_is_checked_once_and_counts_as_missed_until_then():
    training = Training()
    training.run(2)
    training.server_has_room = False
    assert training.policy.select_if_new_kind("evaluation")
    assert (training.policy.state, training.policy.has_missed_a_kind, training.throttled) == (StepState.IDLE, True, 1)
    training.server_has_room = True
    assert training.policy.select_if_new_kind("evaluation")
    assert (training.policy.state, training.policy.has_missed_a_kind) == (StepState.CHECKING, False)
    training.run(2)
    assert not training.policy.select_if_new_kind("evaluation")


def test_a_requested_step_is_checked_even_outside_the_chosen_steps():
    training = Training(steps={0})
    training.run(5)
    training.policy.request_step()
    training.policy.update()
    assert training.run(4) == [5]


def test_an_unusual_length_waits_while_full_steps_have_overdrawn_the_budget():
    training = Training()
    for length in range(33, 39):
        assert training.policy.select_if_new_kind("training", ((length,),))
    training.run(2)
    training.rotation.charge(20.0)
    assert not training.policy.select_if_new_kind("training", ((64,),))
    assert training.policy.select_if_new_kind("evaluation", ((64,),))
    training.run(2)
    training.rotation.debt = 0.0
    assert training.policy.select_if_new_kind("training", ((64,),))


@pytest.mark.parametrize(("options", "has_windows"), [({}, True), ({"steps": {0}}, False), ({"ranks": {1}}, False)])
def test_only_the_steps_that_are_left_to_us_have_windows(options, has_windows):
    training = Training(**options)
    assert training.policy.plan_window("forward", expects_backward=True) is None
    training.run(1)
    assert (training.policy.plan_window("forward", expects_backward=True) is not None) == has_windows


def test_no_window_opens_while_the_server_is_far_behind():
    training = Training()
    training.run(1)
    training.waiting_calls = 1_000_000
    assert training.policy.plan_window("forward", expects_backward=True) is None


def test_the_steps_for_collectives_follow_from_the_step_number_alone():
    training, steps = Training(), []
    for step in range(600):
        steps += [step] * training.policy.checks_collectives()
        training.run(1)
    assert steps == [10, 266, 522]


def test_nothing_is_checked_after_a_stop():
    training = Training(sample_all=True)
    training.policy.stop()
    assert (training.run(3), training.policy.select_if_new_kind("evaluation")) == ([], False)

"""Makes the runs of each kind of experiment, and decides what they show."""

import copy
import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from msprobe_lite.diagnose.answers import Answer, Outcome, answer_of, failed, observed, ruled_out, unclear
from msprobe_lite.diagnose.events import Feature, Found, Observation, Reading
from msprobe_lite.diagnose.runs import Run
from msprobe_lite.diagnose.trials import Trials, Variant
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.trace import Trace
from msprobe_lite.report.diff.values.compare import compare_run_values
from msprobe_lite.report.diff.values.result import DIFFER, FirstDifference, ValuesDiff
from msprobe_lite.report.diff.values.run_values import RunValues
from msprobe_lite.report.store.reader import open_run

# The second run. The experiments are compared with it, because it has the module values of every step.
AGAIN = Variant("as it is, again", ("survey:Survey",))
# Another dtype or compiler may select another attention kernel, so those experiments include this change.
ZERO_MASKED_ROWS = "masked_rows:zero_masked_rows"
_AS_IT_IS = Variant("as it is")
_NO_DROPOUT = Variant("without dropout", ("randomness:turn_dropout_off",))
_NO_MASKED_ROWS = Variant("with zeros in fully masked rows", (ZERO_MASKED_ROWS,))
_NAMES = ("the changed run", "your run")
_WITH_ORIGINAL = ("the original", "the port")
# Two numbers that the script reads differ if they are this far apart, relative to the largest so far.
_READING_TOLERANCE = 1e-2
# 16-bit weights are a cause if they lose this share of what the loss falls by in fp32, and of the loss itself.
_LOST_PROGRESS, _LOST_LOSS = 0.25, 0.02


@dataclass(frozen=True)
class Judge:
    """Compares the runs of experiments with the first two runs. Each public method is one kind of experiment.

    Args:
        trials: Makes the runs.
        first: The values of the first run, in which the kernels were checked.
        wrong_operators: Those that this check has found.
    """

    trials: Trials
    first: RunValues
    wrong_operators: tuple[str, ...]

    def found(self, feature: Feature) -> list[Found]:
        """Return where the program has shown a feature."""
        return [each for each in self.trials.recorded(AGAIN).all(Found) if each.feature is feature]

    def repeat(self, variant: Variant) -> Answer:
        """Compare the first two runs. A module that gives other results for the same inputs is a cause."""
        again = self.trials.recorded(variant).values
        if not any(_first_unequal(self.first, again)):
            return ruled_out("the run repeats bit for bit")
        diff = compare_run_values(self.first, again)
        answer = answer_of(diff, ("the first run", "the second"))
        if diff.first and answer.outcome is Outcome.CAUSE and _is_given(diff.first):
            return unclear(f"{answer.lines[0]}; seed Python's and NumPy's generators, and the order of the data")
        is_noise = answer.outcome is Outcome.RULED_OUT
        return (
            ruled_out("two runs differ within rounding, which the other experiments must beat") if is_noise else answer
        )

    def proofs(self, variant: Variant) -> Answer:
        """Take the first fault that the change has seen by itself."""
        run = self.trials.recorded(variant)
        if proofs := [each for each in run.all(Observation) if each.is_proof]:
            return observed(min(proofs, key=lambda each: each.origin.step))
        return failed(run) if run.failure else ruled_out()

    def fresh_memory(self, variant: Variant) -> Answer:
        """Take a NaN that has reached a result, or else results that have moved and are finite."""
        run = self.trials.recorded(variant)
        if (answer := self.proofs(variant)).outcome is not Outcome.RULED_OUT or _first_non_finite(run.values):
            return answer
        # Module values would also show the rows that nothing uses.
        traces = [*map(_traces_only, (run.values, self.trials.recorded(AGAIN).values, self.first))]
        has_moved = compare_run_values(*traces[:2], new_again=traces[2]).exit_status == DIFFER
        return self.results(variant) if has_moved else answer

    def race(self, variant: Variant) -> Answer:
        """Compare with each of the first two runs, since a race need not show in both."""
        run = self.trials.recorded(variant)
        if run.failure:
            return failed(run)
        for racing in (self.trials.recorded(AGAIN).values, self.first):
            diff = compare_run_values(run.values, racing)
            if diff.exit_status == DIFFER:
                # The two first runs may differ for the same reason, so the noise is that of a run which waits.
                again = self.trials.recorded(variant.again()).values
                answer = answer_of(compare_run_values(run.values, racing, old_again=again), _NAMES)
                return _explained(answer, run) or answer
        return answer_of(diff, _NAMES)

    def layouts(self, variant: Variant) -> Answer:
        """Take a write to a guard band, or else results that have moved after a tensor was made contiguous."""
        run = self.trials.recorded(variant)
        if (answer := self.proofs(variant)).outcome is not Outcome.RULED_OUT or not run.all(Observation):
            return answer
        answer = self.results(variant)
        return _explained(answer, run) or answer

    def readings(self, variant: Variant) -> Answer:
        """Compare the numbers that the script reads. A replay runs no hook, so it has no module values."""
        runs = [self.trials.recorded(each) for each in (variant, AGAIN)]
        if runs[0].failure:
            return failed(runs[0])
        changed, own = ([each for each in run.all(Reading) if each.origin.rank == 0] for run in runs)
        largest, repeats = dict[str, float](), not any(_first_unequal(self.first, runs[1].values))
        for one, other in zip(changed, own, strict=False):
            if one.origin.source != other.origin.source:
                break
            values = [math.inf if each.value is None else each.value for each in (one, other)]
            size = largest[one.origin.source] = max(largest.get(one.origin.source, 0.0), abs(values[0]))
            if values[0] != values[1] and not abs(values[0] - values[1]) <= _READING_TOLERANCE * size:
                line = other.origin.source.rpartition("/")[2]
                evidence = (
                    f"{line} reads {values[1]:.6g} in step {other.origin.step}, and {values[0]:.6g} without graphs"
                )
                answer = Answer(Outcome.CAUSE, (evidence,), other.origin)
                return _explained(answer, runs[0]) or (answer if repeats else unclear("the run does not repeat"))
        return ruled_out() if own else unclear("the script reads no number from its tensors")

    def results(self, variant: Variant) -> Answer:
        """Compare the results of a change that keeps the random numbers."""
        return self._compare(variant, AGAIN)[0]

    def results_of_other_kernels(self, variant: Variant) -> Answer:
        """Compare the results of a change under which other kernels run."""
        return self._compare(*self._comparable(variant))[0]

    def references(self, variant: Variant) -> Answer:
        """Compare with a run in which the wrong operators, or else all fused kernels, are replaced."""
        kernels = self.found(Feature.REFERENCES)
        names = self.wrong_operators or tuple(dict.fromkeys(each.name for each in kernels))
        answer = self.results(replace(variant, replaced=names))
        if answer.outcome is not Outcome.CAUSE:
            return answer
        inside = [each.name for each in kernels if each.module == answer.origin.module and each.name in names]
        evidence = f"the results move when {', '.join(dict.fromkeys(inside or names))} runs by its reference"
        return replace(answer, lines=(evidence, *answer.lines))

    def precision(self, variant: Variant) -> Answer:
        """Compare with fp32. Weights in 16 bits always lose some of their updates, so that must show in the loss."""
        variants = self._comparable(variant)
        answer, diff = self._compare(*variants)
        if diff is None or diff.first is None or diff.exit_status != DIFFER:
            return answer
        if diff.first.role not in ("setting", "update") and diff.first.is_exact:
            return answer
        wide, narrow = (_losses(self.trials.recorded(each).values) for each in variants)
        if (count := min(len(wide), len(narrow))) < 5:
            return ruled_out()
        start, end = wide[0], fmean(wide[count - count // 5 : count])
        lost = fmean(narrow[count - count // 5 : count]) - end
        if not lost > max(_LOST_PROGRESS * abs(start - end), _LOST_LOSS * abs(end)):
            return ruled_out()
        answer = answer_of(diff, _NAMES)
        return replace(answer, lines=(*answer.lines, f"the loss ends at {end + lost:.4g}, and in fp32 at {end:.4g}"))

    def original(self, variant: Variant) -> Answer:
        """Compare with the original's command. If they draw other random numbers, do that again without dropout."""
        answer = self._compare(variant, AGAIN, _WITH_ORIGINAL)[0]
        if answer.outcome is Outcome.UNCLEAR and self.found(Feature.RANDOMNESS):
            return self._compare(variant + _NO_DROPOUT, _AS_IT_IS + _NO_DROPOUT, _WITH_ORIGINAL)[0]
        return answer

    def stored_original(self, store: Path) -> Answer:
        """Compare with an earlier run of the original."""
        with open_run(store) as reader:
            diff = compare_run_values(
                RunValues.from_store(reader), self.trials.recorded(AGAIN).values, new_again=self.first
            )
        answer = answer_of(diff, _WITH_ORIGINAL, with_settings=True)
        if diff.first and not diff.first.is_exact and answer.outcome is Outcome.CAUSE and not _is_given(diff.first):
            advice = f"to find the module, record the original with `msprobe-lite run --steps 0,{diff.first.step}`"
            return replace(answer, lines=(*answer.lines, advice))
        return answer

    def _comparable(self, variant: Variant) -> tuple[Variant, Variant]:
        """Return the changed run and its baseline, both without what correct kernels may compute differently."""
        baseline = _AS_IT_IS
        if self.found(Feature.RANDOMNESS):
            variant, baseline = variant + _NO_DROPOUT, baseline + _NO_DROPOUT
        if Found(Feature.MASKED_ROWS) in self.trials.recorded(variant).all(Found):
            baseline += _NO_MASKED_ROWS
        return variant, AGAIN if baseline is _AS_IT_IS else baseline

    def _compare(
        self, variant: Variant, baseline: Variant, names: tuple[str, str] = _NAMES
    ) -> tuple[Answer, ValuesDiff | None]:
        runs = [self.trials.recorded(each) for each in (variant, baseline)]
        if runs[0].failure and not (runs[0].steps and runs[1].failure):
            return failed(runs[0]), None
        diff = compare_run_values(runs[0].values, runs[1].values, new_again=self.first if baseline is AGAIN else None)
        if diff.exit_status == DIFFER and baseline is not AGAIN:
            again = self.trials.recorded(baseline.again()).values
            diff = compare_run_values(runs[0].values, runs[1].values, new_again=again)
        answer = answer_of(diff, names, with_settings=bool(variant.command))
        if diff.first and answer.outcome is Outcome.CAUSE and _is_given(diff.first) and not variant.command:
            return unclear(f"the change has altered what the model is given: {answer.lines[0]}"), diff
        return answer, diff


def first_non_finite_step(values: RunValues) -> int | None:
    """Return the first step in which a loss, a gradient, a weight or an output is not finite."""
    return min(_first_non_finite(values), default=None)


def _explained(answer: Answer, run: Run) -> Answer | None:
    """Return a cause with the observation that lies closest to where the results first move, if there is one."""
    if answer.outcome is not Outcome.CAUSE or not (observations := run.all(Observation)):
        return None

    def distance(origin: Origin) -> tuple[bool, ...]:
        moved = answer.origin
        is_inside = bool(moved.module) and f"{origin.module}.".startswith(f"{moved.module}.")
        return origin.step > moved.step, not is_inside, origin.step != moved.step, origin.phase != moved.phase

    return observed(min(observations, key=lambda each: distance(each.origin)), *answer.lines[:2])


def _is_given(first: FirstDifference) -> bool:
    """Return whether the runs differ in what their models are given, and not in what these compute."""
    return first.role in ("setting", "batch") or (first.role == "weight" and not first.step)


def _traces(values: RunValues) -> list[Trace]:
    return [*map(values.trace, sorted(values.processes))]


def _first_unequal(one: RunValues, other: RunValues) -> list[object]:
    return [one.trace(process).first_unequal(other.trace(process)) for process in one.processes]


def _first_non_finite(values: RunValues) -> list[int]:
    return [found[0] for trace in _traces(values) if (found := trace.first_non_finite())]


def _losses(values: RunValues) -> list[float]:
    traces = _traces(values)[-1:]  # the last stage of a pipeline has the loss
    return [loss for trace in traces for step in sorted(trace.steps) if (loss := trace.loss(step)) is not None]


def _traces_only(values: RunValues) -> RunValues:
    traces = copy.copy(values)
    traces.processes = {key: replace(process, values={}) for key, process in values.processes.items()}
    return traces

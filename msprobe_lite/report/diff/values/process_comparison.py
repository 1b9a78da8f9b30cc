"""Compares one process of two runs, or their joined shards: by the trace, and by module values where there are any."""

import math
from collections import Counter
from collections.abc import Iterator
from statistics import median

from msprobe_lite.records.metadata import RoleRank
from msprobe_lite.records.trace import Trace
from msprobe_lite.report.diff.values import messages, settings, trace_messages
from msprobe_lite.report.diff.values.divergence import DivergenceSearch, StepComparison, repeat_errors
from msprobe_lite.report.diff.values.matching import StepIndex
from msprobe_lite.report.diff.values.pairing import Pairing, joined_trace
from msprobe_lite.report.diff.values.result import (
    CANNOT_COMPARE,
    DIFFER,
    FirstDifference,
    SettingDifference,
    ValuesDiff,
)
from msprobe_lite.report.diff.values.run_values import RunValues
from msprobe_lite.report.diff.values.step_findings import (
    BACKWARD,
    INCONCLUSIVE,
    OPTIMIZER,
    TRACE,
    Finding,
    step_findings,
)
from msprobe_lite.report.diff.values.trace_search import Cause, TraceDifference, TraceSearch
from msprobe_lite.report.diff.values.trace_tolerance import Arithmetic
from msprobe_lite.report.diff.values.weight_updates import unsampled_drift
from msprobe_lite.report.formatting import format_ranges

# Module values are compared in this many steps, and in further ones until this many tensors were, which takes some
# seconds. After that, they are compared only in the step where the trace moves.
_MIN_VALUE_STEPS, _MAX_TENSORS = 8, 30_000

# The old run and the new one, or a repeat of each.
Both = tuple[RunValues, RunValues]
Repeats = tuple[RunValues | None, RunValues | None]


class ProcessComparison:
    """Does the comparison when it is made.

    Attributes:
        finding: The first difference, or else why the runs cannot be compared, or None if they agree.
        trace: What the traces show.
        first_step: The first step's module values, if both runs have any.
        last_step: Those of the last step that was compared.
        value_steps: The steps whose module values agree.
        tensors: By role, how many tensors agree in those.
        steps: The steps that each run has recorded.
        settings: The settings of each run.
    """

    def __init__(self, runs: Both, pairing: Pairing, repeats: Repeats) -> None:
        self.pairing, self._runs, self._repeats = pairing, runs, repeats
        processes = (pairing.old, pairing.new)
        old, new = traces = [joined_trace(run, keys) for run, keys in zip(runs, processes, strict=True)]
        self.settings = (old.settings, new.settings)
        firsts = [run.processes[keys[0]] for run, keys in zip(runs, processes, strict=True)]
        self.steps = [trace.steps.keys() | process.values.keys() for trace, process in zip(traces, firsts, strict=True)]
        # How many steps both have run, if one has no trace of them.
        self.untraced_count = 0 if old.steps and new.steps else min(process.step_count for process in firsts)
        self.first_step: StepComparison | None = None
        self.last_step: StepComparison | None = None
        self.value_steps: list[int] = []
        self.tensors, self.notes = Counter[str](), list[str]()
        self._previous: StepComparison | None = None
        # The samples of shards are other elements, so joined runs are compared only where their weights are equal.
        steps = sorted(firsts[0].values.keys() & firsts[1].values.keys())[: 1 if pairing.is_joined else None]
        in_values = self._compare_values(steps[0]) if steps else None
        ranks = (len(pairing.old), len(pairing.new)) if pairing.is_joined else None
        pairs = zip(traces, repeats, processes, strict=True)
        repeated = [(trace, joined_trace(repeat, keys)) for trace, repeat, keys in pairs if repeat]
        self.trace = TraceSearch(old, new, self._arithmetic(is_agreed=not in_values), ranks, repeated).run()
        in_trace = list(self._trace_findings(old, steps))
        for step in self._later_steps(steps[1:], in_trace) if not in_values else ():
            if in_values := self._compare_values(step):
                break
        self.finding = self._choose(in_values, in_trace)

    def _compare_values(self, step: int) -> Finding | None:
        found, comparisons = list[Finding](), list(self._search(step))
        for pairing, comparison in comparisons:
            self.first_step = self.first_step or comparison
            self.last_step = self.last_step if found else comparison
            for finding in step_findings(comparison, self._previous, pairing):
                finding.diff.notes += messages.structure_notes(comparison)
                found.append(finding)
        if comparisons and not found:
            self._previous = comparison = comparisons[0][1]
            self.value_steps.append(step)
            self.tensors += comparison.compared
            self.notes += messages.coverage_notes(comparison) if comparison is self.first_step else ()
        return min(found, key=lambda finding: finding.order, default=None)

    def _search(self, step: int) -> Iterator[tuple[Pairing, StepComparison]]:
        old_keys, new_keys, is_joined = self.pairing
        # Only against a single process does an equal shape prove that a weight is no shard.
        if len(old_keys) > 1 and len(new_keys) > 1:
            return
        for keys in [(old_keys[0], new_keys[0]), (old_keys[-1], new_keys[-1])][: 1 + (old_keys != new_keys)]:
            old, new = (_step_index(run, key, step) for run, key in zip(self._runs, keys, strict=True))
            if old is None or new is None or (is_joined and old.weights.keys() != new.weights.keys()):
                continue
            again = [_step_index(run, key, step) for run, key in zip(self._repeats, keys, strict=True)]
            noise = (repeat_errors(old, again[0]), repeat_errors(new, again[1]))
            drift = unsampled_drift(self._previous, old, new)
            yield self.pairing, DivergenceSearch(old, new, drift, noise, only_weights=is_joined).run()

    def _arithmetic(self, is_agreed: bool) -> Arithmetic:
        if (first := self.first_step) is None:
            return Arithmetic()
        runs = (first.matching.old.values, first.matching.new.values)
        sources = [source for run in runs for source in run.error_sources]
        sizes = [sample.numel for sample in runs[0].samples if sample.role == "output" and sample.numel]
        # Compiled code shows none of its operators.
        is_seen = all(any(call.operators for call in run.calls) for run in runs)
        return Arithmetic(
            roundoff=max((source.roundoff for source in sources if source.effect == "rounds"), default=0.0),
            first_error=first.largest.error,
            activations=median(sizes or [math.inf]),
            agreed_step=runs[0].step if is_agreed and first.compared["output"] else None,
            has_kinks=not is_seen or any(source.effect == "kinks" for source in sources),
            has_routers=any(source.effect == "chooses" and source.call >= 0 for source in sources),
        )

    def _trace_findings(self, old: Trace, value_steps: list[int]) -> Iterator[Finding]:
        trace, pairing = self.trace, self.pairing
        for difference in filter(None, (trace.first_difference, trace.limit)):
            diff = trace_messages.trace_diff(difference, trace.also_differ, pairing, difference.step in value_steps)
            yield Finding(difference.step, (_order_of(difference, pairing),), diff)
        updates = (
            step for step, readings in sorted(old.steps.items()) if any(s.role == "learning rate" for s in readings)
        )
        if setting := settings.changed_update_rule(*self.settings):
            yield self._setting_finding(setting, next(updates, 0), "give both optimizers the same settings")
        if (setting := settings.narrow_updates(*self.settings)) and (drift := trace.first_drift):
            effect = f"by step {drift.step} that shows in {trace_messages.subject(drift.series)}"
            lines = (f"a weight in 16 bits loses small updates, and {effect}", trace_messages.evidence(drift))
            yield self._setting_finding(setting, drift.step - 1, *lines, "keep master weights in fp32")

    def _setting_finding(self, setting: SettingDifference, step: int, *lines: str) -> Finding:
        headline = f"the runs first differ in a setting, {setting.name}: step {step}, {self.pairing.where}"
        values = f"it is {setting.old} in the old run and {setting.new} in the new"
        first = FirstDifference(step, self.pairing.process, "setting", label=setting.name)
        return Finding(step, (OPTIMIZER,), ValuesDiff(DIFFER, [headline, values, *lines], first))

    def _later_steps(self, steps: list[int], in_trace: list[Finding]) -> Iterator[int]:
        """Yield the steps whose module values are worth comparing, up to the first one in which the trace moves."""
        moved, limit = min((finding.step for finding in in_trace), default=math.inf), self.trace.limit
        # Different tokens or a skipped update would show as a difference in the module values too.
        last = moved - 1 if limit and limit.step == moved and limit.cause is not Cause.DRIFT else moved
        wanted = [step for step in steps if step <= last and step < self.trace.chaotic_from]
        left_out = []
        for position, step in enumerate(wanted, 1):
            if position < _MIN_VALUE_STEPS or self.tensors.total() < _MAX_TENSORS or step >= moved - 1:
                yield step
            else:
                left_out.append(step)
        if left_out and not in_trace:
            self.notes.append(f"in step {format_ranges(left_out)}, only the trace was compared")

    def _choose(self, in_values: Finding | None, in_trace: list[Finding]) -> Finding | None:
        """Return the first difference. After other random numbers were drawn, only what is given counts."""
        if in_values and in_values.diff.exit_status == CANNOT_COMPARE and in_values.order != (INCONCLUSIVE,):
            is_given = (difference := self.trace.first_difference) is not None and difference.is_given
            in_trace = [
                each
                for each in in_trace
                if each.step < in_values.step
                or each.order == (OPTIMIZER,)
                or (is_given and each.order != (INCONCLUSIVE,))
            ]
        return first_finding([*filter(None, [in_values]), *in_trace])


def first_finding(findings: list[Finding]) -> Finding | None:
    """Return the first difference, or else the first reason why the runs cannot be compared."""
    return min(findings, key=lambda each: (each.diff.exit_status, each.step, each.order), default=None)


def _order_of(difference: TraceDifference, pairing: Pairing) -> int:
    if difference.cause is not Cause.RISE:
        return INCONCLUSIVE
    if pairing.is_joined and difference.series.role in ("batch", "input", "weight", "output"):
        return BACKWARD  # module values have seen nothing between the weights and their gradients
    return OPTIMIZER if difference.series.role == "learning rate" else TRACE


def _step_index(run: RunValues | None, process: RoleRank, step: int) -> StepIndex | None:
    read = run.processes[process].values.get(step) if run and process in run.processes else None
    return StepIndex(read()) if read else None

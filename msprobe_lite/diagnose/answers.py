"""Defines what an experiment can show, and turns the comparison of two runs into that."""

import re
from dataclasses import dataclass, field
from enum import Enum

from msprobe_lite.diagnose.events import Observation
from msprobe_lite.diagnose.runs import Run
from msprobe_lite.records.metadata import Origin, Phase
from msprobe_lite.report.diff.values.result import DIFFER, ValuesDiff
from msprobe_lite.report.formatting import format_ranges

_PHASES: dict[str, Phase] = {"gradient": "backward", "update": "optimizer"}
_MAX_SETTINGS = 4


class Outcome(Enum):
    """What an experiment says about its cause."""

    CAUSE = "cause"
    RULED_OUT = "ruled out"
    UNCLEAR = "could not tell"
    DOES_NOT_APPLY = "does not apply"


@dataclass(frozen=True)
class Answer:
    """The result of one experiment."""

    outcome: Outcome
    # For a cause, its evidence. Otherwise at most one line, which says why or how far.
    lines: tuple[str, ...] = ()
    origin: Origin = field(default_factory=Origin)
    module_class: str = ""


def ruled_out(remark: str = "") -> Answer:
    """Return the answer of an experiment whose results have not moved."""
    return Answer(Outcome.RULED_OUT, (remark,) if remark else ())


def unclear(reason: str) -> Answer:
    """Return the answer of an experiment that shows nothing."""
    return Answer(Outcome.UNCLEAR, (reason,))


def failed(run: Run) -> Answer:
    """Return the answer of an experiment whose run has not reached its end."""
    return unclear(f"{run.failure}; see {run.log}")


def observed(observation: Observation, *evidence: str) -> Answer:
    """Return the cause that a change has seen."""
    return Answer(Outcome.CAUSE, (observation.message, *evidence), observation.origin, observation.module_class)


def answer_of(diff: ValuesDiff, names: tuple[str, str], *, with_settings: bool = False) -> Answer:
    """Return what a comparison shows. `names` stand for its old and its new run, as in "the original"."""

    def renamed(line: str) -> str:
        return re.sub(r"the (old|new)( run| one)?\b", lambda match: names[match[1] == "new"], line)

    if diff.exit_status != DIFFER or (first := diff.first) is None:
        if not diff.agreed_steps:
            return unclear(renamed(diff.lines[0]))
        return ruled_out(f"only step {format_ranges(diff.agreed_steps)} could be compared" if diff.exit_status else "")
    lines = [*map(renamed, diff.lines)]
    for name, old, new in diff.settings[:_MAX_SETTINGS] if with_settings else ():
        lines.append(f"{name} is {old or 'not set'} in {names[0]}, and {new or 'not set'} in {names[1]}")
    role, rank = first.process or ("", 0)
    origin = Origin(rank, first.step, _PHASES.get(first.role, "forward"), first.module or "", role=role)
    return Answer(Outcome.CAUSE, tuple(lines), origin, first.class_name)

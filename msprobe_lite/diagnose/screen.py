"""Puts the answers of a diagnosis on one screen: the cause, its evidence, what was ruled out, and the next step."""

import shlex
import textwrap
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from msprobe_lite.diagnose.answers import Answer, Outcome
from msprobe_lite.diagnose.events import Ended
from msprobe_lite.diagnose.experiments import ORIGINAL, REFERENCES, WRONG_CALL, Suspect
from msprobe_lite.diagnose.runs import Run
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.summary import Summary
from msprobe_lite.report.summary_text import shorten_source
from msprobe_lite.report.terminal import OUTCOME_STYLES
from msprobe_lite.util.text import escape_controls, pluralize

_LABEL_WIDTH = 18
_MAX_GAPS = 3

Answers = dict[Suspect, Answer]


def message(suspect: Suspect, answer: Answer) -> str:
    """Return the message of an answer's row in the reports."""
    where = f", in {_module_of(answer)}" if _module_of(answer) else ""
    if answer.outcome is not Outcome.CAUSE:
        return f"could not rule out {suspect.description}: {answer.lines[0]}"
    return f"the cause is {suspect.description}{where}: {'; '.join(answer.lines)}"


def render(answers: Answers, summary: Summary, run: Run, runs: int) -> str:
    """Return the screen. `run` is the first of the `runs`, and `summary` is its check."""
    causes = [suspect for suspect, answer in answers.items() if answer.outcome is Outcome.CAUSE]
    extent = f"{pluralize(runs, 'run')} of {pluralize(run.steps, 'step')}"
    lines = [f"msprobe_lite diagnose: {headline(causes, summary)} ({extent})"]
    for label, texts in sections(answers, causes, summary, run):
        body = textwrap.indent("\n".join(map(escape_controls, texts)), " " * _LABEL_WIDTH)
        lines += [f"  {label}".ljust(_LABEL_WIDTH) + body[_LABEL_WIDTH:]] if texts else []
    return "".join(f"{line}\n" for line in lines)


def headline(causes: list[Suspect], summary: Summary) -> str:
    """Return the result in a few words."""
    return {
        "wrong": f"the cause is {_describe(causes[0], summary) if causes else 'a wrong call'}",
        "incomplete": "found no cause, but could not rule out everything",
        "clean": "found no cause",
    }[summary.outcome]


def show(text: str, outcome: str, file: TextIO) -> None:
    """Print the screen, with its first line in the outcome's colour."""
    first, _, rest = text.partition("\n")
    Console(file=file).print(Text.assemble("\n", (first, OUTCOME_STYLES[outcome]), f"\n{rest}"), soft_wrap=True, end="")


def sections(answers: Answers, causes: list[Suspect], summary: Summary, run: Run) -> Iterator[tuple[str, list[str]]]:
    """Yield the label and the lines of each part of the screen."""

    def listed(outcome: Outcome) -> list[str]:
        chosen = ((suspect, answer) for suspect, answer in answers.items() if answer.outcome is outcome)
        return [": ".join([suspect.description, *answer.lines]) for suspect, answer in chosen]

    others = causes[1:]
    if causes:
        answer = answers[causes[0]]
        proofs = [REFERENCES.suspect] if causes[0] is WRONG_CALL and REFERENCES.suspect in others else []
        others = [each for each in others if each not in proofs]
        yield "where", [_place_of(answer)]
        yield "evidence", [*answer.lines, *(line for each in proofs for line in answers[each].lines[:2])]
    yield "also seen", [f"{each.description}, at {_place_of(answers[each])}" for each in others]
    yield Outcome.RULED_OUT.value, listed(Outcome.RULED_OUT)
    yield Outcome.UNCLEAR.value, listed(Outcome.UNCLEAR)
    yield Outcome.DOES_NOT_APPLY.value, ["; ".join(names)] if (names := listed(Outcome.DOES_NOT_APPLY)) else []
    gaps = [gap for gap in summary.open_gaps if CallKind.of(gap.name) is not CallKind.DIAGNOSIS]
    yield "not checked", [] if causes else [gap.description for gap in gaps[:_MAX_GAPS]]
    yield "ended early", [f"before the command could write {each.saving}" for each in run.all(Ended) if each.saving][:1]
    yield "replace is on", [", ".join(summary.tally.replaced)] if summary.tally.replaced else []
    yield "next step", [_advice(causes, answers, summary, run)]
    yield "details", [str(run.log.parent), *summary.files[:1]]


def _describe(suspect: Suspect, summary: Summary) -> str:
    if suspect is not WRONG_CALL:
        return suspect.description
    operator = summary.wrong_operators[0]
    return (
        f"a broken invariant, {operator}"
        if CallKind.of(operator) is CallKind.INVARIANT
        else f"a wrong kernel, {operator}"
    )


def _advice(causes: list[Suspect], answers: Answers, summary: Summary, run: Run) -> str:
    if not causes:
        if ORIGINAL in answers:
            return f"if the run goes wrong only after step {run.steps}, give a larger --steps"
        return 'compare with a run that is right: --against "GOOD COMMAND", or the folder of its `msprobe-lite run`'
    if causes[0] is not WRONG_CALL:
        return causes[0].advice
    operator, out = summary.wrong_operators[0], shlex.quote(str(run.log.parent.parent))
    if CallKind.of(operator) is CallKind.INVARIANT:
        return "look at the code that the evidence names"
    go_on = f"; to go on until it is fixed: msprobe-lite run --replace {operator} -- COMMAND"
    return f"write a reproducer: msprobe-lite repro {out} {operator}" + go_on * (REFERENCES.suspect in causes)


def _module_of(answer: Answer) -> str:
    module, name = answer.origin.module, answer.module_class
    return f"{module} ({name})" if module and name not in ("", module) else module or name


def _place_of(answer: Answer) -> str:
    origin = answer.origin
    parts = (
        _module_of(answer),
        shorten_source(origin.source),
        origin.role,
        f"rank {origin.rank}",
        f"step {origin.step}",
    )
    return ", ".join(filter(None, parts))

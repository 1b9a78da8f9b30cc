"""Writes the page of a diagnosis, with what its screen says."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from msprobe_lite.diagnose import screen
from msprobe_lite.diagnose.answers import Outcome
from msprobe_lite.diagnose.experiments import REFERENCES, WRONG_CALL
from msprobe_lite.diagnose.runs import Run
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.summary import Summary
from msprobe_lite.report.html.calls import repro_command
from msprobe_lite.report.html.saved import PageOverview, save_page, store_of
from msprobe_lite.util.text import escape_controls

_SCRIPT = re.compile(r"[\w./-]+\.(py|sh)")


def save_diagnosis_page(answers: screen.Answers, summary: Summary, run: Run, runs: int, command: Sequence[str]) -> str:
    """Write the page beside the logs, and return a line that says where it is. `run` is the first of the `runs`."""
    causes = [suspect for suspect, answer in answers.items() if answer.outcome is Outcome.CAUSE]
    commands = {}
    if causes[:1] == [WRONG_CALL] and CallKind.of(operator := summary.wrong_operators[0]) is not CallKind.INVARIANT:
        if store := store_of(summary):
            commands["repro"] = repro_command(store, operator)
        if REFERENCES.suspect in causes:
            commands["replace"] = shlex.join(["msprobe-lite", "run", "--replace", operator, "--", "COMMAND"])
    elif not causes:
        commands["against"] = shlex.join(["msprobe-lite", "diagnose", "--against", "GOOD COMMAND", "--", "COMMAND"])
    data = {
        "runs": runs,
        "steps": run.steps,
        "sections": dict(screen.sections(answers, causes, summary, run)),
        "experiments": [
            {"suspect": suspect.description, "outcome": answer.outcome.value, "lines": answer.lines}
            for suspect, answer in answers.items()
        ],
        "commands": commands,
        "view": shlex.join(["msprobe-lite", "view", str(run.log.parent.parent.absolute())]),
    }
    headline, subject = screen.headline(causes, summary), _program_of(command)
    overview = PageOverview("diagnose", summary.outcome, headline, subject)
    return save_page(Path(run.log.parent, "diagnosis.html"), overview, data)


def _program_of(command: Sequence[str]) -> str:
    """Return the names of the program and its script. A page gets passed on, and any other argument may be a secret."""
    words = [command[0], *list(filter(_SCRIPT.fullmatch, command[1:]))[:1]]
    return escape_controls(" ".join(Path(word).name for word in words))

"""Runs a diagnosis: the command as it is, each experiment that applies, and then the report."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from msprobe_lite.client.identity import JOB_VARIABLE, new_hello
from msprobe_lite.client.server_connection import ServerConnection
from msprobe_lite.config.options import AttachOptions, env_var_name
from msprobe_lite.config.resolve import resolve_attach_options
from msprobe_lite.diagnose import screen
from msprobe_lite.diagnose.answers import Answer, Outcome, ruled_out, unclear
from msprobe_lite.diagnose.events import Ended
from msprobe_lite.diagnose.experiments import (
    EXPERIMENTS,
    NON_FINITE,
    ORIGINAL,
    PRECISION,
    REFERENCES,
    REPEAT,
    WRONG_CALL,
    Experiment,
    Suspect,
)
from msprobe_lite.diagnose.judging import AGAIN, Judge, first_non_finite_step
from msprobe_lite.diagnose.page import save_diagnosis_page
from msprobe_lite.diagnose.runs import Run
from msprobe_lite.diagnose.trials import Trials, Variant
from msprobe_lite.errors import MsprobeError, require_writable
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.findings import Finding
from msprobe_lite.records.metadata import DeviceInfo, Origin
from msprobe_lite.records.result import OutputResult, Result, Status
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.diff.values.run_values import RunValues
from msprobe_lite.report.store.discovery import find_store
from msprobe_lite.report.store.reader import open_run
from msprobe_lite.session.launcher import launch_environment
from msprobe_lite.session.user_command import require_program
from msprobe_lite.util import progress
from msprobe_lite.util.text import escape_controls, pluralize

# The kinds of wrong calls that `replace` can run by a reference.
_REPLACEABLE = (CallKind.OPERATOR, CallKind.FUNCTION, CallKind.EXTENSION)
_LOG_LINES = 12
_NON_FINITE_WORDS = re.compile(r"\b(nan|inf|infinity|infinities|non-finite)\b", re.IGNORECASE)


def diagnose(command: Sequence[str], options: AttachOptions, against: str | None, steps: int) -> int:
    """Find out why a run is wrong, print the answer, and return the exit status.

    Args:
        command: Starts the run.
        options: Those of its first run, which is checked on this machine.
        against: The command of the original, or the folder of an earlier run of it.
        steps: How many steps each run makes at most.

    Raises:
        MsprobeError: The command cannot be run, or makes no step.
    """
    require_program(command)
    original = _parse_original(against)
    options = replace(options, server=None, tls=None, record=None, run=None, steps=None, include=(), sample="auto")
    logs = options.out / f"diagnosis_{datetime.now():%Y%m%d%H%M%S}_{os.getpid()}"
    require_writable(logs, "--out")
    # The handler makes `finally` end the command's processes.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    most = 2 + len(EXPERIMENTS) + isinstance(original, Variant)
    _say(
        f"runs the command 2 to {most} times, for up to {pluralize(steps, 'step')} each; a few more may confirm a cause"
    )
    with tempfile.TemporaryDirectory(prefix="msprobe-diagnosis-") as scratch:
        trials, job = Trials(command, options, steps, logs, Path(scratch)), uuid.uuid4().hex
        first = Variant("as it is, with its kernels checked")
        with _checked_run(trials, options, first, steps, job) as (run, connection):
            _require_steps(run, connection.summary)
            with progress.activity("comparing the runs"):
                answers = _run_experiments(trials, connection.summary, original)
                _send_rows(replace(options, server=str(connection.address)), job, answers)
    text = screen.render(answers, connection.summary, run, trials.count)
    (logs / "diagnosis.txt").write_text(text, encoding="utf-8")
    screen.show(text, connection.summary.outcome, sys.stderr)
    _say(save_diagnosis_page(answers, connection.summary, run, trials.count, command))
    return connection.summary.exit_status


def _parse_original(against: str | None) -> Variant | Path | None:
    if against is None:
        return None
    if (path := Path(against).expanduser()).is_dir() or (path.suffix == ".sqlite" and " " not in against):
        return find_store(path)
    try:
        words = shlex.split(against)
    except ValueError as error:
        raise MsprobeError(f"cannot split the command of --against: {str(error).lower()}") from None
    if not words or shutil.which(words[0]) is None:
        raise MsprobeError(f"--against {against!r} is neither a folder with a run, nor a command that can be started")
    return Variant("the original", command=tuple(words))


@contextlib.contextmanager
def _checked_run(
    trials: Trials, options: AttachOptions, variant: Variant, steps: int, job: str
) -> Iterator[tuple[Run, ServerConnection]]:
    """Run the command with a server of its own, and keep that run open for further rows."""
    connection, problems = ServerConnection(options, new_hello(None, 0, launcher=True, job=job)), list[str]()
    try:
        environment = launch_environment(options) | {env_var_name("server"): str(connection.address), JOB_VARIABLE: job}
        run = trials.run(variant, environment, steps)
        problems += [f"the command did not reach its end: {run.failure}"] if run.failure else []
        connection.wait_for_verdicts(Tally())
        yield run, connection
    finally:
        connection.finish(Tally(problems=tuple(problems)))


def _require_steps(run: Run, summary: Summary) -> None:
    if saving := next((each.saving for each in run.all(Ended) if each.saving and not run.steps), None):
        raise MsprobeError(f"the command writes {saving} before its first step ends; have it save later, or not at all")
    if not (run.steps or summary.checked):
        lines = run.log.read_text("utf-8", errors="replace").splitlines()[-_LOG_LINES:]
        print(*(f"  | {escape_controls(line)}" for line in lines), sep="\n", file=sys.stderr)
        raise MsprobeError(
            f"the command has computed nothing with torch; {run.failure or 'it has ended'}; see {run.log}"
        )


def _run_experiments(trials: Trials, summary: Summary, original: Variant | Path | None) -> dict[Suspect, Answer]:
    """Return the answers, the most specific cause first."""
    errors = [each for each in summary.findings if each.status == "error"]
    wrong = tuple(each.operator for each in errors if CallKind.of(each.operator) in _REPLACEABLE)
    with open_run(find_store(trials.options.out)) as store:
        judge = Judge(trials, RunValues.from_store(store), wrong)
        trials.recorded(AGAIN)

        def applies(experiment: Experiment) -> bool:
            return bool(
                experiment.needs is None or judge.found(experiment.needs) or (wrong and experiment is REFERENCES)
            )

        step = first_non_finite_step(judge.first)
        more = sum(map(applies, EXPERIMENTS)) + isinstance(original, Variant) + (step is not None)
        trials.planned = trials.count + more
        _say(f"{pluralize(more, 'more run')} {'applies' if more == 1 else 'apply'} to this program")
        answers = {WRONG_CALL: _answer_of(errors[0]) if errors else ruled_out()}
        for each in EXPERIMENTS:
            # The original explains more than a lack of precision does.
            if each is PRECISION and original is not None:
                answers[ORIGINAL] = (
                    judge.stored_original(original) if isinstance(original, Path) else judge.original(original)
                )
            answers[each.suspect] = each.judge(judge, each.variant) if applies(each) else Answer(Outcome.DOES_NOT_APPLY)
        answers[NON_FINITE] = ruled_out() if step is None else _go_back_to(trials, step)
        answers[REPEAT.suspect] = REPEAT.judge(judge, REPEAT.variant)
    return answers


def _go_back_to(trials: Trials, step: int) -> Answer:
    """Check the step of the first non-finite value in full, and the one before, which may have made a weight so."""
    named = resolve_attach_options({"steps": range(max(step - 1, 0), step + 2)}).steps
    options = replace(trials.options, out=trials.logs / f"step_{step}", steps=named)
    variant = Variant(f"step {step} checked in full, for its NaN")
    with _checked_run(trials, options, variant, step + 2, uuid.uuid4().hex) as (_, connection):
        pass
    findings = [
        each
        for each in connection.summary.findings
        if CallKind.of(each.operator) is not CallKind.STEP_CHECK
        and (each.status == "error" or (each.status == "Warning" and _NON_FINITE_WORDS.search(each.message)))
    ]
    if not findings:
        return unclear(
            f"step {step} has a value that is not finite, and no call was seen to make it; look at its batch"
        )
    return _answer_of(min(findings, key=lambda each: (each.status != "error", each.step)))


def _answer_of(finding: Finding) -> Answer:
    origin = Origin(finding.rank, finding.step, module=finding.module, source=finding.source, role=finding.role)
    return Answer(Outcome.CAUSE, (f"{finding.operator}: {finding.message}",), origin)


def _send_rows(options: AttachOptions, job: str, answers: dict[Suspect, Answer]) -> None:
    """Add the cause to the run as an error. Without one, each experiment that shows nothing becomes a gap."""
    causes = [suspect for suspect, answer in answers.items() if answer.outcome is Outcome.CAUSE]
    open_questions = [suspect for suspect, answer in answers.items() if answer.outcome is Outcome.UNCLEAR]
    # A wrong call has its own rows.
    if not (suspects := [each for each in causes[:1] or open_questions if each is not WRONG_CALL]):
        return
    from msprobe_lite.records.call import Call  # it loads torch

    # A launcher may send no call.
    connection = ServerConnection(options, new_hello(None, answers[suspects[0]].origin.rank, job=job))
    for suspect in suspects:
        answer, op = answers[suspect], CallKind.DIAGNOSIS.op(suspect.name)
        message = screen.message(suspect, answer)
        wrong = Result(
            op, answer.origin, Status.ERROR, message, (OutputResult("", Status.ERROR, suspect.name, message),)
        )
        verdict = wrong if causes else Result.skipped(op, answer.origin, message)
        connection.send_call(Call(op, answer.origin, DeviceInfo(), verdict=verdict))
    connection.finish(Tally(sent=connection.sent))


def _say(text: str) -> None:
    with progress.hidden():
        print(f"msprobe_lite diagnose: {text}", file=sys.stderr, flush=True)

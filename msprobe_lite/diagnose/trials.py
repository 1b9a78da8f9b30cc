"""Makes the runs of one diagnosis, each at most once, and shows their progress."""

import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from msprobe_lite.client.identity import JOB_VARIABLE
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.config.resolve import resolve_attach_options
from msprobe_lite.diagnose.events import Request
from msprobe_lite.diagnose.runs import Run, run_once
from msprobe_lite.report.diff.values.run_values import RunValues
from msprobe_lite.session.launcher import launch_environment
from msprobe_lite.transport.recording import find_recordings, read_bodies
from msprobe_lite.util import progress
from msprobe_lite.util.text import pluralize

# A change may deadlock a program. Its run is stopped after this multiple of the longest run so far, and this long.
_MAX_SLOWDOWN, _SPARE_SECONDS = 20, 60.0


@dataclass(frozen=True)
class Variant:
    """One way to run a command."""

    # Says in a few words what is changed.
    label: str
    # As in `Request.changes`.
    changes: tuple[str, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()
    # The patterns of `replace`.
    replaced: tuple[str, ...] = ()
    # Another command than the user's.
    command: tuple[str, ...] = ()

    def __add__(self, other: "Variant") -> "Variant":
        """Return this variant with the label and the changes of the other one added."""
        label, changes = f"{self.label}, {other.label}", (*self.changes, *other.changes)
        return Variant(label, changes, self.environment, self.replaced, self.command)

    def again(self) -> "Variant":
        """Return a variant that runs the same a second time."""
        return self + Variant("again")


class Trials:
    """Runs variants of a command.

    Args:
        command: The user's.
        options: Those of the run that is checked.
        steps: How many steps a run makes at most.
        logs: The folder for what the runs print.
        scratch: The folder for their events and recordings.
    """

    def __init__(self, command: Sequence[str], options: AttachOptions, steps: int, logs: Path, scratch: Path) -> None:
        self._command, self.options, self.steps, self.logs, self.scratch = command, options, steps, logs, scratch
        self._runs: dict[Variant, Run] = {}
        self._longest = 0.0
        # How many runs have been made, and how many are planned.
        self.count = self.planned = 0

    def recorded(self, variant: Variant) -> Run:
        """Return a run in which no kernel is checked, and the module values of every step are recorded."""
        if variant not in self._runs:
            folder = self.scratch / f"values_{self.count}"
            steps = resolve_attach_options({"steps": range(self.steps)}).steps
            replaced = (*self.options.replace, *variant.replaced)
            own = {
                "record": folder,
                "steps": steps,
                "include": ("Step.values",),
                "exclude": ("Invariant.*",),
                "replace": replaced,
            }
            environment = launch_environment(replace(self.options, **own)) | {JOB_VARIABLE: uuid.uuid4().hex}
            run = self._runs[variant] = self.run(variant, environment, self.steps)
            if folder.exists():
                run.values = RunValues.from_bodies(map(read_bodies, find_recordings(folder, allow_empty=True)))
        return self._runs[variant]

    def run(self, variant: Variant, environment: dict[str, str], steps: int) -> Run:
        """Run a variant in an environment that says where its calls go."""
        self.count += 1
        total = f" of {max(self.planned, self.count)}" if self.planned else ""
        title, folder = f"run {self.count}{total}: {variant.label}", self.scratch / f"events_{self.count}"
        folder.mkdir()
        with progress.activity(title):
            run = run_once(
                variant.command or self._command,
                environment | dict(variant.environment),
                Request(str(folder), steps, variant.changes),
                self.logs / f"run_{self.count}.log",
                on_step=lambda done: progress.update(f"{title}: {done} of {steps} steps"),
                max_seconds=_MAX_SLOWDOWN * self._longest + _SPARE_SECONDS if self._longest else float("inf"),
            )
        self._longest = max(self._longest, run.seconds)
        result = run.failure or f"{pluralize(run.steps, 'step')} in {run.seconds:.0f} s"
        with progress.hidden():
            print(f"  {title}: {result}", file=sys.stderr, flush=True)
        return run

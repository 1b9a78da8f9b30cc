"""Reports which kernels became wrong, were fixed, or lost accuracy between two runs.

A kernel is an operator in one dtype. Its outputs are compared site by site, so the runs need not have the same data.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from msprobe_lite.records.result import OutputResult, Status, api_name
from msprobe_lite.report.aggregate import RunAggregate, aggregate_run
from msprobe_lite.report.store.rows import CallRow
from msprobe_lite.report.summary_text import headline
from msprobe_lite.util.text import escape_controls, pluralize

# Different data changes how much of its bound a kernel uses. To count as a loss of accuracy, the fraction used must
# grow both by this factor and by this margin.
_LOSS_FACTOR, _LOSS_MARGIN = 2.0, 0.1


class ChangeKind(Enum):
    """How a kernel differs between two runs. The values are the headings of the report, in its order."""

    BECAME_WRONG = "became wrong"
    STILL_WRONG = "still wrong"
    WRONG_AT_NEW_SITE = "wrong, and not checked before"
    NOT_CHECKED_AGAIN = "not checked again"
    FIXED = "fixed"
    LOST_ACCURACY = "lost accuracy"
    NEW_WARNING = "has a new Warning"


class Change(NamedTuple):
    """The most important difference in one kernel."""

    kind: ChangeKind
    operator: str
    dtype: str
    description: str


class Comparison(NamedTuple):
    """The result of comparing two runs."""

    old: RunAggregate
    new: RunAggregate
    changes: list[Change]
    # The number of kernels that both runs checked.
    shared_kernels: int
    # The operator and the dtype of each kernel that only the old run checked.
    only_old: list[tuple[str, str]]

    @property
    def exit_status(self) -> int:
        """The new run's exit status. If that is 0, it is still 2 when the comparison cannot confirm a fix."""
        not_checked_again = any(change.kind is ChangeKind.NOT_CHECKED_AGAIN for change in self.changes)
        return self.new.summary.exit_status or (2 if not_checked_again or not self.shared_kernels else 0)


class _Site(NamedTuple):
    """One output of a kernel, at one place in the model and with one shape."""

    role: str
    module: str
    phase: str
    output: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return " ".join(filter(None, [self.role, self.module, self.phase, str(list(self.shape))]))


@dataclass
class _SiteResults:
    """What one run found at one site."""

    # The first message of each status, or nothing if there was none.
    error: str = ""
    warning: str = ""
    # Whether a Warning is about the kernel's accuracy, and not about the model's values or arguments.
    warns_of_accuracy: bool = False
    max_bound_used: float | None = None
    max_error: float = 0.0

    def add(self, output: OutputResult, accepted: bool) -> None:
        # Accepting an issue does not fix it.
        if output.status is Status.ERROR or (accepted and output.status is Status.WARNING):
            self.error = self.error or output.message or "wrong"
        elif output.status is Status.WARNING:
            self.warning = self.warning or output.message or "doubtful"
            self.warns_of_accuracy |= output.plot_data is not None
        if output.bound_used is not None:
            self.max_bound_used = max(self.max_bound_used or 0.0, output.bound_used)
            self.max_error = max(self.max_error, output.max_error or 0.0)


_Kernel = dict[_Site, _SiteResults]


def compare_runs(old_store: Path, new_store: Path) -> Comparison:
    """Read two runs, and find the most important change in each kernel."""
    (old_run, old), (new_run, new) = _read_kernels(old_store), _read_kernels(new_store)
    changes = []
    for key in sorted(old.keys() | new.keys()):
        for kind, detect in _DETECTORS.items():
            if description := detect(old.get(key, {}), new.get(key, {})):
                changes.append(Change(kind, *key, description))
                break
    changes.sort(key=lambda change: list(ChangeKind).index(change.kind))
    return Comparison(old_run, new_run, changes, len(old.keys() & new.keys()), sorted(old.keys() - new.keys()))


def format_comparison(comparison: Comparison) -> str:
    """Return the text that `msprobe-lite diff` prints."""
    runs = {"old": comparison.old, "new": comparison.new}
    lines = [f"{label}: {run.path}: {headline(run.summary)}" for label, run in runs.items()]
    for kind in dict.fromkeys(change.kind for change in comparison.changes):
        lines += ["", kind.value]
        for change in (change for change in comparison.changes if change.kind is kind):
            lines += [f"  {change.operator} {change.dtype}".rstrip(), f"    {change.description}"]
    if comparison.shared_kernels and not comparison.changes:
        lines += ["", "nothing became wrong, was fixed or lost accuracy"]
    lines += ["", f"both runs checked {pluralize(comparison.shared_kernels, 'kernel')} (an operator in one dtype)"]
    if comparison.only_old:
        lines.append("only the old run checked: " + ", ".join(" ".join(key).strip() for key in comparison.only_old))
    return "".join(f"{escape_controls(line)}\n" for line in lines)


def _read_kernels(store: Path) -> tuple[RunAggregate, dict[tuple[str, str], _Kernel]]:
    """Return a run, and its results by operator and dtype."""
    kernels: defaultdict[tuple[str, str], _Kernel] = defaultdict(lambda: defaultdict(_SiteResults))

    def add_row(row: CallRow) -> None:
        result, origin = row.result, row.result.origin
        for output in (output for output in result.outputs if output.status is not Status.SKIP):
            site = _Site(origin.role, origin.module, origin.phase, output.label, output.shape)
            kernels[api_name(result.op), output.dtype][site].add(output, result.accepted)

    return aggregate_run(store, on_row=add_row), kernels


def _errors(kernel: _Kernel) -> dict[_Site, str]:
    return {site: results.error for site, results in kernel.items() if results.error}


def _describe(messages: dict[_Site, str]) -> str:
    """Return the first site and its message, with the number of further sites. It is empty if there are none."""
    if not messages:
        return ""
    (site, message), *others = messages.items()
    return f"{site}{f' and {len(others):,} more' if others else ''}: {message}"


def _became_wrong(old: _Kernel, new: _Kernel) -> str:
    return _describe({site: error for site, error in _errors(new).items() if site in old and not old[site].error})


def _still_wrong(old: _Kernel, new: _Kernel) -> str:
    return _describe(_errors(new)) if _errors(old) else ""


def _wrong_at_new_site(old: _Kernel, new: _Kernel) -> str:
    return _describe(_errors(new))


def _not_checked_again(old: _Kernel, new: _Kernel) -> str:
    """Describe the errors on shapes that the new run lacks. A fault may need one shape, so no other shape counts."""
    checked = {(site.phase, site.output, site.shape) for site in new}
    errors = _errors(old).items()
    return _describe({site: error for site, error in errors if (site.phase, site.output, site.shape) not in checked})


def _fixed(old: _Kernel, new: _Kernel) -> str:
    return (errors := _describe(_errors(old))) and f"it was wrong in {errors}"


def _lost_accuracy(old: _Kernel, new: _Kernel) -> str:
    if warnings := _new_warning(old, {site: results for site, results in new.items() if results.warns_of_accuracy}):
        return warnings
    pairs = [pair for site in new if site in old and (pair := _bounds_used(old[site], new[site]))]
    before, after = map(fmean, zip(*pairs, strict=True)) if pairs else (0.0, 0.0)
    if after > max(_LOSS_FACTOR * before, before + _LOSS_MARGIN):
        return f"its errors used {before:.0%} of their bound, and now use {after:.0%}"
    return ""


def _bounds_used(old: _SiteResults, new: _SiteResults) -> tuple[float, float] | None:
    """Return the fraction of its bound that a site used in each run.

    One element whose terms cancel can use much of its bound, so the fraction may grow only as much as the error did.
    """
    if old.max_bound_used is None or new.max_bound_used is None:
        return None
    limit = old.max_bound_used * new.max_error / old.max_error if old.max_error else new.max_bound_used
    return old.max_bound_used, min(new.max_bound_used, limit)


def _new_warning(old: _Kernel, new: _Kernel) -> str:
    warnings = {site: results.warning for site, results in new.items() if results.warning}
    return _describe({site: warning for site, warning in warnings.items() if site in old and not old[site].warning})


# Each returns a description of its kind of change, or nothing. The first that finds something is reported.
_DETECTORS: dict[ChangeKind, Callable[[_Kernel, _Kernel], str]] = {
    ChangeKind.BECAME_WRONG: _became_wrong,
    ChangeKind.STILL_WRONG: _still_wrong,
    ChangeKind.WRONG_AT_NEW_SITE: _wrong_at_new_site,
    ChangeKind.NOT_CHECKED_AGAIN: _not_checked_again,
    ChangeKind.FIXED: _fixed,
    ChangeKind.LOST_ACCURACY: _lost_accuracy,
    ChangeKind.NEW_WARNING: _new_warning,
}

"""What became wrong, was fixed, or lost accuracy between two runs. Like is compared with like."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from msprobe_lite.records.result import Status, api_name
from msprobe_lite.report.digest import Digest, digest_of
from msprobe_lite.report.store import Row
from msprobe_lite.report.terminal import headline
from msprobe_lite.util.text import counted, printable

# Other data moves the share of the bound that a kernel uses. A loss must be this many times, and this much, more.
_FACTOR, _MARGIN = 2.0, 0.1


class Site(NamedTuple):
    role: str
    module: str
    phase: str
    output: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return " ".join(filter(None, [self.role, self.module, self.phase, str(list(self.shape))]))


@dataclass
class Record:
    """Of one site. The texts are its first messages of each kind."""

    wrong: str = ""
    doubtful: str = ""
    # The Warning is about the kernel's errors, and not about the model's values or arguments.
    inexact: bool = False
    most_used: float | None = None
    largest_error: float = 0.0


# One operator's outputs in one dtype.
Kernel = dict[Site, Record]


class Change(NamedTuple):
    kind: str
    operator: str
    dtype: str
    words: str


class Comparison(NamedTuple):
    old: Digest
    new: Digest
    changes: list[Change]
    shared: int
    only_old: list[tuple[str, str]]

    @property
    def exit_status(self) -> int:
        unproved = not self.shared or any(change.kind == "not checked again" for change in self.changes)
        return self.new.summary.exit_status or (2 if unproved else 0)


def _wrong(kernel: Kernel) -> list[Site]:
    return [site for site, record in kernel.items() if record.wrong]


def _at(sites: list[Site], message: str) -> str:
    return f"{sites[0]}{f' and {len(sites) - 1:,} more' if sites[1:] else ''}: {message}" if sites else ""


def _wrong_at(sites: list[Site], kernel: Kernel) -> str:
    return _at(sites, kernel[sites[0]].wrong) if sites else ""


def _became_wrong(old: Kernel, new: Kernel) -> str:
    return _wrong_at([site for site in _wrong(new) if site in old and not old[site].wrong], new)


def _still_wrong(old: Kernel, new: Kernel) -> str:
    return _wrong_at(_wrong(new), new) if _wrong(old) else ""


def _newly_seen_wrong(old: Kernel, new: Kernel) -> str:
    return _wrong_at(_wrong(new), new)


def _not_checked_again(old: Kernel, new: Kernel) -> str:
    """A fault may need one shape, so a pass on another shows nothing."""
    shapes = {(site.phase, site.output, site.shape) for site in new}
    return _wrong_at([site for site in _wrong(old) if (site.phase, site.output, site.shape) not in shapes], old)


def _fixed(old: Kernel, new: Kernel) -> str:
    return (was := _wrong_at(_wrong(old), old)) and f"it was wrong in {was}"


def _new_warning(old: Kernel, new: Kernel) -> str:
    sites = [site for site in new if site in old and new[site].doubtful and not old[site].doubtful]
    return _at(sites, new[sites[0]].doubtful) if sites else ""


def _shares_used(old: Record, new: Record) -> tuple[float, float] | None:
    """One element whose terms cancel can take much of its bound, so a share grows only as far as the error does."""
    if old.most_used is None or new.most_used is None:
        return None
    most = old.most_used * new.largest_error / old.largest_error if old.largest_error else new.most_used
    return old.most_used, min(new.most_used, most)


def _lost_accuracy(old: Kernel, new: Kernel) -> str:
    shared = [site for site in new if site in old]
    if any(new[site].inexact and not old[site].doubtful for site in shared):
        return _new_warning(old, {site: new[site] for site in shared if new[site].inexact})
    known = [pair for site in shared if (pair := _shares_used(old[site], new[site]))]
    before, after = map(fmean, zip(*known, strict=True)) if known else (0.0, 0.0)
    if after > max(_FACTOR * before, before + _MARGIN):
        return f"its errors took {before:.0%} of their bound, and now take {after:.0%}"
    return ""


# The first that has something to say names the change.
_KINDS: dict[str, Callable[[Kernel, Kernel], str]] = {
    "became wrong": _became_wrong,
    "still wrong": _still_wrong,
    "wrong, and not checked before": _newly_seen_wrong,
    "not checked again": _not_checked_again,
    "fixed": _fixed,
    "lost accuracy": _lost_accuracy,
    "has a new Warning": _new_warning,
}


def _kernels_in(store: Path) -> tuple[Digest, dict[tuple[str, str], Kernel]]:
    kernels: defaultdict[tuple[str, str], Kernel] = defaultdict(lambda: defaultdict(Record))

    def enter(row: Row) -> None:
        result, origin = row.result, row.result.origin
        for output in (output for output in result.outputs if output.status is not Status.SKIP):
            site = Site(origin.role, origin.module, origin.phase, output.label, output.shape)
            record = kernels[api_name(result.op), output.dtype][site]
            # Accepting an issue does not fix it.
            if output.status is Status.ERROR or (result.accepted and output.status is Status.WARNING):
                record.wrong = record.wrong or output.message or "wrong"
            elif output.status is Status.WARNING:
                record.doubtful = record.doubtful or output.message or "doubtful"
                record.inexact |= output.picture is not None
            if output.bound_used is not None:
                record.most_used = max(record.most_used or 0.0, output.bound_used)
                record.largest_error = max(record.largest_error, output.max_error or 0.0)

    return digest_of(store, each=enter), kernels


def compare_runs(old_store: Path, new_store: Path) -> Comparison:
    (old, before), (new, after) = _kernels_in(old_store), _kernels_in(new_store)
    changes = []
    for key in sorted(before.keys() | after.keys()):
        said = (Change(kind, *key, rule(before.get(key, {}), after.get(key, {}))) for kind, rule in _KINDS.items())
        if change := next((change for change in said if change.words), None):
            changes.append(change)
    changes.sort(key=lambda change: list(_KINDS).index(change.kind))
    return Comparison(old, new, changes, len(before.keys() & after.keys()), sorted(before.keys() - after.keys()))


def comparison_text(comparison: Comparison) -> str:
    runs = {"old": comparison.old, "new": comparison.new}
    lines = [f"{which}: {digest.path}: {headline(digest.summary)}" for which, digest in runs.items()]
    for kind in dict.fromkeys(change.kind for change in comparison.changes):
        lines += ["", kind]
        for change in (change for change in comparison.changes if change.kind == kind):
            lines += [f"  {change.operator} {change.dtype}".rstrip(), f"    {change.words}"]
    if comparison.shared and not comparison.changes:
        lines += ["", "nothing became wrong, was fixed or lost accuracy"]
    lines += ["", f"both runs checked {counted(comparison.shared, 'kernel')} (an operator in one dtype)"]
    if comparison.only_old:
        lines.append("only the old run checked: " + ", ".join(" ".join(key).strip() for key in comparison.only_old))
    return "".join(f"{printable(line)}\n" for line in lines)

"""Collects the results of a self-test, decides its outcome, and writes its file."""

import json
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msprobe_lite.selftest.messages import CaseResult, CaseStatus, Part
from msprobe_lite.selftest.redaction import redact

_FORMAT_VERSION = 1
_EXIT_STATUSES = {"clean": 0, "wrong": 1, "incomplete": 2}
# These keep the file small even if every operator fails.
_MAX_EXAMPLES, _MAX_MESSAGE_CHARS = 3, 400


@dataclass
class Entry:
    """One feature or operator, with the results of its cases."""

    name: str
    cases: list[CaseResult] = field(default_factory=list)
    is_finished: bool = False
    # A crash in a process that had run other kernels before.
    first_crash: CaseResult | None = None

    @property
    def examples(self) -> list[CaseResult]:
        """The first case of each status, from worst to best."""
        first = {case.status: case for case in reversed(self.cases)}
        return [first[status] for status in CaseStatus if status in first]

    @property
    def status(self) -> CaseStatus:
        """The worst of its cases. So it is `REFUSED` only if the kernel took none of the samples."""
        return self.examples[0].status if self.cases else CaseStatus.SKIP

    @property
    def needs_attention(self) -> bool:
        """Whether the table has a line for it."""
        return self.status not in (CaseStatus.PASS, CaseStatus.ABSENT)

    @property
    def counts(self) -> str:
        """The number of cases with each status, as in `2 error, 4 pass`."""
        return describe_counts(Counter(case.status for case in self.cases))


def describe_counts(counts: Counter[CaseStatus]) -> str:
    """Return the counts from worst to best, as in `2 error, 4 pass`."""
    return ", ".join(f"{counts[status]:,} {status.value}" for status in CaseStatus if counts[status])


class Report:
    """The state of a self-test.

    Attributes:
        path: The file that `write` writes.
        environment: The versions and the chip. It is empty until the first worker has opened the device.
        entries: The features and the operators, in the order in which they run.
        stop_reason: Why it has not run to its end, if it has not.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.environment: dict[str, str] = {}
        self.entries: dict[Part, list[Entry]] = {}
        self.stop_reason = ""
        self._started_at = time.monotonic()
        self._described: dict[str, str] = {}

    def begin(self, environment: dict[str, str], names: dict[Part, list[str]]) -> None:
        """Note what the first worker has found."""
        self.environment = environment
        self.entries = {part: [Entry(name) for name in names[part]] for part in Part}

    def finished(self, *parts: Part) -> list[Entry]:
        """Return the entries of these parts that have their result."""
        return [entry for part in parts for entry in self.entries.get(part, ()) if entry.is_finished]

    def remaining(self, *parts: Part) -> list[Entry]:
        """Return the entries of these parts that have no result yet."""
        return [entry for part in parts for entry in self.entries.get(part, ()) if not entry.is_finished]

    @property
    def seconds(self) -> int:
        """The time since it began."""
        return round(time.monotonic() - self._started_at)

    @property
    def outcome(self) -> str:
        """The first of `wrong`, `incomplete` and `clean` that applies."""
        statuses = {entry.status for entry in self.finished(*Part)}
        if any(status.is_wrong for status in statuses):
            return "wrong"
        has_gaps = self.stop_reason or statuses & {CaseStatus.SKIP, CaseStatus.REFUSED}
        return "incomplete" if has_gaps or statuses <= {CaseStatus.ABSENT} else "clean"

    @property
    def exit_status(self) -> int:
        """0 if it is clean, 1 if it is wrong, and 2 if it is incomplete."""
        return _EXIT_STATUSES[self.outcome]

    def counts(self, part: Part) -> str:
        """Return how many entries of a part have each status, as in `1 error, 400 pass, 7 not run`."""
        not_run = f"{len(self.remaining(part))} not run" if self.remaining(part) else ""
        return ", ".join(filter(None, (describe_counts(Counter(each.status for each in self.finished(part))), not_run)))

    def write(self) -> None:
        """Replace the file. The worst entries come first, and each takes one line."""
        head = {
            "format": _FORMAT_VERSION,
            "outcome": self.outcome,
            "stopped": redact(self.stop_reason),
            "seconds": self.seconds,
            "counts": {part.value: self.counts(part) for part in Part},
            "environment": self.environment,
        }
        sections = [json.dumps(head, indent=1).removesuffix("\n}")]
        for part in Part:
            entries = sorted(self.finished(part), key=lambda entry: list(CaseStatus).index(entry.status))
            sections.append(f' "{part.value}": {{\n' + ",\n".join(map(self._line, entries)) + "\n }")
        temporary = self.path.with_suffix(".tmp")
        temporary.write_text(",\n".join(sections) + "\n}\n", encoding="utf-8")
        temporary.replace(self.path)

    def _line(self, entry: Entry) -> str:
        if entry.name not in self._described:
            self._described[entry.name] = f"  {json.dumps(entry.name)}: {json.dumps(_fields(entry))}"
        return self._described[entry.name]


def _fields(entry: Entry) -> dict[str, Any]:
    examples = [
        {"status": case.status.value, "case": case.case, "message": redact(case.message)[:_MAX_MESSAGE_CHARS]}
        for case in entry.examples
        if case.status not in (CaseStatus.PASS, CaseStatus.ABSENT)
    ]
    bound_used = max((case.bound_used for case in entry.cases if case.status is CaseStatus.PASS), default=0)
    fields = {
        "status": entry.status.value,
        "cases": entry.counts if len(entry.cases) > 1 and entry.status is not CaseStatus.ABSENT else "",
        "bound_used": round(bound_used, 2),
        "examples": examples[:_MAX_EXAMPLES],
    }
    return {name: value for name, value in fields.items() if value}

"""Names the calls of a run, and counts their verdicts for the whole run and for each client."""

import re
from collections import Counter, defaultdict

from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.result import Result, api_name
from msprobe_lite.report.counts.verdicts import VerdictCounts


class RunCounts:
    """The running counts of a run that is being written."""

    def __init__(self) -> None:
        self.total = VerdictCounts()
        self.by_client: defaultdict[str, VerdictCounts] = defaultdict(VerdictCounts)
        self.calls_by_client: Counter[str] = Counter()
        # By rank and operator.
        self._next_numbers: Counter[tuple[int, str]] = Counter()

    def add(self, client: str, result: Result) -> str:
        """Count a call, and return its name, as in `Aten.mm.12`."""
        operator = api_name(result.op)
        key = result.origin.rank, operator
        name = _upstream_name(result, operator) or f"{operator}.{self._next_numbers[key]}"
        self._next_numbers[key] += 1
        self.calls_by_client[client] += 1
        self.total.add(name, result, client)
        self.by_client[client].add(name, result, client)
        return name


def _upstream_name(result: Result, operator: str) -> str:
    """Return the name that mindstudio-probe gave a call, if it did. Users' scripts and CSV joins rely on it.

    That name is sent in place of a source line.
    """
    if CallKind.of(result.op) is not CallKind.UPSTREAM:
        return ""
    api, _, number = result.origin.source.rpartition(".")
    is_valid = api.replace(".", "_") == operator.replace(".", "_") and re.fullmatch("[0-9]{1,15}", number)
    return result.origin.source if is_valid else ""

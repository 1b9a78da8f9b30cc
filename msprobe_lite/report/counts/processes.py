"""Notices when an operator is wrong on only one chip or one rank, which points at the hardware."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from msprobe_lite.records.metadata import RoleRank
from msprobe_lite.records.result import Result, Status
from msprobe_lite.records.tally import Tally
from msprobe_lite.util.text import pluralize

# That the others have no error means something only if, at the same error rate, they would have had this many.
_MIN_EXPECTED_ERRORS = 3


class ProcessCounts:
    """Counts the checked calls and the errors of each operator, by client and process."""

    def __init__(self) -> None:
        self._checked: defaultdict[str, Counter[tuple[str, RoleRank]]] = defaultdict(Counter)
        self._errors: defaultdict[str, Counter[tuple[str, RoleRank]]] = defaultdict(Counter)

    def add(self, client: str, operator: str, result: Result, calls: int = 1) -> None:
        """Count calls with this result, whatever its status."""
        if result.status is not Status.SKIP:
            self._checked[operator][client, result.origin.role_rank] += calls
        if result.status is Status.ERROR:
            self._errors[operator][client, result.origin.role_rank] += calls

    def was_checked(self, operator: str) -> bool:
        """Return whether any call of the operator has a verdict."""
        return operator in self._checked

    def describe_isolated_errors(self, operator: str, tallies: Mapping[str, Tally]) -> str:
        """Return a sentence that names the only chip or rank on which a wrong operator is wrong, or else nothing."""
        errors = self._errors[operator]
        units: dict[str, Callable[[str, RoleRank], str]] = {
            "chip": lambda client, _: tallies[client].chip if client in tallies else "",
            "rank": lambda _, process: f"rank {process[1]}" + (f" of {process[0]}" if process[0] else ""),
        }
        for unit, name_of in units.items():
            wrong, *also_wrong = {name_of(*key) for key in errors}
            checked = Counter[str]()
            for key, count in self._checked[operator].items():
                checked[name_of(*key)] += count
            error_rate = errors.total() / checked.pop(wrong)
            all_are_known = wrong and "" not in checked
            if all_are_known and not also_wrong and error_rate * checked.total() >= _MIN_EXPECTED_ERRORS:
                elsewhere = f"{checked.total():,} such calls are correct on {pluralize(len(checked), f'other {unit}')}"
                return f"only {wrong} is wrong; {elsewhere}, which points at its hardware"
        return ""

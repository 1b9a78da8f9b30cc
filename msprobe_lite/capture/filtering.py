"""Applies `include` and `exclude` to calls, and finds the patterns that match nothing."""

import difflib
from collections import Counter

from msprobe_lite.capture.selection import Selection
from msprobe_lite.operators.patterns import any_match, forward_name, module_and_holders, operator_spellings
from msprobe_lite.records.gaps import GRADIENT_CHECK, Unseen

STEP_VALUES = "step.values.default"
# Patterns can name these, though no call has them as its operator.
_OWN_CHECKS = (GRADIENT_CHECK, STEP_VALUES, *(kind.op for kind in Unseen))


class CallFilter:
    def __init__(self, selection: Selection) -> None:
        self._include, self._exclude = selection.include, selection.exclude
        self.is_active = bool(self._include or self._exclude)
        # For each operator, module and forward operator: whether it is included, and the pattern that excludes it.
        self._decisions: dict[tuple[str, str, str], tuple[bool, str]] = {}
        self._names = {name for op in _OWN_CHECKS for name in operator_spellings(op)}
        self._unmatched = {each for each in (*self._include, *self._exclude) if not any_match(self._names, [each])}
        self._nearest: dict[str, str] = {}
        self.excluded: Counter[str] = Counter()
        self.not_included = 0

    def admits(self, op: str, module: str, forward_op: str = "") -> bool:
        """`forward_op` is the operator whose gradient this call computes, if it is a call of the backward pass."""
        key = (op, module, forward_op)
        included, excluded_by = self._decisions.get(key) or self._decisions.setdefault(key, self._decide(*key))
        if not included:
            self.not_included += 1
        elif excluded_by:
            self.excluded[_shown(excluded_by)] += 1
        return included and not excluded_by

    def _decide(self, op: str, module: str, forward_op: str) -> tuple[bool, str]:
        own = [*operator_spellings(op), *operator_spellings(forward_name(op)), *module_and_holders(module)]
        forward = operator_spellings(forward_op) if forward_op else []
        in_place = [name.removesuffix("_") for name in (*own, *forward)]
        # To exclude `addmm` must not hide `mm`, which its backward pass shares with many other operators.
        excludable = own + forward if forward_name(op) != op else own
        includable = [*own, *forward, *in_place]
        self._names.update(own)
        self._nearest = {}
        self._unmatched = {
            pattern
            for pattern in self._unmatched
            if not any_match(includable if pattern in self._include else excludable, [pattern])
        }
        excluded_by = next((pattern for pattern in self._exclude if any_match(excludable, [pattern])), "")
        return not self._include or any_match(includable, self._include), excluded_by

    def unmatched_includes(self) -> dict[str, str]:
        return self._with_nearest_names(self._include)

    def unmatched_excludes(self) -> dict[str, str]:
        return self._with_nearest_names(self._exclude)

    def _with_nearest_names(self, patterns: tuple[str, ...]) -> dict[str, str]:
        shown = [_shown(pattern) for pattern in patterns if pattern in self._unmatched]
        nearest = self._nearest
        nearest |= {pattern: self._nearest_name(pattern) for pattern in shown if pattern not in nearest}
        return {pattern: nearest[pattern] for pattern in shown}

    def _nearest_name(self, pattern: str) -> str:
        names = {name.lower(): name for name in sorted(self._names.copy(), reverse=True)}
        closest = difflib.get_close_matches(pattern.replace("*", "").lower(), names, 1, 0.5)
        return names[closest[0]] if closest else ""


def _shown(pattern: str) -> str:
    """One name in upstream's lists becomes a pattern with dozens of alternatives."""
    return pattern if pattern.count("|") < 3 else pattern.partition("|")[0]

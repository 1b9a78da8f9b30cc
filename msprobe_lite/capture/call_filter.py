"""Applies `include` and `exclude` to calls, and finds the patterns that match nothing."""

import difflib
from collections import Counter

from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.operators.patterns import any_match, forward_name, module_and_parents, operator_spellings
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.gaps import GRADIENT_CHECK_OP, UnseenWork
from msprobe_lite.records.invariants import Invariant

# The name by which patterns turn the recording of a step's values on or off.
STEP_VALUES = CallKind.STEP_CHECK.op("values")
# Patterns can name these, although no call has them as its operator.
_PSEUDO_OPERATORS = (GRADIENT_CHECK_OP, STEP_VALUES, *(each.op for each in (*UnseenWork, *Invariant)))


class CallFilter:
    """Admits calls by their operator and module, and counts those that each pattern leaves out."""

    def __init__(self, options: CaptureOptions) -> None:
        self._include, self._exclude = options.include, options.exclude
        # Without patterns, there is no need to call `admits`.
        self.is_active = bool(self._include or self._exclude)
        # For each operator, module and forward operator: whether it is included, and the pattern that excludes it.
        self._decisions: dict[tuple[str, str, str, str], tuple[bool, str]] = {}
        self._names = {name for op in _PSEUDO_OPERATORS for name in operator_spellings(op)}
        self._unmatched = {each for each in (*self._include, *self._exclude) if not any_match(self._names, [each])}
        self._nearest: dict[str, str] = {}
        self.excluded: Counter[str] = Counter()
        self.not_included = 0

    def admits(self, op: str, module: str, forward_op: str = "", within: str = "") -> bool:
        """Return whether the patterns let a call through, and count it if they do not.

        Args:
            op: The call's operator.
            module: The path of its module.
            forward_op: For a call of the backward pass, the operator whose gradient it computes.
            within: The operator whose kernel has made the call. Its patterns cover the call too.
        """
        key = (op, module, forward_op, within)
        is_included, excluded_by = self._decisions.get(key) or self._decisions.setdefault(key, self._decide(*key))
        if not is_included:
            self.not_included += 1
        elif excluded_by:
            self.excluded[_display_pattern(excluded_by)] += 1
        return is_included and not excluded_by

    def unmatched_includes(self) -> dict[str, str]:
        """Return the `include` patterns that have matched nothing, each with the nearest name or an empty string."""
        return self._with_nearest_names(self._include)

    def unmatched_excludes(self) -> dict[str, str]:
        """Return the `exclude` patterns that have matched nothing, each with the nearest name or an empty string."""
        return self._with_nearest_names(self._exclude)

    def _decide(self, op: str, module: str, forward_op: str, within: str) -> tuple[bool, str]:
        own = [*operator_spellings(op), *operator_spellings(forward_name(op)), *module_and_parents(module)]
        own += operator_spellings(within) if within else []
        forward = operator_spellings(forward_op) if forward_op else []
        out_of_place = [name.removesuffix("_") for name in (*own, *forward)]
        # Excluding `addmm` must not hide `mm`, which its backward pass shares with many other operators.
        excludable = own + forward if forward_name(op) != op else own
        includable = [*own, *forward, *out_of_place]
        self._names.update(own)
        self._nearest = {}
        self._unmatched = {
            pattern
            for pattern in self._unmatched
            if not any_match(includable if pattern in self._include else excludable, [pattern])
        }
        excluded_by = next((pattern for pattern in self._exclude if any_match(excludable, [pattern])), "")
        return not self._include or any_match(includable, self._include), excluded_by

    def _with_nearest_names(self, patterns: tuple[str, ...]) -> dict[str, str]:
        shown = [_display_pattern(pattern) for pattern in patterns if pattern in self._unmatched]
        nearest = self._nearest
        nearest |= {pattern: self._nearest_name(pattern) for pattern in shown if pattern not in nearest}
        return {pattern: nearest[pattern] for pattern in shown}

    def _nearest_name(self, pattern: str) -> str:
        names = {name.lower(): name for name in sorted(self._names.copy(), reverse=True)}
        closest = difflib.get_close_matches(pattern.replace("*", "").lower(), names, n=1, cutoff=0.5)
        return names[closest[0]] if closest else ""


def _display_pattern(pattern: str) -> str:
    """Shorten a pattern with many alternatives to its first. One name in upstream's lists can become dozens."""
    return pattern if pattern.count("|") < 3 else pattern.partition("|")[0]

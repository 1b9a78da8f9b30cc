"""Defines `Attention`, the part of an operator's spec that says how long calls and calls with dropout are checked."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from msprobe_lite.operators.attention.probes import MaskProbe
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import PerPosition, SlicePlan, SliceRule


@dataclass(frozen=True, kw_only=True)
class HiddenMask:
    """How to recover the dropout mask that a kernel applies and does not return, and how to test it."""

    # Takes the call's arguments and its result. Raises `NotSliceable` for a call whose mask it cannot recover.
    probe: Callable[[BoundArguments, Any], MaskProbe]
    # Returns the draws in a recovered mask. A weight that the call hides reads as dropped, and is no draw.
    visible_draws: Reference
    # The kernel may round the probability of keeping a weight by this much.
    resolution: float
    # False if a correct kernel's draws are correlated. Only their rate is tested then.
    is_independent: bool = True


@dataclass(frozen=True, kw_only=True)
class Attention:
    """What is known of an attention operator whose long calls are sliced by token."""

    # The operator's slicing rule, which must take the keyword `max_elements`.
    slicing: Callable[..., Iterable[SlicePlan]]
    # Returns how many attention weights a call computes. The cost of checking it follows that, and not its bytes.
    weight_count: Callable[[BoundArguments], int]
    hidden_mask: HiddenMask | None = None

    def slicing_by_token(self, max_elements: int) -> SliceRule:
        """Return the rule that also slices tokens. `slicing/rules/tokens.py` describes the argument."""
        return _with_limit(self.slicing, max_elements)


@cache  # slicers are kept by their rule
def _with_limit(rule: Any, max_elements: int) -> SliceRule:
    if isinstance(rule, PerPosition):
        return replace(rule, plans=_with_limit(rule.plans, max_elements))
    return partial(rule, max_elements=max_elements)

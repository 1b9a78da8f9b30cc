"""Which rule cuts which operator."""

import contextlib
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from msprobe_lite.operators.schemas import Overload
from msprobe_lite.operators.slicing.cut import Cut
from msprobe_lite.operators.slicing.layouts import Arguments, Misfit, Plan
from msprobe_lite.operators.slicing.signatures import Signature, signature_of
from msprobe_lite.util import interrupts


class Given(dict[str, Any]):
    """A call's arguments with their defaults. One that its schema does not have is None."""

    def __init__(self, signature: Signature, arguments: Arguments, position: int = 0) -> None:
        super().__init__(signature.defaults | arguments)
        self.signature, self.position = signature, position

    def __missing__(self, name: str) -> None:
        return None

    def name_of(self, *spellings: str) -> str:
        """The first that is given."""
        return next((name for name in spellings if self[name] is not None), spellings[0])

    def first(self, *spellings: str) -> Any:
        return self[self.name_of(*spellings)]

    def operands(self) -> dict[str, Tensor]:
        """The tensors, without `out=` and those in lists."""
        outs = self.signature.outs
        return {name: value for name, value in self.items() if isinstance(value, Tensor) and name not in outs}


Planner = Callable[[Given], Iterable[Plan]]


class Rule(NamedTuple):
    plans: Planner
    positions: Callable[[Given], int] = lambda given: 1


RULES: dict[str, Rule] = {}
# For operators that are known by a tag or a prefix. They are asked in turn, and may answer None.
FINDERS: list[Callable[[Overload], Rule | None]] = []


def rule(families: str, positions: Callable[[Given], int] = lambda given: 1) -> Callable[[Planner], Planner]:
    """Registers a rule for these families of operators; not for their foreach forms."""

    def register(planner: Planner) -> Planner:
        for name in families.split():
            if name in RULES:
                raise ValueError(f"{name} has a slicing rule already")
            RULES[name] = Rule(planner, positions)
        return planner

    return register


@cache
def rule_for(op: Overload) -> Rule | None:
    signature = signature_of(op)
    named = None if "._foreach_" in signature.op else RULES.get(signature.family)
    return named or next(filter(None, (find(op) for find in FINDERS)), None)


def positions(op: Overload, arguments: Arguments) -> int:
    """Among how many parts the host chooses before it cuts: a list's tensors, or sequences of their own lengths.

    1 for most calls.
    """
    with contextlib.suppress(Misfit):
        if (found := rule_for(op)) is not None:
            return max(1, found.positions(Given(signature_of(op), arguments)))
    return 1


def cuts(op: Overload, arguments: Arguments, position: int = 0) -> list[Cut]:
    """Each gives some of the outputs, at one of the call's `positions`. Empty if the call cannot be cut."""
    found, signature = rule_for(op), signature_of(op)
    if found is None:
        return []
    # The operator has not yet seen its arguments. If they make no sense, it is the one to say so.
    # A nested tensor raises when it is asked for its shape.
    try:
        plans = list(found.plans(Given(signature, arguments, position)))
        made = [Cut(signature, arguments, plan) for plan in plans]
    except (Misfit, IndexError, ValueError, ZeroDivisionError, RuntimeError) as error:
        if interrupts.is_users(error):
            raise
        return []
    return [cut for cut, plan in zip(made, plans, strict=True) if cut.axes or _shrinks_anyway(plan)]


def _shrinks_anyway(plan: Plan) -> bool:
    return bool(plan.position is not None or plan.derived or plan.plain)

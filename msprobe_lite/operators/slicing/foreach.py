"""Operators on lists of tensors: by position, and then by window."""

from collections.abc import Iterator

import torch
from torch import Tensor

from msprobe_lite.operators.names import families, family, is_foreach
from msprobe_lite.operators.schemas import Overload
from msprobe_lite.operators.slicing.layouts import WHOLE, Made, Piece, Plan, last_of, numbered, require
from msprobe_lite.operators.slicing.pointwise import is_tagged
from msprobe_lite.operators.slicing.registry import FINDERS, Given, Rule, rule

_REDUCING = families("norm max powsum")
_UNTAGGED = families("copy zero clone lerp")


def _length(given: Given) -> int:
    return len(given["self"] if isinstance(given["self"], list | tuple) else given["exponent"])


def _members(given: Given) -> dict[str, Tensor]:
    lists = {name: value for name, value in given.items() if isinstance(value, list | tuple) and value}
    require({len(value) for value in lists.values()} == {_length(given)})
    members = {name: value[given.position] for name, value in lists.items()}
    return {name: member for name, member in members.items() if isinstance(member, Tensor)}


@rule("_fused_adam _fused_adamw _fused_sgd _fused_adagrad", _length)
def windows(given: Given) -> Iterator[Plan]:
    # The functional optimizers return several lists.
    require(given.signature.returns <= 1)
    members = _members(given)
    layout = numbered(max((member.shape for member in members.values()), key=len))
    inputs = dict.fromkeys(members, (..., *layout))
    yield Plan(inputs, [layout], row=last_of(layout), position=given.position)


def _whole_tensors(given: Given) -> Iterator[Plan]:
    yield Plan(dict.fromkeys(_members(given), WHOLE), [WHOLE], position=given.position)


@rule("_amp_foreach_non_finite_check_and_unscale", _length)
def unscale(given: Given) -> Iterator[Plan]:
    require(not given.signature.returns and not given.signature.outs)
    layout = numbered(_members(given)["self"].shape)

    def own_share(piece: Piece, found: Tensor) -> Tensor:
        """The flag stands for the whole list, so it counts only if this window should raise it."""
        spoilt = ~piece.take(piece.arguments["self"][0], layout).isfinite().all()
        # A factor above 1 may itself make an infinity, which is not flagged.
        return (found * spoilt).masked_fill(piece.arguments["inv_scale"].reshape(()) > 1, 1)

    inputs = {"self": layout, "found_inf": Made(own_share, (1,), traceable=True)}
    yield Plan(inputs, [], row=last_of(layout), position=given.position)


def _find(op: Overload) -> Rule | None:
    name = family(str(op))
    if not is_foreach(str(op)):
        return None
    if name in _REDUCING:
        return Rule(_whole_tensors, _length)
    single = getattr(torch.ops.aten, name, None)
    tagged = single is not None and any(is_tagged(getattr(single, overload)) for overload in single.overloads())
    return Rule(windows, _length) if tagged or name in _UNTAGGED else None


FINDERS.append(_find)

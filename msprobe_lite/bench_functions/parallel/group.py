"""Gives the reference of a fused collective the arguments of all the members of its group."""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from msprobe_lite.bench_functions.results import NotModelled

# The arguments that are added to a member's call: its place in the group, and a list for each argument that is shared.
MEMBER, OF_MEMBERS = "member", "{} of members"


def members_of(others: dict[str, Any], size: int | None, **own: Any) -> tuple[list[SimpleNamespace], int]:
    """Return each member's values of the shared arguments, and this member's place. Remove them from `others`.

    Args:
        others: The arguments for which the reference has no parameter.
        size: The size of the group, if the call states it.
        **own: This member's values. A call that has not been joined with others makes a group of one.
    """
    lists = [others.pop(OF_MEMBERS.format(name), [value]) for name, value in own.items()]
    members = [SimpleNamespace(**dict(zip(own, values, strict=True))) for values in zip(*lists, strict=True)]
    if size not in (None, len(members)):
        raise NotModelled(f"it needs the calls of all the {size} members of its group, and has {len(members)}")
    return members, others.pop(MEMBER, 0)


def require_only(others: dict[str, Any], ignored: Collection[str] = (), **allowed: Collection[Any]) -> None:
    """Raise `NotModelled` unless each argument is None, changes no value, or has one of its `allowed` values."""
    for name, value in others.items():
        if value is not None and name not in ignored and (name not in allowed or value not in allowed[name]):
            shown = f" = {value!r}" if name in allowed else ""
            raise NotModelled(f"the reference does not model `{name}`{shown}")

"""Where torch's own answer has changed between releases, so that a client and its server may rightly differ."""

import re

from msprobe_lite.operators.names import family

# With the release that moved each to the other side of its kinks.
_CHANGED_SIDES = {"hardswish_backward": (2, 8)}


def _release(versions: str) -> tuple[int, ...] | None:
    match = re.search(r"(\d+)\.(\d+)", versions)
    return tuple(map(int, match.groups())) if match else None


def takes_either_side(op: str, clients_torch: str, servers_torch: str) -> bool:
    """Whether the slope on either side of a kink is right, at the kink itself."""
    change, releases = _CHANGED_SIDES.get(family(op)), (_release(clients_torch), _release(servers_torch))
    return change is not None and any(release is not None and release < change for release in releases)

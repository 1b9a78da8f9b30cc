"""Tells what a call or a report row stands for: an operator, a watched function, or one of our own checks.

A stored record has no field for this. It is encoded in the record's `op` string, and only this module knows how.
"""

import re
from enum import Enum
from functools import lru_cache

# In place of an overload, this marks a call from mindstudio-probe. Its arguments are an API's, not a schema's.
UPSTREAM_OVERLOAD = "upstream"


class CallKind(Enum):
    """What a record's `op` stands for."""

    OPERATOR = "operator"
    UPSTREAM = UPSTREAM_OVERLOAD
    # Part of the name of each of torch's namespaces for collectives.
    COLLECTIVE = "c10d"
    # The rest are namespaces of our own.
    FUNCTION = "watch"
    SWEEP_CASE = "sweep"
    UNSEEN_WORK = "unseen"
    STEP_CHECK = "step"
    COMPILED_GRAPH = "compiled"
    GRAPH_REPLAY = "graph"
    TRITON_LAUNCH = "triton"
    EXTENSION = "extension"
    INVARIANT = "invariant"
    DIAGNOSIS = "diagnosis"

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(name: str) -> "CallKind":
        """Return the kind of an `op` such as `watch.f.default`, or of a report's name such as `Watch.f`.

        A report's name has no overload, so it is never UPSTREAM.
        """
        namespace, _, rest = name.partition(".")
        if rest.endswith(f".{UPSTREAM_OVERLOAD}"):
            return CallKind.UPSTREAM
        namespace = namespace.lower()
        if CallKind.COLLECTIVE.value in namespace:
            return CallKind.COLLECTIVE
        return _OWN_NAMESPACES.get(namespace, CallKind.OPERATOR)

    def op(self, name: str) -> str:
        """Return the `op` for a name in one of our own namespaces, as in `watch.f.default`."""
        identifier = re.sub(r"\W", "_", name)
        return f"{self.value}.{identifier}.default"


_OWN_NAMESPACES = {
    kind.value: kind for kind in CallKind if kind not in (CallKind.OPERATOR, CallKind.UPSTREAM, CallKind.COLLECTIVE)
}

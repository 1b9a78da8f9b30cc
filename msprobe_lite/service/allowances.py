"""What one run may make the server keep: each rank costs two files, and each operator a line in every summary."""

from msprobe_lite.records.body import FormatError
from msprobe_lite.records.messages import Hello
from msprobe_lite.records.origin import Heading
from msprobe_lite.records.values import MOST_STEPS, Place
from msprobe_lite.service.arrivals import Arrival

# A process may attach before it joins its group, and an elastic one may be given another rank.
RANKS_PER_CLIENT = 8
MAX_OPERATORS = 2048
# They stay in the spool for as long as its run lasts.
MAX_LAUNCHER_BODIES = 16


class Allowance:
    def __init__(self) -> None:
        self._ranks: set[object] = set()
        self._operators: set[object] = set()
        self._values: dict[str, set[object]] = {}

    def charge(self, hello: Hello, arrival: Arrival, clients: int) -> None:
        """Raises `FormatError` if a run with that many clients may not have it."""
        heading = arrival.content
        if hello.launcher and (isinstance(heading, Heading | Place) or arrival.sequence > MAX_LAUNCHER_BODIES):
            raise FormatError(f"a launcher may send no call, and {MAX_LAUNCHER_BODIES} messages at most")
        if isinstance(heading, Heading):
            _add(self._ranks, (hello.role, heading.origin.rank), RANKS_PER_CLIENT * clients, "ranks")
            _add(self._operators, heading.op, MAX_OPERATORS, "operators")
        elif isinstance(heading, Place):
            _add(
                self._values.setdefault(hello.client, set()), arrival.sequence, MOST_STEPS, "steps' values for a client"
            )


def _add(known: set[object], value: object, most: int, what: str) -> None:
    if value not in known:
        if len(known) >= most:
            raise FormatError(f"this run names too many {what}; the limit is {most}")
        known.add(value)

"""Limits what one run can make the server keep. A rank costs two files, and an operator a line in every summary."""

from msprobe_lite.errors import FormatError
from msprobe_lite.records.codec.control import Hello
from msprobe_lite.records.metadata import RoutingHeader
from msprobe_lite.records.module_values import MAX_VALUE_STEPS, ValuesHeader
from msprobe_lite.service.headers import SpooledMessage

# A process may attach before it joins its group, and an elastic one may be given another rank.
RANKS_PER_CLIENT = 8
MAX_OPERATORS = 2048
# A launcher's messages stay in the spool for as long as its run lasts.
MAX_LAUNCHER_MESSAGES = 16


class RunQuota:
    """Counts the different ranks, operators and steps with values that the messages of one run have named."""

    def __init__(self) -> None:
        self._ranks: set[object] = set()
        self._operators: set[object] = set()
        self._value_steps_by_client: dict[str, set[object]] = {}

    def charge(self, hello: Hello, message: SpooledMessage, client_count: int) -> None:
        """Count a message from the client with this hello. Raise `FormatError` if it exceeds a limit."""
        content = message.content
        if hello.launcher and (
            isinstance(content, RoutingHeader | ValuesHeader) or message.sequence > MAX_LAUNCHER_MESSAGES
        ):
            raise FormatError(f"a launcher may send no call, and {MAX_LAUNCHER_MESSAGES} messages at most")
        if isinstance(content, RoutingHeader):
            _add(self._ranks, (hello.role, content.origin.rank), RANKS_PER_CLIENT * client_count, "ranks")
            _add(self._operators, content.op, MAX_OPERATORS, "operators")
        elif type(content) is ValuesHeader:  # a trace has any number of chunks
            steps = self._value_steps_by_client.setdefault(hello.client, set())
            _add(steps, message.sequence, MAX_VALUE_STEPS, "steps' values for a client")


def _add(known: set[object], value: object, limit: int, what: str) -> None:
    if value not in known:
        if len(known) >= limit:
            raise FormatError(f"this run names too many {what}; the limit is {limit}")
        known.add(value)

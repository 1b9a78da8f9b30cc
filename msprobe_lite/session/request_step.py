"""Implements `msprobe-lite ask`, which has the live processes of a run check one more step."""

from msgspec.structs import replace

from msprobe_lite.client.identity import new_hello
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.errors import MsprobeError
from msprobe_lite.records.codec.control import StatusUpdate, decode_message, encode_message
from msprobe_lite.transport.connect import Address, open_connection
from msprobe_lite.transport.tls.client import client_context


def request_checked_step(options: AttachOptions) -> str:
    """Send the request for `options.run`, or for every run, to `options.server`. Return the line to print.

    Raises:
        MsprobeError: The server cannot be reached, or no such process is connected to it.
    """
    if not options.server:
        raise MsprobeError("there is no server to ask; name it with --server HOST:PORT")
    hello = encode_message(replace(new_hello(options.run, 0), requests_step=True))
    tls, replies = client_context(options.tls) if options.tls else None, list[bytes]()
    open_connection(Address.parse(options.server), tls, hello, replies.append).socket.close()
    asked = sum(reply.step_requests for reply in map(decode_message, replies) if isinstance(reply, StatusUpdate))
    if not asked:
        run = f"the run {options.run!r}" if options.run else "any run"
        raise MsprobeError(f"no process of {run} is connected to {options.server}; check --run and --server")
    return f"asked {asked:,} process{'es' * (asked > 1)} to check a step; the rows will appear in the server's reports"

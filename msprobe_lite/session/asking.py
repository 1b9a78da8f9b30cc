"""`msprobe-lite ask`."""

from collections.abc import Mapping

from msgspec.structs import replace

from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.config.options import as_flag, attach_options
from msprobe_lite.records.messages import News, decode_message, encode_message
from msprobe_lite.session.identity import new_hello
from msprobe_lite.transport.dialing import Address, dial
from msprobe_lite.transport.tls import client_context


def ask_for_a_step(arguments: Mapping[str, str | None]) -> str:
    """Returns what to tell the operator."""
    options, notes = attach_options(arguments, as_flag), list[bytes]()
    if not options.server:
        raise MsprobeError("there is no server to ask; name it with --server HOST:PORT")
    hello = encode_message(replace(new_hello(options.run, 0), asks=True))
    tls = client_context(options.tls) if options.tls else None
    dial(Address.parse(options.server), tls, hello, notes.append).socket.close()
    asked = sum(news.asked for news in map(decode_message, notes) if isinstance(news, News))
    which = f"the run {options.run!r}" if options.run else "any run"
    if not asked:
        raise MsprobeError(f"no process of {which} is connected to {options.server}; check --run and --server")
    return f"asked {asked:,} process{'es' * (asked > 1)} to check a step; the rows will come in the server's reports"

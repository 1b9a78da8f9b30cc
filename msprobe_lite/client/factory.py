"""Opens the destination that the options ask for."""

from msprobe_lite.client.destination import Destination
from msprobe_lite.client.file_recorder import FileRecorder
from msprobe_lite.client.server_connection import ServerConnection
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.codec.control import Hello


def open_destination(options: AttachOptions, hello: Hello) -> Destination:
    """Return a recorder if `options.record` is set, and otherwise a connection that logs each wrong operator."""
    return FileRecorder(options.record, hello) if options.record else ServerConnection(options, hello, log_errors=True)

"""Defines the errors of the transport. Each message is one line that names the cause and what to do."""

from msprobe_lite.errors import MsprobeError


class TransportError(MsprobeError):
    """A connection cannot be set up, or a recording cannot be read."""


class StreamRefused(TransportError):
    """The receiver does not accept these bytes, and sending them again would not help."""


class StreamCorrupted(TransportError):
    """The bytes were changed on the way. A new connection may work."""


class CertificateRevoked(TransportError):
    """The server's certificate is in the client's `crl.pem`, or that file cannot be read."""


class ServerUnreachable(TransportError):
    """Nothing answers at the address. A later attempt may work."""


class LocalServerGone(TransportError):
    """A local server has ended. No other server will have its address, so there is no point in retrying."""

"""What can go wrong on the link. Each message is one line that names the cause and the way out."""


class LinkError(Exception):
    """The link cannot be set up."""


class Refused(LinkError):
    """The peer's bytes are unacceptable, and sending them again would not help."""


class Revoked(LinkError):
    """The server's certificate is in this side's `crl.pem`, or that file cannot be read."""


class Damaged(LinkError):
    """The bytes were changed on the way; a new connection may do better."""


class Unreachable(LinkError):
    """Nothing answers there, which may pass."""


class Gone(LinkError):
    """A local server has ended. No other server will have its address."""

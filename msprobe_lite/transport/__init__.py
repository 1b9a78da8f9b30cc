"""Moves opaque bodies from a client to the server, or into a recording, in numbered and checksummed frames.

`frames` defines the bytes, `client` and `recording` send them, and `server` receives them. Only the `server` package
and `tls.server` load Twisted, so a training process never does.
"""

"""Moves bytes: frames, the client's link, the Twisted server and TLS. Only `server` loads Twisted."""

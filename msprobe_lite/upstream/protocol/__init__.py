"""Receives calls from upstream's clients, over TCP or through a shared folder. It needs no torch."""

"""Accepts connections with Twisted, and turns their frames into calls of a `BodyReceiver`."""

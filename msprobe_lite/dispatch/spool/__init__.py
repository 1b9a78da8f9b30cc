"""Stores the bodies that clients send, from before their acknowledgement until their verdicts are stored."""

"""Keeps the state of each run: its clients, the order of their calls, its quota and its pending collectives."""

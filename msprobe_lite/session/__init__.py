"""Attaches to a training process: `attach`, `watch`, the launcher of `msprobe-lite run`, and the Ray hook.

It connects `capture`, which records calls, to `client`, which delivers them. It loads neither Twisted nor pandas.
"""

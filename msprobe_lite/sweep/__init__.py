"""Tries operators without a model: generates inputs, has a server check each call, and times the correct ones.

`command.run_sweep` is the entry point. `inputs/` makes the cases, `runner` runs one case, and `results` formats them.
"""

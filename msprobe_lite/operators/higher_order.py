"""Tells apart the higher-order operators that a compiled graph's check handles itself. They have no schema or spec."""

from typing import Any

from torch._ops import HigherOrderOperator

_RANDOM_STATE_OPERATORS = ("run_and_save_rng_state", "run_with_rng_state", "graphsafe_run_with_rng_state")


def is_checkpoint(target: Any) -> bool:
    """Return whether it runs its first argument, a graph, under activation checkpointing."""
    return _name_of(target) == "tag_activation_checkpoint"


def registers_hook(target: Any) -> bool:
    """Return whether it gives its first argument a gradient hook, and returns it."""
    return _name_of(target) == "register_hook"


def handles_random_state(target: Any) -> bool:
    """Return whether it only saves or sets a generator's state around one random operator."""
    return _name_of(target) in _RANDOM_STATE_OPERATORS


def _name_of(target: Any) -> str:
    return str(target._name) if isinstance(target, HigherOrderOperator) else ""

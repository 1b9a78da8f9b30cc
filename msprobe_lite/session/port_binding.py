"""Lets checkpoints load in which an earlier release pickled a watched module's reference under this name."""


class Port:
    """The argument of `ports._ModuleHooks`, which ignores it."""

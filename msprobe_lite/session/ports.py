"""Lets checkpoints load in which an earlier release pickled the hooks of a watched module under this name."""


class _ModuleHooks:
    """Does nothing, so the loaded module is not watched, like one that is saved today."""

    def __init__(self, _function: object = None) -> None:
        pass

    def before(self, *_arguments: object) -> None:
        pass

    def after(self, *_arguments: object) -> None:
        pass

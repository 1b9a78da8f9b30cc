"""Defines the commands' flags, and prints their results. The work itself is done in the packages below.

A command imports what it needs when it runs, so that `--help` and wrong flags get an answer without loading torch.
"""


def main() -> None:
    """Run `msprobe-lite`."""
    from msprobe_lite.cli.app import run_app
    from msprobe_lite.cli.commands import app

    run_app(app, "msprobe-lite")

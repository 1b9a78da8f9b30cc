"""The commands. Each loads what it needs when it runs, so that `--help` and mistakes are answered at once."""


def main() -> None:
    from msprobe_lite.cli.commands import app
    from msprobe_lite.cli.running import run_app

    run_app(app, "msprobe-lite")

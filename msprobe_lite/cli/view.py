"""Defines the command `msprobe-lite view`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from msprobe_lite.config.options import DEFAULT_OUT

_DEFAULT_PORT = 8765
_PATH_HELP = f"A folder of runs, or a parent of several.  [default: {DEFAULT_OUT}]"
_PORT_HELP = f"The port; 0 picks a free one.  [default: {_DEFAULT_PORT}, or a free one if that is taken]"


def view(
    path: Annotated[Path, Argument(metavar="[DIR]", help=_PATH_HELP)] = Path(DEFAULT_OUT),
    port: Annotated[int | None, Option(metavar="N", min=0, max=65535, help=_PORT_HELP)] = None,
) -> None:
    """Serve the pages of a folder's runs, and keep them up to date."""
    from msprobe_lite.view.command import serve

    serve(path, port, _DEFAULT_PORT)

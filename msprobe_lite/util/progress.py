"""Shows a progress line on a terminal."""

from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.text import Text


class ProgressLine:
    """Rewrites one line in place, and erases it at the end. It writes nothing unless the stream is a terminal.

    Example:
        with ProgressLine(sys.stderr) as progress:
            for case in cases:
                progress.show(case.label)
    """

    def __init__(self, stream: TextIO) -> None:
        self.is_terminal = stream.isatty()
        self._live = Live(
            console=Console(file=stream, force_terminal=self.is_terminal),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def show(self, text: str) -> None:
        """Replace the line with `text`, shortened to the terminal's width."""
        if not self._live.is_started:
            self._live.start()
            self._live.console.show_cursor()  # rich hides it, and a process that is killed could not bring it back
        self._live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)

    def clear(self) -> None:
        """Erase the line, so that other text can be printed. The next `show` draws it again."""
        self._live.stop()

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

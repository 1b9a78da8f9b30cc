"""Defines `Session`, the public handle that `attach` returns."""

import operator

from msprobe_lite.records.summary import Summary
from msprobe_lite.session.attachment import Attachment


class Session:
    """The handle of a running check. It closes at the end of its `with` block, or else when the process exits.

    Example:
        with msprobe_lite.attach(model) as session:
            train(model)
        assert session.summary.ok
    """

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    @property
    def summary(self) -> Summary:
        """The verdicts on this process's calls so far. After `close`, it has all of them."""
        return self._attachment.summary

    def step(self, n: int | None = None) -> None:
        """End the current step, and turn off the automatic detection of steps.

        Args:
            n: The number of the step that begins. By default it is the next one.
        """
        if n is not None and not 0 <= operator.index(n) < 2**63:
            raise ValueError(f"a step number is a whole number from 0, not {n}")
        self._attachment.step(None if n is None else operator.index(n))

    def close(self, timeout: float | None = None) -> None:
        """Stop capturing, and wait for the verdicts. When this returns, the CSV files are complete.

        Args:
            timeout: The most seconds to wait. By default it waits for as long as verdicts keep coming.
                `summary.unanswered` counts the calls that got none.
        """
        self._attachment.close(timeout)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

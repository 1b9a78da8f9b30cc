"""Assertions about the output of a command."""

import re


def assert_one_line(done, *words):
    """Assert that the command failed with status 2 and a one-line message that has these words."""
    lines = [line for line in done.stderr.splitlines() if not re.match(r"after \d+ s: ", line)]  # without progress
    assert (done.returncode, len(lines)) == (2, 1), done.stderr
    assert all(word in done.stderr for word in words), done.stderr

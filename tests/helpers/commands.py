"""Assertions about the output of a command."""


def assert_one_line(done, *words):
    """Assert that the command failed with status 2 and a one-line message that has these words."""
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert all(word in done.stderr for word in words), done.stderr

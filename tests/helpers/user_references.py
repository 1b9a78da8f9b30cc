"""A fixture for tests that call `bench`."""

import pytest

from msprobe_lite.operators.registry import USER_DEFINITIONS, lookup


@pytest.fixture(autouse=True)
def forget_references():
    """Remove the references that a test has registered. Importing it turns it on for each test of that file."""
    before = set(USER_DEFINITIONS)
    yield
    for name in USER_DEFINITIONS.keys() - before:
        del USER_DEFINITIONS[name]
    lookup.cache_clear()

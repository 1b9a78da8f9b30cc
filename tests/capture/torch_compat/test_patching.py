"""A patch can be removed in any order, and leaves the function working."""

import pytest

from msprobe_lite.capture.torch_compat.patching import Patch

pytestmark = pytest.mark.all_torch_versions


@pytest.fixture
def greeter():
    class Greeter:
        def greet(self, name):
            return f"hello {name}"

    return Greeter


def test_removing_a_patch_restores_the_original(greeter):
    original = greeter.greet
    patch = Patch(greeter, "greet", lambda greet, self, name: greet(self, name.upper()))
    assert greeter().greet(name="you") == "hello YOU"
    patch.remove()
    assert greeter.greet is original


def test_a_patch_that_was_wrapped_later_stays_in_place_and_does_nothing(greeter):
    inner = Patch(greeter, "greet", lambda greet, *args: greet(*args).upper())
    Patch(greeter, "greet", lambda greet, *args: greet(*args) + "!")
    assert greeter().greet("you") == "HELLO YOU!"
    inner.remove()
    assert greeter().greet("you") == "hello you!"


def test_removing_a_patch_lets_a_subclass_inherit_again(greeter):
    child = type("Child", (greeter,), {})
    Patch(child, "greet", lambda greet, *args: greet(*args).upper()).remove()
    assert "greet" not in vars(child) and child().greet("you") == "hello you"

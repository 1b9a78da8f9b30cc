"""Tests that each message is released once, and in order."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msprobe_lite.report.store.rows import CommittedRange
from msprobe_lite.service.runs.reorder_buffer import MAX_MISSED_RANGES, ReorderBuffer


@given(st.lists(st.integers(1, 12) | st.sampled_from(["skip", "restart"]), max_size=40))
def test_each_message_is_released_once_despite_duplicates_skips_and_restarts(events):
    buffer, released = ReorderBuffer(CommittedRange()), []
    for event in [*events, *range(1, 13)]:
        if event == "skip":
            buffer.skip_missing()
        elif event == "restart":
            buffer = ReorderBuffer(buffer.released)
        elif buffer.reserve(event):
            buffer.fill(event, f"body {event}")
        released += buffer.pop_ready()
    in_order = [(number, f"body {number}") for number in range(1, 13)]
    assert (sorted(released) if "skip" in events else released) == in_order
    assert buffer.released == CommittedRange(12)


@pytest.mark.parametrize("below", [None, 1 << 61])
def test_skipping_missing_messages_does_not_skip_a_call_that_is_being_checked(below):
    buffer = ReorderBuffer(CommittedRange())
    assert buffer.reserve(5) and buffer.reserve(1 << 60)
    buffer.fill(1 << 60, "last")
    buffer.skip_missing(below)
    assert not list(buffer.pop_ready())
    buffer.fill(5, "first")
    assert [item for _, item in buffer.pop_ready()] == ["first", "last"]


@given(st.permutations([(action, number) for action in ("pass over", "fill") for number in range(1, 6)]))
def test_only_a_message_that_was_passed_over_is_released_out_of_order(events):
    buffer, released, filled, passed_over = ReorderBuffer(CommittedRange()), [], set(), set()
    assert all(map(buffer.reserve, range(1, 6)))
    for action, number in events:
        if action == "fill":
            buffer.fill(number, "body")
            filled.add(number)
        elif number not in filled:
            buffer.pass_over(number)
            passed_over.add(number)
        released += [number for number, _ in buffer.pop_ready()]
        awaited = min(set(range(1, 7)) - filled - passed_over)
        assert sorted(released) == sorted(number for number in filled if number < awaited)
        restarted = ReorderBuffer(buffer.released)
        assert all(restarted.reserve(number) != (number in released) for number in range(1, 6))
    assert buffer.released == CommittedRange(5)


def test_the_number_of_remembered_missing_ranges_is_bounded():
    buffer = ReorderBuffer(CommittedRange())
    for sequence in range(2, 10_002, 2):
        assert buffer.reserve(sequence)
        buffer.fill(sequence, "body")
    buffer.skip_missing()
    assert (len(list(buffer.pop_ready())), len(buffer.released.missed)) == (5000, MAX_MISSED_RANGES)

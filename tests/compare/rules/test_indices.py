"""Indices that may tie must be valid, but need not equal the reference's."""

import pytest
import torch
from helpers.calls import call_of, tampered
from helpers.verdicts import assert_verdict
from torch.nn import functional

from msprobe_lite.compare.checking import check
from msprobe_lite.records.result import Status

TIED = torch.tensor([[5.0, 1.0, 5.0, 3.0]])


@pytest.mark.parametrize(
    ("work", "which", "valid", "invalid", "words"),
    [
        (lambda: TIED.max(1), 1, [2], [3], "does not point"),
        (lambda: TIED.argmax(), 0, 2, 4, "out of range"),
        (lambda: TIED.topk(2), 1, [[2, 0]], [[0, 0]], "occurs twice"),
        (lambda: TIED.sort(), 1, [[1, 3, 2, 0]], [[3, 1, 0, 2]], "does not point"),
        (lambda: TIED.sort(stable=True), 1, [[1, 3, 0, 2]], [[1, 3, 2, 0]], "stable order"),
        (lambda: TIED.cummax(1), 1, [[0, 0, 0, 0]], [[2, 0, 0, 0]], "points ahead"),
        (lambda: functional.max_pool2d(TIED[None], (1, 3), 1), 1, [[[2, 2]]], [[[0, 0]]], "outside its window"),
    ],
)
def test_tied_indices_must_be_valid_not_equal(work, which, valid, invalid, words):
    call = call_of(work)
    assert_verdict(tampered(call, lambda _: torch.tensor(valid), which), Status.PASS)
    assert_verdict(tampered(call, lambda _: torch.tensor(invalid), which), Status.ERROR, words)


def test_any_of_the_most_frequent_values_is_a_mode():
    call = call_of(torch.tensor([4, 7, 7, 4, 1]).mode)
    for value, index, status in ((7, 1, Status.PASS), (7, 0, Status.ERROR), (1, 4, Status.ERROR)):
        changed = tampered(call, lambda values, value=value: values.fill_(value))
        assert_verdict(tampered(changed, lambda indices, index=index: indices.fill_(index), 1), status)


def test_an_embedding_bags_maximum_must_name_a_row_that_holds_it():
    table = torch.tensor([[1.0, 5.0], [3.0, 5.0], [3.0, 9.0]])
    call = call_of(torch.ops.aten._embedding_bag, table, torch.tensor([0, 1, 2]), torch.tensor([0, 2, 2]), False, 2)

    def status_with(rows):
        return check(tampered(call, lambda _: torch.tensor(rows), 3)).status

    # Rows 0 and 1 tie in the second column, and the second bag is empty.
    assert status_with([[1, 0], [0, 0], [2, 2]]) is status_with([[1, 1], [-1, -1], [2, 2]]) is Status.PASS
    assert status_with([[0, 0], [0, 0], [2, 2]]) is status_with([[1, 0], [0, 0], [1, 2]]) is Status.ERROR

"""Cases from the recording of a run."""

import torch
from helpers.attention import SMALL_SLICES, operands, sdpa, train

import msprobe_lite
from msprobe_lite.testing import inject


def test_a_recordings_signatures_are_tried_once_each_with_their_strides(sweep, tmp_path):
    weight, ones = torch.randn(8, 6).t(), torch.ones(6, 8)
    with msprobe_lite.attach(record=tmp_path, sample="all"):
        for each in (weight, weight, ones.clone()):
            each.addcmul_(ones, ones)
    assert sweep("--from", tmp_path)[0] == 0
    status, counts, _ = sweep("addcmul_", "--from", tmp_path, "--fault", "F04")
    assert (status, [row["cases"] for row in counts]) == (1, ["1 error, 1 pass"])


def test_a_call_recorded_in_slices_is_tried_at_its_full_size(sweep, tmp_path):
    left, right = torch.randn(300, 200), torch.randn(300, 200).bfloat16()
    with inject("F03"), msprobe_lite.attach(record=tmp_path, step_bytes="8MB"):
        left * right
    status, _, (row,) = sweep("mul", "--from", tmp_path, "--fault", "F03")
    assert (status, row["size"]) == (1, "300x200 (recorded)")


def test_attention_that_was_sliced_by_token_is_tried_with_its_own_backward_pass(sweep, tmp_path):
    inputs = operands("cpu", torch.float32, 200)
    with msprobe_lite.attach(record=tmp_path, step_bytes=SMALL_SLICES):
        train(sdpa(is_causal=True), *inputs)
    status, counts = sweep("*attention*", "--from", tmp_path)
    assert (status, [row["cases"] for row in counts]) == (0, ["1 pass", "1 pass"])

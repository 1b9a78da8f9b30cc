"""The invariants on a device that runs behind the host, and whose dropout saves its mask as bits."""

import pytest
import torch
from helpers.invariants import assert_first_names, findings_of, fit, named
from helpers.npu import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint

from msprobe_lite.records.invariants import Invariant

pytestmark = pytest.mark.npu_sim


def dropout_in_a_checkpoint(restores, is_reentrant):
    model = named(proj=nn.Linear(16, 16), drop=nn.Dropout(0.1))
    options = {"use_reentrant": is_reentrant, "preserve_rng_state": restores}
    return [each.cpu() for each in fit(model, device=DEVICE, forward=lambda x: checkpoint(model, x, **options))]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_another_dropout_mask(is_reentrant):
    assert_first_names(findings_of(dropout_in_a_checkpoint, False, is_reentrant), Invariant.RECOMPUTATION, "drop")
    assert findings_of(dropout_in_a_checkpoint, True, is_reentrant) == []


def test_one_changed_element_of_a_large_saved_tensor():
    def program():
        model = named(proj=nn.Linear(16, 1024), squash=nn.Tanh())
        model.register_forward_hook(lambda module, args, output: output.data[3, 1001].fill_(2) is None or None)
        return [each.cpu() for each in fit(model, device=DEVICE, forward=lambda x: model(x).to(torch.bfloat16))]

    assert_first_names(findings_of(program), Invariant.SAVED_TENSORS, "squash (Tanh)", "in a few elements")

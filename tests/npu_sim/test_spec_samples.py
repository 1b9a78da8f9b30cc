"""Each simulated kernel passes its check on the sample inputs of its operator's spec."""

import contextlib
from operator import attrgetter

import pytest
import torch
from helpers.calls import capturing
from helpers.npu import DEVICE
from helpers.samples import SAMPLED, samples_of
from torch.utils._pytree import tree_map_only

pytestmark = pytest.mark.npu_sim

SIMULATED = [
    name for name in SAMPLED if name.startswith("npu::") and hasattr(torch.ops.npu, name[5:].partition(".")[0])
]


def to_device(value):
    return tree_map_only(torch.Tensor, lambda each: each.detach().to(DEVICE).requires_grad_(each.requires_grad), value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SIMULATED)
def test_the_simulated_kernel_passes(name, dtype):
    checked = 0
    for sample in samples_of(name, dtype=dtype):
        # torch_npu reads the lengths of sequences on the host.
        kwargs = {
            key: value if key.startswith("actual_seq") else to_device(value) for key, value in sample.kwargs.items()
        }
        args, function = to_device(sample.args), attrgetter(sample.operator_name(name))(torch.ops)
        # The simulator does not implement every option.
        with contextlib.suppress(NotImplementedError):
            with capturing() as calls, torch.no_grad():
                function(*args, **kwargs)
            assert calls and calls.not_passing() == []
            checked += 1
    assert checked

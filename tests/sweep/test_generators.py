"""The values and layouts of generated tensors."""

import math

import pytest
import torch

from msprobe_lite.capture.devices import CPU
from msprobe_lite.config.sweep_file import LAYOUTS
from msprobe_lite.sweep import generators
from msprobe_lite.sweep.cases import Operand


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_edge_values_are_exact_in_their_dtype(dtype):
    values, limits = generators.edge_values([3.0], dtype), torch.finfo(dtype)
    assert torch.equal(values.to(dtype).double().abs().sort().values[:-2], values.abs().sort().values[:-2])
    step = 2 * limits.eps
    assert set(values.tolist()) >= {3 - step, 3, 3 + step, -3 - step, -3, limits.tiny * limits.eps}
    assert sorted(math.copysign(1, zero) for zero in values[values == 0]) == [-1, 1]


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_a_layout_moves_the_memory_and_keeps_the_values(layout):
    values = torch.arange(60.0).view(1, 3, 4, 5).expand(2, 3, 4, 5)
    tensor = Operand((2, 3, 4, 5), torch.float32, generators.repeating(values)).with_layout(layout).make(CPU, None)
    assert torch.equal(tensor, values)
    assert not tensor.is_contiguous() or tensor.storage_offset()

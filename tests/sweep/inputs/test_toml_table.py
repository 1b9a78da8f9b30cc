"""Cases from a table of a sweep's file."""

import torch

from msprobe_lite.capture.devices import CPU
from msprobe_lite.config.sweep_file import load_sweep_file
from msprobe_lite.sweep.grid import Grid
from msprobe_lite.sweep.inputs.toml_table import table_cases


def test_a_table_describes_indices_constants_layouts_and_special_values(sweep_file):
    arguments = '[{}, { shape = ["a"], dtype = "int64", between = [0, "b"] }, { none = true }]'
    rest = 'shapes = "50x3"\ndtypes = "bf16"\nlayouts = ["contiguous", "transposed"]\nspecial_values = true'
    (table,) = load_sweep_file(sweep_file(f'call = "nll_loss"\narguments = {arguments}\n{rest}'))
    cases = list(table_cases(table, Grid()))
    assert [case.variant for case in cases] == ["", "transposed", "edge values", "inf and NaN"]
    scores, targets = cases[1].make_tensors(CPU)
    assert (scores.dtype, scores.stride(), scores.requires_grad) == (torch.bfloat16, (1, 50), True)
    assert (set(targets.tolist()), cases[1].args[2]) == ({0, 1, 2}, None)

"""Cases from torch's OpInfo database."""

import pytest
from helpers.sweeps import DEFAULT_DTYPES

from msprobe_lite.capture.devices import CPU
from msprobe_lite.config.sweep_file import LAYOUTS
from msprobe_lite.sweep.grid import Grid
from msprobe_lite.sweep.inputs.opinfo import find_opinfos, opinfo_cases


@pytest.mark.slow
def test_opinfo_cases_range_over_pairs_shapes_layouts_and_values():
    cases = [case for info in find_opinfos("aten::mul") for case in opinfo_cases(info, Grid())]
    assert {case.dtypes for case in cases} >= DEFAULT_DTYPES | {"float32+bfloat16", "int32+float32"}
    assert {case.size for case in cases} >= {"0x7", "129x257", "1025x1031"}
    assert {case.variant for case in cases} >= {*LAYOUTS[1:], "edge values", "inf and NaN", "sample 0"}
    left, right = next(case for case in cases if case.variant == "inf and NaN").make_tensors(CPU)
    assert len({str(pair) for pair in zip(left.flatten().tolist(), right.flatten().tolist(), strict=True)}) == 36

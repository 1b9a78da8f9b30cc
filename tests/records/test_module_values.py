"""The stored form of a step's values."""

import msgspec
import pytest
import torch
from helpers.ported_model import model_of, trained

from msprobe_lite.errors import FormatError
from msprobe_lite.records.module_values import (
    SAMPLE_SIZE,
    decode_values,
    encode_values,
    sample_positions,
)


@pytest.mark.parametrize("shape", [(300,), (17, 17), (4096, 4096), (8192, 32000), (2**20, 2**13)])
def test_a_sample_is_spread_over_rows_and_columns(shape):
    chosen = sample_positions(numel := torch.Size(shape).numel())
    assert len(chosen) == SAMPLE_SIZE and min(chosen) >= 0 and max(chosen) < numel
    assert len({8 * index // numel for index in chosen}) == len({index % shape[-1] % 8 for index in chosen}) == 8


def test_a_damaged_body_is_refused():
    (recorded,) = trained(model_of(layers=0))
    for damaged in (recorded.body[:-4], encode_values(msgspec.structs.replace(recorded.values, calls=[]), b"", 1)):
        with pytest.raises(FormatError, match="calls or numbers that they do not have"):
            decode_values(damaged)

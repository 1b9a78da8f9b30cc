"""Which calls `include`, `exclude` and `ranks` let through."""

import pytest
import torch
from helpers.calls import capturing
from torch import nn

pytestmark = pytest.mark.all_torch_versions


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": ("tanh",)}, {("tanh", "1"), ("tanh_backward", "1")}),
        ({"include": ("Aten.tanh*",)}, {("tanh", "1"), ("tanh_backward", "1")}),
        ({"include": ("aten::addmm",), "exclude": ("0",)}, {("addmm", "2"), ("mm", "2"), ("sum", "2")}),
        ({"include": ("2",), "exclude": ("*mm",)}, {("sum", "2")}),
        ({"ranks": {1}}, set()),
    ],
)
def test_include_exclude_and_ranks(options, expected):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
    with capturing(model, **options) as calls:
        model(torch.ones(2, 3)).sum().backward()
    assert {(call.op.split(".")[1], call.origin.module) for call in calls} == expected

"""Freeing a DistributedDataParallel does not deadlock with gloo's threads."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from helpers.calls import capturing
from torch import nn

from msprobe_lite.capture.torch_compat import ddp_teardown

pytestmark = pytest.mark.all_torch_versions


@pytest.mark.e2e
@pytest.mark.parametrize("is_given", [False, True])
def test_gloos_threads_get_the_gil_before_ddp_joins_them(monkeypatch, is_given):
    events = []
    monkeypatch.setattr(ddp_teardown, "time", SimpleNamespace(sleep=lambda _: events.append("pause")))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model := nn.Linear(2, 2))
        wrapped.freed_with_the_reducer = part = torch.ones(1)
        weakref.finalize(part, events.append, "freed")
        with capturing(*[model] * is_given, sample_all=False):
            for _ in range(2):
                wrapped(torch.ones(2)).sum().backward()
        del wrapped, part
        gc.collect()
    finally:
        torch.distributed.destroy_process_group()
    assert events == ["pause", "freed"]

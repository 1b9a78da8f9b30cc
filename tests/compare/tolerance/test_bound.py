"""Each term of the error bound is as wide as it must be, and no wider."""

import inspect

import pytest
import torch
from helpers.calls import call_of, capturing, tampered
from helpers.verdicts import add_at, assert_verdict
from torch import nn

from msprobe_lite.records.result import Status


def test_a_mask_does_not_widen_its_neighbours_bound():
    mask = torch.full((8, 8), torch.finfo(torch.float32).min).triu(1)
    call = call_of(torch.addmm, mask, torch.randn(8, 4), torch.randn(4, 8))
    assert_verdict(tampered(call, add_at((3, 1), 1e-3)), Status.ERROR, "at [3, 1]")


@pytest.mark.parametrize("size", [1e-4, 1e-7])
@pytest.mark.parametrize("share", [0.0, 0.5, 1.1])
def test_a_wrong_update_is_found_even_if_it_is_tiny_compared_with_the_weight(size, share):
    weight, step = torch.rand(20000) + 1, torch.randn(20000)
    wrong, call = weight.add(step, alpha=size * share), call_of(weight.clone().add_, step, alpha=size)
    assert_verdict(call, Status.PASS)
    assert_verdict(tampered(call, lambda _: wrong), Status.ERROR)


@pytest.mark.parametrize("function", [torch.exp, torch.sinh, torch.square])
def test_a_large_neighbour_does_not_hide_a_small_element(function):
    assert_verdict(tampered(call_of(function, torch.tensor([0.5, 40.0])), add_at(0, 0.01)), Status.ERROR)


def test_skipped_weight_decay_is_found():
    weight = torch.randn(100)
    assert_verdict(tampered(call_of(weight.clone().mul_, 1 - 1e-6), lambda _: weight), Status.ERROR, "old values")


def test_equal_terms_may_round_one_way():
    x, total = torch.full((8192,), 0.1), torch.zeros(())
    for term in x:
        total += term
    assert_verdict(tampered(call_of(x.sum), lambda _: total), Status.PASS)


def optimizer_forms():
    for name, kind in vars(torch.optim).items():
        parameters = inspect.signature(kind).parameters if isinstance(kind, type) else {}
        if "foreach" in parameters:
            forms = [{"foreach": False}, {"foreach": True}]
            forms += [form | {"capturable": True} for form in forms if "capturable" in parameters]
            forms += [{"fused": True}] * ("fused" in parameters)
            yield pytest.param(kind, forms, id=name)


@pytest.mark.parametrize(("kind", "forms"), list(optimizer_forms()))
@pytest.mark.slow
def test_no_optimizer_of_torch_gets_a_warning(kind, forms, monkeypatch):
    # The capturable forms are plain torch code, which only this list keeps off the CPU.
    monkeypatch.setattr(
        inspect.getmodule(kind.__mro__[-3]), "_get_capturable_supported_devices", lambda **_: ["cpu"], raising=False
    )
    for form in forms:
        weight = nn.Parameter(torch.randn(4, 4))
        weight.grad = torch.randn(4, 4).relu()
        optimizer = kind([weight], **form)
        with capturing() as calls:
            optimizer.step()
        assert calls and not calls.not_passing()

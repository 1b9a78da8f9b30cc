"""An operator whose kernel is Python code is entered, and the calls inside it are checked."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers.calls import capturing, capturing_everything
from helpers.models import have_same_bits, small_model, train, wrong_kernel
from helpers.user_references import forget_references  # noqa: F401
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import msprobe_lite as msprobe
from msprobe_lite.compare.checking import check
from msprobe_lite.errors import SkipCause
from msprobe_lite.records.result import Status

pytestmark = [
    pytest.mark.all_torch_versions,
    pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered"),
]

LIBRARY = torch.library.Library("wrapped", "DEF")
LAYERS = {"layer": nn.Linear(32, 32).requires_grad_(False)}


def define(schema, kernel, key="CPU"):
    name = schema.partition("(")[0]
    LIBRARY.define(schema)
    LIBRARY.impl(name, kernel, key)
    return getattr(torch.ops.wrapped, name)


def fill_with_numpy(x):
    out = torch.empty_like(x)
    np.tanh(x.numpy(), out=out.numpy())
    return out


def write_output(x, out):
    out.copy_(x.tanh())


by_name = define("by_name(Tensor x, str name) -> Tensor", lambda x, name: LAYERS[name](x).tanh())
outer = define("outer(Tensor x) -> Tensor", lambda x: by_name(x, "layer") + 1, "CompositeExplicitAutograd")
into = define("into(Tensor x, Tensor(a!) out) -> ()", write_output)
swish = define("swish(Tensor x) -> Tensor", lambda x: x * x.sigmoid())
swish_grad = define("swish_grad(Tensor g, Tensor x) -> Tensor", lambda g, x: torch.ops.aten.silu_backward(g, x))
OPAQUE = {
    "returns": define("returns(Tensor x) -> Tensor", lambda x: torch.from_numpy(np.tanh(x.numpy()))),
    "fills": define("fills(Tensor x) -> Tensor", fill_with_numpy),
    "goes_on": define("goes_on(Tensor x) -> Tensor", lambda x: fill_with_numpy(x) * 2),
    "goes_on_from_numpy": define("from_numpy(Tensor x) -> Tensor", lambda x: torch.from_numpy(np.tanh(x.numpy())) * 2),
    "writes": define("writes(Tensor(a!) x) -> ()", lambda x: x.numpy().fill(1)),
}


class Swish(nn.Module):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return swish(x)

        @staticmethod
        def backward(ctx, grad):
            return swish_grad(grad, *ctx.saved_tensors)

    def forward(self, x):
        return self.Function.apply(x)


def model_with_swish():
    model = small_model()
    model.act = Swish()
    return model


@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("sample_all", [False, True])
def test_the_kernels_inside_are_checked_and_keep_their_bits(block, sample_all):
    x = torch.randn(4, 32)
    with block(), capturing_everything(sample_all=sample_all) as calls:
        got = outer(x)
    assert torch.equal(got, LAYERS["layer"](x).tanh() + 1)
    assert {call.op.split(".")[1]: call.origin.within for call in calls} == {
        "addmm": "wrapped.by_name.default",
        "tanh": "wrapped.by_name.default",
        "by_name": "wrapped.outer.default",
        "add": "wrapped.outer.default",
        "outer": "",
    }
    assert calls.is_clean()


def test_a_finding_names_the_inner_operator_and_its_wrapper():
    with capturing_everything() as calls, wrong_kernel("tanh"):
        into(torch.randn(8), torch.empty(8))
    (error,) = calls.errors()
    assert error.op == "aten.tanh.default" and error.message.endswith("; called inside Wrapped.into")


def test_a_wrapper_in_the_backward_pass_is_entered_in_a_window_too():
    with capturing_everything(model := model_with_swish()) as calls:
        assert have_same_bits(train(model), train(model_with_swish()))
        with wrong_kernel("silu_backward"):
            train(model, 5)
    origins = {(each.op, each.origin.module, each.origin.within) for each in calls.errors()}
    assert ("aten.silu_backward.default", "act", "wrapped.swish_grad.default") in origins
    assert {op for op, _, _ in origins} == {"aten.silu_backward.default"}


@pytest.mark.parametrize("name", OPAQUE)
def test_a_kernel_that_computes_out_of_sight_stays_a_gap(name):
    if name == "goes_on_from_numpy" and torch.__version__ < "2.2":
        pytest.skip("torch 2.1 does not tell which memory is NumPy's")
    with capturing_everything() as calls:
        OPAQUE[name](torch.randn(8))
    (skipped,) = [each for each in calls.results() if each.status is not Status.PASS]
    assert (skipped.op, skipped.skip_cause) == (f"{OPAQUE[name]}.default", SkipCause.NO_REFERENCE)


def test_a_wrapper_on_a_thread_outside_any_step_is_entered_too():
    with capturing_everything(model := small_model(), overhead=1e-9) as calls, ThreadPoolExecutor(1) as pool:
        train(model)
        pool.submit(swish, torch.ones(3)).result()
        pool.submit(OPAQUE["fills"], torch.ones(3)).result()
    assert calls.one("sigmoid").origin.within == "wrapped.swish.default"
    assert [op for op, _, _ in calls.not_passing()] == ["wrapped.fills.default"]


def test_a_reference_that_only_the_server_has_still_decides():
    with capturing_everything() as calls:
        swish(torch.randn(8))
    msprobe.bench("wrapped::swish")(lambda x: x.relu())
    assert check(calls.one("swish")).status is Status.ERROR


def test_a_large_wrapper_is_no_gap():
    with capturing_everything(step_bytes=1 << 20) as calls:
        swish(torch.randn(1 << 16))
    assert calls.is_clean() and not calls.one("swish").arguments and not calls.tally.too_large


def test_a_wrappers_pattern_covers_the_calls_inside():
    with capturing(include=("wrapped::swish",)) as calls:
        swish(torch.ones(2).exp())
    assert [call.op.split(".")[1] for call in calls] == ["sigmoid", "mul", "swish"]


def test_a_mode_of_the_users_beneath_ours_still_gets_the_wrapper():
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **kwargs or {})

    seen, x = [], torch.ones(2)
    with Listing(), capturing():
        swish(x)
    assert seen == ["wrapped.swish.default"]

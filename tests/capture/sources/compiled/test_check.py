"""The check of a compiled graph leaves the user's generators, settings and memory as they were."""

import contextvars
import gc
import random
import sys
import threading
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers import processes
from helpers.calls import capturing_everything
from helpers.models import small_model, wrong_kernel
from helpers.wrong_compilers import Model, becomes, is_, rewriting
from torch.nn import functional as F

from msprobe_lite.capture import devices
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.shadow.generators import PrivateGenerators
from msprobe_lite.capture.sources.compiled import sketches
from msprobe_lite.records.metadata import REDUCED_CONVOLUTIONS
from msprobe_lite.records.result import Status

pytestmark = [
    pytest.mark.slow,
    pytest.mark.all_torch_versions,
    pytest.mark.skipif(torch.__version__ < "2.5", reason="needs custom_op, and graphs that hold no weights"),
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch._dynamo.reset()


def compiled_operator(name, kernel):
    """Return a compiled function that calls an operator with this Python kernel."""
    operator = torch.library.custom_op(f"check_tests::{name}", kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
    operator.register_fake(torch.empty_like)
    return torch.compile(lambda x: operator(x.sin()) + 1, backend="aot_eager")


def test_a_thread_that_draws_during_a_check_never_gets_a_number_twice(monkeypatch):
    drawn, run = [], PrivateGenerators.run

    def draw():
        drawn.append(int(torch.randint(2**62, ())))

    def run_beside_a_loader(*call):
        result = run(*call)
        (loader := threading.Thread(target=draw, name="msprobe-unchecked")).start()
        loader.join()
        return result

    monkeypatch.setattr(PrivateGenerators, "run", run_beside_a_loader)
    function = torch.compile(lambda x: F.dropout(x + torch.randn_like(x)) * torch.rand(8), backend="aot_eager")
    with capturing_everything() as calls:
        function(torch.ones(8, requires_grad=True)).sum().backward()
    assert calls.is_clean() and len(drawn) >= 6
    for _ in range(50):
        draw()
    assert len(set(drawn)) == len(drawn)


@pytest.mark.parametrize("library", [random, np.random, torch], ids=lambda each: each.__name__)
def test_a_python_kernel_that_draws_leaves_its_generator_where_it_would_be(library):
    seed, draw = (torch.manual_seed, lambda: torch.rand(())) if library is torch else (library.seed, library.random)
    function = compiled_operator(f"noise_{library.__name__[:3]}", lambda x: x + draw())

    def run():
        seed(0)
        return [function(torch.ones(2)).tolist() for _ in range(3)]

    with capturing_everything() as calls:
        watched = run()
    assert watched == run()
    assert {each.status for each in calls.results("compiled")} == {Status.PASS if library is torch else Status.SKIP}


def test_a_python_kernel_does_not_write_a_tensor_of_its_own_twice():
    count = torch.zeros(1)
    function = compiled_operator("counting", lambda x: x * count.add_(1))
    with capturing_everything() as calls:
        function(torch.ones(2))
    assert count.item() == 1 and "writes outside its arguments" in calls.results("compiled")[0].message


def test_a_python_kernel_sees_the_callers_context_and_may_write_what_it_makes():
    scale = contextvars.ContextVar("scale", default=1.0)
    function = compiled_operator("scaled", lambda x: x.clone().mul_(torch.tensor([2.0]).mul_(scale.get())))
    scale.set(0.25)
    with capturing_everything() as calls:
        function(torch.ones(2))
    assert [each.status for each in calls.results("compiled")] == [Status.PASS]


def test_a_run_that_ends_early_leaves_the_choice_of_attention_kernels():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    count = torch.zeros(1)
    refused = compiled_operator("refused", lambda x: x * count.add_(1))

    def function(x):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(refused(x), x, x)

    with capturing_everything() as calls:
        torch.compile(function, backend="aot_eager")(torch.ones(1, 2, 4, 8))
    assert Status.SKIP in {each.status for each in calls.results("compiled")}
    assert torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.mem_efficient_sdp_enabled()


@pytest.mark.parametrize("passes", ["no_grad", "forward", "both"])
def test_nothing_waits_for_the_garbage_collector(passes):
    def tensors():
        return sum(type(each) is torch.Tensor and 61 in each.shape for each in gc.get_objects())

    def run():
        x = torch.randn(61, 16)
        output = function(x)
        if passes == "both":
            output.sum().backward()
        return weakref.ref(x)

    function = torch.compile(small_model(), backend="aot_eager")
    with capturing_everything(include=("Compiled.*",)) as calls, torch.set_grad_enabled(passes != "no_grad"):
        run()
        gc.collect()
        gc.disable()
        try:
            before = tensors()
            assert run()() is None and tensors() == before
        finally:
            gc.enable()
    assert len(calls.results("compiled")) == (4 if passes == "both" else 2)


@pytest.mark.parametrize("view", [torch.clone, torch.t, lambda x: x[:1].expand(7, 300), lambda x: x.view(2, 3, -1).mT])
def test_a_sketch_is_the_same_in_pieces(monkeypatch, view):
    tensor = view(torch.randint(9, (6, 300)))
    whole = sketches.sketch_of(tensor)
    monkeypatch.setattr(sketches, "_CHUNK_ELEMENTS", 100)
    assert max(map(len, sketches._chunks(tensor))) <= 100 and torch.equal(sketches.sketch_of(tensor).sums, whole.sums)


def test_a_thread_that_outlives_the_main_thread_is_checked(tmp_path):
    script = """
import threading, torch, torch._dynamo, msprobe_lite

def work():
    threading.main_thread().join()
    function(torch.ones(2, 4)).sum().backward()

session = msprobe_lite.attach(model := torch.nn.Sequential(torch.nn.Linear(4, 4)), out="out")
function = torch.compile(model, backend="eager")
threading.Thread(target=work).start()
"""
    result = processes.run(sys.executable, "-c", script, cwd=tmp_path)
    assert "msprobe_lite: clean" in result.stderr, result.stderr
    assert next(tmp_path.glob("out/*result*.csv")).read_text("utf-8-sig").count("Compiled.") == 2


@pytest.mark.parametrize("wrong", [None, "addmm", "mm"])
def test_the_run_before_a_compilers_capture_is_left_alone_and_its_operators_are_checked_later(monkeypatch, wrong):
    """Inductor raises if a tensor that was allocated in that run, such as a screen's buffer, is alive after it."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.cudagraph_trees import CUDAWarmupNode

    monkeypatch.setattr(CUDAWarmupNode, "run", lambda module, inputs: module(*inputs))
    backend = aot_autograd(fw_compiler=lambda module, _: lambda *inputs: CUDAWarmupNode.run(module, inputs))
    threads, begin = [], CapturePipeline.begin

    def noting(pipeline, kernel, *args, **kwargs):
        threads.extend([threading.current_thread().name] * ("mm." in kernel.name))
        return begin(pipeline, kernel, *args, **kwargs)

    monkeypatch.setattr(CapturePipeline, "begin", noting)
    with capturing_everything(model := small_model()) as calls, wrong_kernel(wrong) if wrong else nullcontext():
        torch.compile(model, backend=backend)(torch.randn(8, 16)).sum().backward()
    assert set(threads) == {"msprobe-reference"}
    expected = {None: set(), "addmm": {("addmm", "forward", "up")}, "mm": {("mm", "backward", "up")}}[wrong]
    errors = {(each.op.split(".")[1], each.origin.phase, each.origin.module) for each in calls.errors()}
    assert errors >= expected and (wrong or calls.is_clean())


@pytest.mark.parametrize("is_allowed", [True, False])
def test_convolutions_with_rounded_operands_pass_only_if_the_device_declares_that(is_allowed, monkeypatch):
    def rounded_convolution(x, weight, *others):
        return F.conv2d(x.half().float(), weight.half().float(), *others)

    switch = devices._Switch(REDUCED_CONVOLUTIONS, "TF32", lambda: is_allowed)
    monkeypatch.setitem(devices._SWITCHES, "cpu", [switch])
    backend = rewriting(is_(torch.conv2d), becomes(rounded_convolution))
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 5), torch.nn.BatchNorm2d(16)).requires_grad_(False)
    with capturing_everything(model) as calls:
        torch.compile(model, backend=backend)(torch.randn(4, 3, 16, 16))
    assert [each.status for each in calls.results("compiled")] == [Status.PASS if is_allowed else Status.ERROR]


def test_a_product_whose_bias_is_added_later_is_not_blamed():
    def backend(module, inputs):
        rewriting(is_(F.linear), becomes(lambda x, weight, bias: x @ weight.T + bias))(module, inputs)
        return rewriting(is_(torch.tanh), becomes(torch.sin))(module, inputs)

    with capturing_everything(model := Model()) as calls:
        torch.compile(model, backend=backend)(torch.randn(8, 16))
    assert calls.errors()[0].message.startswith("the first wrong value is in the node `squashed`")

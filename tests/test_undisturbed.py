"""Watching changes nothing that a program can notice."""

import contextlib
import functools
import gc
import importlib
import inspect
import itertools
import signal
import sys
import threading

import pytest
import torch
from support import ROOT, capturing, run
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

import msprobe_lite as msprobe
from msprobe_lite.testing import inject

LIBRARY = torch.library.Library("undisturbed", "DEF")
LIBRARY.define("double_(Tensor(a!) x) -> ()")
LIBRARY.impl("double_", lambda x: x.mul_(2) is None or None, "CPU")

# docs/watching.md lists it: under the CPU's autocast, a watched `linalg.pinv` stays in fp32.
KNOWN = {"linalg.pinv": {"layout of output (autocast)", "layout of output (both)"}}
SAMPLING = pytest.mark.parametrize("everything", [True, False], ids=["all", "auto"])


@pytest.mark.parametrize("part", range(4))
def test_opinfo_samples_are_the_same_with_and_without_watching(monkeypatch, part):
    """The benchmark runs every entry in four dtypes. This takes one sample of every third entry."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = importlib.import_module("undisturbed")
    found, compared = {}, 0
    for info in benchmark.database()[3 * part :: 12]:
        count, found[info.name] = benchmark.differences(info, ways=("sliced",))
        compared += count
    assert compared > 40
    differences = {name: own for name, kinds in found.items() if (own := kinds - benchmark.TORCHS_OWN)}
    assert differences == {name: KNOWN[name] for name in differences.keys() & KNOWN}


UNDER_AUTOCAST = {
    "lstm": lambda: nn.LSTM(8, 8),
    "gru": lambda: nn.GRU(8, 8),
    "bilinear": lambda: functools.partial(nn.Bilinear(8, 8, 4), torch.ones(8, 8)),
    "pinverse": lambda: torch.pinverse,
    "nuclear norm": lambda: functools.partial(torch.linalg.matrix_norm, ord="nuc"),
}


@pytest.mark.parametrize("name", UNDER_AUTOCAST)
@pytest.mark.parametrize("block", [torch.enable_grad, torch.inference_mode])
def test_autocast_still_reaches_the_calls_inside_an_operator(name, block):
    def compute():
        torch.manual_seed(0)
        function, x = UNDER_AUTOCAST[name](), torch.randn(8, 8, requires_grad=True)
        with block(), torch.autocast("cpu", torch.bfloat16):
            return function(x)

    with capturing() as calls:
        got = compute()
    torch.testing.assert_close(got, compute(), rtol=0, atol=0)
    assert [found for found in calls.not_passing() if found[1] != "SKIP"] == []


WRITES = {
    "foreach": lambda x: torch._foreach_mul_([x], 2.0),
    "foreach of lists": lambda x: torch._foreach_addcdiv_([x], [torch.ones(3)], [torch.ones(3)]),
    "a custom operator": lambda x: torch.ops.undisturbed.double_(x),
    "out": lambda x: torch.add(torch.ones(3), 1, out=x),
    "in place": lambda x: x.mul_(2),
}


@SAMPLING
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("block", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_write_raises_the_version_as_it_does_unwatched(everything, write, block):
    def versions():
        x, seen = torch.ones(3), []
        for _ in range(3):
            with block():
                WRITES[write](x)
            seen.append(x._version)
        return seen

    expected = versions()
    with capturing(everything=everything):
        assert versions() == expected


class Preempted(RuntimeError):
    pass


def raise_once(number, frame):
    signal.signal(number, signal.SIG_DFL)
    raise Preempted


def forget_arguments(number, frame):
    del number, frame
    raise Preempted


@pytest.mark.parametrize("handler", [raise_once, functools.partial(forget_arguments)], ids=["once", "partial"])
@pytest.mark.parametrize("sample", ["all", "auto"])
def test_a_signal_handlers_exception_reaches_the_program_from_every_function_of_ours(server, handler, sample):
    """A trace function raises the signal in a function that it has not yet tried, until none is left."""
    model, tried, swallowed = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5), nn.LayerNorm(64)), set(), []
    optimizer, package = torch.optim.SGD(model.parameters(), 0.01), str(ROOT / "msprobe_lite")

    def trace(frame, _event, _argument):
        code = frame.f_code
        place = (code.co_filename, code.co_name, code.co_firstlineno)
        is_ours = code.co_filename.startswith(package) and not code.co_flags & inspect.CO_GENERATOR
        if is_ours and place not in tried and not sent:
            tried.add(place)
            sent.append(place)
            signal.raise_signal(signal.SIGUSR1)

    previous = signal.getsignal(signal.SIGUSR1)
    with msprobe.attach(model, **server.options, sample=sample, steps="0-", step_bytes="1MB") as session:
        for attempt in itertools.count():
            sent, batch = [], torch.randn([8, *[1] * (attempt % 7), 1 << attempt % 5, 64])
            signal.signal(signal.SIGUSR1, handler)
            sys.settrace(trace)
            try:
                model(batch).sum().backward()
                optimizer.step()
                swallowed += sent
            except Preempted:
                pass
            finally:
                sys.settrace(None)
                signal.signal(signal.SIGUSR1, previous)
            if not sent:
                break
        session.close(timeout=60)
    assert len(tried) > 100
    assert swallowed == []
    assert (session.summary.errors, session.summary.tally.capture_faults, session.summary.incomplete) == (0, 0, "")


def fail_in_forward(model, error):
    def fail(module, args):
        raise error

    model[1].register_forward_pre_hook(fail)
    model(torch.ones(2, 4))


def fail_in_backward(model, error):
    def fail(grad):
        raise error

    model[0].weight.register_hook(fail)
    model(torch.ones(2, 4)).sum().backward()


def fail_in_optimizer(model, error):
    def fail():
        raise error

    model(torch.ones(2, 4)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step(fail)


def finish_a_step(model, error):
    model(torch.ones(2, 4)).sum().backward()
    torch.optim.AdamW(model.parameters()).step()


@pytest.mark.parametrize("work", [fail_in_forward, fail_in_backward, fail_in_optimizer, finish_a_step])
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("sample", ["all", "auto"])
def test_a_dropped_model_is_freed(server, work, error, sample):
    def storages_alive():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        storages = [StorageWeakRef(weight.untyped_storage()) for weight in model.parameters()]
        with contextlib.suppress(error):
            work(model, error)
        del model
        gc.collect()
        return sum(not storage.expired() for storage in storages)

    storages_alive()  # torch's first optimizer keeps its caller's frame
    expected = storages_alive()
    with msprobe.attach(**server.options, sample=sample):
        assert storages_alive() == expected


class Counting(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


def test_the_users_modes_end_with_their_blocks_though_we_attached_inside_them():
    model, session = nn.Linear(2, 2), capturing(steps={0, 2})
    with Counting() as outer:
        with Counting() as inner:
            calls = session.__enter__()
        torch.ones(2)
    for _ in range(3):
        model(torch.zeros(2))
    session.__exit__(None, None, None)
    assert (outer.calls, inner.calls) == (1, 0)
    assert [call.origin.step for call in calls.named("addmm")] == [0, 2]
    assert not getattr(torch.utils._python_dispatch, "_is_in_torch_dispatch_mode", False)


def test_a_fault_that_is_injected_after_attach_is_found_in_later_steps_too():
    model = nn.Sequential(nn.PReLU(), nn.Hardswish())
    with capturing(model, steps={0, 2}) as calls, inject("F01"):
        for _ in range(3):
            model(torch.full((2,), 3.0)).mul(0.25).sum().backward()
    assert [result[:2] for result in calls.not_passing()] == [("aten.hardswish_backward.default", "error")] * 2


def test_a_thread_loses_our_mode_once_it_has_been_noticed():
    depths, original = [], threading.Thread._bootstrap_inner

    def work():
        for _ in range(2):
            torch.ones(2).exp()
            nn.Identity()(None)
            depths.append(len(_get_current_dispatch_mode_stack()))

    with capturing():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert (depths, threading.Thread._bootstrap_inner) == ([0, 0], original)
    assert not nn.modules.module._global_forward_pre_hooks


def test_run_imports_neither_the_compiler_nor_triton(server, tmp_path):
    (tmp_path / "triton.py").touch()
    script = """
import sys, torch
before = "torch._dynamo" in sys.modules
torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GELU())(torch.ones(1024, 1024)).sum().backward()
print(before, "torch._dynamo" in sys.modules, "triton" in sys.modules)
"""
    link = ("--server", server.address, "--tls", server.certs)
    done = run("msprobe-lite", "run", *link, "--", "python", "-c", script, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "False False False\n"), done.stderr


@pytest.mark.parametrize(
    ("ending", "status"), [("kill -INT $$", -signal.SIGINT), ("trap 'exit 130' INT; kill -INT $PPID; sleep 1", 130)]
)
def test_ctrl_c_ends_run_as_it_ends_the_command(server, ending, status):
    link = ("--server", server.address, "--tls", server.certs)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # an ignored signal would be inherited
    try:
        done = run("setsid", "msprobe-lite", "run", *link, "--", "sh", "-c", f"sleep 0.5; {ending}")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert done.returncode == status
    assert "msprobe_lite: incomplete" in done.stderr

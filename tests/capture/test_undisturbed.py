"""Capture changes nothing that a program can notice."""

import contextlib
import copy
import functools
import gc
import inspect
import itertools
import re
import signal
import sys
import warnings

import pytest
import torch
from helpers.calls import capturing
from helpers.files import ROOT
from helpers.processes import run
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import msprobe_lite as msprobe

pytestmark = pytest.mark.all_torch_versions

# docs/coverage.md lists it: under the CPU's autocast, a checked `linalg.pinv` stays in fp32.
KNOWN = {"linalg.pinv: layout of output (autocast), layout of output (both)"}


@pytest.mark.e2e
@pytest.mark.timeout(900)
def test_opinfo_samples_are_the_same_with_and_without_capture():
    """The whole benchmark runs every entry in four dtypes. This runs one sample of a part of the entries."""
    every = 3 if torch.__version__ >= "2.13" else 6
    options = ("--every", every, "--samples", 1, "--dtypes", "float32", "--ways", "sliced", "--processes", 1)
    done = run(sys.executable, ROOT / "benchmarks" / "undisturbed.py", *options)
    totals = re.search(r"([\d,]+) comparisons of .*; (\d+) entries differ", done.stdout)
    assert totals, done.stderr
    assert int(totals[1].replace(",", "")) > 480 / every
    assert int(totals[2]) == len(KNOWN.intersection(done.stdout.splitlines())), done.stdout


class Checkpointed(nn.Module):
    """A residual block with dropout. `reentrant` chooses the kind of checkpointing, and None turns it off."""

    def __init__(self, reentrant):
        super().__init__()
        self.stem, self.reentrant = nn.Linear(4, 8), reentrant
        self.block = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 8))

    def forward(self, x):
        x = self.stem(x)
        return x + (
            self.block(x) if self.reentrant is None else checkpoint(self.block, x, use_reentrant=self.reentrant)
        )


def train(model, optimizer, *, steps=2, accumulate=1, autocast=False):
    losses = []
    for _ in range(steps):
        for _ in range(accumulate):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = model(torch.randn(5, 4)).square().mean()
            loss.backward()
            losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return losses


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reentrant", "optimizer", "how"),
    [
        (None, {}, {}),
        (None, {"foreach": True}, {"autocast": True}),
        (None, {"fused": True, "amsgrad": True}, {"accumulate": 3}),
        (True, {}, {"autocast": True}),
        (False, {"foreach": True}, {"accumulate": 2}),
    ],
    ids=str,
)
def test_a_checked_run_is_bit_identical_and_every_call_passes(reentrant, optimizer, how):
    plain = Checkpointed(reentrant)
    checked = copy.deepcopy(plain)
    torch.manual_seed(1)
    expected = train(plain, torch.optim.AdamW(plain.parameters(), **optimizer), **how), torch.get_rng_state()
    torch.manual_seed(1)
    with capturing(checked) as calls:
        losses = train(checked, torch.optim.AdamW(checked.parameters(), **optimizer), **how)
    assert losses == expected[0]
    assert torch.equal(torch.get_rng_state(), expected[1])
    assert all(map(torch.equal, plain.parameters(), checked.parameters()))
    phases = {"forward", "backward", "optimizer"} | (set() if reentrant is None else {"recompute"})
    assert {call.origin.phase for call in calls} == phases
    assert {call.origin.step for call in calls} == {0, 1}
    assert calls.not_passing() == []
    assert calls.tally.capture_faults == 0


def test_a_model_can_be_copied_and_keeps_its_fast_path():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    with capturing(layer) as calls, torch.no_grad():
        copy.deepcopy(layer)(x)
    assert calls.named("_transformer_encoder_layer_fwd")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("sample_all", [False, True])
def test_tracing_a_model_gives_the_same_graph_and_no_warning(sample_all):
    model, inputs = nn.Sequential(nn.Linear(3, 3), nn.ReLU()), torch.ones(2, 3)
    with capturing(model, sample_all=sample_all), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model(inputs).sum().backward()
        graph = torch.jit.trace(model, inputs).inlined_graph
    assert [node.kind() for node in graph.nodes() if "aten" in node.kind()] == ["aten::linear", "aten::relu"]
    assert not [each for each in caught if each.category is torch.jit.TracerWarning]


class Preempted(RuntimeError):
    pass


def raise_once(number, frame):
    signal.signal(number, signal.SIG_DFL)
    raise Preempted


def forget_arguments(number, frame):
    del number, frame
    raise Preempted


@pytest.mark.parametrize(
    ("sample", "handler"),
    [
        pytest.param("all", raise_once, id="all-once", marks=pytest.mark.newest_torch_only),
        pytest.param("auto", raise_once, id="auto-once", marks=pytest.mark.newest_torch_only),
        pytest.param("auto", functools.partial(forget_arguments), id="auto-partial"),
    ],
)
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
    done = run("setsid", "msprobe-lite", "run", *link, "--", "sh", "-c", f"sleep 0.5; {ending}")
    assert done.returncode == status
    assert "msprobe_lite: incomplete" in done.stderr

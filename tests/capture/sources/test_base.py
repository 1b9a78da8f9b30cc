"""A source that knows nothing of the dispatcher gets sampling, checks, the NaN screen and blind spots."""

import inspect
import math

import numpy as np
import pytest
import torch
from helpers.calls import capturing
from torch import nn

import msprobe_lite as msprobe
from msprobe_lite.capture.kernel import Kernel
from msprobe_lite.capture.sources import base
from msprobe_lite.compare.checking import check
from msprobe_lite.errors import NotCapturable
from msprobe_lite.records.gaps import UnseenWork
from msprobe_lite.records.result import Status

pytestmark = pytest.mark.all_torch_versions


@msprobe.bench("outside::scale", writes="out")
def scale_reference(x, factor, out):
    out.copy_(x * factor)


class ExtensionSource(base.Source):
    """Launches a kernel that writes through a pointer, as a Triton or pybind kernel does."""

    def __init__(self, capture=None):
        super().__init__()
        self.kernel = Kernel("outside.scale.default", ["x", "factor", "out"], ["out"], returns_nothing=True)
        self.capture, self.flushes = capture, 0
        self.x, self.out = torch.arange(8.0), torch.zeros(8)
        self._memory = self.x.numpy(), self.out.numpy()

    def flush(self):
        self.flushes += 1

    def launch(self, factor=2.0, error=0.0):
        pending = self.is_active and self.pipeline.begin(self.kernel, (self.x, factor), {"out": self.out}, self.capture)
        np.multiply(self._memory[0], factor, out=self._memory[1])
        self._memory[1][3] += error
        if pending:
            pending.finish(None)


class Launching(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.source = source

    def forward(self, error=0.0):
        self.source.launch(error=error)


@pytest.mark.parametrize("sample_all", [True, False])
@pytest.mark.parametrize(("error", "status"), [(0.0, Status.PASS), (0.5, Status.ERROR)])
def test_its_call_is_copied_located_and_checked(sample_all, error, status):
    source = ExtensionSource()
    model = nn.Sequential(Launching(source))
    with capturing(model, sample_all=sample_all, sources=[source]) as calls:
        model(error)
    (call,) = calls
    lines, first = inspect.getsourcelines(ExtensionSource.launch)
    assert ("pipeline.begin" in lines[1], call.origin.source) == (True, f"{__file__}:{first + 1}")
    assert (call.origin.module, call.arguments["out"].tensor().any().item(), [*call.mutated]) == ("0", False, ["out"])
    assert (check(call).status, calls.tally.capture_faults) == (status, 0)


def test_it_is_active_in_checked_steps_only_and_is_flushed_after_each():
    source = ExtensionSource()
    model = Launching(source)
    with capturing(model, steps={0, 2}, sources=[source]) as calls:
        for _ in range(4):
            model()
    source.set_active(True)
    assert ([call.origin.step for call in calls], source.flushes, source.is_active) == ([0, 2], 4, False)


def test_its_calls_are_filtered_and_sampled_like_operators():
    for options, counts in (({"exclude": ("scale",)}, (0, 3)), ({"sample_all": False, "repeat_share": 0}, (1, 2))):
        source = ExtensionSource()
        with capturing(sources=[source], **options) as calls:
            for _ in range(3):
                source.launch()
        assert (calls.tally.sent, calls.tally.not_sampled) == counts


def test_a_nan_in_its_unsampled_call_is_reported():
    source = ExtensionSource()
    with capturing(sample_all=False, repeat_share=0, sources=[source]) as calls:
        source.launch()
        source.launch(error=math.nan)
    ((op, status, message),) = calls.not_passing()
    assert (op, status, "nan first appears in `out`" in message) == ("outside.scale.default", "Warning", True)


def test_its_own_capture_may_leave_a_call_out_or_refuse_it():
    def capture(sampled, args, kwargs):
        if args[1] < 0:
            raise NotCapturable("its factor is negative")
        return

    source = ExtensionSource(capture)
    with capturing(sources=[source]) as calls:
        source.launch(2.0)
        source.launch(-2.0)
    assert calls.not_passing() == [("outside.scale.default", "SKIP", "its factor is negative")]
    assert (calls.tally.not_sampled, calls.tally.capture_faults) == (1, 0)


def test_an_error_in_its_own_capture_is_counted_and_does_not_reach_the_program():
    source = ExtensionSource(lambda sampled, args, kwargs: lambda result: 1 / 0)
    with capturing(sources=[source]) as calls:
        source.launch()
    assert (source.out[1].item(), calls.tally.capture_faults) == (2.0, 1)


def test_a_blind_spot_is_reported_once():
    source = ExtensionSource()
    with capturing(sources=[source]) as calls:
        for description in ("a graph was replayed", "another one was"):
            source.pipeline.report_blind_spot(UnseenWork.GRAPH_REPLAY, description)
    assert calls.not_passing() == [("unseen.graph_replay.default", "SKIP", "a graph was replayed")]
    assert calls.tally.unseen == ("graph replays",)

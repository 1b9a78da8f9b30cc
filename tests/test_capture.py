"""What a watcher sees, and that it changes nothing."""

import copy
import gc
import inspect
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from support import capturing
from torch import nn
from torch.utils.checkpoint import checkpoint

from msprobe_lite.capture import recorder, snapshots, teardown
from msprobe_lite.compare import check
from msprobe_lite.records.result import Status


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.drop, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.drop(self.up(self.norm(x)).tanh()))


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.stem, self.block, self.reentrant = nn.Linear(4, 8), Block(), reentrant

    def forward(self, x):
        x = self.stem(x)
        return self.block(x) if self.reentrant is None else checkpoint(self.block, x, use_reentrant=self.reentrant)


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
def test_a_watched_run_is_bit_identical_and_every_call_passes(reentrant, optimizer, how):
    plain = Net(reentrant)
    watched = copy.deepcopy(plain)
    torch.manual_seed(1)
    expected = train(plain, torch.optim.AdamW(plain.parameters(), **optimizer), **how), torch.get_rng_state()
    torch.manual_seed(1)
    with capturing(watched) as calls:
        losses = train(watched, torch.optim.AdamW(watched.parameters(), **optimizer), **how)
    assert losses == expected[0]
    assert torch.equal(torch.get_rng_state(), expected[1])
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))
    phases = {"forward", "backward", "optimizer"} | (set() if reentrant is None else {"recompute"})
    assert {call.origin.phase for call in calls} == phases
    assert {call.origin.step for call in calls} == {0, 1}
    assert calls.not_passing() == []
    assert calls.tally.capture_faults == 0


def test_an_in_place_call_keeps_its_input_as_it_was_before():
    x = torch.ones(3)
    with capturing() as calls:
        x.mul_(2)
    (call,) = calls
    assert call.arguments["self"].tensor().tolist() == [1, 1, 1]
    assert call.result.tensor().tolist() == [2, 2, 2]
    assert call.changed == {"self": call.result}


def test_out_foreach_and_multiple_outputs():
    x, out, pair = torch.randn(3, 4), torch.empty(0), [torch.ones(2), torch.ones(3)]
    with capturing() as calls:
        torch.add(x, 1, out=out)
        torch._foreach_mul_(pair, 3.0)
        x.max(1)
    assert calls.one("add").changed["out"].shape == (3, 4)
    assert list(calls.one("_foreach_mul_").changed) == ["self[0]", "self[1]"]
    assert [result.dtype for result in calls.one("max").result] == [torch.float32, torch.int64]
    assert calls.not_passing() == []


def test_a_write_that_the_schema_hides_is_recorded():
    norm, x = nn.BatchNorm1d(3), torch.randn(8, 3)
    with capturing() as calls:
        norm(x)
    assert set(calls.one("native_batch_norm").changed) == {"running_mean", "running_var"}


def test_composites_are_seen_as_their_kernels_under_inference_mode():
    model, x = Net().eval(), torch.randn(5, 4)
    with capturing(model) as calls, torch.inference_mode():
        model(x).to(torch.float16)
    assert [call.origin.module for call in calls.named("addmm")] == ["stem", "block.up", "block.down"]
    assert calls.named("native_layer_norm") and calls.named("_to_copy")
    assert calls.not_passing() == []


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_a_backward_call_gets_the_module_and_line_of_its_forward(reentrant):
    model = Net(reentrant)
    with capturing(model) as calls:
        model(torch.randn(5, 4)).sum().backward()
    line = inspect.getsourcelines(Block.forward)[1] + 1
    for name, module in (("tanh_backward", "block"), ("native_layer_norm_backward", "block.norm")):
        origin = calls.one(name, "backward").origin
        assert (origin.module, origin.source) == (module, f"{__file__}:{line}")
    assert [call.origin.module for call in calls.named("mm")] == [*["block.down"] * 2, *["block.up"] * 2, "stem"]


def test_in_place_calls_on_views_keep_their_module_in_backward():
    class OnView(nn.Module):
        def forward(self, x):
            x[:, :2].sigmoid_()
            return x

    model = nn.Sequential(nn.Linear(4, 4), OnView(), nn.Softplus())
    with capturing(model) as calls:
        model(torch.randn(3, 4)).sum().backward()
    assert calls.one("sigmoid_backward").origin.module == "1"
    assert calls.one("softplus_backward").origin.module == "2"


def test_a_backward_that_creates_a_graph_is_no_recomputation():
    x = torch.randn(4, requires_grad=True)
    with capturing() as calls:
        (grad,) = torch.autograd.grad(x.sin().sum(), x, create_graph=True)
        grad.sum().backward()
    assert calls.one("cos").origin.phase == "backward"
    assert "recompute" not in {call.origin.phase for call in calls}


def test_optimizer_calls_name_the_module_of_their_parameter():
    model = Net()
    with capturing(model) as calls:
        train(model, torch.optim.SGD(model.parameters(), lr=0.1), steps=1)
    assert {call.origin.module for call in calls.named("add_", "optimizer")} == {
        "stem",
        "block.norm",
        "block.up",
        "block.down",
    }


def test_modules_are_named_without_a_model_and_in_chunks():
    first, second, x = Net(), Block(), torch.randn(5, 4)
    with capturing() as calls:
        second(first(x))
    assert [call.origin.module for call in calls.named("native_layer_norm")] == ["block.norm", "Block.norm"]
    with capturing(first, second) as calls:
        second(first(x))
    assert [call.origin.module for call in calls.named("native_layer_norm")] == ["0.block.norm", "1.norm"]


def test_a_watched_model_can_be_copied_and_keeps_its_fast_path():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    with capturing(layer) as calls, torch.no_grad():
        copy.deepcopy(layer)(x)
    assert calls.named("_transformer_encoder_layer_fwd")


def test_kernels_that_use_lazy_conjugates_give_the_same_bits():
    matrix = torch.randn(4, 3, dtype=torch.complex64)
    expected = torch.linalg.pinv(matrix), torch.fft.hfft(matrix)
    with capturing():
        got = torch.linalg.pinv(matrix), torch.fft.hfft(matrix)
    assert all(map(torch.equal, got, expected))


@pytest.fixture(scope="module")
def library():
    library = torch.library.Library("capture_test", "DEF")
    library.define("product(Tensor x) -> Tensor")
    library.impl("product", lambda x: x @ x, "CPU")
    return library


@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
def test_a_kernel_without_a_derivative_keeps_its_gradient_and_its_autocast(library):
    def outcome():
        x = torch.ones(2, 2, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16):
            y = torch.ops.capture_test.product(x)
        y.sum().backward()
        return y.dtype, x.grad.tolist()

    expected = outcome()
    with capturing() as calls:
        assert outcome() == expected == (torch.bfloat16, [[4, 4], [4, 4]])
    assert check(calls.one("product")).message.startswith("there is no reference for this operator")


def test_the_users_exception_passes_untouched_and_watching_goes_on():
    model = Net()
    with capturing(model) as calls:
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.ones(2, 5))
        torch.ones(2).exp()
    assert calls.one("exp").origin.module == ""
    assert calls.tally.capture_faults == 0


@pytest.mark.parametrize("broken", ["Take", "stored_bytes", "signature"])
def test_a_fault_of_ours_is_logged_once_and_counted(monkeypatch, caplog, broken):
    monkeypatch.setattr(recorder, broken, lambda *args: 1 / 0)
    x = torch.ones(2)
    with capturing() as calls:
        assert (x + x + x).tolist() == [3, 3]
    assert calls.tally.capture_faults == calls.tally.sent + calls.tally.dropped == 2
    assert caplog.text.count("a fault in msprobe_lite") == 1


def test_what_cannot_be_recorded_is_a_skip_with_the_reason(monkeypatch):
    sparse, large = torch.eye(3).to_sparse(), torch.ones(1000)
    monkeypatch.setattr(snapshots, "MAX_CALL_BYTES", 5000)
    with capturing() as calls:
        sparse * 2
        large + 1
    results = [check(call) for call in calls]
    assert [result.status for result in results] == [Status.SKIP, Status.SKIP]
    assert "sparse_coo" in results[0].message
    assert "exceed the limit" in results[1].message


def test_tensors_without_data_are_passed_over():
    with capturing() as calls:
        torch.ones(3, device="meta").exp()
        with torch._subclasses.FakeTensorMode():
            torch.ones(3).exp()
    assert calls == []
    assert calls.tally.passed_over["no data"] == 4
    assert calls.tally.capture_faults == 0


def test_a_tensor_whose_memory_was_freed_is_not_read():
    shard = torch.ones(1 << 20)
    shard.untyped_storage().resize_(0)
    with capturing() as calls:
        assert not torch.zeros_like(shard).any()
    assert "has been freed" in calls.one("zeros_like").unrecorded


@pytest.mark.parametrize("is_given", [False, True])
def test_gloos_threads_get_the_gil_before_ddp_joins_them(monkeypatch, is_given):
    events = []
    monkeypatch.setattr(teardown, "time", SimpleNamespace(sleep=lambda _: events.append("pause")))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model := nn.Linear(2, 2))
        wrapped.freed_with_the_reducer = part = torch.ones(1)
        weakref.finalize(part, events.append, "freed")
        with capturing(*[model] * is_given, everything=False):
            for _ in range(2):
                wrapped(torch.ones(2)).sum().backward()
        del wrapped, part
        gc.collect()
    finally:
        torch.distributed.destroy_process_group()
    assert events == ["pause", "freed"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("everything", [False, True])
def test_tracing_a_model_gives_the_same_graph_and_no_warning(everything):
    model, inputs = nn.Sequential(nn.Linear(3, 3), nn.ReLU()), torch.ones(2, 3)
    with capturing(model, everything=everything), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model(inputs).sum().backward()
        graph = torch.jit.trace(model, inputs).inlined_graph
    assert [node.kind() for node in graph.nodes() if "aten" in node.kind()] == ["aten::linear", "aten::relu"]
    assert not [each for each in caught if each.category is torch.jit.TracerWarning]

"""The phase, module and source line that a call is given."""

import inspect

import pytest
import torch
from helpers.calls import capturing
from torch import nn
from torch.utils.checkpoint import checkpoint

import msprobe_lite as msprobe

pytestmark = pytest.mark.all_torch_versions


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


def test_a_backward_that_creates_a_graph_is_not_a_recomputation():
    x = torch.randn(4, requires_grad=True)
    with capturing() as calls:
        (grad,) = torch.autograd.grad(x.sin().sum(), x, create_graph=True)
        grad.sum().backward()
    assert calls.one("cos").origin.phase == "backward"
    assert "recompute" not in {call.origin.phase for call in calls}


def test_optimizer_calls_name_the_module_of_their_parameter():
    model = Net()
    with capturing(model) as calls:
        model(torch.randn(5, 4)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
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


def test_composites_are_seen_as_their_kernels_under_inference_mode():
    model, x = Net().eval(), torch.randn(5, 4)
    with capturing(model) as calls, torch.inference_mode():
        model(x).to(torch.float16)
    assert [call.origin.module for call in calls.named("addmm")] == ["stem", "block.up", "block.down"]
    assert calls.named("native_layer_norm") and calls.named("_to_copy")
    assert calls.not_passing() == []


def test_ctrl_c_in_a_forward_leaves_no_module_running():
    class Interrupted(nn.Module):
        def forward(self, x):
            raise KeyboardInterrupt

    with capturing() as calls:
        with pytest.raises(KeyboardInterrupt):
            nn.Sequential(nn.Linear(3, 3), Interrupted())(torch.ones(2, 3))
        torch.ones(2).exp()
    assert calls.one("exp").origin.module == ""


def test_the_line_is_the_users_however_many_frames_of_ours_lie_between():
    exp = torch.exp
    for _ in range(3):
        exp = msprobe.watch(exp, reference=torch.exp)
    with capturing() as calls:
        _, line = exp(torch.tensor([1.0])), inspect.currentframe().f_lineno
    assert calls.one("exp").origin.source == f"{__file__}:{line}"

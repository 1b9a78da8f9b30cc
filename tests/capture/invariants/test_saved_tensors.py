"""A tensor that changes between being saved and being used is named. Healthy ways of reusing memory are not."""

import ctypes
import gc
import weakref

import pytest
import torch
from helpers.calls import capturing
from helpers.invariants import ONLY_INVARIANTS, assert_first_names, findings_of, fit, named, raw_write
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from msprobe_lite.records.invariants import Invariant


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class FusedLoss(torch.autograd.Function):
    """Stores its gradient in its input, as Liger's cross entropy does."""

    @staticmethod
    def forward(ctx, x, in_place):
        loss, gradient = x.square().mean(), x if in_place else torch.empty_like(x)
        raw_write(gradient, 2 * x / x.numel())
        ctx.save_for_backward(gradient.detach())
        return loss

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] * grad, None


def loss_overwrites_softmax(is_faulty, device):
    head = Apply(lambda x: FusedLoss.apply(x, is_faulty))
    return fit(named(proj=nn.Linear(16, 16), probs=nn.Softmax(-1), head=head), device=device)


def clamp_through_data(is_faulty, device):
    def gate(x):
        gates = x.sigmoid()
        if is_faulty:
            gates.data.clamp_(0.45, 0.55)
        return x * gates

    return fit(named(proj=nn.Linear(16, 16), gating=Apply(gate)), device=device)


def one_element_through_numpy(is_faulty, device):
    def mask(x):
        (x if is_faulty else x.clone()).detach().numpy()[3, 1001] = 0
        return x + 1

    return fit(named(proj=nn.Linear(16, 2048), squash=nn.Tanh(), masking=Apply(mask)))


def shared_workspace(is_faulty, device):
    workspace = torch.empty(8, 16, device=device)

    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            raw_write(workspace, x.sigmoid())
            ctx.save_for_backward(x, workspace if is_faulty else workspace.clone())
            return x * workspace

        @staticmethod
        def backward(ctx, grad):
            x, gate = ctx.saved_tensors
            return grad * gate * (1 + x * (1 - gate))

    swish = Swish.apply
    return fit(named(a=nn.Linear(16, 16), first=Apply(swish), b=nn.Linear(16, 16), second=Apply(swish)), device=device)


def attribute_of_ctx(is_faulty, device):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.operand = x
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * ctx.operand * grad

    def residual(x):
        branch = Square.apply(x)
        return x.add_(branch) if is_faulty else x + branch

    return fit(named(proj=nn.Linear(16, 16), block=Apply(residual)), device=device)


def kernel_overwrites_the_input_that_it_has_saved(is_faulty, device):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            output = x.data if is_faulty else torch.empty_like(x)
            raw_write(output, x**3)
            return output

        @staticmethod
        def backward(ctx, grad):
            return 3 * ctx.saved_tensors[0] ** 2 * grad

    return fit(named(proj=nn.Linear(16, 16), cube=Apply(Cube.apply)), device=device)


def weight_clipped_before_backward(is_faulty, device):
    model = named(proj=nn.Linear(16, 16), critic=nn.Linear(16, 4))

    def clip(step):
        if is_faulty and step >= 5:
            model.critic.weight.data.clamp_(-0.1, 0.1)

    return fit(model, 7, device=device, after_forward=clip)


def batch_buffer_refilled(is_faulty, device):
    """A loader writes the next batch through a pointer while the embedding still needs this one's indices."""
    model, tokens = named(table=nn.Embedding(50, 16), proj=nn.Linear(16, 4)), torch.arange(8)

    def prefetch(step):
        following = torch.randint(50, (8,))
        ctypes.memmove(tokens.data_ptr(), following.data_ptr(), 64)

    return fit(model, after_forward=prefetch, forward=lambda _: model(tokens if is_faulty else tokens.clone()))


def under_hooks(hooks, device):
    model = named(a=nn.Linear(16, 16), first=nn.Tanh(), b=nn.Linear(16, 16), second=nn.Tanh())

    def forward(x):
        with hooks():
            return model(x)

    return fit(model, device=device, forward=forward)


def offload_reuses_its_buffer(is_faulty, device):
    buffers = {}

    def offload(tensor):
        fresh = torch.empty(tensor.shape)
        return (buffers.setdefault(tensor.shape, fresh) if is_faulty else fresh).copy_(tensor.detach())

    return under_hooks(lambda: saved_tensors_hooks(offload, lambda kept: kept.to(device)), device)


def offload_keyed_by_shape(is_faulty, device):
    disk = {}

    def offload(tensor):
        key = str(tensor.shape) if is_faulty else len(disk)
        disk[key] = tensor.detach().clone()
        return key

    return under_hooks(lambda: saved_tensors_hooks(offload, disk.__getitem__), device)


def hook_hides_an_in_place_write(is_faulty, device):
    model = named(proj=nn.Linear(16, 16), squash=nn.Tanh(), relu=nn.ReLU(inplace=is_faulty))

    def forward(x):
        with saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept):
            return model(x)

    return fit(model, device=device, forward=forward)


def inside_a_reentrant_checkpoint(is_faulty, device):
    head = Apply(lambda x: FusedLoss.apply(x, is_faulty))
    model = named(proj=nn.Linear(16, 16), probs=nn.Softmax(-1), head=head)
    outer = named(block=Apply(lambda x: checkpoint(model, x, use_reentrant=True)))
    outer.block.inner = model
    return fit(outer, device=device)


FAULTS = {
    loss_overwrites_softmax: ("probs (Softmax)", "step 0", "SoftmaxBackward", "head (Apply)"),
    clamp_through_data: ("gating (Apply)", "SigmoidBackward", "written by clamp_", "test_saved_tensors.py:"),
    one_element_through_numpy: ("squash (Tanh)", "in a few elements", "NumPy in masking"),
    shared_workspace: ("first (Apply)", "Swish", "ctx.saved_tensors[1]", "second"),
    attribute_of_ctx: ("block (Apply)", "Square", "ctx.operand", "add_"),
    kernel_overwrites_the_input_that_it_has_saved: ("cube (Apply)", "Cube", "after it is saved"),
    weight_clipped_before_backward: ("critic (Linear)", "critic.weight", "step 5"),
    batch_buffer_refilled: ("table (Embedding)", "indices"),
    offload_reuses_its_buffer: ("saved-tensor hook", "offload_reuses_its_buffer", "staging buffer"),
    offload_keyed_by_shape: ("saved-tensor hook", "offload_keyed_by_shape"),
    hook_hides_an_in_place_write: ("squash (Tanh)", "in-place write"),
    inside_a_reentrant_checkpoint: ("block.inner.probs (Softmax)",),
}


@pytest.mark.all_torch_versions
@pytest.mark.parametrize("program", FAULTS, ids=lambda program: program.__name__)
def test_a_fault_is_named_and_its_twin_is_clean(program, device):
    assert_first_names(findings_of(program, True, device), Invariant.SAVED_TENSORS, *FAULTS[program])
    assert findings_of(program, False, device) == []


def batch_norm_called_twice(device):
    model = named(proj=nn.Linear(16, 16), norm=nn.BatchNorm1d(16))

    def forward(x):
        with saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept):
            hooked = model(x + 1)
        return model(x) + model(2 * x) + hooked

    return fit(model, device=device, forward=forward)


def backward_reuses_what_it_saved(device):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            raw_write(x, 2 * x * grad)
            return x.detach()

    return fit(named(proj=nn.Linear(16, 16), square=Apply(Square.apply)), device=device)


def input_marked_as_dirty(device):
    class Relu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.mark_dirty(x)
            return x.relu_()

        @staticmethod
        def backward(ctx, grad):
            return grad * (ctx.saved_tensors[0] > 0)

    return fit(named(proj=nn.Linear(16, 16), relu=Apply(Relu.apply)), device=device)


def scratch_space_and_accumulator(device):
    scratch, total, unused = (torch.zeros(8, 16, device=device) for _ in range(3))

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.scratch, ctx.total, ctx.unused = scratch.copy_(x), total, unused.copy_(x)
            return 2 * scratch

        @staticmethod
        def backward(ctx, grad):
            ctx.total.add_(grad)
            return 2 * ctx.scratch.copy_(grad)

    double = Apply(Double.apply)
    return fit(named(a=nn.Linear(16, 16), first=double, b=nn.Linear(16, 16), second=double), device=device)


def weight_freed_and_gathered_again(device):
    model = named(a=nn.Linear(16, 16), b=nn.Linear(16, 16)).to(device)
    weight = model.b.weight

    def forward(x):
        y, kept = model(x), weight.detach().clone()
        weight.untyped_storage().resize_(0)

        def gather(_):
            weight.untyped_storage().resize_(4 * kept.numel())
            weight.data.copy_(kept)

        y.register_hook(gather)
        return y

    return fit(model, device=device, forward=forward)


def output_deallocated(device):
    model = named(proj=nn.Linear(16, 16), squash=nn.Tanh()).to(device)
    for _ in range(2):
        output = model(torch.randn(8, 16, device=device))
        gradient, output.data = torch.ones_like(output), torch.empty(1, device=device)
        torch.autograd.Variable._execution_engine.run_backward((output,), (gradient,), False, False, (), True, True)
    return [model.proj.weight.grad]


def lazy_and_sparse_weights(device):
    model = named(table=nn.Embedding(9, 16, sparse=True), proj=nn.LazyLinear(4), norm=nn.LazyBatchNorm1d())
    return fit(model, device=device, forward=lambda _: model(torch.arange(8, device=device)))


def compressed(device):
    kept = []

    def quantize(tensor):
        scale = tensor.detach().abs().max() / 2
        kept.append(((tensor.detach() / scale).round().to(torch.int8), scale))
        return len(kept) - 1

    return [
        *under_hooks(lambda: saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float), device),
        *under_hooks(lambda: saved_tensors_hooks(lambda x: x.detach().half().float(), lambda x: x), device),
        *under_hooks(lambda: saved_tensors_hooks(quantize, lambda key: kept[key][0] * kept[key][1]), device),
        *under_hooks(save_on_cpu, device),
    ]


HEALTHY = [
    batch_norm_called_twice,
    backward_reuses_what_it_saved,
    input_marked_as_dirty,
    scratch_space_and_accumulator,
    weight_freed_and_gathered_again,
    output_deallocated,
    lazy_and_sparse_weights,
    compressed,
]


@pytest.mark.all_torch_versions
@pytest.mark.parametrize("program", HEALTHY, ids=lambda program: program.__name__)
def test_a_healthy_reuse_is_no_finding(program, device):
    assert findings_of(program, device) == []


@pytest.mark.parametrize("pattern", ["Invariant.saved_tensors", "saved_tensors", "gating"])
def test_exclude_turns_it_off(pattern):
    assert findings_of(clamp_through_data, True, "cpu", exclude=(pattern,)) == []


def test_torch_still_refuses_a_write_that_it_can_see():
    model = named(proj=nn.Linear(16, 16), squash=nn.Tanh(), relu=nn.ReLU(inplace=True))
    with capturing(include=ONLY_INVARIANTS) as calls, pytest.raises(RuntimeError, match="modified by an inplace"):
        fit(model)
    assert not calls


def test_a_graph_that_is_dropped_is_freed_at_once():
    model = named(proj=nn.Linear(16, 16), squash=nn.Tanh(), head=Apply(lambda x: FusedLoss.apply(x, False)))
    gc.disable()
    try:
        with capturing(include=ONLY_INVARIANTS):
            loss = model(torch.randn(8, 16))
            node = weakref.ref(loss.grad_fn)
            del loss
            assert node() is None
    finally:
        gc.enable()

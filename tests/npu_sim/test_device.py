"""The simulation itself: the calls that a mode sees, and its kernels beside stock torch and the references."""

import copy
import io
import itertools

import pytest
import torch
from helpers.calls import capturing
from helpers.npu import DEVICE, npu, randn, same_bits
from torch import nn
from torch.nn import functional

from msprobe_lite.testing import simulate_npu

pytestmark = pytest.mark.npu_sim


DTYPES = [torch.float32, torch.bfloat16, torch.float16]
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(DEVICE)


def names(calls):
    return [call.op.split(".")[1] for call in calls]


def judged(function, *inputs):
    """Forward and backward must pass. Returns the calls."""
    with capturing() as calls:
        result = function(*inputs)
        result = result if isinstance(result, torch.Tensor) else result[0]
        if result.requires_grad:
            result.backward(torch.randn_like(result))
    assert calls and calls.not_passing() == []
    return calls


def test_the_device_is_set_up_once_and_its_tensors_are_plain():
    layer = nn.Linear(2, 2).to(simulate_npu())
    assert (type(layer.weight), str(layer.weight.device)) == (nn.Parameter, "npu:0")
    with pytest.raises(RuntimeError, match="same device"):
        layer.bias + torch.ones(2)
    with pytest.raises(NotImplementedError, match="does not take `rotate`"):
        npu.npu_rotary_mul(*[layer.weight] * 3, rotate=layer.weight)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.index_select(1, torch.tensor([4, 0]).to(x.device)),
        lambda x: x[torch.tensor([[2], [0]]).to(x.device), [1, 3]],
        lambda x: x[x > 0],
        lambda x: x.amax(1) + x.sum(1, dtype=torch.float32),
        lambda x: x.mT.topk(2).indices,
        lambda x: torch.stack([torch.cat([x, x[:1]]).clone()] * 2),
        lambda x: torch.stack(torch._foreach_norm([x, x[1]])),
        lambda x: x.mT.to("cpu", non_blocking=True),
        lambda x: torch.add(x, 1, out=x.new_empty(0)),
        lambda x: x.clone()[1:, ::2].mul_(2)._base,
        lambda x: torch.where(x.long() & 1 == 0, x, 0.3) % 2,
        lambda x: torch.complex(x, x).conj() * 1j,
    ],
)
def test_an_aten_operator_gives_what_the_cpu_gives(function):
    x = torch.randn(3, 5) * 4
    assert same_bits([function(x.to(DEVICE))], [function(x)])


def test_a_copy_to_the_host_is_done_when_its_event_is():
    x, event = randn(4), torch.npu.Event()
    copied, expected = x.to("cpu", non_blocking=True), x.tolist()
    event.record(torch.npu.current_stream())
    x.zero_()
    event.synchronize()
    assert event.query() and copied.tolist() == expected


def test_tensors_can_be_saved_loaded_and_copied():
    plain, file = randn(20, 20), io.BytesIO()
    torch.save(plain, file)
    file.seek(0)
    copies, expected = [torch.load(file), copy.deepcopy(plain)], plain.cpu()
    plain.zero_()
    assert same_bits(copies, [expected] * 2) and {tensor.device for tensor in copies} == {DEVICE}


def test_the_device_has_a_generator_of_its_own():
    def drawn():
        torch.manual_seed(1)
        return [torch.randn(9, device=DEVICE), functional.dropout(torch.ones(200, device=DEVICE))]

    assert same_bits(drawn(), drawn())
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(1).get_state())


def test_autocast_and_a_torch_optimizer():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    with capturing() as calls:
        with torch.autocast("npu"):
            result = model(randn(4, 8))
        result[0, 0].backward()
        optimizer.step()
    assert (calls.one("addmm").result.dtype, result.dtype) == (torch.float16, torch.float32)
    assert "_foreach_addcdiv_" in names(calls)
    assert calls.not_passing() == []


@pytest.mark.parametrize(
    ("left", "right", "shapes"),
    [
        ((2, 3, 40), (40, 5), [(2, 3, 40), (40, 5)]),
        ((3, 40), (2, 40, 5), [(3, 40), (2, 40, 5)]),
        ((2, 1, 3, 40), (4, 40, 5), [(2, 4, 3, 40), (2, 4, 40, 5)]),
        ((1, 3, 40), (2, 40, 5), [(1, 3, 40), (2, 40, 5)]),
        ((40,), (40, 5), [(1, 40), (40, 5)]),
        ((40,), (2, 40, 5), [(40,), (2, 40, 5)]),
        ((2, 3, 40), (40,), [(2, 3, 40), (40,)]),
        ((40,), (40,), [(1, 40), (40,)]),
    ],
)
def test_matmul_is_whole_and_its_gradients_have_odd_shapes(left, right, shapes):
    calls = judged(torch.matmul, randn(*left, grad=True), randn(*right, grad=True))
    assert names(calls)[0] == "matmul"
    assert [grad.shape for grad in calls.one("matmul_backward").result] == shapes


@pytest.mark.parametrize("mask", [None, "causal", torch.bool, torch.float32])
def test_torch_attention_is_the_fused_one_and_agrees_with_the_cpus(mask):
    tensors = [torch.randn(2, heads, 21, 8, requires_grad=True) for heads in (4, 2, 2)]
    given = (torch.rand(21, 21) > 0.3).to(mask) if isinstance(mask, torch.dtype) else None

    def attend(device):
        inputs = [tensor.to(device) for tensor in tensors]
        options = {"attn_mask": None if given is None else given.to(device), "is_causal": mask == "causal"}
        result = functional.scaled_dot_product_attention(*inputs, **options, enable_gqa=True)
        return [result.cpu(), *torch.autograd.grad(result.square().sum(), tensors)]

    with capturing() as calls:
        got = attend(DEVICE)
    torch.testing.assert_close(got, attend("cpu"))
    fused = {"npu_fusion_attention_v3", "npu_fusion_attention_grad_v3"}
    assert ({"matmul", "_safe_softmax"} if mask == torch.float32 else fused) <= set(names(calls))
    if mask == "causal":
        arguments = calls.one("npu_fusion_attention_v3").arguments
        assert (arguments["atten_mask"].shape, arguments["sparse_mode"]) == ((2048, 2048), 2)


def test_attentions_backward_drops_the_weights_that_its_forward_dropped():
    query, value = randn(1, 2, 20, 20), torch.eye(20).repeat(1, 2, 1, 1).to(DEVICE).requires_grad_()
    weights = functional.scaled_dot_product_attention(query / 4, query, value, dropout_p=0.5)
    weights.backward(value.detach())
    assert 0.4 < (weights == 0).float().mean() < 0.6
    torch.testing.assert_close(value.grad.cpu(), weights.detach().mT.cpu())


LAYOUTS = {"BNSD": "2 N S 16", "BSND": "2 S N 16", "BSH": "2 S H", "SBH": "S 2 H", "TND": "T N 16"}


@pytest.mark.parametrize(
    ("layout", "sparse_mode", "dtype"),
    list(zip([*LAYOUTS, "TND", "BNSD"], [3, 4, 1, 2, 3, 4, 0], itertools.cycle(DTYPES[::-1]), strict=False)),
)
def test_attention_matches_its_reference(layout, sparse_mode, dtype):
    def new(heads, tokens):
        sizes = {"N": heads, "S": tokens, "H": heads * 16, "T": 2 * tokens}
        return randn(*(int(sizes.get(axis, axis)) for axis in LAYOUTS[layout].split()), dtype=dtype, grad=True)

    mask = TRIANGLE if sparse_mode > 1 else (torch.rand(2, 1, 19, 45) < 0.3).to(DEVICE)
    options = {"atten_mask": mask, "sparse_mode": sparse_mode, "scale": 0.25}
    options |= {"pre_tockens": 7, "next_tockens": 2} if sparse_mode == 4 else {}
    options |= {"actual_seq_qlen": [5, 5, 38], "actual_seq_kvlen": [40, 40, 90]} if layout == "TND" else {}
    options |= {"softmax_layout": "TND"} if (layout, sparse_mode) == ("TND", 4) else {}
    judged(lambda *inputs: npu.npu_fusion_attention(*inputs, 4, layout, **options), new(4, 19), new(2, 45), new(2, 45))


def adams(x, y):
    def state():
        return [x.detach().clone(), y.detach() / 8, y.detach().square() + 0.1]

    grad, largest = x.detach().flip(0), x.detach().abs()
    npu.npu_apply_adam(0.81, 0.998, 0.1, 0.9, 0.999, 1e-8, grad, False, True, out=state())
    return npu.npu_apply_adam_w(0.81, 0.998, 0.1, 0.1, 0.9, 0.999, 1e-8, grad, largest, True, True, out=state())


def cross_entropy(reduction):
    def loss(x, y):
        target = torch.tensor([3, -100, 0, 95] * 6).to(DEVICE)
        return npu.npu_cross_entropy_loss(x, target, y[0].detach().abs().float(), reduction)

    return loss


OTHERS = {
    "rms_norm over two axes": lambda x, y: npu.npu_rms_norm(x.view(4, 6, 96), y[:6].float()),
    "add_rms_norm": lambda x, y: npu.npu_add_rms_norm(x.detach(), y.detach(), y[0].detach()),
    "rotary with learnt tables": lambda x, y: npu.npu_rotary_mul(
        x.view(2, 6, 2, 96), y[:6].view(1, 6, 1, 96), y[6:12].view(1, 6, 1, 96), "interleave"
    ),
    "swiglu": lambda x, y: npu.npu_swiglu(x, 0),
    "fast_gelu": lambda x, y: npu.fast_gelu(x),
    "gelu": lambda x, y: npu.npu_gelu(x),
    "tanh gelu": lambda x, y: npu.npu_gelu(x, approximate="tanh"),
    "masked softmax": lambda x, y: npu.npu_scaled_masked_softmax(x[None, None], (y > 1)[None, None], 0.5),
    "linear": lambda x, y: npu.npu_linear(x, y, y[0, :24]),
    "grouped by sizes": lambda x, y: npu.npu_grouped_matmul(
        [x.detach()], [y.detach().view(3, 96, 8)], group_list=[5, 0, 19], group_list_type=1, group_type=0, split_item=2
    ),
    "grouped as lists": lambda x, y: npu.npu_grouped_matmul(
        [x.detach(), y.detach().mT], [y.detach().mT, x.detach()], group_type=-1
    ),
    "gating with ties": lambda x, y: npu.npu_moe_gating_top_k_softmax(x.detach().round(), y[:, 0] > 1, 4),
    "soft labels": lambda x, y: npu.npu_softmax_cross_entropy_with_logits(x, y.detach().softmax(-1)),
    "weighted mean": cross_entropy("mean"),
    "unreduced": cross_entropy("none"),
    "dropout": lambda x, y: npu._npu_dropout(x[:, :95], 0.3),
    "cast": lambda x, y: npu.npu_dtype_cast(x, 5),
    "amsgrad and nesterov": adams,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OTHERS)
def test_a_kernel_matches_its_reference(name, dtype):
    x, y = ((torch.randn(24, 96) * spread).to(dtype).to(DEVICE).requires_grad_() for spread in (3, 1))
    assert any(call.op.startswith("npu.") for call in judged(OTHERS[name], x, y))


def test_a_dropout_mask_is_packed():
    calls = judged(functional.dropout, randn(10, 13, grad=True))
    mask = calls.one("native_dropout").result[1]
    assert (mask.dtype, mask.shape) == (torch.uint8, (32,))


def test_histc_accepts_integers():
    assert torch.histc(torch.tensor([0, 2, 2], dtype=torch.int32).to(DEVICE), 3, 0, 2).tolist() == [1, 0, 2]


def test_moving_a_model_keeps_its_weights_tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = weight = model[0].weight
    model.to(DEVICE)
    assert model[0].weight is model[1].weight is weight and weight.device.type == "npu"

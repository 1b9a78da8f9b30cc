"""torch_npu's other training operators. Each kernel here is stock torch, its autograd, or a loop."""

from dataclasses import replace

import pytest
import torch
from references import answered, assert_runs_there, converted, expect, gradients, in_every_dtype, recorded, working
from support import tampered
from torch.nn import functional
from torch.optim.adamw import adamw

from msprobe_lite.compare.traps import trap_in
from msprobe_lite.records.result import Status

SEEDED = torch.Generator().manual_seed(0)
REDUCTIONS = ("none", "mean", "sum")
# The operator, its arguments, its kernel, and which results a device keeps in fp32.
CASES = []


def noise(*shape):
    return torch.randn(shape, generator=SEEDED, dtype=torch.float64)


def case(op, kernel, wide=(), **arguments):
    CASES.append(pytest.param(op if op.startswith("aten.") else f"npu.{op}", kernel, wide, arguments, id=op))


def pointwise(op, backward, function, grad_name, **settings):
    x = 3 * noise(6, 32)
    case(op, function, input=x, **settings)
    given = {grad_name: noise(*function(x, *settings.values()).shape), "input": x}
    case(backward, lambda grad, x, *rest: gradients(lambda x: function(x, *rest), grad, x)[0], **given, **settings)


for name in ("fast_gelu", "npu_fast_gelu"):
    pointwise(name, "npu_fast_gelu_backward", lambda x: functional.silu(1.702 * x) / 1.702, "grad")
pointwise("npu_mish", "npu_mish_backward", functional.mish, "grad")
for form in ("none", "tanh"):
    pointwise(
        "npu_gelu",
        "npu_gelu_backward",
        lambda x, way: functional.gelu(x, approximate=way),
        "grad_output",
        approximate=form,
    )


def swiglu(x, dim):
    gate = x.narrow(dim, 0, x.shape[dim] // 2)
    return gate * functional.glu(x.roll(x.shape[dim] // 2, dim), dim)


for dim in (-1, 0):
    pointwise("npu_swiglu", "npu_swiglu_backward", swiglu, "grad_output", dim=dim)


def rms_norm(x, gamma, eps=1e-6):
    axes = tuple(range(-gamma.dim(), 0))
    return [functional.rms_norm(x, gamma.shape, gamma, eps), 1 / (x.pow(2).mean(axes, keepdim=True) + eps).sqrt()]


def group_norm_silu(x, weight, bias, group, eps):
    out, *statistics = torch.native_group_norm(x, weight, bias, *x.shape, group, eps)
    return [functional.silu(out), *statistics]


def rms_norm_backward(dy, x, gamma, rstd):
    return gradients(lambda x, gamma: rms_norm(x, gamma)[0], dy, x, gamma)


# Any dtype holds these exactly, so `rstd` is that of the input as rounded.
X = (noise(3, 5, 16) * 16).round() / 16
for gamma in (noise(16), noise(5, 16)):
    case("npu_rms_norm", rms_norm, [1], input=X, gamma=gamma, epsilon=0.1)
    case(
        "npu_rms_norm_backward", rms_norm_backward, [1], dy=X.flip(0), input=X, gamma=gamma, rstd=rms_norm(X, gamma)[1]
    )
case("npu_rms_norm", rms_norm, [1], input=X / 512, gamma=noise(16))
case("npu_add_rms_norm", lambda a, b, gamma: [*rms_norm(a + b, gamma), a + b], [1], x1=X, x2=X.flip(1), gamma=noise(16))
case("npu_layer_norm_eval", functional.layer_norm, input=X, normalized_shape=[16], weight=noise(16), bias=noise(16))
case("npu_group_norm_silu", group_norm_silu, input=noise(2, 6, 9), weight=noise(6), bias=noise(6), group=3, eps=0.1)


def turning(mode, width=16):
    matrix = torch.zeros(width, width, dtype=torch.float64)
    for pair in range(width // 2):
        first, second = (pair, pair + width // 2) if mode == "half" else (2 * pair, 2 * pair + 1)
        matrix[first, second], matrix[second, first] = 1, -1
    return matrix


def tables(mode):
    angles = torch.arange(5.0).double()[None, :, None] * 0.5 ** torch.arange(8)
    angles = angles.repeat(1, 1, 2) if mode == "half" else angles.repeat_interleave(2, -1)
    return {"r1": angles.cos(), "r2": angles.sin()}


def rotary(x, cos, sin, mode="half", rotate=None):
    return x * cos + x @ (turning(mode).to(x) if rotate is None else rotate) * sin


def rotary_backward(grad, x, cos, sin, mode="half"):
    return gradients(lambda *inputs: rotary(*inputs, mode), grad, x, cos, sin)


case("npu_rotary_mul", rotary, input=X, **tables("half"))  # as before there were modes
case("npu_rotary_mul", rotary, input=X, **tables("half"), rotary_mode="half", rotate=turning("interleave"))
for mode in ("half", "interleave"):
    case("npu_rotary_mul", rotary, input=X, **tables(mode), rotary_mode=mode)
    case("npu_rotary_mul_backward", rotary_backward, grad=X.flip(0), input=X, **tables(mode), rotary_mode=mode)


def masked_softmax(x, mask, scale, fixed=False):
    return functional.softmax(torch.where(mask, -10000, x * scale), -1)


def masked_softmax_backward(grad, y, mask, scale, fixed):
    return torch._softmax_backward_data(grad, y, -1, y.dtype) * scale * ~mask


HIDDEN = torch.ones(5, 16, dtype=torch.bool).triu(2).index_fill(0, torch.tensor([4]), True)
case("npu_scaled_masked_softmax", masked_softmax, x=X, mask=HIDDEN, scale=0.7)
SOFTMAXED = {"y": masked_softmax(X, HIDDEN, 0.7), "mask": HIDDEN, "scale": 0.7, "fixed_triu_mask": False}
case("npu_scaled_masked_softmax_backward", masked_softmax_backward, y_grad=X.flip(0), **SOFTMAXED)


def gate(x, finished, k, later_first=False):
    experts, rows = x.shape[-1], x[..., 0].numel()
    weights, ids = (x.flip(-1) if later_first else x).softmax(-1).sort(stable=True, dim=-1, descending=True)
    ids = (experts - 1 - ids if later_first else ids)[..., :k]
    ids = ids if finished is None else ids.masked_fill(finished[..., None], experts)
    places = torch.tensor([[j * rows + i for j in range(k)] for i in range(rows)]).view(ids.shape)
    return [weights[..., :k], ids.int(), places.int()]


case("npu_moe_gating_top_k_softmax", gate, x=X[0], finished=None, k=3)
case("npu_moe_gating_top_k_softmax", gate, x=X.round(), finished=X[..., 0] > 0, k=4)
case("npu_moe_gating_top_k_softmax", lambda *given: gate(*given, later_first=True), x=X.round(), finished=None, k=4)

LOGITS, LABELS = X.flatten(0, 1)[:6], torch.tensor([0.5, 0.25, 0.25] + [0] * 13).double().expand(6, -1)
TARGET, WEIGHT = torch.tensor([3, 0, 2, 15, 2, 7]), noise(16).abs()


def soft_loss(x, labels):
    return functional.cross_entropy(x, labels, reduction="none")


def hard_loss(x, target, weight, reduction, ignored, smoothing=0.0):
    log_prob = x.log_softmax(-1)
    shares = (1 - smoothing) * functional.one_hot(target, 16).to(x) + smoothing / 16
    counted = (target != ignored).to(x)
    losses = -(shares * weight * log_prob).sum(-1) * counted
    total = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (weight[target] * counted).sum()}[reduction]
    return [total.view(-1), log_prob, x.new_empty(0), x.new_empty(0)]


def hard_loss_backward(grad, log_prob, target, weight, reduction, ignored):
    settings = {"reduction": reduction, "ignore_index": ignored}
    return gradients(lambda x: functional.cross_entropy(x, target, weight, **settings).view(-1), grad, log_prob)[0]


case("npu_softmax_cross_entropy_with_logits", soft_loss, input=LOGITS, labels=LABELS)
case(
    "npu_softmax_cross_entropy_with_logits_backward",
    lambda grad, x, labels: gradients(lambda x: soft_loss(x, labels), grad, x)[0],
    grad=noise(6),
    input=LOGITS,
    labels=LABELS,
)
for reduction in REDUCTIONS:
    loss = {"target": TARGET, "weight": WEIGHT, "reduction": reduction, "ignore_index": 2}
    case("npu_cross_entropy_loss", hard_loss, input=LOGITS, **loss, label_smoothing=0.1 * (reduction != "sum"))
    saved = {"grad_loss": noise(6 if reduction == "none" else 1), "log_prob": LOGITS.log_softmax(-1)}
    case("npu_cross_entropy_loss_backward", hard_loss_backward, **saved, **loss)

case("npu_linear", functional.linear, input=noise(6, 16), weight=noise(5, 16), bias=noise(5))
MATRICES = {"grad": noise(6, 5), "input": noise(6, 16), "weight": noise(5, 16)}
case("npu_linear_backward", lambda grad, *factors: gradients(functional.linear, grad, *factors), **MATRICES)
BATCHES = {"grad": noise(3, 5, 4), "self": X, "other": noise(16, 4), "mask": [True, True]}
case("aten.matmul_backward", lambda grad, a, b, _: gradients(torch.matmul, grad, a, b), **BATCHES)

ROWS, EXPERTS, BIASES, OWNERS = noise(7, 8), noise(3, 8, 5), noise(3, 5), [0, 0, 2, 2, 2, 2, 2]


def by_rows(x, weight, bias, *_):
    matrices, biases = (given[0] if len(given) == 1 else given for given in (weight, bias))
    return [torch.stack([row @ matrices[n] + biases[n] for row, n in zip(x[0], OWNERS, strict=True)])]


def by_inner_axis(x, weight, *_):
    return [torch.stack([(x[0] * (torch.tensor(OWNERS) == n)) @ weight[0] for n in range(3)])]


def paired(x, weight, *_):
    return [left @ right for left, right in zip(x, weight, strict=True)]


GMM, STACKED = "npu_grouped_matmul", {"x": [ROWS], "weight": [EXPERTS], "bias": [BIASES]}
for kind, groups in enumerate([[2, 2, 7], [2, 0, 5], [[0, 2], [2, 5], [1, 0]]]):
    case(GMM, by_rows, **STACKED, group_list=torch.tensor(groups), split_item=3, group_type=0, group_list_type=kind)
LISTED = {"x": [ROWS], "weight": list(EXPERTS), "bias": list(BIASES), "group_list": [2, 2, 7]}
case(f"{GMM}.List", by_rows, **LISTED, split_item=2, group_type=-1)
case(f"{GMM}.List", lambda *given: by_rows(*given)[0].split([2, 0, 5]), **LISTED, split_item=1)
INNER = {"x": [ROWS.T], "weight": [noise(7, 5)], "group_list": torch.tensor([2, 2, 7])}
case(GMM, by_inner_axis, **INNER, split_item=3, group_type=2)
case(GMM, paired, x=[ROWS, X], weight=[noise(8, 3), noise(16, 2)], group_type=-1)
case(GMM, lambda *given: [torch.cat(paired(*given))], x=[ROWS, ROWS[:2]], weight=list(EXPERTS[:2]), split_item=2)

TURNED = {"perm": [1, 2, 0], "shape": [80, 3], "transpose_first": True}
case("npu_confusion_transpose", lambda x, *_: x.flatten(1).T, input=X, **TURNED)
TURNED_BACK = {"grad": noise(80, 3), "perm": [1, 2, 0], "shape": [3, 5, 16], "transpose_first": False}
case("npu_confusion_transpose_backward", lambda grad, *_: grad.T.reshape(3, 5, 16), **TURNED_BACK)
case("npu_sort_v2", lambda x, *_: x.topk(16).values, input=X, dim=-1, descending=True)
for name in ("npu_format_cast", "_npu_format_cast"):
    case(name, lambda x, _: x.clone(), input=X, acl_format=29)


def packed(keep):
    bits = functional.pad(keep.flatten(), (0, -keep.numel() % 128)).view(-1, 8).tolist()
    return torch.tensor([sum(bit << place for place, bit in enumerate(byte)) for byte in bits], dtype=torch.uint8)


KEEP = noise(3, 5, 16) > -0.6
case("npu_dropout_backward", lambda g, *_: g * KEEP / 0.75, grad_output=X, mask=packed(KEEP), p=0.25)
case("aten.native_dropout_backward", lambda g, *_: g * KEEP * 1.25, grad_output=X, mask=packed(KEEP), scale=1.25)
case("_npu_dropout", lambda x, _: [x.clone(), packed(x == x)], input=X, p=0.0)


def derivative(op, function, inputs, settings, grad_name="grad_output", of=0):
    """A backward operator that takes the gradient, and then the forward's arguments."""

    def kernel(grad, *given):
        return gradients(lambda x: function(*given[:of], x, *given[of + 1 :]), grad, given[of])[0]

    grad = noise(*function(*inputs.values(), *settings.values()).shape)
    case(op, kernel, **{grad_name: grad}, **inputs, **settings)


aten = torch.ops.aten
for dim in (None, 1, -1):
    derivative(
        "repeat_interleave_backward_int", torch.repeat_interleave, {"input": X}, {"repeats": 3, "dim": dim}, "grad"
    )
for repeats in ([2], [1, 0, 3]):
    repeating = {"repeats": torch.tensor(repeats), "dim": 0}
    derivative("repeat_interleave_backward_tensor", torch.repeat_interleave, {"input": X}, repeating, "grad")
INDEX = torch.randint(5, (3, 9, 16), generator=SEEDED)
GATHERED = {"grad": noise(3, 9, 16), "self_size": [3, 5, 16], "dim": 1, "index": INDEX, "sparse_grad": False}
case("npu_gather_backward", lambda g, *_: gradients(lambda x: x.gather(1, INDEX), g, X.to(g))[0], **GATHERED)
derivative("npu_renorm_backward", torch.renorm, {"input": X}, {"p": 2, "dim": 1, "maxnorm": 6.5}, "grad")
PAIR = {"input": X, "target": noise(3, 5, 16).sigmoid()}
for reduction in range(3):
    weights = {"weight_opt": WEIGHT, "pos_weight_opt": WEIGHT.flip(0) if reduction else None, "reduction": reduction}
    derivative("npu_binary_cross_entropy_with_logits_backward", aten.binary_cross_entropy_with_logits, PAIR, weights)
    derivative("l1_loss_backward", aten.l1_loss, PAIR, {"reduction": reduction})
    for of, name in enumerate(["kl_div_backward", "kl_div_target_backward"]):
        divergence = {"reduction": reduction, "log_target": reduction == 2}
        derivative(name, lambda x, y, how, log: torch.kl_div(x, y, how, log_target=log), PAIR, divergence, of=of)


def run(op, kernel, wide, arguments, dtype):
    """As a device does: arithmetic in fp32, and one rounding."""
    given = converted(arguments, dtype)
    if "rstd" in given:
        given["rstd"] = arguments["rstd"].to(working(dtype))
    result = kernel(*converted(given, working(dtype)).values())
    if torch.is_tensor(result):
        result = result.to(dtype)
    else:
        result = [each if position in wide else converted(each, dtype) for position, each in enumerate(result)]
    if op == "npu.npu_rotary_mul_backward":
        given["r1"].requires_grad_()
    return given, result


every_case = pytest.mark.parametrize(("op", "kernel", "wide", "arguments"), CASES)


@in_every_dtype
@every_case
def test_a_right_kernel_passes(op, kernel, wide, arguments, dtype, device):
    given, result = run(op, kernel, wide, arguments, dtype)
    expect(Status.PASS, answered(op, result, **given), device)
    assert_runs_there(op, given, result, device, dtype)


@every_case
def test_each_wrong_output_is_an_error_and_a_strange_argument_a_skip(op, kernel, wide, arguments, device):
    given, result = run(op, kernel, wide, arguments, torch.bfloat16)
    call = answered(op, result, **given)
    for position, each in enumerate([result] if torch.is_tensor(result) else result):
        if each.numel() and each.dtype != torch.uint8:
            wrong = tampered(call, lambda values: values * 1.25 if values.is_floating_point() else values + 1, position)
            expect(Status.ERROR, wrong, device)
    expect(Status.SKIP, replace(call, arguments=call.arguments | {"novelty": 2}), device, "`novelty`")


def call_of(name, dtype=torch.bfloat16, **changes):
    op, kernel, wide, arguments = next(each.values for each in CASES if each.id == name)
    given, result = run(op, kernel, wide, arguments, dtype)
    return answered(op, result, **given | changes)


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("npu_rotary_mul", "rotary_mode", "quarter"),
        ("npu_scaled_masked_softmax", "fixed_triu_mask", True),
        ("npu_cross_entropy_loss", "return_zloss", True),
        ("npu_cross_entropy_loss_backward", "label_smoothing", 0.1),
        (GMM, "act_type", 1),
        (GMM, "group_type", 1),
        (GMM, "scale", [torch.ones(3, 5)]),
        (GMM, "weight", [EXPERTS.int()]),
        ("npu_format_cast", "customize_dtype", 1),
        ("npu_gather_backward", "sparse_grad", True),
    ],
)
def test_a_value_that_is_not_modelled_is_a_skip_that_names_it(op, name, value, device):
    expect(Status.SKIP, call_of(op, **{name: value}), device, f"`{name}`")


def test_rows_after_the_last_group_may_hold_anything(device):
    call = call_of(GMM, group_list=torch.tensor([2, 2, 6]))
    expect(Status.PASS, tampered(call, lambda values: values.index_fill(0, torch.tensor([6]), torch.nan)), device)


def test_an_fp32_gamma_may_scale_a_16_bit_input(device):
    out, rstd = rms_norm(X.float(), gamma := torch.randn(16))
    expect(Status.PASS, answered("npu.npu_rms_norm", [out.bfloat16(), rstd], input=X.bfloat16(), gamma=gamma), device)


def test_rotary_tables_may_be_cast_to_the_inputs_dtype_first(device):
    given = converted(tables("half"), torch.float32)
    out = rotary(X.float(), *(table.bfloat16().float() for table in given.values())).bfloat16()
    expect(Status.PASS, answered("npu.npu_rotary_mul", out, input=X.bfloat16(), **given), device)


def test_the_gradients_of_rotary_tables_count_only_when_asked_for(device):
    call = call_of("npu_rotary_mul_backward", **converted(tables("half"), torch.bfloat16))
    expect(Status.PASS, tampered(call, lambda values: values * torch.nan, 1), device)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (dict(zip(("r1", "r2"), reversed(tables("half").values()), strict=True)), "looks like the sine"),
        (tables("interleave"), "laid out for `rotary_mode` = 'interleave'"),
        (tables("half") | {"rotary_mode": "interleave"}, "laid out for `rotary_mode` = 'half'"),
        (tables("half") | {"rotary_mode": "half", "rotate": turning("interleave")}, "gradient will be wrong"),
    ],
)
def test_rotary_traps(given, words, device):
    call = answered("npu.npu_rotary_mul", rotary(X, *given.values()), input=X.clone().requires_grad_(), **given)
    expect(Status.WARNING, call, device, words)


@pytest.mark.parametrize(
    "given",
    [
        {name: table[:, :1] for name, table in tables("interleave").items()},
        {"r1": noise(1, 5, 16), "r2": noise(1, 5, 16)},
        tables("half") | {"rotate": turning("half")},
    ],
    ids=["position 0", "learnt tables", "the mode's own matrix"],
)
def test_unusual_rotary_calls_trip_no_trap(given):
    assert not trap_in(answered("npu.npu_rotary_mul", X, input=X.clone().requires_grad_(), **given))


def test_an_inverted_softmax_mask_is_a_trap(device):
    given = {"x": noise(6, 6), "mask": torch.ones(6, 6, dtype=torch.bool).tril(), "scale": 0.5}
    call = answered("npu.npu_scaled_masked_softmax", masked_softmax(*given.values()), **given)
    expect(Status.WARNING, call, device, "`mask` hides each token from itself")


@pytest.mark.parametrize(
    ("logits", "ids", "status", "words"),
    [
        ([3, 1, 1, 0], [0, 2], Status.PASS, ""),
        ([3, 3, 1, 0], [1, 1], Status.ERROR, ""),
        ([3, 1, 1, 0], [0, 3], Status.ERROR, ""),
        ([3, 1, 0, 1], [0, 4], Status.ERROR, ""),
        ([0, -200, -300, -400], [0, 3], Status.PASS, ""),
        ([3, 0.001, 0.002, -1], [0, 1], Status.PASS, "ranked by their weights in bfloat16"),
    ],
)
def test_experts_may_swap_only_if_their_weights_tie(logits, ids, status, words, device):
    x = torch.tensor([logits], dtype=torch.bfloat16)
    weights, _, places = gate(x.float(), None, 2)
    result = [weights.bfloat16(), torch.tensor([ids], dtype=torch.int32), places]
    expect(status, answered("npu.npu_moe_gating_top_k_softmax", result, x=x, k=2), device, words)


@in_every_dtype
@pytest.mark.parametrize("op", ["npu._npu_dropout", "aten.native_dropout"])
def test_dropout_with_a_packed_mask(op, dtype, device):
    x, keep = torch.randn(50, 101).to(dtype), torch.rand(50, 101) < 0.75
    given = {"input": x, "p": 0.25} | ({"train": True} if op.startswith("aten") else {})

    def dropped(keep, mask, scale=1 / 0.75):
        return answered(op, [(x.double() * keep * scale).to(dtype), packed(mask)], **given)

    expect(Status.PASS, dropped(keep, keep), device)
    for call in (dropped(~keep, ~keep), dropped(keep, keep.roll(1)), dropped(keep, keep, 1)):
        expect(Status.ERROR, call, device)


@in_every_dtype
@pytest.mark.parametrize(
    ("op", "given"),
    [
        ("npu_dtype_cast", {"dtype": 15}),
        ("npu_dtype_cast", {"dtype": torch.bfloat16}),  # as older releases name it
        ("_npu_dtype_cast", {"dtype": torch.bfloat16}),
        ("npu_dtype_cast_backward", {"dtype": torch.bfloat16, "grad_dtype": 6}),
        ("_npu_dtype_cast_backward", {"dtype": torch.bfloat16}),
    ],
)
def test_casts(op, given, dtype, device):
    x = torch.randn(99).to(dtype)
    given = {"grad" if op.endswith("backward") else "input": x} | given
    expect(Status.PASS, answered(f"npu.{op}", x.bfloat16(), **given), device)
    expect(Status.ERROR, answered(f"npu.{op}", x.half(), **given), device, "dtype")
    expect(Status.ERROR, answered(f"npu.{op}", x.bfloat16() * 1.01, **given), device)


def test_a_cast_to_a_dtype_of_the_npus_own_is_a_skip(device):
    expect(Status.SKIP, answered("npu.npu_dtype_cast", X.byte(), input=X, dtype=290), device, "`dtype`")
    given = {"grad": X.byte(), "dtype": torch.float32, "grad_dtype": 290}
    expect(Status.SKIP, answered("npu.npu_dtype_cast_backward", X.float(), **given), device, "`grad_dtype`")


@pytest.mark.parametrize(
    ("op", "kernel", "given"),
    [
        ("npu_format_cast_.default", lambda x, src: x.copy_(src), {"input": X * 0, "src": X}),
        ("npu_format_cast_.acl_format", lambda x, _: x, {"input": X, "acl_format": 29}),
        ("npu_format_cast.Tensor", lambda x, _: x.clone(), {"input": X, "dst": X * 0}),
        ("npu_sort_v2.out", lambda x, out: out.copy_(x.sort().values), {"input": X, "out": X * 0}),
    ],
)
def test_the_overloads_that_write(op, kernel, given, device):
    call = recorded(f"npu.{op}", kernel, **converted(given, torch.float16))
    expect(Status.PASS, call, device)
    expect(Status.ERROR, tampered(call, lambda values: values.flip(0)), device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_gradients_of_fourier_transforms(dtype, device):
    x, window = torch.randn(3, 21, dtype=dtype), torch.hann_window(8, dtype=dtype)
    spectrum, axes = torch.fft.rfft2(x), {"dim": [0, 1], "normalization": 1}

    def stft(signal):
        return torch.stft(signal, 8, 2, window=window, center=False, return_complex=True)

    framing = {"input": x, "n_fft": 8, "hop_length": 2, "window": window}
    for op, function, point, given in [
        ("fft_r2c", lambda x: torch.fft.rfft2(x, norm="ortho"), x, axes | {"onesided": True, "last_dim_size": 21}),
        ("fft_c2r", lambda x: torch.fft.irfft2(x, (3, 21), norm="ortho"), spectrum, axes),
        ("stft", stft, x, framing),
        ("stft", lambda x: torch.view_as_real(stft(x)), x, framing),
    ]:
        grad = torch.randn_like(function(point))
        given = {"grad_output" if op == "stft" else "grad": grad} | given
        call = answered(f"npu.{op}_backward", gradients(function, grad, point)[0], **given)
        expect(Status.PASS, call, device)
        expect(Status.ERROR, tampered(call, lambda values: values * 1.01), device)


def adam_w(dtype, amsgrad=False, maximize=False, keeps="max_grad_norm", step_taken=3):
    """A step of torch's own AdamW."""

    def kernel(_power1, _power2, lr, decay, beta1, beta2, eps, grad, largest, _amsgrad, _maximize, out):
        grad, new_largest, weight, mean, square = converted([grad, largest, *out], working(dtype))
        settings = {"beta1": beta1, "beta2": beta2, "lr": lr, "weight_decay": decay, "eps": eps, "maximize": maximize}
        steps = [torch.tensor(step_taken - 1.0)]
        adamw([weight], [grad], [mean], [square], [new_largest], steps, amsgrad=amsgrad, **settings)
        if keeps == "max_grad_norm":
            largest.copy_(new_largest)
        news = (weight, mean, new_largest if keeps == "v" else square)
        return [old.copy_(new) for old, new in zip(out, news, strict=True)]

    given = {"beta1_power": 0.9**2, "beta2_power": 0.99**2, "lr": 0.1, "weight_decay": 0.1, "beta1": 0.9, "beta2": 0.99}
    given |= {"epsilon": 0.01, "grad": torch.randn(400), "max_grad_norm": torch.rand(400), "amsgrad": amsgrad}
    given |= {"maximize": maximize, "out": [torch.randn(400) / 8, torch.randn(400), torch.rand(400)]}
    return "npu.npu_apply_adam_w.out", kernel, converted(given, dtype)


def adam(dtype, nesterov=False, step_taken=3):
    """Torch's Adam, whose epsilon differs by the root of the second correction."""

    def kernel(power1, power2, lr, beta1, beta2, eps, grad, _, nesterov, out):
        grad, weight, mean, square = converted([grad, *out], working(dtype))
        settings = {"beta1": beta1, "beta2": beta2, "lr": lr, "eps": eps / (1 - power2) ** 0.5, "weight_decay": 0}
        before, steps = weight.clone(), [torch.tensor(step_taken - 1.0)]
        adamw([weight], [grad], [mean], [square], [], steps, amsgrad=False, maximize=False, **settings)
        if nesterov:
            weight = before + (weight - before) * torch.lerp(grad, mean, beta1) / mean
        return [old.copy_(new) for old, new in zip(out, (weight, mean, square), strict=True)]

    given = {"beta1_power": 0.9**3, "beta2_power": 0.99**3, "lr": 0.1, "beta1": 0.9, "beta2": 0.99, "epsilon": 0.01}
    given |= {"grad": torch.randn(400) / 4, "use_locking": False, "use_nesterov": nesterov}
    given |= {"out": [torch.randn(400) / 8, torch.rand(400) + 1, torch.rand(400)]}
    return "npu.npu_apply_adam.out", kernel, converted(given, dtype)


@in_every_dtype
@pytest.mark.parametrize(
    ("step", "settings", "words"),
    [
        (adam_w, {}, ""),
        (adam_w, {"maximize": True}, ""),
        (adam_w, {"amsgrad": True}, "the maximum is stored in `max_grad_norm`"),
        (adam_w, {"amsgrad": True, "keeps": "nowhere"}, "the maximum is not stored"),
        (adam_w, {"amsgrad": True, "keeps": "v"}, "the maximum is stored in v"),
        (adam, {}, ""),
        (adam, {"nesterov": True}, ""),
    ],
)
def test_both_adams(step, settings, words, dtype, device):
    op, kernel, given = step(dtype, **settings)
    before = converted(given)
    expect(Status.PASS, recorded(op, kernel, **given), device, words)
    assert_runs_there(op, before, given["out"][:2], device, dtype)
    op, kernel, given = step(dtype, **settings, step_taken=2)
    expect(Status.ERROR, recorded(op, kernel, **given), device)


def test_amsgrad_left_out_is_an_error_under_every_reading(device):
    op, kernel, given = adam_w(torch.float32)
    expect(Status.ERROR, recorded(op, kernel, **given | {"amsgrad": True}), device)

"""The verdict on a Python function's call, as mindstudio-probe's clients send it."""

import pytest
import torch
import torch.nn.functional as F
from helpers.upstream import check_dumped, check_sent
from torch.utils._pytree import tree_leaves

from msprobe_lite.records.result import Status


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def rms_norm(x, gamma, epsilon):
    rstd = (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma, rstd


X, HALF = randn(6, 16), randn(6, 16, dtype=torch.bfloat16)
CALLS = {
    "Functional.linear": (F.linear, (randn(2, 6, 16), randn(5, 16), randn(5)), {}),
    "Functional.linear of a vector": (F.linear, (randn(16), randn(5, 16), randn(5)), {}),
    "Torch.stft": (torch.stft, (randn(40), 8), {"window": torch.ones(8), "return_complex": True}),
    "Functional.conv2d": (F.conv2d, (randn(1, 2, 6, 6), randn(3, 2, 3, 3)), {"padding": 1}),
    "Functional.cross_entropy": (F.cross_entropy, (X, torch.arange(6)), {"label_smoothing": 0.1}),
    "Functional.layer_norm": (F.layer_norm, (HALF, (16,)), {}),
    "Functional.normalize": (F.normalize, (HALF,), {}),
    "Functional.scaled_dot_product_attention": (F.scaled_dot_product_attention, (randn(1, 2, 8, 4),) * 3, {}),
    "Tensor.__getitem__": (torch.Tensor.__getitem__, (X, (slice(1, 4), torch.tensor([0, 3]))), {}),
    "Tensor.__rsub__": (torch.Tensor.__rsub__, (X, 2), {}),
    "Tensor.to": (torch.Tensor.to, (X, torch.float16), {}),
    "Torch.cat": (torch.cat, ([X, X],), {"dim": 1}),
    "Torch.topk": (torch.topk, (X, 3), {}),
    "Torch.vector_norm": (torch.linalg.vector_norm, (X,), {"dim": 1}),
    "Aten.mul": (torch.mul, (X, 0.5), {}),
    "Aten.silu_backward": (torch.ops.aten.silu_backward, (HALF, HALF + 1), {}),
    "NPU.npu_rms_norm": (rms_norm, (X, randn(16), 1e-5), {}),
}


@pytest.mark.parametrize("api", CALLS)
def test_a_correct_result_passes_and_one_wrong_element_is_blamed(api):
    function, args, kwargs = CALLS[api]
    first, *rest = tree_leaves(function(*args, **kwargs))
    wrong = first.contiguous().clone()
    wrong.view(-1)[-1] += first.abs().max()
    verdicts = [check_sent(api.split()[0], args, kwargs, (each, *rest) if rest else each) for each in (first, wrong)]
    assert [verdict.status for verdict in verdicts] == [Status.PASS, Status.ERROR], verdicts[0].message


@pytest.mark.parametrize("shape", [(), (6, 16)])
def test_a_backward_is_checked_without_the_cpus_scratch_buffer(shape):
    grad, x = randn(*shape) + 1, randn(*shape)
    right, args = grad * (-x).sigmoid(), (grad, x, torch.empty(0))
    statuses = [check_sent("Aten.log_sigmoid_backward", args, {}, each).status for each in (right, right * 1.01)]
    assert statuses == [Status.PASS, Status.ERROR]


def test_statistics_that_only_some_devices_return_in_eval_are_ignored():
    args = (X, None, None, randn(16), randn(16).abs() + 1, False, 0.1, 1e-5)
    right, statistics = torch.native_batch_norm(*args)[0], (args[3], args[4].rsqrt())
    verdicts = [check_sent("Torch.native_batch_norm", args, {}, (each, *statistics)) for each in (right, right * 1.01)]
    assert [verdict.status for verdict in verdicts] == [Status.PASS, Status.ERROR]


@pytest.mark.slow
def test_a_gradient_that_cancels_for_any_input_may_round_differently():
    """Over two elements a norm has no gradient but for its epsilon. This is the order in which a GPU sums it."""
    for seed in range(40):
        generator = torch.Generator().manual_seed(seed)
        x, grad = (scale * torch.randn(1, 2, generator=generator) for scale in (5, 1))
        centred, rstd = x - x.mean(), (x.var(unbiased=False) + 1e-5).rsqrt()
        right = (2 * grad - centred * rstd * (grad * centred * rstd).sum() - grad.sum()) * (rstd / 2)
        dumped = ("Functional.layer_norm", (x.requires_grad_(), (2,)), {}, [grad])
        verdicts = [check_dumped(*dumped, [each]) for each in (right, right + 1e-3 * grad * rstd)]
        assert [verdict.status for verdict in verdicts] == [Status.PASS, Status.ERROR], seed


@pytest.mark.parametrize(("of_vectors", "due"), [(True, Status.SKIP), (False, Status.ERROR)])
def test_a_gradient_that_depends_on_the_signs_of_singular_vectors_is_not_blamed(of_vectors, due):
    x = randn(4, 4).requires_grad_()
    u, values, _ = torch.linalg.svd(x)
    given = [randn(4, 4) * of_vectors, torch.ones(4), None]
    (flipped,) = torch.autograd.grad([-u, values], x, given[:2])
    got = flipped if of_vectors else flipped * 1.01
    assert check_dumped("Torch.linalg_svd", (x,), {}, given, [got]).status is due


def test_autocast_is_inferred_from_the_result():
    weight = randn(5, 16)
    with torch.autocast("cpu", torch.bfloat16):
        result = F.linear(X, weight)
    statuses = [check_sent("Functional.linear", (X, weight), {}, each).status for each in (result, result * 1.05)]
    assert statuses == [Status.PASS, Status.ERROR]


@pytest.mark.parametrize(
    ("api", "args", "kwargs", "words"),
    [
        ("Functional.relu", (X.relu(),), {"inplace": True}, "in place"),
        ("Tensor.__iadd__", (X, X), {}, "in place"),
        ("Torch.add", (X, X), {"out": X}, "in place"),
        ("Functional.dropout", (X, 0.5), {}, "random"),
        ("Torch.empty_like", (X,), {}, "unwritten"),
        ("Torch.exp", (X, X, X), {}, "cannot replay it"),
        ("NPU.npu_unheard_of", (X,), {}, "no reference"),
        ("Distributed.all_reduce", (X,), {}, "collective"),
    ],
)
def test_what_cannot_be_checked_says_why(api, args, kwargs, words):
    verdict = check_sent(api, args, kwargs, X)
    assert verdict.status is Status.SKIP and words in verdict.message


@pytest.mark.parametrize("api", ["Torch.save", "Torch.from_file", "Aten.from_file", "Aten._print", "Tensor.__class__"])
def test_a_name_outside_the_table_is_never_called(api, tmp_path, capfd):
    path = str(tmp_path / "file")
    verdict = check_sent(api, (X, path) if api == "Torch.save" else (path, True, 4), {}, X)
    assert verdict.status is Status.SKIP and "no function of that name that only computes" in verdict.message
    assert not list(tmp_path.iterdir()) and not capfd.readouterr().out

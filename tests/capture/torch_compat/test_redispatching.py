"""An operator runs under our mode as it does without one."""

import functools

import pytest
import torch
from helpers.calls import capturing
from torch import nn

from msprobe_lite.compare.checking import check

pytestmark = pytest.mark.all_torch_versions

LIBRARY = torch.library.Library("redispatching", "DEF")
LIBRARY.define("double_(Tensor(a!) x) -> ()")
LIBRARY.impl("double_", lambda x: x.mul_(2) is None or None, "CPU")
LIBRARY.define("square(Tensor x) -> Tensor")
LIBRARY.impl("square", lambda x: x @ x, "CPU")


def test_kernels_that_use_lazy_conjugates_give_the_same_bits():
    matrix = torch.randn(4, 3, dtype=torch.complex64)
    expected = torch.linalg.pinv(matrix), torch.fft.hfft(matrix)
    with capturing():
        got = torch.linalg.pinv(matrix), torch.fft.hfft(matrix)
    assert all(map(torch.equal, got, expected))


@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
def test_a_kernel_without_a_derivative_keeps_its_gradient_and_its_autocast():
    def outcome():
        x = torch.ones(2, 2, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16):
            y = torch.ops.redispatching.square(x)
        y.sum().backward()
        return y.dtype, x.grad.tolist()

    expected = outcome()
    with capturing() as calls:
        assert outcome() == expected == (torch.bfloat16, [[4, 4], [4, 4]])
    assert check(calls.one("mm", "forward")).origin.within == "redispatching.square.default"


UNDER_AUTOCAST = {
    "lstm": lambda: nn.LSTM(8, 8),
    "gru": lambda: nn.GRU(8, 8),
    "bilinear": lambda: functools.partial(nn.Bilinear(8, 8, 4), torch.ones(8, 8)),
    "pinverse": lambda: torch.pinverse,
    "nuclear norm": lambda: functools.partial(torch.linalg.matrix_norm, ord="nuc"),
}


@pytest.mark.parametrize("name", UNDER_AUTOCAST)
@pytest.mark.parametrize("block", [torch.enable_grad, torch.inference_mode])
def test_autocast_still_reaches_the_calls_inside_an_operator(name, block, request):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():  # on such a CPU, torch's own oneDNN LSTM fails under autocast
        request.addfinalizer(functools.partial(torch._C._set_mkldnn_enabled, torch.backends.mkldnn.enabled))
        torch._C._set_mkldnn_enabled(False)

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
    "a custom operator": lambda x: torch.ops.redispatching.double_(x),
    "out": lambda x: torch.add(torch.ones(3), 1, out=x),
    "in place": lambda x: x.mul_(2),
}


@pytest.mark.parametrize("sample_all", [True, False], ids=["all", "auto"])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("block", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_write_raises_the_version_as_it_does_without_capture(sample_all, write, block):
    def versions():
        x, seen = torch.ones(3), []
        for _ in range(3):
            with block():
                WRITES[write](x)
            seen.append(x._version)
        return seen

    expected = versions()
    with capturing(sample_all=sample_all):
        assert versions() == expected

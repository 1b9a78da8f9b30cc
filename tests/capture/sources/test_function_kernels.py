"""MindSpeed's pybind kernels are checked by their built-in references, here in a compiled stand-in for them."""

import importlib.util
import subprocess
import sysconfig
from types import SimpleNamespace

import pytest
import torch
from helpers.calls import capturing_everything
from torch import nn

from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.compare.checking import check
from msprobe_lite.records.result import Status

NAMES = (
    *("npu_rotary_position_embedding", "npu_gmm", "npu_gmm_backward", "npu_gmm_backward_fusion"),
    *("npu_matmul_add_fp32", "npu_groupmatmul_add_fp32", "unknown_matmul_add"),
)
# Each compiled function passes its arguments to the attribute of the same name in the module's `kernels`.
EXTENSION = r"""
#include <Python.h>
#define FUNCTION(name) static PyObject *name(PyObject *module, PyObject *args) { \
    return PyObject_CallObject(PyObject_GetAttrString(PyObject_GetAttrString(module, "kernels"), #name), args); }
#define ENTRY(name) {#name, name, METH_VARARGS, NULL},
EACH(FUNCTION)
static PyMethodDef methods[] = {EACH(ENTRY) {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "built_ops", NULL, 0, methods};
PyMODINIT_FUNC PyInit_built_ops(void) { return PyModuleDef_Init(&module); }
"""


class Kernels:
    """Allocates in sight and computes out of sight, in fp32. The kernel named `fault` is off in its last column."""

    def __init__(self, fault):
        self.fault = fault

    def launch(self, name, output, formula):
        with no_modes(), torch.no_grad():
            output.copy_(formula().reshape(output.shape))
            output[..., -1] *= 1.25 if name == self.fault else 1
        return output

    def npu_rotary_position_embedding(self, x, cos, sin, mode):
        def turn(values, sign):
            pairs = values.float().unflatten(-1, (-1, 2) if mode else (2, -1)).movedim(-1 if mode else -2, 0)
            return torch.stack([-sign * pairs[1], sign * pairs[0]], -1 if mode else -2).flatten(-2)

        def forward(_, x, cos, sin):
            return self.launch("rope", torch.empty_like(x), lambda: x.float() * cos + turn(x, 1) * sin)

        def backward(_, dy):
            dx = self.launch("rope dx", torch.empty_like(x), lambda: dy.float() * cos + turn(dy.float() * sin, -1))
            return dx, torch.empty(0), torch.empty(0)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type("Rope", (torch.autograd.Function,), methods).apply(x, cos, sin)

    def npu_gmm(self, x, weight, bias, groups, group_type, list_type, name="gmm"):
        (x,), (weight,) = x, weight

        def formula():
            parts = x.float().split(sizes_of(groups, list_type))
            return torch.cat([part @ each.float() for part, each in zip(parts, weight, strict=True)])

        return [self.launch(name, x.new_empty(len(x), weight.shape[-1]), formula)]

    def npu_gmm_backward_fusion(self, grad, weight, groups, list_type):
        return self.npu_gmm(grad, [weight[0].mT], [], groups, 0, list_type, "gmm dx"), [], []

    def npu_gmm_backward(self, grad, x, weight, groups, list_type):
        dw = self.launch("gmm dw", torch.empty_like(weight[0]), lambda: by_group(x[0], grad[0], groups, list_type))
        return self.npu_gmm_backward_fusion(grad, weight, groups, list_type)[0], [dw], []

    def npu_matmul_add_fp32(self, x, weight, total):
        self.launch("add", total, lambda: total + x.float().T @ weight.float())

    unknown_matmul_add = npu_matmul_add_fp32

    def npu_groupmatmul_add_fp32(self, x, weight, groups, total):
        self.launch("grouped add", total, lambda: total + by_group(x, weight, groups, 0).view_as(total))


def sizes_of(groups, list_type):
    listed = torch.as_tensor(groups)
    return (listed if list_type else listed.diff(prepend=listed.new_zeros(1))).tolist()


def by_group(x, grad, groups, list_type):
    pairs = zip(*(each.float().split(sizes_of(groups, list_type)) for each in (x, grad)), strict=True)
    return torch.stack([left.T @ right for left, right in pairs])


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Return a function that loads the extension as `torch.utils.cpp_extension.load` does."""
    path = tmp_path_factory.mktemp("extension") / "built_ops.so"
    source = f"#define EACH(f) {' '.join(f'f({name})' for name in NAMES)}\n{EXTENSION}"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-I{sysconfig.get_path('include')}", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)

    def load_with(fault=""):
        spec = importlib.util.spec_from_file_location("built_ops", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        module.kernels = Kernels(fault)
        return module

    return load_with


class GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(context, ops, x, weight, groups, list_type):
        context.saved = ops, x, weight, groups, list_type
        return ops.npu_gmm([x], [weight], [], groups, 0, list_type)[0]

    @staticmethod
    def backward(context, grad):
        ops, x, weight, groups, list_type = context.saved
        if not hasattr(weight, "main_grad"):
            (dx,), (dw,), _ = ops.npu_gmm_backward([grad], [x], [weight], groups, list_type)
            return None, dx, dw, None, None
        (dx,), _, _ = ops.npu_gmm_backward_fusion([grad], [weight], groups, list_type)
        ops.npu_groupmatmul_add_fp32(x, grad, groups, weight.main_grad)
        return None, dx, torch.empty_like(weight), None, None


class FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(context, add, x, weight):
        context.saved = add, x, weight
        return x @ weight.T

    @staticmethod
    def backward(context, grad):
        add, x, weight = context.saved
        add(grad, x, weight.main_grad)
        return None, grad @ weight, torch.empty_like(weight)


class Block(nn.Module):
    def __init__(self, ops, rows=32, width=16, add="npu_matmul_add_fp32"):
        super().__init__()
        torch.manual_seed(0)
        self.use, self.ends = SimpleNamespace(ops=ops, add=add), [rows // 4, rows // 4, rows]
        shapes = (3, width, width), (3, width, width), (width, width)
        self.experts, self.fused_experts, self.weight = (
            nn.Parameter(torch.randn(each).bfloat16() / 4) for each in shapes
        )
        bucket = torch.randn(4 * width * width)
        self.fused_experts.main_grad = bucket[: 3 * width * width].view(width, 3 * width)
        self.weight.main_grad = bucket[3 * width * width :].view(width, width)
        self.x = torch.randn(rows, 1, 1, width).bfloat16().requires_grad_()

    def forward(self):
        ops, x, ends = self.use.ops, self.x, torch.tensor(self.ends)
        angles = torch.rand(x.shape)
        for mode in (0, 1):
            x = ops.npu_rotary_position_embedding(x, angles.cos().bfloat16(), angles.sin().bfloat16(), mode)
        x = GroupedMatmul.apply(ops, x.flatten(1), self.experts, self.ends, 0)
        x = GroupedMatmul.apply(ops, x, self.experts, ends.diff(prepend=ends.new_zeros(1)), 1)
        x = GroupedMatmul.apply(ops, x, self.fused_experts, ends, 0)
        return FusedLinear.apply(getattr(ops, self.use.add), x, self.weight)


def one_step(load, fault="", **settings):
    with capturing_everything() as calls:
        block = Block(load(fault), **settings)
        block().square().sum().backward()
    return calls, block


def test_correct_kernels_pass_with_no_gap_and_keep_their_results(load):
    calls, block = one_step(load)
    assert calls.is_clean()
    backward = {"npu_rotary_position_embedding_backward", *NAMES[2:6]}
    checked = {(each.op.split(".")[1], each.origin.phase, each.origin.module) for each in calls.results("extension")}
    assert checked == {
        (name, "backward" if name in backward else "forward", "Block") for name in {*NAMES[:2], *backward}
    }
    (plain := Block(load()))().square().sum().backward()
    assert torch.equal(plain.x.grad, block.x.grad) and torch.equal(plain.weight.main_grad, block.weight.main_grad)


@pytest.mark.parametrize(
    ("fault", "names"),
    [
        ("rope", {"npu_rotary_position_embedding"}),
        ("rope dx", {"npu_rotary_position_embedding_backward"}),
        ("gmm", {"npu_gmm"}),
        ("gmm dx", {"npu_gmm_backward", "npu_gmm_backward_fusion"}),
        ("gmm dw", {"npu_gmm_backward"}),
        ("add", {"npu_matmul_add_fp32"}),
        ("grouped add", {"npu_groupmatmul_add_fp32"}),
    ],
)
def test_a_fault_is_named(load, fault, names):
    assert {each.op for each in one_step(load, fault)[0].errors()} == {f"extension.{name}.default" for name in names}


@pytest.mark.slow
def test_large_calls_are_sliced(load):
    calls = [call for call in one_step(load, rows=1024, width=512)[0] if call.op.startswith("extension")]
    assert len({call.op for call in calls}) == 7
    assert all(call.slices and check(call).status is Status.PASS for call in calls)


def test_a_backward_kernel_is_checked_although_its_forward_pass_was_not(load):
    with capturing_everything(steps={1}) as calls:
        loss = Block(load("rope dx"))().square().sum()
        calls.controller.mark_step(1)
        loss.backward()
    assert {op for op, *_ in calls.not_passing()} == {"extension.npu_rotary_position_embedding_backward.default"}


def test_an_unknown_kernel_that_adds_to_main_grad_is_a_gap(load):
    ((op, status, message),) = one_step(load, add="unknown_matmul_add")[0].not_passing()
    assert (op, status) == ("extension.gradient_accumulation.default", "SKIP") and "main_grad" in message


def test_a_form_that_is_not_described_is_a_gap(load):
    with capturing_everything() as calls:
        block = Block(load())
        block.forward = lambda: block.use.ops.npu_rotary_position_embedding(block.x, block.x, block.x, 2).sum()
        block()
    assert [status for _, status, _ in calls.not_passing()] == ["SKIP"]


@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
@pytest.mark.parametrize("fault", ["", "gmm"])
def test_the_operator_around_a_kernel_is_checked_by_it(load, fault):
    """MindSpeed registers its autograd function as the device's kernel of `mindspeed::npu_gmm`."""
    library = torch.library.Library("mindspeed_like", "FRAGMENT")
    library.define(f"npu_gmm_{fault}(Tensor x, Tensor weight, Tensor groups) -> Tensor")
    library.impl(f"npu_gmm_{fault}", lambda x, weight, groups: GroupedMatmul.apply(ops, x, weight, groups, 0), "CPU")
    x, weight = torch.randn(6, 4, requires_grad=True), torch.randn(2, 4, 4, requires_grad=True)
    with capturing_everything() as calls:
        ops = load(fault)
        getattr(torch.ops.mindspeed_like, f"npu_gmm_{fault}")(x, weight, torch.tensor([2, 6])).square().sum().backward()
    assert calls.one("npu_gmm").origin.within == f"mindspeed_like.npu_gmm_{fault}.default"
    assert len(calls.named("npu_gmm_backward")) == 2 and weight.grad is not None
    assert [op for op, *_ in calls.not_passing()] == ["extension.npu_gmm.default"] * bool(fault)

"""A kernel that computes outside the dispatcher is noticed, and is checked if it has a reference."""

import ctypes
import importlib.util
import subprocess
import sys
import sysconfig

import numpy as np
import pytest
import torch
from helpers.calls import capturing_everything
from helpers.models import small_model, train
from helpers.user_references import forget_references  # noqa: F401
from torch import nn

import msprobe_lite as msprobe
from msprobe_lite.records.result import Status

pytestmark = pytest.mark.all_torch_versions

# It allocates through torch and writes through the pointer, as a pybind kernel does, but needs none of torch's headers.
EXTENSION = r"""
#include <Python.h>
static float *pointer(PyObject *tensor) { return PyLong_AsVoidPtr(PyObject_CallMethod(tensor, "data_ptr", NULL)); }
static PyObject *scale(PyObject *self, PyObject *args) {
    PyObject *x; double factor;
    if (!PyArg_ParseTuple(args, "Od", &x, &factor)) return NULL;
    PyObject *out = PyObject_CallMethod(PyImport_ImportModule("torch"), "empty_like", "O", x);
    long count = PyLong_AsLong(PyObject_CallMethod(x, "numel", NULL));
    for (long i = 0; i < count; i++) pointer(out)[i] = i < 100 ? pointer(x)[i] * factor : 0;
    return out;
}
static PyMethodDef methods[] = {{"scale", scale, METH_VARARGS, NULL}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast_ops", NULL, 0, methods};
PyMODINIT_FUNC PyInit_fast_ops(void) { return PyModuleDef_Init(&module); }
"""


@pytest.fixture(scope="module")
def load_extension(tmp_path_factory):
    path = tmp_path_factory.mktemp("extension") / "fast_ops.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-I{sysconfig.get_path('include')}", "-o", path]
    subprocess.run(command, input=EXTENSION, text=True, check=True)

    def load():
        spec = importlib.util.spec_from_file_location("fast_ops", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    return load


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def run_in_model(function, rows=2):
    model = small_model()
    model.act = Calling(function)
    with torch.no_grad():
        model(torch.randn(rows, 16))


def copy_with_ctypes(x):
    out = torch.empty_like(x)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.numel() * 4)
    return out


class NumpyTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.y = np.tanh(x.detach().numpy())
        return torch.from_numpy(ctx.y.copy())

    @staticmethod
    def backward(ctx, grad):
        out = torch.empty_like(grad)
        np.multiply(grad.numpy(), 1 - ctx.y**2, out=out.numpy())
        return out


def gaps(calls):
    assert not calls.tally.capture_faults
    return [each for each in calls.results() if each.status is Status.SKIP]


@pytest.mark.parametrize(
    "then", [lambda y: y, lambda y: y.double().t().contiguous().t().float()], ids=["read", "moved"]
)
def test_a_ctypes_kernel_is_a_gap_with_its_function_its_line_and_the_line_to_paste(then):
    with capturing_everything() as calls:
        run_in_model(lambda x: then(copy_with_ctypes(x)))
    (gap,) = gaps(calls)
    line = copy_with_ctypes.__code__.co_firstlineno + 1
    assert (gap.op, gap.origin.module, gap.origin.source) == (
        "extension.copy_with_ctypes.default",
        "act",
        f"{__file__}:{line}",
    )
    assert gap.message.endswith(
        "copy_with_ctypes = msprobe_lite.watch(copy_with_ctypes, reference=plain_copy_with_ctypes)"
    )


def descend_with_numpy(weight, grad):
    weight.detach().numpy()[...] -= 0.1 * grad.numpy()


@pytest.mark.parametrize("is_watched", [False, True])
def test_an_optimizer_whose_kernel_is_outside_the_dispatcher_is_a_gap_unless_that_is_watched(is_watched):
    def reference(weight, grad):
        weight -= 0.1 * grad

    kernel = msprobe.watch(descend_with_numpy, reference=reference) if is_watched else descend_with_numpy

    class FusedSGD(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                torch.zeros_like(weight.grad)
                kernel(weight, weight.grad)

    model = nn.Linear(2, 2)
    with capturing_everything(model) as calls:
        model(torch.ones(2)).sum().backward()
        FusedSGD(model.parameters(), 0.1).step()
    assert [gap.op for gap in gaps(calls)] == ["extension.FusedSGD.default"] * (not is_watched)


def test_that_line_closes_the_gap():
    with capturing_everything() as calls:
        run_in_model(msprobe.watch(copy_with_ctypes, reference=lambda x: x.clone()))
    assert calls.is_clean() and calls.results("watch")


def test_an_autograd_function_is_a_gap_in_both_passes_unless_it_is_watched():
    model = small_model()
    model.act = Calling(NumpyTanh.apply)
    with capturing_everything(model) as calls:
        train(model)
    assert sorted(gap.origin.phase for gap in gaps(calls)) == ["backward", "forward"]
    assert "NumpyTanh.apply = msprobe_lite.watch(" in gaps(calls)[0].message
    model.act.function = msprobe.watch(NumpyTanh.apply, reference=torch.tanh)
    with capturing_everything(model) as calls:
        train(model)
    assert calls.is_clean()


@pytest.mark.e2e
@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs the positions of instructions")
def test_a_compiled_function_is_named_as_the_program_calls_it(load_extension):
    fast_ops = load_extension()
    with capturing_everything() as calls:
        run_in_model(lambda x: fast_ops.scale(x.abs(), 2.0))
    assert [gap.op for gap in gaps(calls)] == ["extension.scale.default"]
    assert "fast_ops.scale = msprobe_lite.watch(fast_ops.scale, " in gaps(calls)[0].message


@pytest.mark.e2e
@pytest.mark.parametrize("is_loaded_late", [False, True])
@pytest.mark.parametrize(("rows", "status"), [(2, Status.PASS), (4, Status.ERROR)])
def test_a_compiled_function_with_a_reference_by_name_is_checked(load_extension, is_loaded_late, rows, status):
    msprobe.bench("extension::scale")(lambda x, factor: x * factor)
    fast_ops = None if is_loaded_late else load_extension()
    with capturing_everything() as calls:
        fast_ops = fast_ops or load_extension()
        run_in_model(lambda x: fast_ops.scale(x, 2.0), rows)
    assert [(each.op, each.status) for each in calls.results("extension")] == [("extension.scale.default", status)]
    assert type(fast_ops.scale) is type(len)


HARMLESS = {
    "filled": lambda x: torch.empty_like(x).copy_(x),
    "out": lambda x: torch.add(x, 1, out=torch.empty_like(x)),
    "scaled by zero": lambda x: torch.baddbmm(torch.empty(1, 2, 32), x[None], torch.eye(32)[None], beta=0)[0],
    "scattered into": lambda x: torch.empty_like(x).index_copy(0, torch.arange(2), x),
    "filled by rows": lambda x: torch.empty_like(x).index_put_((torch.arange(2),), x),
    "padding": lambda x: torch.cat([x, torch.empty_like(x)])[:2],
    "drawn into": lambda x: x * torch.empty_like(x).bernoulli_(0.5),
    "a constant from NumPy": lambda x: x * torch.from_numpy(np.ones(32, np.float32)),
    "lengths that torch fills in": lambda x: x + nn.functional.ctc_loss(x[:, None], torch.ones(1, 1).long(), [2], [1]),
    "batch norm": lambda x: nn.functional.batch_norm(x, None, None, training=True),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_ordinary_uses_of_empty_are_no_gap(name):
    with capturing_everything() as calls:
        run_in_model(HARMLESS[name])
    assert gaps(calls) == []


def test_exclude_accepts_the_gap():
    with capturing_everything(exclude=("Extension.copy_with_ctypes",)) as calls:
        run_in_model(copy_with_ctypes)
    assert calls.is_clean() and calls.tally.excluded == {"Extension.copy_with_ctypes": 1}

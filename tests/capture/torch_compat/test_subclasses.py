"""A program can make instances of its own tensor subclasses in a checked step."""

import copy
import sys

import pytest
import torch
from helpers.calls import capturing_everything
from helpers.processes import run
from torch import nn

pytestmark = pytest.mark.all_torch_versions


class Plain(torch.Tensor):
    pass


class Tagged(torch.Tensor):
    def __new__(cls, data, tag=""):
        return super().__new__(cls, data)


WAYS = {
    "from a list": lambda x: Plain([1.0, 2.0]),
    "from a tensor": lambda x: Plain(x),
    "from a size": lambda x: Plain(2, 3).zero_(),
    "with its own constructor": lambda x: Tagged(x, tag="a"),
    "as_subclass": lambda x: x.as_subclass(Plain),
    "_make_subclass": lambda x: torch.Tensor._make_subclass(Plain, x),
    "as a result": lambda x: x.as_subclass(Plain) + 1,
    "as a copy": lambda x: copy.copy(x.detach().as_subclass(Plain)),
    "the base class": lambda x: torch.Tensor([1.0, 2.0]),
}


def describe(tensor):
    return type(tensor), tensor.tolist(), tensor.requires_grad


@pytest.mark.parametrize("way", WAYS)
def test_an_instance_is_the_same_before_during_and_after_a_check(way):
    model, x = nn.Linear(2, 2), torch.ones(2)
    expected = describe(WAYS[way](model(x)))
    with capturing_everything(model) as calls:
        made = WAYS[way](model(x))
    assert describe(made) == expected == describe(WAYS[way](model(x)))
    assert calls.is_clean()


def test_the_arithmetic_of_a_subclass_is_still_checked():
    with capturing_everything(model := nn.Linear(2, 2)) as calls:
        Plain(model(torch.ones(2))).exp()
    assert "aten.exp.default" in [call.op for call in calls]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older compiler does not trace all of these")
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("way", [way for way in WAYS if way != "as a copy"])
def test_the_compiler_makes_the_same_graphs(way):
    def compile_and_run():
        torch._dynamo.reset()
        graphs = []

        def backend(graph, _inputs):
            graphs.append([str(node.target) for node in graph.graph.nodes])
            return graph

        made = torch.compile(lambda x: WAYS[way](x.sin()).cos(), backend=backend)(torch.ones(2))
        return describe(made), graphs

    expected = compile_and_run()
    with capturing_everything(model := nn.Linear(2, 2)):
        model(torch.ones(2))
        assert compile_and_run() == expected


LATE_COMPILER = """
import sys, torch
from msprobe_lite.capture.torch_compat.subclasses import allow_subclasses

class Tagged(torch.Tensor):
    def __new__(cls, data):
        return super().__new__(cls, data)

patches = allow_subclasses()
assert "torch._dynamo" not in sys.modules
print(type(torch.compile(lambda x: Tagged(x.sin()).cos(), backend="eager", fullgraph=True)(torch.ones(2))).__name__)
"""


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older compiler may not trace a subclass's constructor")
def test_the_compiler_may_be_imported_after_the_patch():
    result = run(sys.executable, "-c", LATE_COMPILER)
    assert result.stdout == "Tagged\n", result.stderr

"""Keeps the graph that Dynamo has traced, as it was before a backend changed it."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate, map_arg

from msprobe_lite.capture.context.location import is_user_file
from msprobe_lite.capture.sources.function_reference import state_of
from msprobe_lite.operators.higher_order import is_checkpoint

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_WORDS_OF_PATH = re.compile(r"\w+")
# What Dynamo writes into the path of a module, apart from the names.
_PATH_SYNTAX = {"L", "G", "_modules", "getattr", "_get_abs_string_index"}


@dataclass(frozen=True)
class Ref:
    """Stands for the value of an earlier node among a node's arguments."""

    position: int


@dataclass(eq=False)
class Node:
    """One node of the graph. `kind` is what `torch.fx` calls `op`."""

    name: str
    kind: str
    target: Any
    args: Any
    kwargs: Any
    # The variable of the compiled frame that holds its module, followed by the path from there.
    module: tuple[str, ...]
    filename: str
    line: int
    # The nodes whose values are not needed after this one.
    last_uses: list[int] = field(default_factory=list)


class Program:
    """A graph that holds no example values, and that no backend can change.

    Its inputs are the graph's placeholders, followed by the weights that an older torch keeps inside the graph.

    Args:
        module: The graph module that Dynamo is about to pass to the backend.
    """

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self.nodes: list[Node] = []
        self._add_nodes(module, "", None)
        names: Counter[str] = Counter()
        for node in self.nodes:  # the bodies of two checkpoints may use one name
            names[node.name] += 1
            node.name += f"__{names[node.name]}" * (names[node.name] > 1)
        for used, user in {ref.position: node for node in self.nodes for ref in refs_in(node)}.items():
            user.last_uses.append(used)
        targets = (node.target for node in self.nodes if node.kind in ("get_attr", "call_module"))
        self.attributes = {target: _attribute(module, target) for target in targets}
        self.state = state_of(module)
        placeholders = [node for node in module.graph.nodes if _kind(node) == "placeholder"]
        self.input_names = [*map(_input_name, placeholders), *self.state]
        examples = [node.meta.get("example_value") for node in placeholders]
        # The positions of the inputs that are no tensors, such as the lengths of a graph with dynamic shapes.
        self.lengths = [position for position, each in enumerate(examples) if not isinstance(each, Tensor)]
        # Those of the inputs that the graph wrote while it was traced.
        self.written = {n for n, each in enumerate(examples) if isinstance(each, Tensor) and _was_written(each)}

    def _add_nodes(self, module: torch.fx.GraphModule, prefix: str, inputs: Iterator[Any] | None) -> Any:
        """Add a graph's nodes. With `inputs` it is the body of a checkpoint, and its results are returned.

        Such a body is copied into the graph, since torch's eager form of it draws new masks when it recomputes.
        """
        refs: dict[torch.fx.Node, Any] = {}
        for node in module.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), refs.get)
            if inputs is not None and _kind(node) == "placeholder":
                refs[node] = next(inputs)
            elif inputs is not None and _kind(node) == "output":
                return args[0]
            elif _is_checkpoint(node):
                body = node.args[0].target
                refs[node] = self._add_nodes(_attribute(module, body), f"{prefix}{body}.", iter(args[1:]))
            elif node.target is operator.getitem and _is_checkpoint(node.args[0]):
                refs[node] = args[0][args[1]]
            elif not (
                _kind(node) == "get_attr" and any(_is_checkpoint(each) and each.args[0] is node for each in node.users)
            ):
                refs[node] = Ref(len(self.nodes))
                self.nodes.append(_copy_node(node, prefix, args, kwargs))
        return None


def refs_in(node: Node) -> Iterator[Ref]:
    """Yield the references among a node's arguments."""
    found: list[Any] = []
    map_aggregate((node.args, node.kwargs), found.append)
    return (each for each in found if isinstance(each, Ref))


def module_of(node: Node, variables: dict[str, Any]) -> nn.Module | None:
    """Return the innermost module of a node that can be reached from the variables of the compiled frame."""
    module = variables.get(node.module[0]) if node.module else None
    if not isinstance(module, nn.Module):
        return None
    for name in node.module[1:]:
        module = dict(module._modules.items()).get(name) or module
    return module


def path_of_node(node: Node, variables: dict[str, Any], path_of: Callable[[nn.Module], str]) -> str:
    """Return the path of a node's module. One that layers share is named after the layer that calls it."""
    module, parent = module_of(node, variables), module_of(replace(node, module=node.module[:-1]), variables)
    if module is None or parent is None or parent is module or len(node.module) <= 2:
        return "" if module is None else path_of(module)
    return f"{path_of(parent)}.{node.module[-1]}" if path_of(parent) else path_of(module)


def _is_checkpoint(node: Any) -> bool:
    return isinstance(node, torch.fx.Node) and is_checkpoint(node.target)


def _kind(node: torch.fx.Node) -> str:
    """Return the kind of a node, such as `placeholder`. It is no operator's name."""
    return str(node.op)


def _copy_node(node: torch.fx.Node, prefix: str, args: Any, kwargs: Any) -> Node:
    target = f"{prefix}{node.target}" if _kind(node) in ("get_attr", "call_module") else node.target
    paths = [path for path, *_ in node.meta.get("nn_module_stack", {}).values()]
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    filename, line = next((frame for frame in reversed(frames) if is_user_file(frame[0])), ("", 0))
    return Node(node.name, node.op, target, args, kwargs, _innermost(paths), filename, int(line))


def _innermost(paths: list[str]) -> tuple[str, ...]:
    """Return the words of the last of nested modules. Dynamo gives one that layers share the path of its first use."""
    words: tuple[str, ...] = ()
    for inner in map(_words, paths):
        is_shared = len(inner) == len(words) + 1 > 2 and inner[0] == words[0] and inner[:-1] != words
        words = (*words, inner[-1]) if is_shared else inner
    return words


def _words(path: str) -> tuple[str, ...]:
    return tuple(word for word in _WORDS_OF_PATH.findall(path) if word not in _PATH_SYNTAX)


def _input_name(node: torch.fx.Node) -> str:
    """Return a name like `layers.0.weight` for the placeholder `l_self_modules_layers_modules_0_parameters_weight_`."""
    name = re.sub(r"_(modules|parameters|buffers)_", ".", str(node.target))
    return re.sub(r"^[LlGg]_(self\.|fn\.)?|_$", "", name)


def _was_written(example: Tensor) -> bool:
    return example.is_inference() or example._version > 0


def _attribute(module: nn.Module, path: str) -> Any:
    value: Any = module
    for name in path.split("."):
        value = getattr(value, name)
    return value

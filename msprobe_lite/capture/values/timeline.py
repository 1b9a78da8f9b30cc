"""What one step's modules held, took, gave and passed back, in the order in which it happened."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from msprobe_lite.capture.frames import FrameKey, is_running, key_of
from msprobe_lite.capture.mode import in_backward
from msprobe_lite.capture.values.describing import bare_path, by_name, kind_of, labelled_tensors, settings_of
from msprobe_lite.capture.values.probes import Probe, Prober
from msprobe_lite.capture.values.remarks import Nature
from msprobe_lite.capture.values.taps import Inlet, Listener, Taps, next_sequence_number
from msprobe_lite.operators.schemas import Overload
from msprobe_lite.records.values import OUTSIDE, Remark, Role, Visit

MOST_WEIGHTS = 2048
MOST_SAMPLES = 16384
# Once the forward passes have this many samples, only the outer modules are followed, and then none.
_MOST_OF_INNER, _MOST_OF_OUTER, _OUTER_DEPTH = 4096, 5120, 3
# Of one outermost module. Its later calls, and those after a backward pass, leave their inputs alone.
_WHOLE_PASSES = 4
_MOST_REMARKS = 8192


@dataclass(slots=True)
class _Open:
    # The module's identity. A forward that Ctrl-C has ended stays on the stack, and must keep nothing alive.
    module: int
    frame: FrameKey
    # The visit that its code belongs to, which is its caller's if it has none of its own.
    visit: int
    # Whether the modules that it calls are followed.
    is_whole: bool
    # None if nothing more is to be taken from it.
    inlets: list[Inlet] | None = None
    first_node: int = 0


class _Weight(NamedTuple):
    """Found again through its module: `torch.utils.swap_tensors` refuses a parameter that has a weak reference."""

    visit: int
    label: str
    module: weakref.ref[nn.Module]
    name: str

    def tensor(self) -> Tensor | None:
        module = self.module()
        # A scripted module's tables have no `get`.
        tables = () if module is None else (module._parameters, module._buffers)
        return next((table[self.name] for table in tables if self.name in table), None)


@dataclass(slots=True)
class Taken:
    # Those of an input's gradient add up.
    probes: list[Probe]
    position: int
    graph_task: int = -1


@dataclass(eq=False)
class Timeline:
    """Its caller hides it from dispatch modes, and `shield` does that for a hook in the backward pass."""

    step: int
    trained: bool
    shield: Callable[..., None]
    visits: list[Visit] = field(default_factory=list)
    taken: dict[Listener, Taken] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)
    left_out: int = 0
    ties: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._prober, self._taps = Prober(), Taps(partial(self.shield, self._hear))
        self._stack: list[_Open] = []
        self._natures: dict[tuple[int, torch.dtype | None], Nature] = {}
        self._passes: Counter[str] = Counter()
        self._weights: dict[int, _Weight] = {}
        self._trees: set[int] = set()
        # By module, its calls without a graph. A reentrant checkpoint makes theirs later.
        self._graphless: dict[int, list[int]] = {}
        self._clock = self._forward_samples = 0
        self._saw_backward = self._is_closed = False

    def enter(self, module: nn.Module, path: str | None, frame: FrameType, call: Any, is_watched: bool) -> None:
        """`call` is the arguments and the keywords. A module without a path counts as its caller's own code."""
        key = key_of(frame)
        while any(entry.frame == key for entry in self._stack) or (
            self._stack and not is_running(self._stack[-1].frame)
        ):
            self._stack.pop()
        outer = self._stack[-1] if self._stack else None
        entry = _Open(id(module), key, outer.visit if outer else OUTSIDE, outer.is_whole if outer else is_watched)
        self._stack.append(entry)
        if path is None or (outer and (outer.module == id(module) or not outer.is_whole)):
            return
        arguments = by_name(module, *call)
        inputs = labelled_tensors(arguments)
        if in_backward():
            if len(earlier := self._graphless.get(id(module), [])) == 1:
                entry.visit = earlier[0]
                self._follow(entry, inputs)
            return
        if self._forward_samples >= (_MOST_OF_INNER if len(self._stack) > _OUTER_DEPTH else _MOST_OF_OUTER):
            self.left_out, entry.is_whole = self.left_out + 1, False
            return
        self.visits.append(Visit(path, kind_of(module), entry.visit, settings_of(module, arguments), []))
        entry.visit, self._forward_samples = len(self.visits) - 1, self._forward_samples + len(inputs) + 1
        self._take_all(entry.visit, "input", inputs)
        if outer is None:
            self._passes[path] += 1
            entry.is_whole &= self._passes[path] <= (1 if self._saw_backward else _WHOLE_PASSES)
            self._take_weights(module, path, entry.visit)
        if entry.is_whole:
            self._follow(entry, inputs)

    def leave(self, module: nn.Module, output: Any) -> None:
        depth = next((at for at in reversed(range(len(self._stack))) if self._stack[at].module == id(module)), None)
        if depth is None:
            return
        entry = self._stack[depth]
        del self._stack[depth:]
        if entry.inlets is None:
            return
        outputs = labelled_tensors({"output": output})
        if not in_backward():
            self._forward_samples += max(0, len(outputs) - 1)
            self._take_all(entry.visit, "output", outputs)
        if torch.is_grad_enabled():
            self._taps.install(entry.visit, entry.first_node, entry.inlets, outputs)
        elif self._stack and not in_backward():
            self._graphless.setdefault(entry.module, []).append(entry.visit)

    def see(self, op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For every operator, so it is written for speed."""
        key = (id(op), args[0].dtype if args and isinstance(args[0], Tensor) else None)
        nature = self._natures.get(key) or self._natures.setdefault(key, Nature(op, args, key[1]))
        visit = self._stack[-1].visit if self._stack else OUTSIDE
        if visit != OUTSIDE and nature.name and nature.name not in (known := self.visits[visit].operators):
            known.append(nature.name)
        if nature.is_notable:
            for said in nature.says(args, kwargs):
                if len(self.remarks) < _MOST_REMARKS or said.effect == "rounds":
                    self.remarks.append(Remark(self._clock, visit, *said))

    def take_gradients(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Of those weights or of all, each once."""
        for key in list(self._weights) if parameters is None else map(id, parameters):
            known = self._weights.get(key)
            if known is None or (known.visit, "weight gradient", known.label) in self.taken:
                continue
            if (weight := known.tensor()) is not None and weight.is_leaf and weight.grad is not None:
                self._take_all(known.visit, "weight gradient", [(known.label, weight.grad)])

    def close(self) -> None:
        """A graph that outlives the step still holds this object."""
        self._is_closed, self._prober, self.taken = True, Prober(), {}
        self._stack.clear()
        self._weights.clear()

    def _follow(self, entry: _Open, inputs: list[tuple[str, Tensor]]) -> None:
        has_graph = torch.is_grad_enabled()
        entry.inlets = [Inlet.of(label, tensor) for label, tensor in inputs if has_graph and tensor.requires_grad]
        entry.first_node = next_sequence_number()

    def _take_weights(self, root: nn.Module, prefix: str, visit: int) -> None:
        """All at once, since a module may use the weights of another without calling it."""
        for path, module in root.named_modules(prefix=prefix) if id(root) not in self._trees else ():
            self._trees.add(id(module))
            for name, weight in chain(module._parameters.items(), module._buffers.items()):
                label = f"{bare_path(path)}.{name}".removeprefix(".")
                if nn.parameter.is_lazy(weight):  # it has no shape until its module has run
                    self.left_out += 1
                elif (known := self._weights.get(id(weight))) and known.tensor() is weight:
                    if known.label != label and len(self.ties) < MOST_WEIGHTS:
                        self.ties[label] = known.label
                elif weight is not None and len(self._weights) < MOST_WEIGHTS:
                    self._weights[id(weight)] = _Weight(visit, label, weakref.ref(module), name)
                    self._take_all(visit, "weight", [(label, weight)])
                else:
                    self.left_out += weight is not None

    def _take_all(self, visit: int, role: Role, tensors: list[tuple[str, Tensor]]) -> None:
        with torch.no_grad():
            for label, tensor in tensors:
                self.taken[visit, role, label] = Taken([self._prober.probe(tensor)], self._tick())

    def _hear(self, gradient: Tensor, listeners: Iterable[Listener]) -> None:
        if self._is_closed:
            return
        self._saw_backward, graph_task = True, torch._C._current_graph_task_id()
        # A graph that is run again keeps the gradients of its first time.
        due = [each for each in listeners if each not in self.taken or self.taken[each].graph_task == graph_task]
        has_room = self._clock + len(due) <= MOST_SAMPLES - MOST_WEIGHTS
        if not (due and has_room):
            self.left_out += len(due)
            for listener in due:
                self.taken.pop(listener, None)  # a part of a sum is no use
            return
        with torch.no_grad():
            probe = self._prober.probe(gradient)
        for listener in due:
            earlier = self.taken[listener].probes if listener in self.taken else []
            self.taken[listener] = Taken([*earlier, probe], self._tick(), graph_task)

    def _tick(self) -> int:
        self._clock += 1
        return self._clock - 1

"""Collects the module calls of one step, and samples of their weights, inputs, outputs and gradients, in order."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from msprobe_lite.capture.context.frames import FrameKey, frame_key, is_running
from msprobe_lite.capture.context.framework_models import gradient_of, is_chunk, named_modules
from msprobe_lite.capture.kernel import Args, Kwargs
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.torch_compat.state import graph_task_id, in_backward, next_sequence_nr
from msprobe_lite.capture.values import naming
from msprobe_lite.capture.values.error_sources import OpErrorTraits
from msprobe_lite.capture.values.grad_hooks import GradEdge, GradHooks, TensorKey
from msprobe_lite.capture.values.sampling import DeviceSample, ElementSampler
from msprobe_lite.operators.schema import Overload
from msprobe_lite.records.module_values import OUTSIDE, ErrorSource, ModuleCall, Role

MAX_WEIGHTS = 2048
MAX_SAMPLES = 16384
# Once the forward passes have the first number of samples, only the outer modules are sampled, and at the second none.
_MAX_INNER_SAMPLES, _MAX_OUTER_SAMPLES, _OUTER_DEPTH = 4096, 5120, 3
# Of one outermost module. Of its later calls, and of those after a backward pass, only the inputs are sampled.
_MAX_FULL_PASSES = 4
_MAX_ERROR_SOURCES = 8192


@dataclass(slots=True)
class SampledTensor:
    """The sample of one tensor, and its position in the step."""

    # The sample is their sum. Only the gradient of an input that is used several times has more than one.
    terms: list[DeviceSample]
    position: int
    # For a gradient, the backward pass that computed it.
    graph_task: int = -1


@dataclass(slots=True)
class _RunningCall:
    # An id, since a forward that Ctrl-C has ended stays on the stack, and must keep nothing alive.
    module_id: int
    frame: FrameKey
    # The number of the call that its code belongs to. That is its caller's, if it is not recorded itself.
    call: int
    # Whether the modules that it calls are recorded.
    records_children: bool
    # The inputs that require a gradient. None if its outputs and gradients are not sampled.
    inputs: list[GradEdge] | None = None
    first_node: int = 0


class _Weight(NamedTuple):
    """A parameter or buffer, by its module: `torch.utils.swap_tensors` refuses one that has a weak reference."""

    call: int
    label: str
    module: weakref.ref[nn.Module]
    name: str

    def tensor(self) -> Tensor | None:
        module = self.module()
        # A scripted module's tables have no `get`.
        tables = () if module is None else (module._parameters, module._buffers)
        return next((table[self.name] for table in tables if self.name in table), None)


class Timeline:
    """Records one step. The samples stay on the device. The caller must disable dispatch modes.

    Args:
        step: The step's number.
        trained: Whether an optimizer has stepped before.
        run_guarded: Calls a function with arguments, with modes disabled and errors caught. Backward hooks use it.
    """

    def __init__(self, step: int, trained: bool, run_guarded: Callable[..., None]) -> None:
        # The last step may end after the process has left its group.
        self.step, self.trained, self.rank = step, trained, current_rank()
        self.calls: list[ModuleCall] = []
        self.tensors: dict[TensorKey, SampledTensor] = {}
        self.error_sources: list[ErrorSource] = []
        self.tied_weights: dict[str, str] = {}
        self.left_out = 0
        self._sampler, self._grad_hooks = ElementSampler(), GradHooks(partial(run_guarded, self._sample_gradient))
        self._stack: list[_RunningCall] = []
        self._traits: dict[tuple[int, torch.dtype | None], OpErrorTraits] = {}
        # By path, the calls of each outermost module.
        self._passes: Counter[tuple[str, int]] = Counter()
        # These three are by id: the sampled weights, the modules that own them, and each module's calls without
        # autograd, whose graph a reentrant checkpoint builds later.
        self._weights: dict[int, _Weight] = {}
        self._weight_owners: set[int] = set()
        self._no_grad_calls: dict[int, list[int]] = {}
        self._position = self._forward_samples = 0
        self._saw_backward = self._is_closed = False

    def enter_module(
        self, module: nn.Module, path: str | None, frame: FrameType, args: Any, kwargs: Kwargs, is_checked: bool
    ) -> None:
        """Record a module's call and sample its inputs. A module without a path counts as code of its caller."""
        key = frame_key(frame)
        self._pop_ended(key)
        outer = self._stack[-1] if self._stack else None
        running = _RunningCall(
            id(module), key, outer.call if outer else OUTSIDE, outer.records_children if outer else is_checked
        )
        self._stack.append(running)
        if path is None or (outer and (outer.module_id == id(module) or not outer.records_children)):
            return
        arguments = naming.forward_arguments(module, args, kwargs)
        inputs = naming.labelled_tensors(arguments)
        if in_backward():  # a checkpoint runs it again
            if len(earlier := self._no_grad_calls.get(id(module), [])) == 1:
                running.call = earlier[0]
                _track_gradients(running, inputs)
            return
        if self._forward_samples >= (_MAX_INNER_SAMPLES if len(self._stack) > _OUTER_DEPTH else _MAX_OUTER_SAMPLES):
            self.left_out, running.records_children = self.left_out + 1, False
            return
        settings = naming.settings_of(module, arguments)
        self.calls.append(ModuleCall(path, naming.class_name(module), running.call, settings, []))
        running.call, self._forward_samples = len(self.calls) - 1, self._forward_samples + len(inputs) + 1
        self._sample_all(running.call, "input", inputs)
        if outer is None:
            model = (path, id(module) if is_chunk(module) else 0)  # the chunks of a model share its path
            self._passes[model] += 1
            running.records_children &= self._passes[model] <= (1 if self._saw_backward else _MAX_FULL_PASSES)
            self._sample_weights(module, path, running.call)
        if running.records_children:
            _track_gradients(running, inputs)

    def leave_module(self, module: nn.Module, output: Any) -> None:
        """Sample a module's outputs, and register the hooks for its gradients."""
        stack = self._stack
        depth = next((at for at in reversed(range(len(stack))) if stack[at].module_id == id(module)), None)
        if depth is None:
            return
        running = stack[depth]
        del stack[depth:]
        if running.inputs is None:
            return
        outputs = naming.labelled_tensors({"output": output})
        if not in_backward():
            self._forward_samples += max(0, len(outputs) - 1)
            self._sample_all(running.call, "output", outputs)
        if torch.is_grad_enabled():
            self._grad_hooks.register(running.call, running.first_node, running.inputs, outputs)
        elif stack and not in_backward():
            self._no_grad_calls.setdefault(running.module_id, []).append(running.call)

    def add_operator(self, op: Overload, args: Args, kwargs: Kwargs) -> None:
        """List an operator under the running module, and note it if it is an error source.

        This runs for every call, so it is written for speed.
        """
        key = (id(op), args[0].dtype if args and isinstance(args[0], Tensor) else None)
        traits = self._traits.get(key) or self._traits.setdefault(key, OpErrorTraits(op, args, key[1]))
        call = self._stack[-1].call if self._stack else OUTSIDE
        if call != OUTSIDE and traits.name and traits.name not in (listed := self.calls[call].operators):
            listed.append(traits.name)
        if traits.has_notes:
            for note in traits.notes_for(args, kwargs):
                if len(self.error_sources) < _MAX_ERROR_SOURCES or note.effect == "rounds":
                    self.error_sources.append(ErrorSource(self._position, call, *note))

    def sample_weight_gradients(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Sample the gradients of these parameters, or of all. Each is sampled once in a step."""
        for key in list(self._weights) if parameters is None else map(id, parameters):
            weight = self._weights.get(key)
            if weight is None or (weight.call, "weight gradient", weight.label) in self.tensors:
                continue
            if (tensor := weight.tensor()) is not None and tensor.is_leaf and (grad := gradient_of(tensor)) is not None:
                self._sample_all(weight.call, "weight gradient", [(weight.label, grad)])

    def sampled_devices(self) -> set[torch.device]:
        """Return the devices that hold samples."""
        terms = (term for tensor in self.tensors.values() for term in tensor.terms)
        return {term.elements.device for term in terms if term.elements is not None}

    def close(self) -> None:
        """Free the samples and ignore later gradients. A graph that outlives the step still refers to this object."""
        self._is_closed, self._sampler, self.tensors = True, ElementSampler(), {}
        self._stack.clear()
        self._weights.clear()

    def _pop_ended(self, new_frame: FrameKey) -> None:
        """Remove the calls that ended without their forward hook, as after Ctrl-C. A new frame may reuse their key."""
        stack = self._stack
        while any(each.frame == new_frame for each in stack) or (stack and not is_running(stack[-1].frame)):
            stack.pop()

    def _sample_weights(self, root: nn.Module, prefix: str, call: int) -> None:
        """Sample all weights under a module at once, since a module may use another's weights without calling it."""
        if id(root) in self._weight_owners:
            return
        for path, module in named_modules(root, prefix):
            self._weight_owners.add(id(module))
            for name, tensor in chain(module._parameters.items(), module._buffers.items()):
                label = f"{naming.unwrapped_path(path)}.{name}".removeprefix(".")
                if tensor is not None and nn.parameter.is_lazy(tensor):  # it has no shape until it is used
                    self.left_out += 1
                elif (known := self._weights.get(id(tensor))) and known.tensor() is tensor:
                    if known.label != label and len(self.tied_weights) < MAX_WEIGHTS:
                        self.tied_weights[label] = known.label
                elif tensor is not None and len(self._weights) < MAX_WEIGHTS:
                    self._weights[id(tensor)] = _Weight(call, label, weakref.ref(module), name)
                    self._sample_all(call, "weight", [(label, tensor)])
                else:
                    self.left_out += tensor is not None

    def _sample_all(self, call: int, role: Role, tensors: list[tuple[str, Tensor]]) -> None:
        with torch.no_grad():
            for label, tensor in tensors:
                self.tensors[call, role, label] = SampledTensor([self._sampler.sample(tensor)], self._next_position())

    def _sample_gradient(self, gradient: Tensor, keys: Iterable[TensorKey]) -> None:
        if self._is_closed:
            return
        self._saw_backward, graph_task = True, graph_task_id()
        # A graph that runs backward again keeps the gradients of its first pass.
        wanted = [key for key in keys if key not in self.tensors or self.tensors[key].graph_task == graph_task]
        has_room = self._position + len(wanted) <= MAX_SAMPLES - MAX_WEIGHTS
        if not (wanted and has_room):
            self.left_out += len(wanted)
            for key in wanted:
                self.tensors.pop(key, None)  # an incomplete sum is of no use
            return
        with torch.no_grad():
            term = self._sampler.sample(gradient)
        for key in wanted:
            earlier = self.tensors[key].terms if key in self.tensors else []
            self.tensors[key] = SampledTensor([*earlier, term], self._next_position(), graph_task)

    def _next_position(self) -> int:
        self._position += 1
        return self._position - 1


def _track_gradients(running: _RunningCall, inputs: list[tuple[str, Tensor]]) -> None:
    """Remember where the autograd graph stands before the call, so that `leave_module` can find the call's nodes."""
    has_graph = torch.is_grad_enabled()
    running.inputs = [GradEdge.of(label, tensor) for label, tensor in inputs if has_graph and tensor.requires_grad]
    running.first_node = next_sequence_nr()

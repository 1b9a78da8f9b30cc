"""Chooses the passes in which the invariants are checked, and hands torch's events to their checks."""

import inspect
import threading
import weakref
from collections.abc import Callable
from time import thread_time
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from msprobe_lite.capture import ranks
from msprobe_lite.capture.context.frames import variables_of
from msprobe_lite.capture.context.modules import is_capture_disabled
from msprobe_lite.capture.invariants import torch_hooks
from msprobe_lite.capture.invariants.context import CheckContext
from msprobe_lite.capture.invariants.fingerprints import local_values
from msprobe_lite.capture.invariants.memory_map import MemoryMap
from msprobe_lite.capture.invariants.neighbours import NeighbourCheck
from msprobe_lite.capture.invariants.overlaps import OverlapCheck
from msprobe_lite.capture.invariants.recomputation import RecomputationCheck, Region, is_checkpoint
from msprobe_lite.capture.invariants.saved_hooks import SavedHookCheck
from msprobe_lite.capture.invariants.saved_tensors import Access, SavedTensorCheck
from msprobe_lite.capture.invariants.weight_samples import WeightSampler
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.pipeline import CapturePipeline
from msprobe_lite.capture.sources.base import Source
from msprobe_lite.capture.step_policy import StepPolicy
from msprobe_lite.capture.step_state import StepState
from msprobe_lite.capture.torch_compat.compiler import never_compiled
from msprobe_lite.capture.torch_compat.state import (
    in_backward,
    in_fake_mode,
    in_func_transform,
    is_jit_tracing,
    no_modes,
)
from msprobe_lite.records.invariants import Invariant
from msprobe_lite.records.tree import tensors_in

# What it costs torch and the controller to deliver one event.
_EVENT_SECONDS = 10e-6
# The first passes each have a turn at once, since a buffer or a cache is often first reused in the second.
_EARLY_STEPS = 2
_WHERE = "checking the invariants"


class _Packed(NamedTuple):
    """What the user's pack hook has returned, and our record of the tensor."""

    packed: Any
    record: Any


class InvariantMonitor(Source):
    """Checks the invariants in one forward and backward pass at a time, whenever that has its turn.

    It is a `Source` only to be installed, flushed and removed with the others. It shows no call to the pipeline.

    Args:
        options: Says which invariants are on.
        context: Is shared by the checks.
        policy: Gives the turns, and is charged for them.
        charge: Pays for the samples of the weights, whose schedule is the same on every rank.
    """

    def __init__(
        self, options: CaptureOptions, context: CheckContext, policy: StepPolicy, charge: Callable[[float], None]
    ) -> None:
        super().__init__()
        self._options, self._context, self._policy, self._charge = options, context, policy, charge
        self._enabled = {each for each in Invariant if options.includes(each.op)}
        self._checks_saved = Invariant.SAVED_TENSORS in self._enabled
        self._checks_regions = Invariant.RECOMPUTATION in self._enabled
        self._checks_memory = Invariant.OVERLAP in self._enabled
        self._saved = SavedTensorCheck(context, self._name_of, self._guard)
        self._saved_hooks = SavedHookCheck(context, self._name_of)
        self._recomputation, self._weights = RecomputationCheck(context), WeightSampler(context)
        self._overlaps, self._neighbours = OverlapCheck(context), NeighbourCheck(context)
        self._hooks: list[Any] = []
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        # The thread whose forward pass has the turn, or None, and the models that have run in that turn.
        self._thread: int | None = None
        self._models_run: set[int] = set()
        # The id of the model whose memory is being watched, and the names of its tensors by their addresses.
        self._watched_model = 0
        self._names: dict[int, str] = {}
        # The turn that pays, and the time that has not been charged yet.
        self._variant: tuple[int, bool, int] | None = None
        self._seconds = 0.0
        self._is_training = False
        # By the id of its `saved_tensors_hooks`: the region of each non-reentrant checkpoint that is running.
        self._blocks: dict[int, Region] = {}

    @property
    def counts(self) -> dict[str, int]:
        """By `Invariant.value`: how many comparisons have been made."""
        return dict(self._context.counts.copy())

    def install(self, pipeline: CapturePipeline) -> None:
        """Add the hooks. They only pass calls on outside a turn."""
        super().install(pipeline)
        if self._checks_saved or self._checks_regions:
            self._hooks.append(torch_hooks.FunctionHook(self._before_function, self._after_function))
            self._hooks += torch_hooks.around_saved_tensor_hooks(self._enter_hooks, self._leave_hooks)
        if self._checks_saved:
            self._hooks.append(torch_hooks.on_save_for_backward(self._on_save_for_backward))
        if self._checks_memory:
            self._hooks.append(torch_hooks.after_load(lambda *loaded: self._guard(self._on_load, *loaded)))
        if self._enabled:
            pipeline.operator_listener = self
            # A program without modules has no pass, so its first step has the turn from the start.
            if self._policy.update() is StepState.CHECKING:
                self._thread, self.needs_modules = threading.get_ident(), True

    def uninstall(self) -> None:
        """Remove the hooks."""
        super().uninstall()
        self._thread, self.needs_modules = None, False
        while self._hooks:
            self._hooks.pop().remove()

    def flush(self) -> None:
        """End the turn with its step, and start the comparisons that are left."""
        if self._seconds or self._thread is not None:
            try:
                with no_modes():
                    self._end_turn()
            except Exception as error:
                self.pipeline.internal_error(_WHERE, error)

    def finish(self) -> None:
        """Tell the server that this rank's weights are final."""
        self._weights.finish()

    # For the controller, which holds the pipeline's lock.

    def on_model_start(self, model: nn.Module, args: Any, frame: FrameType) -> bool:
        """Begin a turn if one is due, and return whether `needs_modules` has changed."""
        needed_modules = self.needs_modules
        if self._enabled and self.is_installed and self._has_turn(model):
            self._guard(self._begin_pass, model, args, frame)
        return self.needs_modules != needed_modules

    def _has_turn(self, model: nn.Module) -> bool:
        if self._models.get(id(model)) is not model:
            self._models[id(model)] = model
        is_own = self._thread == threading.get_ident()
        # One turn lasts until a model runs again, and leaves a pass of another thread alone.
        if not is_own and self._watched_model and any(each.ident == self._thread for each in threading.enumerate()):
            return False
        if not (is_own and self._models_run) or id(model) in self._models_run:
            if self._thread is not None:
                self._guard(self._end_turn)
            variant = id(model), torch.is_grad_enabled(), min(self._context.steps.completed, _EARLY_STEPS)
            if not (self._policy.take_turn(Invariant, variant) and ranks.is_process_checked(self._options.ranks)):
                return False
            self._thread, self._variant, self.needs_modules = threading.get_ident(), variant, True
        self._models_run.add(id(model))
        return True

    def on_module_start(self, module: nn.Module, args: Any, frame: FrameType) -> None:
        """Handle the start of a module, while `needs_modules`."""
        self._guard(self._on_module_start, module, args, frame)

    def on_module_end(self, module: nn.Module, output: Any) -> None:
        """Handle the end of a module, while `needs_modules`."""
        self._guard(self._on_module_end, module, output)

    def on_backward_start(self, roots: Any) -> None:
        """End the turn's forward pass, or pair a checkpoint's outputs if this backward pass is inside another."""
        self._is_training = True
        if self._thread is not None or self.needs_modules:
            self._guard(self._on_backward_start, roots)

    def on_backward_end(self) -> None:
        """Start the comparisons of a backward pass, and sample the weights of a program without an optimizer."""
        if not in_backward():
            if self._seconds:
                self._guard(self._end_turn)
            self._sample_weights(None)

    def on_update(self, optimizer: Any) -> None:
        """Sample the weights, if all ranks do so before this update."""
        if not in_backward():
            self._sample_weights(optimizer)

    # For the dispatch mode.

    def before_operator(self, kernel: Kernel, args: Args, kwargs: Kwargs) -> None:
        """Handle a call that is about to run."""
        if self._is_recording():
            self._guard(self._before_operator, kernel, args, kwargs)

    def after_operator(self, kernel: Kernel, args: Args, result: Any) -> None:
        """Handle a call that has run."""
        if self._checks_saved and self._is_recording():
            self._guard(self._saved.after_operator, kernel, args, result)
        if self._checks_memory and (kernel.ignores_values or kernel.ignores_first_argument):
            context = self._context
            if not (context.modules.stack.entries or context.steps.optimizer_name or in_backward()):
                self._guard(self._overlaps.after_loose_operator, kernel, args, result)

    # The turn.

    @never_compiled
    def _guard(self, handler: Callable[..., Any], *arguments: Any) -> Any:
        """Run a handler unseen by any mode, and note its time. An exception in it does not reach the user's code."""
        if not self._policy.is_on or is_capture_disabled() or is_jit_tracing() or in_func_transform() or in_fake_mode():
            return None
        began = thread_time()
        try:
            with self.pipeline.lock, no_modes():
                return handler(*arguments)
        except Exception as error:
            self.pipeline.internal_error(_WHERE, error)
            return None
        finally:
            self._seconds += thread_time() - began + _EVENT_SECONDS

    def _is_recording(self) -> bool:
        """Return whether the calling thread is in the turn's forward pass, or in the recomputation of a part of it."""
        if in_backward():
            return self.needs_modules and self._recomputation.is_recomputing_function()
        return self._thread == threading.get_ident()

    def _begin_pass(self, model: nn.Module, args: Any, frame: FrameType) -> None:
        """List the memory of all known models, since a script may call the layers of one model by themselves."""
        code = getattr(inspect.getattr_static(type(model), "forward"), "__code__", None)
        arguments = dict(zip(code.co_varnames[1:] if code else (), args, strict=False)) | _keywords_in(frame)
        memory = MemoryMap(self._context, [model, *self._models.values()], arguments)
        self._names |= {entry.start: entry.name for entry in memory.entries}
        self._watched_model = id(model)
        if self._checks_memory:
            self._overlaps.on_pass_start(memory)
            self._neighbours.on_pass_start(memory, is_training=self._is_training)

    def _end_pass(self) -> None:
        self._watched_model = 0
        self._overlaps.on_pass_end()
        self._neighbours.on_pass_end()

    def _end_turn(self) -> None:
        self._end_pass()
        self._neighbours.on_turn_end()
        self._recomputation.on_backward_end()
        self._saved.forget()
        self._thread, self._models_run, self._names = None, set(), {}
        self.needs_modules = self.is_installed and self._recomputation.awaits_modules
        self._settle()

    def _settle(self) -> None:
        began, reader = thread_time(), self._context.reader
        self._context.flush()
        seconds = self._seconds + reader.device_seconds + thread_time() - began
        self._seconds = reader.device_seconds = 0.0
        # The early passes do more, so they must not set the period of the later ones.
        if self._variant is not None and self._variant[-1] == _EARLY_STEPS:
            self._policy.charge_turn(Invariant, self._variant, seconds)
        elif self._context.steps.completed:
            self._charge(seconds)

    def _name_of(self, tensor: Tensor) -> str:
        values = local_values(tensor)
        return "" if values is None else self._names.get(values.data_ptr(), "")

    # Handlers.

    def _on_module_start(self, module: nn.Module, args: Any, frame: FrameType) -> None:
        is_recording = self._is_recording()
        if not (is_recording or in_backward()):
            return
        site, inputs = self._context.site_of(module), [args, _keywords_in(frame)]
        if self._checks_regions:
            self._recomputation.on_module_start(module, site, inputs)
        if is_recording and self._checks_saved:
            self._saved.visit(inputs, self._context.caller())
            self._saved.note_access(inputs, Access.MODULE, "a write to its input")
        if not in_backward():
            self._neighbours.on_module_start(module, site, inputs)
            if self._notes_first_pass():
                self._weights.first_pass.on_module_start(module, inputs)

    def _on_module_end(self, module: nn.Module, output: Any) -> None:
        is_recording = self._is_recording()
        if self._checks_regions and (is_recording or in_backward()):
            self._recomputation.on_module_end(module, output)
        if is_recording and self._checks_saved:
            self._saved.visit(output, self._context.site_of(module))
        if is_recording and not in_backward():
            self._neighbours.on_module_end(module)
            if self._notes_first_pass():
                self._weights.first_pass.on_module_end(module)
            if id(module) == self._watched_model:
                self._end_pass()
                self._settle()

    def _on_backward_start(self, roots: Any) -> None:
        if self._checks_saved and self._is_recording():
            self._saved.visit(roots, self._context.here())
        if in_backward():
            self._recomputation.on_nested_backward(roots)
        else:
            self._weights.first_pass.is_open = False

    def _before_operator(self, kernel: Kernel, args: Args, kwargs: Kwargs) -> None:
        if self._checks_saved:
            self._saved.before_operator(kernel, args, kwargs)
        if kernel.communicates:
            self._saved.communicating.update(region.name for region in self._recomputation.regions.forward[-1:])
        self._neighbours.before_operator(kernel, args, kwargs)
        if self._notes_first_pass():
            self._weights.first_pass.before_operator(kernel, args, kwargs)

    def _notes_first_pass(self) -> bool:
        return self._weights.first_pass.is_open and ranks.world_size() > 1

    def _before_function(self, function: Any, args: Any) -> Region | None:
        if (self._thread is None and not self.needs_modules) or not self._is_recording():
            return None
        return self._guard(self._on_function_start, function, args)  # type: ignore[no-any-return]

    def _on_function_start(self, function: Any, args: Any) -> Region:
        if self._checks_saved:
            self._saved.visit(args, self._context.here())
            self._saved.note_access(args, Access.FUNCTION, function.__name__)
        return self._recomputation.begin_region(function.__name__, args)

    def _on_save_for_backward(self, tensors: Any) -> None:
        if self._recomputation.regions.forward:
            self._guard(self._saved.on_save_for_backward, tensors)

    def _after_function(self, region: Region, function: Any, outputs: Any) -> None:
        self._recomputation.leave_region(region)
        self._guard(self._on_function_end, region, function, outputs)

    def _on_function_end(self, region: Region, function: Any, outputs: Any) -> None:
        nodes = (each.grad_fn for each in tensors_in(outputs) if each.requires_grad)
        node = next((each for each in nodes if isinstance(each, BackwardCFunction)), None)
        if node is not None and self._checks_regions:
            self._recomputation.end_region(region, node, outputs)
        if self._checks_saved:
            self._saved.on_function_end(node, function.__name__)

    def _enter_hooks(self, manager: Any) -> tuple[torch_hooks.Hook, torch_hooks.Hook] | None:
        self._saved.may_have_hooks = True
        if not self._is_recording():
            return None
        pack, unpack = manager.pack_hook, manager.unpack_hook
        name = (
            str(getattr(pack, "__qualname__", type(pack).__name__)).partition(".<locals>")[0].removesuffix(".__init__")
        )
        region = None
        # That module's other hooks collect what is recomputed.
        if getattr(pack, "__module__", "") == "torch.utils.checkpoint" and "recomput" not in name:
            if not self._checks_regions or (region := self._guard(self._recomputation.begin_region, name, ())) is None:
                return None
            self._blocks[id(manager)] = region
        elif not self._checks_saved or is_checkpoint(name):
            return None

        @never_compiled
        def pack_and_record(tensor: Tensor) -> Any:
            if region is not None:
                return _Packed(pack(tensor), self._guard(self._recomputation.on_packed, region, tensor))
            fingerprint = self._guard(self._context.take, tensor)  # the hook may free the tensor
            packed = pack(tensor)
            return _Packed(
                packed, fingerprint and self._guard(self._saved_hooks.on_packed, name, tensor, fingerprint, packed)
            )

        @never_compiled
        def unpack_and_compare(saved: _Packed) -> Any:
            if region is None:
                tensor = unpack(saved.packed)
                if saved.record is not None:
                    self._guard(self._saved_hooks.on_unpacked, saved.record, tensor)
                return tensor
            unpacking = self._recomputation.regions.unpacking
            unpacking.append(region)
            try:
                tensor = unpack(saved.packed)
            finally:
                unpacking.pop()
            if saved.record is not None:
                self._guard(self._recomputation.on_unpacked, region, saved.record, tensor)
            return tensor

        return pack_and_record, unpack_and_compare

    def _leave_hooks(self, manager: Any) -> None:
        if (region := self._blocks.pop(id(manager), None)) is not None:
            self._recomputation.leave_region(region)
            self._guard(self._recomputation.end_region, region)

    def _on_load(self, module: nn.Module, state: Any) -> None:
        if not ranks.is_process_checked(self._options.ranks) or self._context.modules.current:
            return
        names: dict[int, list[str]] = {}
        for listing in (module.named_parameters, module.named_buffers):
            for name, tensor in listing(remove_duplicate=False):
                names.setdefault(id(tensor), []).append(name)
        self._overlaps.on_load(MemoryMap(self._context, [module], {}), names, state)
        self._context.flush()

    def _sample_weights(self, optimizer: Any) -> None:
        options = self._options
        if Invariant.REPLICAS not in self._enabled or ranks.world_size() == 1:
            return
        due = self._weights.count_update(optimizer)
        is_selected = options.steps is None or self._context.steps.number in options.steps
        if due and is_selected and ranks.is_process_checked(options.ranks):
            earlier = self._seconds
            self._guard(self._weights.sample, [*self._models.values()], optimizer, *due)
            self._charge(self._seconds - earlier)
            self._seconds = earlier


def _keywords_in(frame: FrameType) -> dict[str, Any]:
    """Return the keyword arguments of a module's call, which torch passes to no global hook."""
    return variables_of(frame).get("kwargs") or {}

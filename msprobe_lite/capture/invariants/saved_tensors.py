"""Checks that each tensor which an autograd node has saved is unchanged when that node runs.

The tensors are read from the nodes. Saved-tensor hooks of ours would turn off torch's own check of versions.
"""

import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from msprobe_lite.capture import devices
from msprobe_lite.capture.invariants.context import CheckContext, Site
from msprobe_lite.capture.invariants.fingerprints import Fingerprint, local_values
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.torch_compat.state import current_autograd_node, in_backward, storage_id
from msprobe_lite.records.invariants import Invariant
from msprobe_lite.records.tree import tensors_in

_RAW = "_raw_saved_"
# Parts of the names of saved arguments that the operator itself writes, as BatchNorm does with its statistics.
_WRITTEN_BY_DESIGN = ("running_", "noise")
# The key in a node's `metadata`.
_SAVED = "msprobe_lite.saved"
# An older torch can show a saved tensor only by unpacking it, which would run the user's hook.
_SHOWS_HOOKS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")


class Access(IntEnum):
    """A later use of a saved tensor's memory. The higher, the likelier it is the one that changed it."""

    MODULE = 1
    ALIAS = 2
    FUNCTION = 3
    WRITE = 4
    # The node has begun to run, so no later use matters.
    USE = 5


@dataclass(eq=False, slots=True)
class _Saved:
    label: str
    fingerprint: Fingerprint
    # None for an attribute of `ctx`, whose version torch does not check.
    version: int | None
    site: Site
    step: int
    # Its name in the model, if it has one.
    name: str
    requires_grad: bool
    access: int = 0
    suspect: str = ""


class SavedTensorCheck:
    """Takes a fingerprint of each saved tensor as soon as its node is reachable, and another before the node runs.

    Args:
        context: Makes the comparisons and sends the findings.
        name_of: Returns the name of a weight or a buffer, or an empty string.
        guard: Runs a handler of a hook.
    """

    def __init__(self, context: CheckContext, name_of: Callable[[Tensor], str], guard: Callable[..., Any]) -> None:
        self._context, self._name_of, self._guard = context, name_of, guard
        self._by_storage: dict[int, list[_Saved]] = {}
        # The outputs of the last operator. They get their node only after the dispatch mode has returned them.
        self._last_outputs: list[weakref.ref[Tensor]] = []
        self._last_site = Site()
        self._last_stream: int | None = None
        self.may_have_hooks = False
        # By id: the fingerprints that the running Functions' inputs had when they were passed to `save_for_backward`.
        self._saved_inputs: dict[int, Fingerprint | None] = {}
        # The names of the Functions that start a collective. It may still be filling a buffer that they have saved.
        self.communicating: set[str] = set()

    def forget(self) -> None:
        """Drop what is kept only to name suspects. The nodes that have been seen are still checked."""
        self._by_storage, self._last_outputs, self._saved_inputs = {}, [], {}

    def before_operator(self, kernel: Kernel, args: Args, kwargs: Kwargs) -> None:
        """Look at what the previous operator has saved, before this one can change it."""
        self._visit_last_outputs()
        if kernel.written:
            named = kernel.named_arguments(args, kwargs)
            self.note_access([*map(named.get, kernel.written)], Access.WRITE, kernel.name.split(".")[1])

    def after_operator(self, kernel: Kernel, args: Args, result: Any) -> None:
        """Remember the outputs of an operator, whose node is complete by the next call."""
        if kernel.ignores_values:
            # What `.data` and `numpy` show of themselves is a view of the whole tensor.
            is_view = len(args) == 1 and type(result) is Tensor and not (result.is_nested or in_backward())
            if is_view and (source := local_values(args[0])) is not None and result.shape == source.shape:
                self.note_access(args, Access.ALIAS, "`.data`, `detach` or NumPy")
        elif torch.is_grad_enabled():
            outputs = [each for each in tensors_in(result) if type(each) is Tensor]
            self._last_outputs, self._last_site = [*map(weakref.ref, outputs)], self._context.here()
            self._last_stream = devices.stream_id(outputs[0].device) if outputs else None

    def visit(self, values: Any, site: Site) -> None:
        """Look at the new nodes that these tensors depend on. `site` is where they were made."""
        self._visit_last_outputs()
        self._last_outputs = []
        self.visit_nodes(map(_node_of, tensors_in(values)), site)

    def on_save_for_backward(self, tensors: Any) -> None:
        """Take fingerprints of a Function's inputs now, since its own kernel may be about to overwrite them."""
        self._saved_inputs = {id(each): self._context.take(each) for each in tensors_in(tensors) if each.requires_grad}

    def on_function_end(self, node: Any, name: str) -> None:
        """Look at what a Function has saved. If an earlier node has saved the same memory, it is a suspect."""
        inputs, self._saved_inputs = self._saved_inputs, {}
        if node is not None:
            self.note_access([tensor for _, tensor, _ in self._saved_by(node)], Access.FUNCTION, name)
            self.visit_nodes([each for each, _ in node.next_functions], site := self._context.here())
            # An input that the Function has marked as dirty is saved as another object, and so is read anew.
            self._record(node, site, inputs)

    def visit_nodes(self, nodes: Iterable[Any], site: Site) -> None:
        """Look at these nodes, and at all new ones before them."""
        waiting = [*nodes]
        while waiting:
            node = waiting.pop()
            if node is not None and (earlier := node.next_functions) and _SAVED not in node.metadata:
                self._record(node, site)
                waiting += [each for each, _ in earlier]

    def note_access(self, values: Any, access: Access, what: str) -> None:
        """Note that code may write these tensors now, so that a finding about one of them can name it."""
        for tensor in map(local_values, tensors_in(values) if self._by_storage else ()):
            for saved in self._by_storage.get(storage_id(tensor), ()) if tensor is not None else ():
                if access > saved.access:
                    here, verb = self._context.here(), "it was written by" if access is Access.WRITE else "suspect"
                    saved.access, saved.suspect = access, f"{verb} {what} in {here.with_line}"

    def _visit_last_outputs(self) -> None:
        for reference in self._last_outputs:
            tensor = reference()
            # On another stream, the operator may still be running.
            if tensor is None or devices.stream_id(tensor.device) != self._last_stream:
                continue
            if (node := _node_of(tensor)) is not None and not isinstance(node, BackwardCFunction):
                # While torch saves a node's outputs, it calls `detach`. So the node is looked at again each time.
                self.visit_nodes([each for each, _ in node.next_functions], self._last_site)
                self._record(node, self._last_site)

    def _record(self, node: Any, site: Site, taken: dict[int, Fingerprint | None] | None = None) -> None:
        known: dict[str, _Saved] = node.metadata.setdefault(_SAVED, {})
        had_any, context = bool(known), self._context
        for label, tensor, version in self._saved_by(node):
            if label in known or (not tensor.requires_grad and _describe_node(node) in self.communicating):
                continue
            fingerprint = (taken or {}).get(id(tensor)) or context.take(tensor)
            if fingerprint is None or (values := local_values(tensor)) is None:
                continue
            name = self._name_of(tensor)
            if not is_written_by_design(name):
                saved = _Saved(label, fingerprint, version, site, context.steps.number, name, tensor.requires_grad)
                known[label] = saved
                self._by_storage.setdefault(storage_id(values), []).append(saved)
        if known and not had_any:
            # The hooks must not refer to the node, or it would never be freed.
            reused: list[Any] = []
            is_function = isinstance(node, BackwardCFunction)
            node.register_prehook(lambda _: self._guard(self._before_node, known, reused if is_function else None))
            if is_function:
                node.register_hook(lambda *_: self._guard(self._after_function, reused))

    def _saved_by(self, node: Any) -> Iterator[tuple[str, Tensor, int | None]]:
        """Yield each tensor that a node holds without a hook of the user's, with its label and its version."""
        for attribute in _saved_attributes(node.__class__) if _SHOWS_HOOKS or not self.may_have_hooks else ():
            unpacked = "saved_tensors" if isinstance(node, BackwardCFunction) else attribute.removeprefix("_raw")
            try:
                slots = getattr(node, attribute if _SHOWS_HOOKS else unpacked)
            except RuntimeError:  # a backward pass has freed it
                continue
            name = "ctx.saved_tensors" if isinstance(node, BackwardCFunction) else attribute.removeprefix(_RAW)
            is_list = isinstance(slots, tuple)
            for position, slot in enumerate(slots if is_list else [slots]):
                tensor = slot if slot is None or not _SHOWS_HOOKS else None if slot.unpack_hook else slot.data
                if isinstance(tensor, Tensor) and not tensor.is_inference():
                    yield f"{name}[{position}]" if is_list else name, tensor, tensor._version
        if isinstance(node, BackwardCFunction):
            for name, value in [*vars(node).items()]:
                if not isinstance(value, dict) and _may_be_read(node._forward_cls, name):  # type: ignore[attr-defined]
                    for position, tensor in enumerate(tensors_in(value)):
                        yield f"ctx.{name}" + (f"[{position}]" if tensor is not value else ""), tensor, None

    def _before_node(self, known: dict[str, _Saved], reused: list[Any] | None) -> None:
        if (node := current_autograd_node()) is None:
            return
        for label, tensor, version in self._saved_by(node):
            # If the version has changed, torch raises an error of its own.
            if (saved := known.get(label)) is None or version != saved.version:
                continue
            if (now := self._context.take(tensor)) is None or now.shape != saved.fingerprint.shape:
                continue
            saved.access = Access.USE
            judge = partial(self._judge, _describe_node(node), saved, now)
            if reused is None:
                self._context.judge_later([saved.fingerprint, now], judge)
            else:
                reused.append((saved, tensor, now, judge))

    def _after_function(self, reused: list[Any]) -> None:
        while reused:
            saved, tensor, now, judge = reused.pop(0)
            after = self._context.take(tensor)
            self._context.judge_later([saved.fingerprint, now, after], partial(judge, after))

    def _judge(self, node: str, saved: _Saved, now: Fingerprint, after: Fingerprint | None = None) -> None:
        self._context.counts[Invariant.SAVED_TENSORS.value] += 1
        if saved.fingerprint.equals(now) or saved.fingerprint.dtype != now.dtype:
            return
        # A backward that writes the tensor itself uses it as a workspace, or has just fetched it again.
        if after is not None and not after.equals(now) and (not saved.requires_grad or after.equals(saved.fingerprint)):
            return
        advice = saved.suspect or "look for a kernel, `.data` or NumPy that writes it after it is saved"
        what = f"the tensor {saved.name}".rstrip()
        message = (
            f"{saved.site} gets wrong gradients in step {saved.step}: {what} that {node} saved "
            f"as `{saved.label}` changed {saved.fingerprint.difference(now)} before the backward pass used it; "
            f"{advice}; save a clone, or write elsewhere"
        )
        label = saved.name or saved.label
        self._context.report(Invariant.SAVED_TENSORS, saved.site, saved.step, "backward", now.device, label, message)


def is_written_by_design(name: str) -> bool:
    """Return whether a buffer of this name is saved for backward, and yet is updated by each forward pass."""
    return name.rpartition(".")[2].startswith(_WRITTEN_BY_DESIGN[0])


def writes_what_it_saves(node: Any) -> bool:
    """Return whether a node's operator updates some of the arguments that it saves."""
    return len(_saved_attributes(node.__class__)) < len(_all_saved_attributes(node.__class__))


def _node_of(tensor: Tensor) -> Any:
    # Asking a view for its node may make a new one, or raise. A view's own node saves no tensor.
    return (tensor._base if tensor._is_view() else tensor).grad_fn  # type: ignore[union-attr]


def _describe_node(node: Any) -> str:
    return str(node._forward_cls.__name__ if hasattr(node, "_forward_cls") else node.name())


@cache
def _all_saved_attributes(node_type: type) -> tuple[str, ...]:
    return tuple(name for name in dir(node_type) if name.startswith(_RAW))


@cache
def _saved_attributes(node_type: type) -> tuple[str, ...]:
    return tuple(name for name in _all_saved_attributes(node_type) if not any(map(name.count, _WRITTEN_BY_DESIGN)))


def _may_be_read(function: Any, attribute: str) -> bool:
    """Return whether a Function's backward may take its values from an attribute of `ctx`."""
    if attribute.endswith("main_grad"):  # Megatron's kernels add to it
        return False
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    # A backward that is this short hands `ctx` to another function.
    return code is None or attribute in code.co_names or len(code.co_names) <= 2

"""Checks that what a checkpoint recomputes in the backward pass equals what its forward pass computed.

A region is one call of an `autograd.Function`, or the block of torch's non-reentrant checkpoint. The inputs and outputs
of its modules are compared, and so are a Function's outputs and the tensors that the non-reentrant checkpoint saves.
"""

import re
import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from msprobe_lite.capture.invariants.context import CheckContext, Site
from msprobe_lite.capture.invariants.fingerprints import Difference, Fingerprint
from msprobe_lite.capture.invariants.module_state import ModuleState, generator_hash
from msprobe_lite.capture.invariants.saved_tensors import writes_what_it_saves
from msprobe_lite.capture.torch_compat.state import current_autograd_node, graph_task_id
from msprobe_lite.records.call import torch_name
from msprobe_lite.records.invariants import Invariant
from msprobe_lite.records.tree import tensors_in

_CHECKPOINT_NAME = re.compile("checkpoint|ckpt|recomput|remat", re.IGNORECASE)
# The key in a node's `metadata`.
_REGION = "msprobe_lite.region"
_TENSORS_PER_MODULE = 2
# The relative error that another kernel or another order of summation may cause. An accelerator may use TF32.
_ERROR_IN_16_BITS, _ERROR_ON_DEVICE, _ERROR_ON_HOST = 3e-2, 3e-3, 1e-4
# Rounding errors grow gradually through a region. A fault is this many times larger than all errors before it.
_JUMP = 8
# Rounding can send a few tokens to other experts, so this share of the elements must differ if no cause is seen.
_SHARE, _SHARE_WITH_RANDOM_DRAWS = 0.25, 0.05


def is_checkpoint(name: str) -> bool:
    """Return whether the name of a Function or of a hook says that it recomputes."""
    return _CHECKPOINT_NAME.search(name) is not None


@dataclass(eq=False, slots=True)
class _Visit:
    """One call of a module in the forward pass of a region."""

    site: Site
    state: ModuleState
    parent: "_Visit | None"
    inputs: list["_Value"] = field(default_factory=list)
    outputs: list["_Value"] = field(default_factory=list)
    draws: bool = False
    # Its state when it was run again.
    later_state: ModuleState | None = None


@dataclass(eq=False, slots=True)
class _Value:
    """A tensor of a region's forward pass."""

    kind: Literal["input", "output", "saved", "result"]
    order: int
    fingerprint: Fingerprint
    site: Site
    # The innermost module of the region that has computed it.
    visit: _Visit | None
    requires_grad: bool = True


class Region:
    """The forward pass of one region, and the tensors of its recomputation so far."""

    def __init__(self, name: str, site: Site, step: int, device: torch.device | None) -> None:
        self.name, self.site, self.step, self.device = name, site, step, device
        self.is_checkpoint = is_checkpoint(name)
        self.generators, self.draws = generator_hash(device) if self.is_checkpoint else 0, False
        # By the module's id and the number of its call.
        self.visits: dict[tuple[int, int], _Visit] = {}
        self.results: list[_Value] = []
        self.values = 0
        # The calls of each module, and those that are running, in the forward pass and then in the recomputation.
        self.calls = Counter[int]()
        self.running: list[tuple[int, _Visit | None]] = []
        self.graph_task: int | None = None
        self.pairs: list[tuple[_Value, Fingerprint]] = []
        # The first module of the recomputation that the forward pass did not run.
        self.stranger: Site | None = None

    def add(self, kind: Any, fingerprint: Fingerprint, site: Site, requires_grad: bool = True) -> _Value:
        """Return the record of the next tensor of the forward pass."""
        self.values += 1
        visit = self.running[-1][1] if self.running else None
        return _Value(kind, self.values, fingerprint, site, visit, requires_grad)


class _ThreadRegions(threading.local):
    def __init__(self) -> None:
        # Those whose forward pass is running, and the non-reentrant ones that are asked for a saved tensor.
        self.forward: list[Region] = []
        self.unpacking: list[Region] = []


class RecomputationCheck:
    """Records the forward pass of each region, and pairs its tensors with those of its recomputation."""

    def __init__(self, context: CheckContext) -> None:
        self._context, self.regions = context, _ThreadRegions()
        self._awaited: weakref.WeakSet[Region] = weakref.WeakSet()
        self._recomputed: list[Region] = []

    @property
    def awaits_modules(self) -> bool:
        """Whether a backward pass may still run the modules of a recorded region again."""
        return bool(self._awaited or self._recomputed)

    def is_recomputing_function(self) -> bool:
        """Return whether the calling thread is in the backward of a recorded Function, whose new nodes will run."""
        node = current_autograd_node()
        return isinstance(node, BackwardCFunction) and _REGION in node.metadata and not self.regions.unpacking

    def begin_region(self, name: str, inputs: Any) -> Region:
        """Start recording a region. The caller must call `leave_region`, also after an exception."""
        device = next((tensor.device for tensor in tensors_in(inputs)), None)
        region = Region(name, self._context.here(), self._context.steps.number, device)
        # A signal handler's exception can leave a region behind.
        self.regions.forward = [*(each for each in self.regions.forward if each.step + 1 >= region.step), region]
        return region

    def leave_region(self, region: Region) -> None:
        """Stop recording a region."""
        self.regions.forward = [each for each in self.regions.forward if each is not region]

    def end_region(self, region: Region, node: Any = None, outputs: Any = None) -> None:
        """Finish a region's forward pass. A Function's region is kept by its node."""
        if not (region.is_checkpoint or region.visits):
            return
        region.draws = region.is_checkpoint and region.generators != generator_hash(region.device)
        if region.visits:
            self._awaited.add(region)
        if node is not None:
            node.metadata[_REGION] = region
            region.running.clear()
            taken = (self._context.take(each) for each in tensors_in(outputs) if each.is_floating_point())
            region.results = [region.add("result", each, region.site) for each in taken if each is not None]

    def on_module_start(self, module: nn.Module, site: Site, inputs: Any) -> None:
        """Record the inputs and the state of a module that starts in a region, or in its recomputation."""
        again = self._recomputing()
        if not (again or self.regions.forward):
            return
        fingerprints = self._take(inputs)
        state = ModuleState(module, fingerprints[0].device if fingerprints else None)
        if again is not None:
            visit = again.visits.get((id(module), again.calls[id(module)]))
            again.calls[id(module)] += 1
            again.running.append((id(module), visit))
            if visit is None:
                again.stranger = again.stranger or site
            else:
                visit.later_state = state
                again.pairs += zip(visit.inputs, fingerprints, strict=False)
        for region in self.regions.forward:
            visit = _Visit(site, state, region.running[-1][1] if region.running else None)
            visit.inputs = [region.add("input", each, site) for each in fingerprints]
            region.visits[id(module), region.calls[id(module)]] = visit
            region.calls[id(module)] += 1
            region.running.append((id(module), visit))

    def on_module_end(self, module: nn.Module, output: Any) -> None:
        """Record the outputs of such a module. They are None if the recomputation has stopped early."""
        again = self._recomputing()
        inside = [each for each in (again, *self.regions.forward) if each and each.running]
        inside = [each for each in inside if each.running[-1][0] == id(module)]
        fingerprints = self._take(output) if inside else []
        for region in inside:
            if (visit := region.running[-1][1]) is not None and region is again:
                region.pairs += zip(visit.outputs, fingerprints, strict=False)
            elif visit is not None:
                visit.outputs = [region.add("output", each, visit.site) for each in fingerprints]
                visit.draws = visit.state.has_drawn_since()
            region.running.pop()

    def on_packed(self, region: Region, tensor: Tensor) -> _Value | None:
        """Record a tensor that the non-reentrant checkpoint will recompute, in place of saving it."""
        if (fingerprint := self._context.take(tensor)) is None:
            return None
        if region.device is None:  # the hooks are not told the inputs
            region.device, region.generators = fingerprint.device, generator_hash(fingerprint.device)
        return region.add("saved", fingerprint, self._context.here(), tensor.requires_grad)

    def on_unpacked(self, region: Region, value: _Value, tensor: Tensor) -> None:
        """Pair that tensor with its recomputation."""
        # A mask need not look like one: an NPU's dropout saves it as bits.
        visit = value.visit
        is_redrawn = visit and visit.draws and visit.later_state and visit.state.has_other_generator(visit.later_state)
        if (value.requires_grad or is_redrawn or _is_mask(tensor)) and (now := self._context.take(tensor)) is not None:
            self._enter(region).pairs.append((value, now))

    def on_nested_backward(self, roots: Any) -> None:
        """Pair a Function's outputs with the tensors from which its backward starts a backward pass of its own."""
        if self.regions.unpacking or (region := self._recomputing()) is None:
            return
        unmatched, only_scalars = list(region.results), all(not each.fingerprint.shape for each in region.results)
        taken = [each for each in map(self._context.take, tensors_in(roots)) if each is not None]
        for now in taken:
            alike = [each for each in unmatched if each.fingerprint.shape == now.shape]
            # Outputs without a gradient are left out, so it must be certain which one this is.
            is_certain = len(taken) == len(region.results) or len(alike) == 1
            if alike and is_certain and (now.shape or only_scalars):
                unmatched.remove(alike[0])
                region.pairs.append((alike[0], now))

    def on_backward_end(self) -> None:
        """Have the regions judged that this backward pass has recomputed."""
        regions, self._recomputed = self._recomputed, []
        # In the order of the forward pass, so that the first finding is the first layer's.
        for region in reversed(regions):
            self._awaited.discard(region)
            pairs, region.pairs = sorted(region.pairs, key=lambda pair: pair[0].order), []
            fingerprints = [each for value, now in pairs for each in (value.fingerprint, now)]
            if pairs:
                self._context.judge_later(fingerprints, partial(self._judge, region, pairs))

    def _take(self, values: Any) -> list[Fingerprint]:
        tensors = tensors_in(values)[:_TENSORS_PER_MODULE]
        return [each for each in map(self._context.take, tensors) if each is not None]

    def _recomputing(self) -> Region | None:
        if self.regions.unpacking:
            return self._enter(self.regions.unpacking[-1])
        node = current_autograd_node()
        region = node.metadata.get(_REGION) if isinstance(node, BackwardCFunction) else None
        return None if region is None else self._enter(region)

    def _enter(self, region: Region) -> Region:
        if region.graph_task != graph_task_id():
            region.graph_task, region.calls, region.running = graph_task_id(), Counter(), []
            self._recomputed.append(region)
        return region

    def _judge(self, region: Region, pairs: list[tuple[_Value, Fingerprint]]) -> None:
        first_value, first_now = pairs[0]
        # An adjoint solver or a reversible layer also runs its modules again, but on other inputs.
        if not (region.is_checkpoint or (first_value.kind == "input" and first_value.fingerprint.equals(first_now))):
            return
        self._context.counts[Invariant.RECOMPUTATION.value] += 1
        changed = [(value, now) for value, now in pairs if not value.fingerprint.equals(now)]
        # A checkpoint may recompute in chunks, and torch itself refuses other shapes where they matter.
        changed = [(value, now) for value, now in changed if value.fingerprint.shape == now.shape]
        # What a module saves may depend on its kernel's order of work, so its output decides if there is one.
        ended = {value.visit for value, _ in pairs if value.kind == "output"}
        changed = [(value, now) for value, now in changed if value.kind != "saved" or value.visit not in ended]
        allowed = _allowed_error(region, pairs)
        found = _first_fault(region, changed, allowed)
        if found and (_causes(*found[:2]) or not _is_undone(found[0], pairs, allowed / _JUMP)):
            self._report(region, *found)

    def _report(self, region: Region, value: _Value, now: Fingerprint, difference: Difference) -> None:
        site, what = value.site, {"saved": "a tensor that it saves for backward"}.get(value.kind, "its output")
        if value.kind == "input":
            site, what = value.visit.site if value.visit else region.site, f"the input of {value.site}"
            site = site if site.module else value.site
        elif value.kind == "result":
            what = f"the output of {region.name}"
        causes = _causes(value, now) or [_likely_cause(region, value)]
        message = (
            f"{site} is recomputed differently in step {region.step}, so its gradients are wrong: {what} differs "
            f"{difference} from the checkpoint's forward pass; {'; '.join(causes[:3])}"
        )
        site = site._replace(source=site.source or region.site.source)
        self._context.report(Invariant.RECOMPUTATION, site, region.step, "recompute", now.device, value.kind, message)


def _is_mask(tensor: Tensor) -> bool:
    """Return whether the running node multiplies its gradient by this tensor, as dropout does by its mask.

    Other tensors without a gradient may be workspaces, which hold anything.
    """
    node = current_autograd_node()
    if node is None or isinstance(node, BackwardCFunction) or writes_what_it_saves(node):
        return False
    shapes = [each.shape for each in getattr(node, "_input_metadata", ()) if not each.is_nested_tensor]
    if len(shapes) != 1 or len(shapes[0]) != tensor.dim() or not tensor.dim():
        return False
    return all(size in (1, full) for size, full in zip(tensor.shape, shapes[0], strict=True))


def _allowed_error(region: Region, pairs: list[tuple[_Value, Fingerprint]]) -> float:
    dtypes = {value.fingerprint.dtype for value, _ in pairs}
    has_autocast = any(visit.state.autocast for visit in region.visits.values())
    if has_autocast or any(dtype.is_floating_point and dtype.itemsize <= 2 for dtype in dtypes):
        return _ERROR_IN_16_BITS
    return _ERROR_ON_HOST if all(now.device.type == "cpu" for _, now in pairs) else _ERROR_ON_DEVICE


def _first_fault(
    region: Region, changed: list[tuple[_Value, Fingerprint]], allowed: float
) -> tuple[_Value, Fingerprint, Difference] | None:
    """Return the first tensor whose change a kernel that is not deterministic does not explain."""
    first, noise = None, 0.0
    min_share = _SHARE_WITH_RANDOM_DRAWS if region.draws else _SHARE
    for value, now in changed:
        difference = value.fingerprint.difference(now)
        if _precision_change(value, now):
            return first or (value, now, difference)
        # Atomics may sort tokens into another order. Integers, such as those of that order, show in what follows.
        has_cause = bool(_causes(value, now))
        is_index = not (now.dtype.is_floating_point or now.dtype is torch.bool or has_cause)
        if is_index or (difference.is_reordered and value.requires_grad):
            continue
        if difference.error <= max(allowed / (4 if has_cause else 1), _JUMP * noise):
            noise = noise if first else max(noise, difference.error)
            continue
        first = first or (value, now, difference)
        if has_cause or (difference.share >= min_share and (value.kind == "result" or not difference.is_tail)):
            return first
    return None


def _is_undone(fault: _Value, pairs: list[tuple[_Value, Fingerprint]], allowed: float) -> bool:
    """Return whether the module or the Function around a changed tensor still gives the same outputs."""
    around, visit = set[_Visit | None](), fault.visit
    while visit is not None:
        around.add(visit)
        visit = visit.parent
    ends = [
        pair for pair in pairs if pair[0].kind == "result" or (pair[0].kind == "output" and pair[0].visit in around)
    ]
    outermost = [(value, now) for value, now in ends if value.visit is ends[-1][0].visit]
    return bool(outermost) and all(
        value.fingerprint.shape == now.shape and value.fingerprint.difference(now).error <= allowed
        for value, now in outermost
    )


def _precision_change(value: _Value, now: Fingerprint) -> str:
    visit = value.visit
    if visit and visit.later_state and (change := visit.state.autocast_change(visit.later_state)):
        return change
    if (old := value.fingerprint.dtype) != now.dtype:
        return f"it was {torch_name(old)} and is now {torch_name(now.dtype)}: restore the autocast state"
    return ""


def _causes(value: _Value, now: Fingerprint) -> list[str]:
    """Return what has changed in the modules that computed the tensor, from the innermost outwards."""
    causes, visit = [_precision_change(value, now)], value.visit
    while visit is not None and not any(causes):
        if visit.later_state is not None:
            owner = (
                "its" if visit.site.module == value.site.module and value.kind != "input" else f"{visit.site.module}'s"
            )
            causes += visit.state.changes(visit.later_state, owner, draws=visit.draws)
        visit = visit.parent
    return [*filter(None, causes)]


def _likely_cause(region: Region, value: _Value) -> str:
    skipped = next((visit.site for visit in region.visits.values() if visit.later_state is None), None)
    if region.stranger and skipped:
        return f"it runs {region.stranger} in place of {skipped}: look for a closure over a loop's variable"
    if region.draws:
        return "it draws random numbers: restore the state of each generator, as preserve_rng_state=True does"
    if value.order == 1 and value.kind == "input":
        return "look for a write to the checkpoint's input, or to a variable that its function reads"
    return "look for a generator of its own, or a flag, a global or a cache that changes before the backward pass"

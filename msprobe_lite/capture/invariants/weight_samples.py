"""Samples the weights of each rank after agreed numbers of updates, so that the server can compare their copies."""

import gc
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace as replace_call
from typing import Any

import msgspec
import torch
import torch.distributed as distributed
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from msprobe_lite.capture import devices
from msprobe_lite.capture.invariants.context import CheckContext
from msprobe_lite.capture.invariants.fingerprints import can_read, joined, lattice, local_values, split_bytes
from msprobe_lite.capture.kernel import Args, Kernel, Kwargs
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.snapshot.host_copy import HostCopy
from msprobe_lite.capture.sources.collective_context import context_of
from msprobe_lite.errors import NotCapturable
from msprobe_lite.records.call import Call
from msprobe_lite.records.invariants import (
    SAMPLED_ELEMENTS,
    SAMPLES_ARGUMENT,
    Exchange,
    Invariant,
    Weight,
    WeightSamples,
)
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import Result, Status
from msprobe_lite.records.tree import tensors_in

_MAX_PERIOD = 128
_MAX_WEIGHTS, _MAX_EXCHANGES = 2048, 4096
# The series of a program that updates its weights without an optimizer.
_BACKWARD_PASSES = "backward"
_EXPERT_NAME = re.compile("(?<!shared_)expert", re.IGNORECASE)
# A collective of so few elements carries a loss or a count, and no activations.
_MAX_LOGGED_ELEMENTS = 3
_SUMMED_COLUMNS = 16


def is_sampled_after(updates: int) -> bool:
    """Return whether all ranks sample after so many updates: each of the first 8, then 4 in each doubling."""
    return updates % min(1 << max(updates.bit_length() - 3, 0), _MAX_PERIOD) == 0


class FirstPass:
    """Notes the order of the weights' first uses and of the exchanges, until the first backward pass."""

    def __init__(self) -> None:
        self.is_open, self.saw_calls = True, False
        self.exchanges: list[Exchange] = []
        # By the id of a parameter.
        self.positions: dict[int, int] = {}
        self.roles: dict[int, Any] = {}
        self._has_begun, self._count = False, 0

    def on_module_start(self, module: nn.Module, inputs: Any) -> None:
        """Find the module's vectors that cover a whole axis of its input, as a shard of one would not."""
        self._has_begun = True
        parameters = [each for each in module._parameters.values() if each is not None]
        first = next((each for each in tensors_in(inputs) if not each.is_nested), None)
        if first is not None and all(not nn.parameter.is_lazy(each) and each.dim() == 1 for each in parameters):
            for parameter in parameters:
                if len(parameter) in (*first.shape[-1:], *first.shape[1:2]):
                    is_per_head = first.dim() > 3 and len(parameter) == first.shape[-1]
                    self.roles.setdefault(id(parameter), "head_norm" if is_per_head else "norm")

    def on_module_end(self, module: nn.Module) -> None:
        """Give a position to the module's weights that no operator was seen to use."""
        self._number(module._parameters.values())

    def before_operator(self, kernel: Kernel, args: Args, kwargs: Kwargs) -> None:
        """Give positions to the weights that a call uses, and to the call if it exchanges activations."""
        tensors = tensors_in(args)
        self.saw_calls |= self._has_begun
        if self._has_begun and not kernel.communicates:
            self._number(each for each in tensors if isinstance(each, nn.Parameter))
        # A stage of a pipeline receives before its model runs. Weights are broadcast at the start, and by DDP.
        pattern = kernel.collective.pattern if kernel.collective else ""
        if not kernel.communicates or kernel.is_wait or (pattern and not self._has_begun):
            return
        if max((each.numel() for each in tensors), default=0) > _MAX_LOGGED_ELEMENTS:
            try:
                group = context_of(kernel.named_arguments(args, kwargs)) if pattern else None
            except NotCapturable:
                group = None
            if not (group and group.is_from_ddp) and len(self.exchanges) < _MAX_EXCHANGES:
                self._count += 1
                self.exchanges.append(Exchange(self._count, pattern, group.members if group else ()))

    def _number(self, parameters: Any) -> None:
        for parameter in parameters:
            self._count += 1
            self.positions.setdefault(id(parameter), self._count)


class WeightSampler:
    """Sends samples of all weights and gradients when an update begins.

    The weights are then those that the forward pass has used, so any that are gathered late have arrived.
    """

    def __init__(self, context: CheckContext) -> None:
        self._context, self.first_pass = context, FirstPass()
        # By series. An optimizer's is its number in the order of their first steps.
        self._updates = Counter[str]()
        self._series: dict[int, str] = {}
        self._wrappers: list[Any] | None = None
        self._last_call: Call | None = None

    def count_update(self, optimizer: Any) -> tuple[str, int] | None:
        """Count an update, or with None a backward pass. Return its series and number if it is to be sampled."""
        if optimizer is None and self._series:
            return None
        series = (
            _BACKWARD_PASSES if optimizer is None else self._series.setdefault(id(optimizer), str(len(self._series)))
        )
        updates = self._updates[series]
        self._updates[series] += 1
        return (series, updates) if is_sampled_after(updates) else None

    def sample(self, models: Sequence[nn.Module], optimizer: Any, series: str, updates: int) -> None:
        """Start copying the samples, and have them sent once they have arrived. Call this inside `no_modes`."""
        weights, parts = [], defaultdict[torch.device, list[tuple[int, str, Tensor]]](list)
        found = sorted(self._weights_of(models, optimizer), key=lambda each: len(each[0].shape))
        for number, (weight, parameter) in enumerate(found[:_MAX_WEIGHTS]):
            weights.append(weight)
            # Before the gradients of a program without an optimizer are reduced, they say nothing.
            gradient = getattr(parameter, "main_grad", parameter.grad if parameter.is_leaf else None)
            for name, tensor in (("values", parameter), ("gradient", gradient if optimizer else None)):
                values = local_values(tensor)
                if values is not None and tuple(values.shape) == weight.shape and can_read(values):
                    parts[values.device].append((number, name, _samples_of(values.detach(), weight.role)))
        copies = {device: HostCopy(joined([e[2] for e in own]), blocking=False) for device, own in parts.items()}
        places = {device: [(number, name, 4 * len(e)) for number, name, e in own] for device, own in parts.items()}
        exchanges = tuple(self.first_pass.exchanges) if self.first_pass.saw_calls else None
        origin = Origin(current_rank(), self._context.steps.number, "optimizer")

        def send() -> None:
            for device, own in places.items():
                for (number, name, _), data in zip(own, split_bytes(copies[device], [e[2] for e in own]), strict=True):
                    weights[number] = replace(weights[number], **{name: data})
            self._send(
                header, WeightSamples(series, updates, tuple(each for each in weights if each.values), exchanges)
            )

        if copies:
            op = Invariant.REPLICAS.op
            header = Call(op, origin, devices.describe(next(iter(copies))), verdict=Result(op, origin, Status.PASS))
            self._last_call = header
            self._context.counts[Invariant.REPLICAS.value] += len(weights)
            self._context.copy_queue.on_complete(copies, send, sum(copy.nbytes for copy in copies.values()))

    def finish(self) -> None:
        """Tell the server that no more samples follow, so that it need not wait for copies to be averaged."""
        if (header := self._last_call) is not None:
            self._last_call, last = None, WeightSamples("", 0, is_last=True)
            self._context.copy_queue.on_complete((), lambda: self._send(header, last), nbytes=1)

    def _send(self, header: Call, samples: WeightSamples) -> None:
        arguments = {SAMPLES_ARGUMENT: msgspec.json.encode(samples).decode()}
        self._context.stats.send(replace_call(header, arguments=arguments))

    def _weights_of(self, models: Sequence[nn.Module], optimizer: Any) -> Iterator[tuple[Weight, Tensor]]:
        context, first_pass, ddp_groups = self._context, self.first_pass, self._ddp_groups(models)
        seen: set[int] = set()
        names = Counter[str]()
        for module in (module for model in models for module in model.modules() if module._parameters):
            site, path = context.site_of(module), context.modules.path_in_model(module)
            for attribute, parameter in module._parameters.items():
                name = f"{path}.{attribute}" if path else attribute
                if parameter is None or id(parameter) in seen or context.is_excluded(name):
                    continue
                if (values := local_values(parameter)) is None:
                    continue
                seen.add(id(parameter))
                # Models of one class that run side by side have the same names.
                names[name] += 1
                name += f" #{names[name]}" if names[name] > 1 else ""
                group, declared_by = ddp_groups.get(id(parameter)) or _dtensor_group(parameter)
                if group is None:
                    continue
                role: Any = "embedding" if isinstance(module, nn.Embedding) else first_pass.roles.get(id(parameter))
                weight = Weight(
                    name,
                    site.module,
                    site.module_class,
                    tuple(values.shape),
                    role=role or "other",
                    is_shard=_is_shard(name, parameter),
                    copy_group=group,
                    declared_by=declared_by,
                    position=first_pass.positions.get(id(parameter), 0),
                )
                yield weight, parameter

    def _ddp_groups(self, models: Sequence[nn.Module]) -> dict[int, tuple[str | None, str]]:
        """Return the group of each parameter that DDP keeps equal, and None as the group of one that it does not."""
        if self._wrappers is None:  # a script that calls `model.module` by mistake never runs the wrapper
            objects = [*gc.get_objects(), *(module for model in models for module in model.modules())]
            found = {each for each in objects if issubclass(type(each), DistributedDataParallel)}
            self._wrappers = [*map(weakref.ref, found)]
        groups: dict[int, tuple[str | None, str]] = {}
        # One whose constructor has raised has no reducer.
        for wrapper in (each for reference in self._wrappers if hasattr(each := reference(), "reducer")):
            hooks = (getattr(hook, "__name__", "") for hook, _ in getattr(wrapper, "_comm_hooks", ()))
            is_local = any("local" in name.lower() for name in hooks) or not wrapper.require_backward_grad_sync
            members = distributed.get_process_group_ranks(wrapper.process_group)
            for name, parameter in wrapper.module.named_parameters():
                # Under `join`, a rank that has run out of batches counts fewer updates from then on.
                if wrapper._join_config.enable or name in wrapper.parameters_to_ignore:
                    groups[id(parameter)] = None, ""
                elif not (is_local or hasattr(parameter, "device_mesh")):
                    groups[id(parameter)] = f"{members[0]} {hash(tuple(members))}", "DistributedDataParallel"
        return groups


def _dtensor_group(parameter: Any) -> tuple[str | None, str]:
    """Return the group of a DTensor's equal shards, an empty one for a plain tensor, or None if it has no copies."""
    if (mesh := getattr(parameter, "device_mesh", None)) is None:
        return "", ""
    place, placements = mesh.get_coordinate(), parameter.placements
    if place is None or any(each.is_partial() for each in placements):
        return None, ""
    first = tuple(0 if each.is_replicate() else index for index, each in zip(place, placements, strict=True))
    return f"mesh {int(mesh.mesh[first])}", "its DTensor placement"


def _is_shard(name: str, parameter: Tensor) -> bool:
    """Return whether Megatron, DeepSpeed or FSDP has marked it as split, or it belongs to an expert."""
    marks = vars(parameter)
    is_marked = marks.get("tensor_model_parallel") or marks.get("allreduce") is False or "ds_id" in marks
    return bool(is_marked or _EXPERT_NAME.search(name) or "_fsdp_flattened" in marks or "_flat_param" in name)


def _samples_of(values: Tensor, role: str) -> Tensor:
    samples = lattice(values, SAMPLED_ELEMENTS).to(torch.float32, copy=True).reshape(-1)
    if role != "embedding" or values.dim() != 2:
        return samples
    # A batch changes only a few rows.
    columns = values[:, :: max(values.shape[1] // _SUMMED_COLUMNS, 1)]
    return joined([samples, columns.sum(0, dtype=torch.float32)])

"""Captures this rank's part of a fused operator that computes and communicates.

Such a kernel runs on the caller's stream, so its output is read like any other kernel's. Every member takes its slice
from the same seed, and the server joins the slices.
"""

import random
from dataclasses import replace
from typing import Any

import torch
from torch.distributed import distributed_c10d

from msprobe_lite.capture.devices import query_or_none
from msprobe_lite.capture.kernel import Kwargs
from msprobe_lite.capture.sampled_call import OnResult, SampledCall
from msprobe_lite.capture.snapshot.call import attach_defaults
from msprobe_lite.capture.snapshot.copy_queue import CopyQueue
from msprobe_lite.capture.snapshot.sliced import SlicedSnapshot
from msprobe_lite.capture.sources.collective_context import CollectiveContext, context_of
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.errors import NotCapturable
from msprobe_lite.operators.slicing.slicer import slicers_for
from msprobe_lite.records.metadata import CollectivePart

# The limit for one member's slice. It does not follow the step's budget, which differs between the members.
_MAX_BYTES = 64 << 20


def named_context(op: str, arguments: Kwargs, device: torch.device) -> CollectiveContext:
    """Return the context of a call that names its group by the name of HCCL's communicator, or by torch's.

    The context's name includes the operator, so that the calls of each are counted and sampled by themselves.

    Raises:
        NotCapturable: No process group has that name.
    """
    name = arguments.get("hcom") or arguments["group_ep"]
    for group in list(distributed_c10d._world.pg_group_ranks):
        if name in (group.group_name, _communicator_name(group, device)):
            return replace(context_of({"group_name": group}), name=f"{op} in {group.group_name}")
    raise NotCapturable(f"no process group has the communicator `{name}`, so its members are unknown")


def _communicator_name(group: Any, device: torch.device) -> str | None:
    # Creating a communicator would wait for the other ranks. The first argument only has to name the current device.
    name: str | None = query_or_none(lambda: group._get_backend(device).get_hccl_comm_name(device.index, False))
    return name


def capture_slice(
    sampled: SampledCall, arguments: Kwargs, part: CollectivePart, sequence: int | None, copy_queue: CopyQueue
) -> OnResult:
    """Copy this member's slice of the inputs, and return the function that copies the outputs and sends the call."""
    kernel, device = sampled.kernel, sampled.info.device
    header = replace(attach_defaults(sampled.header, kernel, arguments), collective=part)
    with no_modes():
        if not (slicers := slicers_for(kernel.spec.slicing, kernel.op, arguments)):
            raise NotCapturable("it communicates with other ranks, and its slicing rule does not cover this call")
        snapshot = SlicedSnapshot(
            [(each, 0) for each in slicers], arguments, _MAX_BYTES, random.Random(part.seed), device
        )
    sampled.charge(nbytes=snapshot.nbytes)

    def send() -> None:
        with no_modes():
            call = snapshot.to_call(header)
        sampled.send(replace(call, arguments={"sequence": sequence}))

    def on_result(result: Any) -> None:
        with no_modes():
            snapshot.copy_outputs(result)
        copy_queue.on_complete([device], send, snapshot.nbytes + 1)

    return on_result

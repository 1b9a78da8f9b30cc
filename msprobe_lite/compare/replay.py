"""Runs a recorded call again: in fp64, in its own dtypes, or with noise on its inputs."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions import NotModelled, Partly, Reference, Unspecified, reference_for
from msprobe_lite.bench_functions.registry import HiddenDropout
from msprobe_lite.compare.limits import OutOfMemory, is_out_of_memory
from msprobe_lite.compare.numbers import SMALLEST_NORMAL, is_inexact, is_subnormal, real_dtype
from msprobe_lite.operators import kinds, schemas
from msprobe_lite.operators.names import family
from msprobe_lite.records.call import DTYPES, Call, DeviceName, Snapshot, leaves, map_leaves
from msprobe_lite.records.result import SkipCause

CPU = torch.device("cpu")
# Arguments that concern the device under test, not the mathematics.
_OVERRIDES = {"non_blocking": False, "pin_memory": None}
_OVERRIDES_WHEN_WIDENED = {"half_to_float": False}
_DEFAULT_EPS_FOLLOWS_DTYPE = ("rms_norm", "_fused_rms_norm")

# By label: "output 0", "output 1", ..., and each tensor argument as the call left it.
Outcome = dict[str, Any]
# Is given a recorded argument and the value built from it, and returns the value to use.
Alteration = Callable[[Any, Any], Any]
# Stands for the recorded argument, where the value is what one step of a function of many kernels has computed.
INTERMEDIATE: Any = object()


class CannotJudge(Exception):
    """The message is the reason for a SKIP."""

    def __init__(self, reason: str, cause: SkipCause = SkipCause.OTHER) -> None:
        super().__init__(reason)
        self.cause = cause


def cause_of_refusal(error: NotModelled) -> SkipCause:
    return SkipCause.DROPOUT if isinstance(error, HiddenDropout) else SkipCause.NO_REFERENCE


def output_label(position: int) -> str:
    return f"output {position}"


def first_line(error: BaseException) -> str:
    return (str(error).strip().partition("\n")[0] or type(error).__name__)[:240]


class Replay:
    # One kernel, as against a user's function of many, each of which rounds.
    is_one_kernel = True
    # Whether autocast may have chosen the results' dtypes. It has other lists of operators on each device.
    may_cast = False

    def __init__(self, call: Call, device: torch.device, reading: str = "", reference: Reference | None = None) -> None:
        self._reference = reference or reference_for(call.op)
        if self._reference and call.defaults:
            call = replace(call, arguments=call.arguments | self._reference.named_among(call.defaults))
        self.call, self.device, self._reading = call, device, reading
        self._uploaded: dict[Snapshot, Tensor] = {}
        self._place = self.native_place = device
        self._overload = schemas.find(call.op)
        if self._reference is None and (reason := _why_not_replayable(call, self._overload)):
            raise CannotJudge(reason, SkipCause.NO_REFERENCE)
        self.arguments = schemas.with_defaults(self._overload, call.arguments) if self._overload else call.arguments
        self.tensors = {label: value for label, value in leaves(call.arguments) if isinstance(value, Snapshot)}

    def on(self, snapshot: Snapshot, place: torch.device | None = None) -> Tensor:
        """Not to be written. Each tensor goes to the judging device once, and nothing waits for that."""
        values = self._values_on(snapshot, place or self.device)
        return values if values.shape == snapshot.shape else values.expand(snapshot.shape)

    def _values_on(self, snapshot: Snapshot, place: torch.device) -> Tensor:
        if place.type == "cpu":
            return snapshot.values
        if snapshot not in self._uploaded:
            self._uploaded[snapshot] = snapshot.values.to(place, non_blocking=True)
        return self._uploaded[snapshot]

    @property
    def has_reference(self) -> bool:
        return self._reference is not None

    @property
    def has_built_in_reference(self) -> bool:
        return self._reference is not None and self._reference.is_built_in

    @property
    def gives_every_output(self) -> bool:
        """A list of tensors has one right length, but torch_npu's releases differ in the length of a tuple."""
        return self._reference is None or family(self.call.op) in kinds.RETURNS_A_LIST

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Those that the call was given to compute in."""
        return [snapshot.dtype for snapshot in self.tensors.values()]

    @cached_property
    def flushed(self) -> Outcome | None:
        """In fp64, as a device computes that reads subnormal inputs as zero. None if there are none."""
        holders = {snapshot for snapshot in self.tensors.values() if is_subnormal(snapshot.values).any()}
        if not holders:
            return None
        return self.altered(
            lambda recorded, value: (
                value * (value.abs() >= SMALLEST_NORMAL)
                if isinstance(recorded, Snapshot) and recorded in holders
                else value
            )
        )

    @cached_property
    def written(self) -> set[str]:
        """The labels of the arguments that the operator is known to write."""
        names = self._reference.writes if self._reference else schemas.written_arguments(self._overload)
        return {label for label in self.tensors if label.partition("[")[0] in names}

    @cached_property
    def wide(self) -> Outcome:
        try:
            return self._run_anywhere(torch.float64)
        except NotModelled as error:
            raise CannotJudge(str(error), cause_of_refusal(error)) from None
        except Exception as error:
            if self._reference is None:
                reason = f"torch {torch.__version__} cannot replay it in fp64: {first_line(error)}"
                raise CannotJudge(reason, SkipCause.NO_REFERENCE) from None
            cause = SkipCause.INTERNAL_ERROR if self.has_built_in_reference else SkipCause.REFERENCE_FAILED
            raise CannotJudge(f"its reference raised {type(error).__name__}: {first_line(error)}", cause) from None

    @cached_property
    def native(self) -> Outcome | None:
        """Stock torch's own kernel for these dtypes, if it has one."""
        # An operator with a reference is tied to a backend, whose padding and saved state only it can read.
        if self._overload is not None and (self._reference is None or self.device.type == self.call.device.type):
            with contextlib.suppress(Exception):
                return self._run_anywhere(None)
        return None

    @cached_property
    def native_on_tested_cpu(self) -> Outcome | None:
        """When a GPU judges a CPU, the kernel under test is at hand too."""
        if self.call.device.type == "cpu" and self.device != CPU and self._overload is not None:
            with contextlib.suppress(Exception):
                return self._run(None, CPU)
        return None

    @cached_property
    def peer(self) -> Outcome:
        """What a good device gives. Without a native kernel that is fp32 arithmetic, for the caller to round once."""
        if self.native is not None:
            return self.native
        if not any(real_dtype(snapshot.dtype) == torch.float64 for snapshot in self.tensors.values()):
            with contextlib.suppress(Exception):
                return self._run_anywhere(torch.float32)
        return self.wide

    def altered(self, alteration: Alteration) -> Outcome | None:
        """In fp64. None if the operator refuses the altered arguments."""
        try:
            return self._run(torch.float64, self._place, alteration)
        except Exception:
            return None

    def _run_anywhere(self, precision: torch.dtype | None) -> Outcome:
        try:
            return self._run(precision, self._place)
        except (RuntimeError, TypeError):
            if self._place == CPU:
                raise
        outcome = self._run(precision, CPU)
        if precision == torch.float64:
            self._place = CPU
        elif precision is None:
            self.native_place = CPU
        return outcome

    def _run(self, precision: torch.dtype | None, place: torch.device, alteration: Alteration | None = None) -> Outcome:
        default = precision or DTYPES.get(self.call.device.default_dtype, torch.float32)
        reference = self._reference if precision else None
        try:
            arguments = self._build(precision, place, alteration or (lambda _, value: value))
            with _default_dtype(default), torch.no_grad():
                result = (
                    reference(arguments, self._reading)
                    if reference
                    else schemas.call_by_name(self._overload, arguments)
                )
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise OutOfMemory from None
            raise
        outcome = outcome_of(arguments, result)
        if reference and not self.gives_every_output:
            for position, _ in enumerate(leaves(self.call.result)):
                outcome.setdefault(output_label(position), Unspecified())
        return outcome

    def _build(self, precision: torch.dtype | None, place: torch.device, alteration: Alteration) -> dict[str, Any]:
        built: dict[Snapshot, Tensor] = {}

        def build(recorded: Any) -> Any:
            if isinstance(recorded, Snapshot):
                if recorded not in built:
                    # Lengths and scalars that the caller kept on the host beside a device's tensors stay there.
                    on_host = recorded.device != self.call.device.type
                    values = self._values_on(recorded, CPU if on_host else place)
                    values = alteration(recorded, values.to(in_precision(recorded.dtype, precision), copy=True))
                    values = values if precision else _in_recorded_layout(values, recorded)
                    built[recorded] = values if values.shape == recorded.shape else values.expand(recorded.shape)
                return built[recorded]
            if isinstance(recorded, DeviceName):
                return place
            if isinstance(recorded, torch.dtype):
                return in_precision(recorded, precision)
            return alteration(recorded, recorded)

        arguments: dict[str, Any] = map_leaves(build, self.call.arguments)
        overrides = _OVERRIDES | (_OVERRIDES_WHEN_WIDENED if precision else {})
        arguments |= {name: value for name, value in overrides.items() if name in arguments}
        if family(self.call.op) in _DEFAULT_EPS_FOLLOWS_DTYPE and arguments.get("eps") is None:
            arguments["eps"] = torch.finfo(torch.promote_types(self.tensors["input"].dtype, torch.float32)).eps
        return arguments

    def value(self, outcome: Outcome, label: str) -> Any:
        """One expected value, on the judging device."""
        value = outcome.get(label)
        if isinstance(value, Partly):
            value = value.value
        elif self._reference and isinstance(value, Tensor) and isinstance(partly := self.wide.get(label), Partly):
            value = partly.pick(value)
        if isinstance(value, Tensor) and (value.device != self.device or value.is_conj() or value.is_neg()):
            return value.to(self.device).resolve_conj().resolve_neg()
        return value


def outcome_of(arguments: dict[str, Any], result: Any) -> Outcome:
    outcome: Outcome = {label: value for label, value in leaves(arguments) if isinstance(value, Tensor)}
    return outcome | {output_label(position): value for position, (_, value) in enumerate(leaves(result))}


def _why_not_replayable(call: Call, overload: schemas.Overload | None) -> str:
    if not call.op.startswith("aten."):
        return "there is no reference for this operator; @msprobe.bench registers one"
    if overload is None:
        return f"the server's torch {torch.__version__} has no such operator"
    if not kinds.only_computes(overload):
        return "only operators that compute are replayed"
    if family(call.op) in kinds.READS_STORAGE:
        source = call.arguments["self"]
        if source.offset or source.strides != source.values.stride() or source.shape != source.values.shape:
            return "it reads memory beside its argument, which is not recorded"
    return ""


def _in_recorded_layout(values: Tensor, recorded: Snapshot) -> Tensor:
    """The order of the axes selects the kernel. The fp64 run stays contiguous, so as not to share a layout's bug."""
    if values.stride() == recorded.strides:
        return values
    order = sorted(range(values.dim()), key=lambda axis: -(recorded.strides[axis] or math.inf))
    return values.permute(order).contiguous().permute([order.index(axis) for axis in range(values.dim())])


def in_precision(dtype: torch.dtype, precision: torch.dtype | None) -> torch.dtype:
    if precision is None or not is_inexact(dtype):
        return dtype
    return precision.to_complex() if dtype.is_complex else precision


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)

"""Runs a captured operator call again: in fp64, in its own dtypes, or with perturbed inputs."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import HiddenDropout, NotModelled, PartialOutput, Unspecified
from msprobe_lite.compare.floats import is_float_or_complex, is_subnormal, real_dtype, to_fp64, unit_roundoff
from msprobe_lite.errors import CannotCheck, SkipCause
from msprobe_lite.operators import schema
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.registry import spec_for
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.operators.upstream_standards import standard_for
from msprobe_lite.records.call import DTYPES, Call, DeviceName, TensorSnapshot
from msprobe_lite.records.tree import leaves, map_leaves
from msprobe_lite.util.memory import OutOfMemory, is_out_of_memory
from msprobe_lite.util.precision import SMALLEST_NORMAL
from msprobe_lite.util.text import first_line

CPU = torch.device("cpu")
# These arguments concern the device under test, not the mathematics.
_OVERRIDES = {"non_blocking": False, "pin_memory": None}
_OVERRIDES_WHEN_UPCAST = {"half_to_float": False}
_OUTPUT_PREFIX = "output "

# The values of one run by label: "output 0", "output 1", ..., and each tensor argument as the run left it.
ReplayOutputs = dict[str, Any]
# Takes a recorded argument and the value that was built from it, and returns the value to use.
Perturbation = Callable[[Any, Any], Any]
# Passed to a `Perturbation` in place of a recorded argument, for a value that a function has computed on the way.
INTERMEDIATE: Any = object()
# The same, for a value that a reference has marked as rounded to 16 bits.
ROUNDED: Any = object()


def output_label(position: int) -> str:
    """Return the label of the result at this position among a call's flattened results."""
    return f"{_OUTPUT_PREFIX}{position}"


def label_outputs(arguments: dict[str, Any], result: Any) -> ReplayOutputs:
    """Return the tensor arguments and the flattened results of a run, by label."""
    tensors: ReplayOutputs = {label: value for label, value in leaves(arguments) if isinstance(value, Tensor)}
    return tensors | {output_label(position): value for position, (_, value) in enumerate(leaves(result))}


def count_outputs(outputs: ReplayOutputs) -> int:
    """Return how many results a run gave, not counting its arguments."""
    return sum(label.startswith(_OUTPUT_PREFIX) for label in outputs)


def skip_cause_of(error: NotModelled) -> SkipCause:
    """Return the cause of the SKIP for a reference that does not model the call's arguments."""
    return SkipCause.DROPOUT if isinstance(error, HiddenDropout) else SkipCause.NO_REFERENCE


def replay_dtype(dtype: torch.dtype, precision: torch.dtype | None) -> torch.dtype:
    """Return what a recorded dtype becomes in a run at `precision`. With None, dtypes stay as recorded."""
    if precision is None or not is_float_or_complex(dtype):
        return dtype
    return torch.promote_types(precision, torch.complex64) if dtype.is_complex else precision


def no_perturbation(_recorded: Any, value: Any) -> Any:
    """Return the value unchanged."""
    return value


class Replay:
    """Runs one call on the checking device. Each kind of run is made once, when it is first needed.

    Args:
        call: A whole call, or one slice.
        device: The checking device. A run that fails there is tried again on the CPU.
        variant: The variant of the reference to run, if it has several.
        reference: Replaces the operator's own reference.

    Raises:
        CannotCheck: If the operator has no reference, and torch's kernel cannot or must not be run.

    Example:
        >>> replay = Replay(call, CPU)
        >>> reference = replay.value(replay.fp64, "output 0")
    """

    # False for a function of many kernels, each of which rounds.
    is_single_kernel = True
    # Whether autocast may have chosen the results' dtypes. Its lists of operators differ between devices.
    may_autocast = False

    def __init__(self, call: Call, device: torch.device, variant: str = "", reference: Reference | None = None) -> None:
        self.spec, self.upstream_standard = spec_for(call), standard_for(call.op)
        self._reference = reference or self.spec.reference
        if self._reference and call.defaults:
            call = replace(call, arguments=self._reference.accepted_arguments(call.defaults) | call.arguments)
        self.call, self.device, self._variant = call, device, variant
        self._uploaded: dict[TensorSnapshot, Tensor] = {}
        # Where the fp64 runs and the native run take place.
        self._run_device = self.native_device = device
        self._overload = schema.find_overload(call.op)
        if self._reference is None and (reason := self._why_not_replayable()):
            raise CannotCheck(reason, SkipCause.NO_REFERENCE)
        # With the schema's defaults.
        self.arguments = schema.with_defaults(self._overload, call.arguments) if self._overload else call.arguments
        self.tensors = {label: value for label, value in leaves(call.arguments) if isinstance(value, TensorSnapshot)}

    @property
    def is_random(self) -> bool:
        """Whether the call draws random numbers, so that no run gives its expected values."""
        return self.spec.is_random(self.arguments)

    @cached_property
    def is_exact(self) -> bool:
        """Whether the call only moves or casts data, so that each element has one correct value."""
        return self.spec.is_exact(self.arguments)

    @property
    def has_reference(self) -> bool:
        """Whether a reference is run in place of torch's kernel."""
        return self._reference is not None

    @property
    def has_built_in_reference(self) -> bool:
        """Whether the reference is one of ours, not one that the user registered."""
        return self._reference is not None and self._reference.is_built_in

    @property
    def returns_every_output(self) -> bool:
        """Whether the number of results must equal the replay's.

        A list of tensors has one correct length, but torch_npu's releases differ in the length of a tuple.
        """
        return self._reference is None or self.spec.has(OpFlag.RETURNS_LIST)

    @property
    def dtypes(self) -> list[torch.dtype]:
        """The dtypes in which the call was asked to compute."""
        return [snapshot.dtype for snapshot in self.tensors.values()]

    @cached_property
    def written(self) -> set[str]:
        """The labels of the arguments that the operator declares it writes."""
        names = self._reference.writes if self._reference else schema.written_arguments(self._overload)
        return {label for label in self.tensors if label.partition("[")[0] in names}

    @property
    def expected(self) -> ReplayOutputs:
        """The run that gives the expected outputs: the peer for an exact call, and otherwise the fp64 run."""
        return self.peer if self.is_exact else self.fp64

    @cached_property
    def fp64(self) -> ReplayOutputs:
        """The reference's outputs in fp64. Reading it raises `CannotCheck` if the reference fails."""
        try:
            return self._run_with_cpu_fallback(torch.float64)
        except NotModelled as error:
            raise CannotCheck(str(error), skip_cause_of(error)) from None
        except Exception as error:
            if self._reference is None:
                reason = f"torch {torch.__version__} cannot replay it in fp64: {first_line(error)}"
                raise CannotCheck(reason, SkipCause.NO_REFERENCE) from None
            cause = SkipCause.INTERNAL_ERROR if self.has_built_in_reference else SkipCause.REFERENCE_FAILED
            raise CannotCheck(f"its reference raised {type(error).__name__}: {first_line(error)}", cause) from None

    @cached_property
    def native(self) -> ReplayOutputs | None:
        """The outputs of torch's own kernel in the call's dtypes, or None if torch has no such kernel here."""
        # An operator with a reference belongs to one backend, and only that backend can read its saved state.
        if self._overload is not None and (self._reference is None or self.device.type == self.call.device.type):
            with contextlib.suppress(Exception):
                return self._run_with_cpu_fallback(None)
        return None

    @cached_property
    def native_on_tested_cpu(self) -> ReplayOutputs | None:
        """The outputs of torch's CPU kernel, if a GPU checks a call that ran on a CPU."""
        if self.call.device.type == "cpu" and self.device != CPU and self._overload is not None:
            with contextlib.suppress(Exception):
                return self._run(None, CPU)
        return None

    @cached_property
    def peer(self) -> ReplayOutputs:
        """The outputs of a good device.

        Without a native kernel these are fp32 results, which the caller rounds once to the output's dtype.
        """
        if self.native is not None:
            return self.native
        if not any(real_dtype(snapshot.dtype) == torch.float64 for snapshot in self.tensors.values()):
            with contextlib.suppress(Exception):
                return self._run_with_cpu_fallback(torch.float32)
        return self.fp64

    @cached_property
    def flush_to_zero(self) -> ReplayOutputs | None:
        """The fp64 outputs with subnormal inputs read as zero, or None if no input is subnormal."""
        affected = {snapshot for snapshot in self.tensors.values() if is_subnormal(snapshot.values).any()}

        def flush(recorded: Any, value: Any) -> Any:
            is_affected = isinstance(recorded, TensorSnapshot) and recorded in affected
            return value * (value.abs() >= SMALLEST_NORMAL["float32"]) if is_affected else value

        return self.perturbed(flush) if affected else None

    def perturbed(self, perturbation: Perturbation) -> ReplayOutputs | None:
        """Run in fp64 with changed arguments. Return None if the operator rejects them."""
        try:
            return self._run(torch.float64, self._run_device, perturbation)
        except Exception:
            return None

    def value(self, outputs: ReplayOutputs, label: str) -> Any:
        """Return one value of a run on the checking device. Of a partial output, return the specified elements."""
        value = outputs.get(label)
        if isinstance(value, PartialOutput):
            value = value.value
        elif (
            self._reference and isinstance(value, Tensor) and isinstance(partial := self.fp64.get(label), PartialOutput)
        ):
            value = partial.select(value)
        if isinstance(value, Tensor) and (value.device != self.device or value.is_conj() or value.is_neg()):
            return value.to(self.device).resolve_conj().resolve_neg()
        return value

    def to_device(self, snapshot: TensorSnapshot, device: torch.device | None = None) -> Tensor:
        """Return a snapshot's values on the checking device, or on `device`. The caller must not write to them.

        Each snapshot is copied once, without blocking.
        """
        values = self._stored_values(snapshot, device or self.device)
        return values if values.shape == snapshot.shape else values.expand(snapshot.shape)

    def fp64_arguments(self) -> dict[str, Any]:
        """Return the arguments and their defaults on the checking device, with floating tensors in fp64."""

        def convert(value: Any) -> Any:
            return to_fp64(self.to_device(value)) if isinstance(value, TensorSnapshot) else value

        return {name: map_leaves(convert, value) for name, value in self.arguments.items()}

    def _stored_values(self, snapshot: TensorSnapshot, device: torch.device) -> Tensor:
        if device.type == "cpu":
            return snapshot.values
        if snapshot not in self._uploaded:
            self._uploaded[snapshot] = snapshot.values.to(device, non_blocking=True)
        return self._uploaded[snapshot]

    def _why_not_replayable(self) -> str:
        if not self.spec.is_aten:
            return "there is no reference for this operator; @msprobe_lite.bench registers one"
        if self._overload is None:
            return f"the server's torch {torch.__version__} has no such operator"
        if not self.spec.is_safe_to_replay:
            return "only operators that compute are replayed"
        if self.spec.has(OpFlag.READS_STORAGE):
            source = self.call.arguments["self"]
            if source.offset or source.strides != source.values.stride() or source.shape != source.values.shape:
                return "it reads memory beside its argument, which is not recorded"
        return ""

    def _run_with_cpu_fallback(self, precision: torch.dtype | None) -> ReplayOutputs:
        try:
            return self._run(precision, self._run_device)
        except (RuntimeError, TypeError):
            if self._run_device == CPU:
                raise
        outputs = self._run(precision, CPU)
        if precision == torch.float64:
            self._run_device = CPU
        elif precision is None:
            self.native_device = CPU
        return outputs

    def _run(
        self, precision: torch.dtype | None, device: torch.device, perturbation: Perturbation = no_perturbation
    ) -> ReplayOutputs:
        """Run the reference at `precision`. With None, run torch's kernel in the recorded dtypes."""
        default_dtype = precision or DTYPES.get(self.call.device.default_dtype, torch.float32)
        reference = self._reference if precision else None
        try:
            arguments = self._build_arguments(precision, device, perturbation)
            with _default_dtype(default_dtype), torch.no_grad():
                if reference:
                    result = reference(arguments, self._variant, partial(self._rounded, perturbation))
                else:
                    result = schema.call_by_name(self._overload, arguments)
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise OutOfMemory from None
            raise
        outputs = label_outputs(arguments, result)
        if reference and not self.returns_every_output:
            for position, _ in enumerate(leaves(self.call.result)):
                outputs.setdefault(output_label(position), Unspecified())
        return outputs

    def _rounded(self, perturbation: Perturbation, value: Tensor, error: Tensor | None = None) -> Tensor:
        """Perturb a value that the reference has marked. Noise counts in 16-bit roundings, so `error` is scaled."""
        narrow = [unit_roundoff(dtype) for dtype in self.dtypes if dtype.is_floating_point and dtype.itemsize == 2]
        if perturbation is no_perturbation or not narrow:
            return value
        size = value if error is None else error / max(narrow)
        moved: Tensor = value + (perturbation(ROUNDED, size) - size)
        return moved

    def _build_arguments(
        self, precision: torch.dtype | None, device: torch.device, perturbation: Perturbation
    ) -> dict[str, Any]:
        """Return fresh arguments for one run. A snapshot that is passed twice becomes one tensor."""
        built: dict[TensorSnapshot, Tensor] = {}

        def build_tensor(snapshot: TensorSnapshot) -> Tensor:
            # Lengths and scalars that the caller kept on the host stay there.
            on_host = snapshot.device != self.call.device.type
            values = self._stored_values(snapshot, CPU if on_host else device)
            values = perturbation(snapshot, values.to(replay_dtype(snapshot.dtype, precision), copy=True))
            values = values if precision else _in_recorded_layout(values, snapshot)
            return values if values.shape == snapshot.shape else values.expand(snapshot.shape)

        def build(recorded: Any) -> Any:
            if isinstance(recorded, TensorSnapshot):
                if recorded not in built:
                    built[recorded] = build_tensor(recorded)
                return built[recorded]
            if isinstance(recorded, DeviceName):
                return device
            if isinstance(recorded, torch.dtype):
                return replay_dtype(recorded, precision)
            return perturbation(recorded, recorded)

        arguments: dict[str, Any] = map_leaves(build, self.call.arguments)
        overrides = _OVERRIDES | (_OVERRIDES_WHEN_UPCAST if precision else {})
        arguments |= {name: value for name, value in overrides.items() if name in arguments}
        if self.spec.has(OpFlag.EPS_FOLLOWS_DTYPE) and arguments.get("eps") is None:
            arguments["eps"] = torch.finfo(torch.promote_types(self.tensors["input"].dtype, torch.float32)).eps
        return arguments


def _in_recorded_layout(values: Tensor, recorded: TensorSnapshot) -> Tensor:
    """Return the values with their axes in the recorded memory order, since that order selects the kernel.

    Only the native run does this. The fp64 run stays contiguous, so that it does not share a bug of one layout.
    """
    if values.stride() == recorded.strides:
        return values
    order = sorted(range(values.dim()), key=lambda axis: -(recorded.strides[axis] or math.inf))
    return values.permute(order).contiguous().permute([order.index(axis) for axis in range(values.dim())])


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)

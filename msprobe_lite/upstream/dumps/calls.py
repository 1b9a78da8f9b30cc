"""Builds a `Call` from each record of a dump."""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from msprobe_lite.errors import CannotCheck, FormatError, SkipCause
from msprobe_lite.records.call import DTYPES, Call, TensorSnapshot
from msprobe_lite.records.codec.call import MAX_NESTING
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import Result
from msprobe_lite.upstream.api import call as calls
from msprobe_lite.upstream.api.tensors import CONSTANTS, DEVICE_TYPE, TensorBuilder, to_snapshot
from msprobe_lite.upstream.dumps.files import DumpFile, file_name_of, read_dump, tensor_records
from msprobe_lite.upstream.dumps.non_finite import check_recorded_non_finite
from msprobe_lite.upstream.dumps.synthesize import DumpRunner, make_inputs_valid, synthesize_tensor
from msprobe_lite.upstream.names import CALL_NAME, to_op_name
from msprobe_lite.upstream.protocol.safe_pickle import PickledTensor, read_pickle
from msprobe_lite.util.text import first_line

# A call with its results must fit in one body.
MAX_CALL_BYTES = 3 << 30
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)


class BadDumpRecord(CannotCheck):
    """Reports that a record or its tensor file is damaged."""


class DumpReader:
    """Reads the calls of dump files. It opens the device only if a statistics dump needs it."""

    def __init__(self, open_runner: Callable[[], DumpRunner]) -> None:
        self._open_runner = open_runner
        self._runner: DumpRunner | None = None
        # A sentence for each file that has unreadable records.
        self.damage: list[str] = []

    @property
    def intact(self) -> bool:
        """Whether every file and record so far could be read."""
        return not self.damage

    @property
    def scope(self) -> str:
        """A note that says where the calls of a statistics dump were run again, or "" if there were none."""
        if self._runner is None:
            return ""
        device = self._runner.device
        return f"inputs drawn from statistics and run on this host's {device}" + ", not on an NPU" * (
            device.type != "npu"
        )

    def read_calls(self, file: DumpFile) -> Iterator[Call]:
        """Yield the file's calls, or raise `FormatError` if it is not a dump."""
        dump, damage = read_dump(file), []
        # Dumps without this key are of releases that copy a call's inputs after it.
        copied_after_call = "framework" not in dump
        for key, record in dump["data"].items():
            name, _, phase = key.rpartition(".")
            if phase not in ("forward", "backward") or not CALL_NAME.fullmatch(name):
                continue  # it is the record of a module
            origin = Origin(file.rank, file.step, "forward" if phase == "forward" else "backward", source=name)
            call = Call(to_op_name(name), origin, calls.ASSUMED_DEVICE)
            try:
                forward = dump["data"].get(f"{name}.forward")
                yield self._build_call(call, file, forward, record if phase == "backward" else None, copied_after_call)
            except (BadDumpRecord, FormatError, *_MALFORMED) as error:
                reason = (
                    str(error)
                    if isinstance(error, BadDumpRecord | FormatError)
                    else f"its record is malformed ({error!r})"
                )
                damage.append(f"{key}: {reason}")
                yield replace(call, skip_reason=reason)
            except CannotCheck as reason:
                yield _skipped(call, reason)
        if damage:
            self.damage.append(f"{file.path} is damaged in {len(damage)} of its records, first in {damage[0]}")

    def _build_call(self, call: Call, file: DumpFile, forward: Any, backward: Any, copied_after_call: bool) -> Call:
        if forward is None:
            raise CannotCheck("its forward call, which has the inputs, is not in this dump")
        if "input_args" not in forward or "output" not in forward:
            raise CannotCheck("the dump lacks its inputs or its outputs; dump with `data_mode` all")
        given = {calls.ARGS: forward["input_args"], calls.KWARGS: forward.get("input_kwargs") or {}}
        outputs = forward["output"]
        if backward is not None:
            given[calls.GRADIENTS], outputs = (
                backward.get(key, backward.get(f"grad_{key}")) for key in ("input", "output")
            )
            if given[calls.GRADIENTS] is None or outputs is None:
                raise CannotCheck("the dump lacks its gradients; dump with `data_mode` all")
        tensors = list(tensor_records([given, outputs]))
        if sum(math.prod(each["shape"]) * _dtype_of(each).itemsize for each in tensors) > MAX_CALL_BYTES:
            raise CannotCheck(
                f"its tensors exceed the limit of {MAX_CALL_BYTES >> 30} GiB for one call", SkipCause.TOO_LARGE
            )
        is_recorded = all(map(file_name_of, tensors))
        # Seeded by the name, so that backward gets the inputs of its forward, and every check the same inputs.
        generator = torch.Generator().manual_seed(zlib.crc32(f"{call.origin.source} {file.step}".encode()))

        def tensor(record: dict[str, Any]) -> TensorSnapshot:
            values = (
                _load_tensor(file, record)
                if file_name_of(record)
                else synthesize_tensor(record, _dtype_of(record), generator)
            )
            return to_snapshot(values, DEVICE_TYPE, requires_grad=bool(record.get("requires_grad")))

        arguments = {part: _parse_value(given[part], tensor) for part in given if part != calls.KWARGS}
        arguments[calls.KWARGS] = {name: _parse_value(value, tensor) for name, value in given[calls.KWARGS].items()}
        if is_recorded:
            return replace(
                call,
                arguments=arguments | {calls.COPIED_AFTER_CALL: copied_after_call},
                result=_parse_value(outputs, tensor),
            )
        call = replace(call, arguments=arguments, result=_parse_value(forward["output"], _placeholder))
        # A backward call may read the forward's outputs too.
        verdict = check_recorded_non_finite(call, [given, None if backward is None else forward["output"]], outputs)
        self._runner = self._runner or self._open_runner()
        try:
            call = self._runner.run(replace(call, arguments=make_inputs_valid(call.op, arguments)))
        except CannotCheck as reason:
            call = _skipped(call, reason)
        return replace(call, verdict=verdict or call.verdict)


def _skipped(call: Call, reason: CannotCheck) -> Call:
    verdict = Result.skipped(call.op, call.origin, str(reason), reason.cause)
    return Call(call.op, call.origin, call.device, skip_reason=str(reason), verdict=verdict)


def _parse_value(record: Any, tensor: Callable[[dict[str, Any]], TensorSnapshot], depth: int = 0) -> Any:
    if depth > MAX_NESTING - 3:
        raise CannotCheck("its values are nested too deeply")
    if record is None:
        return None
    if isinstance(record, list):
        return [_parse_value(item, tensor, depth + 1) for item in record]
    kind, value = record.get("type"), record.get("value")
    if "shape" in record and "dtype" in record:
        return tensor(record)
    if kind is None and record:  # a named tuple
        return _parse_value(list(record.values()), tensor, depth)
    if kind == "slice":
        return {calls.SLICE: [_require_scalar(bound) for bound in value]}
    if kind == "ellipsis":
        return {calls.ELLIPSIS: None}
    if kind in ("torch.dtype", "torch.memory_format"):
        return CONSTANTS.get(str(record.get("format", value)).removeprefix("torch."))
    if kind == "torch.Size":
        return [_require_scalar(size) for size in value]
    if kind == "torch.device":
        return "cpu"
    return {calls.LOST: None} if value is None else _require_scalar(value)


def _require_scalar(value: Any) -> Any:
    if isinstance(value, list | dict) or (isinstance(value, int) and not -(1 << 63) <= value < 1 << 64):
        raise CannotCheck("it has an argument that is not a tensor or a plain value")
    return value


def _dtype_of(record: dict[str, Any]) -> torch.dtype:
    if (name := str(record["dtype"]).removeprefix("torch.")) not in DTYPES:
        raise CannotCheck(f"its {name} tensor cannot be captured")
    return DTYPES[name]


def _placeholder(record: dict[str, Any]) -> TensorSnapshot:
    """Return a snapshot with the record's shape and dtype, whose values do not matter."""
    return to_snapshot(torch.zeros((), dtype=_dtype_of(record)).expand(record["shape"]), DEVICE_TYPE)


def _load_tensor(file: DumpFile, record: dict[str, Any]) -> torch.Tensor:
    path = file.tensor_file(file_name_of(record))
    try:
        if path.suffix == ".npy":
            import numpy

            tensor = torch.from_numpy(numpy.load(path, allow_pickle=False))
        elif isinstance(stored := read_pickle(data := path.read_bytes()), PickledTensor):
            tensor = TensorBuilder(len(data))(stored).tensor()
        else:
            raise FormatError("it holds no tensor")
    except (OSError, ValueError, EOFError) as error:
        raise BadDumpRecord(
            f"cannot read {path.name}: {getattr(error, 'strerror', None) or first_line(error)}"
        ) from None
    if (list(tensor.shape), tensor.dtype) != (record["shape"], _dtype_of(record)):
        raise BadDumpRecord(f"{path.name} holds another tensor than dump.json describes")
    return tensor

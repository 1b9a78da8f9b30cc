"""Makes a `Call` of each record in a dump."""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from msprobe_lite.compare.replay import CannotJudge, first_line
from msprobe_lite.records.body import FormatError
from msprobe_lite.records.call import DTYPES, Call, Snapshot
from msprobe_lite.records.call_codec import MAX_NESTING
from msprobe_lite.records.origin import Origin
from msprobe_lite.records.result import Result, SkipCause
from msprobe_lite.upstream import calls
from msprobe_lite.upstream.drawing import Bench, drawn, with_fitting_inputs
from msprobe_lite.upstream.dump_files import DumpFile, file_name_of, read_dump, tensor_records
from msprobe_lite.upstream.names import CALL_NAME, op_of
from msprobe_lite.upstream.pickles import Stored, read_pickle
from msprobe_lite.upstream.recorded_nans import verdict_on_statistics
from msprobe_lite.upstream.values import CONSTANTS, DEVICE_TYPE, Thaw, snapshot

# With its results, a call must fit a body.
MAX_CALL_BYTES = 3 << 30
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)


class Damaged(CannotJudge):
    """The dump is not as upstream left it."""


class Dumps:
    """The device is opened only if there are inputs to draw."""

    def __init__(self, open_bench: Callable[[], Bench]) -> None:
        self._open_bench = open_bench
        # Sentences on the files and records that could not be read.
        self.damage: list[str] = []

    @property
    def intact(self) -> bool:
        return not self.damage

    @property
    def scope(self) -> str:
        """Say where the calls of a statistics dump were made again. It is empty if there were none."""
        if "_bench" not in vars(self):
            return ""
        device = self._bench.device
        return f"inputs drawn from statistics and run on this host's {device}" + ", not on an NPU" * (
            device.type != "npu"
        )

    @cached_property
    def _bench(self) -> Bench:
        return self._open_bench()

    def calls_in(self, file: DumpFile) -> Iterator[Call]:
        """Raises `FormatError` if it is no dump at all."""
        dump, damage = read_dump(file), []
        # Dumps without this key are of releases that copy a call's inputs after it.
        is_late = "framework" not in dump
        for key, record in dump["data"].items():
            name, _, phase = key.rpartition(".")
            if phase not in ("forward", "backward") or not CALL_NAME.fullmatch(name):
                continue  # a module's
            origin = Origin(file.rank, file.step, "forward" if phase == "forward" else "backward", source=name)
            call = Call(op_of(name), origin, calls.ASSUMED_DEVICE)
            try:
                forward = dump["data"].get(f"{name}.forward")
                yield self._filled(call, file, forward, record if phase == "backward" else None, is_late)
            except (Damaged, FormatError, *_MALFORMED) as error:
                reason = (
                    str(error) if isinstance(error, Damaged | FormatError) else f"its record is malformed ({error!r})"
                )
                damage.append(f"{key}: {reason}")
                yield replace(call, unrecorded=reason)
            except CannotJudge as reason:
                yield _skipped(call, reason)
        if damage:
            self.damage.append(f"{file.path} is damaged in {len(damage)} of its records, first in {damage[0]}")

    def _filled(self, call: Call, file: DumpFile, forward: Any, backward: Any, is_late: bool) -> Call:
        if forward is None:
            raise CannotJudge("its forward call, which has the inputs, is not in this dump")
        if "input_args" not in forward or "output" not in forward:
            raise CannotJudge("the dump lacks its inputs or its outputs; dump with `data_mode` all")
        given = {calls.ARGS: forward["input_args"], calls.KWARGS: forward.get("input_kwargs") or {}}
        outputs = forward["output"]
        if backward is not None:
            given[calls.GRADIENTS], outputs = (
                backward.get(key, backward.get(f"grad_{key}")) for key in ("input", "output")
            )
            if given[calls.GRADIENTS] is None or outputs is None:
                raise CannotJudge("the dump lacks its gradients; dump with `data_mode` all")
        tensors = list(tensor_records([given, outputs]))
        if sum(math.prod(each["shape"]) * _dtype_of(each).itemsize for each in tensors) > MAX_CALL_BYTES:
            raise CannotJudge(
                f"its tensors exceed the limit of {MAX_CALL_BYTES >> 30} GiB for one call", SkipCause.TOO_LARGE
            )
        is_recorded = all(map(file_name_of, tensors))
        # Seeded by the name, so that backward meets the inputs of its forward, and a second check the same again.
        generator = torch.Generator().manual_seed(zlib.crc32(f"{call.origin.source} {file.step}".encode()))

        def tensor(record: dict[str, Any]) -> Snapshot:
            values = _loaded(file, record) if file_name_of(record) else drawn(record, _dtype_of(record), generator)
            return snapshot(values, DEVICE_TYPE, requires_grad=bool(record.get("requires_grad")))

        arguments = {part: _value(given[part], tensor) for part in given if part != calls.KWARGS}
        arguments[calls.KWARGS] = {name: _value(value, tensor) for name, value in given[calls.KWARGS].items()}
        if is_recorded:
            return replace(call, arguments=arguments | {calls.IS_LATE: is_late}, result=_value(outputs, tensor))
        call = replace(call, arguments=arguments, result=_value(forward["output"], _hollow))
        # A backward call may read the forward's outputs too.
        verdict = verdict_on_statistics(call, [given, None if backward is None else forward["output"]], outputs)
        try:
            call = self._bench.run(replace(call, arguments=with_fitting_inputs(call.op, arguments)))
        except CannotJudge as reason:
            call = _skipped(call, reason)
        return replace(call, verdict=verdict or call.verdict)


def _skipped(call: Call, reason: CannotJudge) -> Call:
    verdict = Result.skipped(call.op, call.origin, str(reason), reason.cause)
    return Call(call.op, call.origin, call.device, unrecorded=str(reason), verdict=verdict)


def _value(record: Any, tensor: Callable[[dict[str, Any]], Snapshot], depth: int = 0) -> Any:
    if depth > MAX_NESTING - 3:
        raise CannotJudge("its values are nested too deeply")
    if record is None:
        return None
    if isinstance(record, list):
        return [_value(item, tensor, depth + 1) for item in record]
    kind, value = record.get("type"), record.get("value")
    if "shape" in record and "dtype" in record:
        return tensor(record)
    if kind is None and record:  # a named tuple
        return _value(list(record.values()), tensor, depth)
    if kind == "slice":
        return {calls.SLICE: [_plain(bound) for bound in value]}
    if kind == "ellipsis":
        return {calls.ELLIPSIS: None}
    if kind in ("torch.dtype", "torch.memory_format"):
        return CONSTANTS.get(str(record.get("format", value)).removeprefix("torch."))
    if kind == "torch.Size":
        return [_plain(size) for size in value]
    if kind == "torch.device":
        return "cpu"
    return {calls.LOST: None} if value is None else _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, list | dict) or (isinstance(value, int) and not -(1 << 63) <= value < 1 << 64):
        raise CannotJudge("it has an argument that is not a tensor or a plain value")
    return value


def _dtype_of(record: dict[str, Any]) -> torch.dtype:
    if (name := str(record["dtype"]).removeprefix("torch.")) not in DTYPES:
        raise CannotJudge(f"a record cannot carry its {name} tensor")
    return DTYPES[name]


def _hollow(record: dict[str, Any]) -> Snapshot:
    """Only its shape and dtype count."""
    return snapshot(torch.zeros((), dtype=_dtype_of(record)).expand(record["shape"]), DEVICE_TYPE)


def _loaded(file: DumpFile, record: dict[str, Any]) -> torch.Tensor:
    path = file.tensor_file(file_name_of(record))
    try:
        if path.suffix == ".npy":
            import numpy

            tensor = torch.from_numpy(numpy.load(path, allow_pickle=False))
        elif isinstance(stored := read_pickle(data := path.read_bytes()), Stored):
            tensor = Thaw(len(data))(stored).tensor()
        else:
            raise FormatError("it holds no tensor")
    except (OSError, ValueError, EOFError) as error:
        raise Damaged(f"cannot read {path.name}: {getattr(error, 'strerror', None) or first_line(error)}") from None
    if (list(tensor.shape), tensor.dtype) != (record["shape"], _dtype_of(record)):
        raise Damaged(f"{path.name} holds another tensor than dump.json describes")
    return tensor

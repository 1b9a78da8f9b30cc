"""Checks one Triton launch: interprets a few programs before it runs, and compares what they store afterwards."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
import torch
from msgspec import structs
from torch import Tensor

from msprobe_lite.capture.shadow.isolation import ShadowChecker
from msprobe_lite.capture.snapshot.host_copy import snapshot_of
from msprobe_lite.capture.sources.triton.describe import LaunchDescription
from msprobe_lite.capture.sources.triton.messages import DTYPES, Done, Read, Run, Stores
from msprobe_lite.capture.sources.triton.process import InterpreterProcess
from msprobe_lite.errors import NotCapturable
from msprobe_lite.records.call import Call
from msprobe_lite.records.programs import MAX_EVIDENCE_BYTES, PROGRAM, TritonProgram
from msprobe_lite.records.result import OutputResult, Result, RuleName, Status
from msprobe_lite.records.shadow import Outputs, ShadowRuns, perturbation_size

# Besides the first and the last, this many programs are interpreted, as far as the time allows.
_OTHER_PROGRAMS, _SECONDS = 2, 0.5
# The time for all programs, if they add to one tensor, or if an error may come from two that store to one address.
_SECONDS_FOR_ALL, _MAX_PROGRAMS = 3.0, 4096
_GOLDEN_RATIO = 0.6180339887498949
_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PERTURBATIONS = {
    **{name: perturbation_size(2.0 ** -form[0]) for name, (_, form) in DTYPES.items() if form is not None},
    "tf32": perturbation_size(2.0**-9),
    "exp": perturbation_size(2.0**-23) / 16,
}
_OPTIONS = ("num_warps", "num_stages")


class LaunchCheck:
    """Interprets programs of a launch that is about to start, on the values that its tensors have now.

    Call it with dispatch modes off.

    Args:
        process: Runs the interpreter.
        function: The kernel's Python function.
        arguments: Its arguments by name.
        grid: The lengths of its grid.
        turn: How often the kernel has been checked, which selects the programs.

    Raises:
        NotCapturable: The interpreter cannot run the kernel.
    """

    def __init__(
        self,
        process: InterpreterProcess,
        function: Callable[..., Any],
        arguments: dict[str, Any],
        grid: tuple[int, int, int],
        turn: int,
    ) -> None:
        self._process, self._function, self._arguments = process, function, arguments
        description = LaunchDescription(function, arguments, grid)
        self._launch, self._tensors, self._total = description.message, description.tensors, math.prod(grid)
        # What the interpreter has loaded before the launch. Later runs must get the same.
        self._reads: dict[Read, Tensor] = {}
        self._has_launched = False
        others = (
            int((turn * _OTHER_PROGRAMS + n + 1) * _GOLDEN_RATIO % 1 * self._total) for n in range(_OTHER_PROGRAMS)
        )
        # The last program has the tail, so it runs even if the time allows only one. The first follows.
        programs = [*dict.fromkeys([self._total - 1, 0, *others])]
        self._native = self._run(Run(programs, _SECONDS, rounds=True))
        if self._native.has_atomics and not self._native.out_of_bounds and self._total <= _MAX_PROGRAMS:
            everything = self._run(Run([*range(self._total)], _SECONDS_FOR_ALL, rounds=True))
            if everything.programs_run == self._total:
                programs, self._native = [*range(self._total)], everything
        self._programs = programs[: self._native.programs_run]

    def address_error(self, header: Call) -> Call | None:
        """Return the record of a load or store outside its tensor, if there is one."""
        if not (message := self._native.out_of_bounds):
            return None
        outputs = (OutputResult("", Status.ERROR, RuleName.ADDRESSES, message),)
        return replace(header, verdict=Result(header.op, header.origin, Status.ERROR, message, outputs))

    def compare(self, header: Call, checker: ShadowChecker, options: dict[str, Any]) -> Call:
        """Return the record of the launch, which has run by now.

        Raises:
            NotCapturable: The programs that were interpreted cannot tell whether it is right.
        """
        self._has_launched, native = True, self._native
        is_partial = len(self._programs) < self._total
        stores = {f"`{self._launch.tensors[each.tensor].name}`": each for each in native.stores}
        compared = {label: each for label, each in stores.items() if not (each.is_atomic and is_partial)}
        offsets = {label: _tensor(each.offsets, torch.int64) for label, each in compared.items()}
        verdict, got, expected = self._compare(header, checker, compared, offsets)
        if verdict.status is Status.ERROR and native.depends_on_order:
            raise NotCapturable(f"what it stores depends on the order of its programs, and differs: {verdict.message}")
        if verdict.status is Status.ERROR and is_partial and native.loads_integers:
            # Loaded indices may send another program to the same address, as the padding of a batch does.
            rest = [*filter(lambda n: n not in self._programs, range(min(self._total, _MAX_PROGRAMS)))]
            others = self._run(Run(rest, _SECONDS_FOR_ALL))
            for label, each in compared.items():
                shared = [_tensor(other.offsets, torch.int64) for other in others.stores if other.tensor == each.tensor]
                offsets[label] = offsets[label][~torch.isin(offsets[label], shared[0])] if shared else offsets[label]
            verdict, got, expected = self._compare(header, checker, compared, offsets)
        if verdict.status is Status.ERROR:
            label = verdict.outputs[0].label
            wrong = (compared[label], offsets[label], expected[label], got[label])
            return self._with_evidence(replace(header, verdict=verdict), options, *wrong)
        if unchecked := stores.keys() - compared.keys():
            raise NotCapturable(f"all its {self._total:,} programs add to {min(unchecked)}, too many to interpret")
        message = verdict.message or f"{len(self._programs)} of its {self._total:,} programs were interpreted"
        return replace(header, verdict=structs.replace(verdict, message=message))

    def _compare(
        self, header: Call, checker: ShadowChecker, stores: dict[str, Stores], offsets: dict[str, Tensor]
    ) -> tuple[Result, Outputs, Outputs]:
        storages = {label: self._launch.tensors[each.tensor].storage for label, each in stores.items()}
        got = {label: self._gather(storages[label], each.dtype, offsets[label]) for label, each in stores.items()}

        def outputs_of(done: Done) -> Outputs:
            """Return a run's values at the offsets. Where it has stored nothing, they are NaN or the launch's own."""
            outputs = {}
            for label, wanted in stores.items():
                is_float = got[label].is_floating_point()
                values = torch.full_like(got[label], math.nan, dtype=torch.float64) if is_float else got[label].long()
                for each in (
                    each for each in done.stores if (each.tensor, each.dtype) == (wanted.tensor, wanted.dtype)
                ):
                    known = _tensor(each.offsets, torch.int64)
                    found = torch.searchsorted(known, offsets[label]).clamp_max(len(known) - 1)
                    values = _tensor(each.values, values.dtype)[found].where(known[found] == offsets[label], values)
                outputs[label] = values if is_float else values.to(got[label].dtype)
            return outputs

        def perturbed(seed: int, direction: int) -> Outputs:
            sizes = {name: direction * size for name, size in _PERTURBATIONS.items()}
            return outputs_of(self._run(Run(self._programs, math.inf, seed=seed, perturbations=sizes)))

        def index_of(label: str, position: int) -> tuple[int, ...]:
            return _index_at(self._tensors[stores[label].tensor], int(offsets[label][position]))

        native = {label: values.to(got[label].dtype) for label, values in outputs_of(self._native).items()}
        runs = ShadowRuns(
            "Triton's interpreter",
            native,
            lambda: outputs_of(self._run(Run(self._programs, math.inf))),
            perturbed,
            index_of,
        )
        return checker.compare(header, got, runs), got, native

    def _run(self, run: Run) -> Done:
        done = self._process.run(self._launch, run, self._read)
        if done.failure:
            raise NotCapturable(f"Triton's interpreter cannot run it ({done.failure})")
        return done

    def _read(self, request: Read) -> bytes:
        if (values := self._reads.get(request)) is None:
            values = self._gather(request.storage, request.dtype, _tensor(request.offsets, torch.int64))
            if not self._has_launched:
                self._reads[request] = values
        return values.to(torch.float64 if values.is_floating_point() else torch.int64).numpy().tobytes()

    def _gather(self, storage: int, dtype: str, offsets: Tensor) -> Tensor:
        """Return elements of a storage on the host. They are moved as integers, which every device can index."""
        wanted = getattr(torch, DTYPES[dtype][0])
        flat = _flat(self._tensors[storage], _INTEGERS_BY_SIZE[wanted.itemsize])
        return flat.index_select(0, offsets.to(flat.device)).cpu().view(wanted)

    def _with_evidence(
        self, call: Call, options: dict[str, Any], wrong: Stores, offsets: Tensor, expected: Tensor, got: Tensor
    ) -> Call:
        """Return the call with what a reproducer needs, unless its arguments are too large or too unusual for one."""
        infos, values = self._launch.tensors, self._launch.arguments
        inner = {name: each.items[0] if each.kind == "constexpr" else each for name, each in values.items()}
        is_simple = all(each.kind in ("plain", "dtype", "tensor") for each in inner.values())
        has_one_dtype = all(
            any((read.storage, read.dtype) == (i.storage, i.dtype) for i in infos) for read in self._reads
        )
        if not (is_simple and has_one_dtype) or sum(each.end - each.start for each in infos) > MAX_EVIDENCE_BYTES:
            return call
        arguments = {name: each.data for name, each in inner.items()}
        for info, tensor in zip(infos, self._tensors, strict=True):
            size = tensor.element_size()
            start, bits = info.start // size, _INTEGERS_BY_SIZE[size]
            span = _flat(tensor, bits)[start : info.end // size].to("cpu", copy=True)
            for read, before in self._reads.items():  # the launch may have overwritten its inputs
                if (read.storage, read.dtype) == (info.storage, info.dtype):
                    positions = _tensor(read.offsets, torch.int64) - start
                    inside = (positions >= 0) & (positions < len(span))
                    span[positions[inside]] = before.view(bits)[inside]
            arguments[info.name] = replace(snapshot_of(span.view(tensor.dtype)), device=tensor.device.type)
        program = TritonProgram(
            *(self._function.__module__, self._function.__name__, list(self._launch.grid), infos[wrong.tensor].name),
            [name for name, each in inner.items() if each.kind == "dtype"],
            {name: options[name] for name in _OPTIONS if isinstance(options.get(name), int)},
        )
        positions = offsets - int(self._tensors[wrong.tensor].storage_offset())
        arguments = {
            PROGRAM: msgspec.json.encode(program).decode(),
            "arguments": [*arguments.values()],
            "names": [*arguments],
        }
        return replace(call, arguments=arguments, result=[*map(snapshot_of, (positions, expected, got))])


def _flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return all of a tensor's storage as a vector."""
    storage = tensor.untyped_storage()
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(
        storage, 0, (storage.nbytes() // dtype.itemsize,), (1,)
    )


def _tensor(data: bytes, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype)


def _index_at(tensor: Tensor, offset: int) -> tuple[int, ...]:
    """Return the index of the element at an offset of the tensor's storage."""
    index, rest = [0] * tensor.dim(), offset - int(tensor.storage_offset())
    for axis in sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True):
        if tensor.shape[axis] > 1 and tensor.stride(axis):
            index[axis], rest = divmod(rest, tensor.stride(axis))
    return tuple(index)

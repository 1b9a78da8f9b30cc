"""What the tests and the trials of slicing share: the proof that a piece equals its slice of the whole call."""

import copy
import random
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from msprobe_lite.bench_functions import Partly, Unspecified, reference_for
from msprobe_lite.capture.snapshots import Copier, snapshot_of, stored_bytes
from msprobe_lite.compare import check
from msprobe_lite.operators.schemas import call_by_name
from msprobe_lite.operators.slicing import cuts, positions
from msprobe_lite.records.call import Call, Snapshot, leaves, map_leaves


class Foreign:
    """Stands for an operator of torch_npu, of which slicing needs only the schema."""

    tags = ()

    def __init__(self, text):
        self._schema = torch._C.parse_schema(text)
        self.namespace = self._schema.name.partition("::")[0]

    def __str__(self):
        return f"{self._schema.name.replace('::', '.')}.{self._schema.overload_name or 'default'}"


_SCHEMAS = (Path(__file__).parent / "samples" / "npu_schemas.txt").read_text().splitlines()
FOREIGN = {str(op): op for op in map(Foreign, _SCHEMAS)}


def operator(name):
    """From `mm`, `add_.Tensor` or `npu.npu_linear`."""
    parts = name.split(".")
    space, bare, overload = [*([] if parts[0] in ("npu", "atb") else ["aten"]), *parts, "default"][:3]
    return (
        getattr(getattr(torch.ops.aten, bare), overload) if space == "aten" else FOREIGN[f"{space}.{bare}.{overload}"]
    )


def by_name(op, args, kwargs):
    return {argument.name: value for argument, value in zip(op._schema.arguments, args, strict=False)} | kwargs


def computed(op, arguments):
    """By our reference if there is one. What it leaves free is zero, and what it does not specify is None."""

    def plain(value):
        if isinstance(value, Partly):
            return value.value if value.free is None else value.value.masked_fill(value.free, 0)
        return None if isinstance(value, Unspecified) else value

    reference = reference_for(str(op))
    with torch.no_grad():
        return map_leaves(plain, reference(arguments) if reference else call_by_name(op, arguments))


def random_indices(cut, counts=None):
    if counts is None:
        counts = {axis: random.randint(1, length) for axis, length in cut.axes.items() if random.random() < 0.85}
    return {axis: torch.randperm(cut.axes[axis])[:count] for axis, count in counts.items()}


def _assert_equal(got, expected, label):
    tolerance = 1e-9 if got.dtype in (torch.float64, torch.complex128) else 1e-4
    torch.testing.assert_close(
        got, expected, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text: f"{label}: {text}"
    )


def _assert_traceable(cut, label, piece, wholes, indices):
    whole_label, axes = cut.whole_index(label)
    if whole_label.startswith("a piece of") or not piece.numel():
        return
    traced = wholes[whole_label]
    for dim, entry in enumerate(axes):
        if entry is not None and entry[0] in indices:
            (axis, block), own = entry, torch.arange(piece.shape[dim])
            traced = traced[(*[slice(None)] * dim, indices[axis][own // block] * block + own % block)]
    _assert_equal(piece, traced, f"the index of {label}")


def _labelled(result):
    return {f"output {number}": value for number, (_, value) in enumerate(leaves(result))}


def prove(op, arguments):
    """Tries one random piece of each cut. Returns the labels that they gave, and each estimate over the true size."""
    given, estimates, position = set(), [], random.randrange(positions(op, arguments))
    squeezes = "matmul_backward" in str(op)  # its reference drops the axes of length 1, as its judge does
    for number in range(len(cuts(op, arguments, position))):
        whole = copy.deepcopy(arguments)
        cut, memo = cuts(op, whole, position)[number], {}
        indices = random_indices(cut)
        counts = {axis: len(index) for axis, index in indices.items()}
        piece = copy.deepcopy(cut.arguments(whole, indices))
        before = dict(leaves(copy.deepcopy(piece)))
        result = computed(op, whole)
        after = dict(leaves(cut.arguments(whole, indices, memo)))
        outputs = {label: got for label, got in _labelled(cut.result(result, indices, memo)).items() if got is not None}
        expected = _labelled(computed(op, piece)) | dict(leaves(piece))
        wholes = _labelled(result) | dict(leaves(whole))
        if squeezes:
            operands = zip(wholes, (whole["self"], whole["other"]), strict=False)
            wholes |= {label: wholes[label].view(each.shape) for label, each in operands if label in outputs}
        tensors = {label: value for label, value in after.items() if isinstance(value, Tensor)}
        written = {label: now for label, now in tensors.items() if not _same(now, before[label])}
        for label, got in (tensors | outputs).items():
            _assert_equal(got.squeeze() if squeezes and label in outputs else got, expected[label], label)
        for label, got in (written | outputs).items():
            if label != "found_inf":
                _assert_traceable(cut, label, got, wholes, indices)
            given.add(cut.whole_index(label)[0].removeprefix("a piece of "))
        shipped = [
            *(before[label] for label in tensors),
            *{id(each): each for each in (written | outputs).values()}.values(),
        ]
        true_size = sum(map(stored_bytes, shipped)) + 8 * sum(n for axis, n in counts.items() if n < cut.axes[axis])
        estimates.append(cut.nbytes(counts) / max(true_size, 1))
    return given, estimates


def _same(one, other):
    return one.shape == other.shape and bool(((one == other) | (one != one) & (other != other)).all())


def recorded_pieces(op, arguments, budget, run):
    """Calls `run` once, and returns a record of one piece of each cut."""
    started = []
    for cut in cuts(op, arguments, random.randrange(positions(op, arguments))):
        counts = {axis: count for axis, count in cut.counts_within(budget).items() if count < cut.axes[axis]}
        indices = random_indices(cut, counts)
        started.append((cut, indices, Copier(cut.arguments(arguments, indices))))
    result, calls = run(), []
    for cut, indices, copier in started:
        memo = {}
        copier._live = cut.arguments(arguments, indices, memo)
        outputs, changed = copier.after(cut.result(result, indices, memo))
        calls.append(Call(str(op), arguments=copier.arguments, result=outputs, changed=changed))
    return calls


def pieces_of_record(call, counts_for):
    """The pieces that the client would have sent in place of a recorded call."""
    op, live = operator(call.op.removeprefix("aten.")), {}

    def tensor(snapshot):
        if not isinstance(snapshot, Snapshot):
            return snapshot
        return live.setdefault(snapshot, snapshot.tensor())

    before, result = map_leaves(tensor, call.arguments), map_leaves(tensor, call.result)
    now = {
        value: call.changed.get(label, value) for label, value in leaves(call.arguments) if isinstance(value, Snapshot)
    }
    after = map_leaves(lambda value: tensor(now[value]) if isinstance(value, Snapshot) else value, call.arguments)
    for cut in cuts(op, before, random.randrange(positions(op, before))):
        indices, memo, snapshots = random_indices(cut, counts_for(cut)), {}, {}

        def snapshot(value, snapshots=snapshots):
            if not isinstance(value, Tensor):
                return value
            taken = replace(snapshot_of(value), device=call.device.type, storage=len(snapshots))
            return snapshots.setdefault(id(value), (value, taken))[1]

        arguments = map_leaves(snapshot, cut.arguments(before, indices))
        later = dict(leaves(map_leaves(snapshot, cut.arguments(after, indices, memo))))
        changed = {
            label: later[label]
            for label, value in leaves(arguments)
            if isinstance(value, Snapshot) and not _same(value.values, later[label].values)
        }
        outputs = map_leaves(snapshot, cut.result(result, indices, memo))
        yield replace(call, arguments=arguments, result=outputs, changed=changed, earlier_draw=None)


def verdicts_of(piece):
    """Of the outputs that it gives."""
    result, absent = check(piece), {label for label, value in _labelled(piece.result).items() if value is None}
    assert result.outputs, result.message
    return [output for output in result.outputs if output.label not in absent]

"""What the tests of reproducers share."""

import contextlib
import random
import runpy
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import Captured

from msprobe_lite.capture.cutting import Cutter
from msprobe_lite.cli.repro_draft import draft_of
from msprobe_lite.compare import check
from msprobe_lite.operators.schemas import call_by_name
from msprobe_lite.operators.slicing import cuts, positions
from msprobe_lite.records.call import Call, leaves, map_leaves
from msprobe_lite.records.policy import Policy
from msprobe_lite.report.reproducer import write_reproducer

HEALTHY = contextlib.nullcontext()


def worst_of_each_operator(calls, operators):
    """The first call of the worst status, for each of these operators that did not pass."""
    judged = [(check(call).status, call) for call in calls if call.op.split(".")[1] in operators]
    worst = max(status for status, _ in judged)
    return list({call.op: call for status, call in reversed(judged) if status is worst}.values())


def written(draft, folder):
    write_reproducer(folder / "repro.py", draft.call, draft.data, list(draft.notes))
    return folder / "repro.py"


def drafted(call):
    return draft_of(call, Policy())


def exit_status(script, device=HEALTHY, runs=2):
    with device, mock.patch.object(sys, "argv", [script, "--runs", str(runs)]), pytest.raises(SystemExit) as end:
        runpy.run_path(str(script), run_name="__main__")
    return end.value.code


def in_halves(op, arguments):
    """A call as it is sent when half of each axis is all that fits."""
    found = cuts(op, arguments, positions(op, arguments) - 1)
    halves = [(cut, cut.nbytes({axis: length // 2 + 1 for axis, length in cut.axes.items()})) for cut in found]
    cutter = Cutter(halves, arguments, 1 << 30, random.Random(0), torch.device("cpu"))
    cutter.queue_after(str(op), call_by_name(op, arguments), screens_products=False, screens_extremes=False)
    calls = Captured()
    calls.send(cutter.finished(Call(str(op))))
    return calls[0]


def with_a_wrong_piece(call):
    piece = call.pieces[0]
    outputs = [value for _, value in leaves([piece.result, piece.changed]) if value is not None]
    new = replace(outputs[0], values=(outputs[0].values + 1).to(outputs[0].dtype))
    result, changed = map_leaves(lambda value: new if value is outputs[0] else value, [piece.result, piece.changed])
    return replace(call, pieces=(replace(piece, result=result, changed=changed),))

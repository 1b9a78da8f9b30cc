"""Gives the page its calls: a line for the table, and the details of one call.

A page in a file holds its calls, and `assets/run/calls_source.js` queries them. A live page asks its server.
"""

import base64
import shlex
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.findings import status_label
from msprobe_lite.records.result import OutputResult, PlotData, Result, Status, api_name
from msprobe_lite.report.aggregate import worst_output
from msprobe_lite.report.html.shell import number, to_json
from msprobe_lite.report.store.rows import CallRow
from msprobe_lite.report.summary_text import describe_rerun

HasEvidence = Callable[[CallRow], object]
SortKey = Literal["status", "name", "rank", "step", "phase", "module", "dtype", "bound_used"]
# As a query's `module`, this stands for the code outside any module. No module has this path.
OUTSIDE_ANY_MODULE = "."

_Integer = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_PROGRAM_KINDS = (CallKind.COMPILED_GRAPH, CallKind.TRITON_LAUNCH)
_MAX_OUTPUTS = 16
# The JSON that a page holds for the calls of each status, before it is compressed. A passing call takes about 600.
_MAX_BYTES_PER_STATUS = 16 << 20
# So many calls of each operator and status have their plots. They may use as many bytes again.
_FIRST_CALLS = 20


class CallsQuery(msgspec.Struct, frozen=True):
    """The calls that the table asks for. A filter that is None admits every call."""

    status: str | None = None
    operator: str | None = None
    # This module, and all that are inside it.
    module: str | None = None
    role: str | None = None
    rank: _Integer | None = None
    phase: str | None = None
    dtype: str | None = None
    first_step: _Integer | None = None
    last_step: _Integer | None = None
    # Each word is a part of the call's name, module, source or message, in either case.
    text: str | None = None
    # Calls that tie stay in the order in which they were stored.
    sort: SortKey = "status"
    descending: bool = False
    offset: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0
    limit: Annotated[int, msgspec.Meta(ge=1, le=200)] = 50


class EmbeddedCalls:
    """Collects the calls that a page in a file holds. Its size is limited, however long the run is.

    Each status has a limit of its own, so that passing calls do not push the others out. An operator's first calls
    have a higher limit, so that one wrong operator does not push another out.
    """

    def __init__(self, store: Path, has_evidence: HasEvidence, max_bytes: int = _MAX_BYTES_PER_STATUS) -> None:
        self._store, self._has_evidence, self._max_bytes = store, has_evidence, max_bytes
        self._compressor, self._compressed = zlib.compressobj(), bytearray()
        self._bytes, self._seen = Counter[str](), Counter[tuple[str, str]]()
        self._position = self.count = 0

    def add(self, row: CallRow) -> None:
        """Add a run's next call, if there is room. Its id is its position in the run."""
        status = status_label(row.result)
        self._position += 1
        self._seen[status, row.result.op] += 1
        is_first = self._seen[status, row.result.op] <= _FIRST_CALLS
        if self._bytes[status] < self._max_bytes * (2 if is_first else 1):
            has_evidence = status != "pass" and bool(self._has_evidence(row))
            text = to_json(call_detail(str(self._position), row, self._store, has_evidence, has_plots=is_first))
            self._compressed += self._compressor.compress(b"," * bool(self.count) + text)
            self._bytes[status] += len(text)
            self.count += 1

    def finish(self) -> str:
        """Return the calls' JSON objects, joined by commas, compressed, and in base64."""
        return base64.b64encode(self._compressed + self._compressor.flush()).decode()


def call_line(call_id: str, row: CallRow) -> dict[str, Any]:
    """Return what the table shows of a call."""
    result, origin, output = row.result, row.result.origin, worst_output(row.result)
    return {
        "id": call_id,
        "name": row.name,
        "operator": api_name(result.op),
        "status": status_label(result),
        "role": origin.role,
        "rank": origin.rank,
        "step": origin.step,
        "phase": origin.phase,
        "module": origin.module,
        "source": origin.source,
        "dtype": output.dtype,
        "shape": output.shape,
        "bound_used": number(output.bound_used),
        "message": result.message,
    }


def call_detail(
    call_id: str, row: CallRow, store: Path, has_evidence: bool, *, has_plots: bool = True
) -> dict[str, Any]:
    """Return all that the page shows of a call. Its worst output comes first, and empty values are left out."""
    result, worst = row.result, worst_output(row.result)
    outputs = sorted(result.outputs, key=lambda each: (each is not worst, -each.status))[:_MAX_OUTPUTS]
    can_be_reproduced = has_evidence and is_reproducible(result)
    optional = {
        "within": result.origin.within and api_name(result.origin.within),
        "arguments": list(result.arguments.items()),
        "device": result.device,
        "rerun": describe_rerun(result),
        "more_outputs": len(result.outputs) - len(outputs),
        "plots_left_out": not has_plots and worst.plot_data is not None,
        "repro": can_be_reproduced and repro_command(store, row.name, "--rank", str(result.origin.rank)),
    }
    return {
        **call_line(call_id, row),
        "op": result.op,
        "kind": CallKind.of(result.op).name.lower(),
        "outputs": [_output(each, has_plots) for each in outputs],
        **{key: value for key, value in optional.items() if value},
    }


def is_reproducible(result: Result) -> bool:
    """Return whether `repro` can write a script for this kind of verdict, given the call's evidence."""
    is_inaccurate = result.status is Status.ERROR or result.accepted or worst_output(result).plot_data is not None
    kind = CallKind.of(result.op)
    # A graph or a launch has arguments only if its program was recorded.
    return is_inaccurate and (kind is CallKind.OPERATOR or (kind in _PROGRAM_KINDS and bool(result.arguments)))


def repro_command(store: Path, *arguments: str) -> str:
    """Return a `repro` command that works in any folder."""
    return shlex.join(["msprobe-lite", "repro", str(store.absolute()), *arguments])


def _output(output: OutputResult, has_plots: bool) -> dict[str, Any]:
    standard, plot = output.standard, output.plot_data
    optional = {
        "message": output.message,
        "outside": output.outside,
        "standard": standard
        and (standard.name, standard.passed, {name: number(x) for name, x in standard.figures.items()}),
        "severity": plot and (number(plot.severity), number(plot.max_ulps)),
        "plot": has_plots and plot and _plot(plot),
    }
    return {
        "label": output.label,
        "status": output.status.label,
        "rule": output.rule,
        "dtype": output.dtype,
        "shape": output.shape,
        "max_error": number(output.max_error),
        "bound_used": number(output.bound_used),
        **{key: value for key, value in optional.items() if value},
    }


def _plot(plot: PlotData) -> dict[str, Any]:
    """Return a plot's data. Its points are the marked ones, followed by the others, and its best axis is the first."""
    points = plot.marked_points + plot.other_points
    axes = [(plot.against, tuple(x for x, _ in points)), *((each.against, each.values) for each in plot.other_axes)]
    return {
        "marks": plot.marks,
        "grid": plot.grid,
        "checked_rows": plot.checked_rows,
        "checked_columns": plot.checked_columns,
        "marked": len(plot.marked_points),
        "errors": [number(error) for _, error in points],
        "axes": [(label, list(map(number, values))) for label, values in axes],
        "device_ulps": plot.device_ulps,
        "peer_ulps": plot.peer_ulps,
        "peer": plot.peer,
        "worst": [
            msgspec.structs.asdict(each) | {"error": number(each.error), "allowed": number(each.allowed)}
            for each in plot.worst
        ],
    }

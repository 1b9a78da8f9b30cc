"""Builds made-up results, and stores them as a run."""

import io

from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import OutputResult, Result, StandardResult, Status
from msprobe_lite.records.tally import Tally
from msprobe_lite.records.trace import TraceChunk, encode_trace
from msprobe_lite.report.run_writer import RunWriter
from msprobe_lite.report.store.rows import ValuesRow
from msprobe_lite.report.terminal import print_summary

# Text that every format must keep as text.
MARKUP = '</script><img src="x">|*a*\x1b{{ 7 * 7 }}'


def make_result(
    name="mm",
    status=Status.PASS,
    message="why",
    *,
    namespace="aten",
    bound_used=0.1,
    max_error=None,
    shape=(2, 3),
    dtype="float32",
    accepted=False,
    rerun=None,
    **origin,
):
    """Return a result with one output, or with none if it is a SKIP."""
    standard = StandardResult("ulp", True, {"ulp_mean": 0.25}, {"ulp": True})
    figures = {"max_error": max_error, "bound_used": bound_used, "standard": standard}
    output = OutputResult("output 0", status, "bound", message, dtype, shape, **figures)
    outputs = () if status is Status.SKIP else (output,)
    return Result(f"{namespace}.{name}.default", Origin(**origin), status, message, outputs, accepted, rerun)


def write_run(folder, *results, name=None, finished=True, **tally):
    """Store the results as the calls of one client, and return the closed writer."""
    writer = RunWriter(folder, name)
    for sequence, result in enumerate(results, 1):
        writer.add("client", sequence, result)
    writer.set_client("client", 0, "host", Tally(**{"sent": len(results)} | tally), finished)
    writer.close()
    return writer


def write_trace(writer, steps, first_sequence=0, settings=None, client="client", rank=0):
    """Add the readings of these steps to a run, in chunks of 50 steps."""
    items = list(steps.items())
    for sequence, start in enumerate(range(0, len(items), 50), first_sequence + 1):
        part = dict(items[start : start + 50])
        series = list({each: None for readings in part.values() for each in readings})
        readings = {step: {series.index(each): own[each] for each in own} for step, own in part.items()}
        body = encode_trace(TraceChunk(rank, min(part), 1, 0.0, settings or {}, series, readings), sequence)
        writer.add_values(ValuesRow(client, sequence, "", rank, min(part), lambda body=body: body, is_trace=True))


def terminal_table(summary):
    print_summary(summary, text := io.StringIO())
    return text.getvalue()

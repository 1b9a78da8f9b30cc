"""Puts a sweep together from what its flags name, and runs it."""

import contextlib
import itertools
import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch

from msprobe_lite.capture.devices import describe
from msprobe_lite.cli.devices import open_device
from msprobe_lite.cli.running import show_progress
from msprobe_lite.cli.sweep_judge import NoVerdict, ServerJudge
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.body import FormatError, Kind, read_prefix
from msprobe_lite.records.call import Call
from msprobe_lite.records.call_codec import decode_call
from msprobe_lite.report.terminal import print_summary
from msprobe_lite.sweep import from_calls, from_opinfo, from_tables, names, room
from msprobe_lite.sweep.cases import Case, Shape, SweepError
from msprobe_lite.sweep.grid import Grid, dtypes_named
from msprobe_lite.sweep.rows import Row, timing_table, verdict_table
from msprobe_lite.sweep.running import Sweep
from msprobe_lite.sweep.sides import Side
from msprobe_lite.testing.device import pretend
from msprobe_lite.transport.errors import Refused
from msprobe_lite.transport.frames import End, FrameDecoder
from msprobe_lite.util.text import counted

log = logging.getLogger(__name__)

_READ_BYTES = 4 << 20


@dataclass(frozen=True)
class Request:
    # The names of operators, and the tables of files.
    sources: list[str | dict[str, Any]]
    recording: Path | None
    dtypes: tuple[str, ...]
    shapes: tuple[Shape, ...]
    memory: int | None
    device: str
    function: str | None
    library: str | None
    simulate: bool
    fault: str | None
    time: bool
    baseline_device: str | None
    baseline_function: str | None


def run_sweep(request: Request, options: AttachOptions) -> int:
    for note in options.notes:
        log.warning("%s", note)
    try:
        candidate = _candidate(request)
        baseline = _baseline(request) if request.time else None
        cases = _cases(request)
        if (first := next(cases, None)) is None:
            raise SweepError("there is no case to try; check the operators' names, --dtype and --shape")
        memory = room.default_memory() if request.memory is None else request.memory
        judge = ServerJudge(options)
        status = _run(Sweep(judge, candidate, baseline, memory), judge, itertools.chain([first], cases))
    except SweepError as error:
        raise MsprobeError(str(error)) from None
    if status == 1 and request.library and not request.function:
        print(f"for a reproducer, give `msprobe-lite repro` --library {request.library} too", file=sys.stderr)
    return status


def _run(sweep: Sweep, judge: ServerJudge, cases: Iterable[Case]) -> int:
    rows: list[Row] = []
    stopped = ""
    try:
        for case in cases:
            show_progress(f"case {sweep.cases + 1}: {case.label}"[:79])
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # torch has much to say about odd inputs
                rows += sweep.run(case)
            if stopped := sweep.failure:
                break
    except (NoVerdict, KeyboardInterrupt) as error:
        stopped = str(error) or "Ctrl-C ended the sweep"
    finally:
        show_progress("")
        summary = judge.finish()
    if raised := sum(row.status == "raised" for row in rows):
        stopped = stopped or f"the candidate raised an exception in {counted(raised, 'case')}"
    summary = msgspec.structs.replace(summary, incomplete=summary.incomplete or stopped)
    print(f"candidate: {sweep.candidate.name}")
    if sweep.baseline:
        print(f"baseline: {sweep.baseline.name}")
    print(f"\n{timing_table(rows) if sweep.baseline else verdict_table(rows)}\n", flush=True)
    print_summary(summary, sys.stderr)
    return summary.exit_status


def _candidate(request: Request) -> Side:
    try:
        pretence = pretend(request.simulate, request.fault)
    except (RuntimeError, ValueError) as error:
        raise SweepError(str(error)) from None
    contexts: list[Callable[[], Any]] = [lambda: pretence]
    device = _device(request.device)
    if request.library:
        contexts.append(names.library_named(request.library))

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for each in contexts:
                stack.enter_context(each())
            yield

    extras = (request.function, request.library, request.fault and f"fault {request.fault}")
    function = names.users_function(request.function) if request.function else None
    return Side(_name(device, *extras), device, function, context)


def _baseline(request: Request) -> Side:
    differs = request.function or request.library or request.fault or request.baseline_function
    device = _device(request.baseline_device or (request.device if differs else "cpu"))
    function = names.users_function(request.baseline_function) if request.baseline_function else None
    return Side(_name(device, request.baseline_function), device, function)


def _device(name: str) -> torch.device:
    return open_device(name, "name another, or give --simulate")


def _name(device: torch.device, *extras: str | None) -> str:
    described = describe(device)
    return ", ".join(filter(None, (*extras, f"{device} ({described.chip})", described.versions)))


def _cases(request: Request) -> Iterator[Case]:
    """Every name is looked up, and every table tried, before the first case runs."""
    grid = Grid(dtypes_named(request.dtypes), request.shapes)
    operators = [source for source in request.sources if isinstance(source, str)]
    parts: list[Iterable[Case]] = []
    for source in request.sources:
        if isinstance(source, dict):
            if names.is_users_own(source["call"]) and not request.function:
                raise SweepError(f"{source['call']} can only be the reference; name the candidate with --function")
            parts.append(list(from_tables.cases_of_table(source, grid)))
        elif not request.recording:
            parts += [from_opinfo.cases_of_info(info, grid) for info in from_opinfo.infos_named(source)]
    if request.recording:
        from msprobe_lite.service.offline import recordings_in

        calls = itertools.chain.from_iterable(map(_calls_in, recordings_in(request.recording)))
        parts.append(from_calls.cases_of_calls(calls, operators, grid))
    return itertools.chain.from_iterable(parts)


def _calls_in(path: Path) -> Iterator[Call]:
    decoder, body = FrameDecoder(), bytearray()
    try:
        with path.open("rb") as file:
            while data := file.read(_READ_BYTES):
                for event in decoder.feed(data):
                    if isinstance(event, memoryview):
                        body += event
                    elif isinstance(event, End):
                        if not event.intact:
                            raise FormatError("a record fails its MD5")
                        if read_prefix(body).kind is Kind.CALL:
                            yield decode_call(body)
                        body = bytearray()
    except (FormatError, Refused) as error:
        raise SweepError(f"cannot read {path}: {error}; copy it again") from None

"""Does the work of `msprobe-lite sweep`: builds the implementations and the cases, and runs them."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import torch

from msprobe_lite.capture.devices import describe, open_device
from msprobe_lite.config.command_options import SweepOptions
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.config.sweep_file import SweepTable
from msprobe_lite.errors import MsprobeError
from msprobe_lite.operators import resolve
from msprobe_lite.records.summary import Summary
from msprobe_lite.sweep.cases import Case
from msprobe_lite.sweep.grid import Grid, resolve_dtypes
from msprobe_lite.sweep.implementation import Implementation
from msprobe_lite.sweep.inputs import opinfo, recorded_calls, spec_samples, toml_table
from msprobe_lite.sweep.results import CaseResult, CaseStatus
from msprobe_lite.sweep.runner import SweepRunner
from msprobe_lite.sweep.server_checker import NoVerdict, ServerChecker
from msprobe_lite.testing.injection import simulated_device
from msprobe_lite.transport.recording import find_recordings
from msprobe_lite.util.memory import available_memory
from msprobe_lite.util.text import pluralize


class SweepReport(NamedTuple):
    """The outcome of a sweep."""

    # Descriptions of the two implementations. There is a baseline only with `--time`.
    candidate: str
    baseline: str | None
    results: list[CaseResult]
    summary: Summary


def run_sweep(
    sources: Sequence[str | SweepTable],
    options: SweepOptions,
    attach_options: AttachOptions,
    progress: Callable[[str], None],
) -> SweepReport:
    """Run every case on the device under test, and have a server check it.

    Ctrl-C, a device that stops working or a server that stops answering ends the sweep early. The report then has the
    results so far, and its summary is incomplete.

    Args:
        sources: Names of operators, and tables of sweep files. With a recording, the names are patterns.
        options: The device, the dtypes and shapes, and what to time.
        attach_options: Which server checks the calls.
        progress: Shows one line about the case that is running.

    Raises:
        MsprobeError: The sweep cannot be set up, or has no case.
    """
    candidate = _candidate(options)
    baseline = _baseline(options) if options.time else None
    cases = _cases(sources, options)
    if (first := next(cases, None)) is None:
        raise MsprobeError("there is no case to try; check the operators' names, --dtype and --shape")
    memory = available_memory() // 2 if options.memory is None else options.memory
    checker = ServerChecker(attach_options)
    try:
        runner = SweepRunner(checker, attach_options.policy, candidate, baseline, memory)
        results, stop_reason = _run_cases(runner, itertools.chain([first], cases), progress)
    finally:
        summary = checker.finish()
    summary = msgspec.structs.replace(summary, incomplete=summary.incomplete or stop_reason)
    return SweepReport(candidate.name, baseline.name if baseline else None, results, summary)


def _run_cases(
    runner: SweepRunner, cases: Iterable[Case], progress: Callable[[str], None]
) -> tuple[list[CaseResult], str]:
    """Return the results, and why the sweep is incomplete if it is."""
    results: list[CaseResult] = []
    try:
        for case in cases:
            progress(f"case {runner.case_count + 1}: {case.label}")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # torch warns about unusual inputs
                results += runner.run(case)
            if runner.failure:
                return results, runner.failure
    except NoVerdict as error:
        return results, str(error)
    except KeyboardInterrupt:
        return results, "Ctrl-C ended the sweep"
    raised = sum(result.status is CaseStatus.RAISED for result in results)
    return results, f"the candidate raised an exception in {pluralize(raised, 'case')}" if raised else ""


def _candidate(options: SweepOptions) -> Implementation:
    try:
        faulty_kernels = simulated_device(options.simulate, options.fault)
    except (RuntimeError, ValueError) as error:
        raise MsprobeError(str(error)) from None
    device = _open_device(options.device or "npu")
    library = resolve.resolve_library(options.library) if options.library else contextlib.nullcontext

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with faulty_kernels, library():
            yield

    function = resolve.resolve_user_function(options.function) if options.function else None
    name = _describe(device, options.function, options.library, options.fault and f"fault {options.fault}")
    return Implementation(name, device, function, context)


def _baseline(options: SweepOptions) -> Implementation:
    """Return the baseline. By default it is on the CPU, unless it differs from the candidate in some other way."""
    differs = options.function or options.library or options.fault or options.baseline_function
    device = _open_device(options.baseline_device or ((options.device or "npu") if differs else "cpu"))
    function = resolve.resolve_user_function(options.baseline_function) if options.baseline_function else None
    return Implementation(_describe(device, options.baseline_function), device, function)


def _open_device(name: str) -> torch.device:
    return open_device(name, "name another, or give --simulate")


def _describe(device: torch.device, *details: str | None) -> str:
    info = describe(device)
    return ", ".join(filter(None, (*details, f"{device} ({info.chip})", info.versions)))


def _cases(sources: Sequence[str | SweepTable], options: SweepOptions) -> Iterator[Case]:
    """Return the cases of all sources. Every name and every table is checked before the first case runs."""
    grid = Grid(resolve_dtypes(options.dtypes), options.shapes)
    groups: list[Iterable[Case]] = []
    for source in sources:
        if isinstance(source, SweepTable):
            if resolve.is_user_function(source.call) and not options.function:
                raise MsprobeError(f"{source.call} can only be the reference; name the candidate with --function")
            groups.append(list(toml_table.table_cases(source, grid)))
        elif not options.recording:
            groups += _operator_cases(source, grid)
    if options.recording:
        patterns = [source for source in sources if isinstance(source, str)]
        groups.append(recorded_calls.recorded_cases(find_recordings(options.recording), patterns, grid))
    return itertools.chain.from_iterable(groups)


def _operator_cases(name: str, grid: Grid) -> list[Iterable[Case]]:
    """Return the cases of a named operator: from torch's OpInfo, or else from the samples in our own spec."""
    samples = spec_samples.find_sample_inputs(name)
    # OpInfo has only aten's operators. It takes seconds to load, and needs packages that a user may not have.
    if (not samples or resolve.spec_of_function(name).is_aten) and (infos := opinfo.find_opinfos(name)):
        return [opinfo.opinfo_cases(info, grid) for info in infos]
    if samples:
        return [spec_samples.sample_cases(samples, grid)]
    close = opinfo.closest_opinfo_name(name)
    guess = f"did you mean `{close}`? Otherwise " if close else ""
    raise MsprobeError(f"torch's OpInfo has no `{name}`; {guess}describe it in a TOML file, or give --from a recording")

"""Does the work of `msprobe-lite repro`: checks a wrong call again, and writes its reproducer."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msprobe_lite.config.command_options import ReproOptions
from msprobe_lite.operators.user_references import load_bench_modules
from msprobe_lite.records.call import Call
from msprobe_lite.records.codec.call import decode_call
from msprobe_lite.records.policy import Policy
from msprobe_lite.report.store.rows import CallRow
from msprobe_lite.repro.build import build_reproducer
from msprobe_lite.repro.files import claim_script, require_usable
from msprobe_lite.repro.programs import has_program, write_program
from msprobe_lite.repro.script import describe_tensors, write_reproducer
from msprobe_lite.repro.trials import CannotShrink, shrink_reproducer
from msprobe_lite.util.text import escape_controls

log = logging.getLogger(__name__)


class WrittenReproducer(NamedTuple):
    """What to tell the user about a reproducer that has been written."""

    script: Path
    # The lines that the script opens with: what is wrong, and where the call came from.
    header: list[str]
    # A line for each input tensor.
    tensors: list[str]
    shrink_failed: bool


def reproduce(
    row: CallRow, evidence: Path, options: ReproOptions, policy: Policy, progress: Callable[[str], None]
) -> WrittenReproducer:
    """Write a script that repeats a wrong call of a run, and its data beside it.

    Args:
        row: The call's verdict.
        evidence: The file with its tensors.
        options: Where to write, and whether and on which device to shrink the call.
        policy: The server's tolerances and bench modules, with which the call is checked again.
        progress: Shows one line about each trial while the call is shrunk.

    Raises:
        MsprobeError: The call cannot be reproduced, or the files cannot be written.
    """
    require_usable(options.out)
    load_bench_modules(policy.bench_modules)
    call = decode_call(bytearray(evidence.read_bytes()))
    if has_program(call):
        if options.shrink:
            log.warning("it is written as it was recorded: only the call of an operator can be shrunk")
        header = _header_lines(row, call, row.result.message)
        with claim_script(options.out) as script:
            write_program(script, call, header)
        return WrittenReproducer(script, header, [], options.shrink)
    reproducer, shrink_failed = build_reproducer(call, policy), False
    if options.shrink:
        try:
            reproducer = shrink_reproducer(reproducer, policy, options, progress)
        except CannotShrink as reason:
            log.warning("it is written as it was recorded, not shrunk: %s", escape_controls(str(reason)))
            shrink_failed = True
    header = [*_header_lines(row, reproducer.call, reproducer.checked.result.message), *reproducer.notes]
    with claim_script(options.out) as script:
        write_reproducer(script, reproducer.call, reproducer.data, header, options.library)
    return WrittenReproducer(script, header, describe_tensors(reproducer.call), shrink_failed)


def _header_lines(row: CallRow, call: Call, message: str) -> list[str]:
    origin, device = row.result.origin, call.device
    location = (origin.module, origin.source, origin.role, f"rank {origin.rank}", f"step {origin.step}", origin.phase)
    lines = [
        f"{row.name}: {message}",
        f"From {', '.join(filter(None, location))}.",
        f"On {', '.join(filter(None, (device.type, device.chip, device.versions)))}.",
    ]
    if device.modes:
        lines.append(f"Device modes: {'; '.join(device.modes.values())}.")
    return lines

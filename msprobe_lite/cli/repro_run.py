"""Turns a kept call into a reproducer, and writes it."""

import logging
from pathlib import Path
from typing import NamedTuple

from msprobe_lite.bench_functions.loading import CannotLoad, load_references
from msprobe_lite.cli.repro_draft import Draft, draft_of
from msprobe_lite.cli.repro_shrink import NotShrunk, shrunk
from msprobe_lite.cli.running import COULD_NOT_DO_THE_JOB
from msprobe_lite.config.errors import MsprobeError, require_writable
from msprobe_lite.records.call_codec import decode_call
from msprobe_lite.records.policy import Policy
from msprobe_lite.report.reproducer import described_tensors, is_replaceable, write_reproducer
from msprobe_lite.report.store import Row
from msprobe_lite.util.text import printable

log = logging.getLogger(__name__)


class Shrinking(NamedTuple):
    device: str | None
    simulate: bool
    fault: str | None


def run_repro(row: Row, body: Path, out: Path, policy: Policy, library: str | None, shrinking: Shrinking | None) -> int:
    if not is_replaceable(out):
        raise MsprobeError(f"{out} or {out.with_suffix('.pt')} exists and is no reproducer's; give another --out")
    require_writable(out.parent, "--out a file in")
    try:
        load_references(policy.bench_modules)
    except CannotLoad as error:
        raise MsprobeError(str(error)) from None
    draft, status = draft_of(decode_call(bytearray(body.read_bytes())), policy), 0
    if shrinking:
        try:
            draft = shrunk(draft, policy, *shrinking, library)
        except NotShrunk as reason:
            log.warning("it is written as it was recorded, not shrunk: %s", printable(str(reason)))
            status = COULD_NOT_DO_THE_JOB
    write_reproducer(out, draft.call, draft.data, about := _about(row, draft), library)
    print(*map(printable, about + [f"  {line}" for line in described_tensors(draft.call)]), sep="\n")
    print(f"wrote {out} and {out.with_suffix('.pt')}; where the device is, run: python {out}")
    return status


def _about(row: Row, draft: Draft) -> list[str]:
    origin, device = row.result.origin, draft.call.device
    place = (origin.module, origin.source, origin.role, f"rank {origin.rank}", f"step {origin.step}", origin.phase)
    return [
        f"{row.name}: {draft.judged.result.message}",
        f"From {', '.join(filter(None, place))}.",
        f"On {', '.join(filter(None, (device.type, device.chip, device.versions)))}.",
        *[f"In force: {'; '.join(device.modes.values())}."] * bool(device.modes),
        *draft.notes,
    ]

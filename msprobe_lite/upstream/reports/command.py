"""Runs `msprobe-lite check --npu A.csv --gpu B.csv`, which joins the two-way details of two devices."""

import logging
import os
import sys
from pathlib import Path

from msprobe_lite.errors import MsprobeError, require_writable
from msprobe_lite.records.policy import Policy, Scope
from msprobe_lite.report.terminal import print_findings
from msprobe_lite.upstream.reports.read_details import read_details
from msprobe_lite.util import progress

log = logging.getLogger(__name__)


def join_details(npu: Path, gpu: Path, out: Path, policy: Policy) -> int:
    """Write the three-way reports of two details files to `out`, print the table, and return the exit status."""
    if policy.scope != Scope() or policy.tolerances or policy.known_issues:
        log.warning("a join ignores the lists and tolerances in the config file, and its known issues accept only gaps")
    npu_rows, gpu_rows = read_details(npu), read_details(gpu)
    if npu.samefile(gpu):
        raise MsprobeError(f"--npu and --gpu are both {npu}; give each device's own details")
    if {row.name.lower() for row in npu_rows}.isdisjoint(row.name.lower() for row in gpu_rows):
        raise MsprobeError(f"{npu} and {gpu} have no API Name in common; give the details of the same calls")
    require_writable(out, "--out")

    # These imports load torch, which is slow, so bad input is refused before them.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # torch_npu cannot load without Ascend's drivers
    from msprobe_lite.upstream.reports.output import summarize, write_reports
    from msprobe_lite.upstream.reports.three_way import group_by_call, join_rows

    rows, only_on_gpu = join_rows(npu_rows, gpu_rows)
    calls = group_by_call(rows)
    try:
        result = write_reports(out, rows, calls, policy.headers or "zh")
    except OSError as error:
        raise MsprobeError(f"cannot write the reports to {out}: {error.strerror}") from None
    summary = summarize(calls, rows, only_on_gpu, policy)
    lines = [f"calls: {summary.checked:,} checked, {summary.skipped:,} skipped", str(result)]
    with progress.hidden():
        print_findings(summary, sys.stdout, "msprobe_lite", lambda finding: finding.first_call, lines)
    return summary.exit_status

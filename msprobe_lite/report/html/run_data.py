"""Gives the page of a run all that it shows, apart from the table of calls. The size of this data is limited."""

import shlex
from collections import Counter, defaultdict
from typing import Any

from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.result import RuleName
from msprobe_lite.report import summary_text
from msprobe_lite.report.aggregate import CallGroup, RunAggregate
from msprobe_lite.report.formatting import format_ranges, format_ranks
from msprobe_lite.report.html.calls import HasEvidence, call_detail, is_reproducible, repro_command
from msprobe_lite.report.html.curves import TraceCurves
from msprobe_lite.report.html.modules import Columns, ModuleKey, ModuleTree

_MAX_FINDINGS = 300
_MAX_SITES = 200
_MAX_LISTED = 2000
_REPLACEABLE_KINDS = (CallKind.OPERATOR, CallKind.FUNCTION)
# `replace` overwrites a kernel's results. That fixes neither random numbers nor stray writes.
_REPLACEABLE_RULES = (RuleName.BOUND, RuleName.EXACT, RuleName.TIED_INDICES, RuleName.FACTORS)


def run_data(run: RunAggregate, trace: TraceCurves, has_evidence: HasEvidence) -> dict[str, Any]:
    """Return the data that `assets/run` draws."""
    summary, columns = run.summary, Columns.of(run)
    tree = ModuleTree(run, columns)
    devices = (group.worst.result.device for group in run.groups)
    checked_sites, sites = summary.tally.coverage[2:]
    return {
        "name": run.name,
        "timestamp": run.timestamp,
        "store": str(run.path.absolute()),
        "view_command": shlex.join(["msprobe-lite", "view", str(run.path.absolute().parent)]),
        "outcome": summary.outcome,
        "headline": summary_text.describe_outcome(summary),
        "coverage": summary_text.describe_coverage(summary),
        "coverage_lines": summary_text.coverage_lines(summary),
        "unchecked": summary_text.unchecked_counts(summary)[:_MAX_LISTED],
        "checked_sites": checked_sites,
        "sites": sites,
        "calls": summary.checked + summary.skipped,
        "notes": summary_text.notes(summary)[:_MAX_LISTED],
        "gaps": summary.gaps[:_MAX_LISTED],
        "acceptance_hint": summary_text.acceptance_hint(summary),
        "misuses": [summary_text.describe_misuse(each) for each in summary.misuses],
        "diff_command": summary.tally.steps_with_values > 0
        and shlex.join(["msprobe-lite", "diff", "--values", "GPU_RUN", str(run.path.absolute())]),
        # For a run without a trace, whose settings would tell.
        "device": next(filter(None, devices), None),
        "processes": sorted(run.processes),
        "operators": sorted(run.operators)[:_MAX_LISTED],
        "dtypes": sorted(filter(None, run.dtypes))[:_MAX_LISTED],
        "columns": columns._asdict(),
        "modules": tree.data(),
        "findings": [_finding(run, group, tree, columns, has_evidence) for group in run.groups[:_MAX_FINDINGS]],
        "more_findings": len(run.groups[_MAX_FINDINGS:]),
        "traces": trace.data(),
    }


def _finding(
    run: RunAggregate, group: CallGroup, tree: ModuleTree, columns: Columns, has_evidence: HasEvidence
) -> dict[str, Any]:
    result, finding, sites = group.worst.result, run.finding(group), group.busiest_sites
    calls, in_columns = Counter[ModuleKey](), defaultdict[ModuleKey, int](int)
    for site, occurrences in sites:
        roles = sorted({role for role, _ in occurrences.processes})
        mask = sum(1 << column for column in set(map(columns.column, occurrences.steps)))
        for role in roles:
            in_columns[key := tree.key_of(role, site.module)] |= mask
            calls[key] += occurrences.calls
    # An operator's first call has the highest priority for evidence, and `repro` takes the worst that has any.
    can_be_reproduced = is_reproducible(result) and any(map(has_evidence, (group.worst, group.first)))
    can_be_reproduced &= not run.summary.tally.scope  # the tensors were not the device's own
    can_be_replaced = group.status == "error" and CallKind.of(result.op) in _REPLACEABLE_KINDS
    can_be_replaced &= group.output.rule in _REPLACEABLE_RULES
    return {
        "status": group.status,
        "operator": group.operator,
        "calls": group.occurrences.calls,
        "checked": run.checked_calls(group.operator),
        "dtypes": sorted(group.dtypes),
        "ranks": format_ranks(group.occurrences.processes),
        "steps": format_ranges(group.occurrences.steps),
        "first_step": min(group.occurrences.steps),
        "hints": [hint for hint in (finding.alone, finding.rerun) if hint],
        # A module's role and path, and its columns with such a call as the bits of a hexadecimal number.
        "modules": [(*key, f"{in_columns[key]:x}") for key, _ in calls.most_common()],
        "sites": [
            site._asdict()
            | {"calls": each.calls, "ranks": format_ranks(each.processes), "steps": format_ranges(each.steps)}
            for site, each in sites[:_MAX_SITES]
        ],
        "more_sites": len(sites[_MAX_SITES:]),
        "worst": call_detail("", group.worst, run.path, has_evidence=False),
        "repro": can_be_reproduced and repro_command(run.path, group.operator),
        "replace": can_be_replaced
        and shlex.join(["msprobe-lite", "run", "--replace", group.operator, "--", "python", "train.py"]),
    }

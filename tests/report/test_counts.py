"""Which skipped calls are gaps, and when one rank or chip is named as the only wrong one."""

import pytest

from msprobe_lite.errors import SkipCause
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import Result, Status
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.counts.run import RunCounts
from msprobe_lite.report.counts.verdicts import VerdictCounts


@pytest.mark.parametrize(
    ("cause", "signature", "outcome"),
    [
        (SkipCause.OTHER, 1, "clean"),
        (SkipCause.OTHER, 2, "incomplete"),
        (SkipCause.TOO_LARGE, 2, "incomplete"),
        (SkipCause.DROPOUT, 1, "incomplete"),
        (SkipCause.REFERENCE_FAILED, 1, "incomplete"),
        (SkipCause.INTERNAL_ERROR, 1, "incomplete"),
        (SkipCause.NO_VALUES, 2, "clean"),
        (SkipCause.EXCLUDED, 2, "clean"),
    ],
)
def test_a_pass_makes_up_for_a_skip_only_with_the_same_signature_and_for_some_causes(cause, signature, outcome):
    counts = VerdictCounts()
    counts.add("Aten.mm.0", Result("aten.mm.default", Origin(), Status.SKIP, skip_cause=cause, signature=signature))
    counts.add("Aten.mm.1", Result("aten.mm.default", Origin(), Status.PASS, signature=1))
    assert counts.summary(Tally(sent=2), (), "", {}).outcome == outcome


@pytest.mark.parametrize(
    ("processes", "text"),
    [
        (
            [(0, "", 0, 4), (1, "", 4, 4), (2, "", 0, 4)],
            "only rank 1 is wrong; 8 such calls are correct on 2 other ranks",
        ),
        ([(0, "npu:3 on a", 4, 4), (1, "npu:4 on a", 0, 4), (1, "npu:3 on a", 4, 4)], "only npu:3 on a is wrong"),
        ([(0, "", 4, 4), (1, "", 4, 4), (2, "", 0, 4)], ""),
        ([(0, "", 1, 50), (1, "", 0, 50)], ""),
        ([(0, "", 4, 4)], ""),
    ],
    ids=["one rank", "one chip across restarts", "two ranks", "too rare to tell", "no others"],
)
def test_the_summary_says_when_only_one_rank_or_chip_is_wrong(processes, text):
    counts, tallies = VerdictCounts(), {}
    for client, (rank, chip, errors, calls) in enumerate(processes):
        tallies[str(client)] = Tally(chip=chip)
        for number in range(calls):
            status = Status.ERROR if number < errors else Status.PASS
            counts.add("", Result("aten.mm.default", Origin(rank), status), str(client))
    (finding,) = counts.summary(Tally(), (), "", tallies).findings
    assert (bool(finding.alone), finding.alone.startswith(text)) == (bool(text), True)


@pytest.mark.parametrize(
    ("op", "source", "name"),
    [
        ("torch.linalg_norm.upstream", "Torch.linalg.norm.7", "Torch.linalg.norm.7"),
        ("torch.mm.upstream", "Torch.add.7", "Torch.mm.0"),
        ("aten.mm.default", "train.py:9", "Aten.mm.0"),
    ],
)
def test_only_a_call_from_upstream_keeps_the_name_that_it_came_with(op, source, name):
    assert RunCounts().add("client", Result(op, Origin(source=source), Status.PASS)) == name

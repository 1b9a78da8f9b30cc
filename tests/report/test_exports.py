"""The JSON, JUnit and Markdown reports."""

import json
import re
from xml.etree import ElementTree

import pytest
from helpers.results import MARKUP, make_result, write_run

from msprobe_lite.records.result import Status
from msprobe_lite.report.aggregate import aggregate_run
from msprobe_lite.report.exports import as_json, as_junit, as_markdown
from msprobe_lite.report.formatting import markdown_table

pytestmark = pytest.mark.oldest_dependencies


def run_of(folder, *results, **options):
    return aggregate_run(write_run(folder, *results, **options).path)


def test_the_calls_of_one_operator_are_one_finding(tmp_path):
    wrong = [
        make_result("mm", Status.ERROR, step=step, role=role, module="head")
        for step in (3, 4)
        for role in ("actor", "critic")
    ]
    worst = make_result("mm", Status.ERROR, "worst", bound_used=9, step=7, rank=1, module="tail", source="train.py:9")
    others = make_result("add", Status.WARNING), make_result("sort", Status.SKIP), make_result()
    run = run_of(tmp_path, *others, *wrong, worst)
    first, *rest = json.loads(as_json(run))["findings"]
    assert [finding["status"] for finding in rest] == ["Warning", "SKIP"]
    assert (first["operator"], first["calls"], first["steps"], first["message"]) == ("Aten.mm", 5, [3, 4, 7], "worst")
    assert [(place["module"], place["calls"]) for place in first["places"]] == [("head", 4), ("tail", 1)]
    assert "5 on rank 1; actor 0; critic 0, in step 3-4, 7" in as_markdown(run)
    suite = ElementTree.fromstring(as_junit(run))[0]
    assert [suite.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["4", "1", "1", "1"]


def test_markdown_lists_what_was_not_checked(tmp_path):
    tally = {"not_sampled": 1200, "too_large": {"Aten.sort": 3}, "unseen": ("compiled code",), "coverage": (4, 9, 2, 2)}
    run = run_of(tmp_path, make_result(), make_result(status=Status.SKIP), steps=10, watched_steps=2, **tally)
    above, _, below = as_markdown(run).partition("## Not checked\n\n")
    assert "- **Gap:** not seen: compiled code." in above
    assert below.splitlines() == [
        "- 8 of 10 steps not checked",
        "- 1,200 not sampled, of the calls in checked steps",
        "- 1 skipped",
        "- 3 too large, and cannot be sliced: Aten.sort",
        "- 5 of the 9 signatures in checked steps",
    ]


def test_a_users_text_is_not_taken_for_markup(tmp_path):
    wrong = make_result(MARKUP, Status.ERROR, MARKUP, module=MARKUP, source=MARKUP, role=MARKUP)
    run = run_of(tmp_path, wrong, make_result(MARKUP, Status.SKIP, MARKUP), name=MARKUP, unseen=(MARKUP,))
    suite = ElementTree.fromstring(as_junit(run))[0]
    assert suite.find("testcase/failure").get("message") == MARKUP.replace("\x1b", "\\x1b")
    table = [re.sub(r"\\.", "", line) for line in as_markdown(run).splitlines() if line.startswith("| ")]
    assert [line.count("|") for line in table] == [6] * 4
    assert "<" not in "".join(table)


def test_a_markdown_table_is_padded():
    header, rows = ("op", "note"), [("addmm", "a long note")]
    assert markdown_table(header, rows)[0] == "| op    | note        |"
    assert markdown_table(header, rows, pad_last=False) == [
        "| op    | note |",
        "| ----- | ---- |",
        "| addmm | a long note |",
    ]

"""The pages of `diff --values`, `diagnose` and `sweep`."""

import re
import shlex
from pathlib import Path

import pytest
from helpers.browser import DESKTOP, PHONE, accessibility_violations, scrolls_sideways
from helpers.ported_model import MISTAKES, model_of, stored, trained
from helpers.results import make_result, write_run
from playwright.sync_api import expect

from msprobe_lite.diagnose.answers import Answer, Outcome, ruled_out, unclear
from msprobe_lite.diagnose.events import Progress
from msprobe_lite.diagnose.experiments import EXPERIMENTS, NON_FINITE, ORIGINAL, REFERENCES, REPEAT, WRONG_CALL
from msprobe_lite.diagnose.page import save_diagnosis_page
from msprobe_lite.diagnose.runs import Run
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import Status
from msprobe_lite.report.html.values_page import compare_and_save
from msprobe_lite.sweep.command import SweepReport
from msprobe_lite.sweep.page import save_sweep_page
from msprobe_lite.sweep.results import CaseResult, CaseStatus

pytestmark = pytest.mark.e2e
NAME = '</script><img src="x">'
SUSPECTS = [WRONG_CALL, *(each.suspect for each in EXPERIMENTS), ORIGINAL, NON_FINITE, REPEAT.suspect]
# Three English words in a row are a sentence that has no translation.
ENGLISH = re.compile(r"\b[a-z]+ [a-z]+ [a-z]+\b")


def url_of(line):
    return Path(line.removeprefix("page: ")).as_uri()


def column(tab, number, table=".scroll"):
    return tab.locator(f"{table} td:nth-child({number})")


def assert_readable(tab, url):
    """Check a page in English on a desktop, and in Chinese and dark on a phone."""
    for viewport, choices in ((DESKTOP, "lang=en&theme=light"), (PHONE, "lang=zh&theme=dark")):
        tab.set_viewport_size(viewport)
        tab.goto(f"{url}{'&' if '#' in url else '#'}{choices}")
        expect(tab.locator("html")).to_have_attribute("data-theme", choices.rpartition("=")[2])
        assert not accessibility_violations(tab) and not scrolls_sideways(tab) and not tab.query_selector("img")
    assert not ENGLISH.findall("\n".join(tab.locator("h1, h2, .message").all_inner_texts()))


@pytest.fixture(scope="module")
def diff_of(tmp_path_factory):
    """A function that gives the page of a changed model against the original. The mixer of layer 1 is called NAME."""
    folder = tmp_path_factory.mktemp("diff")

    def record(change=None, **options):
        model = model_of(change, layers=2)
        model.layers[1]._modules = {NAME: model.layers[1].mixer} | model.layers[1]._modules
        return stored(folder, trained(model, steps=3, **options))

    original = record()
    return lambda *change, **options: url_of(compare_and_save(original, record(*change, **options))[1])


def test_the_diff_shows_the_gap_module_by_module_and_both_runs(tab, diff_of):
    tab.goto(url := diff_of(MISTAKES["other activation"][0]))
    expect(tab.locator("h1")).to_contain_text(f"the outputs of layers.1.{NAME}.act")
    first = tab.locator("tr", has_text="first difference")
    expect(first).to_contain_text(f"layers.1.{NAME}.act")
    error, limit = (float(first.locator("td").nth(position).inner_text()) for position in (3, 4))
    assert error > 100 * limit and f"differs by {error:.0%}" in tab.inner_text(".headline")
    verdicts = column(tab, 6).all_inner_texts()
    position = verdicts.index("first difference")
    assert (set(verdicts[:position]), set(verdicts[position + 1 :])) == ({"agrees"}, {"not judged"})

    tab.get_by_role("link", name="layers.0.attention", exact=True).first.click()
    tab.get_by_label("Tensors").first.select_option("weight gradient")
    tab.reload()
    expect(column(tab, 2).first).to_contain_text("layers.0.attention.")
    assert all(text.startswith("gradient of weight layers.0.attention.") for text in column(tab, 3).all_inner_texts())

    tab.get_by_role("link", name="Step by step").click()
    loss = tab.locator("figure", has_text="Old run").first
    loss.locator(".u-over").hover()
    expect(loss.locator(".u-value").first).to_have_text("1")
    old, new = map(float, loss.locator(".u-value").all_inner_texts()[1:])
    assert old != new and new == pytest.approx(old, rel=0.1)
    for view in ("", "#tab=steps"):
        assert_readable(tab, url + view)


def test_runs_that_agree_or_have_no_values_say_so(tab, diff_of, tmp_path):
    tab.goto(url := diff_of(precision="autocast"))
    expect(tab.locator(".headline.pass")).to_contain_text("the runs agree within rounding error")
    assert set(column(tab, 6).all_inner_texts()) == {"agrees"}
    tab.get_by_role("link", name="Details").click()
    expect(tab.locator("tr", has_text="autocast")).to_contain_text("bfloat16")
    assert_readable(tab, f"{url}#tab=settings")

    stores = [write_run(tmp_path / name, make_result(), name=NAME).path for name in ("old", "new")]
    tab.goto(url_of(compare_and_save(*stores)[1]))
    expect(tab.locator(".headline.Warning")).to_contain_text("both runs have no values")


def diagnosis(folder, answers, *results):
    run = Run(folder / "diagnosis_1" / "1.log", events=[[Progress(50)]])
    answers = {each: answers.get(each, ruled_out()) for each in SUSPECTS}
    summary = write_run(folder, *results).summary()
    return url_of(save_diagnosis_page(answers, summary, run, 5, [f"/bin/{NAME}", "a/train.py", "-t", "s3cret"]))


def test_each_cause_and_its_advice_are_translated(tab, tmp_path):
    tab.goto(f"{diagnosis(tmp_path, {}, make_result())}#lang=zh")
    clauses = [clause for each in SUSPECTS for clause in (each.description, *each.advice.split("; ")) if clause]
    assert tab.evaluate("(clauses) => clauses.filter((each) => translateMessage(each) === each)", clauses) == []


def test_a_diagnosis_shows_its_cause_its_evidence_what_was_ruled_out_and_the_next_step(tab, tmp_path):
    answers = {
        WRONG_CALL: Answer(Outcome.CAUSE, (f"Aten.mm: {NAME}",), Origin(step=3, module=NAME)),
        REFERENCES.suspect: Answer(Outcome.CAUSE, ("the results move when Aten.mm runs by its reference",)),
        REPEAT.suspect: unclear("the run does not repeat"),
        NON_FINITE: Answer(Outcome.DOES_NOT_APPLY),
    }
    tab.goto(url := diagnosis(tmp_path / "it's here", answers, make_result(status=Status.ERROR)))
    expect(tab.locator("h1")).to_have_text("the cause is a wrong kernel, Aten.mm")
    expect(tab.locator(".headline")).to_contain_text(f"{NAME}, rank 0, step 3")
    expect(tab.locator(".sentences li")).to_have_text([f"Aten.mm: {NAME}", *answers[REFERENCES.suspect].lines])
    outcomes = ["cause", "also seen", "could not tell", *["ruled out"] * (len(SUSPECTS) - 4), "does not apply"]
    expect(column(tab, 1)).to_have_text(outcomes)
    repro, replace, _ = (shlex.split(text) for text in tab.locator(".command code").all_inner_texts())
    assert repro == ["msprobe-lite", "repro", str(next(tmp_path.glob("*/*.sqlite"))), "Aten.mm"]
    assert replace == ["msprobe-lite", "run", "--replace", "Aten.mm", "--", "COMMAND"]
    assert "train.py" in tab.inner_text(".headline") and "s3cret" not in tab.content()
    assert_readable(tab, url)

    tab.goto(f"{diagnosis(tmp_path / 'clean', {}, make_result())}#lang=en")
    expect(tab.locator(".headline.pass h1")).to_have_text("found no cause")
    expect(tab.locator(".command").first).to_contain_text("--against")


def test_a_sweep_groups_filters_and_sorts_its_cases(tab, tmp_path):
    def case(operator, size, direction, status, seconds, note=""):
        return CaseResult(operator, "float16", str(size), "", direction, status, note, False, size, 0.004, seconds)

    results = [case("mul", size, "forward", CaseStatus.PASS, (0.001, 0.004)[size % 2]) for size in range(1, 31)]
    results += [case(NAME, 1, "backward", CaseStatus.PASS, 0.008), case(NAME, 2, "backward", CaseStatus.ERROR, 1, NAME)]
    summary = write_run(tmp_path, make_result(status=Status.ERROR)).summary()
    tab.goto(url := url_of(save_sweep_page(SweepReport(NAME, "cpu", results, summary), tmp_path, ["--library", "a:b"])))
    expect(tab.locator(".headline")).to_contain_text("32, of which 1 wrong")
    expect(tab.locator(".command code")).to_contain_text(".sqlite Aten.mm --library a:b")
    # The geometric mean of 4 and 1. A group with a wrong case has none, and a wrong case has no time.
    groups = tab.locator("#groups tbody tr")
    expect(groups).to_have_text([re.compile(r"1 error1 pass$"), re.compile(r"30 pass2\.00.$")])
    expect(tab.locator("#cases tbody tr").first).to_have_text(f"error{NAME}float16backward2{NAME}")

    groups.get_by_role("link", name="30 pass").click()
    expect(tab.locator(".paging")).to_contain_text("Rows 1 to 25 of 30")
    tab.get_by_role("button", name="Speed-up", exact=True).click()
    tab.get_by_role("button", name="Next page").click()
    tab.reload()
    expect(column(tab, 5, "#cases")).to_have_text(["21", "23", "25", "27", "29"])
    assert_readable(tab, url)

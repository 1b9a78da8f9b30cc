"""The data of a run's page. `tests/browser` tries the page itself."""

import math
import shlex
from html.parser import HTMLParser

import pytest
from helpers.pages import page_calls, page_data
from helpers.processes import wait_until
from helpers.results import MARKUP, make_result, write_run, write_trace
from msgspec.structs import replace

from msprobe_lite.records.findings import WORST_FIRST
from msprobe_lite.records.result import Status
from msprobe_lite.records.trace import Reading, Series
from msprobe_lite.report.html import modules, page
from msprobe_lite.report.html.background import HtmlRenderer
from msprobe_lite.report.html.calls import EmbeddedCalls
from msprobe_lite.report.html.curves import TraceCurves
from msprobe_lite.report.html.page import render_page
from msprobe_lite.report.run_writer import RunWriter
from msprobe_lite.report.store.reader import open_run

pytestmark = pytest.mark.oldest_dependencies


def data_of(folder, *results, **tally):
    return page_data(render_page(write_run(folder, *results, **tally).path)[0])


def test_the_page_loads_nothing_and_does_not_take_text_for_markup(tmp_path):
    wrong = make_result(MARKUP, Status.ERROR, MARKUP + "<!--<script>", module=MARKUP, source=MARKUP, role=MARKUP)
    html, _ = render_page(write_run(tmp_path, wrong, name=MARKUP, unseen=(MARKUP,)).path)
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(html)
    assert [tag for tag, _ in tags if tag in ("script", "img", "iframe")] == ["script"] * 3
    assert [each.get("src") or each["href"] for _, each in tags if {"src", "href"} & each.keys()] == ["data:,"]
    assert page_data(html)["findings"][0]["worst"]["message"] == wrong.message


def test_commands_name_the_store_by_its_absolute_path_as_one_word(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "evidence_finder", lambda store: lambda row: row.sequence == 1)
    results = [make_result("mm", Status.ERROR, bound_used=used, rank=3) for used in (2, 9)]
    store = write_run(tmp_path / "it's $HOME; x", *results).path
    html, _ = render_page(store.relative_to(tmp_path))
    (finding,), (first, worst) = page_data(html)["findings"], page_calls(html)
    assert shlex.split(finding["repro"]) == ["msprobe-lite", "repro", str(store), "Aten.mm"]
    assert shlex.split(first["repro"])[2:] == [str(store), "Aten.mm.0", "--rank", "3"]
    assert "repro" not in worst


@pytest.mark.parametrize("namespace", ["c10d", "invariant", "graph", "diagnosis", "watch", "triton"])
def test_no_reproducer_is_offered_where_repro_writes_none(tmp_path, monkeypatch, namespace):
    monkeypatch.setattr(page, "evidence_finder", lambda store: lambda row: True)
    assert not data_of(tmp_path, make_result("x", Status.ERROR, namespace=namespace))["findings"][0]["repro"]


def test_replace_is_offered_only_where_it_mends_the_fault(tmp_path):
    wrong = make_result("mm", Status.ERROR)
    draws = replace(wrong, op="aten.bernoulli.default", outputs=(replace(wrong.outputs[0], rule="random"),))
    offered = {each["operator"]: each["replace"] for each in data_of(tmp_path, wrong, draws)["findings"]}
    assert offered == {"Aten.mm": "msprobe-lite run --replace Aten.mm -- python train.py", "Aten.bernoulli": False}


def test_no_calls_push_another_status_or_another_wrong_operator_out_of_the_list(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "EmbeddedCalls", lambda *arguments: EmbeddedCalls(*arguments, max_bytes=20_000))
    results = *[make_result()] * 200, *[make_result("mm", Status.ERROR)] * 200, make_result("add", Status.ERROR)
    html, _ = render_page(write_run(tmp_path, *results).path)
    data, calls = page_data(html), page_calls(html)
    assert (calls[-1]["name"], calls[-1]["id"], data["calls"]) == ("Aten.add.0", "401", 401)
    assert data["listed_calls"] == len(calls) < 150


def test_numbers_that_json_lacks_are_kept(tmp_path):
    data = data_of(tmp_path, make_result("mm", Status.ERROR, bound_used=math.inf, max_error=math.nan))
    (output,) = data["findings"][0]["worst"]["outputs"]
    assert (output["bound_used"], output["max_error"]) == ("Infinity", "NaN")


def test_a_cell_has_its_number_of_calls_and_its_worst_status(tmp_path):
    statuses = {0: [Status.PASS] * 10, 2: [Status.SKIP], 5: [Status.WARNING, Status.ERROR, Status.PASS]}
    results = [make_result("mm", status, module="m", step=step) for step, each in statuses.items() for status in each]
    (module,) = data_of(tmp_path, *results)["modules"]
    assert [(at, calls, WORST_FIRST[worst]) for at, calls, worst in module["cells"]] == [
        (0, 10, "pass"),
        (5, 3, "error"),
    ]


def test_a_long_run_of_a_large_model_has_small_data_that_keeps_its_wrong_module(tmp_path, monkeypatch):
    monkeypatch.setattr(modules, "MAX_MODULES", 40)
    results = [make_result(module=f"layers.{n % 22}.experts.{n}", step=n * 10**9) for n in range(500)]
    data = data_of(tmp_path, *results, make_result("mm", Status.ERROR, module="layers.21.experts.999.up"), steps=10**12)
    assert len(data["modules"]) <= 40 and data["columns"]["number"] <= 150
    assert sum(sum(each["counts"].values()) for each in data["modules"]) == 501
    assert data["findings"][0]["modules"] == [["", "layers.21.experts.999.up", "1"]]


def test_the_curves_of_a_long_run_stay_small_and_keep_a_spike_and_a_nan(tmp_path):
    losses = dict.fromkeys(range(5000), 1.0) | {1234: 50.0, 1235: -3.0, 3001: math.nan}
    writer = RunWriter(tmp_path, None)
    write_trace(writer, {step: {Series("loss"): Reading((loss,))} for step, loss in losses.items()})
    writer.close()
    (trace,) = page_data(render_page(writer.path)[0])["traces"]
    curve = dict(zip(trace["loss"]["steps"], trace["loss"]["values"], strict=True))
    assert (curve[1234], curve[1235], curve[3001], trace["loss"]["is_thinned"]) == (50, -3, "NaN", True)
    assert len(curve) <= 1500 and max(curve) == 4999


def test_curves_that_are_read_bit_by_bit_equal_those_of_the_whole_trace(tmp_path):
    writer, curves = RunWriter(tmp_path, None), TraceCurves()
    for first in range(0, 600, 100):
        # Each module's gradients are read once in 200 steps, and one step is split between two parts.
        steps = {
            step: {Series("gradient", f"m{step % 200}"): Reading((float(step),)), Series("loss"): Reading((1.0,))}
            for step in range(first, first + 101)
        }
        write_trace(writer, steps, first_sequence=first)
        writer.commit()
        with open_run(writer.path) as reader:
            curves.update(reader)
            expected = list(reader.trace().curve())
    writer.close()
    (trace,) = curves.data()
    assert trace["loss"]["values"] == [point.loss for point in expected]
    assert trace["gradient_norm"]["values"] == pytest.approx([point.gradient_norm for point in expected])


@pytest.mark.e2e
def test_a_large_store_is_rendered_by_another_process_and_a_failure_is_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(page, "write_page", None)  # so that this process cannot be the one
    store, renderer = write_run(tmp_path, make_result()).path, HtmlRenderer(max_in_process_bytes=0)
    (tmp_path / "text").write_text("no store at all")
    renderer.submit(tmp_path / "text", "")
    renderer.submit(store, "rank 3 went away")
    renderer.close()
    wait_until(store.with_suffix(".html").exists)
    assert "rank 3 went away" in store.with_suffix(".html").read_text("utf-8")
    assert "is not a results store" in caplog.text

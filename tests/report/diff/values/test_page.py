"""The data of the page of `diff --values`, and where the command writes it."""

import pytest
from helpers.pages import page_data, page_tensors
from helpers.ported_model import MISTAKES, model_of, stored, trace_of, trained
from helpers.results import make_result, write_trace
from typer.testing import CliRunner

from msprobe_lite.cli.commands import app
from msprobe_lite.records.trace import Reading, Series
from msprobe_lite.report.html.values_page import compare_and_save
from msprobe_lite.report.run_writer import RunWriter


@pytest.fixture(scope="module")
def recorded():
    return [trained(model_of(change, layers=2), steps=2) for change in (None, MISTAKES["other initial weights"][0])]


def data_of(old, new, out):
    compare_and_save(old, new, out)
    return page_data(out.read_text())


def test_the_page_has_both_curves_and_the_verdict_on_each_tensor(recorded, tmp_path):
    data = data_of(*(stored(tmp_path, each) for each in recorded), tmp_path / "page.html")
    for curve, run in zip(data["timeline"]["loss"], recorded, strict=True):
        assert curve == pytest.approx([point.loss for point in trace_of(run).curve()])
    old, new = (curve[0] for curve in data["timeline"]["loss"])
    assert data["timeline"]["gaps"]["loss"][0] == pytest.approx(abs(old - new) / max(old, new), rel=1e-4)
    tensors = page_tensors(data)
    (first,) = [each for each in tensors if each["verdict"] == "first"]
    assert (first["label"], first["error"]) == ("embedding.weight", data["first"]["size"])
    verdicts = {(each["role"], each["label"]): each["verdict"] for each in tensors}
    assert (verdicts["weight", "head.weight"], verdicts["output", "output"]) == ("differs", "later")


def test_a_long_run_is_thinned_without_losing_a_spike_or_a_nan(tmp_path):
    def store(name, changes):
        (writer := RunWriter(tmp_path / name, None)).add("client", 1, make_result())
        write_trace(writer, {step: {Series("loss"): Reading((changes.get(step, 2.0),))} for step in range(6000)})
        writer.close()
        return writer.path

    timeline = data_of(store("old", {}), store("new", {1001: 3.0, 4003: float("nan")}), tmp_path / "a.html")["timeline"]
    losses = dict(zip(timeline["steps"], timeline["loss"][1], strict=True))
    assert (losses[1000], losses[1001], losses[4003]) == (2.0, 3.0, "NaN")
    assert timeline["is_thinned"] and len(losses) < 1200


def test_the_command_writes_the_page_and_keeps_its_verdict_if_it_cannot(recorded, tmp_path):
    old, new = (stored(tmp_path, each) for each in recorded)
    done = CliRunner().invoke(app, ["diff", "--values", str(old), str(new)])
    (page,) = new.parent.glob("diff_*.html")
    assert done.exit_code == 1 and f"page: {page}" in done.output and page_data(page.read_text())["outcome"] == "wrong"
    done = CliRunner().invoke(app, ["diff", "--values", str(old), str(new), "--out", str(page / "below_a_file.html")])
    assert done.exit_code == 1 and "first differ" in done.output and "cannot write the page" in done.output
    done = CliRunner().invoke(app, ["diff", "--values", str(old), str(new), "--out", str(old)])
    assert "ends in .html" in str(done.exception)

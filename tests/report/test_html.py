"""The page of a run. `benchmarks/page.py` tries it in a browser."""

import json
from html.parser import HTMLParser

import pytest
import torch
from helpers.calls import call_of, tampered
from helpers.processes import wait_until
from helpers.results import MARKUP, make_result, write_run
from msgspec.structs import replace

import msprobe_lite
from msprobe_lite.compare.checking import check
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import Result, Status
from msprobe_lite.report.html import page as page_module
from msprobe_lite.report.html.background import HtmlRenderer
from msprobe_lite.report.html.page import render_page
from msprobe_lite.testing import FAULTS, inject

pytestmark = pytest.mark.oldest_dependencies


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self._texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self._texts.append((self.tags[-1][0] if self.tags else "", data))

    def texts_in(self, tag):
        return [text.strip() for last_tag, text in self._texts if last_tag == tag and text.strip()]


@pytest.mark.e2e
def test_a_run_leaves_a_page_that_starts_with_the_worst_fault(tmp_path):
    with inject("F01"), inject("F08"), msprobe_lite.attach(out=tmp_path, sample="all") as session:
        FAULTS["F01"].workload("cpu")
    page = ParsedPage(wait_until(lambda: next(tmp_path.glob("*.html"), None)).read_text("utf-8"))
    assert page.texts_in("h1") == [f"wrong: found 2 wrong operators, in {session.summary.errors} calls"]
    # The cast is wrong sooner and more often, but only by one ULP.
    assert page.texts_in("h3") == ["Aten.hardswish_backward", "Aten._to_copy"]
    assert page.texts_in("h4")[:3] == ["Where in the tensor", "Error against input self", "Elements by error, in ULPs"]
    assert len(msprobe_lite.load(tmp_path)) == session.summary.checked


def test_the_page_loads_nothing_and_does_not_take_text_for_markup(tmp_path):
    (output,) = check(tampered(call_of(torch.exp, torch.randn(4)), lambda values: values + 1)).outputs
    plot = replace(output.plot_data, marks=MARKUP, against=MARKUP, peer=MARKUP)
    origin = Origin(module=MARKUP, source=MARKUP, role=MARKUP)
    wrong = Result(f"aten.{MARKUP}", origin, Status.ERROR, MARKUP, (replace(output, plot_data=plot, label=MARKUP),))
    store = write_run(tmp_path, wrong, make_result(MARKUP, Status.SKIP, MARKUP), name=MARKUP, unseen=(MARKUP,)).path
    page = ParsedPage(render_page(store)[0])
    assert not {tag for tag, _ in page.tags} & {"img", "link", "iframe"}
    assert not any("src" in attributes or attributes.get("href", "#")[0] != "#" for _, attributes in page.tags)
    data, _ = page.texts_in("script")
    assert MARKUP in json.loads(data)["texts"]
    assert MARKUP in page.texts_in("code")


def test_passing_calls_do_not_push_a_wrong_one_out_of_the_list(tmp_path):
    html, _ = render_page(write_run(tmp_path, *[make_result()] * 5, make_result("add", Status.ERROR)).path, max_calls=2)
    data = json.loads(ParsedPage(html).texts_in("script")[0])
    assert [data["statuses"][status] for status in data["cells"][::9]] == ["pass", "pass", "error"]
    assert "Only the first 2 calls" in html


@pytest.mark.e2e
def test_a_large_store_is_rendered_by_another_process_and_a_failure_is_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(page_module, "write_page", None)  # so that this process cannot be the one
    store, renderer = write_run(tmp_path, make_result()).path, HtmlRenderer(max_in_process_bytes=0)
    (tmp_path / "text").write_text("no store at all")
    renderer.submit(tmp_path / "text", "")
    renderer.submit(store, "rank 3 went away")
    renderer.close()
    wait_until(store.with_suffix(".html").exists)
    assert "rank 3 went away" in store.with_suffix(".html").read_text("utf-8")
    assert "is not a results store" in caplog.text

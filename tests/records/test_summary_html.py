"""What a notebook shows for a `Summary`."""

from html.parser import HTMLParser

from helpers.results import MARKUP, make_result, write_run

from msprobe_lite.records.result import Status
from msprobe_lite.records.summary import Summary
from msprobe_lite.util.text import escape_controls


def tags_and_texts(summary):
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(summary._repr_html_())
    return tags, texts


def test_a_wrong_run_shows_its_finding_and_its_gap_and_names_stay_text(tmp_path):
    wrong = make_result("add", Status.ERROR, "only where `self` is <3", module=MARKUP, step=4)
    summary = write_run(tmp_path, make_result(), wrong, make_result("fused", Status.SKIP)).summary()
    tags, texts = tags_and_texts(summary)
    assert tags == {"div", "p", "strong", "br", "table", "thead", "tbody", "tr", "th", "td", "code"}
    assert texts[0] == "msprobe_lite: wrong" and texts[1].startswith("2 calls checked, 1 wrong")
    assert {"Aten.add", escape_controls(MARKUP), "rank 0, step 4", "self", " is <3"} <= set(texts)
    assert summary.gaps[0].description in texts


def test_a_run_without_calls_is_incomplete_and_a_clean_one_has_no_table(tmp_path):
    assert tags_and_texts(Summary())[1][0] == "msprobe_lite: incomplete"
    tags, texts = tags_and_texts(write_run(tmp_path, make_result()).summary())
    assert texts[0] == "msprobe_lite: clean" and "table" not in tags

"""The page of a run, as a file."""

import math
import re
import shlex
import shutil

import pytest
import torch
from helpers.browser import DESKTOP, PHONE, accessibility_violations, scrolls_sideways
from helpers.calls import call_of, tampered
from helpers.files import DATA
from helpers.processes import run, wait_until
from helpers.results import MARKUP, make_result, write_run
from msgspec.structs import replace
from playwright.sync_api import expect

import msprobe_lite
from msprobe_lite.compare.checking import check
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import Result, Status
from msprobe_lite.report.html.page import write_page
from msprobe_lite.testing import inject
from msprobe_lite.testing.stripes import StripeNet, train

pytestmark = pytest.mark.e2e

FINDING = "#finding=error:Aten.hardswish_backward"
VIEWS = ["#", FINDING, "#tab=timeline", "#tab=calls", "#tab=calls&call=1", "#tab=coverage", "#tab=settings"]


def page_of(folder, *results, **options):
    return write_page(write_run(folder, *results, **options).path)[0].as_uri()


def open_view(tab, url):
    tab.goto(url)
    expect(tab.locator("[aria-busy=true]").or_(tab.get_by_text("Loading…"))).to_have_count(0)


def column(tab, number):
    return tab.locator(f"#calls-table td:nth-child({number})")


def names(tab):
    return tab.locator("#calls-table td a")


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The page that a run with two wrong kernels leaves."""
    out, model = tmp_path_factory.mktemp("real") / "it's a run", StripeNet()
    with inject("F01"), inject("F08"), msprobe_lite.attach(model, out=out, sample="all", steps="0"):
        train(model, 12)
    return wait_until(lambda: next(out.glob("*.html"), None)).as_uri()


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """A page of 240 calls: call n is in layers.{n % 12}, in step n // 12, on rank n % 2."""
    results = [
        make_result(
            *(("add", Status.ERROR, "Odd one") if n in (13, 226) else ("mm", Status.PASS, "")),
            module=f"layers.{n % 12}" + ".mlp" * (n >= 120),
            step=n // 12,
            rank=n % 2,
            phase="backward" if n % 3 else "forward",
            dtype="bfloat16" if n % 5 else "float32",
            bound_used=n / 1000,
        )
        for n in range(240)
    ]
    coverage = {"head": (0, 4), "layers.0": (1, 4)}
    return page_of(tmp_path_factory.mktemp("layers"), *results, steps=20, module_coverage=coverage)


def test_the_first_screen_has_the_outcome_the_device_each_finding_and_the_next_step(tab, real):
    tab.goto(real)
    expect(tab.locator("h1")).to_contain_text("wrong: found 2 wrong operators")
    expect(tab.locator(".headline")).to_contain_text("in 1 of 12 steps")
    expect(tab.locator(".headline dd").nth(3)).to_have_text(f"torch {torch.__version__}")
    # The cast is wrong sooner and more often, but only by one ULP.
    expect(tab.locator(".findings a")).to_have_text(["Aten.hardswish_backward", "Aten._to_copy"])
    assert tab.locator(".findings .meter").evaluate_all("all => all.map(m => m.querySelectorAll('.on').length)") == [
        5,
        1,
    ]
    expect(tab.locator("#next .command").first).to_be_in_viewport(ratio=1)
    assert "`" not in tab.inner_text("main")


def test_a_finding_shows_the_input_that_explains_it(tab, real):
    tab.goto(real + FINDING)
    expect(tab.locator(".scatter")).to_contain_text("Every red point: input self = 3")
    expect(tab.locator(".scatter text.title")).to_have_text(["input self", "absolute error"])
    assert set(tab.locator(".elements td:nth-child(2)").all_inner_texts()) == {"3"}
    expect(tab.locator(".arguments td:first-child")).to_have_text(["grad_output", "self"])
    tab.get_by_label("x axis").select_option("expected value")
    tab.reload()
    expect(tab.locator(".scatter figcaption")).to_have_text("Error against expected value")


def test_the_copied_command_works_in_another_folder(tab, real, tmp_path):
    tab.goto(real)
    tab.get_by_role("button", name="Copy").first.click()
    expect(tab.get_by_role("button", name="Copied")).to_be_visible()
    done = run(*shlex.split(tab.evaluate("navigator.clipboard.readText()")), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (script,) = tmp_path.glob("*.py")
    assert "hardswish_backward" in script.read_text()


def test_dragging_over_the_timeline_selects_the_steps_of_the_calls(tab, real):
    tab.goto(real + "#tab=timeline")
    titles = ["Loss", "Gradient norm", "Steps with findings", "Checked calls in each step", "Learning rate"]
    expect(tab.locator("#timeline figcaption")).to_have_text(titles)
    box = tab.locator(".u-over").first.bounding_box()
    tab.mouse.move(box["x"] + box["width"] * 3.1 / 12, box["y"] + 20)
    tab.mouse.down()
    tab.mouse.move(box["x"] + box["width"] * 7.9 / 12, box["y"] + 20, steps=2)
    tab.mouse.up()
    expect(tab.get_by_label("Steps", exact=True)).to_have_value("3-7")
    tab.get_by_text("List the calls of these steps").click()
    expect(tab.locator("#found")).to_have_text("No call matches.")


def test_the_tensor_map_tells_a_quarter_from_everything(tab, tmp_path):
    def spoil(values):
        values[:48, ::4] += 1
        values[48:72] += 1

    tab.goto(page_of(tmp_path, check(tampered(call_of(torch.exp, torch.zeros(96, 128)), spoil))))
    for label, cells in {"0": 6 * 32, "<1%": 0, "10-50%": 12 * 32, "100%": 6 * 32}.items():
        level = tab.locator(".tensor-map").get_by_text(label, exact=True).last.locator("i").get_attribute("class")
        expect(tab.locator(f".tensor-map rect.{level}")).to_have_count(cells)


def test_any_shape_and_any_value_is_drawn_inside_its_plot(tab, tmp_path):
    inputs = [torch.ones(()), torch.tensor([math.inf, math.nan, -1e308, 1e308], dtype=torch.float64), torch.arange(9)]
    results = [check(tampered(call_of(torch.neg, each), lambda values: values.fill_(5))) for each in inputs]
    url = page_of(
        tmp_path, *results, check(tampered(call_of(torch.exp, torch.ones(2, 3, 4)), lambda x: x.fill_(math.nan)))
    )
    for call in range(1, 5):
        open_view(tab, f"{url}#tab=calls&call={call}")
        dots = tab.locator(".scatter circle").evaluate_all(
            "all => all.map(c => [c.cx.baseVal.value, c.cy.baseVal.value])"
        )
        assert dots and all(58 < x < 334 and 10 < y < 180 for x, y in dots)


def test_a_module_filters_every_view_by_its_path(tab, layers):
    tab.goto(layers)
    expect(tab.locator(".tree a[title=head]")).to_contain_text("not checked")
    expect(tab.locator(".tree a[title='layers.0'] .partly")).to_have_attribute("title", "25% checked in the first step")
    tab.locator(".tree a[title='layers.11']").click()
    expect(tab.locator("#findings")).to_contain_text("No checked call has an error")
    tab.locator(".tree a[title='layers.1']").click()
    expect(tab.locator(".findings .what")).to_contain_text("layers.1")
    tab.get_by_role("link", name="Calls 240").click()
    expect(column(tab, 3)).to_have_text(["layers.1"] * 10 + ["layers.1.mlp"] * 10)
    tab.get_by_role("link", name="Coverage").click()
    expect(tab.locator("#coverage-map td:first-child code")).to_have_text(["layers.1", "layers.1.mlp"])


def test_the_table_filters_sorts_and_turns_its_pages(tab, layers):
    tab.goto(layers + "#tab=calls")
    expect(tab.locator("#found")).to_have_text("1 to 50 of 240")
    expect(column(tab, 1).nth(1)).to_have_text("error")
    tab.get_by_role("button", name="Call", exact=True).click()
    tab.get_by_role("button", name="Next").click()
    expect(names(tab).first).to_have_text("Aten.mm.24")
    tab.get_by_role("button", name="Bound used", exact=True).click()
    for label, choice in {"Rank": "1", "Phase": "forward", "dtype": "float32"}.items():
        tab.get_by_label(label, exact=True).select_option(choice)
    tab.get_by_label("Steps").fill("3-16")
    expected = [str(n // 12) for n in range(239, -1, -1) if n % 30 == 15 and 3 <= n // 12 <= 16]
    expect(column(tab, 7)).to_have_text(expected)
    tab.get_by_role("button", name="Clear filters").click()
    tab.get_by_label("Search").fill("ODD  layers.10")
    expect(column(tab, 7)).to_have_text(["18"])


def test_back_and_reload_keep_the_filters_the_open_call_and_the_scroll_position(tab, layers):
    tab.goto(layers + "#tab=calls")
    tab.get_by_label("Search").press_sequentially("mlp")
    expect(tab.locator("#found")).to_have_text("1 to 50 of 120")
    (link := names(tab).nth(40)).scroll_into_view_if_needed()
    name, position = link.inner_text(), tab.evaluate("scrollY")
    link.click()
    expect(tab.locator("#call h2")).to_be_in_viewport()
    tab.go_back()
    expect(tab.locator("#found")).to_have_text("1 to 50 of 120")
    wait_until(lambda: tab.evaluate("scrollY") == position > 0)
    tab.go_forward()
    tab.reload()
    expect(tab.locator("#call h2")).to_have_text(f"pass {name}")
    tab.go_back()
    expect(tab.get_by_label("Search")).to_have_value("mlp")
    expect(tab.locator("#found")).to_have_text("1 to 50 of 120")
    tab.go_back()  # the three letters were one change
    expect(tab.locator("#found")).to_have_text("1 to 50 of 240")


@pytest.mark.parametrize(
    ("fragment", "text"),
    [
        ("tab=calls&call=999", "This page has no such call."),
        ("finding=error:gone", "This run has no finding error:gone."),
        ("tab=calls&steps=x&page=-1&sort=constructor&rank=x&lang=x", "Write 7 or 10-20."),
        ("tab=calls&page=99", "This page is beyond the last call."),
        ("tab=nothing&module=gone", "No call was checked."),
    ],
)
def test_a_link_that_does_not_fit_the_run_says_so(tab, layers, fragment, text):
    tab.goto(f"{layers}#{fragment}")
    expect(tab.get_by_text(text)).to_be_visible()


def test_the_keyboard_alone_opens_a_finding_and_reads_a_term(tab, real):
    def tab_to(text):
        for _ in range(40):
            tab.keyboard.press("Tab")
            if text in tab.evaluate("document.activeElement.textContent"):
                return
        raise AssertionError(f"the keyboard does not reach {text}")

    tab.goto(real)
    tab_to("Aten._to_copy")
    tab.keyboard.press("Enter")
    tab.keyboard.press("Tab")
    expect(tab.get_by_role("link", name="All findings")).to_be_focused()
    tab_to("at most 1 ULP")
    expect(tab.get_by_role("tooltip")).to_contain_text("Unit in the last place")
    tab.keyboard.press("Escape")
    expect(tab.get_by_role("tooltip")).to_have_count(0)


def test_the_switch_translates_the_page_and_pythons_sentences(tab, real):
    tab.goto(real)
    tab.get_by_role("button", name="中文").click()
    tab.reload()
    expect(tab.locator("h1")).to_contain_text("发现 2 个有错的算子")
    expect(tab.locator(".findings .summary").first).to_contain_text("只出现在 self 为 3 处")
    # This fails when Python's wording has changed, and the patterns in zh_messages.js have not.
    for view in ("#", FINDING, "#tab=coverage"):
        tab.goto(real + view)
        for message in tab.locator(".message").all_inner_texts():
            assert not any(clause.isascii() for clause in re.split("; |\uff1b", message)), message
    tab.get_by_role("button", name="English").click()
    expect(tab.locator("html")).to_have_attribute("lang", "en")


@pytest.mark.parametrize(("size", "theme", "language"), [(DESKTOP, "dark", "en"), (PHONE, "light", "zh")])
def test_every_view_meets_wcag_aa_and_fits_its_screen(tab, real, size, theme, language):
    tab.set_viewport_size(size)
    tab.emulate_media(color_scheme=theme)
    for view in VIEWS:
        open_view(
            tab,
            f"{real}{view}&lang={language}&module=features.0" if view == VIEWS[3] else f"{real}{view}&lang={language}",
        )
        expect(tab.locator("html")).to_have_attribute("data-theme", theme)
        assert not accessibility_violations(tab) and not scrolls_sideways(tab), view


def test_every_kind_of_row_and_every_status_can_be_read_in_both_themes(tab, tmp_path):
    kinds = [kind.value for kind in CallKind if kind is not CallKind.UPSTREAM]
    results = [make_result("x", Status.ERROR, namespace=kind, module=kind) for kind in kinds]
    others = (
        make_result("w", Status.WARNING),
        make_result("a", Status.WARNING, accepted=True),
        make_result("s", Status.SKIP),
    )
    url = page_of(tmp_path, *results, *others)
    for theme in ("light", "dark"):
        tab.goto(f"{url}#theme={theme}")
        expect(tab.locator("#gaps")).to_contain_text("To close it")
        assert not accessibility_violations(tab)
    for kind in kinds:
        tab.goto(f"{url}#finding=error:{kind.capitalize()}.x")
        tab.locator("dt:text-is('Kind') + dd button").focus()
        assert len(tab.get_by_role("tooltip").inner_text()) > 30


def test_names_that_hold_markup_stay_text_in_every_view(tab, tmp_path):
    markup = MARKUP.replace("\x1b", "") + "${1}&#=%41<!--" + "w" * 80
    (output,) = check(tampered(call_of(torch.exp, torch.randn(4)), lambda values: values + 1)).outputs
    output = replace(
        output, label=markup, plot_data=replace(output.plot_data, marks=markup, against=markup, peer=markup)
    )
    origin = Origin(module=f"__proto__.{markup}", source=markup, role=markup)
    wrong = Result(f"aten.{markup}", origin, Status.ERROR, markup, (output,), arguments={markup: markup})
    skipped = make_result(markup, Status.SKIP, markup)
    tab.set_viewport_size(PHONE)
    tab.goto(page_of(tmp_path, wrong, skipped, name=markup, unseen=(markup,), notes=(markup,)))
    tab.get_by_text("Modules", exact=True).click()
    clicks = [".tree li li li li a", ".findings a", ".tabs a >> nth=1", ".tabs a >> nth=2", "td a", ".tabs a >> nth=3"]
    for target in clicks:
        tab.locator(target).click()
        expect(tab.locator(".scope code")).to_have_text(f"{markup}: __proto__.{markup}")
        assert not tab.locator("img").count() and not scrolls_sideways(tab), target


def test_a_store_of_the_first_release_and_an_empty_run_have_every_view(tab, tmp_path):
    old = shutil.copy(next((DATA / "v1").glob("msprobe_*.sqlite")), tmp_path)
    for url in (write_page(tmp_path / old)[0].as_uri(), page_of(tmp_path / "empty")):
        for view in ["#finding=error:Aten.abs", *VIEWS]:
            open_view(tab, url + view)
            assert "undefined" not in tab.inner_text("main")
    expect(tab.locator("h1")).to_contain_text("incomplete")

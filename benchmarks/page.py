"""Opens the HTML report in Chromium: python benchmarks/page.py [--shots DIR]

It needs `pip install ".[browser]"` and `chromium` on PATH. One page is of a real run with faults. One has 100,000
made-up steps. The last has 100,000 made-up calls, on which the filters are checked and timed.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright

import msprobe_lite
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import OutputResult, Result, Status
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.html.page import write_page
from msprobe_lite.report.run_writer import RunWriter
from msprobe_lite.testing import inject
from msprobe_lite.testing.stripes import StripeNet, train

CALLS = 100_000
MARKUP = '</script><img src=x onerror="document.title=1"><!-- & {{ 7 * 7 }}'
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SET_CONTROL = """([id, value]) => {
    const control = document.getElementById(id), start = performance.now();
    control.value = control.options ? [...control.options].find((option) => option.text === value).value : value;
    control.dispatchEvent(new Event("input", { bubbles: true }));
    document.body.offsetHeight;
    return performance.now() - start;
}"""


def real_page(folder):
    torch.manual_seed(0)
    model = StripeNet()
    with inject("F01"), inject("F08"), msprobe_lite.attach(model, out=folder, sample="all"):
        train(model, 5)
    return write_page(next(folder.glob("*.sqlite")))[0]


def large_page(folder):
    writer = RunWriter(folder, "large")
    for call in range(CALLS):
        status = Status.ERROR if call % 250 == 7 else Status.SKIP if call % 1000 == 3 else Status.PASS
        message = {Status.ERROR: f"element {call} is off {MARKUP}", Status.SKIP: "no reference"}.get(status, "")
        module = f"layers.{call % 32}.{('attention', 'mlp', 'norm')[call % 3]}"
        origin = Origin(call % 8, call // 200, "forward", module, f"model.py:{call % 90}")
        outputs = (OutputResult("output 0", status, "bound", message, "bfloat16", (8, 64)),)
        writer.add("client", call + 1, Result(f"aten.op{call % 50}.default", origin, status, message, outputs))
    tally = Tally(CALLS, 912_345, steps=9000, watched_steps=500, too_large={"Aten.sort": 4}, coverage=(90, 100, 7, 9))
    writer.set_client("client", 0, "host", tally, True)
    return timed_page(writer, f"{CALLS:,} calls")


def long_page(folder):
    """Return the page of a run that checks one call in each of its steps, and never checks one layer's attention."""
    writer, names = RunWriter(folder, "long"), ("attention.q", "attention.k", "mlp.up", "mlp.down", "norm")
    modules = ["", "embed", *(f"layers.{layer}.{name}" for layer in range(22) for name in names), "head"]
    checked = [module for module in modules if not module.startswith("layers.9.attention")]
    for step in range(CALLS):
        module = checked[step // 30 % len(checked)]
        status = Status.ERROR if module == "layers.14.mlp.up" and step > 60_000 else Status.PASS
        outputs = (OutputResult("output 0", status, "bound", "", "bfloat16", (8, 64)),)
        writer.add("client", step + 1, Result("aten.mm.default", Origin(0, step, module=module), status, "", outputs))
    sites = {module: (30 * (module in checked), 30) for module in modules}
    steps = {"steps": CALLS, "watched_steps": CALLS, "window_steps": CALLS - 1, "rotations": 30, "rotation_steps": 3330}
    tally = Tally(CALLS, coverage=(90, 90, 30 * len(checked), 30 * len(modules)), module_coverage=sites, **steps)
    writer.set_client("client", 0, "host", tally, True)
    return timed_page(writer, f"{CALLS:,} steps")


def timed_page(writer, size):
    writer.close()
    start = time.perf_counter()
    page, _ = write_page(writer.path)
    print(f"{size}: written in {time.perf_counter() - start:.1f} s, {page.stat().st_size / 1e6:.1f} MB")
    section = page.read_text("utf-8").partition('id="coverage"')[2].partition("</section>")[0]
    print(f"  of which the coverage is {len(section) / 1e3:.0f} kB")
    return page


def check_filters(tab):
    def found(control, value):
        print(f"{control} = {value!r}: {tab.evaluate(SET_CONTROL, [control, value]):.0f} ms")
        return tab.inner_text("#found")

    assert tab.inner_text("#found") == "1 to 50 of 100,000"
    assert tab.inner_text("#rows tr >> nth=0 >> td >> nth=7") == f"element 7 is off {MARKUP}"
    assert not tab.query_selector("img")
    assert found("search", "LAYERS.31.mlp") == f"1 to 50 of {sum(call % 96 == 31 for call in range(CALLS)):,}"
    assert found("search", "Aten.op7.12") == "1 to 4 of 4"  # one on each odd rank
    assert found("search", "no such thing") == "no call matches"
    assert found("search", "l o r") == "1 to 50 of 100,000"
    assert found("status", "error") == "1 to 50 of 400"
    assert found("rank", "7") == "1 to 50 of 100"
    assert found("step", "5") == "1 to 1 of 1"
    tab.click("#unchecked a")
    tab.click("#later")
    assert tab.inner_text("#found") == "51 to 100 of 100"
    assert tab.is_disabled("#later")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shots", type=Path, help="where to put screenshots")
    shots = parser.parse_args().shots
    with tempfile.TemporaryDirectory() as folder:
        makers = {"real": real_page, "long": long_page, "large": large_page}
        pages = {name: make(Path(folder, name)) for name, make in makers.items()}
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
            tab, requests, errors = browser.new_page(viewport={"width": 1100, "height": 830}), [], []
            tab.on("request", lambda request: requests.append(request.url))
            tab.on("console", lambda message: errors.append(message.text))
            tab.on("pageerror", errors.append)
            for name, page in pages.items():
                start = time.perf_counter()
                tab.goto(page.as_uri())
                print(f"the {name} page opened in {time.perf_counter() - start:.1f} s")
                assert "wrong operator" in tab.inner_text("h1")
                if shots:
                    tab.screenshot(path=shots / f"{name}.png")
                    tab.screenshot(path=shots / f"{name}-whole.png", full_page=True)
                    tab.locator("#coverage").screenshot(path=shots / f"{name}-coverage.png")
            check_filters(tab)
            assert requests == [page.as_uri() for page in pages.values()]
            assert not errors, errors


if __name__ == "__main__":
    main()

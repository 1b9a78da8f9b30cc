"""Times the HTML page of large runs, and looks at every view: python benchmarks/page.py [--calls N] [--shots DIR]

It needs what `make test-browser` installs. One run is real and has faults. The other is made up: a deep model, with a
call and a loss in each of its steps. With `--shots`, each view of both is saved at the widths of a phone and of a
desktop, in both themes and both languages, and is checked against WCAG AA.
"""

import argparse
import itertools
import math
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from helpers.browser import DESKTOP, PHONE, accessibility_violations, chromium, scrolls_sideways
from helpers.results import make_result, write_trace

import msprobe_lite
from msprobe_lite.records.result import Status
from msprobe_lite.records.tally import Tally
from msprobe_lite.records.trace import Reading, Series
from msprobe_lite.report.run_writer import RunWriter
from msprobe_lite.testing import inject
from msprobe_lite.testing.stripes import StripeNet, train

VIEWS = {
    "overview": "",
    "finding": "finding=error:Aten.hardswish_backward",
    "timeline": "tab=timeline",
    "calls": "tab=calls",
    "call": "tab=calls&call=4",
    "coverage": "tab=coverage",
    "settings": "tab=settings",
}
# Changes the state, and returns the milliseconds until the browser has laid out the answer.
TIME_A_CHANGE = """async (changes) => {
    const start = performance.now();
    go(changes);
    while (document.querySelector("[aria-busy=true]")) await new Promise((resolve) => setTimeout(resolve));
    document.body.offsetHeight;
    return performance.now() - start;
}"""


def real_run(folder):
    model = StripeNet()
    with inject("F01"), inject("F08"), msprobe_lite.attach(model, out=folder):
        train(model, 60)
    return next(folder.glob("*.sqlite"))


def made_up_run(folder, steps):
    """Return a run in which one module goes wrong late, and one layer's attention is never checked."""
    writer, parts = RunWriter(folder, "large"), ("attention.q", "attention.k", "mlp.up", "mlp.down", "norm")
    modules = ["", "embed", *(f"layers.{layer}.{part}" for layer in range(48) for part in parts), "head"]
    checked = [module for module in modules if not module.startswith("layers.9.attention")]
    noise, readings = random.Random(0), {}
    for step in range(steps):
        module, is_late = checked[step // 30 % len(checked)], step > 0.6 * steps
        is_wrong = is_late and module == "layers.14.mlp.up"
        name, status = ("hardswish_backward", Status.ERROR) if is_wrong else (f"op{step % 50}", Status.PASS)
        message, used = (f"element {step} is off", 40.0) if is_wrong else ("", noise.random())
        result = make_result(name, status, message, bound_used=used, module=module, step=step, source="model.py:9")
        writer.add("client", step + 1, result)
        loss = 2 + 8 * math.exp(-9 * step / steps) + noise.gauss(0, 0.1) + is_late * 4 * (step / steps - 0.6)
        norm = math.inf if step == steps * 9 // 10 else noise.lognormvariate(0, 0.3)
        readings[step] = {Series("loss"): Reading((loss,)), Series("gradient"): Reading((norm,))}
    write_trace(writer, readings, first_sequence=steps)
    sites = {module: (30 * (module in checked), 30) for module in modules}
    coverage = (90, 90, 30 * len(checked), 30 * len(modules))
    counts = {"steps": steps, "watched_steps": steps, "window_steps": steps - 1}
    writer.set_client("client", 0, "host", Tally(steps, coverage=coverage, module_coverage=sites, **counts), True)
    writer.close()
    return writer.path


def write_page(name, store):
    """Write the page as the server does for a large run, in a process of its own."""
    child, memory = psutil.Popen([sys.executable, "-m", "msprobe_lite.report.html.page", store, ""]), 0
    while child.status() != psutil.STATUS_ZOMBIE:
        memory = max(memory, child.memory_info().rss)
        time.sleep(0.02)
    seconds, page = sum(child.cpu_times()[:2]), store.with_suffix(".html")
    assert child.wait() == 0
    size = page.stat().st_size / 1e6
    print(f"{name}: written in {seconds:.1f} s of CPU time and {memory / 1e6:.0f} MB; the file has {size:.2f} MB")
    return page


def time_page(tab, page):
    start = time.perf_counter()
    tab.goto(page.as_uri())
    assert "wrong operator" in tab.inner_text("h1")
    print(f"  opens in {time.perf_counter() - start:.2f} s")
    tabs = [{"tab": each} for each in ("timeline", "coverage", "calls")]
    for changes in [*tabs, {"sort": "name"}, {"q": "mlp up"}, {"q": None, "module": "layers.1"}]:
        print(f"  {changes}: {tab.evaluate(TIME_A_CHANGE, changes):.0f} ms")
    print(f"  {tab.evaluate('source.data.listed_calls'):,} calls are listed")


def take_shots(tab, page, name, folder):
    for size, theme, language, view in itertools.product((PHONE, DESKTOP), ("light", "dark"), ("en", "zh"), VIEWS):
        tab.set_viewport_size(size)
        tab.goto("about:blank")
        tab.goto(f"{page.as_uri()}#{VIEWS[view]}&theme={theme}&lang={language}")
        tab.evaluate(TIME_A_CHANGE, {})
        shot = folder / f"{name}-{view}-{size['width']}-{theme}-{language}.png"
        tab.screenshot(path=shot, full_page=True)
        for problem in accessibility_violations(tab) + ["it scrolls sideways"] * scrolls_sideways(tab):
            print(f"  {shot.name}: {problem}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000, help="of the made-up run")
    parser.add_argument("--shots", type=Path, help="where to put screenshots")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        stores = {"real": real_run(Path(folder, "real")), "large": made_up_run(Path(folder, "large"), options.calls)}
        tab, errors = browser.new_page(viewport=DESKTOP), []
        tab.on("pageerror", errors.append)
        for name, store in stores.items():
            time_page(tab, page := write_page(name, store))
            if options.shots:
                take_shots(tab, page, name, options.shots)
        assert not errors, errors


if __name__ == "__main__":
    main()

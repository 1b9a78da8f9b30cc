"""Times `msprobe-lite view` on a run of a million calls, in Chromium: python benchmarks/view.py [--folder DIR]

It needs what `make test-browser` installs. The run is made up: 8 ranks of a model with 3,000 call sites, whose rows
are as large as real ones. With --folder, it is kept there and used again. It has no loss curve, and its store is in
the page cache.
"""

import argparse
import contextlib
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil

from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import OutputResult, Result, StandardResult, Status, api_name
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.store.database import Store
from msprobe_lite.report.store.paths import list_stores
from msprobe_lite.report.store.rows import CallRow, ClientRow

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.browser import DESKTOP, chromium
from helpers.view import view_command

RANKS, SITES, CALLS_PER_STEP = 8, 3000, 100
PARTS = ("attention.q", "attention.k", "attention.v", "attention.out", "attention", "mlp.up", "mlp.down", "mlp", "norm")
STANDARD = StandardResult("ulp", True, {"ulp_mean": 0.25, "ulp_share": 0.0, "ulp_share_ratio": 0.0}, {"ulp": True})
ARGUMENTS = {"self": "bfloat16 [8192, 2048]", "mat2": "bfloat16 [2048, 5632]"}
# The page's state, and which calls match it.
FILTERS = {
    "status=error": lambda call: call.status is Status.ERROR,
    "module=layers.1": lambda call: call.module.startswith("layers.1."),
    "module=layers.1&phase=backward&rank=3": lambda call: (
        call.module.startswith("layers.1.") and (call.phase, call.rank) == ("backward", 3)
    ),
    "dtype=float32": lambda call: call.dtype == "float32",
    "steps=2000-2999": lambda call: 2000 <= call.step <= 2999,
    "operator=Aten.op7&sort=-step": lambda call: call.op == "aten.op7.default",
    "q=mlp.down+model.py": lambda call: call.module.endswith("mlp.down"),
    "sort=-bound_used": lambda call: True,
    "sort=name&page=5000": lambda call: True,
}
# Sets the state as a control does, and resolves once the table has new rows on the screen.
TIME_FILTER = """async ([fragment, total]) => {
    const table = () => document.querySelector("main").textContent, start = performance.now();
    const isAnswered = () => performance.getEntriesByType("resource").some(({ name }) => name.includes("/calls?"));
    performance.clearResourceTimings();
    history.pushState(null, "", `#tab=calls&${fragment}`);
    readUrl();
    const frame = () => new Promise(requestAnimationFrame);
    while (!isAnswered() || !table().includes(` of ${total}`) || document.querySelector("[aria-busy=true]")) {
        if (performance.now() - start > 20000) throw new Error(`${fragment} never showed ${total} calls: ${table()}`);
        await frame();
    }
    await frame();
    return (performance.now() - start) / 1000;
}"""


class MadeUpCall:
    def __init__(self, number):
        site, self.rank, self.step = number // RANKS % SITES, number % RANKS, number // CALLS_PER_STEP
        self.op, self.module = f"aten.op{site % 47}.default", f"layers.{site // 68 % 22}.{PARTS[site // 8 % 9]}"
        self.phase, self.dtype = ("forward", "backward")[site >= SITES // 2], "bfloat16" if site % 5 else "float32"
        self.status = Status.ERROR if site == 7 else Status.SKIP if site == 11 else Status.PASS
        self.source, self.signature = f"/home/user/project/models/model.py:{site % 90}", site % 115

    def result(self):
        message = {Status.ERROR: f"{self.step} of 65,536 elements are off", Status.SKIP: "no reference"}.get(
            self.status
        )
        share = random.random() + (self.status is Status.ERROR)
        figures = {"max_error": share / 64, "bound_used": share, "standard": STANDARD}
        output = OutputResult("output 0", self.status, "bound", message or "", self.dtype, (8192, 5632), **figures)
        origin = Origin(self.rank, self.step, self.phase, self.module, self.source)
        return Result(
            self.op, origin, self.status, message or "", (output,), signature=self.signature, arguments=ARGUMENTS
        )


def rows_of(numbers, names):
    for number in numbers:
        call = MadeUpCall(number)
        names[call.rank, call.op] += 1
        name = f"{api_name(call.op)}.{names[call.rank, call.op] - 1}"
        yield CallRow(f"{call.rank:032x}", number // RANKS + 1, name, call.result())


def write_store(folder, calls):
    folder.mkdir(parents=True, exist_ok=True)
    steps, names = calls // CALLS_PER_STEP, Counter()
    tally = Tally(calls // RANKS, steps=steps, watched_steps=steps, window_steps=steps - 1)
    clients = {f"{rank:032x}": ClientRow(rank, "host", tally, True) for rank in range(RANKS)}
    with contextlib.closing(Store.create(folder, "a week")) as store:
        for start in range(0, calls, 50_000):
            store.write(list(rows_of(range(start, min(calls, start + 50_000)), names)), clients, {})


def note(text):
    print(f"{text:<78} load {os.getloadavg()[0]:.1f}", flush=True)


def time_pages(tab, store, calls):
    totals = Counter(state for call in map(MadeUpCall, range(calls)) for state in FILTERS if FILTERS[state](call))
    started = time.perf_counter()
    with view_command(store.parent, "--port", 0) as client:
        note(f"the command prints its address after {time.perf_counter() - started:.2f} s")
        address, asked = client.url.replace("/?", f"/run?path={store.name}&"), time.perf_counter()
        tab.goto(address)
        tab.get_by_text("Aten.op7").first.wait_for()
        note(f"first visit, at once: the outcome and the findings after {time.perf_counter() - asked:.2f} s")
        tab.get_by_text("Reading the run").wait_for(state="detached")
        note(f"first visit, at once: all calls after {time.perf_counter() - asked:.1f} s")
        times = []
        for _ in range(5):
            tab.goto("about:blank")
            asked = time.perf_counter()
            tab.goto(address)
            tab.get_by_text("Aten.op7").first.wait_for()
            times.append(time.perf_counter() - asked)
        note(f"later visits: the whole page after {statistics.median(times):.2f} s, at most {max(times):.2f} s")
        by_state = {state: [] for state in FILTERS}
        for _ in range(5):
            for state, times in by_state.items():
                times.append(tab.evaluate(TIME_FILTER, [state, f"{totals[state]:,}"]))
        for state, times in by_state.items():
            note(f"{state:<38} {totals[state]:>9,} calls: {statistics.median(times):.2f} s, at most {max(times):.2f} s")
        server = psutil.Process(client.process.pid)
        note(f"the server used {sum(server.cpu_times()[:2]):.1f} s of CPU, and {server.memory_info().rss >> 20} MiB")


def time_commits(store, seconds=8):
    """Time the commits of a writer in the same folder as the store, alone and while `view` reads all that it writes."""

    def commits(writer, until):
        times = []
        while time.monotonic() < until:
            first = writer.last_call_id
            rows, started = list(rows_of(range(first, first + 200), Counter())), time.perf_counter()
            writer.write(rows, {}, {})
            times.append(1000 * (time.perf_counter() - started))
            time.sleep(0.25)
        return f"{statistics.median(times):.1f} ms, at most {max(times):.1f} ms"

    with tempfile.TemporaryDirectory(dir=store.parent.parent) as folder:
        copy = Path(folder, store.name)
        copy.write_bytes(store.read_bytes())
        os.sync()
        with contextlib.closing(Store.open(copy, to_write=True)) as writer:
            note(f"a commit of 200 calls, alone: {commits(writer, time.monotonic() + seconds)}")
            with view_command(folder, "--port", 0) as client:
                (
                    reader := threading.Thread(target=client.get, args=("/run/data",), kwargs={"path": store.name})
                ).start()
                note(f"while view reads the million: {commits(writer, time.monotonic() + seconds)}")
                reader.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--calls", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch, "run")
        if not list_stores(folder):
            write_store(folder, options.calls)
        store = list_stores(folder)[0]
        note(f"{options.calls:,} calls in {store.stat().st_size / 1e6:.0f} MB, on {os.cpu_count()} cores")
        with chromium() as browser:
            tab = browser.new_page(viewport=DESKTOP, locale="en-US")
            tab.set_default_timeout(300_000)
            time_pages(tab, store, options.calls)
        time_commits(store)


if __name__ == "__main__":
    main()

"""Each change blames the modules that are wrong, and no other. A change lasts as long as its process."""

import sys
from pathlib import Path

import psutil
import pytest

from msprobe_lite.config.resolve import resolve_attach_options
from msprobe_lite.diagnose.changes.streams import HOST, StreamOrder, Use
from msprobe_lite.diagnose.events import Ended, Observation
from msprobe_lite.diagnose.trials import Trials, Variant

PROGRAMS = Path(__file__).parents[1] / "programs"


def run_with(folder, arguments, *changes, steps=5):
    (scratch := folder / "scratch").mkdir()
    trials = Trials([sys.executable, *map(str, arguments)], resolve_attach_options({}), steps, folder, scratch)
    run = trials.recorded(Variant("a test", changes))
    assert not run.failure and "a fault in msprobe_lite" not in run.log.read_text(), run.log.read_text()
    return run


def blamed(run, is_proof=True):
    return {each.origin.module for each in run.all(Observation) if each.is_proof == is_proof}


@pytest.mark.e2e
def test_a_wrong_backward_is_blamed_and_one_that_differs_on_purpose_is_not(tmp_path):
    run = run_with(tmp_path, [PROGRAMS / "changed_runs.py", "backward"], "backward:CustomBackward")
    names = ("sign", "by_two_percent", "mean", "none", "in_bf16", "shared_state")
    assert blamed(run) == {f"wrong_{name}" for name in names}


@pytest.mark.e2e
def test_unwritten_memory_is_blamed_only_if_it_reaches_a_result(tmp_path):
    run = run_with(tmp_path, [PROGRAMS / "changed_runs.py", "memory"], "memory:FreshMemory")
    assert blamed(run) == {"wrong_product_with_zero", "wrong_accumulator"}


@pytest.mark.e2e
def test_a_write_to_a_guard_band_is_a_proof_and_strides_are_only_noted(tmp_path):
    run = run_with(tmp_path, [PROGRAMS / "changed_runs.py", "layout"], "layouts:ContiguousInputs")
    assert (blamed(run), blamed(run, False)) == ({"wrong_length"}, {"strided_output", "strided_function"})


SAVING = """
import io, os, shutil, subprocess, sys, tempfile, numpy, torch
model = torch.nn.Linear(2, 2)
with tempfile.TemporaryDirectory() as folder:
    torch.save(model.state_dict(), folder + "/start.pt")
torch.save(model.state_dict(), io.BytesIO())
open("train.log", "w").write("a log")
print(subprocess.Popen(["sleep", "100"], start_new_session=True).pid, flush=True)
for attempt in sys.argv[1:]:
    try:
        exec(attempt)
    except SystemExit:
        continue
    print("not ended:", attempt)
"""
SAVES = [
    "torch.save(model.state_dict(), 'saved/model.pt')",
    "torch.save(model.state_dict(), f='new_name')",
    "torch.save(model.state_dict(), open('saved/model.pt', 'wb'))",
    "numpy.save('saved/weights', numpy.ones(2))",
    "open('saved/config.json', 'w')",
    "os.replace('train.log', 'saved/model.pt')",
    "os.remove('saved/model.pt')",
    "shutil.rmtree('saved')",
]


@pytest.mark.e2e
def test_a_run_ends_before_it_touches_a_checkpoint_and_leaves_no_process(tmp_path, monkeypatch):
    (saved := tmp_path / "saved").mkdir()
    contents = {"model.pt": "weights", "config.json": "settings"}
    for name, text in contents.items():
        (saved / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    run = run_with(tmp_path, ["-c", SAVING, *SAVES])
    (pid,) = run.log.read_text().split()
    assert run.all(Ended) == [Ended("saved/model.pt")] and (tmp_path / "train.log").read_text() == "a log"
    assert {each.name: each.read_text() for each in saved.iterdir()} == contents and not Path("new_name").exists()
    assert not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE


def test_two_uses_are_in_order_only_after_a_wait():
    def race(wait, span=range(8), writes=True):
        order = StreamOrder()
        order.use(1, Use("copy", range(8), writes, "the copy"))
        wait(order)
        return order.use(1, Use("main", span, False, "the lookup"))

    assert race(lambda order: None).description == "the copy"
    assert race(lambda order: order.wait("other", order.now("copy")))
    assert not race(lambda order: order.wait("main", order.now("copy")))
    assert not race(lambda order: order.wait(HOST, order.now("copy")))
    assert not race(StreamOrder.wait_for_all)
    assert not race(lambda order: None, span=range(8, 16)) and not race(lambda order: None, writes=False)

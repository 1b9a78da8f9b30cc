"""A run on two ranks is compared with one on a single process by joining its shards."""

import pickle
import runpy

import pytest
from helpers.files import PROGRAMS
from helpers.ported_model import assert_agree, assert_differ
from helpers.processes import run

from msprobe_lite.report.diff.values.compare import compare_run_values
from msprobe_lite.report.diff.values.run_values import RunValues
from msprobe_lite.report.html.values_page import compare_for_page

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("split"), PROGRAMS / "split_runs.py"
    ranks = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
    done = run(
        "torchrun", *ranks, "-m", "programs.split_runs", folder, env={"GLOO_SOCKET_IFNAME": "lo"}, cwd=PROGRAMS.parent
    )
    assert done.returncode == 0, done.stderr
    both = [pickle.loads((folder / rank).read_bytes()) for rank in "01"]
    bodies = {name: [each[name] for each in both] for name in both[0]}
    bodies |= {"one process": [runpy.run_path(program)["train"]()], "only rank 0": bodies["FSDP2"][:1]}
    return {name: RunValues.from_bodies(each) for name, each in bodies.items()}


@pytest.mark.parametrize("name", ["DDP", "FSDP2", "tensor parallel", "summed by hand"])
def test_a_healthy_run_agrees_with_any_other(runs, name):
    assert "step 0-9, 1 rank against 2, joined" in assert_agree(compare_run_values(runs["one process"], runs[name]))
    assert "step 0-9" in assert_agree(compare_run_values(runs[name], runs["one process"]))
    assert "step 0-9" in assert_agree(compare_run_values(runs["DDP"], runs[name]))


@pytest.mark.parametrize("name", ["DDP", "FSDP2", "tensor parallel", "summed by hand"])
def test_the_page_overlays_the_curves_of_joined_ranks(runs, name):
    timeline = compare_for_page(runs["one process"], runs[name])[1]["timeline"]
    for old, new in (timeline["loss"], timeline["gradient_norm"], timeline["learning_rate"]):
        assert len(old) == 10 and None not in old and new == pytest.approx(old, rel=1e-3)


def test_a_gradient_that_is_not_summed_is_named(runs):
    diff = compare_run_values(runs["one process"], runs["the norm is not summed"])
    assert_differ(diff, "the gradients of the weights of 4 (LayerNorm): step 0")
    assert diff.first[:5] == (0, None, "gradient", "4", "LayerNorm")


def test_a_factor_on_sharded_gradients_is_found(runs):
    assert_differ(compare_run_values(runs["one process"], runs["summed, not averaged"]), "the gradients of")


def test_another_global_batch_is_found(runs):
    assert_differ(compare_run_values(runs["one process"], runs["other data"]), "the batch: step 0")


def test_a_run_that_lacks_a_rank_cannot_be_joined(runs):
    diff = compare_run_values(runs["one process"], runs["only rank 0"])
    assert diff.exit_status == 2 and "only 1 of its 2 ranks" in diff.text

"""Collectives of three ranks over gloo, joined by a real server."""

import json

import pytest
import torch
from helpers.files import PROGRAMS, read_csv, status_of
from helpers.processes import run

pytestmark = pytest.mark.all_torch_versions

GLOO_HAS_FLAT_FORMS = torch.__version__ >= "2.3"


# Torch 2.1 cannot tell whether an asynchronous collective on a CPU is done, so it is skipped there.
ASYNCHRONOUS_IS_CHECKED = hasattr(torch.distributed.Work, "unbox")


needs_flat_forms = pytest.mark.skipif(not GLOO_HAS_FLAT_FORMS, reason="this gloo has no reduce-scatter")


# The torch from which each runs on a CPU.
PARALLELISMS = {
    "ddp": "2.1",
    "ddp_with_views_and_unused_parameters": "2.1",
    "ddp_with_a_static_graph": "2.1",
    "fsdp1": "2.5",
    "fsdp2": "2.6",
}


RUNNABLE = [name for name, release in PARALLELISMS.items() if torch.__version__ >= release]


def launched(server, folder, size, program, *arguments):
    environment = {"MSPROBE_SERVER": server.address, "MSPROBE_TLS": str(server.certs)}
    launch = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", size)
    done = run(*launch, PROGRAMS / program, folder, *arguments, env=environment)
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


@pytest.fixture(scope="module")
def ranks(server, tmp_path_factory):
    return launched(server, tmp_path_factory.mktemp("exchanges"), 3, "exchanges.py")


@pytest.fixture(scope="module")
def trainers(server, tmp_path_factory):
    return launched(server, tmp_path_factory.mktemp("trainers"), 2, "data_parallel.py", *RUNNABLE)


def column(ranks, trial, key):
    return [rank[trial][key] for rank in ranks]


@pytest.mark.parametrize("trial", ["every kind", "every kind, whole"])
def test_every_kind_passes_on_every_member(ranks, trial):
    assert column(ranks, trial, "findings") == [[]] * 3
    calls = (37 if GLOO_HAS_FLAT_FORMS else 31) - (trial == "every kind")  # `auto` leaves out the 4th of a kind
    assert column(ranks, trial, "checked") == [calls, calls + 1, calls + 1]
    assert column(ranks, trial, "faults") == [0] * 3


def test_each_reduction_is_recognised(ranks):
    assert column(ranks, "reductions", "errors") == [0] * 3
    assert column(ranks, "reductions", "checked") == [4 + ASYNCHRONOUS_IS_CHECKED] * 3


@pytest.mark.parametrize(("trial", "wrong"), [("reductions, averaged", 4), ("ddp, averaged", 1)])
def test_another_reduction_than_the_one_asked_for_is_an_error(ranks, trial, wrong):
    assert min(column(ranks, trial, "errors")) >= wrong
    name, status, message = ranks[0][trial]["findings"][0]
    assert (name, status) == ("C10d.allreduce_", "error")
    assert message.endswith("it computed `avg`, and was asked for `sum`")


@needs_flat_forms
def test_a_reduce_scatter_is_an_error_exactly_where_the_backend_ignores_its_reduction(ranks):
    assert column(ranks, "scattered maximum", "checked") == [1] * 3
    expected = [int(not is_right) for is_right in column(ranks, "scattered maximum", "outcome")]
    assert column(ranks, "scattered maximum", "errors") == expected


@pytest.mark.parametrize("name", RUNNABLE)
def test_data_parallel_training_is_clean_under_the_default_sampling(trainers, name):
    assert [(each["ok"], each["findings"], each["faults"]) for each in (rank[name] for rank in trainers)] == [
        (True, [], 0)
    ] * 2
    rows = read_csv(trainers[0][name]["files"][0])
    in_backward = {
        row["Step"] for row in rows if "reduce" in row["Operator"] and row["Backward Test Success"] == "pass"
    }
    assert "10" in in_backward
    assert {status_of(row) for row in rows} == {"pass"}


def test_ddp_beside_a_subgroup_is_checked_or_skipped_with_a_reason(ranks):
    assert column(ranks, "ddp beside a subgroup", "faults") == [0] * 3
    messages = {message for findings in column(ranks, "ddp beside a subgroup", "findings") for *_, message in findings}
    reason = f"torch {torch.__version__} does not tell which process group it uses; torch 2.3 does"
    assert messages == (set() if hasattr(torch.distributed.ProcessGroup, "unbox") else {reason})


def test_a_wrong_gather_or_scatter_is_blamed_on_the_rank_that_received_it(ranks):
    first, (gather, scatter), last = column(ranks, "lost element", "findings")
    assert (first, last, column(ranks, "lost element", "checked")) == ([], [], [2] * 3)
    assert (gather[:2], scatter[:2]) == (["C10d.gather_", "error"], ["C10d.scatter_", "error"])
    assert "first at [3] of what rank 2 sent" in gather[2]


def test_a_backends_refusal_reaches_the_caller_and_is_no_internal_error(ranks):
    assert (column(ranks, "refused", "outcome"), column(ranks, "refused", "faults")) == ([True] * 3, [0] * 3)


def test_we_do_not_wait_for_a_collective_that_the_user_overlaps(ranks):
    assert column(ranks, "overlapped", "checked") == [ASYNCHRONOUS_IS_CHECKED + messages for messages in (1, 1, 0)]
    assert column(ranks, "overlapped", "errors") == [0] * 3


@needs_flat_forms
def test_an_output_that_gloo_writes_during_the_users_wait_is_checked(ranks):
    assert column(ranks, "asynchronous reduce-scatter", "checked") == [1] * 3
    assert column(ranks, "asynchronous reduce-scatter", "findings") == [[]] * 3


def test_sends_and_receives_pass(ranks):
    assert (column(ranks, "messages", "findings"), column(ranks, "messages", "checked")) == ([[]] * 3, [6, 6, 4])


def test_a_changed_message_is_an_error_of_its_receive(ranks):
    assert column(ranks, "messages, swapped", "errors") == [0, 4, 0]
    ((name, _, message),) = ranks[1]["messages, swapped"]["findings"]
    assert name == "C10d.recv_" and "of what rank 0 sent" in message


def test_the_ends_of_a_message_need_not_agree_on_its_step(ranks):
    assert column(ranks, "messages across steps", "checked") == [3, 3, 0]
    assert column(ranks, "messages across steps", "findings") == [[]] * 3


def test_we_do_not_wait_for_a_receive(ranks):
    assert ranks[1]["receive left running"]["findings"] == [
        ["C10d.recv_", "SKIP", "its output was not known to be ready while we could read it"]
    ]


def test_messages_that_cannot_be_compared_are_gaps(ranks):
    assert column(ranks, "unpaired messages", "errors") == column(ranks, "unpaired messages", "checked") == [0] * 3
    _, other_dtype, from_any = ({each[2] for each in rank} for rank in column(ranks, "unpaired messages", "findings"))
    assert other_dtype == {"its members disagree on its dtype"}
    assert "it follows a receive from any rank, so its other end is unknown" in from_any


def test_ddp_is_clean_and_unchanged(ranks):
    assert column(ranks, "ddp", "findings") == [[]] * 3
    assert min(column(ranks, "ddp", "checked")) > 3
    assert column(ranks, "ddp", "outcome") == [rank["ddp, plain"] for rank in ranks]


def test_a_tail_that_stays_zero_is_blamed_on_its_rank_alone(ranks):
    *healthy, ((operator, status, message),) = column(ranks, "ddp, faulty", "findings")
    assert (healthy, operator, status) == ([[], []], "C10d.allreduce_", "error")
    assert "3 of 146 checked elements are off, first at [143]" in message


@needs_flat_forms
def test_memory_order_mistaken_for_logical_order_is_blamed(ranks):
    wrong = [
        [name for name, status, _ in findings if status == "error"] for findings in column(ranks, "F21", "findings")
    ]
    assert wrong == [["C10d._reduce_scatter_base_"]] * 2 + [["C10d.allreduce_", "C10d._reduce_scatter_base_"]]


def test_a_step_that_one_rank_checks_alone_is_a_gap_only_if_no_collective_is_checked(ranks):
    assert [status for _, status, _ in ranks[0]["more steps"]["findings"]] == ["SKIP"]
    assert (column(ranks, "more steps", "ok"), ranks[0]["other steps"]["ok"]) == ([True] * 3, False)


def test_a_part_whose_other_members_never_come_is_a_skip(ranks):
    ((_, status, message),) = ranks[0]["other steps"]["findings"]
    assert (status, message) == ("SKIP", "it needs all its members, and rank 1 and 1 more did not send it")

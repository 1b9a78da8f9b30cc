"""Tests how a run ends, with clients that are driven directly and no server around them."""

import uuid

import pytest
from helpers.clients import make_result

from msprobe_lite.dispatch.spool.lock import SpoolOwner
from msprobe_lite.dispatch.spool.spool import Spool
from msprobe_lite.records.codec.control import Goodbye, Hello, decode_message
from msprobe_lite.records.result import Status
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.aggregate import aggregate_run
from msprobe_lite.report.run_writer import RunWriter
from msprobe_lite.report.store.rows import CommittedRange
from msprobe_lite.service.runs.run import Run


class RunDriver:
    """Adds clients to a run, each with the items that it has sent."""

    def __init__(self, folder):
        self.spool = Spool(folder, SpoolOwner())
        self.run = Run(RunWriter(folder, "job"), self.spool)

    def add_client(self, *items, connected=False, **hello):
        client = self.run.join(Hello(uuid.uuid4().hex, "job", **hello), CommittedRange())
        client.send_message = (lambda payload: None) if connected else None
        for sequence, item in enumerate(items, 1):
            client.reorder_buffer.reserve(sequence)
            client.add_item(sequence, item, self.spool.append_body(b"body"))
        return client

    def add_clean_client(self):
        return self.add_client(make_result(), Goodbye(Tally(sent=1)))

    def end(self):
        """End the run, assert that a later report agrees with the server's summary, and return that."""
        summary = self.run.end("went away")
        self.spool.close()
        stored = aggregate_run(self.run.report.path).summary
        assert (stored.exit_status, bool(stored.incomplete)) == (summary.exit_status, bool(summary.incomplete))
        assert stored.tally == summary.tally
        return summary


@pytest.mark.parametrize(
    ("items", "options", "status"),
    [
        ((), {"rank": 1}, 2),
        ((Tally(at_rest=True),), {"rank": 1}, 0),
        ((Tally(at_rest=True),), {"rank": 1, "connected": True}, 2),
        ((Tally(at_rest=True), make_result(rank=1)), {"rank": 1}, 2),
        ((), {"launcher": True}, 2),
        ((Goodbye(Tally()),), {"launcher": True}, 0),
        ((Goodbye(Tally(problems=("the command failed",))),), {"launcher": True}, 2),
    ],
    ids=["silent", "at rest", "may wake", "woke", "launcher killed", "command succeeded", "command failed"],
)
def test_the_server_and_a_later_report_agree_on_how_a_run_ended(tmp_path, items, options, status):
    driver = RunDriver(tmp_path)
    driver.add_clean_client()
    driver.add_client(*items, **options)
    summary = driver.end()
    assert summary.exit_status == status
    assert bool(summary.incomplete) == (status == 2 and "rank" in options)


def test_an_unfinished_rank_keeps_later_starts_of_a_named_run_incomplete(tmp_path):
    first = RunDriver(tmp_path)
    first.add_client(make_result(rank=3), rank=3)
    first.end()
    second = RunDriver(tmp_path)
    second.add_clean_client()
    assert second.end().incomplete == "rank 3 went away"


def test_a_server_includes_the_calls_that_another_server_has_checked(tmp_path):
    one, other = RunDriver(tmp_path), RunDriver(tmp_path)
    one.add_client(make_result(Status.ERROR), Goodbye(Tally(sent=1)))
    other.add_clean_client()
    for driver in (one, other):
        driver.run.flush()
    assert [driver.end().errors for driver in (one, other)] == [1, 1]


def test_a_launcher_alone_leaves_a_store_only_if_it_reports_a_problem(tmp_path):
    driver = RunDriver(tmp_path)
    driver.add_client(Goodbye(Tally()), launcher=True)
    driver.run.flush()
    assert not list(tmp_path.glob("*.sqlite"))
    launcher = driver.add_client(Goodbye(Tally(problems=("the command failed",))), launcher=True)
    assert driver.end().tally.problems == launcher.final_summary.tally.problems == ("the command failed",)


def test_a_tally_is_answered_only_when_the_calls_before_it_have_their_verdicts(tmp_path):
    driver, updates = RunDriver(tmp_path), []
    client = driver.add_client()
    client.send_message = lambda payload: updates.append(decode_message(payload).summary)
    assert client.reorder_buffer.reserve(1) and client.reorder_buffer.reserve(2)
    client.add_item(2, Tally(sent=1), driver.spool.append_body(b"tally"))
    assert updates == []
    client.add_item(1, make_result(Status.ERROR), driver.spool.append_body(b"call"))
    assert [(summary.tally.sent, summary.errors) for summary in updates] == [(1, 1)]


def test_a_call_stays_in_the_spool_until_its_verdict_is_stored(tmp_path):
    driver = RunDriver(tmp_path)
    driver.add_client(make_result())
    assert driver.spool.nbytes > 0
    driver.run.flush()
    assert (driver.spool.nbytes, aggregate_run(driver.run.report.path).summary.checked) == (0, 1)

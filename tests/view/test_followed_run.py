"""What `view` reads of a run equals what `report` reads, however the run grows."""

import contextlib
import json
import random
import shutil
import sqlite3

import pytest
from helpers.results import MARKUP, make_result, write_run
from msgspec.structs import replace

from msprobe_lite.errors import MsprobeError, SkipCause
from msprobe_lite.records.findings import WORST_FIRST
from msprobe_lite.records.metadata import RerunResult
from msprobe_lite.records.result import Status
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.aggregate import aggregate_run
from msprobe_lite.report.html.calls import CallsQuery, call_line
from msprobe_lite.report.html.curves import TraceCurves
from msprobe_lite.report.html.run_data import run_data
from msprobe_lite.report.html.shell import to_json
from msprobe_lite.report.run_writer import RunWriter
from msprobe_lite.report.store.lock_free import LockFreeStore
from msprobe_lite.report.store.reader import open_run
from msprobe_lite.view import followed_run, scan
from msprobe_lite.view.followed_run import FollowedRun

pytestmark = pytest.mark.oldest_dependencies
MODULES = ["", "layers.1", "layers.1.mlp", "layers.10", "layers.11.MLP", MARKUP, "头"]


def varied_results(count, seed=0):
    pick = random.Random(seed).choice
    for _ in range(count):
        status = pick([Status.PASS] * 12 + list(Status))
        result = make_result(
            pick(["mm", "add", "add_", "op7"]),
            status,
            "" if status is Status.PASS else pick(["Off by 12", "100% _", MARKUP]),
            namespace=pick(["aten"] * 5 + ["npu", "invariant"]),
            bound_used=pick([None, 0.0, 0.25, 0.5, 3.0]),
            dtype=pick(["float32", "bfloat16"]),
            accepted=status is Status.WARNING and pick([False, True]),
            rerun=pick([None] * 30 + [RerunResult(0, 0.0), RerunResult(3, 0.5)]),
            rank=pick(range(3)),
            step=pick(range(40)),
            role=pick(["", "", "actor"]),
            phase=pick(["forward", "backward"]),
            module=pick(MODULES),
            source=pick(["a.py:7", "b.py:21"]),
        )
        second = [replace(each, dtype="int64", bound_used=0.3) for each in result.outputs[: pick([0, 0, 1])]]
        yield replace(
            result,
            outputs=(*result.outputs, *second),
            signature=pick(range(30)),
            misuse=pick([""] * 100 + ["a strange scale"]),
            skip_cause=pick([SkipCause.OTHER] * 100 + [SkipCause.DROPOUT]),
        )


def followed(path):
    (run := FollowedRun(path, LockFreeStore.open)).refresh()
    assert not run.problem
    return run


def assert_same_as_report(run):
    run.refresh()
    expected = run_data(aggregate_run(run.path), TraceCurves(), lambda row: None)
    assert json.loads(to_json(run.data())) == json.loads(to_json(expected | {"live": run.is_live}))


def test_a_growing_run_has_the_data_of_its_report_at_every_moment(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_BATCH_ROWS", 170)
    writer, run = RunWriter(tmp_path, None), None
    for sequence, result in enumerate(varied_results(1500), 1):
        writer.add(f"client {result.origin.role_rank}", sequence, result)
        if sequence % 500 == 0:
            tally = Tally(sent=sequence, steps=40, module_coverage={"layers.1": (sequence // 500, 3)})
            writer.set_client("client ('', 0)", 0, "host", tally, finished=sequence == 1500)
            writer.commit()
            assert_same_as_report(run := run or followed(writer.path))
            assert run.is_live == (sequence < 1500)


def test_a_second_store_joins_the_run_and_links_stay(tmp_path):
    first, second = RunWriter(tmp_path, "named"), RunWriter(tmp_path, "named")
    for sequence, result in enumerate(results := list(varied_results(30)), 1):
        first.add("client", sequence, result)
    first.commit()
    run = followed(first.path)
    line = run.calls(CallsQuery())["rows"][0]
    for sequence, result in enumerate([*results[20:], *varied_results(15, seed=1)], 21):
        second.add("client", sequence, result)
    second.commit()
    assert_same_as_report(run)
    assert run.calls(CallsQuery())["total"] == 45
    assert run.call(line["id"]).items() >= line.items()


def test_a_run_whose_job_was_killed_is_not_live_once_its_server_has_ended_it(tmp_path):
    run = followed(write_run(tmp_path, make_result(), finished=False).path)
    assert (run.is_live, run.overview.outcome) == (False, "incomplete")


def test_a_damaged_store_is_not_read_again_until_it_changes(tmp_path):
    path, opened = write_run(tmp_path, *[make_result()] * 3).path, []
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("UPDATE calls SET details = x'c1' WHERE id = 3")
        run = FollowedRun(path, lambda each: opened.append(each) or LockFreeStore.open(each))
        run.refresh()
        opened.clear()
        with pytest.raises(MsprobeError, match="cannot read"):
            run.data()
        assert not opened
        database.execute("DELETE FROM calls WHERE id = 3")
    assert_same_as_report(run)


def test_a_replaced_store_is_read_anew_and_a_deleted_one_is_named(tmp_path):
    run = followed(write_run(tmp_path / "a", *[make_result(status=Status.ERROR)] * 3).path)
    shutil.copy(write_run(tmp_path / "b", *[make_result()] * 5).path, run.path)
    assert_same_as_report(run)
    assert (run.overview.outcome, run.overview.checked) == ("clean", 5)
    run.path.unlink()
    run.refresh()
    with pytest.raises(MsprobeError, match="does not exist"):
        run.data()


@pytest.mark.parametrize(("status", "outcome"), [(Status.PASS, "incomplete"), (Status.ERROR, "wrong")])
def test_the_preview_of_a_large_run_has_its_errors_and_is_never_clean(status, outcome, tmp_path, monkeypatch):
    monkeypatch.setattr(followed_run, "_MAX_CALLS_WITHOUT_PREVIEW", 10)
    path = write_run(tmp_path, *[make_result()] * 20, make_result("add", status)).path
    run, previews = FollowedRun(path, LockFreeStore.open), []
    monkeypatch.setattr(TraceCurves, "update", lambda *_: previews.append(run.data()))
    run.refresh()
    (preview,) = previews
    assert (preview["outcome"], preview["calls"], "reading" in preview) == (outcome, 21, True)
    assert [each["operator"] for each in preview["findings"]] == ["Aten.add"] * (outcome == "wrong")
    assert_same_as_report(run)


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    path = write_run(tmp_path_factory.mktemp("varied"), *varied_results(2000)).path
    with open_run(path) as reader:
        return followed(path), [call_line("", row) for row in reader.rows()]


def has_words(*words):
    return lambda line: all(
        any(word in line[field].lower() for field in ("name", "module", "source", "message")) for word in words
    )


FILTERS = [
    ({}, lambda line: True),
    ({"module": "layers.1"}, lambda line: line["module"] in ("layers.1", "layers.1.mlp")),
    ({"module": "."}, lambda line: line["module"] == ""),
    ({"module": MARKUP}, lambda line: line["module"] == MARKUP),
    ({"operator": "Aten.add", "rank": 0}, lambda line: (line["operator"], line["rank"]) == ("Aten.add", 0)),
    ({"status": "accepted"}, lambda line: line["status"] == "accepted"),
    ({"role": "", "phase": "backward"}, lambda line: (line["role"], line["phase"]) == ("", "backward")),
    ({"dtype": "int64"}, lambda line: line["dtype"] == "int64"),
    ({"first_step": 7, "last_step": 9}, lambda line: 7 <= line["step"] <= 9),
    *(({"text": text}, has_words(*text.lower().split())) for text in ("MM.1", "mlp b.py", "21", ".3", "7.2", "% _")),
]


@pytest.mark.parametrize(("filters", "admits"), FILTERS, ids=lambda each: repr(each) if isinstance(each, dict) else "")
def test_a_filter_finds_exactly_its_calls(varied, filters, admits):
    run, lines = varied
    expected = sorted(filter(admits, lines), key=lambda line: WORST_FIRST.index(line["status"]))
    found = run.calls(CallsQuery(**filters, limit=200))
    assert expected and found["total"] == len(expected)
    assert [line | {"id": ""} for line in found["rows"]] == expected[:200]


SORT_KEYS = {
    **{name: lambda line, name=name: line[name] for name in ("rank", "step", "phase", "module", "dtype")},
    "name": lambda line: (line["operator"], int(line["name"].rpartition(".")[2])),
    "bound_used": lambda line: -1 if line["bound_used"] is None else line["bound_used"],
}


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("sort", SORT_KEYS)
def test_every_page_of_a_sorted_table_is_in_order(varied, sort, descending):
    run, lines = varied
    expected = sorted(lines, key=SORT_KEYS[sort], reverse=descending)
    for offset in (0, 950, 1980, 5000):
        found = run.calls(CallsQuery(sort=sort, descending=descending, offset=offset))["rows"]
        assert [line | {"id": ""} for line in found] == expected[offset : offset + 50]

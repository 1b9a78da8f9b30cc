"""`msprobe-lite report` and `diff`, and `load`. `benchmarks/page.py` tries the page in a browser."""

import contextlib
import json
import re
import shutil
import sqlite3
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch
from msgspec.structs import replace
from support import SAMPLES, call_of, capturing, run, tampered, wait_until
from typer.testing import CliRunner

import msprobe_lite
from msprobe_lite.cli.commands import app
from msprobe_lite.compare import check
from msprobe_lite.records.origin import Origin
from msprobe_lite.records.result import OutputResult, Result, Status
from msprobe_lite.records.summary import Tally
from msprobe_lite.report import page, press, reading
from msprobe_lite.report.run_report import RunReport
from msprobe_lite.testing import FAULTS, inject

ERROR, WARNING, SKIP = Status.ERROR, Status.WARNING, Status.SKIP
MARKUP = '</script><img src="x">|*a*\x1b{{ 7 * 7 }}'


def result(op="mm", status=Status.PASS, message="why", used=0.1, shape=(2, 3), dtype="float32", error=None, **origin):
    outputs = (OutputResult("output 0", status, "bound", message, dtype, shape, max_error=error, bound_used=used),)
    return Result(f"aten.{op}.default", Origin(**origin), status, message, () if status is SKIP else outputs)


def stored(folder, *results, name=None, finished=True, **tally):
    report = RunReport(folder, name)
    for sequence, each in enumerate(results, 1):
        report.add("client", sequence, each)
    report.set_client("client", 0, "host", Tally(**{"sent": len(results)} | tally), finished)
    report.close()
    return report.path


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def as_json(path, *options):
    return json.loads(command("report", path, "--format", "json", *options).stdout)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append((self.tags[-1][0] if self.tags else "", data))

    def after(self, tag):
        return [text.strip() for last, text in self.texts if last == tag and text.strip()]


def test_a_run_leaves_a_page_that_opens_on_the_worst_fault(tmp_path):
    with inject("F01"), inject("F08"), msprobe_lite.attach(out=tmp_path, sample="all") as session:
        FAULTS["F01"].workload("cpu")
    shown = Page(wait_until(lambda: next(tmp_path.glob("*.html"), None)))
    assert shown.after("h1") == [f"wrong: found 2 wrong operators, in {session.summary.errors} calls"]
    # The cast is wrong sooner and more often, but only by one step.
    assert shown.after("h3") == ["Aten.hardswish_backward", "Aten._to_copy"]
    assert shown.after("h4")[:3] == ["Where in the tensor", "Error against input self", "Elements by error, in ULPs"]
    assert len(msprobe_lite.load(tmp_path)) == session.summary.checked


def test_the_page_loads_nothing_and_keeps_text_as_text(tmp_path):
    wrong = check(tampered(call_of(torch.exp, torch.randn(4)), lambda values: values + 1))
    picture = replace(wrong.outputs[0].picture, marks=MARKUP, against=MARKUP, peer=MARKUP)
    origin = Origin(module=MARKUP, source=MARKUP, role=MARKUP)
    outputs = (replace(wrong.outputs[0], picture=picture, label=MARKUP),)
    calls = Result(f"aten.{MARKUP}", origin, ERROR, MARKUP, outputs), result(MARKUP, SKIP, MARKUP)
    store = stored(tmp_path, *calls, name=MARKUP, unseen=(MARKUP,))
    assert command("report", tmp_path).stdout.splitlines()[1] == str(store.with_suffix(".html"))
    shown = Page(store.with_suffix(".html"))
    assert not {tag for tag, _ in shown.tags} & {"img", "link", "iframe"}
    assert not any("src" in named or named.get("href", "#")[0] != "#" for _, named in shown.tags)
    data, _ = shown.after("script")
    assert MARKUP in json.loads(data)["texts"]
    assert MARKUP in shown.after("code")
    suite = ElementTree.fromstring(command("report", tmp_path, "--format", "junit").stdout)[0]
    assert suite.find("testcase/failure").get("message") == MARKUP.replace("\x1b", "\\x1b")
    table = [line for line in command("report", tmp_path, "--format", "markdown").stdout.splitlines() if "| " in line]
    assert [re.sub(r"\\.", "", line).count("|") for line in table] == [6, 6, 6]
    assert "<" not in re.sub(r"\\.", "", "".join(table))


def test_passing_calls_crowd_no_wrong_one_out_of_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MOST_CALLS", 2)
    path, _ = page.write_page(stored(tmp_path, *[result()] * 5, result("add", ERROR)))
    data = json.loads(Page(path).after("script")[0])
    assert [data["statuses"][status] for status in data["cells"][::9]] == ["pass", "pass", "error"]
    assert "Only the first 2 calls" in path.read_text("utf-8")


def test_the_calls_of_one_kernel_are_one_finding(tmp_path):
    wrong = [
        result("mm", ERROR, step=step, role=role, module="head") for step in (3, 4) for role in ("actor", "critic")
    ]
    worst = result("mm", ERROR, "the worst", used=9, step=7, rank=1, module="tail", source="train.py:9")
    stored(tmp_path, result("add", WARNING), result("sort", SKIP), result(), *wrong, worst)
    first, *rest = as_json(tmp_path)["findings"]
    assert [finding["status"] for finding in rest] == ["Warning", "SKIP"]
    assert (first["operator"], first["calls"], first["steps"], first["message"]) == (
        "Aten.mm",
        5,
        [3, 4, 7],
        "the worst",
    )
    assert [(place["module"], place["calls"]) for place in first["places"]] == [("head", 4), ("tail", 1)]
    assert (
        "5 on rank 1; actor 0; critic 0, in step 3-4, 7" in command("report", tmp_path, "--format", "markdown").stdout
    )
    suite = ElementTree.fromstring(command("report", tmp_path, "--format", "junit").stdout)[0]
    assert [suite.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["4", "1", "1", "1"]


@pytest.mark.parametrize(
    ("calls", "ending", "status"),
    [
        ([result(), result("add", WARNING)], {}, 0),
        ([result()], {"finished": False, "at_rest": True}, 0),
        ([result(status=ERROR)], {}, 1),
        ([], {}, 2),
        ([result(status=SKIP)], {}, 2),
        ([result()], {"finished": False}, 2),
        ([result(), result()], {"finished": False, "at_rest": True, "sent": 1}, 2),
        ([result()], {"dropped": 1}, 2),
        ([result()], {"sent": 2}, 2),
    ],
)
def test_every_format_has_the_runs_exit_status(tmp_path, calls, ending, status):
    stored(tmp_path, *calls, **ending)
    for form in ("html", "json", "junit", "markdown"):
        assert command("report", tmp_path, "--format", form, "--out", tmp_path / "new" / form).exit_code == status
    assert json.loads((tmp_path / "new" / "json").read_text())["exit_status"] == status
    assert ElementTree.parse(tmp_path / "new" / "junit").getroot()[0].get("errors") == str(int(status == 2))


def test_what_was_not_checked_is_listed(tmp_path):
    tally = {"not_sampled": 1200, "too_large": {"Aten.sort": 3}, "unseen": ("compiled code",), "coverage": (4, 9, 2, 2)}
    stored(tmp_path, result(), result(status=SKIP), steps=10, watched_steps=2, **tally)
    above, _, below = command("report", tmp_path, "--format", "markdown").stdout.partition("## Not checked\n\n")
    assert "- **Gap:** not seen: compiled code." in above
    assert below.splitlines() == [
        "- 8 of 10 steps not watched",
        "- 1,200 not sampled, of the calls in watched steps",
        "- 1 skipped",
        "- 3 too large, and cannot be cut: Aten.sort",
        "- 5 of the 9 signatures in watched steps",
    ]


def test_the_newest_run_is_read_unless_another_is_named(tmp_path):
    first = stored(tmp_path, result("add", role="actor", rank=2, step=5), name="first")
    stored(tmp_path, result("mul", ERROR), result("sort", SKIP))
    assert msprobe_lite.load(tmp_path).status.tolist() == ["error", "SKIP"]
    for frame in (msprobe_lite.load(first), *(msprobe_lite.load(tmp_path, key) for key in ("first", first.stem[8:]))):
        assert frame[["name", "role", "rank", "step", "bound_used"]].values.tolist() == [
            ["Aten.add.0", "actor", 2, 5, 0.1]
        ]
    assert as_json(tmp_path, "--run", "first")["run"] == "first"
    with pytest.raises(msprobe_lite.MsprobeError, match=r"no run 'third'.*\(first\)"):
        msprobe_lite.load(tmp_path, "third")


def test_what_is_no_run_is_refused_in_one_line(tmp_path):
    (tmp_path / "text").write_text("no store at all")
    damaged = stored(tmp_path / "damaged", result())
    with sqlite3.connect(damaged) as database:
        database.execute("UPDATE calls SET details = x'c1'")
    database.close()
    for name, words in {
        "": "holds no run",
        "none": "does not exist",
        "text": "not a results",
        "damaged": "cannot read",
    }.items():
        with pytest.raises(msprobe_lite.MsprobeError, match=words):
            msprobe_lite.load(tmp_path / name)
    refused = run(sys.executable, "-m", "msprobe_lite", "report", damaged, "--out", damaged)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "give --out" in refused.stderr


def test_a_version_1_store_is_reported_without_torch_or_pandas(tmp_path):
    shutil.copy(next((SAMPLES / "v1").glob("msprobe_*.sqlite")), tmp_path)
    done = run(sys.executable, "-X", "importtime", "-m", "msprobe_lite", "report", tmp_path)
    assert done.returncode == 1
    assert Page(next(tmp_path.glob("*.html"))).after("h3") == ["Aten.abs"]
    assert set(re.findall(r"\| +(torch|pandas|jinja2)$", done.stderr, re.MULTILINE)) == {"jinja2"}


def test_a_reader_does_not_lock_the_writer_out(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_BATCH", 2)
    with reading.reading(stored(tmp_path, *[result()] * 5, name="live")) as store:
        rows = store.rows()
        next(rows)
        stored(tmp_path, result(), name="live")
        assert [row.name for row in rows] == [f"Aten.mm.{number}" for number in range(1, 5)]


def test_a_large_store_gets_its_page_from_another_process_and_a_failure_is_logged(tmp_path, monkeypatch):
    monkeypatch.setattr(press, "SMALL_STORE_BYTES", 0)
    monkeypatch.setattr(page, "write_page", None)
    monkeypatch.setattr(press.log, "warning", lambda text, *values: logged.append(text % values))
    logged, store, printer = [], stored(tmp_path, result()), press.Press()
    (tmp_path / "text").write_text("no store at all")
    printer.order(tmp_path / "text", "")
    printer.order(store, "rank 3 went away")
    printer.close()
    wait_until(store.with_suffix(".html").exists)
    assert "rank 3 went away" in store.with_suffix(".html").read_text("utf-8")
    assert "is not a results store" in logged[0]


def changes(tmp_path, old, new):
    done = command("diff", stored(tmp_path / "old", *old), stored(tmp_path / "new", *new))
    return re.findall(r"^(\w.*)\n  Aten\.(\w+)", done.stdout, re.MULTILINE), done.exit_code


@pytest.mark.parametrize(
    ("old", "new", "kind", "status"),
    [
        ([result(used=0.3)], [result(used=0.55)], None, 0),
        ([result(used=0.001)], [result(used=0.01)], None, 0),
        ([result()], [result(used=0.3)], "lost accuracy", 0),
        ([result(error=1e-7)], [result(used=0.7, error=5e-7)], "lost accuracy", 0),
        ([result(error=1e-7)], [result(used=0.7, error=1.2e-7)], None, 0),
        ([result(error=1e-7)], [result(error=1e-4)], None, 0),
        ([result()], [result(status=WARNING)], "has a new Warning", 0),
        ([result()], [result(), result(used=0.7, shape=(9,))], None, 0),
        ([result()], [result(status=ERROR)], "became wrong", 1),
        ([result()], [result(status=ERROR, shape=(9,))], "wrong, and not checked before", 1),
        ([result(status=ERROR)], [result(status=ERROR, module="other")], "still wrong", 1),
        ([result(status=ERROR)], [replace(result(status=WARNING), accepted=True)], "still wrong", 0),
        ([result(status=ERROR)], [result(module="other")], "fixed", 0),
        ([result(status=ERROR)], [result(shape=(9,))], "not checked again", 2),
        ([result(status=ERROR)], [result(dtype="float16")], "not checked again", 2),
        ([result(status=ERROR), result("add")], [result(status=SKIP), result("add")], "not checked again", 2),
        ([result()], [result("add")], None, 2),
    ],
)
def test_diff_names_the_change(tmp_path, old, new, kind, status):
    assert changes(tmp_path, old, new) == ([(kind, "mm")] if kind else [], status)


def test_diff_calls_a_bias_within_the_bound_a_loss(tmp_path):
    call = call_of(torch.mul, 1 + 0.4 * torch.rand(4096), 1 + 0.4 * torch.rand(4096))
    biased = check(tampered(call, lambda values: (values.view(torch.int32) + 1).view(torch.float32)))
    assert biased.status is WARNING
    assert changes(tmp_path, [check(call)], [biased]) == ([("lost accuracy", "mul")], 0)


def test_diff_tells_a_fix_from_other_data(tmp_path):
    def judged(seed, device):
        torch.manual_seed(seed)
        with device, capturing() as calls:
            FAULTS["F01"].workload("cpu")
        return [check(call) for call in calls]

    faulty, healthy = judged(0, inject("F01")), judged(1, contextlib.nullcontext())
    assert changes(tmp_path, faulty, healthy) == ([("fixed", "hardswish_backward")], 0)
    with pytest.raises(msprobe_lite.MsprobeError, match="--old-run"):
        command("diff", tmp_path / "old", tmp_path / "old")

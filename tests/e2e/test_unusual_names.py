"""Names of modules, roles and runs in any script or encoding, and with control characters."""

import os
import re

import pytest
import torch
from helpers.files import read_csv
from helpers.processes import ServerProcess, run

import msprobe_lite
from msprobe_lite.records.call import Call
from msprobe_lite.records.codec.call import decode_call, encode_call
from msprobe_lite.records.codec.envelope import read_header
from msprobe_lite.records.metadata import Origin, RoutingHeader
from msprobe_lite.records.result import Result, Status
from msprobe_lite.report.run_writer import RunWriter
from msprobe_lite.testing.injection import _FaultyDevice

NOT_UTF8 = os.fsdecode("模型".encode("gbk"))
CONTROLS = "\x1b[2J\n\r\0\x85\u2028\u202e"
UNESCAPED = re.compile("[\x1b\0\x85\u2028\u202e]")


def test_the_codec_escapes_names_and_leaves_arguments_alone():
    body = bytearray(
        b"".join(encode_call(Call("a.b.c", Origin(module=f"层\u3000{CONTROLS}"), arguments={"s": "\n"}), 1))
    )
    assert read_header(body, RoutingHeader).origin.module == "层\u3000" + r"\x1b[2J\n\r\x00\x85\u2028\u202e"
    assert decode_call(body).arguments == {"s": "\n"}


def test_each_role_has_its_own_files_also_after_a_restart(tmp_path):
    roles = ["trainer", "Trainer", "a b", "a-b", "a_b", "训练", "推理", "../x", "!", "?", "\u00e9", "e\u0301"]
    roles += ["\U00020000" * 99 + "1", "\U00020000" * 99 + "2"]
    for client, order in (("first", roles), ("second", roles[::-1])):
        report = RunWriter(tmp_path, "job")
        for sequence, role in enumerate(order, 1):
            report.add(client, sequence, Result("aten.mm.default", Origin(module=role, role=role), Status.PASS))
        report.close()
    files = {path.name: [row["Module"] for row in read_csv(path)] for path in tmp_path.glob("*_result_*.csv")}
    assert sorted(files.values()) == sorted([role, role] for role in roles)
    assert len({name.lower() for name in files}) == len(roles)
    names = {modules[0]: name.split("_", 5)[5] for name, modules in files.items()}
    assert [names[role] for role in ("trainer", "a b", "训练")] == [
        f"{x}_rank0.csv" for x in ("trainer", "a-b", "训练")
    ]


@pytest.mark.e2e
def test_no_name_loses_a_call_or_reaches_a_report_unescaped(tmp_path, capfd):
    name, folder = NOT_UTF8 + CONTROLS.replace("\0", ""), tmp_path / NOT_UTF8
    model = torch.nn.ModuleDict({name + "\0": torch.nn.GELU()})
    forward = eval(compile("lambda module, x: module(x) + 1", f"/{name}/train.py", "eval"))
    folder.mkdir()
    with ServerProcess(folder, tls=False) as server:
        with (
            _FaultyDevice({"gelu": lambda kernel, *args, **kwargs: kernel(*args, **kwargs) * 2}),
            msprobe_lite.attach(model, server=server.address, run=name, role=name, sample="all") as session,
        ):
            forward(model[name + "\0"], torch.ones(8))
        summary = session.summary
    assert (summary.checked, summary.errors, summary.dropped, summary.skipped) == (3, 1, 0, 0)
    assert summary.files and all(map(os.path.exists, summary.files))
    script = tmp_path / "repro.py"
    repro = run("msprobe-lite", "repro", server.out, "gelu", "--run", name, "--out", script)
    assert repro.returncode == 0, repro.stderr
    compile(script.read_text("utf-8"), script, "exec")
    views = [*capfd.readouterr(), server.output, repro.stdout, repro.stderr, script.read_text("utf-8")]
    for report_format in ("json", "junit", "markdown", "html"):
        done = run("msprobe-lite", "report", server.out, "--format", report_format, "--out", tmp_path / report_format)
        views += [done.stdout, done.stderr, (tmp_path / report_format).read_text("utf-8")]
    views += [path.read_text("utf-8") for path in server.out.glob("*.csv")]
    assert [view for view in views if UNESCAPED.search(view)] == []
    assert "u001b" not in (tmp_path / "json").read_text()

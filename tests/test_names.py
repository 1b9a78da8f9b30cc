"""Names in any script or encoding, and settings as a Chinese input method types them."""

import json
import os
import re

import pytest
import torch
from support import ServerProcess, read_csv, run

import msprobe_lite
from msprobe_lite.config import file, sweeps
from msprobe_lite.config.options import attach_options, server_options
from msprobe_lite.operators.patterns import any_match, operator_spellings
from msprobe_lite.records.body import read_header
from msprobe_lite.records.call import Call
from msprobe_lite.records.call_codec import decode_call, encode_call
from msprobe_lite.records.origin import Heading, Origin
from msprobe_lite.records.result import Result, Status
from msprobe_lite.report.run_report import RunReport
from msprobe_lite.testing.device import _FaultyDevice

NOT_UTF8 = os.fsdecode("模型".encode("gbk"))
CONTROLS = "\x1b[2J\n\r\0\x85\u2028\u202e"
RAW = re.compile("[\x1b\0\x85\u2028\u202e]")


def wide(text):
    """Return the text as it is typed in full-width mode."""
    return "".join("\u3000" if each == " " else chr(ord(each) + 0xFEE0) for each in text)


COMMA, COLON, STOP, ENUMERATION, DASH = wide(","), wide(":"), "\u3002", "\u3001", "\u2014" * 2


@pytest.mark.parametrize(
    ("key", "typed", "plain"),
    [
        ("steps", wide("0-3, 10;100~"), "0-3,10,100-"),
        ("steps", f"1{ENUMERATION}3{DASH}5{COMMA}", "1,3-5"),
        ("ranks", [wide("2"), wide("4~5")], "2,4-5"),
        ("include", f"gelu{COMMA}silu{ENUMERATION}\u3000mm", "gelu,silu,mm"),
        ("server", f"10{STOP}0{STOP}0{STOP}1{COLON} 8000", "10.0.0.1:8000"),
        ("server", wide("[::1]:80"), "[::1]:80"),
        ("step_bytes", wide("1.5 GB"), "1.5GB"),
        ("overhead", f"2{STOP}5{wide('%')}", "2.5%"),
        ("sample", wide("all"), "all"),
    ],
)
def test_a_setting_in_full_width_is_the_plain_one(tmp_path, monkeypatch, key, typed, plain):
    due = getattr(attach_options({key: plain}), key)
    (tmp_path / "c.toml").write_text(f"[attach]\n{key} = {json.dumps(typed, ensure_ascii=False)}", "gb18030")
    assert getattr(attach_options({key: typed}), key) == due
    assert getattr(attach_options({"config": tmp_path / "c.toml"}), key) == due
    monkeypatch.setenv(f"MSPROBE_{key.upper()}", typed if isinstance(typed, str) else COMMA.join(typed))
    assert getattr(attach_options({}), key) == due


def test_the_lists_of_the_server_and_of_a_sweep_in_full_width():
    given = {"devices": wide("cuda:0,cuda:1"), "cert_names": [f"a{COMMA}b"], "bench_modules": [f"x{STOP}y{COMMA}z"]}
    options = server_options(given, None)
    assert (options.devices, options.cert_names) == (("cuda:0", "cuda:1"), ("a", "b"))
    assert options.policy.bench_modules == ("x.y", "z")
    assert sweeps.shapes(f"17\u00d733{COMMA}{wide('4X4')}") == ((17, 33), (4, 4))
    assert sweeps.dtypes(wide("fp32+bf16,fp16")) == ("float32+bfloat16", "float16")


def test_upstreams_config_in_full_width(tmp_path):
    def loaded(host, names):
        link = {"online_run_ut": True, "host": host, "port": 80, "tls_path": "", "list": names}
        (tmp_path / "config.json").write_text(json.dumps({"task": "tensor", "tensor": link}))
        return file.load(tmp_path / "config.json").attach

    assert loaded(wide("::1"), [f"gelu{COMMA}silu"]) == loaded("::1", ["gelu", "silu"])


def test_a_pattern_matches_in_either_width():
    patterns = attach_options({"include": [f"aten{COLON * 2}mm", f"编码{wide('[1]')}", f"编码{COMMA}解码"]}).include
    for names in (operator_spellings("aten.mm.default"), [f"编码{wide('[1]')}"], [f"编码{COMMA}解码"]):
        assert any_match(names, patterns)
    assert not any_match(["编码", *operator_spellings("aten.bmm.default")], patterns)


@pytest.mark.parametrize(
    ("operator", "words"),
    [
        ("gleu", "`gelu`"),
        ("aten::addnm", "`addmm`"),
        ("*sofmax*", "did you mean `_softmax`"),
        ("layer_norm", "it runs as native_layer_norm"),
        ("zzz", "write one of your own with its namespace"),
        ("layer_norm, native_layer_norm", None),
        (f"GELU{COMMA}aten{COLON * 2}mm{COMMA}Aten.add_, aten.mm.default, *mm, _foreach_add_", None),
        ("npu_rms_norm, myops::colsum, watch.attention, Functional.linear, allreduce_", None),
    ],
)
def test_an_operator_pattern_that_can_match_nothing_is_pointed_out(tmp_path, operator, words):
    entries = (
        f'[[tolerance]]\noperator = "{operator}"\natol = 1\n[[known_issue]]\noperator = "{operator}"\nreason = "x"'
    )
    (tmp_path / "c.toml").write_text(entries, "utf-8")
    assert [words in note for note in file.load(tmp_path / "c.toml").notes] == ([True, True] if words else [])


def test_the_codec_escapes_names_and_leaves_arguments_alone():
    body = bytearray(
        b"".join(encode_call(Call("a.b.c", Origin(module=f"层\u3000{CONTROLS}"), arguments={"s": "\n"}), 1))
    )
    assert read_header(body, Heading).origin.module == "层\u3000" + r"\x1b[2J\n\r\x00\x85\u2028\u202e"
    assert decode_call(body).arguments == {"s": "\n"}


def test_each_role_has_its_own_files_also_after_a_restart(tmp_path):
    roles = ["trainer", "Trainer", "a b", "a-b", "a_b", "训练", "推理", "../x", "!", "?", "\u00e9", "e\u0301"]
    roles += ["\U00020000" * 99 + "1", "\U00020000" * 99 + "2"]
    for client, order in (("first", roles), ("second", roles[::-1])):
        report = RunReport(tmp_path, "job")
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


def test_no_name_loses_a_call_or_reaches_a_report_raw(tmp_path, capfd):
    name, folder = NOT_UTF8 + CONTROLS.replace("\0", ""), tmp_path / NOT_UTF8
    model = torch.nn.ModuleDict({name + "\0": torch.nn.GELU()})
    forward = eval(compile("lambda module, x: module(x) + 1", f"/{name}/train.py", "eval"))
    folder.mkdir()
    with ServerProcess(folder, tls=False) as server:
        with (
            _FaultyDevice({"gelu": lambda right, *args, **kwargs: right(*args, **kwargs) * 2}),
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
    for form in ("json", "junit", "markdown", "html"):
        done = run("msprobe-lite", "report", server.out, "--format", form, "--out", tmp_path / form)
        views += [done.stdout, done.stderr, (tmp_path / form).read_text("utf-8")]
    views += [path.read_text("utf-8") for path in server.out.glob("*.csv")]
    assert [view for view in views if RAW.search(view)] == []
    assert "u001b" not in (tmp_path / "json").read_text()

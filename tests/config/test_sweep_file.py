"""Reading a sweep's TOML file."""

import codecs

import pytest
import torch
from helpers.files import ROOT
from helpers.sweeps import SWEEPS

from msprobe_lite.config.sweep_file import load_sweep_file, load_sweep_sources
from msprobe_lite.errors import MsprobeError


def test_a_file_from_windows_reads_the_same(tmp_path):
    text = (SWEEPS / "mul.toml").read_bytes()
    (tmp_path / "mul.toml").write_bytes(codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"))
    assert load_sweep_file(tmp_path / "mul.toml") == load_sweep_file(SWEEPS / "mul.toml")


def test_a_shipped_sweep_is_found_in_any_folder_unless_the_user_has_that_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def calls(argument):
        return [table.call for table in load_sweep_sources([argument])]

    assert (
        calls("mul.toml") == calls("configs/sweeps/mul.toml") == calls(str(ROOT / "configs/sweeps/mul.toml")) == ["mul"]
    )
    assert len(calls("configs/sweeps/*.toml")) == 4
    for name in ("mul.toml", "mine.sweep"):
        (tmp_path / name).write_text('[[sweep]]\ncall = "add"\narguments = [{}, {}]')
        assert calls(name) == ["add"]


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("lin.tml", "there is no sweep file lin.tml; did you mean `lin.toml`"),
        ("hardswsh.toml", "did you mean `hardswish.toml`"),
        ("other/mul.toml", "there is no sweep file other/mul.toml"),
        ("zzz.yml", "these are built in: hardswish.toml"),
        ("./", "is a folder"),
    ],
)
def test_a_wrong_file_name_is_not_taken_for_an_operator(tmp_path, monkeypatch, argument, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lin.toml").touch()
    with pytest.raises(MsprobeError, match=words):
        load_sweep_sources([argument])


def test_no_operators_name_is_taken_for_a_file():
    names = [schema.name.replace("::", ".") for schema in torch._C._jit_get_all_schemas()]
    names += ["nn.functional.gelu", "aten.mm.default", "aten.add.Tensor", "npu::npu_swiglu", "*mm"]
    assert load_sweep_sources(names) == names

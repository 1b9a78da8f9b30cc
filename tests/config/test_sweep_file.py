"""Reading a sweep's TOML file."""

import codecs

from helpers.sweeps import SWEEPS

from msprobe_lite.config.sweep_file import load_sweep_file


def test_a_file_from_windows_reads_the_same(tmp_path):
    text = (SWEEPS / "mul.toml").read_bytes()
    (tmp_path / "mul.toml").write_bytes(codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"))
    assert load_sweep_file(tmp_path / "mul.toml") == load_sweep_file(SWEEPS / "mul.toml")

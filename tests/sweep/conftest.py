"""Fixtures that run `msprobe-lite sweep` in this process, and write its files."""

import pytest
from helpers.sweeps import tables_in
from typer.testing import CliRunner

from msprobe_lite.cli.commands import app


@pytest.fixture
def sweep(server, tmp_path):
    """A function that sweeps the CPU with more flags, and returns the exit status and the tables."""

    def invoke(*flags):
        connection = ["--device", "cpu", "--server", server.address, "--tls", server.certs, "--out", tmp_path]
        result = CliRunner().invoke(app, ["sweep", *map(str, [*connection, *flags])], catch_exceptions=False)
        return result.exit_code, *tables_in(result.stdout)

    return invoke


@pytest.fixture
def sweep_file(tmp_path):
    def write(text):
        (tmp_path / "own.toml").write_text(f"[[sweep]]\n{text}")
        return tmp_path / "own.toml"

    return write

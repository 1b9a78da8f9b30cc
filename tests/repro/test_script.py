"""The text of a reproducer's script."""

import ast
import sys
from dataclasses import replace

import pytest
from helpers.reproducers import (
    exit_status,
    reproducer_of,
    write_script,
    wrong_calls,
    wrong_tanh,
)

from msprobe_lite.errors import FormatError


def test_the_script_imports_torch_and_the_standard_library_alone(tmp_path):
    tree = ast.parse(write_script(reproducer_of(wrong_calls("F01")[0]), tmp_path).read_text())
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"torch"}


def test_no_text_of_a_record_becomes_code(tmp_path):
    text = f"coding: rot13 '\"\\\nopen({str(tmp_path / 'ran')!r}, 'w')\r\x1b[2J"
    reproducer = reproducer_of(wrong_tanh())
    script = write_script(reproducer._replace(notes=(text,)), tmp_path)
    assert exit_status(script) == 0 and "\x1b" not in script.read_text()
    with_text = replace(reproducer.call, arguments=reproducer.call.arguments | {"approximate": text})
    assert exit_status(write_script(reproducer._replace(call=with_text), tmp_path)) == 2
    assert not (tmp_path / "ran").exists()
    with pytest.raises(FormatError, match="names that no operator has"):
        write_script(reproducer._replace(call=replace(reproducer.call, arguments={text: 1})), tmp_path)

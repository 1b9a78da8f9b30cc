"""Compares the manual with the code, without running its examples."""

import ast
import inspect
import json
import re
import shlex
import subprocess

import pytest
import tomli
import typer.main
from helpers.files import ROOT
from helpers.manual import PAGES, blocks_of, inline_code_of
from packaging.requirements import Requirement

import msprobe_lite
from msprobe_lite.cli import commands, server
from msprobe_lite.config.file import load_config
from msprobe_lite.config.sweep_file import load_sweep_file
from msprobe_lite.testing import FAULTS, NPU_FAULTS

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def find_command(words):
    """Return the parser of one of our commands, and its arguments."""
    if words[0] == "msprobe-server":
        return typer.main.get_command(server.app), words[1:]
    program = typer.main.get_command(commands.app)
    return (program.commands[words[1]], words[2:]) if words[1:] and words[1][0] != "-" else (program, words[1:])


def flags_in(words):
    own = words[: words.index("--")] if "--" in words else words
    return {word for word in own if word.startswith("--")}


def check_names(words):
    """Assert that the flags of our commands and scripts exist, and so do the targets of make."""
    words = words[1:] if re.match(r"\w+=", words[0]) and words[1:] else words
    if words[0] in ("msprobe-lite", "msprobe-server"):
        command, arguments = find_command(words)
        assert flags_in(arguments) <= {"--help", *(flag for each in command.params for flag in each.opts)}, words
    elif words[0] == "make" and words[1:]:
        assert f"\n{words[1]}:" in read("Makefile"), words
    elif words[0].endswith("python") and words[1:] and words[1].startswith("benchmarks/"):
        source = read(words[1])
        assert [flag for flag in flags_in(words) if f'"{flag}"' not in source] == [], words


@each_page
def test_commands_parse(page):
    for command in (each for block in blocks_of(page) if block.language == "sh" for each in block.commands):
        check_names(command.words)
        if command.words[0] in ("msprobe-lite", "msprobe-server"):
            parser, arguments = find_command(command.words)
            parser.make_context(command.words[0], arguments)
    for code in inline_code_of(page):
        if re.match(r"(msprobe-lite|msprobe-server|make|python) ", code):
            check_names(shlex.split(code))


@each_page
def test_python_blocks_import_what_they_use_and_pass_real_options(page):
    for block in (each for each in blocks_of(page) if each.language == "python"):
        nodes = list(ast.walk(ast.parse(block.code)))
        used = {node.id for node in nodes if isinstance(node, ast.Name)} & {"torch", "msprobe", "msprobe_lite", "ray"}
        assert used <= {node.name for node in nodes if isinstance(node, ast.alias)}, block.code
        for node in nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "msprobe_lite.attach":
                inspect.signature(msprobe_lite.attach).bind(*node.args, **{each.arg: 0 for each in node.keywords})


@each_page
def test_config_blocks_load(page, tmp_path):
    for block in blocks_of(page):
        assert block.language in ("sh", "python", "toml", "json", "text"), block.code
        if block.language in ("toml", "json"):
            path = tmp_path / f"block.{block.language}"
            path.write_text(block.code, encoding="utf-8")
            assert (json if block.language == "json" else tomli).loads(block.code)
            (load_sweep_file if "[[sweep]]" in block.code else load_config)(path)


@each_page
def test_named_files_exist(page):
    folders = ("benchmarks/", "configs/", "examples/", "scripts/", "tests/")
    paths = [code.split()[0] for code in inline_code_of(page) if code.startswith(folders)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.e2e
def test_links_from_outside_the_manual_lead_to_a_heading():
    """MkDocs checks only the links between the pages."""
    search = [
        "grep",
        "-rohE",
        r"docs/[a-z-]+\.md(#[a-z0-9_-]+)?",
        "--include=*.md",
        "--include=*.py",
        "--include=*.toml",
    ]
    places = [*ROOT.glob("*.md"), "msprobe_lite", "configs", "scripts", "benchmarks", "examples", "tests"]
    links = subprocess.run([*search, *places], cwd=ROOT, capture_output=True, text=True, check=True).stdout.split()
    for page, _, anchor in (link.partition("#") for link in set(links)):
        headings = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)], page


def test_the_chinese_readme_has_the_same_commands():
    english, chinese = (
        [command.words for block in blocks_of(ROOT / name) if block.language == "sh" for command in block.commands]
        for name in ("README.md", "README.zh.md")
    )
    assert chinese == english


def test_the_reference_lists_every_fault():
    listed = re.findall(r"^\| ([FN]\d\d\w?) \| (.*) \| (.*)\. \|$", read("docs/reference.md"), re.MULTILINE)
    assert [(key, set(re.findall(r"\w+", names)), text.lower()) for key, names, text in listed] == [
        (key, fault.operators, fault.description.lower()) for key, fault in (FAULTS | NPU_FAULTS).items()
    ]


def test_the_offline_recipe_downloads_every_dependency_but_torch():
    blocks = [block for block in blocks_of(ROOT / "docs" / "troubleshooting.md") if block.language == "sh"]
    (words,) = [each.words for block in blocks for each in block.commands if each.words[:2] == ["pip", "download"]]
    needed = {Requirement(line).name for line in tomli.loads(read("pyproject.toml"))["project"]["dependencies"]}
    assert needed - {word.partition("[")[0] for word in words} == {"torch"}

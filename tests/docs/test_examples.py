"""Runs the code blocks of each page in order, and compares what they print. `make test-docs` runs this file."""

import os
import re
import sys

import pytest
from helpers.files import ROOT
from helpers.manual import PAGES, blocks_of
from helpers.processes import run

pytestmark = pytest.mark.e2e

# What the pages call "your model" and "your script".
YOUR_CODE = """
import torch as _torch

model = _torch.nn.Linear(8, 8)
batches = [_torch.randn(4, 8) for _ in range(3)]

def train(model):
    for batch in batches:
        model(batch).square().mean().backward()
"""
# These would change the environment of the test, or run it again.
NOT_RUN = ("pip", "git", "make")
# Whether these lines appear, and their wording, depends on how fast the machine is.
DEPENDS_ON_TIMING = re.compile(r"\s*(two reruns|coverage of|the windows have)")


def runs(block):
    is_wanted = not block.is_slow or os.environ.get("SLOW")
    return is_wanted and not block.needs_more and (block.language in ("sh", "python") or block.file_name)


def normalized(text):
    """Return the text without numbers, plurals, folders and line breaks."""
    text = re.sub(r", \d+ of them only in windows.*|[\w./-]*/", "", text)
    return " ".join(re.sub(r"-?\d[\d,.]*(e[-+]\d+)?|s\b", "", text).split())


def run_block(block, folder):
    """Return what the block prints."""
    if block.file_name:
        (folder / block.file_name).write_text(block.code, encoding="utf-8")
        return ""
    if block.language == "python":
        (folder / "example.py").write_text(YOUR_CODE + block.code, encoding="utf-8")
        commands = [([sys.executable, "example.py"], 0)]
    else:
        commands = [(["bash", "-c", each.line], each.status) for each in block.commands if each.words[0] not in NOT_RUN]
    printed = ""
    for command, status in commands:
        done = run(*command, cwd=folder, env={"COLUMNS": "200"})
        printed += done.stdout + done.stderr
        assert done.returncode == status, f"{block.code}\n{printed}"
    return printed


# The tutorial takes longest, so it starts first.
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "page",
    [
        page
        for page in sorted(PAGES, key=lambda page: page.name != "tutorial.md")
        if page.name != "README.zh.md" and any(map(runs, blocks_of(page)))  # it has the commands of README.md
    ],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page(page, tmp_path):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    (tmp_path / "train.py").write_text(YOUR_CODE + "train(model)\n")
    for block in filter(runs, blocks_of(page)):
        printed = run_block(block, tmp_path)
        for line in (block.output or "").splitlines():
            assert DEPENDS_ON_TIMING.match(line) or normalized(line) in normalized(printed), f"{line}\n\n{printed}"

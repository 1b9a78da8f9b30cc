"""Reads the code blocks of the manual. docs/contributing.md describes their marks."""

import re
import shlex
from dataclasses import dataclass

from helpers.files import ROOT

PAGES = [ROOT / "README.md", ROOT / "README.zh.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(
    r"^(?P<slow><!-- slow -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$(?=(?:\n\n```text\n(?P<output>.*?)^```$)?)",
    re.MULTILINE | re.DOTALL,
)


@dataclass
class Command:
    words: list[str]
    line: str
    status: int


@dataclass
class Block:
    language: str
    code: str
    is_slow: bool
    # The text block that directly follows it.
    output: str | None

    @property
    def needs_more(self):
        return self.code.startswith(("# Needs ", "# 需要"))

    @property
    def file_name(self):
        match = re.match(r"# (\w+\.(?:py|toml))\n", self.code)
        return match and match[1]

    @property
    def commands(self):
        for line in self.code.replace("\\\n", " ").splitlines():
            if words := shlex.split(line, comments=True):
                status = re.search(r"# exits (\d)", line)
                yield Command(words, line, int(status[1]) if status else 0)


def blocks_of(page):
    matches = _BLOCK.finditer(page.read_text(encoding="utf-8"))
    return [Block(each["language"], each["code"], bool(each["slow"]), each["output"]) for each in matches]


def inline_code_of(page):
    return re.findall(r"`([^`\n]+)`", _BLOCK.sub("", page.read_text(encoding="utf-8")))

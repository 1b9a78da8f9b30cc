"""Reads a sweep's tables, and holds the functions and libraries that tests name as `helpers.sweeps:NAME`."""

import contextlib
import re

import torch

from helpers.files import ROOT

SWEEPS = ROOT / "msprobe_lite" / "config" / "sweeps"
DEFAULT_DTYPES = {"float32", "float16", "bfloat16"}


def tables_in(text):
    """Return each Markdown table in the text as a list of rows, each a dict by column."""
    tables = []
    for block in re.findall(r"(?:^\|.*\n?)+", text, re.MULTILINE):
        header, _, *lines = ([cell.strip() for cell in line[1:-1].split(" | ")] for line in block.splitlines())
        tables.append([dict(zip(header, line, strict=True)) for line in lines])
    return tables


def own_hardswish(x):
    return (x.float() * (x.float() + 3).clamp(0, 6) / 6).to(x.dtype)


def shifted_hardswish(x):
    return x * (x + 3.1).clamp(0, 6) / 6


def hardswish_with_wrong_gradient(x):
    return own_hardswish(x).detach() + (x - x.detach())


def raising(x):
    raise RuntimeError("no such kernel")


def not_compiling(x):
    raise SyntaxError("at 33:15:\n    y = x // 2\n        ^\nno such operation in fp16")


def not_compiling_for_a_cause(x):
    raise SyntaxError("at 33:15:\n    y = x // 2\n        ^") from TypeError("no such operation in fp16")


@contextlib.contextmanager
def faulty_library():
    library = torch.library.Library("aten", "IMPL")
    library.impl("hardswish", shifted_hardswish, "CPU")
    try:
        yield
    finally:
        library._destroy()

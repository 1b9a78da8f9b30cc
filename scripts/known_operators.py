"""Updates the list of operator names that `define` accepts, and the tests' copy of torch_npu's schemas.

    python scripts/known_operators.py           # adds the operators of the installed torch
    python scripts/known_operators.py WHEEL     # also those of a torch-npu wheel, which is only read

Names are only ever added, so the list covers every release that the script has run on.
"""

import contextlib
import importlib
import re
import sys
import zipfile
from collections import defaultdict
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
NAMES = ROOT / "msprobe_lite" / "operators" / "definitions" / "known_names.txt"
NPU_SCHEMAS = ROOT / "tests" / "data" / "npu_schemas.txt"
HEADER = "# Each operator and its overloads. scripts/known_operators.py writes this file.\n"
NAMESPACES = ("aten", "c10d", "c10d_functional", "_c10d_functional", "fsdp")
# Importing these registers operators. Each release of torch has only some of them.
REGISTERING_MODULES = ("torch.distributed._functional_collectives", "torch.distributed.fsdp._fully_shard")
# The library holds the schemas as they are registered; the YAML beside it names some arguments differently.
NPU_LIBRARY = "torch_npu/lib/libtorch_npu.so"
SCHEMA_STRING = re.compile(rb"\0(\w+(?:\.\w+)?\([ -~]*\) -> [ -~]+)(?=\0)")


def torch_schemas():
    """Return the schemas of the installed torch's own operators."""
    for module in REGISTERING_MODULES:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    return [schema for schema in torch._C._jit_get_all_schemas() if schema.name.partition("::")[0] in NAMESPACES]


def npu_schemas(wheel):
    """Return the schemas in a torch-npu wheel as sorted lines."""
    with zipfile.ZipFile(wheel) as archive:
        texts = SCHEMA_STRING.findall(archive.read(NPU_LIBRARY))
    # A collective's schema names classes that only torch_npu can parse.
    return sorted({f"npu::{text.decode()}" for text in texts if b"__torch__" not in text})


def add_names(schemas):
    """Add the operators of these schemas to the list."""
    overloads = defaultdict(set)
    for line in NAMES.read_text(encoding="utf-8").splitlines()[1:]:
        name, *known = line.split()
        overloads[name].update(known)
    for schema in schemas:
        overloads[schema.name].add(schema.overload_name or "default")
    lines = (f"{name} {' '.join(sorted(overloads[name]))}\n" for name in sorted(overloads))
    NAMES.write_text(HEADER + "".join(lines), encoding="utf-8")


if __name__ == "__main__":
    add_names(torch_schemas())
    if len(sys.argv) > 1:
        lines = npu_schemas(sys.argv[1])
        NPU_SCHEMAS.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        add_names(map(torch._C.parse_schema, lines))

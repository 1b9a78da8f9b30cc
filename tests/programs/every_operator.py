"""Runs each aten operator that a client may have replayed, and prints those that did anything but compute."""

import json
import mmap
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from msprobe_lite.operators import schema
from msprobe_lite.operators.registry import lookup

CANARY = "canary"
# Each try gives every tensor one of these, and every list of numbers a length.
TRIES = [
    ((1, 1), torch.float32, 2),
    ((1,), torch.float32, 1),
    ((1, 1, 1, 1), torch.float32, 2),
    ((1,), torch.int64, 1),
    ((1, 1, 1), torch.float32, 1),
    ((1, 1, 1, 1, 1), torch.float32, 3),
    ((), torch.float32, 0),
]


def admitted():
    names = (name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    found = (schema.find_overload(f"aten.{name}.{overload or 'default'}") for name, _, overload in sorted(names))
    return [op for op in found if op is not None and lookup(op).is_safe_to_replay]


def arguments_for(op, shape, dtype, length):
    def value(name, kind):
        if name in ("shared", "size") and kind in ("Optional[bool]", "Optional[int]"):
            return 4096 if name == "size" else True  # with which `from_file` writes
        if kind.startswith("Optional"):
            return None
        if kind.startswith("List["):
            return [value(name, kind[5:-1].removeprefix("Optional[").rstrip("]")) for _ in range(length)]
        if kind == "Tensor":
            return torch.zeros(shape, dtype=torch.int64 if name.startswith(("ind", "target")) else dtype)
        plain = {"int": 0 if name.startswith("dim") else 1, "float": 0.5, "number": 1, "bool": False, "str": CANARY}
        return plain.get(kind)

    given = (each for each in op._schema.arguments if not each.has_default_value() or each.name in ("shared", "size"))
    return {each.name: value(each.name, str(each.type)) for each in given}


def state(op):
    draws = torch.Tag.nondeterministic_seeded in op.tags
    return {
        "files": [(entry.name, entry.stat().st_size, entry.stat().st_mtime_ns) for entry in os.scandir()],
        "output": os.fstat(1).st_size,
        "seed": (torch.initial_seed(), None if draws else hash(torch.get_rng_state().numpy().tobytes())),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "modes": (torch.is_grad_enabled(), torch.is_autocast_enabled(), torch.are_deterministic_algorithms_enabled()),
        "numerics": (torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.backends.mkldnn.enabled),
    }


def effects_of(op):
    """Return what running the operator has changed, or None if no arguments were found that it accepts."""
    before, outcome = state(op), None
    for shape, dtype, length in TRIES:
        try:
            outcome = [schema.call_by_name(op, arguments_for(op, shape, dtype, length))]
        except Exception:
            continue
        break
    changed = [what for what, now in state(op).items() if now != before[what]]
    return changed or (outcome and [])


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(12345)
    ops = admitted() + [schema.find_overload(name) for name in sys.argv[1:]]
    results, position = os.fdopen(os.dup(1), "w", buffering=1), memoryview(mmap.mmap(-1, 4)).cast("i")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        os.chdir(folder)
        Path(CANARY).write_bytes(bytes(64))
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        while position[0] < len(ops):
            # Some kernels crash on arguments like these, so a child continues from where the last one ended.
            if not (child := os.fork()):
                for op in ops[position[0] :]:
                    position[0] += 1
                    print(json.dumps([str(op), effects_of(op)]), file=results)
                os._exit(0)
            os.waitpid(child, 0)


if __name__ == "__main__":
    main()

"""Finds and reads upstream's `dump.json` files, and the tensors beside them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from msprobe_lite.errors import FormatError
from msprobe_lite.records.codec.limits import MAX_STRING_LENGTH
from msprobe_lite.util.text import UnreadableFile, read_text

FILE_NAME = "dump.json"
TENSOR_FOLDER = "dump_tensor_data"
MAX_JSON_BYTES = 2 << 30


@dataclass(frozen=True, order=True)
class DumpFile:
    """The `dump.json` of one rank and step."""

    # The `dump_path` of the job. Its steps and ranks make one run.
    root: Path
    rank: int
    step: int
    path: Path

    def tensor_file(self, name: str) -> Path:
        """Return the path of a tensor file. `dump_data_dir` is ignored, since the dump may have been moved."""
        return self.path.parent / TENSOR_FOLDER / PureWindowsPath(name[-MAX_STRING_LENGTH:]).name


def find_dumps(path: Path) -> list[DumpFile]:
    """Return the dumps in a folder, or the one that `path` names, ordered by job, rank and step."""
    named = [path] if path.suffix.lower() == ".json" else []
    return sorted(map(_parse_path, path.rglob(FILE_NAME) if path.is_dir() else named))


def _parse_path(path: Path) -> DumpFile:
    """Read the rank and step from `step<S>/rank<R>`. Without torch.distributed the folder is `proc<pid>` or `rank`."""
    folder = path.resolve().parent
    rank, step = re.fullmatch(r"rank([0-9]{1,6})", folder.name), re.fullmatch(r"step([0-9]{1,12})", folder.parent.name)
    return DumpFile(
        folder.parents[1] if step else folder, int(rank[1]) if rank else 0, int(step[1]) if step else 0, path
    )


def read_dump(file: DumpFile) -> dict[str, Any]:
    """Return the content of a `dump.json`, or raise a `FormatError` that names the file."""
    path = file.path
    try:
        dump = json.loads(read_text(path, MAX_JSON_BYTES))
    except UnreadableFile as error:
        raise FormatError(
            f"{error}; give a {FILE_NAME} as upstream wrote it, of fewer calls if it is too large"
        ) from None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON ({error}); copy it again, as upstream wrote it") from None
    if not isinstance(dump, dict) or not isinstance(dump.get("data"), dict):
        raise FormatError(f"{path} has no `data`, so it is not one of mindstudio-probe's dump.json files")
    if dump.get("framework") not in (None, "pytorch"):
        raise FormatError(f"{path} is a dump of {dump['framework']}, and only PyTorch's can be checked")
    if dump.get("task") == "tensor" and dump["data"] and not (path.parent / TENSOR_FOLDER).is_dir():
        raise FormatError(f"{path} is a dump of tensors, but {TENSOR_FOLDER} is not beside it; copy that too")
    return dump


def tensor_records(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the record of every tensor in a nested value."""
    if isinstance(value, dict) and "shape" in value and "dtype" in value:
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensor_records(item)


def file_name_of(record: dict[str, Any]) -> str:
    """Return the name of a tensor's file, or "" if the dump has only its statistics."""
    name = record.get("data_name") or record.get("datapath")
    return name if isinstance(name, str) and name != "-1" else ""

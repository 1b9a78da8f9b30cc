"""Reads a user's TOML file, and checks the keys and values of its tables."""

import difflib
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from msprobe_lite.config.schema import convert_values
from msprobe_lite.errors import MsprobeError
from msprobe_lite.util.text import UnreadableFile, read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_FILE_BYTES = 1 << 20


def read_config_text(path: Path) -> str:
    """Return the text of a config file or a sweep file, in whichever encoding it was saved."""
    try:
        return read_text(path, _MAX_FILE_BYTES)
    except UnreadableFile as error:
        raise MsprobeError(f"{error}; check the file's path") from None


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    """Parse the text of the file at `path`. An error names the line and the column."""
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise MsprobeError(f"{path} is not valid TOML: {error}") from None


def convert_table(
    table: Mapping[str, Any], types: Mapping[str, Any], path: Path, title: str, required: Iterable[tuple[str, ...]] = ()
) -> dict[str, Any]:
    """Check the keys of one table, and convert its values.

    Args:
        table: The table, as it was parsed.
        types: The annotated type of every key that it may have.
        path: The file. Relative paths in the table start from its folder.
        title: What messages call the table, as in `[server]`.
        required: Groups of keys. The table needs at least one key of each group.
    """
    for key in table:
        if key not in types:
            raise MsprobeError(f"{path}: {title} has no key `{key}`; {suggest(key, types)}")
    for group in required:
        if table.keys().isdisjoint(group):
            raise MsprobeError(f"{path}: a {title} lacks `{'` or `'.join(group)}`; add it")
    return convert_values(table, types, lambda key: f"{path}: `{key}` in {title}", path.absolute().parent)


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the advice for an unknown word: the closest known word, or else all of them."""
    close = difflib.get_close_matches(word.lower(), list(known), 1)
    return f"did you mean `{close[0]}`?" if close else f"choose from {', '.join(known)}"

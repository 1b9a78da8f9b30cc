"""Reads and formats the text that users write or read."""

import re
import unicodedata
from pathlib import Path

# GB18030 includes GBK, in which Chinese Windows saves text.
_ENCODINGS = ["utf_8", "utf_16", "gb18030"]
# What a Chinese input method types for ASCII punctuation, where NFKC does not map it back.
_PUNCTUATION = str.maketrans(
    {
        "\N{IDEOGRAPHIC COMMA}": ",",
        "\N{IDEOGRAPHIC FULL STOP}": ".",
        "\N{LEFT BLACK LENTICULAR BRACKET}": "[",
        "\N{RIGHT BLACK LENTICULAR BRACKET}": "]",
        "\N{WAVE DASH}": "~",
        "\N{EN DASH}": "-",
        "\N{EM DASH}": "-",
        "\N{MINUS SIGN}": "-",
    }
)
_LIST_SEPARATOR = re.compile("[,;\N{FULLWIDTH COMMA}\N{FULLWIDTH SEMICOLON}\N{IDEOGRAPHIC COMMA}]")
# Python calls these unprintable, but ordinary Chinese, Persian and Indic text has them.
_HARMLESS = "\N{IDEOGRAPHIC SPACE}\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"


class UnreadableFile(Exception):
    """Reports that a user's file cannot be read as text. The message names the file and the cause."""


def read_text(path: Path, max_bytes: int) -> str:
    """Return the text of a file that a user wrote, with its line ends as they are."""
    return decode_text(read_bytes(path, max_bytes), path)


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return the bytes of a file or a pipe, unless there are more than `max_bytes`."""
    try:
        with path.open("rb") as file:
            data = None if path.stat().st_size > max_bytes else file.read(max_bytes + 1)
    except OSError as error:
        raise UnreadableFile(f"cannot read {path}: {error.strerror}") from None
    if data is None or len(data) > max_bytes:
        raise UnreadableFile(f"{path} is over {max_bytes >> 20:,} MiB, which is the limit")
    return data


def decode_text(data: bytes, path: Path) -> str:
    """Decode the bytes of the file at `path`. A BOM decides; without one, UTF-8 comes before GB18030."""
    from charset_normalizer import from_bytes  # most training processes read no file

    # An empty sample turns off the scoring of how natural the text looks, which rejects or misreads short passwords.
    match = from_bytes(data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if match is None or "\0" in str(match):
        raise UnreadableFile(f"{path} is not text in UTF-8, GBK, or UTF-16 with a BOM")
    return str(match)


def to_halfwidth(text: str) -> str:
    """Replace the full-width letters, digits, punctuation and spaces of a Chinese input method with ASCII."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_PUNCTUATION)


def split_list(text: str) -> list[str]:
    """Split at commas and semicolons of either width. The items are stripped, and empty ones are left out."""
    return list(filter(None, map(str.strip, _LIST_SEPARATOR.split(text))))


def escape_controls(text: str) -> str:
    """Replace control characters, and bytes that were not UTF-8, with escapes. A second call changes nothing."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each in _HARMLESS else repr(each)[1:-1] for each in text)


def pluralize(number: int, noun: str) -> str:
    """Return the number with its noun, as in "1 call" or "1,024 calls"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, or else its type, in at most 240 characters."""
    return (str(error).strip().partition("\n")[0] or type(error).__name__)[:240]

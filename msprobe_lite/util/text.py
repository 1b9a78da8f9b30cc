"""Helpers for text that users write or read."""


def printable(text: str) -> str:
    """Names come from other machines, and must not steer this one's terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

"""Recognises the names under which programs keep tokens and passwords."""

import re

# `max_tokens` and `tokenizer` are no secrets.
_SECRET_NAME = re.compile(r"token(?!s|iz)|secret|passw|passphrase|pass(?![a-z])|pwd|key|auth|cred|cookie|url|uri|dsn")


def may_name_a_secret(name: str) -> bool:
    """Return whether the value of an option or an attribute with this name must never be recorded."""
    return _SECRET_NAME.search(name.lower()) is not None

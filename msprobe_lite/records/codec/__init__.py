"""Encodes records as the bodies that are sent, recorded and spooled, and decodes them.

The bytes are a stored format, which docs/contributing.md describes. A struct's field is stored under its name, so a
field that is renamed must keep its old name with `msgspec.field(name=...)`.
"""

"""Replays a call and judges it. No I/O."""

from msprobe_lite.compare.checking import check

__all__ = ["check"]

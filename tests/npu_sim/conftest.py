"""Installs the simulated NPU before any test here is imported."""

import helpers.npu  # noqa: F401

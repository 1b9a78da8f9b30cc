"""Holds the entry points that vLLM and sglang call in each of their processes, whether or not we were asked for.

They load nothing more unless the process is being checked.
"""

import os
import sys

from msprobe_lite.session.startup_hooks import LOG_VARIABLE


def register_vllm() -> None:
    """Follow the batches of vLLM's workers, if this process is checked."""
    if _is_asked_for():
        from msprobe_lite.stacks import vllm_hooks

        vllm_hooks.install()


def register_sglang() -> None:
    """Follow the batches of sglang's schedulers, if this process is checked."""
    if _is_asked_for():
        from msprobe_lite.stacks import sglang_hooks

        sglang_hooks.install()


def _is_asked_for() -> bool:
    """Return whether `msprobe-lite run`, `attach` or the Ray hook checks this process."""
    attach = sys.modules.get("msprobe_lite.session.attach")
    return LOG_VARIABLE in os.environ or (attach is not None and attach.current_attachment() is not None)

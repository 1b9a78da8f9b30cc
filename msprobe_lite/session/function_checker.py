"""Checks the calls of watched functions in the training process."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from msprobe_lite.capture.sources.function import Recompute
from msprobe_lite.records.call import Call
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Result


@dataclass(frozen=True)
class LocalFunctionChecker:
    """Runs the comparison for `FunctionSource`. It imports that only when needed, since most programs watch nothing."""

    policy: Policy

    def check(self, call: Call, recompute: Recompute, autocast: torch.dtype | None, labels: list[str]) -> Result:
        """Return the verdict on a call, with `labels` for its results."""
        from msprobe_lite.compare.checking import check_function

        return check_function(call, recompute, autocast, self.policy, labels)

    def run_in_fp64(self, call: Call, recompute: Recompute) -> Mapping[str, Any]:
        """Run `recompute` on fp64 copies of the call's tensors, and return its results by label."""
        from msprobe_lite.compare.replay.function import FunctionReplay

        return FunctionReplay(call, recompute, None).fp64

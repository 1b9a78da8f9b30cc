"""Checks watched functions, compiled graphs, graph replays and Triton launches in the training process."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from msprobe_lite.capture.padding import Padding
from msprobe_lite.capture.sources.function import Recompute
from msprobe_lite.records.call import Call
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Result
from msprobe_lite.records.shadow import Outputs, ShadowRuns


@dataclass(frozen=True)
class LocalChecker:
    """Runs the comparison for the sources that need one. Most programs have none, so it is imported late."""

    policy: Policy

    def check(self, call: Call, recompute: Recompute, autocast: torch.dtype | None, labels: list[str]) -> Result:
        """Return the verdict on a call, with `labels` for its results."""
        from msprobe_lite.compare.checking import check_function

        return check_function(call, recompute, autocast, self.policy, labels)

    def compare(self, call: Call, got: Outputs, runs: ShadowRuns) -> Result:
        """Return the verdict on the outputs of some work, given other runs of it. Padded rows are left out."""
        from msprobe_lite.compare.shadow import compare_with_shadows

        if call.padding and runs.index_of is None:
            cut, whole = Padding(*call.padding).cut, runs
            got, native = cut(got), cut(whole.native)
            runs = ShadowRuns(whole.name, native, lambda: cut(whole.wide()), lambda *how: cut(whole.perturbed(*how)))
        return compare_with_shadows(call, got, runs, self.policy)

    def run_in_fp64(self, call: Call, recompute: Recompute) -> Mapping[str, Any]:
        """Run `recompute` on fp64 copies of the call's tensors, and return its results by label."""
        from msprobe_lite.compare.replay.function import FunctionReplay

        return FunctionReplay(call, recompute, None).fp64

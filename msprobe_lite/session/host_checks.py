"""Gives the verdicts that a server cannot give, because they need a library's code or a process's earlier calls."""

import threading
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from msprobe_lite.capture.shadow.reference_thread import run_on_reference_thread
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.operators.libraries import operator_with_cpu_kernel
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import with_defaults
from msprobe_lite.records.call import Call, CallForm
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Result

if TYPE_CHECKING:
    from msprobe_lite.compare.rules.random.pooling import DrawPool


class HostChecks:
    """Looks at each call on its way to the server. Under `sample="auto"` that is on the copy queue's thread.

    It imports the comparison only when a call needs it.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._draws: DrawPool | None = None
        self._draws_lock = threading.RLock()

    def with_verdict(self, call: Call) -> Call:
        """Return the call with a verdict if this host has one. It keeps its tensors, for a server with a reference."""
        spec = lookup(call.op)
        if call.form not in (CallForm.WHOLE, CallForm.SLICED):
            return call
        if spec.draw is not None and not spec.is_dropout and call.generator_states:
            check = partial(self._pool_draws, call)
        elif spec.is_third_party and not spec.reference:
            check = partial(self._check_with_cpu_kernel, call)
        else:
            return call
        # Signal handlers run on the main thread only. While Python exits, it is not alive and cannot start a thread.
        main = threading.main_thread()
        verdict = run_on_reference_thread(check) if threading.current_thread() is main and main.is_alive() else check()
        return replace(call, verdict=verdict) if verdict else call

    def _pool_draws(self, call: Call) -> Result | None:
        from msprobe_lite.compare.rules.random.pooling import DrawPool

        with self._draws_lock, no_modes():
            self._draws = self._draws or DrawPool()
            return self._draws.add(call)

    def _check_with_cpu_kernel(self, call: Call) -> Result | None:
        op = operator_with_cpu_kernel(call.op, call.device.type)
        arguments = call.slices[0].arguments if call.slices else call.arguments
        if op is None or lookup(op).may_draw(with_defaults(op, arguments)):
            return None
        from msprobe_lite.compare.library_kernels import check_with_cpu_kernel

        with no_modes():
            return check_with_cpu_kernel(call, op, self._policy)

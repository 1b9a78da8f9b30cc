"""Captures calls in the test's own process, with no server, and makes wrong copies of them."""

import contextlib
from dataclasses import replace
from types import MappingProxyType

from msprobe_lite.capture.controller import CaptureController
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.compare.checking import check
from msprobe_lite.records.codec.call import decode_call, encode_call
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Status
from msprobe_lite.records.tree import leaves, map_leaves
from msprobe_lite.session.sources import default_sources

# With these options, only full steps are checked: no time is left for a window.
NO_WINDOWS = MappingProxyType({"sample_all": False, "overhead": 1e-9})


class CapturedCalls(list):
    """A sink that keeps the calls, each after it has been encoded and decoded."""

    suspects = MappingProxyType({})
    backlog = 0

    def has_room(self, nbytes):
        return True

    def send(self, call):
        with no_modes():
            self.append(decode_call(bytearray(b"".join(encode_call(call, 1)))))

    def named(self, name, phase=None):
        return [call for call in self if call.op.split(".")[1] == name and phase in (None, call.origin.phase)]

    def one(self, name, phase=None):
        (call,) = self.named(name, phase)
        return call

    def results(self, prefix=""):
        """Return the verdicts on the calls whose operator starts like this."""
        return [check(call) for call in self if call.op.startswith(prefix)]

    def errors(self):
        return [result for result in self.results() if result.status is Status.ERROR]

    def is_clean(self):
        """Assert that every call passes, and that nothing is missing."""
        problems = (self.not_passing(), self.tally.capture_faults, self.tally.dropped, self.tally.unseen)
        assert not any(problems), problems
        return True

    def not_passing(self):
        results = (check(call) for call in self)
        return [(result.op, result.status.label, result.message) for result in results if result.status != Status.PASS]


def capturing(*models, sample_all=True, sources=(), **options):
    """Capture the calls of a `with` block. The other keywords are those of `CaptureOptions`."""
    return capturing_into(CapturedCalls(), models, CaptureOptions(sample_all, **options), sources=sources)


def capturing_everything(*models, sample_all=False, policy=None, **options):
    """Work like `capturing`, with all the sources and the sampling that `attach` has by default."""
    return capturing(*models, sample_all=sample_all, sources=default_sources(policy or Policy()), **options)


@contextlib.contextmanager
def capturing_into(calls, models, options, send_values=None, sources=()):
    """Yield the sink `calls` with its `controller`, and give it the final `tally` when the block ends."""
    calls.controller = controller = CaptureController(models, options, calls, lambda: None, send_values, sources)
    controller.start()
    try:
        yield calls
    finally:
        controller.stop()
        controller.finish()
        calls.tally = controller.tally()


def call_of(function, *args, **kwargs):
    """Return the last call that `function` makes."""
    with capturing() as calls:
        function(*args, **kwargs)
    return calls[-1]


def tampered(call, change, which=0):
    """Return the call with `change` applied to a copy of one result, or of the argument that `which` labels."""
    old = call.mutated[which] if isinstance(which, str) else [value for _, value in leaves(call.result)][which]
    values = old.values.clone()
    values = values if (returned := change(values)) is None else returned.contiguous()
    new = replace(old, values=values, shape=tuple(values.shape), strides=values.stride())
    result, mutated = map_leaves(lambda value: new if value is old else value, [call.result, call.mutated])
    return replace(call, result=result, mutated=mutated)

"""Holds what the checks of all invariants share: where the program is, the comparisons that wait, and the findings."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from msprobe_lite.capture import devices
from msprobe_lite.capture.context.location import user_frame
from msprobe_lite.capture.context.modules import ModuleStack
from msprobe_lite.capture.context.steps import StepTracker
from msprobe_lite.capture.invariants.fingerprints import Fingerprint, FingerprintReader
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.capture.ranks import current_rank
from msprobe_lite.capture.snapshot.copy_queue import CopyQueue
from msprobe_lite.capture.stats import CaptureStats
from msprobe_lite.operators.patterns import any_match, module_and_parents
from msprobe_lite.records.call import Call
from msprobe_lite.records.invariants import Invariant
from msprobe_lite.records.metadata import Origin, Phase

# A fault in every layer is one finding, and a few of its places are enough to see that.
_MAX_FINDINGS = 32


class Site(NamedTuple):
    """A place in the model, and in the user's source."""

    module: str = ""
    module_class: str = ""
    source: str = ""

    def __str__(self) -> str:
        if not self.module:
            return "the code outside any module"
        return self.module if self.module == self.module_class else f"{self.module} ({self.module_class})"

    @property
    def with_line(self) -> str:
        """The module, and the source line without its folders."""
        return f"{self} at {self.source.rpartition('/')[2]}" if self.source else str(self)


class CheckContext:
    """Collects the comparisons of a pass, has them made once the device is done, and sends the violations."""

    def __init__(
        self,
        options: CaptureOptions,
        modules: ModuleStack,
        steps: StepTracker,
        stats: CaptureStats,
        copy_queue: CopyQueue,
    ) -> None:
        self.modules, self.steps, self.stats, self.copy_queue = modules, steps, stats, copy_queue
        self._options, self.reader = options, FingerprintReader(copy_queue)
        self.take = self.reader.take
        # By `Invariant.value`: how many comparisons have been made.
        self.counts = Counter[str]()
        self._classes: dict[str, str] = {}
        self._fingerprints: list[Fingerprint | None] = []
        self._judges: list[Callable[[], None]] = []
        self._reported: dict[Invariant, set[tuple[str, str]]] = {each: set() for each in Invariant}

    def site_of(self, module: nn.Module) -> Site:
        """Return the site of a module. From then on, `here` knows its class."""
        path = self.modules.path_of(module)
        if not path:  # it was made after its model had been named, and counts as a part of its caller
            return Site(self.here().module or type(module).__name__, type(module).__name__)
        self._classes[path] = type(module).__name__
        return Site(path, type(module).__name__)

    def here(self) -> Site:
        """Return the innermost running module and the user's line."""
        entries, frame = self.modules.stack.entries, user_frame(sys._getframe(1))
        path = entries[-1].path if entries else ""
        return Site(
            path, self._classes.get(path, path), f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
        )

    def caller(self) -> Site:
        """Return the module that has called the innermost one."""
        entries = self.modules.stack.entries
        path = entries[-2].path if len(entries) > 1 else ""
        return Site(path, self._classes.get(path, path))

    def is_excluded(self, name: str) -> bool:
        """Return whether `exclude` names this module or tensor, or a module that holds it."""
        return bool(self._options.exclude) and any_match(module_and_parents(name), self._options.exclude)

    def judge_later(self, fingerprints: Iterable[Fingerprint | None], judge: Callable[[], None]) -> None:
        """Call `judge` once these fingerprints can be compared, which is some time after the next `flush`."""
        self._fingerprints += fingerprints
        self._judges.append(judge)

    def flush(self) -> None:
        """Start copying the fingerprints of the comparisons that wait. Call this inside `no_modes`."""
        if not self._judges or any(
            map(devices.is_capturing_graph, {each.device for each in self._fingerprints if each})
        ):
            return
        fingerprints, judges, self._fingerprints, self._judges = self._fingerprints, self._judges, [], []
        self.reader.read(fingerprints, partial(_call_each, judges))

    def report(
        self, invariant: Invariant, site: Site, step: int, phase: Phase, device: torch.device, label: str, message: str
    ) -> None:
        """Send an error, unless that tensor of that module has had one, or the user has excluded either."""
        reported = self._reported[invariant]
        if (site.module, label) in reported or len(reported) >= _MAX_FINDINGS:
            return
        if self.is_excluded(site.module) or self.is_excluded(label):
            return
        reported.add((site.module, label))
        origin = Origin(current_rank(), step, phase, site.module, site.source)
        verdict = invariant.broken(origin, label, message)
        self.stats.send(Call(invariant.op, origin, devices.describe(device), verdict=verdict))


def _call_each(judges: list[Callable[[], None]]) -> None:
    for judge in judges:
        judge()

"""Counts the call sites of the first step by module. It does not import torch."""

from collections import defaultdict

# The tally is sent every second and has a size limit. To stay within this, deep modules are merged into their parents.
_MAX_MODULES = 512
_MAX_PATH_LENGTH = 200


class ModuleCoverage:
    """Counts, for each module, the call sites that were seen and those that were captured."""

    def __init__(self) -> None:
        self._counts: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0])
        self._result: dict[str, tuple[int, int]] | None = None

    def count(self, module: str, is_captured: bool) -> None:
        """Count one call site."""
        counts = self._counts[module]
        counts[0] += is_captured
        counts[1] += 1
        self._result = None

    def by_module(self) -> dict[str, tuple[int, int]]:
        """Return the call sites captured and seen, by module path. Any thread may call this."""
        if (result := self._result) is None:
            counts = self._counts.copy()
            depth = max((path.count(".") + 1 for path in counts), default=0)
            while len({_ancestor(path, depth) for path in counts}) > _MAX_MODULES:
                depth -= 1
            result = {}
            for path, (captured, seen) in counts.items():
                before = result.get(name := _ancestor(path, depth), (0, 0))
                result[name] = before[0] + captured, before[1] + seen
            self._result = result
        return result


def _ancestor(path: str, depth: int) -> str:
    return ".".join(path.split(".")[:depth])[:_MAX_PATH_LENGTH]

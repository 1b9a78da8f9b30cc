"""Lists the sources that a session has beside the dispatcher and the collectives."""

from msprobe_lite.capture.sources.base import Source
from msprobe_lite.capture.sources.compiled.source import CompiledSource
from msprobe_lite.capture.sources.extensions import ExtensionSource
from msprobe_lite.capture.sources.function import FunctionSource
from msprobe_lite.capture.sources.graphs.source import GraphSource
from msprobe_lite.capture.sources.triton.source import TritonSource
from msprobe_lite.records.policy import Policy
from msprobe_lite.session.local_checker import LocalChecker

# Every attachment of this process gets these too. `diagnose` puts its changes here.
process_sources: list[Source] = []


def default_sources(policy: Policy) -> list[Source]:
    """Return new sources, which check in this process with the user's tolerances."""
    checker = LocalChecker(policy)
    functions, graphs = FunctionSource(checker), GraphSource(checker)
    triton = TritonSource(checker, functions, graphs)
    return [functions, graphs, CompiledSource(checker, graphs), triton, ExtensionSource()]

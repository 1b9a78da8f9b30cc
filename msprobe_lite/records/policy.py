"""What the user has said about judging, and what checking may cost unless they say otherwise."""

import msgspec

DEFAULT_OVERHEAD = 0.02
DEFAULT_STEP_BYTES = 10**9
DEFAULT_EVIDENCE_BYTES = 2 * 10**9


class Tolerance(msgspec.Struct, frozen=True):
    """An element within `atol + rtol * |expected|` is right. If `strict`, no other is."""

    operator: tuple[str, ...]
    dtype: tuple[str, ...] = ()
    rtol: float = 0.0
    atol: float = 0.0
    strict: bool = False


class KnownIssue(msgspec.Struct, frozen=True):
    operator: tuple[str, ...]
    reason: str
    dtype: tuple[str, ...] = ()
    module: tuple[str, ...] = ()


class Scope(msgspec.Struct, frozen=True):
    """The calls that a server judges. An empty field leaves none out."""

    # Each a first and a last rank.
    ranks: tuple[tuple[int, int], ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()


class Policy(msgspec.Struct, frozen=True):
    # "msprobe" lets upstream's standards decide.
    standard: str = "bound"
    tolerances: tuple[Tolerance, ...] = ()
    known_issues: tuple[KnownIssue, ...] = ()
    # The modules that hold the user's own references.
    bench_modules: tuple[str, ...] = ()
    scope: Scope = Scope()
    # "zh" or "en". With None a new run has upstream's, and one that goes on keeps its own.
    headers: str | None = None
    # Whether upstream's two-way CSVs are written too.
    two_way: bool = False

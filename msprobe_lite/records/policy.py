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


class Policy(msgspec.Struct, frozen=True):
    # "msprobe" lets upstream's standards decide.
    standard: str = "bound"
    tolerances: tuple[Tolerance, ...] = ()
    known_issues: tuple[KnownIssue, ...] = ()
    # The modules that hold the user's own references.
    bench_modules: tuple[str, ...] = ()

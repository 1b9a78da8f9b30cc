"""The user's settings for checking calls, and the default limits on what checking may cost."""

import msgspec

DEFAULT_OVERHEAD = 0.02
DEFAULT_STEP_BYTES = 10**9
DEFAULT_EVIDENCE_BYTES = 2 * 10**9


class Tolerance(msgspec.Struct, frozen=True):
    """A user's tolerance: an element within `atol + rtol * |expected|` is correct. If `strict`, no other is."""

    operator: tuple[str, ...]
    dtype: tuple[str, ...] = ()
    rtol: float = 0.0
    atol: float = 0.0
    strict: bool = False


class KnownIssue(msgspec.Struct, frozen=True):
    """An error or a gap that the user accepts. An empty `dtype` or `module` matches any."""

    operator: tuple[str, ...]
    reason: str
    dtype: tuple[str, ...] = ()
    module: tuple[str, ...] = ()


class Scope(msgspec.Struct, frozen=True):
    """The calls that a server checks. An empty field leaves none out."""

    # Ranges, each as its first and its last rank.
    ranks: tuple[tuple[int, int], ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()


class Policy(msgspec.Struct, frozen=True):
    """Everything that the user has set about checking calls and writing their CSVs."""

    # "bound" or "msprobe".
    standard: str = "bound"
    tolerances: tuple[Tolerance, ...] = ()
    known_issues: tuple[KnownIssue, ...] = ()
    # The modules that hold the user's own references.
    bench_modules: tuple[str, ...] = ()
    scope: Scope = Scope()
    # The language of the CSV headers: "zh" or "en". With None, a new run uses upstream's, and a resumed one its own.
    headers: str | None = None
    # Whether upstream's two-way CSVs are written too.
    two_way: bool = False

    @property
    def upstream_decides(self) -> bool:
        """Whether upstream's precision standards decide, in place of the bound and the exact rule."""
        return self.standard == "msprobe"

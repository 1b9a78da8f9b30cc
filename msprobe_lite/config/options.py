"""Declares the options of `attach` and of the server.

Each option is one struct field. Its key in the config file, its `MSPROBE_*` variable and its flag follow from that.
"""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Struct, field

from msprobe_lite.config.parsers import (
    Address,
    AsciiNames,
    Bytes,
    Devices,
    Numbers,
    Patterns,
    Port,
    PythonModules,
    Share,
    StepBytes,
    Switch,
    Text,
    UserPath,
)
from msprobe_lite.config.schema import Option, option_fields
from msprobe_lite.records.policy import (
    DEFAULT_EVIDENCE_BYTES,
    DEFAULT_OVERHEAD,
    DEFAULT_STEP_BYTES,
    KnownIssue,
    Policy,
    Scope,
    Tolerance,
)

DEFAULT_OUT = "msprobe_reports"
# These have variables on both sides, and keys only under [server]. `attach` passes them to the server that it starts.
CSV_OPTIONS = ("headers", "two_way")


class SharedOptions(Struct, frozen=True, kw_only=True):
    """The options that `attach` and the server both have."""

    out: Annotated[UserPath, Option("Where the reports go.", "DIR", default=DEFAULT_OUT)] = field(
        default_factory=lambda: Path.cwd() / DEFAULT_OUT
    )
    headers: Annotated[Literal["zh", "en"] | None, Option("The language of the CSV files' headers.", default="zh")] = (
        None
    )
    two_way: Annotated[Switch | None, Option("Also write mindstudio-probe's accuracy_checking_*.csv.")] = None
    config: Annotated[UserPath | None, Option("A TOML file of options, or mindstudio-probe's config.json.", "FILE")] = (
        None
    )

    # From the config file.
    tolerances: tuple[Tolerance, ...] = ()
    # Warnings for the user, about settings that have no effect.
    notes: tuple[str, ...] = ()


class AttachOptions(SharedOptions, frozen=True, kw_only=True):
    """The options of `attach` and of `msprobe-lite run`."""

    server: Annotated[
        Address | None, Option("The server that checks the calls.", "HOST:PORT", default="start one on this machine")
    ] = None
    tls: Annotated[UserPath | None, Option("The folder with ca.crt, client.crt and client.key.", "DIR")] = None
    record: Annotated[UserPath | None, Option("Only record the calls, for `msprobe-lite check`.", "DIR")] = None
    run: Annotated[
        Text | None, Option("A name for the run. Restarts with the same name share their reports.", "NAME")
    ] = None
    role: Annotated[Text | None, Option("This command's name, if several commands make up the run.", "NAME")] = None
    sample: Annotated[Literal["auto", "all"], Option("Check a sample of the calls, or all of them.")] = "auto"
    steps: Annotated[
        Numbers | None, Option("The steps to check, as in 0-3,100.", "LIST", default="chosen by --sample")
    ] = None
    ranks: Annotated[Numbers | None, Option("The ranks to check, as in 0,4-7.", "LIST", default="all")] = None
    include: Annotated[Patterns, Option("Check only these operators or modules.", "PATTERN", combine=",".join)] = ()
    exclude: Annotated[Patterns, Option("Leave these operators or modules out.", "PATTERN", combine=",".join)] = ()
    replace: Annotated[
        Patterns,
        Option(
            "Compute these operators or modules with their references. This changes values.",
            "PATTERN",
            combine=",".join,
        ),
    ] = ()
    overhead: Annotated[Share, Option("How much slower --sample auto may make the run.", "PERCENT")] = DEFAULT_OVERHEAD
    step_bytes: Annotated[StepBytes, Option("The most data that --sample auto sends for one step.", "SIZE")] = (
        DEFAULT_STEP_BYTES
    )

    @property
    def policy(self) -> Policy:
        """The policy for the calls that the training process checks itself."""
        return Policy(tolerances=self.tolerances)


class ServerOptions(SharedOptions, frozen=True, kw_only=True):
    """The options of `msprobe-server`. `msprobe-lite check` and `repro` have some of them."""

    port: Annotated[Port, Option("The TCP port; 0 takes any free one.", "N")] = 8000
    host: Annotated[
        Address | None, Option("The address to listen on.", "ADDR", default="all with --tls, else loopback")
    ] = None
    tls: Annotated[
        UserPath | None,
        Option("Use TLS, with the certificates in DIR. They are made if DIR is missing or empty.", "DIR"),
    ] = None
    cert_names: Annotated[
        AsciiNames, Option("Another name or address for the certificate.", "NAME", flag="--cert-name", combine=list)
    ] = ()
    insecure: Annotated[bool, Option("Accept clients from other hosts without TLS.")] = False
    anonymous_clients: Annotated[bool, Option("Over TLS, admit mindstudio-probe 1.0.3 without a certificate.")] = False
    nfs: Annotated[UserPath | None, Option("Also check the calls in mindstudio-probe's nfs_path.", "DIR")] = None
    devices: Annotated[
        Devices,
        Option(
            "The devices that recompute the calls, as in cpu or cuda:0,cuda:1.", "LIST", default="every GPU and cpu"
        ),
    ] = ()
    ray: Annotated[Address | None, Option("Check on the GPUs of this Ray cluster.", "ADDRESS")] = None
    standard: Annotated[
        Literal["bound", "msprobe"], Option("What decides a verdict: our error bound, or mindstudio-probe's standards.")
    ] = "bound"
    bench_modules: Annotated[
        PythonModules,
        Option("A module or .py file with your own references.", "NAME", flag="--bench-module", combine=list),
    ] = ()
    evidence_bytes: Annotated[
        Bytes,
        Option("The disk space for the tensors of each run's wrong calls. `msprobe-lite prune` frees it.", "SIZE"),
    ] = DEFAULT_EVIDENCE_BYTES
    metrics_port: Annotated[Port | None, Option("Serve /metrics and /health on this port.", "N")] = None
    metrics_host: Annotated[Address, Option("The address of /metrics and /health.", "ADDR")] = "127.0.0.1"

    # From the config file.
    known_issues: tuple[KnownIssue, ...] = ()
    scope: Scope = Scope()

    @property
    def policy(self) -> Policy:
        """The options that the workers and the reports need."""
        return Policy(
            standard=self.standard,
            tolerances=self.tolerances,
            known_issues=self.known_issues,
            bench_modules=self.bench_modules,
            scope=self.scope,
            headers=self.headers,
            two_way=bool(self.two_way),
        )


def env_var_name(key: str) -> str:
    """Return the environment variable of an option, as in `MSPROBE_STEP_BYTES`."""
    return f"MSPROBE_{key.upper()}"


def flag_name(key: str) -> str:
    """Return the flag of an option of `attach` or of the server, as in `--step-bytes`."""
    return (option_fields(AttachOptions) | option_fields(ServerOptions))[key].flag

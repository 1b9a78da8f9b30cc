"""`msprobe-lite`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from msprobe_lite.cli.joining import GpuDetails, NpuDetails, join
from msprobe_lite.cli.reporting import diff, report
from msprobe_lite.cli.reproducing import repro
from msprobe_lite.cli.running import new_app
from msprobe_lite.cli.server import (
    BenchModules,
    CertNames,
    Config,
    Devices,
    Headers,
    Out,
    Standard,
    TwoWay,
    Version,
    options_with_notes,
)
from msprobe_lite.cli.sweeping import sweep
from msprobe_lite.config.options import ServerOptions

app = new_app(no_args_is_help=True)

Patterns = list[str] | None


@app.callback()
def _program(_version: Version = False) -> None:
    """Find the wrong kernel. Exit status: 0 clean, 1 wrong results found, 2 could not do the job."""


@app.command()
def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="Where the reports go.  [default: a new folder]")] = None,
) -> None:
    """Check a healthy and a faulty training run, on a simulated device."""
    from msprobe_lite.cli.demo import run_demo

    raise Exit(run_demo(out))


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="As in: python train.py")],
    server: Annotated[str | None, Option(metavar="HOST:PORT", help="[default: start one on this machine]")] = None,
    tls: Annotated[str | None, Option(metavar="DIR", help="Holds ca.crt, client.crt and client.key.")] = None,
    out: Out = None,
    record: Annotated[str | None, Option(metavar="DIR", help="Write the calls here, for `check`.")] = None,
    name: Annotated[str | None, Option("--run", metavar="NAME", help="Restarts of one name share reports.")] = None,
    role: Annotated[str | None, Option(metavar="NAME", help="For one of several commands of a run.")] = None,
    sample: Annotated[str | None, Option(metavar="auto|all", help="[default: auto]")] = None,
    steps: Annotated[str | None, Option(metavar="LIST", help="The steps to watch, as in 0-3,100.")] = None,
    ranks: Annotated[str | None, Option(metavar="LIST", help="The ranks to watch.")] = None,
    include: Annotated[Patterns, Option(metavar="PATTERN", help="Check only these operators or modules.")] = None,
    exclude: Annotated[Patterns, Option(metavar="PATTERN", help="Leave these operators or modules out.")] = None,
    overhead: Annotated[str | None, Option(metavar="SHARE", help="The time that auto may add.  [default: 2%]")] = None,
    step_bytes: Annotated[str | None, Option(metavar="SIZE", help="The most sent for a step.  [default: 1GB]")] = None,
    headers: Headers = None,
    two_way: TwoWay = False,
    config: Config = None,
) -> None:
    """Check a program without editing it, in every Python process that it spawns."""
    from msprobe_lite.session.launching import launch

    arguments = {"server": server, "tls": tls, "out": out, "record": record, "run": name, "sample": sample}
    arguments |= {"steps": steps, "ranks": ranks, "config": str(config) if config else None}
    arguments |= {"role": role, "overhead": overhead, "step_bytes": step_bytes}
    arguments |= {"headers": headers, "two_way": "true" if two_way else None}
    arguments |= {"include": ",".join(include or ()) or None, "exclude": ",".join(exclude or ()) or None}
    raise Exit(launch(command, arguments))


app.command()(sweep)


@app.command()
def ask(
    server: Annotated[str | None, Option(metavar="HOST:PORT", help="The server that the job sends to.")] = None,
    tls: Annotated[str | None, Option(metavar="DIR", help="Holds ca.crt, client.crt and client.key.")] = None,
    name: Annotated[str | None, Option("--run", metavar="NAME", help="[default: every live run]")] = None,
    config: Config = None,
) -> None:
    """Ask a live job to check one of its next steps."""
    from msprobe_lite.session.asking import ask_for_a_step

    print(ask_for_a_step({"server": server, "tls": tls, "run": name, "config": str(config) if config else None}))


@app.command()
def certs(
    folder: Annotated[Path, Argument(metavar="[DIR]")] = Path("certs"),
    cert_names: CertNames = None,
    issue: Annotated[
        Patterns, Option(metavar="NAME", help="A key pair for a further client, or a revoked one.")
    ] = None,
    revoke: Annotated[Patterns, Option(metavar="NAME", help="client, server, or the name of a further client.")] = None,
) -> None:
    """Make a CA and both key pairs in DIR (certs by default), add names to the server's, or issue and revoke."""
    from msprobe_lite.cli.certs import change_certificates, instructions, prepare_certificates

    change_certificates(folder, revoke or (), issue or ())
    if cert_names or not (issue or revoke):
        prepare_certificates(folder, cert_names or ())
        print(instructions(None, ServerOptions.port, folder, cert_names or ()))


@app.command()
def check(
    path: Annotated[Path | None, Argument(metavar="PATH", help="Recordings, or upstream's dumps.")] = None,
    npu: NpuDetails = None,
    gpu: GpuDetails = None,
    out: Out = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="Runs a statistics dump's calls.  [default: npu, else cuda, else cpu]")
    ] = None,
    devices: Devices = None,
    standard: Standard = None,
    headers: Headers = None,
    two_way: TwoWay = False,
    bench_modules: BenchModules = None,
    config: Config = None,
) -> None:
    """Judge recordings and mindstudio-probe's dumps, or join the two-way details of an NPU and a GPU."""
    given = {"out": out, "devices": devices, "standard": standard, "bench_modules": bench_modules or None}
    given |= {"headers": headers, "two_way": "true" if two_way else None}
    if npu or gpu or not path:
        raise Exit(join(path, npu, gpu, given | {"device": device}, config))
    from msprobe_lite.cli.checking import check_path

    raise Exit(check_path(path, device, options_with_notes(given, config)))


app.command()(report)
app.command()(repro)
app.command()(diff)

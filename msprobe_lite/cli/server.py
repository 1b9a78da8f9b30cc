"""`msprobe-server`."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import Option

from msprobe_lite.cli.running import new_app, run_app, show_version
from msprobe_lite.config.errors import require_writable
from msprobe_lite.config.options import ServerOptions, server_options
from msprobe_lite.session.announcing import say
from msprobe_lite.util.text import halfwidth

app = new_app()

Out = Annotated[str | None, Option(metavar="DIR", help="Where the reports go.  [default: msprobe_reports]")]
Devices = Annotated[str | None, Option(metavar="LIST", help="cpu, or as in cuda:0,cuda:1.  [default: every GPU]")]
Config = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of options, or upstream's config.json.")]
Headers = Annotated[str | None, Option(metavar="zh|en", help="The language of the CSVs' columns.  [default: zh]")]
TwoWay = Annotated[bool, Option("--two-way", help="Also write upstream's accuracy_checking_*.csv.")]
Standard = Annotated[
    str | None, Option(metavar="bound|msprobe", help="msprobe lets upstream's standards decide.  [default: bound]")
]
CertNames = Annotated[
    list[str] | None,
    Option("--cert-name", metavar="NAME", help="A further name or address for the certificate. May be repeated."),
]
BenchModules = Annotated[
    list[str] | None,
    Option("--bench-module", metavar="NAME", help="A module or .py file with your own references. May be repeated."),
]
Version = Annotated[bool, Option("--version", callback=show_version, is_eager=True, help="Show the version and exit.")]


def _number(text: str) -> int:
    return int(halfwidth(text))


def options_with_notes(given: Mapping[str, object], config: Path | None) -> ServerOptions:
    options = server_options(given, config)
    say(options.notes)
    return options


@app.command()
def serve(
    port: Annotated[
        int | None, Option(parser=_number, metavar="N", help="0 takes any free port.  [default: 8000]")
    ] = None,
    tls: Annotated[str | None, Option(metavar="DIR", help="The certificates; made if DIR is missing or empty.")] = None,
    out: Out = None,
    host: Annotated[
        str | None, Option(metavar="ADDR", help="The address to listen on.  [default: all with --tls, else loopback]")
    ] = None,
    devices: Devices = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Judge on the GPUs of this Ray cluster.")] = None,
    standard: Standard = None,
    headers: Headers = None,
    two_way: TwoWay = False,
    bench_modules: BenchModules = None,
    cert_names: CertNames = None,
    evidence_bytes: Annotated[
        str | None, Option(metavar="SIZE", help="How much of its wrong calls a run may keep.  [default: 2GB]")
    ] = None,
    metrics_port: Annotated[
        int | None, Option(parser=_number, metavar="N", help="Serve /metrics and /health on this port.")
    ] = None,
    metrics_host: Annotated[str | None, Option(metavar="ADDR", help="Their address.  [default: 127.0.0.1]")] = None,
    insecure: Annotated[bool, Option("--insecure", help="Listen beyond loopback without TLS.")] = False,
    anonymous_clients: Annotated[
        bool, Option("--anonymous-clients", help="Over TLS, admit mindstudio-probe 1.0.3 without a certificate.")
    ] = False,
    nfs: Annotated[
        str | None, Option(metavar="DIR", help="Also take the calls of mindstudio-probe's nfs_path.")
    ] = None,
    config: Config = None,
    _version: Version = False,
) -> None:
    """Recompute and judge the operator calls that training jobs send. SIGTERM and Ctrl-C finish the queue first."""
    given = {"port": port, "tls": tls, "out": out, "host": host, "devices": devices, "standard": standard}
    given |= {"evidence_bytes": evidence_bytes, "metrics_port": metrics_port, "metrics_host": metrics_host}
    optional = {"ray": ray, "bench_modules": bench_modules, "cert_names": cert_names, "insecure": insecure}
    optional |= {"headers": headers, "two_way": two_way, "anonymous_clients": anonymous_clients, "nfs": nfs}
    _serve(options_with_notes(given | {key: value or None for key, value in optional.items()}, config))


def _serve(options: ServerOptions) -> None:
    from msprobe_lite.cli.certs import instructions, prepare_certificates, shown
    from msprobe_lite.service.devices import worker_devices
    from msprobe_lite.service.display import Display
    from msprobe_lite.service.serving import Server, listener_for
    from msprobe_lite.transport.dialing import Address
    from msprobe_lite.transport.server import bind
    from msprobe_lite.transport.server_tls import MutualTLS

    # Whatever can be wrong is found before the workers take their seconds to start.
    listener = listener_for(options)
    flags = ("--metrics-host", "--metrics-port")
    metrics = None if options.metrics_port is None else bind(options.metrics_host, options.metrics_port, *flags)
    metrics_address = Address(*metrics.getsockname()[:2]) if metrics else None
    require_writable(options.out, "--out")
    if options.nfs:
        require_writable(options.nfs, "--nfs")
    # mindstudio-probe 1.0.3's folder has a key pair and no CA.
    is_anonymous = options.tls is not None and options.anonymous_clients
    if options.tls and not (is_anonymous and _lacks_authority(options.tls)):
        prepare_certificates(options.tls, options.cert_names)
    tls = MutualTLS(options.tls, is_anonymous) if options.tls else None
    bound, devices = listener.getsockname()[0], worker_devices(options.devices, options.ray)
    server = Server(listener, tls, options.out, devices, options.policy, evidence_bytes=options.evidence_bytes)
    if metrics:
        server.serve_metrics(metrics)
    if options.nfs:
        server.collect_from(options.nfs)
    display = Display(server.desk, with_times=True)

    def announce() -> None:
        where = "every interface" if bound in ("::", "0.0.0.0") else bound
        workers = ", ".join(f"{count} x {name}" if count > 1 else name for name, count in Counter(devices).items())
        kind = "with" if is_anonymous else "with mutual" if tls else "without"
        print(f"listening on port {server.port} of {where}, {kind} TLS")
        if is_anonymous:
            print("Anyone who reaches this port may send calls, as mindstudio-probe 1.0.3")
        if options.nfs:
            print(f"Taking the calls that mindstudio-probe leaves in {shown(options.nfs)}")
        print(f"Judging on {workers}; reports go to {shown(options.out)}")
        if metrics_address:
            print(f"Metrics are at http://{metrics_address}/metrics, and the health check at /health")
        print(instructions(options.host or bound, server.port, options.tls, options.cert_names), flush=True)

    server.serve(announce)
    display.clear()


def _lacks_authority(folder: Path) -> bool:
    return (folder / "server.crt").exists() and not (folder / "ca.crt").exists()


def main() -> None:
    run_app(app, "msprobe-server")


if __name__ == "__main__":
    main()

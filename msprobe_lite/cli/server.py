"""Defines the program `msprobe-server`, and prints how to use it once it listens."""

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

from msprobe_lite.cli.app import Version, new_app, run_app
from msprobe_lite.cli.certs import ALL_INTERFACES, attach_instructions, display_path, prepare_certificates
from msprobe_lite.cli.flags import Flags, load_server_options, option_flags
from msprobe_lite.config.options import ServerOptions

if TYPE_CHECKING:
    from msprobe_lite.service.standalone import ServerInfo

app = new_app()


@app.command()
@option_flags("flags", ServerOptions)
def serve(*, flags: Flags, _version: Version = False) -> None:
    """Recompute and check the operator calls that training jobs send.

    After SIGTERM or Ctrl-C, it checks the calls that are still waiting, and then exits.

    Example: msprobe-server --port 8000 --tls certs/
    """
    options = load_server_options(flags)

    from msprobe_lite.service.standalone import run_server

    run_server(options, prepare_certificates, partial(_print_banner, options))


def _print_banner(options: ServerOptions, info: "ServerInfo") -> None:
    host, port = info.address.host, info.address.port
    is_anonymous = options.tls is not None and options.anonymous_clients
    tls = "with TLS" if is_anonymous else "with mutual TLS" if options.tls else "without TLS"
    print(f"listening on port {port} of {'every interface' if host in ALL_INTERFACES else host}, {tls}")
    if is_anonymous:
        print("Anyone who reaches this port may send calls, as mindstudio-probe 1.0.3")
    if options.nfs:
        print(f"Reading the calls that mindstudio-probe leaves in {display_path(options.nfs)}")
    workers = ", ".join(f"{count} x {name}" if count > 1 else name for name, count in Counter(info.devices).items())
    print(f"Checking on {workers}; reports go to {display_path(options.out)}")
    if info.metrics_address:
        print(f"Metrics are at http://{info.metrics_address}/metrics, and the health check at /health")
    print(attach_instructions(options.host or host, port, options.tls, options.cert_names), flush=True)


def main() -> None:
    """Run `msprobe-server`."""
    run_app(app, "msprobe-server")


if __name__ == "__main__":
    main()

"""Shows the product at work: trains a small network through a real TLS server, healthy and with one faulty kernel."""

import contextlib
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from msprobe_lite.cli.app import EXIT_INCOMPLETE
from msprobe_lite.errors import MsprobeError, require_writable
from msprobe_lite.records.summary import Summary

_FAULTY_OPERATOR = "Aten.hardswish_backward"
_STEPS = 5


def run_demo(out: Path | None) -> int:
    """Run both trainings with reports in `out`, and return 0 if exactly the faulty kernel was found."""
    out = out or Path(tempfile.mkdtemp(prefix="msprobe-demo-"))
    require_writable(out, "--out")
    with tempfile.TemporaryDirectory() as certs, _server(out, certs) as address:
        from msprobe_lite.testing import inject

        device = _simulated_device()
        print(f"msprobe-server is listening on {address}, with mutual TLS.\n\n1. A healthy device", flush=True)
        healthy = _train(device, address, certs)
        print("\n2. A device whose hardswish_backward is wrong where its input is exactly 3", flush=True)
        with inject("F01"):
            faulty = _train(device, address, certs)
    if healthy.ok and faulty.wrong_operators == [_FAULTY_OPERATOR]:
        print(f"\nAs expected: the first run is clean, and in the second only {_FAULTY_OPERATOR} is wrong.")
        return 0
    print(f"\nThe demo failed: the first run should be clean, and in the second only {_FAULTY_OPERATOR} wrong.")
    return 1 if healthy.errors or faulty.errors else EXIT_INCOMPLETE


def _simulated_device() -> str:
    """Return the name of the simulated NPU, or of the CPU where no NPU can be simulated, and say which it is."""
    from msprobe_lite.testing import simulate_npu

    try:
        device = simulate_npu()
    except RuntimeError as error:
        print(f"The device is simulated by this machine's plain CPU, because {error}.")
        return "cpu"
    print("The device is a simulated NPU: this machine's CPU runs its kernels, and also checks them.")
    return str(device)


@contextlib.contextmanager
def _server(out: Path, certs: str) -> Iterator[str]:
    """Run `msprobe-server` on a free loopback port, and yield its address."""
    options = ["--host", "127.0.0.1", "--port", "0", "--devices", "cpu", "--tls", certs, "--out", str(out)]
    command = [sys.executable, "-m", "msprobe_lite.cli.server", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        try:
            import torch  # noqa: F401 (it loads while the server starts)

            ports = (match[1] for line in server.stdout if (match := re.match(r"listening on port (\d+)", line)))
            if (port := next(ports, None)) is None:
                raise MsprobeError("the demo's server did not start; the line above says why")
            threading.Thread(target=server.stdout.read, daemon=True).start()  # a full pipe would block the server
            yield f"127.0.0.1:{port}"
        finally:
            server.terminate()
            server.wait()


def _train(device: str, address: str, certs: str) -> Summary:
    from msprobe_lite.config.options import AttachOptions
    from msprobe_lite.session.attachment import Attachment
    from msprobe_lite.session.session import Session
    from msprobe_lite.testing.stripes import StripeNet, train

    model = StripeNet().to(device)
    # Not through `attach`, so that the user's MSPROBE_* variables have no effect. The table goes to stdout too.
    options = AttachOptions(server=address, tls=Path(certs), sample="all")
    with contextlib.redirect_stderr(sys.stdout), Session(Attachment([model], options)) as session:
        losses = train(model, _STEPS)
        print(f"trained {_STEPS} steps; the loss went from {losses[0]:.3f} to {losses[-1]:.3f}", flush=True)
    return session.summary

"""Trains a small network twice through a real TLS server: healthy, and with a fault in one kernel."""

import contextlib
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from msprobe_lite.config.errors import MsprobeError, require_writable
from msprobe_lite.records.summary import Summary

_CULPRIT = "Aten.hardswish_backward"
_STEPS = 5


def run_demo(out: Path | None) -> int:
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
    if healthy.ok and faulty.wrong_operators == [_CULPRIT]:
        print(f"\nAs it should be: the first run is clean, and the second is blamed on {_CULPRIT} alone.")
        return 0
    print(f"\nThe demo failed: the first run should be clean, and the second blamed on {_CULPRIT} alone.")
    return 1 if healthy.errors or faulty.errors else 2


def _simulated_device() -> str:
    from msprobe_lite.testing import simulate_npu

    try:
        device = simulate_npu()
    except RuntimeError as obstacle:
        print(f"The device is simulated by this machine's plain CPU, because {obstacle}.")
        return "cpu"
    print("The device is a simulated NPU: this machine's CPU stands in for it, and for the GPU that judges it.")
    return str(device)


@contextlib.contextmanager
def _server(out: Path, certs: str) -> Iterator[str]:
    options = ["--host", "127.0.0.1", "--port", "0", "--devices", "cpu", "--tls", certs, "--out", str(out)]
    command = [sys.executable, "-m", "msprobe_lite.cli.server", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        try:
            import torch  # noqa: F401 (it loads while the server starts)

            ports = (match[1] for line in server.stdout if (match := re.match(r"listening on port (\d+)", line)))
            if (port := next(ports, None)) is None:
                raise MsprobeError("the demo's server did not start; the line above says why")
            drain = threading.Thread(target=server.stdout.read, daemon=True)
            drain.start()
            yield f"127.0.0.1:{port}"
        finally:
            server.terminate()
            server.wait()


def _train(device: str, address: str, certs: str) -> Summary:
    from msprobe_lite.config.options import AttachOptions
    from msprobe_lite.session.session import Session
    from msprobe_lite.testing.stripes import StripeNet, train

    model = StripeNet().to(device)
    # Not through `attach`, so that the user's MSPROBE_* variables have no say. The table belongs in our own output.
    options = AttachOptions(server=address, tls=Path(certs), sample="all")
    with contextlib.redirect_stderr(sys.stdout), Session([model], options) as session:
        losses = train(model, _STEPS)
        print(f"trained {_STEPS} steps; the loss went from {losses[0]:.3f} to {losses[-1]:.3f}", flush=True)
    return session.summary

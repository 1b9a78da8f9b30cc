"""Shows the product at work with its default options: on a healthy run, and on three runs with one mistake each."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from msprobe_lite.cli.app import EXIT_INCOMPLETE
from msprobe_lite.config.options import AttachOptions, env_var_name
from msprobe_lite.config.schema import option_fields
from msprobe_lite.errors import MsprobeError, require_writable
from msprobe_lite.records.summary import Summary
from msprobe_lite.report.aggregate import aggregate_run
from msprobe_lite.report.store.discovery import find_store
from msprobe_lite.util import progress

if TYPE_CHECKING:
    from torch import nn

_STEPS = 5
_PORT = "msprobe_lite.testing.mistakes"
# For each part, the wrong operators that it must find.
_EXPECTED: tuple[list[str], ...] = ([], ["Aten.hardswish_backward"], ["Compiled.Classifier"], ["Diagnosis.backward"])


def run_demo(out: Path | None) -> int:
    """Run the four parts with reports in `out`, and return 0 if each has found exactly its own mistake."""
    out = (out or Path(tempfile.mkdtemp(prefix="msprobe-demo-"))).absolute()
    require_writable(out, "--out")
    for option in option_fields(AttachOptions):  # the user's settings must not reach the demo's processes
        os.environ.pop(env_var_name(option), None)
    # The tensors are tiny, and several processes that each have a thread on every core would slow each other down.
    os.environ["OMP_NUM_THREADS"] = "1"
    # The diagnosis starts five processes, so it runs in the background from the beginning.
    diagnose = [
        "msprobe_lite",
        "diagnose",
        "--quiet",
        "--out",
        str(out / "diagnosis"),
        "--",
        sys.executable,
        "-m",
        _PORT,
    ]
    with contextlib.redirect_stderr(sys.stdout), _background(diagnose) as diagnosis:
        with tempfile.TemporaryDirectory() as certs, _server(out, certs) as address:
            device = _simulated_device()
            print(f"msprobe-server is listening on {address}, with mutual TLS.")
            summaries = [*_check_kernels(device, AttachOptions(server=address, tls=Path(certs)))]
        summaries += [_check_compiled_graph(device, out / "compiled"), _finish_diagnosis(diagnosis, out / "diagnosis")]
    if not summaries[0].ok or tuple(summary.wrong_operators for summary in summaries) != _EXPECTED:
        found = "; ".join(", ".join(summary.wrong_operators) or summary.outcome for summary in summaries)
        print(f"\nThe demo failed: the first run should be clean, and each other have one finding. They have: {found}")
        return 1 if any(summary.errors for summary in summaries) else EXIT_INCOMPLETE
    folder = shlex.quote(str(out))
    simulate = " --simulate" * (device != "cpu")
    print(
        "\nAs expected: the first run is clean, and each of the three mistakes was found. Try next:",
        f"  msprobe-lite view {folder}",
        f"  msprobe-lite repro {folder} hardswish_backward --shrink{simulate} --fault F01",
        "  msprobe-lite run -- python YOUR_SCRIPT.py",
        sep="\n",
    )
    return 0


def _check_kernels(device: str, options: AttachOptions) -> Iterator[Summary]:
    from msprobe_lite.testing import inject
    from msprobe_lite.testing.stripes import StripeNet, train

    _print_heading("1. A healthy device")
    yield _train(StripeNet().to(device), train, options)
    _print_heading("2. A wrong kernel: hardswish_backward is wrong where its input is exactly 3")
    with inject("F01"):
        summary = _train(StripeNet().to(device), train, options)
    yield summary


def _check_compiled_graph(device: str, out: Path) -> Summary:
    import torch

    from msprobe_lite.testing.mistakes import Classifier, gelu_as_silu, train

    _print_heading("3. A wrong compiled graph: the backend of torch.compile turns gelu into silu")
    model = Classifier(torch.nn.GELU()).to(device)
    model.compile(backend=gelu_as_silu)
    return _train(model, train, AttachOptions(out=out))


def _finish_diagnosis(output: IO[str], out: Path) -> Summary:
    _print_heading("4. A diagnosis: every kernel is right, but a hand-written backward lacks a term")
    print(f"$ msprobe-lite diagnose -- python -m {_PORT}", flush=True)
    with progress.activity("waiting for the diagnosis"):
        for line in output:
            with progress.hidden():
                print(line, end="", flush=True)
    return aggregate_run(find_store(out)).summary


def _print_heading(text: str) -> None:
    print(f"\n{text}", flush=True)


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
def _background(arguments: list[str]) -> Iterator[IO[str]]:
    """Run `python -m` with these arguments until the block ends, and yield all that it prints."""
    command = [sys.executable, "-m", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout is not None
        try:
            yield process.stdout
        finally:
            process.terminate()
            process.wait()


@contextlib.contextmanager
def _server(out: Path, certs: str) -> Iterator[str]:
    """Run `msprobe-server` on a free loopback port, and yield its address."""
    options = ["--host", "127.0.0.1", "--port", "0", "--devices", "cpu", "--tls", certs, "--out", str(out), "--quiet"]
    with _background(["msprobe_lite.cli.server", *options]) as output:
        with progress.activity("loading torch, and starting a server"):
            import torch  # noqa: F401 (it loads while the server starts)

            line = ""
            for line in output:
                if listening := re.match(r"listening on port (\d+)", line):
                    break
            else:
                raise MsprobeError(f"the demo's server did not start: {line.strip()}")
        threading.Thread(target=output.read, daemon=True).start()  # a full pipe would block the server
        yield f"127.0.0.1:{listening[1]}"


def _train(model: "nn.Module", train: Callable[["nn.Module", int], list[float]], options: AttachOptions) -> Summary:
    from msprobe_lite.session.attachment import Attachment
    from msprobe_lite.session.session import Session

    with Session(Attachment([model], options)) as session:
        with progress.activity("training"):
            losses = train(model, _STEPS)
        print(f"trained {_STEPS} steps; the loss went from {losses[0]:.3f} to {losses[-1]:.3f}", flush=True)
    return session.summary

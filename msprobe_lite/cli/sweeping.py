"""`msprobe-lite sweep`: its flags."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from msprobe_lite.cli.server import Config, Headers, Out, TwoWay
from msprobe_lite.config import sweeps, values
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.config.file import Readers, read_settings
from msprobe_lite.config.options import as_flag, attach_options
from msprobe_lite.session.announcing import say
from msprobe_lite.util.text import halfwidth, split_list

Words = list[str] | None
Simulate = Annotated[bool, Option("--simulate", help="Simulate an NPU on this machine's CPU.")]
Fault = Annotated[str | None, Option(metavar="KEY", help="Give the device a known fault, as in F01.")]
Library = Annotated[str | None, Option(metavar="MODULE:NAME", help="A context that overrides kernels.")]

_READERS: Readers = {"dtype": sweeps.dtypes, "shape": sweeps.shapes, "memory": values.quota}


def launch_without_task_queue() -> None:
    """Has an NPU raise a kernel's refusal in the call itself. From its task queue, one would end the process's work."""
    os.environ["TASK_QUEUE_ENABLE"] = "0"


def _sources(op: str) -> list[Any]:
    return [*sweeps.load_sweeps(Path(op))] if op.endswith(".toml") else split_list(halfwidth(op))


def sweep(
    ops: Annotated[Words, Argument(metavar="OP...", help="Operators, as in mul, or TOML files of sweeps.")] = None,
    device: Annotated[str | None, Option(metavar="NAME", help="The device under test: npu, cuda:1, cpu.")] = None,
    recording: Annotated[Path | None, Option("--from", metavar="PATH", help="Try this recording's signatures.")] = None,
    dtype: Annotated[Words, Option(metavar="LIST", help="As in bf16, or fp32+bf16 for mixed operands.")] = None,
    shape: Annotated[Words, Option(metavar="LIST", help="As in 17x33,4096x4096.")] = None,
    function: Annotated[str | None, Option(metavar="MODULE:NAME", help="Try this in the operator's place.")] = None,
    library: Library = None,
    time: Annotated[bool, Option("--time", help="Time what is right, beside a baseline.")] = False,
    baseline_device: Annotated[
        str | None, Option(metavar="NAME", help="[default: --device with --function or --library, else cpu]")
    ] = None,
    baseline_function: Annotated[str | None, Option(metavar="MODULE:NAME", help="[default: the operator]")] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="The most for a case.  [default: half of free]")] = None,
    simulate: Simulate = False,
    fault: Fault = None,
    server: Annotated[str | None, Option(metavar="HOST:PORT", help="[default: start one on this machine]")] = None,
    tls: Annotated[str | None, Option(metavar="DIR", help="Holds ca.crt, client.crt and client.key.")] = None,
    out: Out = None,
    headers: Headers = None,
    two_way: TwoWay = False,
    config: Config = None,
) -> None:
    """Try operators without a model: forward and backward, over dtypes, shapes, layouts and special values."""
    rules = {
        "name an operator or a TOML file, as in: msprobe-lite sweep mul --device npu": not (ops or recording),
        "name the device under test with --device, or give --simulate": not (device or simulate),
        "a recording has its own shapes; leave out --shape or --from": recording and shape,
        "a baseline is only timed; add --time": (baseline_device or baseline_function) and not time,
    }
    if broken := next((message for message, is_broken in rules.items() if is_broken), None):
        raise MsprobeError(broken)
    given = {"dtype": ",".join(dtype or ()) or None, "shape": ",".join(shape or ()) or None, "memory": memory}
    settings = read_settings(given, _READERS, as_flag, Path.cwd())
    link = {"server": server, "tls": tls, "out": out, "config": config}
    options = attach_options(link | {"headers": headers, "two_way": two_way or None}, as_flag)
    say(options.notes)
    sources = [each for op in ops or () for each in _sources(op)]
    if not time:  # the queue is a part of what is timed
        launch_without_task_queue()

    from msprobe_lite.cli.sweep_run import Request, run_sweep

    request = Request(
        sources=sources,
        recording=recording,
        dtypes=settings.get("dtype", ()),
        shapes=settings.get("shape", ()),
        memory=settings.get("memory"),
        device=device or "npu",
        function=function,
        library=library,
        simulate=simulate,
        fault=fault and halfwidth(fault),
        time=time,
        baseline_device=baseline_device,
        baseline_function=baseline_function,
    )
    raise Exit(run_sweep(request, options))

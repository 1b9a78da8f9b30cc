"""Runs one part of the self-test in a process that may crash. It says what it will do before it does it.

The request comes on stdin. The messages go to the file descriptor that the first argument names, one to a line, since
drivers print to stdout.
"""

import contextlib
import ctypes
import os
import resource
import signal
import sys
import warnings
from collections.abc import Iterator

import msgspec

from msprobe_lite.errors import MsprobeError
from msprobe_lite.operators.patterns import any_match
from msprobe_lite.operators.resolve import resolve_library
from msprobe_lite.selftest.device import DeviceFailure, choose_device, describe_environment
from msprobe_lite.selftest.features import FEATURES, try_feature
from msprobe_lite.selftest.kernels import operator_names, try_operator
from msprobe_lite.selftest.messages import CannotStart, DeviceFailed, Finished, Message, Part, Ready, Request
from msprobe_lite.testing.injection import simulated_device

_PR_SET_PDEATHSIG = 1


def run_request(request: Request) -> Iterator[Message]:
    """Run the features or operators that no earlier worker has finished, and yield the messages about them."""
    try:
        names = _select(request.patterns)
        faulty_kernels = simulated_device(request.simulate, request.fault)
        device = choose_device(request.device)
        library = resolve_library(request.library) if request.library else contextlib.nullcontext
    except (MsprobeError, RuntimeError, ValueError) as error:
        yield CannotStart(str(error))
        return
    yield Ready(describe_environment(device), names)
    run = try_feature if request.part is Part.FEATURES else try_operator
    try:
        with faulty_kernels, library():
            for name in names[request.part]:
                if name not in request.finished:
                    yield from run(name, device)
                    yield Finished(name)
    except DeviceFailure as failure:
        yield DeviceFailed(str(failure))


def _select(patterns: tuple[str, ...]) -> dict[Part, list[str]]:
    for pattern in patterns:
        if not any_match(FEATURES, [pattern]) and not operator_names((pattern,)):
            raise MsprobeError(
                f"{pattern!r} matches no operator that has samples, and none of {', '.join(FEATURES)}; "
                "write it as in npu_swiglu or 'npu::*'"
            )
    features = [name for name in FEATURES if not patterns or any_match([name], patterns)]
    return {Part.FEATURES: features, Part.OPERATORS: operator_names(patterns)}


def main() -> None:
    """Run the request, and end the process without unloading the driver, which may hang after a failure."""
    if sys.platform == "linux":  # a kernel that hangs must not keep the device once the supervisor is gone
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump of a process with a device takes gigabytes
    warnings.simplefilter("ignore")
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    with open(descriptor, "wb") as pipe:
        for message in run_request(msgspec.json.decode(sys.stdin.buffer.read(), type=Request)):
            pipe.write(msgspec.json.encode(message) + b"\n")
            pipe.flush()
    os._exit(0)


if __name__ == "__main__":
    main()

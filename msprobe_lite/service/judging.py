"""The function that the workers run."""

import contextlib
import os
import resource
import sys
import warnings
from pathlib import Path

import psutil

from msprobe_lite.dispatch.worker import Judge
from msprobe_lite.records.body import FormatError, Kind, read_header, read_prefix
from msprobe_lite.records.bounds import clipped
from msprobe_lite.records.joined import decode_joined
from msprobe_lite.records.origin import Heading, Origin
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import OutputResult, Result, SkipCause, Status
from msprobe_lite.upstream.names import is_upstreams

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def new_judge(policy: Policy, device_name: str) -> Judge:
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # torch_npu cannot load without Ascend's drivers
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # page faults are half the cost of a large call on a CPU

    warnings.simplefilter("ignore")  # the user has had them already, from the call itself
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # some go past Python, straight into the server's log
    import torch

    from msprobe_lite.bench_functions.loading import load_references
    from msprobe_lite.compare.checking import check, check_joined
    from msprobe_lite.records.call_codec import decode_call
    from msprobe_lite.upstream.judging import check_api

    if any(not module.endswith(".py") for module in policy.bench_modules):  # as `python -m` would find it
        sys.path.append(os.getcwd())
    load_references(policy.bench_modules)
    device = torch.device(device_name)
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"torch {torch.__version__} sees {torch.cuda.device_count()} GPUs here; check --devices")
        torch.cuda.set_device(device.index or 0)
        torch.zeros(1, device=device)
    # The peer stands for a good device with every shortcut off.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    cap_memory(_host_memory() // 2)

    def judge_joined(body: bytearray) -> Result:
        """With one output for each member. The samples are small, so the CPU judges them."""
        try:
            results = check_joined([decode_call(member) for member in decode_joined(body)], policy)
        except FormatError as error:
            return Result.skipped("", Origin(), f"the server cannot read it: {error}")
        outputs = tuple(map(_as_member, results))
        return Result("", Origin(), Status.PASS, "", outputs, any(each.accepted for each in results))

    def judge(body: bytearray) -> Result:
        if read_prefix(body).kind is Kind.JOINED:
            return judge_joined(body)
        try:
            call = decode_call(body)
        except FormatError as error:
            heading = read_header(body, Heading)
            return Result.skipped(heading.op, heading.origin, f"the server cannot read it: {error}")
        checker = check_api if is_upstreams(call.op) else check
        result = checker(call, device, policy)
        if device.type == "cuda":
            # After a failed assertion in a kernel this raises, which ends the worker; a fresh one takes its place.
            torch.cuda.synchronize()
            if result.skip_cause is SkipCause.TOO_LARGE:  # the host may have more memory than the GPU
                torch.cuda.empty_cache()
                return checker(call, "cpu", policy)
        return result

    return lambda body: clipped(judge(body))


def _as_member(result: Result) -> OutputResult:
    """Return a member's verdict as one output of the joined verdict. For a SKIP, `rule` holds the `SkipCause`."""
    if result.status is Status.SKIP:
        return OutputResult("", Status.SKIP, result.skip_cause.value, result.message)
    return result.outputs[0]


def cap_memory(nbytes: int) -> None:
    """From now on an allocation fails if this process would have grown by more."""
    if sys.platform == "linux":
        # Not the address space, of which CUDA reserves terabytes.
        limits = resource.getrlimit(resource.RLIMIT_DATA)
        cap = min([psutil.Process().memory_info().data + nbytes, *(limit for limit in limits if limit >= 0)])
        resource.setrlimit(resource.RLIMIT_DATA, (cap, limits[1]))


def _host_memory() -> int:
    sizes = [psutil.virtual_memory().total]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(file).read_text()))
    return min(sizes)

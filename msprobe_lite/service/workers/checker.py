"""Checks the calls in a body, inside a worker process. This is where the server meets `compare`."""

import torch

from msprobe_lite.compare.checking import check, check_collective
from msprobe_lite.errors import FormatError, SkipCause
from msprobe_lite.operators.user_references import load_bench_modules
from msprobe_lite.records.call import CallForm
from msprobe_lite.records.call_details import with_call_details
from msprobe_lite.records.codec.batch import decode_batch
from msprobe_lite.records.codec.call import decode_call
from msprobe_lite.records.codec.envelope import BodyKind, read_header, read_prefix
from msprobe_lite.records.codec.limits import truncate_strings
from msprobe_lite.records.metadata import RoutingHeader
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Result
from msprobe_lite.upstream.api.check import check_api


class Checker:
    """Loads the user's references and prepares one device for checking. It changes torch's global settings."""

    def __init__(self, policy: Policy, device_name: str) -> None:
        load_bench_modules(policy.bench_modules)
        self._policy, self._device = policy, torch.device(device_name)
        if self._device.type == "cuda":
            _start_cuda(self._device)
        # The peer stands for a correct device with every precision shortcut turned off.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def check_body(self, body: bytearray) -> tuple[Result, ...]:
        """Return the result of a call, or one for each member of a collective. An exception should end the worker."""
        is_collective = read_prefix(body).kind is BodyKind.BATCH
        results = self._check_collective(decode_batch(body)) if is_collective else [self._check_call(body)]
        return tuple(map(truncate_strings, results))

    def _check_call(self, body: bytearray) -> Result:
        try:
            call = decode_call(body)
        except FormatError as error:
            return _unreadable(body, error)
        check_call = check_api if call.form is CallForm.UPSTREAM else check
        result = check_call(call, self._device, self._policy)
        if self._device.type == "cuda":
            # After a failed assertion in a kernel this raises, so that a new worker replaces this one.
            torch.cuda.synchronize()
            if result.skip_cause is SkipCause.TOO_LARGE:  # the host may have more memory than the GPU
                torch.cuda.empty_cache()
                result = check_call(call, "cpu", self._policy)
        return with_call_details(result, call)

    def _check_collective(self, bodies: list[bytearray]) -> list[Result]:
        """Check the members' samples together. They are small, so the CPU does it."""
        try:
            calls = [decode_call(body) for body in bodies]
        except FormatError as error:
            return [_unreadable(body, error) for body in bodies]
        return list(map(with_call_details, check_collective(calls, self._policy), calls))


def _start_cuda(device: torch.device) -> None:
    """Create the CUDA context now, so that a missing or busy GPU fails the worker's start and not a call."""
    index = device.index or 0
    if index >= torch.cuda.device_count():
        raise ValueError(f"torch {torch.__version__} sees {torch.cuda.device_count()} GPUs here; check --devices")
    torch.cuda.set_device(index)
    torch.zeros(1, device=device)


def _unreadable(body: bytearray, error: FormatError) -> Result:
    header = read_header(body, RoutingHeader)  # the server has read this much already
    return Result.skipped(header.op, header.origin, f"the server cannot read it: {error}")

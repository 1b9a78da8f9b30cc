"""Makes the cases that try an operator's kernel against its reference, on the samples of its definition."""

import contextlib
import importlib
import re
from collections.abc import Generator, Iterator
from functools import cache

import torch

from msprobe_lite.capture import devices
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.errors import MsprobeError
from msprobe_lite.operators.patterns import any_match
from msprobe_lite.operators.registry import defined_specs
from msprobe_lite.operators.spec import OpFlag, OpSpec
from msprobe_lite.records.result import api_name
from msprobe_lite.selftest.capturing import WHOLE, AlwaysSliced, capturing
from msprobe_lite.selftest.device import require_working
from msprobe_lite.selftest.messages import CaseResult, CaseStatus, Started
from msprobe_lite.sweep.cases import Case
from msprobe_lite.sweep.grid import Grid
from msprobe_lite.sweep.inputs.spec_samples import sample_cases
from msprobe_lite.util.text import first_line

# A crash ends an operator's cases, so the dtypes that an NPU's fused kernels most often take come first.
_DTYPES = Grid(((torch.bfloat16,), (torch.float16,), (torch.float32,)))
# By namespace: the module, and the function in it, that registers its operators if it is installed.
_LOADERS = {
    "_C": ("vllm._custom_ops", ""),
    "_C_ascend": ("vllm_ascend.utils", "enable_custom_op"),
    "atb": ("torch_npu.op_plugin.atb._atb_ops", "_register_atb_extensions"),
    "fsdp": ("torch.distributed.fsdp", ""),
    "torchvision": ("torchvision", ""),
    "vllm": ("vllm_ascend.ops", ""),
}
# What torch says when a device, or a build of torch, has no kernel for an operator.
_NO_KERNEL = re.compile(
    r"Could not run '.*' with arguments from|not compiled with|overrideable.* not implemented|to have CPU Backend"
)


def operator_names(patterns: tuple[str, ...]) -> list[str]:
    """Return the names of the definitions with samples that the patterns select. Those of torch come last."""
    specs = {name: spec for name, spec in defined_specs().items() if spec.sample_inputs and not spec.collective}
    spellings = {name: (name, spec.name, spec.short_name, *_report_names(spec)) for name, spec in specs.items()}
    selected = (name for name in specs if not patterns or any_match(spellings[name], patterns))
    return sorted(selected, key=lambda name: (specs[name].is_aten, name))


def _report_names(spec: OpSpec) -> tuple[str, str]:
    dotted = spec.name.replace("::", ".")
    return dotted, api_name(dotted)


def try_operator(name: str, device: torch.device) -> Iterator[Started | CaseResult]:
    """Run each sample in each dtype, and check the call whole. In the first dtype that passes, check slices of it too.

    It yields what it is about to do, and then the result.

    Raises:
        DeviceFailure: The device no longer computes.
    """
    spec = _specs()[name]
    assert spec.sample_inputs is not None
    yield Started(name, is_on_device=False)
    if spec.has(OpFlag.RECURRENT) and spec.is_backward:
        yield CaseResult(CaseStatus.ABSENT, message="it needs its forward kernel's workspace, so `recurrent` tries it")
        return
    _load(name.partition("::")[0])
    try:
        cases = sample_cases({name: spec.sample_inputs}, _DTYPES)
    except MsprobeError:
        yield CaseResult(CaseStatus.ABSENT, message="it is not installed")
        return
    sliced: set[str] = set()
    for case in cases:
        label = f"{case.variant}: {case.dtypes} {case.size}"
        result = yield from _try_case(name, label, case, device, WHOLE)
        if result.status is CaseStatus.PASS and (spec.slicing or spec.late_slicing) and case.variant not in sliced:
            sliced.add(case.variant)
            yield from _try_case(name, f"{label}, sliced", case, device, AlwaysSliced())


def _try_case(
    name: str, label: str, case: Case, device: torch.device, options: CaptureOptions
) -> Generator[Started | CaseResult, None, CaseResult]:
    yield Started(name, label)
    try:
        call = case.bind(case.function, case.make_tensors(device), device)
        with capturing(options) as capture, torch.no_grad():
            call()
        devices.synchronize_stream(device)
    except Exception as error:
        require_working(device, error)
        is_absent = _NO_KERNEL.search(str(error))
        result = CaseResult(CaseStatus.ABSENT if is_absent else CaseStatus.REFUSED, message=first_line(error))
    else:
        require_working(device)
        yield Started(name, label, is_on_device=False)
        result = capture.verdict()
        if not (capture.calls or capture.problems()):
            result = CaseResult(CaseStatus.ABSENT, message="it runs no kernel")
        elif result.status is CaseStatus.WARNING and options is not WHOLE:
            # The whole call has passed. A slice of a few elements has a tighter bound than any real one.
            result = CaseResult(CaseStatus.PASS)
    result.case = label
    yield result
    return result


_specs = cache(defined_specs)


@cache
def _load(namespace: str) -> None:
    if namespace in _LOADERS:
        with contextlib.suppress(Exception):  # its operators are then reported as not installed
            module = importlib.import_module(_LOADERS[namespace][0])
            if function := _LOADERS[namespace][1]:
                getattr(module, function)()

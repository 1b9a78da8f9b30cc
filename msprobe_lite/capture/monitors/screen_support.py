"""Provides the reductions that screen for NaNs and infinities, and decides where they can be trusted."""

import math

import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.snapshot.copy_queue import CopyQueue
from msprobe_lite.capture.snapshot.host_copy import HostCopy, is_freed
from msprobe_lite.capture.stats import CaptureStats
from msprobe_lite.capture.torch_compat.state import plain_torch
from msprobe_lite.operators.slicing.gather import memory_order, without_broadcast
from msprobe_lite.records.call import torch_name

DeviceDtype = tuple[torch.device, torch.dtype]

SCREENED_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
# Long enough to reach a kernel's vector loop.
_SELF_TEST_LENGTH = 4096
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_FOREACH_NORM_HAS_DTYPE = torch.__version__ >= "2.4"
_SATURATION_NOTE = "The device saturates, so it makes no NaN or infinity, and the screens for them were off."
_JIT_PROBLEM = (
    "The gradient check and the NaN screen were off, because jit_compile would compile each of their shapes; "
    "call torch.npu.set_compile_mode(jit_compile=False)."
)


def as_real_dense(tensor: Tensor, *, just_written: bool = False) -> Tensor | None:
    """Return the tensor's values as a real floating-point tensor that a reduction can read, or None if it has none.

    With `just_written`, the tensor is known to have its memory.
    """
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH or tensor.layout is not torch.strided:
        return None
    if tensor.is_nested or not tensor.numel() or tensor._is_zerotensor():
        return None
    if not just_written and (tensor.is_meta or not torch._C._has_storage(tensor) or is_freed(tensor)):
        return None
    if tensor.dtype in SCREENED_DTYPES:
        return tensor
    return torch.view_as_real(tensor) if tensor.is_complex() and not (tensor.is_conj() or tensor.is_neg()) else None


def write_min_max(tensor: Tensor, minimum: Tensor, maximum: Tensor) -> None:
    """Write the tensor's minimum and maximum to two scalar tensors. A NaN makes both NaN."""
    if tensor.is_cpu:  # the CPU's `aminmax` is slower than these two, and older releases refuse 16 bits
        torch.amin(tensor, out=minimum)
        torch.amax(tensor, out=maximum)
    else:  # not `amax`, whose legacy NPU kernel takes an empty list of axes as nothing to reduce
        torch.aminmax(_in_memory_order(tensor), out=(minimum, maximum))


def magnitudes(tensors: list[Tensor]) -> Tensor:
    """Return one number for each tensor, which is finite if the tensor is. They must share a dtype and a device."""
    first = tensors[0]
    if first.device.type != "npu":
        return torch.stack(torch._foreach_norm(tensors, math.inf))
    # Before the Ascend 950, only orders 1 and 2 take one launch for many tensors. But a sum overflows in fp16.
    order = math.inf if first.dtype is torch.float16 else 1
    return torch.stack(torch._foreach_norm([*map(_in_memory_order, tensors)], order))


def two_norms(tensors: list[Tensor]) -> Tensor:
    """Return the 2-norm of each tensor, in fp32 or more where one launch allows it. They share a dtype and a device."""
    first = tensors[0]
    is_npu = first.device.type == "npu"
    tensors = [*map(_in_memory_order, tensors)] if is_npu else tensors
    # The NPU's kernel ignores `dtype`.
    if first.element_size() < 4 and _FOREACH_NORM_HAS_DTYPE and not is_npu:
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32))
    if first.dtype is torch.float16:  # the result could overflow
        return torch.stack([torch.linalg.vector_norm(tensor, dtype=torch.float32) for tensor in tensors])
    return torch.stack(torch._foreach_norm(tensors, 2))


def _in_memory_order(tensor: Tensor) -> Tensor:
    """Return a view that is contiguous if the tensor is dense. An NPU copies any other tensor before it reduces."""
    if tensor.is_contiguous():
        return tensor
    tensor = without_broadcast(tensor)
    return tensor.permute(memory_order(tensor))


class ScreenSupport:
    """Decides on which devices and tensors the screens run, and tells the report where they do not.

    The caller must disable dispatch modes.
    """

    def __init__(self, stats: CaptureStats, copy_queue: CopyQueue) -> None:
        self._stats, self._copy_queue = stats, copy_queue
        self._tested: set[DeviceDtype] = set()
        self._failed: set[DeviceDtype] = set()

    def allows(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Return whether screens may be launched. The first question for a device and dtype starts a self-test."""
        if device.type == "cpu":
            return True
        if devices.saturates(device):  # our own kernels could also set the flag that the loss scaler reads
            self._stats.add_note(_SATURATION_NOTE)
            return False
        if devices.compiles_each_shape(device):
            self._stats.add_problem(_JIT_PROBLEM)
            return False
        if (device, dtype) not in self._tested:
            with plain_torch():
                self._start_self_test(device, dtype)
            self._tested.add((device, dtype))
        return not self.loses_nans(device, dtype)

    def loses_nans(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Return whether the self-test has failed. That is known before the copy of any later screen is read."""
        return (device, dtype) in self._failed

    def reducible(self, tensor: Tensor, *, just_written: bool = False) -> Tensor | None:
        """Return `as_real_dense(tensor)`, or None for a private NPU format, whose kernels are compiled per shape."""
        values = as_real_dense(tensor, just_written=just_written)
        if values is not None and devices.has_private_format(tensor):
            self._stats.add_note("Tensors in a private NPU format were not screened for NaN.")
            return None
        return values

    def _start_self_test(self, device: torch.device, dtype: torch.dtype) -> None:
        """Check, without waiting, that the device's reductions propagate a NaN."""
        sample = torch.ones(_SELF_TEST_LENGTH, dtype=dtype, device=device)
        sample[_SELF_TEST_LENGTH // 3].fill_(math.nan)
        min_max = torch.zeros(2, dtype=dtype, device=device)
        write_min_max(sample, *min_max.unbind())
        min_max_copy = HostCopy(min_max, blocking=False)
        norms_copy = HostCopy(magnitudes([sample, sample]), blocking=False)
        two_norms_copy = HostCopy(two_norms([sample, sample]), blocking=False)

        def read() -> None:
            if not all(map(math.isnan, [min_max_copy.tolist()[1], *norms_copy.tolist(), *two_norms_copy.tolist()])):
                self._failed.add((device, dtype))
                self._stats.add_problem(
                    f"A NaN in {torch_name(dtype)} could not be seen, because `aminmax` or `_foreach_norm` on the "
                    f"{device.type} loses it; report that to the device's vendor."
                )

        self._copy_queue.on_complete([device], read)

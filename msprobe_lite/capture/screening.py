"""What the screens for NaN and infinity share: the reductions that they launch, and where those can be trusted."""

import math

import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.courier import Courier
from msprobe_lite.capture.ledger import Ledger
from msprobe_lite.capture.snapshots import is_freed
from msprobe_lite.capture.staging import Staged
from msprobe_lite.operators.slicing.layouts import memory_order, unexpanded
from msprobe_lite.records.call import short_name

SCREENED = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
# Long enough for a kernel's vector loop.
_TEST_LENGTH = 4096
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_SATURATION = "The device saturates, so it makes no NaN or infinity, and the screens for them were off."
_JIT = (
    "The gradient check and the NaN screen were off, because jit_compile would compile each of their shapes; "
    "call torch.npu.set_compile_mode(jit_compile=False)."
)


def readable(tensor: Tensor, *, just_written: bool = False) -> Tensor | None:
    """Returns the tensor's values as a real tensor that a reduction can read, or None if there is none."""
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH or tensor.layout is not torch.strided:
        return None
    if tensor.is_nested or not tensor.numel() or tensor._is_zerotensor():
        return None
    if not just_written and (tensor.is_meta or not torch._C._has_storage(tensor) or is_freed(tensor)):
        return None
    if tensor.dtype in SCREENED:
        return tensor
    return torch.view_as_real(tensor) if tensor.is_complex() and not (tensor.is_conj() or tensor.is_neg()) else None


def in_memory_order(tensor: Tensor) -> Tensor:
    """Returns a view that is contiguous if the tensor is dense. An NPU copies any other tensor before it reduces."""
    if tensor.is_contiguous():
        return tensor
    tensor = unexpanded(tensor)
    return tensor.permute(memory_order(tensor))


def write_extremes(tensor: Tensor, lowest: Tensor, highest: Tensor) -> None:
    """Writes the tensor's minimum and maximum. A NaN makes both NaN."""
    if tensor.is_cpu:  # the CPU's `aminmax` is slower than these two, and older ones refuse 16 bits
        torch.amin(tensor, out=lowest)
        torch.amax(tensor, out=highest)
    else:  # not `amax`, whose legacy NPU kernel takes an empty list of axes as nothing to reduce
        torch.aminmax(in_memory_order(tensor), out=(lowest, highest))


def magnitudes(tensors: list[Tensor]) -> Tensor:
    """Returns a number for each tensor that is finite if the tensor is. They share a dtype and a device."""
    first = tensors[0]
    if first.device.type != "npu":
        return torch.stack(torch._foreach_norm(tensors, math.inf))
    # Before the Ascend 950 only orders 1 and 2 take one launch for many tensors, but a sum overflows in fp16.
    order = math.inf if first.dtype is torch.float16 else 1
    return torch.stack(torch._foreach_norm([*map(in_memory_order, tensors)], order))


class Screening:
    """Decides where the screens run, and tells the report where they do not. Its caller hides it from modes."""

    def __init__(self, ledger: Ledger, courier: Courier) -> None:
        self._ledger, self._courier = ledger, courier
        self._tested: set[tuple[torch.device, torch.dtype]] = set()
        # The devices and dtypes whose reductions have lost a NaN. Known before any later copy is read.
        self.blind: set[tuple[torch.device, torch.dtype]] = set()

    def allows(self, device: torch.device, dtype: torch.dtype) -> bool:
        if device.type == "cpu":
            return True
        if devices.saturates(device):  # our own kernels could also set the flag that the loss scaler reads
            self._ledger.notes.add(_SATURATION)
            return False
        if devices.compiles_each_shape(device):
            self._ledger.problems.add(_JIT)
            return False
        if (device, dtype) not in self._tested:
            self._test(device, dtype)
            self._tested.add((device, dtype))
        return (device, dtype) not in self.blind

    def values_of(self, tensor: Tensor, *, just_written: bool = False) -> Tensor | None:
        """Like `readable`, but also None for a private format, whose reductions are compiled for each shape."""
        values = readable(tensor, just_written=just_written)
        if values is not None and devices.has_private_format(tensor):
            self._ledger.notes.add("Tensors in a private NPU format were not screened for NaN.")
            return None
        return values

    def _test(self, device: torch.device, dtype: torch.dtype) -> None:
        """Checks, without waiting, that the device's reductions pass a NaN on."""
        sample = torch.ones(_TEST_LENGTH, dtype=dtype, device=device)
        sample[_TEST_LENGTH // 3].fill_(math.nan)
        extremes = torch.zeros(2, dtype=dtype, device=device)
        write_extremes(sample, *extremes.unbind())
        copies = Staged(extremes, waits=False), Staged(magnitudes([sample, sample]), waits=False)

        def read() -> None:
            extremes, sizes = (copy.numbers() for copy in copies)
            if not (math.isnan(extremes[1]) and all(map(math.isnan, sizes))):
                self.blind.add((device, dtype))
                self._ledger.problems.add(
                    f"A NaN in {short_name(dtype)} could not be seen, because `aminmax` or `_foreach_norm` on the "
                    f"{device.type} loses it; report that to the device's maker."
                )

        self._courier.when_copied([device], read)

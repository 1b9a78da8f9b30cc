"""Holds what is the same for all calls of one signature, so that it is worked out only once."""

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.parameter import is_lazy

from msprobe_lite.capture import devices
from msprobe_lite.capture.kernel import Kernel, Kwargs
from msprobe_lite.capture.monitors.nonfinite import ScreenPlan
from msprobe_lite.capture.sampling.sampler import SignatureStats
from msprobe_lite.operators.spec import OpKind
from msprobe_lite.records.tree import tensors_in


class SignatureInfo:
    """The device of a signature's calls, and how they may be run and screened.

    Args:
        kernel: What is called.
        arguments: Those of the first call, by name. They are not kept.
        stats: The sampler's record, which similar signatures may share.
    """

    def __init__(self, kernel: Kernel, arguments: Kwargs, stats: SignatureStats) -> None:
        tensors, target = tensors_in(arguments), arguments.get("device")
        self.stats = stats
        self.device = devices.device_of(tensors, target)
        self.on_host = self.device == devices.CPU
        lacks_data = any(isinstance(tensor, FakeTensor) or is_lazy(tensor) for tensor in tensors)
        self.has_data = self.device.type != "meta" and not lacks_data
        # None for a device that has no graphs.
        self.is_capturing_graph = devices.graph_capture_query(self.device) if self.has_data else None
        # A copy between the host and the device may be unfinished when it returns.
        touches_host = devices.CPU in (*(tensor.device for tensor in tensors), target)
        self.is_transfer = kernel.spec.kind is OpKind.CAST and touches_host and not self.on_host
        self.can_call_directly = kernel.can_call_directly and self.has_data and all(map(_is_dense_and_real, tensors))
        self.screen_plan = ScreenPlan(
            kernel, stats, arguments, self.device, has_data=self.has_data, is_transfer=self.is_transfer
        )


def _is_dense_and_real(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_complex()

"""Decides whether a call runs on the device under test."""

import torch
from torch import nn

from msprobe_lite.capture import devices
from msprobe_lite.capture.context.modules import ModuleStack
from msprobe_lite.capture.signature_info import SignatureInfo
from msprobe_lite.capture.stats import PassedOver
from msprobe_lite.capture.torch_compat.state import in_fake_mode
from msprobe_lite.records.metadata import Phase


class DeviceFilter:
    """Admits the calls on an accelerator, or those on the CPU in a process that uses no accelerator."""

    def __init__(self, modules: ModuleStack) -> None:
        self._modules = modules
        self._uses_accelerator = self._trains_on_cpu = False

    def note_model(self, model: nn.Module) -> None:
        """Leave out the calls on the CPU if the model has a parameter on an accelerator."""
        self._uses_accelerator |= any(parameter.device.type not in ("cpu", "meta") for parameter in model.parameters())

    def reason_to_pass_over(self, info: SignatureInfo, phase: Phase) -> PassedOver | None:
        """Return why a call that is about to run needs no check, or None if it needs one."""
        if not info.has_data or in_fake_mode():
            return PassedOver.NO_DATA
        if not info.on_host:
            self._uses_accelerator = True
            is_capturing = info.is_capturing_graph is not None and info.is_capturing_graph()
            return PassedOver.GRAPH_CAPTURE if is_capturing else None
        self._trains_on_cpu = self._trains_on_cpu or phase != "forward" or self._modules.current is not None
        return None if self._admits_cpu(self._trains_on_cpu) else PassedOver.ON_HOST

    def admits(self, device: torch.device, is_training: bool) -> bool:
        """Return whether a call on this device would be checked.

        Args:
            device: The device that runs the call.
            is_training: The call belongs to a model or to a backward pass.
        """
        return device.type != "cpu" or self._admits_cpu(is_training or self._trains_on_cpu)

    def _admits_cpu(self, is_training: bool) -> bool:
        # Where there is an accelerator, a process builds its model on the CPU first. That is not the run to check.
        return not self._uses_accelerator and (is_training or not devices.accelerator_may_be_present())

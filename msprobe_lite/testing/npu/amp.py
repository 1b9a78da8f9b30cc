"""Simulates `torch.npu.amp.GradScaler`."""

from typing import Any

import torch


class GradScaler(torch.amp.GradScaler):
    """Scales the loss like torch_npu's scaler, which updates the scale in Python without `_amp_update_scale_`."""

    def __init__(self, init_scale: float = 2.0**16, **options: Any) -> None:
        super().__init__("npu", init_scale, **options)

    def unscale_(self, optimizer: Any) -> None:
        """Divide the gradients by the scale, in fp32, because the device has no fp64."""
        scale, _ = self._check_scale_growth_tracker("unscale_")
        state = self._per_optimizer_states[id(optimizer)]
        state["found_inf_per_device"] = self._unscale_grads_(optimizer, 1 / scale, torch.zeros_like(scale), False)
        state["stage"] = torch.amp.grad_scaler.OptState.UNSCALED

    def update(self, new_scale: Any = None) -> None:
        """Lower the scale after an overflow, or raise it after enough steps without one."""
        scale, clean_steps = self._check_scale_growth_tracker("update")
        states = self._per_optimizer_states.values()
        if new_scale is not None:
            scale.fill_(new_scale)
        elif any(flag.item() for state in states for flag in state["found_inf_per_device"].values()):
            scale.mul_(self._backoff_factor)
            clean_steps.zero_()
        elif clean_steps.add_(1).item() == self._growth_interval:
            self._scale = scale * self._growth_factor
            clean_steps.zero_()
        self._per_optimizer_states.clear()

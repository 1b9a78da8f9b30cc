"""A right kernel given arguments that its caller can hardly have meant."""

from collections.abc import Callable
from typing import Any

from msprobe_lite.records.call import Call, Snapshot

Arguments = dict[str, Any]
_ATTENTION = ("npu.npu_fusion_attention.", "npu.npu_fusion_attention_v", "npu.npu_fused_infer_attention_score")


def _first(arguments: Arguments, *names: str) -> Any:
    return next((arguments[name] for name in names if name in arguments), None)


def _scale_left_out(arguments: Arguments) -> str:
    if _first(arguments, "scale", "softmax_scale") not in (None, 1):
        return ""
    return "its scale is 1, the default, where torch's attention defaults to 1/sqrt(head size)"


def _mode_without_mask(arguments: Arguments) -> str:
    causal = arguments.get("sparse_mode") or _first(arguments, "next_tockens", "next_tokens") == 0
    if not causal or arguments.get("atten_mask") is not None or "head_num" not in arguments:
        return ""
    return "it hides nothing: `sparse_mode` and `next_tockens` have no effect without `atten_mask`"


def _mask_inverted(arguments: Arguments) -> str:
    mask = arguments.get("atten_mask")
    if not isinstance(mask, Snapshot) or len(mask.shape) < 2 or not mask.shape[-1] == mask.shape[-2] > 1:
        return ""
    hidden = mask.tensor() != 0
    if not hidden.diagonal(0, -2, -1).all() or hidden.all():
        return ""
    return "`atten_mask` hides each token from itself: True hides here, where in torch's attention it shows"


_TRAPS: tuple[Callable[[Arguments], str], ...] = (_mask_inverted, _mode_without_mask, _scale_left_out)


def trap_in(call: Call) -> str:
    found = filter(None, (trap(call.arguments) for trap in _TRAPS)) if call.op.startswith(_ATTENTION) else ()
    return "; ".join(found)

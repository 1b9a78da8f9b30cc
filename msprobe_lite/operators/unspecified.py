"""Outputs that each backend fills as it likes."""

from collections.abc import Callable
from typing import Any

from msprobe_lite.operators.names import family

Arguments = dict[str, Any]
_NO_REDUCTION = 0


def _statistics_in_eval(arguments: Arguments) -> tuple[int, ...]:
    return () if arguments.get("training") else (1, 2)


def _weight_of_unreduced_loss(arguments: Arguments) -> tuple[int, ...]:
    return (1,) if arguments["reduction"] == _NO_REDUCTION else ()


def _tables_without_gradient(arguments: Arguments) -> tuple[int, ...]:
    return () if arguments["r1"].requires_grad or arguments["r2"].requires_grad else (1, 2)


def _unless_asked(*flags: str) -> Callable[[Arguments], tuple[int, ...]]:
    return lambda arguments: tuple(position for position, flag in enumerate(flags, 1) if not arguments.get(flag))


_POSITIONS: dict[str, tuple[int, ...] | Callable[[Arguments], tuple[int, ...]]] = {
    "native_batch_norm": _statistics_in_eval,
    "_native_batch_norm_legit": _statistics_in_eval,
    "_native_batch_norm_legit_no_training": (1, 2),
    "_batch_norm_no_update": (1, 2, 3),
    "_batch_norm_with_update": (3,),
    "nll_loss_forward": _weight_of_unreduced_loss,
    "nll_loss2d_forward": _weight_of_unreduced_loss,
    "log_sigmoid_forward": (1,),
    "multilabel_margin_loss_forward": (1,),
    "_ctc_loss": (1,),
    "npu::npu_rotary_mul_backward": _tables_without_gradient,
    "npu::npu_moe_gating_top_k": lambda arguments: () if arguments.get("out_flag") else (2,),
    "_linalg_solve_ex": (1, 2),
    "_linalg_det": (1, 2),
    "_linalg_slogdet": (2, 3),
    "_embedding_bag": (1, 2, 3),
    "_embedding_bag_forward_only": (1, 2, 3),
    "_unique": _unless_asked("return_inverse"),
    "_unique2": _unless_asked("return_inverse", "return_counts"),
    "unique_dim": _unless_asked("return_inverse", "return_counts"),
    "unique_consecutive": _unless_asked("return_inverse", "return_counts"),
    "_native_multi_head_attention": _unless_asked("need_weights"),
}
_MASKS = ("output_mask", "grad_input_mask", "mask")
# Scratch space that a backward call is handed, and may use up.
SCRATCH_ARGUMENTS = ("reserve", "reserveSpace", "workspace")


def unspecified_outputs(op: str, arguments: Arguments) -> set[int]:
    """Positions among the flattened results."""
    listed = _POSITIONS.get(family(op), ())
    positions = set(listed(arguments) if callable(listed) else listed)
    for name in _MASKS:
        if isinstance(wanted := arguments.get(name), list):
            positions |= {position for position, flag in enumerate(wanted) if flag is False}
    return positions


def unscreened_outputs(op: str, arguments: Arguments) -> set[int]:
    """Those in which a NaN or an infinity means nothing: the unspecified ones, and padded statistics and workspaces."""
    name = family(op)
    fused = any(word in name for word in ("attention", "rnn"))
    meant = 3 if "backward" in name or "grad" in name else 1
    # Of the whole buffer, only this rank's part is written, and that is output 0.
    unwritten = {1} if name == "fsdp::all_gather_copy_in" else set()
    return unspecified_outputs(op, arguments) | unwritten | (set(range(meant, 16)) if fused else set())

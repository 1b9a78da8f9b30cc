"""Lists faults that real accelerator kernels have had, each with a small workload that triggers it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msprobe_lite.testing import faulty_kernels, workloads

# It gets the correct kernel, followed by the call's arguments.
WrongKernel = Callable[..., Any]


@dataclass(frozen=True)
class Fault:
    """A set of wrong kernels that `inject` can install, with a workload that calls them."""

    description: str
    # It takes the device to run on.
    workload: Callable[[str], None]
    _kernels: dict[str, WrongKernel] = field(repr=False)

    @property
    def operators(self) -> set[str]:
        """The names of the faulty operators, without namespace or overload."""
        return {name for names in self._kernels for name in names.split()}


def new_kernels(fault: Fault) -> dict[str, WrongKernel]:
    """Return the fault's wrong kernels by operator name, with fresh state."""
    # Some kernels count their calls, and each injection starts from zero.
    return {name: kernel for names, kernel in copy.deepcopy(fault._kernels).items() for name in names.split()}


_ATTENTION = " ".join(
    f"_scaled_dot_product_{backend}"
    for backend in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
)

FAULTS = {
    "F01": Fault(
        "the gradient is a constant at the two kinks",
        workloads.stripes,
        {"hardswish_backward": faulty_kernels.wrong_slope_at_kinks},
    ),
    "F02": Fault(
        "the end of the result is not written",
        workloads.image_tokens,
        {"masked_scatter_backward": faulty_kernels.unwritten_tail},
    ),
    "F03": Fault(
        "the more precise operand is rounded",
        workloads.gated_residual,
        {"mul add div": faulty_kernels.downcast_operand},
    ),
    "F04": Fault(
        "a strided destination is not written",
        workloads.transposed_weight,
        {"addcdiv_ addcmul_": faulty_kernels.contiguous_only},
    ),
    "F05": Fault(
        "padding counts in the variance", workloads.encoder, {"native_layer_norm": faulty_kernels.padded_variance}
    ),
    "F06": Fault(
        "the running total is kept in 16 bits",
        workloads.bf16_classifier,
        {"sum mean": faulty_kernels.low_precision_sum, "_softmax _log_softmax": faulty_kernels.low_precision_softmax},
    ),
    "F07": Fault("backward rounds fp32 operands", workloads.encoder, {"mm bmm": faulty_kernels.reduced_in_backward}),
    "F08": Fault(
        "fp32 is truncated to bfloat16", workloads.stripes, {"_to_copy copy_": faulty_kernels.truncating_cast}
    ),
    "F09": Fault("fp16 saturates", workloads.scaled_loss, {"mul mm _to_copy": faulty_kernels.saturating}),
    "F10": Fault("a NaN becomes the bound", workloads.missing_values, {"clamp relu": faulty_kernels.lost_nan}),
    "F11": Fault("integers pass through fp32", workloads.timestamps, {"abs": faulty_kernels.through_fp32}),
    "F12": Fault(
        "ignored targets count in the mean",
        workloads.padded_text,
        {
            "nll_loss_forward": faulty_kernels.padding_in_divisor,
            "nll_loss_backward": faulty_kernels.padding_in_backward_divisor,
        },
    ),
    "F13": Fault(
        "only one value is added for each index",
        workloads.padded_text,
        {"index_put_ index_put _index_put_impl_": faulty_kernels.last_write_wins},
    ),
    "F14": Fault(
        "the incoming gradient is overwritten",
        workloads.attention_pool,
        {"_softmax_backward_data": faulty_kernels.overwritten_gradient},
    ),
    "F15": Fault(
        "one draw decides a whole mask", workloads.dropout, {"native_dropout bernoulli_": faulty_kernels.single_draw}
    ),
    "F15b": Fault(
        "the generator advances too little",
        workloads.dropout,
        {"native_dropout bernoulli_": faulty_kernels.OverlappingGenerator()},
    ),
    "F16": Fault(
        "a fully masked row is NaN",
        workloads.left_padding,
        {_ATTENTION: faulty_kernels.nan_for_masked_rows, "_safe_softmax": faulty_kernels.unsafe_softmax},
    ),
    "F17": Fault("a long inner axis is overrun", workloads.gram_matrix, {"bmm baddbmm": faulty_kernels.overrun_matmul}),
    "F18": Fault("one call in a thousand races", workloads.decoding, {"_softmax sum": faulty_kernels.Race()}),
    "F19": Fault(
        "the pooling windows are shifted",
        workloads.channels_last,
        {"avg_pool2d_backward": faulty_kernels.displaced_windows},
    ),
    "F20": Fault(
        "a long list gets the wrong scalars",
        workloads.many_groups,
        {"_foreach_addcdiv_ _foreach_addcmul_": faulty_kernels.wrong_scalars},
    ),
    "F21": Fault(
        "the end of a reduction stays zero, and strides are ignored",
        workloads.data_parallel,
        {"allreduce_": faulty_kernels.unreduced_tail, "_reduce_scatter_base_": faulty_kernels.memory_order},
    ),
    "F22": Fault(
        "a scalar's offset is ignored", workloads.diffusion, {"div mul add sub": faulty_kernels.ignored_offset}
    ),
    "F23": Fault("a row of NaN gets the index -1", workloads.router, {"topk": faulty_kernels.no_index_for_nan}),
    "F24": Fault(
        "a beta of 0 is multiplied, not ignored",
        workloads.preallocated_scores,
        {"baddbmm": faulty_kernels.multiplied_by_zero_beta},
    ),
}

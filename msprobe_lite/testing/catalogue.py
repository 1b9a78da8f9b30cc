"""Ways in which real accelerator kernels have been wrong, each with a small workload that meets the fault."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msprobe_lite.testing import kernels, workloads

# Is given the right kernel, then the call's arguments.
WrongKernel = Callable[..., Any]


@dataclass(frozen=True)
class Fault:
    description: str
    # Is given the device to run on.
    workload: Callable[[str], None]
    _kernels: dict[str, WrongKernel] = field(repr=False)

    @property
    def operators(self) -> set[str]:
        """Their names, without namespace or overload."""
        return {name for names in self._kernels for name in names.split()}


def new_kernels(fault: Fault) -> dict[str, WrongKernel]:
    # Some kernels count their calls, and each injection starts afresh.
    return {name: kernel for names, kernel in copy.deepcopy(fault._kernels).items() for name in names.split()}


_ATTENTION = " ".join(
    f"_scaled_dot_product_{backend}"
    for backend in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
)

FAULTS = {
    "F01": Fault("constants at the two bends", workloads.stripes, {"hardswish_backward": kernels.constant_at_bends}),
    "F02": Fault("an unwritten tail", workloads.image_tokens, {"masked_scatter_backward": kernels.stale_tail}),
    "F03": Fault("the wider operand is narrowed", workloads.gated_residual, {"mul add div": kernels.narrowed_operand}),
    "F04": Fault(
        "a strided destination is not written", workloads.transposed_weight, {"addcdiv_ addcmul_": kernels.dense_only}
    ),
    "F05": Fault("padding counts in the variance", workloads.encoder, {"native_layer_norm": kernels.padded_variance}),
    "F06": Fault(
        "the running total is kept in 16 bits",
        workloads.narrow_classifier,
        {"sum mean": kernels.narrow_total, "_softmax _log_softmax": kernels.narrow_softmax},
    ),
    "F07": Fault("backward rounds fp32 operands", workloads.encoder, {"mm bmm": kernels.reduced_in_backward}),
    "F08": Fault("fp32 is truncated to bfloat16", workloads.stripes, {"_to_copy copy_": kernels.truncating_cast}),
    "F09": Fault("fp16 saturates", workloads.scaled_loss, {"mul mm _to_copy": kernels.saturating}),
    "F10": Fault("a NaN becomes the bound", workloads.missing_values, {"clamp relu": kernels.swallowed_nan}),
    "F11": Fault("integers pass through fp32", workloads.timestamps, {"abs": kernels.through_float}),
    "F12": Fault(
        "ignored targets count in the mean",
        workloads.padded_text,
        {"nll_loss_forward": kernels.padding_in_divisor, "nll_loss_backward": kernels.padding_in_backward_divisor},
    ),
    "F13": Fault(
        "one contribution survives for each index",
        workloads.padded_text,
        {"index_put_ index_put _index_put_impl_": kernels.last_write_wins},
    ),
    "F14": Fault(
        "the incoming gradient is overwritten", workloads.attention_pool, {"_softmax_backward_data": kernels.in_place}
    ),
    "F15": Fault(
        "one draw decides a whole mask", workloads.dropout, {"native_dropout bernoulli_": kernels.single_draw}
    ),
    "F15b": Fault(
        "the generator advances too little", workloads.dropout, {"native_dropout bernoulli_": kernels.SlowGenerator()}
    ),
    "F16": Fault(
        "a fully masked row is NaN",
        workloads.left_padding,
        {_ATTENTION: kernels.nan_for_masked_rows, "_safe_softmax": kernels.unsafe_softmax},
    ),
    "F17": Fault("a long inner axis is overrun", workloads.gram_matrix, {"bmm baddbmm": kernels.stray_product}),
    "F18": Fault("one call in a thousand races", workloads.decoding, {"_softmax sum": kernels.Race()}),
    "F19": Fault("displaced windows", workloads.channels_last, {"avg_pool2d_backward": kernels.displaced_windows}),
    "F20": Fault(
        "a long list gets the wrong scalars",
        workloads.many_groups,
        {"_foreach_addcdiv_ _foreach_addcmul_": kernels.wrong_scalars},
    ),
    "F21": Fault(
        "a reduction's tail stays zero; memory order is taken for logical order",
        workloads.data_parallel,
        {"allreduce_": kernels.unreduced_tail, "_reduce_scatter_base_": kernels.memory_order},
    ),
    "F22": Fault("a scalar's offset is ignored", workloads.diffusion, {"div mul add sub": kernels.first_of_storage}),
    "F23": Fault("a row of NaN gets the index -1", workloads.router, {"topk": kernels.no_index_for_nan}),
    "F24": Fault("beta=0 multiplies", workloads.preallocated_scores, {"baddbmm": kernels.times_zero}),
}

"""Takes out the attention rows that two correct kernels may compute differently."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions.attention import MASKING_BIAS
from msprobe_lite.capture import devices
from msprobe_lite.capture.torch_compat.compiler import is_compiling
from msprobe_lite.capture.torch_compat.state import in_func_transform
from msprobe_lite.diagnose.events import Feature, Found, Request, append_event


def zero_masked_rows(request: Request) -> None:
    """Make attention return zeros for a row in which every key is masked, as after padding on the left."""
    attention = functional.scaled_dot_product_attention
    report = functools.cache(lambda: append_event(request.folder, Found(Feature.MASKED_ROWS)))

    @functools.wraps(attention)
    def with_zeros(
        query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        output = attention(query, key, value, attn_mask, *args, **kwargs)
        if type(attn_mask) is not Tensor:
            return output
        is_masked = ~attn_mask if attn_mask.dtype is torch.bool else attn_mask <= MASKING_BIAS / 2
        rows = is_masked.all(-1, keepdim=True)
        if not (is_compiling() or in_func_transform() or rows.is_meta or devices.is_capturing_graph(rows.device)):
            if not rows.any():
                return output
            report()
        return output.clone().masked_fill_(rows, 0)  # unlike masked_fill, this keeps the strides

    setattr(functional, "scaled_dot_product_attention", with_zeros)  # noqa: B010 (for mypy)

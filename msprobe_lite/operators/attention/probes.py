"""Runs the backward kernel of an attention call on other tensors, with that call's seed and offset.

A backward kernel is given its random state as arguments, and draws nothing from a generator. So it can show the dropout
mask of a forward or a backward call without disturbing the run.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.fusion_attention import by_head, sequence_lengths
from msprobe_lite.operators.schema import Arguments, argument_names, call_by_name, resolve_overload
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import require
from msprobe_lite.operators.slicing.rules.fusion_attention import weight_count

# The results of torch's forward operators, by the names under which the backward operators take them.
_STATE = ("philox_seed", "philox_offset")
FLASH_RESULTS = ("out", "logsumexp", "cum_seq_q", "cum_seq_k", "max_q", "max_k", *_STATE)
EFFICIENT_RESULTS = ("out", "logsumexp", *_STATE)
_FUSION_RESULTS = ("attention_in", "softmax_max", "softmax_sum", "softmax_in", "seed", "offset", "numels")
_EFFICIENT_ALIGNMENT = 32
# In elements. It keeps the alignment that the kernels need.
_BATCH_GAP = 56


class MaskProbe(ABC):
    """The backward call that has the same dropout mask as a given call, no bias, and a scale of 1.

    Its saved statistics are those of rows whose largest score is 0 and whose weights add up to 1. So where the scores
    are 0, each weight is 1 before dropout.

    Attributes:
        query: The given call's, as are `key`, `value` and `output`. Only their shapes are used.
        key_lengths: The lengths of the packed sequences of keys. Empty if the call is not packed.
        elements: How long the memory for `view` must be.
        workspace_bytes: What the kernel allocates besides its results, roughly.
    """

    def __init__(self, backward: str, arguments: Arguments, output: Any) -> None:
        self._op, self._arguments = resolve_overload(backward), arguments
        self.query, self.key, self.value = (arguments[name] for name in ("query", "key", "value"))
        self.output: Tensor = output
        require(self._op is not None and isinstance(output, Tensor) and output.dtype == self.query.dtype)
        require(not any(each.is_nested for each in (self.query, self.key, self.value, output)))
        self.key_lengths: list[int] = []
        self.elements = max(each.numel() for each in (self.query, self.key, self.value, output))
        self.workspace_bytes = 4 * self.query.numel()  # the query's gradient is summed in fp32

    @abstractmethod
    def by_head(self, tensor: Tensor, *, of_keys: bool = False) -> Tensor:
        """Return a view as [batch, heads, tokens, width], of a tensor like the query or, with `of_keys`, the key."""

    def view(self, memory: Tensor, like: Tensor, *, is_query: bool = False) -> Tensor:
        """Return the start of flat memory as an argument for `gradients`, in the shape of `like`."""
        return memory[: like.numel()].view(like.shape)

    def gradients(self, query: Tensor, key: Tensor, value: Tensor, output: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
        """Run the kernel, and return the gradients of the query, the key and the value."""
        given = self._arguments | {"query": query, "key": key, "value": value} | self._replacements(output, grad)
        names = argument_names(self._op)
        return tuple(call_by_name(self._op, {name: given[name] for name in names if name in given})[:3])

    @abstractmethod
    def _replacements(self, output: Tensor, grad: Tensor) -> Arguments:
        """Return the other arguments that differ from the given call's, under every name that a release uses."""


class TorchProbe(MaskProbe):
    """Probes one of torch's backends.

    Args:
        args: The arguments of the forward or the backward call.
        result: What that call returned.
        backward: The backend's backward operator.
        results: The names of a forward call's results. Empty for a backward call.
        statistic_shape: Takes the shape of the query without its width, and returns that of the log-sum-exp. It is
            used if the forward call was not asked for one.
    """

    def __init__(
        self,
        args: BoundArguments,
        result: Any,
        *,
        backward: str,
        results: tuple[str, ...] = (),
        statistic_shape: Callable[[torch.Size], tuple[int, ...]] = tuple,
    ) -> None:
        arguments = args | dict(zip(results, result, strict=False))
        super().__init__(backward, arguments, arguments["out"])
        require(self.query.dim() == 4 and 0 < arguments["dropout_p"] < 1)
        saved = arguments["logsumexp"]
        is_saved = saved is not None and saved.numel()
        self._statistic_shape = saved.shape if is_saved else statistic_shape(self.query.shape[:-1])
        self.elements += _BATCH_GAP * self.query.shape[0]

    def view(self, memory: Tensor, like: Tensor, *, is_query: bool = False) -> Tensor:
        """Return a view that is [batch, tokens, heads, width] in memory. The query has a gap between its samples.

        Torch looks cuDNN's plans up by the strides of the query, the key and the value, but a plan also fixes those of
        the incoming gradient. Without the gap, the user's backward call could find our plan, and misread its gradient.
        """
        _, heads, tokens, width = like.shape
        return memory.as_strided(like.shape, (heads * tokens * width + _BATCH_GAP * is_query, width, heads * width, 1))

    def by_head(self, tensor: Tensor, *, of_keys: bool = False) -> Tensor:
        """Return the tensor, which has that layout already."""
        return tensor

    def _replacements(self, output: Tensor, grad: Tensor) -> Arguments:
        logsumexp = torch.zeros(self._statistic_shape, dtype=torch.float32, device=grad.device)
        tensors = {"out": output, "grad_out": grad, "grad_out_": grad, "logsumexp": logsumexp, "attn_bias": None}
        return tensors | {"scale": 1.0, "grad_input_mask": [True, True, True, False]}


def efficient_statistic_shape(rows: torch.Size) -> tuple[int, ...]:
    """Return the shape of the efficient backend's log-sum-exp, whose tokens are padded."""
    return *rows[:-1], math.ceil(rows[-1] / _EFFICIENT_ALIGNMENT) * _EFFICIENT_ALIGNMENT


def cudnn_statistic_shape(rows: torch.Size) -> tuple[int, ...]:
    """Return the shape of cuDNN's log-sum-exp."""
    return *rows, 1


class FusionProbe(MaskProbe):
    """Probes torch_npu's training attention, given the arguments and the result of a forward or a backward call."""

    def __init__(self, args: BoundArguments, result: Any, *, backward: str) -> None:
        arguments = args | (dict(zip(_FUSION_RESULTS, result, strict=False)) if args["dy"] is None else {})
        super().__init__(backward, arguments, arguments["attention_in"])
        self._layout, self._heads = args["input_layout"].upper(), args["head_num"]
        # With a mask from the caller, the forward call does not use its seed.
        require(args["dropout_mask"] is None and 0 < args["keep_prob"] < 1 and arguments["softmax_max"] is not None)
        require(self._layout in ("BNSD", "BSND", "BSH", "SBH", "TND"))
        self.workspace_bytes += weight_count(args) // 8  # the whole mask, as bits
        if self._layout == "TND":
            self.key_lengths = sequence_lengths(args["actual_seq_kvlen"])

    def by_head(self, tensor: Tensor, *, of_keys: bool = False) -> Tensor:
        """Return the view, whatever the call's `input_layout` is."""
        heads = self._heads * self.key.shape[-1] // self.query.shape[-1] if of_keys else self._heads
        return by_head(tensor, self._layout, heads)

    def _replacements(self, output: Tensor, grad: Tensor) -> Arguments:
        maxima = torch.zeros(self._arguments["softmax_max"].shape, dtype=torch.float32, device=grad.device)
        tensors = {"attention_in": output, "dy": grad, "softmax_max": maxima, "softmax_sum": torch.ones_like(maxima)}
        # `sync` would make the host wait for the device.
        return tensors | {"scale_value": 1.0, "sync": False} | dict.fromkeys(("pse", "sink", "softmax_in"))

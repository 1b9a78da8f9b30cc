"""Reads what selects kernels from the requests and the graph sizes of a server."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

# The fields of a request's sampling parameters that select kernels, each with the values for which it does not.
_SAMPLING_DEFAULTS: dict[str, tuple[float, ...]] = {
    "temperature": (0,),
    "top_p": (1,),
    # sglang writes greedy sampling as a `top_k` of 1.
    "top_k": (-1, 0, 1),
    "min_p": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logprobs": (),
    "prompt_logprobs": (),
    "logit_bias": (),
    "structured_outputs": (),
}


def sampling_features(parameters: Iterable[Any]) -> set[Hashable]:
    """Return the names of the sampling parameters that any of these requests uses."""
    return {
        name
        for each in parameters
        for name, defaults in _SAMPLING_DEFAULTS.items()
        if getattr(each, name, None) not in (None, *defaults)
    }


def graph_size(tokens: int, sizes: Sequence[int]) -> int:
    """Return the size of the smallest graph that holds this many tokens, or 0 if none does."""
    return min((size for size in sizes if size >= tokens), default=0)

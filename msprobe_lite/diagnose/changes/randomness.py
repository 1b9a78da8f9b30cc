"""Takes out the random numbers that two correct runs may draw differently."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.nn import functional

from msprobe_lite.capture.torch_compat.imports import ImportHook
from msprobe_lite.diagnose.events import Request

# By function of `torch.nn.functional`: the position and the name of its dropout rate.
_RATES = {
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"), (1, "p")),
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
}


def turn_dropout_off(_request: Request) -> None:
    """Set every dropout rate to 0, and have inductor draw any other random numbers as eager code does."""
    for name, (position, keyword) in _RATES.items():
        setattr(functional, name, _with_rate_zero(getattr(functional, name), position, keyword))
    ImportHook("torch._inductor.config", lambda config: setattr(config, "fallback_random", True), _raise)


def _raise(_where: str, error: Exception) -> None:
    raise error


def _with_rate_zero(function: Callable[..., Any], position: int, keyword: str) -> Callable[..., Any]:
    @wraps(function)
    def without_dropout(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            return function(*args[:position], 0.0, *args[position + 1 :], **kwargs)
        return function(*args, **{**kwargs, keyword: 0.0})

    return without_dropout

"""Follows the weight updates of Megatron and DeepSpeed, which do much more than step a torch optimizer.

An update unscales and clips the gradients, steps torch's optimizer once for each shard or not at all, and gathers the
new weights. So a step ends with the update.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, ClassVar

from torch import Tensor

from msprobe_lite.capture.torch_compat.compiler import never_compiled
from msprobe_lite.capture.torch_compat.patching import Patch


class Update:
    """One call of the method that updates the weights. A subclass describes each framework.

    Args:
        owner: The object whose method it is.
    """

    # The module, the class and the method. Subclasses that override the method are followed too.
    method: ClassVar[tuple[str, str, str]]

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        # What the method has returned.
        self.result: Any = None

    @property
    def name(self) -> str:
        """What reports give as the module of its calls."""
        return type(self.owner).__name__

    @property
    def has_dynamic_scale(self) -> bool:
        """Whether the loss scale is lowered after an overflow, which makes some overflows routine."""
        raise NotImplementedError

    @property
    def was_skipped(self) -> bool:
        """Whether it has left the weights as they were, because the gradients were not finite."""
        raise NotImplementedError

    def loss_scale(self) -> float:
        """Return the loss scale. That may wait for the device, as the framework has done for a skipped update."""
        raise NotImplementedError

    def master_weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each parameter of the model with the copy or the shard that torch's optimizer has in its place."""
        yield from ()


class _MegatronUpdate(Update):
    method = ("megatron.core.optimizer.optimizer", "MegatronOptimizer", "step")
    # Attributes that hold groups of parameters, and those that hold their master weights.
    _GROUPS = (
        ("model_float16_groups", "shard_fp32_from_float16_groups"),
        ("model_fp32_groups", "shard_fp32_groups"),
        ("float16_groups", "fp32_from_float16_groups"),
    )

    @property
    def has_dynamic_scale(self) -> bool:
        config = getattr(self.owner, "config", None)
        return bool(config and config.fp16 and not config.loss_scale)

    @property
    def was_skipped(self) -> bool:
        return isinstance(self.result, tuple) and self.result[0] is False

    def loss_scale(self) -> float:
        return float(self.owner.get_loss_scale())

    def master_weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        for optimizer in getattr(self.owner, "chained_optimizers", [self.owner]):
            for names in self._GROUPS:
                parameters, masters = (chain.from_iterable(getattr(optimizer, name, ())) for name in names)
                yield from (pair for pair in zip(parameters, masters, strict=False) if pair[1] is not None)


class _DeepSpeedUpdate(Update):
    method = ("deepspeed.runtime.engine", "DeepSpeedEngine", "_take_model_step")

    @property
    def name(self) -> str:
        return type(self.owner.optimizer).__name__

    @property
    def has_dynamic_scale(self) -> bool:
        return bool(self.owner.fp16_enabled() and self.owner.dynamic_loss_scale())

    @property
    def was_skipped(self) -> bool:
        return bool(getattr(self.owner.optimizer, "overflow", False))

    def loss_scale(self) -> float:
        optimizer = self.owner.optimizer
        return float(getattr(optimizer, "loss_scale_config", optimizer).cur_scale)


_KINDS = (_MegatronUpdate, _DeepSpeedUpdate)


class UpdateHooks:
    """Calls `on_start` and `on_end` around each outermost update. `on_end` is also told whether the update returned."""

    def __init__(self, on_start: Callable[[Update], None], on_end: Callable[[Update, bool], None]) -> None:
        self._on_start, self._on_end = on_start, on_end
        self._waiting: list[type[Update]] = [*_KINDS]
        self._patches: list[Patch] = []
        self._is_updating = False

    def add(self) -> None:
        """Wrap the method of each framework that has been imported since the last call.

        Call this when a model runs. MindSpeed replaces these methods after their import, and has done so by then.
        """
        for kind in [*self._waiting]:
            module, class_name, method = kind.method
            if isinstance(base := getattr(sys.modules.get(module), class_name, None), type):
                self._waiting.remove(kind)
                owners = {each for each in _with_subclasses(base) if method in vars(each)}
                self._patches += [Patch(owner, method, partial(self._around, kind)) for owner in owners]

    def remove(self) -> None:
        """Put the frameworks' own methods back."""
        self._waiting = [*_KINDS]
        while self._patches:
            self._patches.pop().remove()

    @never_compiled
    def _around(self, kind: type[Update], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_updating:
            return original(*args, **kwargs)
        update, has_returned = kind(args[0]), False
        try:
            self._is_updating = True
            self._on_start(update)
            update.result, has_returned = original(*args, **kwargs), True
            return update.result
        finally:
            self._is_updating = False
            self._on_end(update, has_returned)


def _with_subclasses(base: type) -> Iterator[type]:
    yield base
    subclasses: list[type] = base.__subclasses__()
    for each in subclasses:
        yield from _with_subclasses(each)

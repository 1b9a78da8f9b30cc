"""Describes a callable for the pipeline, whether it is an operator or not."""

from collections.abc import Iterable
from typing import Any

from msprobe_lite.capture.stats import PassedOver
from msprobe_lite.capture.torch_compat.redispatching import needs_dispatch_keys
from msprobe_lite.operators import schema
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import Overload
from msprobe_lite.operators.spec import OpFlag

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Kernel:
    """A callable as the pipeline sees it: an operator, a watched function, or a launch that bypasses the dispatcher.

    A source makes one for each callable, and keeps it. The facts that every call needs are copied from the operator's
    spec into plain attributes, which are faster to read.

    Args:
        name: The `op` of its records, as in `aten.mm.default`. It also selects the spec and the reference.
        argument_names: The names of its positional arguments.
        written: The arguments that it writes.
        op: The overload, if it is an operator. Without a schema, a call is never sliced or run a second time.
        returns_nothing: Its outputs are the arguments that it writes.
        is_wrapper: The calls inside it reach the pipeline too, so they are screened and located in its place.
        never_waits: Waiting for the device right after it could hang the program.

    Example:
        Kernel("mykernels.scale.default", ["x", "factor", "out"], written=["out"], returns_nothing=True)
    """

    def __init__(
        self,
        name: str,
        argument_names: Iterable[str] = (),
        written: Iterable[str] = (),
        *,
        op: Overload | None = None,
        returns_nothing: bool = False,
        is_wrapper: bool = False,
        never_waits: bool = False,
    ) -> None:
        self.name, self.argument_names, self.written = name, tuple(argument_names), frozenset(written)
        self.op, self.returns_nothing, self.is_wrapper = op, returns_nothing, is_wrapper
        self.never_waits = never_waits
        self.spec = spec = lookup(name if op is None else op)
        self.is_aten = spec.is_aten
        # None if it computes something that can be checked.
        self.skip_category = PassedOver(spec.skip_category) if spec.skip_category else None
        # The written arguments whose old values it does not read.
        self.write_only = frozenset({"out"} if spec.is_aten else ())
        self.ignores_first_argument = spec.has(OpFlag.SHAPE_ONLY_INPUT) or (
            spec.has(OpFlag.OVERWRITES_SELF) and "self" in self.written
        )
        # Whether it reads no element of its arguments, as a view does.
        self.ignores_values = not spec.computes and not spec.has(OpFlag.READS_ON_HOST)
        self.communicates, self.collective = spec.has(OpFlag.COMMUNICATES), spec.collective
        self.allocates = spec.has(OpFlag.ALLOCATES)
        # If its kernel turns out to be Python code, the calls inside it are checked.
        self.may_be_entered = spec.is_third_party and spec.computes and not (spec.reference or self.communicates)
        self.is_wait = spec.has(OpFlag.WAITS)
        self.backward_changes_under_mode = spec.has(OpFlag.BACKWARD_CHANGES_UNDER_MODE)
        self.is_loss_scaler_op = spec.has(OpFlag.LOSS_SCALER)
        self.accepts_swapped_memory = spec.has(OpFlag.ACCEPTS_SWAPPED_MEMORY)
        # Whether it runs the same without `redispatch`, given dense tensors of real numbers.
        self.can_call_directly = (
            op is not None and spec.is_aten and not spec.has(OpFlag.LAZY_CONJUGATES) and not needs_dispatch_keys(op)
        )

    def named_arguments(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """Return the arguments that a call was given, by name. Defaults are not added."""
        return schema.bind_to_names(self.argument_names, args, kwargs)


def kernel_of(op: Overload) -> Kernel:
    """Return the kernel for an operator, from its schema."""
    written = lookup(op).possibly_written(op)
    return Kernel(str(op), schema.argument_names(op), written, op=op, returns_nothing=not op._schema.returns)

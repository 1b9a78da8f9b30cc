"""Names the invariants, and defines the samples of its weights that each rank sends for the comparison of replicas."""

from enum import Enum
from typing import Literal

import msgspec

from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import OutputResult, Result, RuleName, Status

# The one argument of an `Invariant.REPLICAS` call. It holds a `WeightSamples` as JSON.
SAMPLES_ARGUMENT = "samples"
# A weight's samples begin with at most this many of its elements. Sums over an embedding's rows may follow.
SAMPLED_ELEMENTS = 64


class Invariant(Enum):
    """Something that holds in every healthy run, whatever its kernels compute. docs/coverage.md describes each."""

    REPLICAS = "replicas"
    RECOMPUTATION = "recomputation"
    SAVED_TENSORS = "saved_tensors"
    OVERLAP = "overlap"

    @property
    def op(self) -> str:
        """The `op` of its rows. Reports and patterns spell it as in `Invariant.replicas`."""
        return CallKind.INVARIANT.op(self.value)

    def broken(self, origin: Origin, label: str, message: str) -> Result:
        """Return the error for a violation. `label` names the tensor."""
        output = OutputResult(label, Status.ERROR, RuleName.INVARIANT, message)
        return Result(self.op, origin, Status.ERROR, message, (output,))


class Weight(msgspec.Struct, frozen=True, omit_defaults=True):
    """One parameter of one rank, as it was when an update began."""

    name: str
    # The path and the class of the module that holds it.
    module: str
    module_class: str
    shape: tuple[int, ...]
    # Samples as float32. The gradient's are from the same positions, and empty if it has none.
    values: bytes = b""
    gradient: bytes = b""
    # A `norm` is a vector that covers a whole axis of its module's input, in a module without a matrix.
    # A `head_norm` is shared by the heads of its input.
    role: Literal["norm", "head_norm", "embedding", "other"] = "other"
    # Whether its framework or its name says that other ranks hold other parts under this name.
    is_shard: bool = False
    # If its framework keeps copies of it equal: a text that is the same for exactly those copies, and the framework.
    copy_group: str = ""
    declared_by: str = ""
    # Its place among the weights and exchanges of the first forward pass.
    position: int = 0


class Exchange(msgspec.Struct, frozen=True):
    """A collective, a send or a receive before the first backward pass. It shows that the model is split."""

    position: int
    # A `CollectivePattern`, or empty for a send or a receive.
    pattern: str
    # Empty if they are not known.
    members: tuple[int, ...] = ()


class WeightSamples(msgspec.Struct, frozen=True):
    """The weights of one rank. All ranks send them after the same numbers of updates."""

    # Tells a rank's optimizers apart. Only samples of the same series and number are compared.
    series: str
    updates: int
    weights: tuple[Weight, ...] = ()
    # None if the calls of the first forward pass were not seen.
    exchanges: tuple[Exchange, ...] | None = None
    # The process is ending. Such a message has no weights.
    is_last: bool = False

"""Defines `OpSpec`, the one record of everything that is known about an operator."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, Flag, auto

from torch import Tensor

from msprobe_lite.bench_functions.attention import KEPT_WEIGHTS
from msprobe_lite.operators.attention.paging import Paging
from msprobe_lite.operators.attention.traits import Attention
from msprobe_lite.operators.collectives import Collective
from msprobe_lite.operators.error_model import ATTENTION, ErrorModel, Reduction, combined
from msprobe_lite.operators.matmul_operands import MatmulOperands, OperandsFn, checked_operands
from msprobe_lite.operators.npu.behavior import NpuBehavior
from msprobe_lite.operators.output_rules import Distribution, Draw, Factorization, IndexTies
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import SampleInputs
from msprobe_lite.operators.schema import Arguments, Overload, written_arguments
from msprobe_lite.operators.slicing.late.rule import LateRule
from msprobe_lite.operators.slicing.plan import SliceRule

# Positions among a call's flattened results, or the function that finds them from its arguments.
Positions = tuple[int, ...] | Callable[[Arguments], tuple[int, ...]]
# Takes the output's flat positions, in the output's shape. Returns the position and the value of each write.
ScatterTargetsFn = Callable[[Tensor, Arguments], tuple[Tensor, Tensor]]

# Arguments that make a scatter combine values instead of moving them.
_REDUCING_ARGUMENTS = ("accumulate", "reduce")
# Arguments that turn the randomness off when they are false or 0.
_RANDOM_SWITCHES = ("train", "training", "dropout_p", "dropout")
# Arguments by which an operator outside aten shows that it may draw.
_RANDOM_HINTS = re.compile(r"(drop_?)?(p|prob|rate|ratio)|dropout\w*|generator")
# Arguments that list, for each output, whether the caller wants it.
_OUTPUT_MASKS = ("output_mask", "grad_input_mask", "mask")
# Arguments that an operator may write although its schema does not say so.
_UNDECLARED_WRITES = ("out", "running_mean", "running_var")
# No operator returns more values than this, unless it returns a list.
_MAX_OUTPUTS = 16


class OpKind(Enum):
    """The kind of work that an operator does, which selects the comparison rule."""

    # Allocates, or reads or changes metadata. It is not checked.
    NO_COMPUTE = auto()
    # Returns its input's memory in another shape. It is not checked.
    VIEW = auto()
    # Each result is an input element or a constant, at most negated, so there is one correct answer.
    EXACT = auto()
    # Converts to another dtype or device. It is exact, but may overflow.
    CAST = auto()
    # Exact, unless `accumulate` or `reduce` makes it combine values.
    SCATTER = auto()
    # Rounds. Its floating-point outputs are checked against the error bound.
    FLOATING = auto()


class OpFlag(Flag):
    """The yes-or-no facts about an operator."""

    NONE = 0

    # Each output element depends on a few input elements at fixed places, so no error comes from a long sum.
    ELEMENTWISE = auto()
    # Overwrites `self`.
    IN_PLACE = auto()
    # Applies another operator to each tensor of a list.
    FOREACH = auto()
    # Takes lists of tensors, and each position of them can be checked by itself.
    SPLITS_BY_POSITION = auto()
    # Computes a gradient.
    BACKWARD = auto()
    # Reads -inf as a mask in both passes, and works in tiles, which can spread a NaN through one sample of the batch.
    ATTENTION = auto()
    # A recurrent layer. The first dimension of its output need not be the batch.
    RECURRENT = auto()
    # Exchanges data with other ranks.
    COMMUNICATES = auto()
    # Draws random numbers, unless an argument such as `dropout_p` turns that off.
    CAN_DRAW = auto()
    # Has torch's tag for a random operator. Outside aten, that tag is only a hint.
    TAGGED_RANDOM = auto()

    # Replay.
    # Acts on the process or the machine that runs it, or uses a tensor's contents as an address.
    UNSAFE_TO_REPLAY = auto()
    # Its result depends on memory that is not among its arguments' elements.
    READS_STORAGE = auto()
    # Its reference returns every output. Other references may leave the last outputs out.
    RETURNS_LIST = auto()
    # Its result means something else in fp64, as that of `nextafter` does.
    DEPENDS_ON_DTYPE = auto()
    # The default of `eps` depends on the input's dtype.
    EPS_FOLLOWS_DTYPE = auto()
    # Returns the dtype that `dtype` names, which may be given as an integer code.
    DTYPE_AS_CODE = auto()
    # Returns fp32 for 16-bit inputs.
    RETURNS_FP32 = auto()

    # NaN and infinity.
    # A gradient that chooses a branch by comparing the forward input. For a NaN, either branch is correct.
    BRANCHES_ON_INPUT = auto()
    # LAPACK and its equivalents define no result for a matrix that is not finite.
    NEEDS_FINITE_MATRICES = auto()
    # Gives -inf for 0, which is a usual way to build a mask.
    LOGARITHM = auto()
    # Is not defined for every finite input.
    PARTIAL_DOMAIN = auto()
    # Divides by its second argument.
    DIVISION = auto()
    # Leaves parts of its output unwritten, so they may hold anything.
    UNWRITTEN_GAPS = auto()
    # Belongs to the loss scaler, which expects overflows.
    LOSS_SCALER = auto()

    # Capture.
    # Returns new memory that nothing has written.
    ALLOCATES = auto()
    # Marks a tensor that was made from Python numbers or from a NumPy array.
    ADOPTS_HOST_DATA = auto()
    # Reads only the shape, dtype and device of its first argument.
    SHAPE_ONLY_INPUT = auto()
    # In place, it replaces `self` without reading it.
    OVERWRITES_SELF = auto()
    # Copies its input, although torch tags it as pointwise.
    PLAIN_COPY = auto()
    # Reads a tensor's value into a Python number.
    READS_ON_HOST = auto()
    # Waits for a collective to finish.
    WAITS = auto()
    # torch_npu documents it for tensors in swapped memory, on which we must launch no kernel of our own.
    ACCEPTS_SWAPPED_MEMORY = auto()

    # Running unchanged under a dispatch mode.
    # It makes lazily conjugated views, even of real inputs. A direct call from a mode would ignore their conjugate bit.
    LAZY_CONJUGATES = auto()
    # It makes views with torch calls, and has no ADInplaceOrView kernel.
    VIEWS_INSIDE = auto()
    # It makes calls to which autocast applies.
    AUTOCAST_INSIDE = auto()
    # A composite that would choose other kernels if it were split, which changes the last bits of its result.
    KEEP_WHOLE = auto()
    # Torch uses another formula for its gradient under a dispatch mode, which changes the last bits.
    BACKWARD_CHANGES_UNDER_MODE = auto()


class Amplifier(Flag):
    """The ways in which an operator turns a small difference between two correct runs into a larger one."""

    NONE = 0
    # A near tie may fall either way, and another element is then chosen.
    CHOICE = auto()
    # In a backward pass: a slope jumps at some input, and rounding decides on which side an element lies.
    KINK = auto()
    # Its backward may sum a weight's gradient in 16 bits, rounding after every row. Torch's CPU kernels do.
    ACCUMULATION = auto()
    # The error of an angle grows with its size, and the result's size does not.
    ANGLE = auto()
    # The relative error of a softmax is the absolute error of its scores.
    SOFTMAX = auto()
    # An NPU may compute the tanh approximation instead.
    TANH_GELU = auto()


@dataclass(frozen=True, kw_only=True, eq=False)
class OpSpec:
    """Everything that is known about one operator.

    Each field is a keyword of `define`, and its default suits an operator of which nothing is known. Code outside
    this package reads these fields, and never tests an operator's name.

    Example:
        >>> spec = lookup("aten.max_pool2d_with_indices.default")
        >>> spec.kind, spec.ties.spatial_dims
        (<OpKind.EXACT: 3>, 2)
    """

    # Shared by the in-place and foreach forms, as in `aten::add`.
    name: str
    kind: OpKind = OpKind.FLOATING
    flags: OpFlag = OpFlag.NONE
    error: ErrorModel = field(default_factory=ErrorModel)
    # None: torch's own kernel is replayed in fp64.
    reference: Reference | None = None
    # The vendor's test with whose expected values the reference was seen to agree. Empty if there is none.
    confirmed: str = ""
    # None: a call is sent whole, or is skipped if it is too large.
    slicing: SliceRule | None = None
    # Comes before `slicing`, for the calls in which an output element depends on too many inputs for any slice.
    late_slicing: LateRule | None = None
    sample_inputs: SampleInputs | None = None
    # None: its tokens are never sliced, and a call with dropout gets no verdict.
    attention: Attention | None = None
    # How it addresses a cache. Addresses that are out of range or that clash are an error.
    paging: Paging | None = None

    # Outputs that each backend fills as it likes.
    unspecified: Positions = ()
    # Only this many outputs are screened for NaN. The rest are padded statistics or workspaces. None: all of them.
    screened_outputs: int | None = None
    ties: IndexTies | None = None
    factorization: Factorization | None = None
    draw: Draw | None = None
    # If several values are sent to one element, any of them may win.
    scatter_targets: ScatterTargetsFn | None = None
    collective: Collective | None = None
    # The release of torch in which the gradient exactly at a kink changed to the other side's.
    kink_changed_in: tuple[int, int] | None = None
    npu: NpuBehavior = field(default_factory=NpuBehavior)

    # For the on-device checksum that finds suspicious slices of a matmul.
    operands: OperandsFn | None = None
    # With AUTOCAST_INSIDE: the operator that calls this one. If that has an autocast rule, autocast is off inside.
    autocast_caller: str = ""
    # For `diff --values`.
    amplifies: Amplifier = Amplifier.NONE
    # For sweeps: the inputs at which its formula, or a usual way to compute it, changes. Their negatives count too.
    breakpoints: tuple[float, ...] = ()

    def has(self, flags: OpFlag) -> bool:
        """Return whether the operator has any of these flags."""
        return bool(self.flags._value_ & flags._value_)  # `Flag.__and__` is slow

    @property
    def short_name(self) -> str:
        """The name without its namespace."""
        return self.name.partition("::")[2]

    @property
    def is_aten(self) -> bool:
        """Whether it is one of torch's own operators, whose schemas and tags can be trusted."""
        return self.name.startswith("aten::")

    @property
    def is_third_party(self) -> bool:
        """Whether it is in neither aten nor torch_npu, so that anything may be inside it."""
        return not self.name.startswith(("aten::", "npu::"))

    @property
    def computes(self) -> bool:
        """Whether it produces values that can be checked."""
        return self.kind not in (OpKind.NO_COMPUTE, OpKind.VIEW)

    @property
    def skip_category(self) -> str:
        """The heading under which a run's totals count its calls, if it computes nothing. Otherwise empty."""
        return {OpKind.NO_COMPUTE: "no arithmetic", OpKind.VIEW: "views"}.get(self.kind, "")

    @property
    def is_safe_to_replay(self) -> bool:
        """Whether a client, or a recording from elsewhere, may have it run in this process."""
        return self.computes and not self.has(OpFlag.UNSAFE_TO_REPLAY)

    @property
    def is_elementwise(self) -> bool:
        """Whether each output element depends on one element of each input."""
        return self.has(OpFlag.ELEMENTWISE)

    @property
    def is_backward(self) -> bool:
        """Whether it computes a gradient."""
        return self.has(OpFlag.BACKWARD)

    @property
    def is_matmul(self) -> bool:
        """Whether it multiplies matrices, and so follows the device's TF32 or HF32 switch for matmuls."""
        return self.error.reduction is Reduction.MATMUL

    @property
    def is_convolution(self) -> bool:
        """Whether it follows the device's TF32 or HF32 switch for convolutions, as cuDNN's recurrent layers also do."""
        return self.error.reduction is Reduction.CONVOLUTION

    @property
    def works_in_tiles(self) -> bool:
        """Whether its kernel may multiply a NaN by padding of its own, and so spread it further than the formula."""
        return self.is_convolution or self.has(OpFlag.ATTENTION)

    @property
    def is_dropout(self) -> bool:
        """Whether it is a dropout that returns its mask."""
        return self.draw is not None and self.draw.distribution is Distribution.DROPOUT

    @property
    def tracked_draw(self) -> int | None:
        """The position of the output that must not repeat the previous call's. None if the draws are not tracked."""
        if self.draw is None or not self.draw.tracked:
            return None
        return 1 if self.is_dropout else 0

    @property
    def prepares_data(self) -> bool:
        """Whether it only makes, gathers or moves data, as the thread of a data loader does."""
        if self.draw is not None:
            return self.draw.tracked or self.draw.distribution is Distribution.INTEGERS_OF_DTYPE
        moves = self.kind is OpKind.EXACT and (self.has(OpFlag.PLAIN_COPY) or not self.is_elementwise)
        return moves or self.kind is OpKind.CAST

    def possibly_written(self, op: Overload) -> frozenset[str]:
        """Return the names of the arguments that this overload may write, whether its schema declares that or not."""
        arguments = (argument for argument in op._schema.arguments if argument.name in _UNDECLARED_WRITES)
        # A backward operator is given the forward call's `out` and statistics as positional inputs.
        return written_arguments(op).union(each.name for each in arguments if each.kwarg_only or not self.is_backward)

    def is_exact(self, arguments: Arguments) -> bool:
        """Return whether a call with these arguments has exactly one correct result."""
        if self.kind is OpKind.SCATTER:
            return not any(arguments.get(name) for name in _REDUCING_ARGUMENTS)
        return self.kind in (OpKind.EXACT, OpKind.CAST)

    def is_random(self, arguments: Arguments) -> bool:
        """Return whether a call draws random numbers.

        `arguments` must include the defaults, because attention, for example, draws only if `dropout_p` is not 0.
        """
        if KEPT_WEIGHTS in arguments and self.attention and self.attention.hidden_mask:
            return False  # what it drew has been recovered
        if "keep_prob" in arguments:
            return bool(arguments["keep_prob"] < 1)
        # `p` is a dropout rate, unless it is a parameter of the distribution, as in `bernoulli`.
        names = (*_RANDOM_SWITCHES, "p") if self.draw is None or self.is_dropout else _RANDOM_SWITCHES
        return self.has(OpFlag.CAN_DRAW) and all(arguments[name] for name in names if arguments.get(name) is not None)

    def may_draw(self, arguments: Arguments) -> bool:
        """Return whether running a call might advance a random generator. In doubt, the answer is yes."""
        if self.is_aten or "keep_prob" in arguments:
            return self.is_random(arguments)
        # A backward operator is given the rate together with the mask.
        values = (value for name, value in arguments.items() if _RANDOM_HINTS.fullmatch(name) and not self.is_backward)
        has_hint = "seed" in arguments or any(isinstance(value, Tensor) or value for value in values)
        return has_hint or self.has(OpFlag.TAGGED_RANDOM) or self.is_random(arguments)

    def unspecified_outputs(self, arguments: Arguments) -> set[int]:
        """Return the positions, among the flattened results, of the outputs that may hold anything."""
        positions = set(self.unspecified(arguments) if callable(self.unspecified) else self.unspecified)
        for name in _OUTPUT_MASKS:
            if isinstance(wanted := arguments.get(name), list):
                positions |= {position for position, flag in enumerate(wanted) if flag is False}
        return positions

    def unscreened_outputs(self, arguments: Arguments) -> set[int]:
        """Return the positions of the outputs in which a NaN or an infinity means nothing."""
        auxiliary = () if self.screened_outputs is None else range(self.screened_outputs, _MAX_OUTPUTS)
        return self.unspecified_outputs(arguments).union(auxiliary)

    def matmul_operands(self, arguments: Arguments) -> list[MatmulOperands]:
        """Return the operands of each output. The list is empty unless the call multiplies real matrices."""
        return checked_operands(self.operands, arguments) if self.operands else []

    def kink_gradient_varies(self, *torch_versions: str) -> bool:
        """Return whether either side's slope is correct at a kink, because one of these releases is an older one."""
        if self.kink_changed_in is None:
            return False
        matches = (re.search(r"(\d+)\.(\d+)", version) for version in torch_versions)
        return any(match and (int(match[1]), int(match[2])) < self.kink_changed_in for match in matches)


def as_attention(spec: OpSpec) -> OpSpec:
    """Return the spec with what the check allows any attention: -inf as a mask, NaN spread by tiles, fp16 underflow."""
    return replace(spec, flags=spec.flags | OpFlag.ATTENTION, error=combined(spec.error, ATTENTION))

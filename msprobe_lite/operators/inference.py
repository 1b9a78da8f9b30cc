"""Completes an operator's spec with what its schema, its tags and its namespace say.

Nothing here looks for words in a name, so an operator gets the same verdict whatever it is called.
"""

import re
from dataclasses import replace

import torch

from msprobe_lite.operators.define import DEFINITIONS
from msprobe_lite.operators.names import bare_name, is_foreach, namespace
from msprobe_lite.operators.schema import Overload, find_overload, written_arguments
from msprobe_lite.operators.slicing.plan import SliceRule
from msprobe_lite.operators.slicing.rules import foreach, pointwise
from msprobe_lite.operators.spec import Amplifier, OpFlag, OpKind, OpSpec

_BOOKKEEPING_NAMESPACES = {"prim", "profiler", "streams", "debug_mode_ops"}
_COLLECTIVE_NAMESPACES = {
    *("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd"),
    *("_dtensor", "symm_mem", "npu_custom_dist"),
}
# The beginnings of the names of string arguments that select a process group.
_COMMUNICATOR_ARGUMENTS = ("hcom", "group")
# The usual names for the gradient that a backward operator is given, and for the inputs of attention.
_GRADIENT_INPUT = re.compile(r"grad\w*|\w+_grad|gO|d(y|o|_?out)(_opt)?")
_ATTENTION_INPUTS = ({"query", "key", "value"}, {"q", "k", "v"})
# Torch marks these groups of its own operators by a prefix, and adds to them in each release. None changes a bound.
_ATEN_GROUPS = {
    "_foreach_": OpFlag.FOREACH | OpFlag.SPLITS_BY_POSITION,
    "linalg_": OpFlag.LAZY_CONJUGATES | OpFlag.KEEP_WHOLE,
    "_linalg_": OpFlag.LAZY_CONJUGATES,
    "fft_": OpFlag.LAZY_CONJUGATES,
    "_fft_": OpFlag.LAZY_CONJUGATES,
    # These use a tensor's bytes as an address.
    "fbgemm_": OpFlag.UNSAFE_TO_REPLAY,
    # Torch's tests of itself may do anything.
    "_test_": OpFlag.UNSAFE_TO_REPLAY,
}


def with_inferred_fields(spec: OpSpec, op: str, overload: Overload | None) -> OpSpec:
    """Return the declared spec with the facts that need no definition.

    Args:
        spec: What the definitions say.
        op: The operator's name, as in `Call.op`.
        overload: The operator itself, if this process has it.
    """
    spec = replace(spec, flags=spec.flags | _namespace_flags(op))
    if namespace(op) in _BOOKKEEPING_NAMESPACES:
        spec = replace(spec, kind=OpKind.NO_COMPUTE)
    if spec.reference and "self" in spec.reference.writes:
        spec = replace(spec, flags=spec.flags | OpFlag.IN_PLACE)
    if overload is None:
        return replace(spec, flags=spec.flags | OpFlag.UNSAFE_TO_REPLAY)
    spec = replace(
        spec,
        kind=_kind(spec, overload),
        flags=spec.flags | _schema_flags(spec, overload),
        slicing=spec.slicing or _default_slicing(spec, overload),
    )
    is_unknown = spec.is_third_party and (spec.reference is None or not spec.reference.is_built_in)
    if is_unknown and any(names <= _tensor_inputs(overload) for names in _ATTENTION_INPUTS):
        # Another library's attention also pads its statistics. This spares it false alarms, and widens no bound.
        screened_outputs = 3 if spec.is_backward else 1
        return replace(spec, screened_outputs=screened_outputs, amplifies=spec.amplifies | Amplifier.SOFTMAX)
    return spec


def _namespace_flags(op: str) -> OpFlag:
    if namespace(op) in _COLLECTIVE_NAMESPACES:
        return OpFlag.COMMUNICATES
    groups = _ATEN_GROUPS.items() if namespace(op) == "aten" else ()
    return next((flags for prefix, flags in groups if bare_name(op).startswith(prefix)), OpFlag.NONE)


def _kind(spec: OpSpec, overload: Overload) -> OpKind:
    # Such as `promote_types`, or the query for its version that a library makes when it is imported.
    is_query = not _has_tensors(overload) and (spec.is_aten or bool(overload._schema.returns))
    if spec.kind is OpKind.NO_COMPUTE or is_query:
        return OpKind.NO_COMPUTE
    # A declared kind wins: `reshape` and `to` copy when they must, although their schemas say "view".
    if torch.Tag.inplace_view in overload.tags or (overload.is_view and spec.kind is OpKind.FLOATING):
        return OpKind.VIEW
    return spec.kind


def _schema_flags(spec: OpSpec, overload: Overload) -> OpFlag:
    is_seeded = torch.Tag.nondeterministic_seeded in overload.tags
    # TorchScript's own operators, such as `manual_seed`, have no kernel. One without tensors can only be a setting.
    has_kernel = torch._C._dispatch_has_kernel(overload.name()) and _has_tensors(overload)
    facts = {
        # Tags outside aten decide nothing: torch_npu's are wrong in both directions, and a server does not have them.
        OpFlag.ELEMENTWISE: spec.is_aten and torch.Tag.pointwise in overload.tags,
        OpFlag.CAN_DRAW: spec.is_aten and is_seeded,
        OpFlag.TAGGED_RANDOM: is_seeded,
        OpFlag.IN_PLACE: "self" in written_arguments(overload),
        OpFlag.BACKWARD: not spec.error.optimizer and any(map(_GRADIENT_INPUT.fullmatch, _tensor_inputs(overload))),
        OpFlag.UNSAFE_TO_REPLAY: not has_kernel,
        OpFlag.COMMUNICATES: _names_a_process_group(overload),
    }
    return OpFlag(sum(flag.value for flag, holds in facts.items() if holds))


def _has_tensors(overload: Overload) -> bool:
    return any("Tensor" in str(value.type) for value in (*overload._schema.arguments, *overload._schema.returns))


def _tensor_inputs(overload: Overload) -> set[str]:
    arguments = (argument for argument in overload._schema.arguments if "Tensor" in str(argument.type))
    return {argument.name for argument in arguments} - written_arguments(overload)


def _names_a_process_group(overload: Overload) -> bool:
    # FSDP's copies name a group only to choose an allocator.
    return overload.namespace != "fsdp" and any(
        argument.name.startswith(_COMMUNICATOR_ARGUMENTS) and "str" in str(argument.type)
        for argument in overload._schema.arguments
    )


def _default_slicing(spec: OpSpec, overload: Overload) -> SliceRule | None:
    """Return the rule for an aten operator that is elementwise, or that applies such an operator to a list."""
    if not is_foreach(str(overload)):
        # Many in-place forms, such as `eq_`, lack the tag that their plain forms have.
        plain = find_overload(f"aten.{spec.short_name}.{overload._overloadname}") if spec.is_aten else None
        forms = [overload, plain] if plain and "self" in written_arguments(overload) else [overload]
        return pointwise.broadcasting if spec.is_aten and any(map(_is_tagged_pointwise, forms)) else None
    if DEFINITIONS.get(spec.name, {}).get("slicing") is pointwise.broadcasting:
        return foreach.elementwise
    packet = getattr(torch.ops.aten, spec.short_name, None)
    is_tagged = packet is not None and any(_is_tagged_pointwise(getattr(packet, name)) for name in packet.overloads())
    return foreach.elementwise if is_tagged else None


def _is_tagged_pointwise(overload: Overload) -> bool:
    return torch.Tag.pointwise in overload.tags and torch.Tag.nondeterministic_seeded not in overload.tags

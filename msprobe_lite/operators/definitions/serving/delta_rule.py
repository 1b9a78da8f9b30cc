"""Defines the gated delta rule and its convolution, as Qwen3-Next uses them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions.serving import delta_rule
from msprobe_lite.operators.attention.paging import SlotWrites, integers
from msprobe_lite.operators.define import define
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.serving import delta_rule as delta_slicing
from msprobe_lite.operators.spec import OpFlag

_KEY_HEADS, _HEADS, _WIDTH = 2, 4, 32
# vllm-ascend's names for the arguments of the convolution.
_CONVOLUTION_NAMES = {
    "conv_state": "conv_states",
    "initial_state_mode_opt": "has_initial_state",
    **{f"{name}_opt": name for name in ("bias", "query_start_loc", "cache_indices", "num_accepted_tokens")},
}


def _slots_by_sequence(arguments: Arguments, slots: Tensor, *, has_start: bool) -> Tensor:
    """Return the slots of each sequence's tokens, with -1 for any other token, and for a slot's repeats within one."""
    counted, given = torch.full((slots.numel(),), -1), slots.flatten().tolist()
    lengths = integers(arguments.get("actual_seq_lengths"))
    for span in () if lengths is None else delta_rule.token_spans(lengths.tolist(), has_start=has_start):
        for slot, token in {given[token]: token for token in span if token < len(given)}.items():
            counted[token] = slot
    return counted


def _lines_by_sequence(arguments: Arguments, lines: Tensor) -> Tensor:
    """Return each sequence's line of the convolution's cache, or -1 if the sequence is padding."""
    lines = delta_rule.first_column(lines)
    starts = integers(arguments.get("query_start_loc", arguments.get("query_start_loc_opt")))
    if starts is not None:
        lines = lines[: len(starts) - 1].masked_fill(starts.diff()[: len(lines)] <= 0, -1)
    return lines.masked_fill(lines == arguments["pad_slot_id"], -1)


def _ints(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _unit_vectors(make: SampleMaker, *shape: int) -> Tensor:
    return functional.normalize(make.contiguous(*shape).double(), dim=-1).to(make.dtype)


def _gates(make: SampleMaker, *shape: int) -> Tensor:
    return -make.probabilities(*shape).to(make.statistic_dtype).contiguous() / 8


def _tokens(make: SampleMaker, tokens: int) -> tuple[list[Tensor], dict[str, Any]]:
    """Return the query, the key and the value, and the gates and the scale by name."""
    inputs = [_unit_vectors(make, tokens, _KEY_HEADS, _WIDTH) for _ in range(2)]
    options = {"beta": make.probabilities(tokens, _HEADS).contiguous(), "g": _gates(make, tokens, _HEADS), "scale": 0.2}
    return [*inputs, make.contiguous(tokens, _HEADS, _WIDTH)], options


def _recurrent_samples(make: SampleMaker, *, has_start: bool = False) -> Samples:
    for lengths, accepted in (([1, 1, 1], None), ([3, 2], _ints([2, make.choice(1, 2)]))):
        inputs, options = _tokens(make, sum(lengths))
        options["ssm_state_indices"] = make.permutation(6, torch.int32)[: sum(lengths)]
        options |= {"actual_seq_lengths": _ints([0] * has_start + lengths), "num_accepted_tokens": accepted}
        yield Sample(*inputs, make.contiguous(6, _HEADS, _WIDTH, _WIDTH), **options)


def _whole_sequence_samples(make: SampleMaker) -> Samples:
    lengths = [make.choice(3, 64), 70]
    inputs, options = _tokens(make, sum(lengths))
    initial_state = make.contiguous(2, _HEADS, _WIDTH, _WIDTH)
    yield Sample(*inputs, **options, initial_state=initial_state, actual_seq_lengths=_ints(lengths))


def _chunked(make: SampleMaker) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Return a key and a value of two sequences in three chunks, and the arguments that describe the chunks."""
    gates = torch.cat([each.cumsum(-1) for each in _gates(make, 1, 2, 75).split([5, 64, 6], -1)], -1)
    options = {"g": gates, "cu_seqlens": [0, 5, 75], "chunk_indices": [0, 0, 1, 0, 1, 1], "chunk_size": 64}
    return _unit_vectors(make, 1, 1, 75, 128), make.contiguous(1, 2, 75, 128), options


def _chunk_state_samples(make: SampleMaker) -> Samples:
    key, value, options = _chunked(make)
    initial_state = make.contiguous(2, 2, 128, 128).to(make.statistic_dtype)
    weights = _unit_vectors(make, 1, 2, 75, 128) / 2
    yield Sample(key, weights, value, **options, initial_state=initial_state, output_final_state=True)


def _chunk_output_samples(make: SampleMaker) -> Samples:
    key, value, options = _chunked(make)
    yield Sample(_unit_vectors(make, *key.shape), key, value, make.contiguous(1, 2, 3, 128, 128), 0.1, **options)


def _convolution_samples(make: SampleMaker, *, has_output: bool = False) -> Samples:
    # A prefill, a step of decoding, and a speculative one.
    for ends, run_mode, accepted in (([2, 9, 14], 0, None), ([1, 2, 3], 1, None), ([3, 6, 9], 1, _ints([1, 3, 2]))):
        x, lines = make.contiguous(ends[-1], 32), make.permutation(5, torch.int32)[:3]
        inputs = [x, make.contiguous(4, 32), make.contiguous(5, 5, 32), make.maybe(make.contiguous(32))]
        continues = None if run_mode else torch.tensor([True, False, True])
        output = [make.contiguous(*x.shape)] * has_output
        yield Sample(*output, *inputs, _ints([0, *ends]), lines, continues, accepted, 1, -1, run_mode)


def _states(state: str, slots: str, counted: Any) -> SlotWrites:
    return SlotWrites(caches=(state,), slots=slots, block_size=lambda arguments: 1, counted=counted)


def _recurrent(*, has_start: bool) -> dict[str, Any]:
    return {
        "flags": OpFlag.UNWRITTEN_GAPS,
        "reference": Reference(partial(delta_rule.recurrent_gated_delta_rule, has_start=has_start), writes={"state"}),
        "paging": _states("state", "ssm_state_indices", partial(_slots_by_sequence, has_start=has_start)),
        "slicing": delta_slicing.recurrent,
        "sample_inputs": partial(_recurrent_samples, has_start=has_start),
    }


define(
    "npu::npu_recurrent_gated_delta_rule",
    **_recurrent(has_start=False),
    confirmed="op-plugin's `test_npu_recurrent_gated_delta_rule.py`",
)
define(
    "_C_ascend::npu_recurrent_gated_delta_rule",
    schema="(Tensor query, Tensor key, Tensor value, Tensor(a!) state, *, Tensor? beta=None, float? scale=None, "
    "Tensor? actual_seq_lengths=None, Tensor? ssm_state_indices=None, Tensor? num_accepted_tokens=None, "
    "Tensor? g=None, Tensor? gk=None) -> Tensor",
    **_recurrent(has_start=True),
    confirmed="vllm-ascend's `test_recurrent_gated_delta_rule.py`",
)
define(
    "npu::npu_chunk_gated_delta_rule",
    flags=OpFlag.UNWRITTEN_GAPS,
    reference=Reference(delta_rule.chunk_gated_delta_rule),
    slicing=delta_slicing.whole_sequences,
    sample_inputs=_whole_sequence_samples,
    confirmed="op-plugin's `test_npu_chunk_gated_delta_rule.py`",
)
define(
    "_C_ascend::chunk_gated_delta_rule_fwd_h",
    schema="(Tensor k, Tensor w, Tensor u, Tensor? g=None, *, Tensor? gk=None, Tensor? initial_state=None, "
    "bool? output_final_state=False, int? chunk_size=None, bool? save_new_value=True, int[]? cu_seqlens=None, "
    "int[]? chunk_indices=None, bool? use_exp2=False, bool? transpose_state_layout=False) -> (Tensor, Tensor, Tensor)",
    reference=Reference(delta_rule.chunk_states),
    slicing=delta_slicing.by_chunk,
    sample_inputs=_chunk_state_samples,
    confirmed="vllm-ascend's `test_chunk_gated_delta_rule_fwd_h_aclnn.py`",
)
# vllm-ascend's test of this kernel subtracts the gates the other way round than the kernel and its plain-torch path do.
define(
    "_C_ascend::chunk_fwd_o",
    schema="(Tensor q, Tensor k, Tensor v, Tensor h, float scale, *, Tensor? g=None, Tensor? g_gamma=None, "
    "int[]? cu_seqlens=None, int[]? chunk_indices=None, int? chunk_size=None, bool? transpose_state_layout=False) "
    "-> Tensor",
    reference=Reference(delta_rule.chunk_outputs),
    slicing=delta_slicing.by_chunk,
    sample_inputs=_chunk_output_samples,
)
define(
    "npu::causal_conv1d",
    schema="(Tensor x, Tensor weight, Tensor conv_states, Tensor? bias=None, Tensor? query_start_loc=None, "
    "Tensor? cache_indices=None, Tensor? has_initial_state=None, Tensor? num_accepted_tokens=None, "
    "int activation_mode=0, int pad_slot_id=-1, int run_mode=0) -> Tensor",
    flags=OpFlag.UNWRITTEN_GAPS,
    reference=Reference(delta_rule.causal_conv1d, writes={"conv_states"}),
    paging=_states("conv_states", "cache_indices", _lines_by_sequence),
    slicing=delta_slicing.convolution,
    sample_inputs=_convolution_samples,
    confirmed="sgl-kernel-npu's `test_conv1d_prefill.py`",
)
define(
    "_C_ascend::npu_causal_conv1d_custom",
    like="npu::causal_conv1d",
    schema="(Tensor output, Tensor x, Tensor weight, Tensor conv_state, Tensor? bias_opt, Tensor? query_start_loc_opt, "
    "Tensor? cache_indices_opt, Tensor? initial_state_mode_opt, Tensor? num_accepted_tokens_opt, "
    "int activation_mode, int pad_slot_id, int run_mode) -> Tensor",
    reference=Reference(delta_rule.causal_conv1d, writes={"output", "conv_state"}, renames=_CONVOLUTION_NAMES),
    paging=_states("conv_state", "cache_indices_opt", _lines_by_sequence),
    sample_inputs=partial(_convolution_samples, has_output=True),
    confirmed="vllm-ascend's `test_causal_conv1d.py`",
)

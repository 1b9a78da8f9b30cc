"""Tests every operator's spec. A new definition with `sample_inputs` is covered without any change here.

test_define.py requires a reason for each error model that is wider than the default.
"""

import random
from itertools import islice

import pytest
import torch
from helpers.calls import capturing, tampered
from helpers.samples import (
    NO_CPU_KERNEL,
    SAMPLED,
    SAMPLED_ON_CPU,
    SLICED,
    SLICED_ON_CPU,
    SPECS,
    bound_sample,
    overloads,
    run_reference,
    sample_calls,
    samples_of,
    sliceable_calls,
)
from helpers.slices import (
    assert_slice_matches,
    outputs_to_produce,
    random_indices,
    random_position,
    slicers_of,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from msprobe_lite.capture.snapshot.call import CallSnapshot
from msprobe_lite.compare.checking import check
from msprobe_lite.operators.define import DEFINITIONS, EXTRA_SCHEMAS, known_overloads
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import with_defaults
from msprobe_lite.records.call import Call, TensorSnapshot
from msprobe_lite.records.result import Status
from msprobe_lite.records.tree import leaves

# Sequence lengths and the scalars of a foreach call are on the host, even when they are tensors.
ON_HOST = ("actual_seq_qlen", "actual_seq_kvlen", "seq_len", "seqlen", "scalars")
# The outputs that a slicing rule may leave out.
NOT_SLICED = {
    "aten::_scaled_dot_product_attention_math": {"output 1"},  # the attention weights
    "npu::npu_cross_entropy_loss": {"output 0"},  # a sum or a mean over all rows
    "npu::npu_fusion_attention_grad": {"output 4"},  # the sink's gradient
    "npu::npu_fusion_attention_grad_v2": {"output 6"},
    "npu::npu_fusion_attention_grad_v3": {"output 4"},
}


def test_every_name_has_a_schema():
    for name in SPECS.keys() - EXTRA_SCHEMAS.keys():
        if name.startswith("npu::") or SPECS[name].sample_inputs:
            assert overloads(name.replace("::", ".")), name
        else:  # it may belong to another release of torch
            assert name.partition(".")[0] in known_overloads(), name


@pytest.mark.slow
def test_every_reference_and_slicing_rule_is_used_by_a_sample():
    called = [(str(op).replace(".", "::", 1), lookup(op)) for name in SAMPLED for op, _ in sample_calls(name)]
    references = {id(spec.reference) for _, spec in called}
    names = {each for name, spec in called for each in (name, name.partition(".")[0], spec.name)}
    for name, fields in DEFINITIONS.items():
        if "reference" in fields:
            assert name in SAMPLED and id(fields["reference"]) in references, name
        if "slicing" in fields:
            assert name in names, name


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLED)
def test_samples_depend_only_on_their_seed_and_exist_in_every_dtype(name):
    states = torch.get_rng_state(), random.getstate()
    first, second = (
        [leaf for _, each in sample_calls(name, dtype=torch.bfloat16) for leaf in leaves(each)] for _ in range(2)
    )
    for (label, one), (_, other) in zip(first, second, strict=True):
        assert label == "workspace" or (torch.equal(one, other) if torch.is_tensor(one) else one == other), label
    assert sample_calls(name, dtype=torch.float16)
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


def wrong(values):
    if values.dtype == torch.bool:
        return ~values
    return values + 1 + values.abs() if values.is_floating_point() or values.is_complex() else values + 1


def assert_only_the_correct_result_passes(call):
    result = check(call)
    assert result.status is Status.PASS and result.outputs, (call.op, result.message)
    unspecified = lookup(call.op).unspecified_outputs(with_defaults(overloads(call.op)[0], call.arguments))
    outputs = [
        number
        for number, (_, value) in enumerate(leaves(call.result))
        if isinstance(value, TensorSnapshot) and value.nbytes and number not in unspecified
    ]
    assert outputs or call.mutated, call.op
    for which in (*outputs, *(call.mutated.keys() - {"workspace"})):
        assert check(tampered(call, wrong, which)).status is Status.ERROR, (call.op, which)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLED_ON_CPU)
def test_a_correct_output_passes_and_each_wrong_output_is_an_error(name):
    for op, arguments in sample_calls(name, dtype=torch.float32):
        snapshot = CallSnapshot(Call(str(op)), arguments)
        assert_only_the_correct_result_passes(snapshot.finish(run_reference(op, arguments)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_same_holds_on_torchs_own_samples_for_operators_that_have_none():
    from torch.testing._internal.common_methods_invocations import op_db

    unsampled = {spec.name for spec in SPECS.values() if spec.computes and spec.is_aten and not spec.draw}
    unsampled -= {SPECS[name].name for name in SAMPLED}
    stems, tested = {name.removeprefix("aten::").lstrip("_").removesuffix("_backward") for name in unsampled}, set()
    for info in op_db:
        stem = info.name.removeprefix("nn.functional.").replace(".", "_")
        if stem not in stems or not info.supports_dtype(torch.float32, "cpu"):
            continue
        for sample in islice(info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd), 4):
            with capturing() as calls:
                output = tree_leaves(info(sample.input, *sample.args, **sample.kwargs))[0]
                if torch.is_tensor(output) and output.requires_grad:
                    output.backward(torch.ones_like(output))
            for call in calls:
                nbytes = sum(value.nbytes for _, value in leaves(call.result) if isinstance(value, TensorSnapshot))
                if lookup(call.op).name in unsampled and 0 < nbytes < 1 << 16:
                    assert_only_the_correct_result_passes(call)
                    tested.add(lookup(call.op).name)
    assert len(tested) >= 35


@pytest.mark.slow
@pytest.mark.parametrize("name", SLICED_ON_CPU)
def test_slices_agree_with_the_whole_call(name):
    random.seed(0)
    for seed in range(8):
        for sample in samples_of(name, seed):
            op, arguments = bound_sample(name, sample)
            position = random_position(op, arguments)
            count = len(slicers_of(op, arguments, position))
            assert bool(count) == sample.is_sliceable, (op, seed)
            if not count or lookup(op).is_random(with_defaults(op, arguments)):
                continue  # test_slicer.py checks the slice of a draw by its distribution
            produced, estimates = zip(
                *(assert_slice_matches(op, arguments, position, n) for n in range(count)), strict=True
            )
            missing = outputs_to_produce(op, arguments, position).difference(*produced)
            assert missing <= NOT_SLICED.get(name, set()) and min(estimates) > 0.4, (op, seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", SLICED)
def test_slicing_reads_no_value(name):
    def to_meta(value):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), value)

    random.seed(0)
    for op, real in (call for seed in range(2) for call in sliceable_calls(name, seed)):
        on_host = ON_HOST + ("query_start_loc", "seq_lens") * name.startswith("_C::cpu_")
        arguments = {key: value if key in on_host else to_meta(value) for key, value in real.items()}
        result = None if name in NO_CPU_KERNEL else to_meta(run_reference(op, real))
        slicers = slicers_of(op, arguments, random_position(op, arguments))
        assert slicers, op
        for slicer in slicers:
            indices = to_meta(random_indices(slicer))
            assert slicer.slice_arguments(arguments, indices).keys() >= arguments.keys()
            assert all(each is None or each.is_meta for each in tree_leaves(slicer.slice_result(result, indices)))

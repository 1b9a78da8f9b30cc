"""Tests that the options of `bench` decide a verdict, and that the operator's name does not."""

import pytest
import torch
from helpers.calls import capturing
from helpers.references import call_with_result, expect
from helpers.user_references import forget_references  # noqa: F401

from msprobe_lite import bench
from msprobe_lite.compare.checking import check
from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.result import Status

LIBRARY = torch.library.Library("bench_tests", "FRAGMENT")
LIBRARY.define("project(Tensor x, Tensor weight) -> (Tensor, Tensor)")
LIBRARY.define("shift(Tensor x, Tensor bias) -> Tensor")


def project(x, weight):
    return x @ weight, x.sum(0)


def shift(x, bias):
    return x + bias


LIBRARY.impl("project", project, "CPU")
LIBRARY.impl("shift", shift, "CPU")


def result_of(name, function, result, options, **arguments):
    """Register the reference, and check a call in which the device gave this result."""
    bench(f"myops::{name}", **options)(function)
    return check(call_with_result(f"myops.{name}", result, **arguments))


def column_sum_off_by_3_percent(name, **options):
    x = (torch.randn(4096, 8, generator=torch.Generator().manual_seed(0)) + 1).bfloat16()
    total = x.double().sum(0)
    total[5] *= 1.03
    return result_of(name, lambda x: x.sum(0), total.bfloat16(), options, x=x)


def test_a_name_does_not_change_a_verdict():
    names = "colsum colsum_grad colsum_backward batch_norm_backward attention rnn dropout log colsum_ colsum_like"
    results = [column_sum_off_by_3_percent(name) for name in names.split()]
    assert {result.status for result in results} == {Status.ERROR}
    assert len({(result.message, result.outputs[0].bound_used) for result in results}) == 1


def test_partial_sums_widens_the_bound_of_a_long_sum():
    assert column_sum_off_by_3_percent("colsum", partial_sums=True).status is Status.PASS


@pytest.mark.parametrize(("exact", "status"), [(False, Status.PASS), (True, Status.ERROR)])
def test_exact_allows_no_error(exact, status):
    x = torch.rand(64) + 1
    copy = x.clone()
    copy[3] += 2e-6
    assert result_of("copy", lambda x: x.clone(), copy, {"exact": exact}, x=x).status is status


@pytest.mark.parametrize(("elementwise", "status"), [(False, Status.PASS), (True, Status.ERROR)])
def test_elementwise_keeps_a_large_neighbour_from_widening_the_bound(elementwise, status):
    x = torch.rand(64)
    x[0] = 1e4
    doubled = 2 * x
    doubled[3] += 1e-3
    assert result_of("double", lambda x: 2 * x, doubled, {"elementwise": elementwise}, x=x).status is status


@pytest.mark.parametrize(("attention", "status"), [(False, Status.ERROR), (True, Status.WARNING)])
def test_attention_may_spread_a_nan_that_came_in(attention, status):
    def attend(scores, value):
        return scores.softmax(-1) @ value

    scores, value = torch.randn(8, 8), torch.randn(8, 4)
    scores[0, 0] = torch.nan
    # The second output has no NaN in the reference.
    result = [attend(scores, value), torch.full((8, 4), torch.nan)]
    options = {"attention": attention}
    checked = result_of(
        "fused", lambda scores, value: (attend(scores, value), 2 * value), result, options, scores=scores, value=value
    )
    assert checked.status is status


@pytest.mark.parametrize(("p", "status"), [(0.5, Status.SKIP), (0.0, Status.ERROR)])
def test_a_random_operator_is_checked_only_while_it_draws_nothing(p, status):
    x = torch.randn(64)
    assert result_of("noisy", lambda x, p: x.clone(), x.relu(), {"random": True}, x=x, p=p).status is status


@pytest.mark.parametrize(("positions", "status"), [((), Status.ERROR), ([1], Status.PASS)])
def test_an_unspecified_output_may_hold_anything(positions, status):
    x = torch.randn(8)
    result, options = [2 * x, torch.full((8,), torch.nan)], {"unspecified_outputs": positions}
    assert result_of("with_workspace", lambda x: (2 * x, 3 * x), result, options, x=x).status is status


def captured(op, *arguments):
    """Return the call as it is sent when it is too large to send whole."""
    with capturing(sample_all=False, step_bytes=4 << 20) as calls:
        op(*arguments)
    (call,) = calls
    return call


@pytest.mark.parametrize("error", [0, 1])
def test_slice_dims_lets_a_large_call_be_checked(error):
    dims = {"x": -2, "output 0": 0}
    bench("bench_tests::project", slice_dims=dims)(lambda x, weight: (x @ weight + error, x.sum(0)))
    call = captured(torch.ops.bench_tests.project, torch.randn(8192, 16), torch.randn(16, 8))
    assert call.slices
    for each in call.slices:
        assert each.arguments["x"].shape[0] < 200 and each.arguments["weight"].shape == (16, 8)
        assert each.result[1] is None
    expect(Status.ERROR if error else Status.PASS, call, "cpu")


def test_a_large_elementwise_call_is_sliced_without_slice_dims():
    bench("bench_tests::shift", elementwise=True)(shift)
    call = captured(torch.ops.bench_tests.shift, torch.randn(8192, 16), torch.randn(16))
    assert call.slices
    expect(Status.PASS, call, "cpu")


def test_a_large_call_without_a_slicing_option_is_skipped():
    bench("bench_tests::shift")(shift)
    expect(Status.SKIP, captured(torch.ops.bench_tests.shift, torch.randn(8192, 16), torch.randn(16)), "cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slice_dims": {"y": 0, "output 0": 0}}, "names 'y', which is neither a parameter nor an output"),
        ({"slice_dims": {"x": 0}}, "needs an argument and an output"),
        ({"slice_dims": {"x": 0, "output 0": -1}}, "counts an output's dimensions from 0"),
        ({"slice_dims": {"x": 0}, "writes": "weight"}, "must name 'weight', because the operator writes it"),
    ],
)
def test_slice_dims_that_cannot_work_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        bench("myops::project", **options)(project)
    assert lookup("myops.project.default").reference is None


@pytest.mark.parametrize("name", ["npu::npu_linear", "myops::shift"])
def test_a_second_reference_is_an_error(name):
    bench("myops::shift")(shift)
    with pytest.raises(ValueError, match=f"{name} has a reference already"):
        bench(name)(shift)


def test_a_malformed_name_is_an_error():
    with pytest.raises(ValueError, match="is not an operator's name"):
        bench("myops.shift")


def test_a_reference_for_a_defined_operator_keeps_the_rest_of_its_definition():
    bench("npu::npu_incre_flash_attention")(shift)
    spec = lookup("npu.npu_incre_flash_attention.default")
    assert spec.reference.function is shift and spec.works_in_tiles and spec.error.underflows_in_fp16

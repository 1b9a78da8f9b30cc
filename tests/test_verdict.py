"""Each rule lets a right result pass, in every form that it may take, and catches a wrong one."""

import math
from dataclasses import replace

import pytest
import torch
from support import call_of, capturing, tampered
from torch import nn
from torch.nn import functional

from msprobe_lite.compare import check
from msprobe_lite.records.call import Call
from msprobe_lite.records.origin import Device, Origin
from msprobe_lite.records.policy import KnownIssue, Policy, Tolerance
from msprobe_lite.records.result import Status
from msprobe_lite.testing.device import _FaultyDevice

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def assert_verdict(call, status, words="", policy=None):
    result = check(call, "cpu", policy or Policy())
    assert (result.status, words in result.message) == (status, True), result.message


def nudged(index, by):
    def change(values):
        values[index] += by

    return change


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64])
def test_one_wrong_element_is_found_and_described(dtype):
    call = call_of(torch.mm, torch.randn(40, 64).to(dtype), torch.randn(64, 30).to(dtype))
    assert_verdict(call, Status.PASS)
    assert_verdict(tampered(call, nudged((7, 12), 4)), Status.ERROR, "1 of 1,200 elements is off, at [7, 12]: got ")


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_another_order_of_summation_passes(dtype):
    left, right = torch.randn(6, 20000).to(dtype), torch.randn(20000, 5).to(dtype)
    total = torch.zeros(6, 5)
    for column, row in zip(left.float().T, right.float(), strict=True):
        total += column[:, None] * row
    assert_verdict(tampered(call_of(torch.mm, left, right), lambda _: total.to(dtype)), Status.PASS)


def test_a_formula_that_cancels_in_its_tail_passes():
    x = torch.linspace(-12, 3, 500)
    call = tampered(call_of(functional.gelu, x), lambda _: 0.5 * x * (1 + (x / math.sqrt(2)).erf()))
    assert_verdict(call, Status.PASS)


def test_a_gain_inside_every_bound_is_found_by_pooling():
    call = call_of(torch.mm, torch.randn(64, 64).bfloat16(), torch.randn(64, 64).bfloat16())
    assert_verdict(tampered(call, lambda values: values.float().mul(1.012).bfloat16()), Status.ERROR, "times their")


def test_rounding_always_toward_zero_is_a_warning():
    a, b = torch.randn(2, 2000).bfloat16()
    truncated = ((a.float() * b.float()).view(torch.int32) & -65536).view(torch.float32).bfloat16()
    assert_verdict(tampered(call_of(torch.mul, a, b), lambda _: truncated), Status.WARNING, "always toward zero")


def test_a_mask_does_not_widen_its_neighbours_bound():
    mask = torch.full((8, 8), torch.finfo(torch.float32).min).triu(1)
    call = call_of(torch.addmm, mask, torch.randn(8, 4), torch.randn(4, 8))
    assert_verdict(tampered(call, nudged((3, 1), 1e-3)), Status.ERROR, "at [3, 1]")


@pytest.mark.parametrize("size", [1e-4, 1e-7])
@pytest.mark.parametrize("share", [0.0, 0.5, 1.1])
def test_a_wrong_update_shows_however_small_beside_the_weight(size, share):
    weight, step = torch.rand(20000) + 1, torch.randn(20000)
    wrong, call = weight.add(step, alpha=size * share), call_of(weight.clone().add_, step, alpha=size)
    assert_verdict(call, Status.PASS)
    assert_verdict(tampered(call, lambda _: wrong), Status.ERROR)


@pytest.mark.parametrize(("value", "words"), [(math.nan, "got nan"), (math.inf, "got inf")])
def test_nan_and_infinity_must_match_in_place(value, words):
    call = call_of(torch.exp, torch.tensor([1.0, math.nan, math.inf, 2.0]))
    assert_verdict(call, Status.PASS)
    assert_verdict(tampered(call, nudged(0, value)), Status.ERROR, words)
    assert_verdict(tampered(call, torch.nan_to_num), Status.ERROR, "2 of 4")


def test_the_call_where_an_overflow_begins_is_reported_and_those_after_it_are_not():
    x = torch.tensor([1.0, 300.0]).half()
    with capturing() as calls:
        x.square().add(1)
    assert_verdict(calls[0], Status.WARNING, "finite inputs become inf here")
    assert_verdict(calls[1], Status.PASS)


def test_a_deliberate_mask_is_no_overflow():
    scores, lowest = torch.randn(4, 4), torch.full((4, 4), torch.finfo(torch.float32).min).triu(1)
    with capturing() as calls:
        scores.masked_fill(lowest < 0, -math.inf).softmax(-1)
        (lowest + lowest).log_softmax(-1)
        lowest.half()
        torch.full((2,), -math.inf)
        (lowest == 0).float().log()
    assert calls.not_passing() == []


@pytest.mark.parametrize(
    "work",
    [
        lambda: torch.tensor(2.0).sqrt(),
        lambda: torch.randn(0, 3).exp(),
        lambda: torch.randn(3, 0) @ torch.randn(0, 2),
        lambda: torch.randn(6, 5).T[::2].cumsum(0),
        lambda: torch.randn(5, dtype=torch.complex64).conj().exp(),
        lambda: torch.fft.rfft(torch.randn(4, 33)),
        lambda: torch.randn(9).to(torch.float8_e4m3fn).float(),
        lambda: torch.cat([torch.randn(9).to(torch.float8_e5m2)] * 2),
        lambda: torch.arange(7) / 3,
        lambda: torch.equal(torch.ones(2), torch.ones(2)),
        lambda: torch.tensor([3, 1, 3]).unique(return_counts=True),
        lambda: (x := torch.randn(4)).add_(x.view(4)),
    ],
)
def test_unusual_tensors_are_judged(work):
    with capturing() as calls:
        work()
    assert calls.not_passing() == []
    last = calls[-1].result
    if getattr(last, "nbytes", 0):
        doubled = (last.values.to(torch.complex128 if last.dtype.is_complex else torch.float64) * 2 + 1).to(last.dtype)
        assert_verdict(tampered(calls[-1], lambda _: doubled), Status.ERROR)


def test_movement_and_integers_are_exact():
    one_ulp = tampered(call_of(torch.cat, [torch.rand(3), torch.rand(2)]), lambda values: values.nextafter(values + 1))
    assert_verdict(one_ulp, Status.ERROR, "5 of 5")
    assert_verdict(tampered(call_of(torch.add, torch.tensor([2**60]), 1), nudged(0, -1)), Status.ERROR)


def test_shape_and_dtype_come_before_values():
    call = call_of(torch.mul, torch.ones(2, 3).half(), torch.ones(2, 3))
    assert_verdict(tampered(call, lambda values: values.T), Status.ERROR, "got shape (3, 2), expected (2, 3)")
    assert_verdict(tampered(call, torch.Tensor.half), Status.ERROR, "got dtype float16, expected float32")


TIED = torch.tensor([[5.0, 1.0, 5.0, 3.0]])


@pytest.mark.parametrize(
    ("work", "which", "valid", "invalid", "words"),
    [
        (lambda: TIED.max(1), 1, [2], [3], "does not point"),
        (lambda: TIED.argmax(), 0, 2, 4, "out of range"),
        (lambda: TIED.topk(2), 1, [[2, 0]], [[0, 0]], "occurs twice"),
        (lambda: TIED.sort(), 1, [[1, 3, 2, 0]], [[3, 1, 0, 2]], "does not point"),
        (lambda: TIED.sort(stable=True), 1, [[1, 3, 0, 2]], [[1, 3, 2, 0]], "stable order"),
        (lambda: TIED.cummax(1), 1, [[0, 0, 0, 0]], [[2, 0, 0, 0]], "points ahead"),
        (lambda: functional.max_pool2d(TIED[None], (1, 3), 1), 1, [[[2, 2]]], [[[0, 0]]], "outside its window"),
    ],
)
def test_tied_indices_must_be_valid_not_equal(work, which, valid, invalid, words):
    call = call_of(work)
    assert_verdict(tampered(call, lambda _: torch.tensor(valid), which), Status.PASS)
    assert_verdict(tampered(call, lambda _: torch.tensor(invalid), which), Status.ERROR, words)


def test_any_of_the_most_frequent_values_is_a_mode():
    call = call_of(torch.tensor([4, 7, 7, 4, 1]).mode)
    for value, index, status in ((7, 1, Status.PASS), (7, 0, Status.ERROR), (1, 4, Status.ERROR)):
        changed = tampered(call, lambda values, value=value: values.fill_(value))
        assert_verdict(tampered(changed, lambda indices, index=index: indices.fill_(index), 1), status)


def test_an_unsorted_topk_may_come_in_any_order():
    call = call_of(torch.randn(3, 20).topk, 4, sorted=False)
    flipped = tampered(call, lambda values: values.flip(1), 0)
    assert_verdict(tampered(flipped, lambda indices: indices.flip(1), 1), Status.PASS)
    assert_verdict(flipped, Status.ERROR)


def test_any_of_the_values_scattered_to_one_element_may_win():
    call = call_of(torch.zeros(3).index_put_, (torch.tensor([1, 1]),), torch.tensor([4.0, 5.0]))
    for value, status in ((4, Status.PASS), (5, Status.PASS), (9, Status.ERROR), (0, Status.ERROR)):
        assert_verdict(tampered(call, lambda _, value=value: torch.tensor([0.0, value, 0.0])), status)


@pytest.mark.parametrize(("factor", "vectors"), [(torch.linalg.eigh, 1), (torch.linalg.eig, 1), (torch.linalg.svd, 0)])
def test_the_sign_of_an_eigenvector_is_free_but_not_its_direction(factor, vectors):
    call = call_of(factor, torch.randn(2, 6, 6))
    flipped = tampered(call, torch.neg, vectors)
    assert_verdict(tampered(flipped, torch.neg, 2) if factor is torch.linalg.svd else flipped, Status.PASS)
    assert_verdict(tampered(call, nudged((1, 2, 3), 0.01), vectors), Status.ERROR, "is not")


def test_unspecified_outputs_are_ignored():
    with capturing() as calls:
        functional.logsigmoid(torch.randn(5))
    call = calls.one("log_sigmoid_forward")
    assert_verdict(tampered(call, lambda values: values[:0], 1), Status.PASS)
    assert_verdict(tampered(call, nudged(0, 1), 0), Status.ERROR)


def test_running_statistics_are_judged_though_the_schema_hides_them():
    with capturing() as calls:
        nn.BatchNorm1d(3)(torch.randn(8, 3))
    call = calls.one("native_batch_norm")
    assert_verdict(tampered(call, nudged(1, 0.01), "running_var"), Status.ERROR, "running_var: 1 of 3")
    assert_verdict(replace(call, changed={}), Status.ERROR, "still hold their old values")


@pytest.mark.parametrize("view", [lambda matrix: matrix[:, 1], lambda matrix: matrix[1]])
def test_memory_beside_a_written_view_must_not_change(view):
    def overrunning(right, tensor, value):
        tensor.as_strided((6,), (1,)).fill_(value)
        return right(tensor, value)

    assert_verdict(call_of(view(torch.zeros(4, 4)).fill_, 1.0), Status.PASS)
    with _FaultyDevice({"fill_": overrunning}):
        call = call_of(view(torch.zeros(4, 4)).fill_, 1.0)
    assert_verdict(call, Status.ERROR, "of the memory beside `self`")


def test_interleaved_outputs_do_not_trample_each_other():
    matrix = torch.ones(4, 2)
    assert_verdict(call_of(torch._foreach_mul_, [matrix[:, 0], matrix[:, 1]], 2.0), Status.PASS)


DRAWS = {
    "rand": lambda: torch.rand(20000),
    "randn": lambda: torch.randn(20000, dtype=torch.bfloat16),
    "normal_": lambda: torch.empty(20000).normal_(3, 0.02),
    "normal": lambda: torch.normal(torch.arange(20000.0), 2.0),
    "uniform_": lambda: torch.empty(20000, dtype=torch.float16).uniform_(-2, 5),
    "exponential_": lambda: torch.empty(20000).exponential_(2),
    "randint": lambda: torch.randint(3, 9, (20000,)),
    "random_": lambda: torch.empty(20000, dtype=torch.int64).random_(),
    "bernoulli": lambda: torch.bernoulli(torch.linspace(0, 1, 20000)),
    "randperm": lambda: torch.randperm(20000),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_operators_are_judged_by_their_distribution(name):
    call = call_of(DRAWS[name])
    assert_verdict(call, Status.PASS)
    assert_verdict(tampered(call, lambda values: torch.maximum(values, values.roll(1))), Status.ERROR)


def test_a_draw_that_repeats_itself_is_wrong():
    assert_verdict(tampered(call_of(torch.randn, 8192), lambda values: values[:2048].repeat(4)), Status.ERROR, "2,048")


def test_a_row_of_a_mask_that_was_never_drawn_is_wrong():
    call = call_of(torch.empty(200, 64).bernoulli_, 0.9)
    assert_verdict(tampered(call, lambda mask: mask.index_fill(0, torch.tensor(199), 0)), Status.ERROR, "in a row")


def test_reseeding_and_checkpointing_may_repeat_a_draw():
    with capturing() as calls:
        for _ in range(2):
            torch.manual_seed(5)
            torch.rand(5000)
        torch.rand(5000)
    assert [call.earlier_draw is not None for call in calls] == [False, False, True]
    assert calls.not_passing() == []


def test_dropout_must_agree_with_its_own_mask():
    call = call_of(torch.native_dropout, torch.randn(5000), 0.25, True)
    assert_verdict(call, Status.PASS)
    assert_verdict(tampered(call, lambda values: values * 0.75), Status.ERROR, "0.75 times")
    assert_verdict(tampered(call, lambda mask: mask.roll(1), 1), Status.ERROR)


def with_mode(call, mode):
    return replace(call, device=Device("npu", modes={mode: "THE SWITCH"}))


def test_reduced_precision_is_a_warning_only_if_declared():
    left, right = torch.randn(2, 64, 64)
    call = call_of(torch.mm, left, right)
    reduced = tampered(call, lambda _: left.half().float() @ right.half().float())
    assert_verdict(reduced, Status.ERROR, "as if computed with about 10 fraction bits")
    assert_verdict(with_mode(reduced, "reduced convolutions"), Status.ERROR)
    assert_verdict(with_mode(reduced, "reduced products"), Status.WARNING, "explained by THE SWITCH")
    assert_verdict(with_mode(call, "reduced products"), Status.PASS)
    assert_verdict(with_mode(tampered(reduced, nudged((1, 1), 2)), "reduced products"), Status.ERROR)


@pytest.mark.parametrize("work", [lambda x: x.half(), lambda x: x.div(1e3).half().square()])
def test_saturation_is_a_warning_only_if_declared(work):
    call = tampered(call_of(work, torch.tensor([1.0, 9e5])), torch.nan_to_num)
    assert_verdict(call, Status.ERROR, "got 65504, expected inf")
    assert_verdict(with_mode(call, "saturation"), Status.WARNING, "explained by THE SWITCH")


def test_an_old_torch_takes_the_other_side_of_hardswishs_kinks():
    call = call_of(torch.ops.aten.hardswish_backward, torch.full((3,), 2.0), torch.tensor([-3.0, 0.0, 3.0]))
    inner = tampered(call, lambda _: torch.tensor([-1.0, 1.0, 3.0]))
    old = replace(inner, device=Device(versions="torch 2.1.2, torch_npu 2.1.0"))
    assert_verdict(inner, Status.ERROR)
    assert_verdict(old, Status.PASS)
    assert_verdict(tampered(old, lambda _: torch.tensor([0.0, 1.0, 1.0])), Status.ERROR, "1 of 3")


def test_the_message_names_a_region():
    call = call_of(torch.exp, torch.rand(5, 512))
    assert_verdict(tampered(call, nudged((..., slice(-128, None)), 1)), Status.ERROR, "only in the last 128 columns")


def tanh_gelu():
    x = torch.randn(500)
    return tampered(call_of(functional.gelu, x), lambda _: functional.gelu(x, approximate="tanh"))


@pytest.mark.parametrize(
    ("tolerance", "status"),
    [
        (Tolerance(("gelu",), atol=5e-4), Status.PASS),
        (Tolerance(("Aten.gel*",), ("float32",), atol=5e-4), Status.PASS),
        (Tolerance(("gelu",), atol=1e-4), Status.ERROR),
        (Tolerance(("gelu",), ("bfloat16",), atol=5e-4), Status.ERROR),
        (Tolerance(("silu",), atol=5e-4), Status.ERROR),
    ],
)
def test_a_tolerance_applies_to_its_operator_and_dtype(tolerance, status):
    assert_verdict(tanh_gelu(), status, policy=Policy(tolerances=(tolerance,)))


def test_a_tolerance_only_widens_unless_it_is_strict():
    call = call_of(torch.mm, *torch.randn(2, 64, 64))
    assert_verdict(call, Status.PASS, policy=Policy(tolerances=(Tolerance(("mm",), rtol=1e-7),)))
    assert_verdict(call, Status.ERROR, policy=Policy(tolerances=(Tolerance(("mm",), rtol=1e-7, strict=True),)))


def test_a_known_issue_is_accepted_only_where_it_is_known():
    policy = Policy(known_issues=(KnownIssue(("gelu",), "always tanh", module=("blocks.*.mlp",)),))
    known, elsewhere = (replace(tanh_gelu(), origin=Origin(module=module)) for module in ("blocks.3.mlp.act", "head"))
    assert_verdict(known, Status.WARNING, "accepted (always tanh): ", policy)
    assert_verdict(elsewhere, Status.ERROR, policy=policy)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (Call("npu.npu_unheard_of.default"), "there is no reference for this operator"),
        (Call("aten.from_the_future.default"), "has no such operator"),
        (Call("aten.mm.default"), "cannot replay it in fp64"),
        (Call("aten.from_file.default", arguments={"filename": "no-such-file"}), "only operators that compute"),
        (Call("aten.manual_seed.default", arguments={"seed": 1}), "only operators that compute"),
        (Call("aten.__class__.__init__"), "has no such operator"),
    ],
)
def test_what_cannot_be_replayed_is_a_skip_with_the_reason(call, reason):
    assert_verdict(call, Status.SKIP, reason)


@pytest.mark.parametrize(
    ("work", "spoil", "which"),
    [
        (lambda: torch.arange(9) / torch.full((9,), 2), torch.Tensor.long, 0),
        (lambda: torch.full((3,), 2**30, dtype=torch.int32).sum(), torch.Tensor.int, 0),
        (lambda: torch.ones(3) == torch.ones(3), torch.Tensor.float, 0),
        (lambda: torch.randn(9).topk(2), torch.Tensor.int, 1),
        (lambda: torch.var_mean(torch.randn(4, 9), 1), torch.Tensor.bfloat16, 1),
        (lambda: torch.rand(9), torch.Tensor.half, 0),
    ],
)
def test_a_wrong_dtype_cannot_hide_wrong_values(work, spoil, which):
    assert_verdict(tampered(call_of(work), spoil, which), Status.ERROR, "got dtype")


def test_a_mask_must_stay_minus_infinity_but_an_overflow_may_become_nan():
    masked = call_of(torch.tensor([[1.0, -math.inf, 2.0]]).log_softmax, 1)
    for value in (math.nan, math.inf):
        assert_verdict(tampered(masked, lambda values, value=value: values.nan_to_num(neginf=value)), Status.ERROR)
    overflowed = call_of(torch.tensor([1.0, math.inf]).mean)
    assert_verdict(tampered(overflowed, lambda values: values * 0), Status.PASS)
    assert_verdict(tampered(overflowed, torch.neg), Status.ERROR)


def test_a_sloppy_peer_does_not_excuse_a_different_sloppiness():
    arguments = (torch.ones(2048, 4).bfloat16(), torch.zeros(2048, dtype=torch.long), 2, -1, False)
    assert_verdict(
        tampered(call_of(torch.ops.aten.embedding_dense_backward, *arguments), torch.zeros_like), Status.ERROR
    )


@pytest.mark.parametrize("function", [torch.exp, torch.sinh, torch.square])
def test_a_large_neighbour_does_not_hide_a_small_element(function):
    assert_verdict(tampered(call_of(function, torch.tensor([0.5, 40.0])), nudged(0, 0.01)), Status.ERROR)


def test_weight_decay_that_is_skipped_shows():
    weight = torch.randn(100)
    assert_verdict(tampered(call_of(weight.clone().mul_, 1 - 1e-6), lambda _: weight), Status.ERROR, "old values")


@pytest.mark.parametrize("work", [torch.relu, torch.Tensor.bfloat16, torch.sqrt, lambda x: x * 1e30])
def test_a_device_may_flush_subnormals(work):
    x = torch.tensor([1.0, 1e-39])
    assert_verdict(tampered(call_of(work, x), lambda _: work(x * torch.tensor([1.0, 0.0]))), Status.PASS)


def test_equal_terms_may_round_one_way():
    x, total = torch.full((8192,), 0.1), torch.zeros(())
    for term in x:
        total += term
    assert_verdict(tampered(call_of(x.sum), lambda _: total), Status.PASS)


@pytest.mark.parametrize(
    ("work", "spoil", "words"),
    [
        (lambda: torch.randn(4096), lambda values: values * 1.12, "times as widely"),
        (lambda: torch.randn(4096), lambda values: values.clamp(-2.5, 2.5), "all lie within"),
        (lambda: torch.randn(4096), nudged(7, -30), "standard deviations"),
        (lambda: torch.randperm(500), lambda _: torch.arange(500).roll(7), "not shuffled"),
        (lambda: torch.randn(500, 40).mul(3).softmax(1).multinomial(1), lambda x: torch.randint_like(x, 40), "it"),
        (lambda: torch.poisson(torch.full((4096,), 4.0)), lambda values: values + 2, "it"),
    ],
)
def test_subtler_faults_of_a_generator(work, spoil, words):
    call = call_of(work)
    assert_verdict(call, Status.PASS)
    assert_verdict(tampered(call, spoil), Status.ERROR, words)


def test_a_narrow_range_in_16_bits_is_no_false_alarm():
    assert_verdict(call_of(torch.empty(4096, dtype=torch.bfloat16).uniform_, 0.99, 1.01), Status.PASS)


def test_a_short_draw_that_comes_twice_is_wrong():
    with capturing() as calls:
        first = torch.randint(10, (60,))
        torch.randint(10, (60,))
    assert_verdict(calls[1], Status.PASS)
    assert_verdict(tampered(calls[1], lambda _: first), Status.ERROR, "advances too little")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128, torch.bfloat16])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_a_few_draws_are_never_suspect(draw, dtype):
    for count in (1, 2, 3) * 10:
        assert_verdict(call_of(draw, count, dtype=dtype), Status.PASS)


def test_a_tensor_that_a_list_updates_twice_has_no_one_right_value():
    weight = torch.ones(3)
    assert_verdict(call_of(torch._foreach_add_, [weight, weight], 1.0), Status.SKIP, "twice")

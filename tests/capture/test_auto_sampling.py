"""`sample="auto"` on whole runs: its budget, its slices, and the faults that it finds."""

import copy
import gc
import math
import re
import weakref

import pytest
import torch
from helpers.calls import NO_WINDOWS, capturing
from helpers.faulty_kernels import corrupting
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.capture import controller, step_policy
from msprobe_lite.capture.sampling.scheduler import StepScheduler
from msprobe_lite.capture.snapshot.sliced import rotating_indices
from msprobe_lite.compare.checking import check
from msprobe_lite.operators.schema import written_arguments
from msprobe_lite.operators.spec import OpSpec
from msprobe_lite.records.codec.call import encode_call
from msprobe_lite.records.result import Status
from msprobe_lite.records.tree import tensors_in
from msprobe_lite.testing import FAULTS, inject
from msprobe_lite.testing.injection import _FaultyDevice

pytestmark = pytest.mark.all_torch_versions

# A slice then has 16 kB, and a call that cannot be sliced 500 kB.
SMALL_BUDGET = {"sample_all": False, "step_bytes": 8_000_000}


EVERY_STEP = range(1000)


def findings(calls):
    return [result for result in map(check, calls) if result.status is not Status.PASS]


def places_of(results):
    return {(result.op, result.origin.module, result.origin.step, result.status) for result in results}


class Tower(nn.Module):
    def __init__(self, depth=4, width=64):
        super().__init__()
        self.embed, self.head = nn.Embedding(500, width), nn.Linear(width, 500)
        blocks = ([nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1)] for _ in range(depth))
        self.layers = nn.Sequential(*(nn.Sequential(*block) for block in blocks))

    def forward(self, tokens):
        return nn.functional.cross_entropy(self.head(self.layers(self.embed(tokens))).flatten(0, 1), tokens.flatten())


def fit(model, lengths, autocast=False):
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for length in lengths:
        with torch.autocast("cpu", enabled=autocast):
            loss = model(torch.randint(500, (3, length)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return [*model.parameters(), torch.get_rng_state()]


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_slices_of_a_healthy_run_pass_within_the_bytes_and_change_nothing(autocast):
    plain = Tower()
    checked_model, reference_model = copy.deepcopy(plain), copy.deepcopy(plain)
    with capturing(checked_model, **SMALL_BUDGET) as calls:
        ends = fit(checked_model, [96] * 11, autocast)
    with capturing(reference_model, include=["native_layer_norm_backward"]) as whole_calls:
        fit(reference_model, [96] * 11, autocast)
    assert all(map(torch.equal, ends, fit(plain, [96] * 11, autocast)))
    # torch's CPU kernel adds up layer norm's bias gradient in bf16. A whole call has a Warning for that too.
    expected = places_of(findings(whole_calls))
    assert {status for *_, status in expected} <= ({Status.WARNING} if autocast else set())
    assert places_of(findings(calls)) <= expected
    assert {call.op.split(".")[1] for call in calls if call.slices} >= {"addmm", "mm", "gelu", "_foreach_addcdiv_"}
    assert (
        sum(len(b"".join(encode_call(call, 1))) for call in calls if call.origin.step == 0)
        <= SMALL_BUDGET["step_bytes"]
    )
    checked, seen, *_ = calls.tally.coverage
    assert (checked, calls.tally.capture_faults) == (seen, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_tensor_of_the_users_outlives_its_use(dtype):
    class Made(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            made.extend(weakref.ref(tensor.untyped_storage()) for tensor in tensors_in(result) if not op.is_view)
            return result

    model, made = Tower().to(dtype), []
    gc.disable()
    try:
        with Made(), capturing(model, **SMALL_BUDGET):
            model(torch.randint(500, (3, 96))).backward()
            model.zero_grad()
            alive = [storage().nbytes() for storage in made if storage() is not None]
    finally:
        gc.enable()
    assert (len(made) > 50, alive) == (True, [])


@given(st.integers(2, 5000), st.data())
def test_rotating_indices_are_distinct_and_hold_both_ends(length, data):
    count = data.draw(st.integers(1, length - 1))
    indices = rotating_indices(length, count, data.draw(st.integers(0, 10**9)), torch.device("cpu")).tolist()
    assert len(set(indices)) == len(indices) == count
    assert set(indices) <= set(range(length))
    assert count < 3 or {0, length - 1} <= set(indices)


def error_for_a_zeroed_tile(form, left, right, bias, into=False):
    """Return the verdict on a matmul whose rows 301 to 316 and columns 777 to 792 are zeroed, and the screen's rows."""
    operands = {"mm": (left[0], right[0]), "addmm": (bias + 20, left[0], right[0]), "bmm": (left, right)}[form]
    fault = corrupting(lambda output: (output[1] if form == "bmm" else output)[301:317, 777:793].zero_())
    out = getattr(torch, form)(*operands).neg() if into else None
    with _FaultyDevice({form: fault}), capturing(**SMALL_BUDGET) as calls:
        getattr(torch, form)(*operands, out=out)
    (result,) = findings(calls)
    *batch, row, column = map(int, re.search(r"worst at \[(.*?)\]", result.message)[1].split(","))
    assert (result.status, batch, 301 <= row < 317, 777 <= column < 793) == (Status.ERROR, [1] * len(batch), True, True)
    assert result.outputs[0].shape[-2:] == (600, 2000)
    return result, set(calls[0].slices[-1].indices["row"].values.tolist())


MATMUL_SHAPES = ((3, 600, 32), (3, 32, 2000), (2000,))


@pytest.mark.parametrize("into", [False, True])
@pytest.mark.parametrize(("dtype", "rows_found"), [(torch.float32, 16), (torch.float64, 16), (torch.bfloat16, 12)])
@pytest.mark.parametrize("form", ["mm", "addmm", "bmm"])
def test_a_zeroed_tile_is_found_and_located_in_the_whole_tensor(form, dtype, rows_found, into):
    """In bf16, a row whose zeroed elements add up to almost nothing is lost in the rounding of its checksum."""
    result, rows = error_for_a_zeroed_tile(form, *(torch.randn(shape, dtype=dtype) for shape in MATMUL_SHAPES), into)
    found = len(rows.intersection(range(301, 317)))
    assert found >= rows_found
    assert result.message.endswith("columns 777 to 792; they are all zero")
    assert found < 16 or "only in rows 301 to 316 and" in result.message


@pytest.mark.parametrize("form", ["mm", "addmm", "bmm"])
def test_a_zeroed_tile_whose_rows_do_not_cancel_is_located_exactly_in_bf16_too(form):
    result, _ = error_for_a_zeroed_tile(form, *(torch.randn(shape).abs().bfloat16() for shape in MATMUL_SHAPES))
    assert result.message.endswith("only in rows 301 to 316 and columns 777 to 792; they are all zero")


@pytest.mark.parametrize("value", [math.nan, -1e6])
@pytest.mark.parametrize("place", [(12345,), (5, 77, 41)])
def test_one_extreme_element_of_a_large_output_is_an_error(place, value):
    x = torch.randn((50000,) if len(place) == 1 else (9, 200, 60))
    with _FaultyDevice({"tanh": corrupting(lambda y: y.__setitem__(place, value))}), capturing(**SMALL_BUDGET) as calls:
        x.tanh()
    (result,) = findings(calls)
    assert (result.status, str(list(place)) in result.message) == (Status.ERROR, True)


def test_a_write_that_the_schema_hides_does_not_make_a_screened_slice_fail(monkeypatch):
    norm, x = nn.BatchNorm1d(64), torch.randn(200, 64)
    monkeypatch.setattr(OpSpec, "possibly_written", lambda _, op: written_arguments(op))
    with capturing(**SMALL_BUDGET) as calls:
        norm(x)
    assert calls.one("native_batch_norm").slices
    assert calls.not_passing() == []


def test_a_wrong_member_of_a_long_list_keeps_its_position():
    tensors = [torch.ones(9000) for _ in range(30)]
    forgetful = _FaultyDevice({"_foreach_mul_": lambda right, tensors, factor: right(tensors[:-1], factor)})
    with forgetful, capturing(**SMALL_BUDGET) as calls:
        torch._foreach_mul_(tensors, 2.0)
    (result,) = findings(calls)
    assert result.message.startswith("self[29]: ")


@pytest.mark.slow
@pytest.mark.parametrize("fault", sorted(FAULTS.keys() - {"F18", "F20", "F23"}))
def test_a_fault_that_fires_on_every_call_is_found_in_the_first_step(fault):
    with inject(fault), capturing(sample_all=False, steps={0}, step_bytes=20_000_000) as calls:
        FAULTS[fault].workload("cpu")
    blamed = {result.op.split(".")[1] for result in findings(calls) if result.status is Status.ERROR}
    assert set() < blamed <= FAULTS[fault].operators


def test_a_generator_that_advances_too_little_shows_in_sliced_calls():
    x = torch.ones(300, 200)
    with inject("F15b"), capturing(**SMALL_BUDGET) as calls:
        torch.native_dropout(x, 0.5, True)
        torch.native_dropout(x, 0.5, True)
    (result,) = findings(calls)
    assert all(call.slices for call in calls)
    assert "shifted by 15,000 elements" in result.message


@pytest.mark.slow
def test_later_steps_rotate_through_call_sites_and_slices(monkeypatch):
    monkeypatch.setattr(StepScheduler, "repeat_budget", lambda *_: 1000.0)
    model, covered = Tower(depth=12), []
    with capturing(model, **SMALL_BUDGET, steps=EVERY_STEP, repeat_share=0.05) as calls:
        for _ in range(4):
            fit(model, [96] * 4)
            covered.append(calls.controller.tally().coverage[2])
    gelus = calls.named("gelu")
    assert covered == sorted(set(covered))
    assert len({call.origin.module for call in gelus[:12]}) == 12
    rows = {tuple(call.slices[0].indices["axis1"].values.tolist()) for call in gelus}
    assert len(rows) > 1
    heaviest = {call.origin.step for call in calls.named("addmm") if call.origin.module == "head"}
    assert heaviest == set(range(16))


@pytest.mark.parametrize(("rank", "module"), [(0, "1"), (1, "9")])
def test_ranks_capture_different_call_sites(monkeypatch, rank, module):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setattr(controller._Environment, "world_size", lambda _: 2)
    monkeypatch.setattr(step_policy, "_FIRST_STEP_SECONDS", 0.0)
    monkeypatch.setattr(StepScheduler, "repeat_budget", lambda _: 1e-9)
    model = nn.Sequential(*(nn.Tanh() for _ in range(16)))
    x = torch.ones(4)
    with capturing(model, sample_all=False, overhead=0, steps=EVERY_STEP) as calls:
        model(x)
        calls.controller.finish()
        model(x)
    assert [(call.origin.step, call.origin.module) for call in calls] == [(0, "0"), (1, module)]


def test_each_kind_of_step_is_checked_soon():
    maker, critic = nn.Sequential(nn.Linear(2, 2), nn.Softplus()), nn.Linear(2, 1)
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in (critic, maker)]
    with capturing(**NO_WINDOWS) as calls:
        for step in range(8):
            made = maker(torch.ones(2))
            critic(made if step % 2 else made.detach()).backward()
            optimizers[step % 2].step()
        with torch.no_grad():
            maker(torch.ones(5, 2))
    assert [call.origin.step for call in calls.named("softplus_backward")] == [3]
    assert calls.named("softplus")[-1].origin.step == 8


def test_the_first_step_of_decoding_is_checked():
    model = nn.Linear(2, 2)
    with capturing(model, **NO_WINDOWS) as calls, torch.no_grad():
        for length in (9, 1, 1, 1):
            model(torch.ones(length, 2))
    assert [call.origin.step for call in calls.named("addmm")] == [0, 1]

"""`sample="auto"`: its budget, its pieces and its screens."""

import copy
import gc
import math
import random
import re
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import capturing
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.capture import profiles, sampling, schedule
from msprobe_lite.capture.cutting import rotating_indices
from msprobe_lite.capture.schedule import Schedule
from msprobe_lite.compare import check
from msprobe_lite.records.call import tensors_in
from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.result import Status
from msprobe_lite.testing import FAULTS, inject
from msprobe_lite.testing.device import _FaultyDevice

# A piece then has 16 kB, and a call that cannot be cut 500 kB.
SMALL = {"everything": False, "step_bytes": 8_000_000}
EVERY_STEP = range(1000)


def findings(calls):
    return [result for result in map(check, calls) if result.status is not Status.PASS]


def spoiling(change):
    def kernel(right, *args, **kwargs):
        change(result := right(*args, **kwargs))
        return result

    return kernel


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


@pytest.mark.parametrize("autocast", [False, True])
def test_pieces_of_a_healthy_run_pass_within_the_bytes_and_change_nothing(autocast):
    plain = Tower()
    watched = copy.deepcopy(plain)
    with capturing(watched, **SMALL) as calls:
        ends = fit(watched, [96] * 11, autocast)
    assert all(map(torch.equal, ends, fit(plain, [96] * 11, autocast)))
    assert calls.not_passing() == []
    assert {call.op.split(".")[1] for call in calls if call.pieces} >= {"addmm", "mm", "gelu", "_foreach_addcdiv_"}
    assert sum(len(b"".join(encode_call(call, 1))) for call in calls if call.origin.step == 0) <= SMALL["step_bytes"]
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
        with Made(), capturing(model, **SMALL):
            model(torch.randint(500, (3, 96))).backward()
            model.zero_grad()
            alive = [storage().nbytes() for storage in made if storage() is not None]
    finally:
        gc.enable()
    assert (len(made) > 50, alive) == (True, [])


@given(st.integers(2, 5000), st.data())
def test_rotating_indices_are_distinct_and_hold_both_ends(length, data):
    count = data.draw(st.integers(1, length - 1))
    indices = rotating_indices(length, count, random.Random(length), torch.device("cpu")).tolist()
    assert len(set(indices)) == len(indices) == count
    assert set(indices) <= set(range(length))
    assert count < 3 or {0, length - 1} <= set(indices)


@pytest.mark.parametrize("into", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("form", ["mm", "addmm", "bmm"])
def test_a_zeroed_tile_is_found_and_placed_in_the_whole_tensor(form, dtype, into):
    left, right, bias = (torch.randn(shape, dtype=dtype) for shape in ((3, 600, 32), (3, 32, 2000), (2000,)))
    operands = {"mm": (left[0], right[0]), "addmm": (bias + 20, left[0], right[0]), "bmm": (left, right)}[form]
    fault = spoiling(lambda output: (output[1] if form == "bmm" else output)[301:317, 777:793].zero_())
    out = getattr(torch, form)(*operands).neg() if into else None
    with _FaultyDevice({form: fault}), capturing(**SMALL) as calls:
        getattr(torch, form)(*operands, out=out)
    (result,) = findings(calls)
    *batch, row, column = map(int, re.search(r"worst at \[(.*?)\]", result.message)[1].split(","))
    assert (result.status, batch, 301 <= row < 317, 777 <= column < 793) == (Status.ERROR, [1] * len(batch), True, True)
    assert result.message.endswith("they are all zero")
    assert dtype == torch.bfloat16 or "only in rows 301 to 316 and columns 777 to 792" in result.message
    assert result.outputs[0].shape[-2:] == (600, 2000)


@pytest.mark.parametrize("value", [math.nan, -1e6])
@pytest.mark.parametrize("place", [(12345,), (5, 77, 41)])
def test_one_wild_element_of_a_large_output_is_an_error(place, value):
    x = torch.randn((50000,) if len(place) == 1 else (9, 200, 60))
    with _FaultyDevice({"tanh": spoiling(lambda y: y.__setitem__(place, value))}), capturing(**SMALL) as calls:
        x.tanh()
    (result,) = findings(calls)
    assert (result.status, str(list(place)) in result.message) == (Status.ERROR, True)


def test_a_write_that_the_schema_hides_does_not_spoil_a_screened_piece(monkeypatch):
    norm, x = nn.BatchNorm1d(64), torch.randn(200, 64)
    monkeypatch.setattr(profiles, "_WRITTEN_UNDECLARED", set())
    with capturing(**SMALL) as calls:
        norm(x)
    assert calls.one("native_batch_norm").pieces
    assert calls.not_passing() == []


def test_a_wrong_member_of_a_long_list_keeps_its_position():
    tensors = [torch.ones(9000) for _ in range(30)]
    forgetful = _FaultyDevice({"_foreach_mul_": lambda right, tensors, factor: right(tensors[:-1], factor)})
    with forgetful, capturing(**SMALL) as calls:
        torch._foreach_mul_(tensors, 2.0)
    (result,) = findings(calls)
    assert result.message.startswith("self[29]: ")


@pytest.mark.parametrize("fault", sorted(FAULTS.keys() - {"F18", "F20", "F23"}))
def test_a_fault_that_fires_on_every_call_is_found_in_the_first_step(fault):
    with inject(fault), capturing(everything=False, steps={0}, step_bytes=20_000_000) as calls:
        FAULTS[fault].workload("cpu")
    blamed = {result.op.split(".")[1] for result in findings(calls) if result.status is Status.ERROR}
    assert set() < blamed <= FAULTS[fault].operators


def test_a_generator_that_advances_too_little_shows_in_calls_that_are_cut():
    x = torch.ones(300, 200)
    with inject("F15b"), capturing(**SMALL) as calls:
        torch.native_dropout(x, 0.5, True)
        torch.native_dropout(x, 0.5, True)
    (result,) = findings(calls)
    assert all(call.pieces for call in calls)
    assert "shifted by 15,000 elements" in result.message


def test_what_is_too_large_and_cannot_be_cut_is_counted_by_name():
    x = torch.ones(200_000)
    with capturing(**SMALL) as calls:
        for _ in range(3):
            x.sum()
    assert "cannot be cut" in check(calls.one("sum")).message
    assert (calls.tally.too_large, calls.tally.dropped) == ({"Aten.sum": 3}, 0)


def test_later_steps_rotate_through_call_sites_and_slices(monkeypatch):
    monkeypatch.setattr(Schedule, "allowance", lambda *_: 1000.0)
    monkeypatch.setattr(sampling, "REPEAT_SHARE", 0.05)
    model, covered = Tower(depth=12), []
    with capturing(model, **SMALL, steps=EVERY_STEP) as calls:
        for _ in range(4):
            fit(model, [96] * 4)
            covered.append(calls.watcher.tally().coverage[2])
    gelus = calls.named("gelu")
    assert covered == sorted(set(covered))
    assert len({call.origin.module for call in gelus[:12]}) == 12
    rows = {tuple(call.pieces[0].indices["axis1"].values.tolist()) for call in gelus}
    assert len(rows) > 1
    heaviest = {call.origin.step for call in calls.named("addmm") if call.origin.module == "head"}
    assert heaviest == set(range(16))


def test_ranks_take_different_sites_and_a_suspect_takes_more(monkeypatch):
    def modules(rank=0, suspect=False):
        monkeypatch.setattr(sampling, "current_rank", lambda: rank)
        model, x = nn.Sequential(*(nn.Tanh() for _ in range(16))), torch.ones(4)
        with capturing(model, everything=False, steps=EVERY_STEP) as calls:
            monkeypatch.setattr(sampling, "REPEAT_SHARE", 0)
            monkeypatch.setattr(Schedule, "allowance", lambda *_: 1.0)
            model(x)
            calls.watcher.finish()
            calls.suspects = {calls[0].signature: "output 0"} if suspect else {}
            monkeypatch.setattr(Schedule, "allowance", lambda *_: 1.0 if suspect else 1e-9)
            monkeypatch.setattr(sampling, "REPEAT_SHARE", (4.5 * 1100) / 10**9)
            model(x)
        return {int(call.origin.module) for call in calls if call.origin.step == 1}

    monkeypatch.setattr(sampling, "world_size", lambda: 2)
    assert (modules(0), modules(1), modules(suspect=True)) == ({1}, {9}, {0, 1, 2, 3, 4})


def test_changing_lengths_share_buckets():
    x = torch.ones(3000)
    with capturing(everything=False) as calls:
        for length in range(1024, 2048):
            x[:length].exp()
    assert calls.tally.coverage[:2] == (8, 8)


def test_the_last_two_axes_are_two_signatures():
    x = torch.ones(3, 3)
    with capturing(everything=False) as calls:
        x.softmax(-1), x.softmax(-2)
    assert calls.tally.coverage[:2] == (2, 2)


def test_each_kind_of_step_is_checked_soon():
    maker, critic = nn.Sequential(nn.Linear(2, 2), nn.Softplus()), nn.Linear(2, 1)
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in (critic, maker)]
    with capturing(everything=False) as calls:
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
    with capturing(model, everything=False) as calls, torch.no_grad():
        for length in (9, 1, 1, 1):
            model(torch.ones(length, 2))
    assert [call.origin.step for call in calls.named("addmm")] == [0, 1]


def test_chained_optimizers_and_sparse_gradients_name_their_step():
    model = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 1))
    optimizers = [torch.optim.SGD(part.parameters(), 0.0) for part in reversed(model)]
    with capturing(model, everything=False) as calls:
        for step in range(4):
            model.zero_grad()
            model(torch.tensor([1])).backward()
            model[0].weight.grad._values().mul_(math.nan if step == 3 else 1)
            for optimizer in optimizers:
                optimizer.step()
    assert [(row.origin.step, row.origin.module) for row in gradient_rows(calls)] == [(3, "0")]


@pytest.mark.parametrize(("overhead", "cost"), [(0.02, 2.5), (0.02, 30), (0.1, 2.5), (0.005, 1)])
def test_the_schedule_keeps_to_its_share_and_uses_it(monkeypatch, overhead, cost):
    clock = [0.0]
    monkeypatch.setattr(schedule.time, "perf_counter", lambda: clock[0])
    plan, checked, is_due = Schedule(overhead), [], True
    for step in range(12800):
        checked += [step] * is_due
        clock[0] += 1 + cost * is_due + 500 * (step == 10)  # a pause of the user's
        plan.end_step(1.1 * cost if is_due else None)
        is_due = plan.is_due(step + 1)
    assert checked[:2] == [0, 10]
    assert overhead / 8 < (len(checked) - 1) * cost / 12800 <= overhead


def test_a_nan_in_a_call_that_was_not_taken_is_named_and_then_captured(monkeypatch):
    monkeypatch.setattr(sampling, "REPEAT_SHARE", 0)
    model, x, seen = nn.Sequential(*(nn.Tanh() for _ in range(6))), torch.ones(9, 5), []

    def fourth(output):
        seen.append(None)
        output[3, 3] = math.nan if len(seen) % 6 == 4 else output[3, 3]

    with _FaultyDevice({"tanh": spoiling(fourth)}), capturing(model, everything=False) as calls:
        for _ in range(2):
            model(x)
    found = [(result.status, result.origin.step, result.origin.module) for result in findings(calls)]
    assert found == [(Status.WARNING, 0, "3"), (Status.ERROR, 1, "3")]
    assert calls.tally.sent + calls.tally.not_sampled == 12


def test_masks_and_unwritten_memory_do_not_trip_the_screen_nor_hide_a_later_nan(monkeypatch):
    monkeypatch.setattr(sampling, "REPEAT_SHARE", 0)
    cache, x, first = torch.full((4, 4), math.nan), torch.ones(4, 4), torch.tensor([0])
    with capturing(everything=False) as calls:
        for sign in (1.0, 1.0, -1.0):
            (0 * x / 0).nan_to_num_().sum()
            x.masked_fill(x > 0, -math.inf).add(x)
            torch.full_like(x, math.nan).mul(x).nan_to_num()
            cache.index_copy_(0, first, x[:1])
            (sign * x).sqrt()
    assert [result.op for result in findings(calls)] == ["aten.div.Tensor"] * 2 + ["aten.sqrt.default"]


def gradient_rows(calls):
    return [check(call) for call in calls if call.op.startswith("step.")]


@pytest.mark.parametrize(("name", "module"), [("weight", "0"), ("bias", "")])
def test_gradients_are_checked_in_every_step_and_a_trip_forces_the_next(caplog, name, module):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with capturing(model, everything=False) as calls:
        for step in range(9):
            optimizer.zero_grad()
            model(torch.ones(3)).backward()
            getattr(model[0], name).grad[1] = math.inf if step == 5 else 0.0
            optimizer.step()
            getattr(model[0], name).data.nan_to_num_()
    (row,) = gradient_rows(calls)
    assert (row.status, row.origin.step, row.origin.module) == (Status.WARNING, 5, module)
    assert 'steps="5"' in row.message and row.message in caplog.text
    assert {call.origin.step for call in calls.named("addmm")} == {0, 6}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("gain", "rows"), [(100.0, 0), (math.nan, 1)])
def test_a_loss_scalers_skips_are_routine_until_no_scale_helps(fused, gain, rows):
    model, scaler = nn.Linear(8, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with capturing(model, everything=False) as calls:
        for _ in range(24):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                scaler.scale(model(torch.ones(8)).float() * gain).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 1000
    assert len(gradient_rows(calls)) == rows

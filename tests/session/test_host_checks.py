"""Tests the verdicts of the training host: on other libraries' operators, and on draws that are pooled over calls."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from helpers.calls import call_of, capturing, tampered
from helpers.user_references import forget_references  # noqa: F401

import msprobe_lite
from msprobe_lite.capture.sources import wrappers
from msprobe_lite.compare.checking import check
from msprobe_lite.errors import SkipCause
from msprobe_lite.operators.libraries import operator_with_cpu_kernel
from msprobe_lite.records.metadata import DeviceInfo
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Status
from msprobe_lite.session.host_checks import HostChecks

LIBRARY = torch.library.Library("host_checked", "DEF")
RUNS = []


def define(schema, kernel, keys=("CPU", "CUDA")):
    name = schema.partition("(")[0]
    LIBRARY.define(schema)
    for key in keys:
        LIBRARY.impl(name, lambda *args: RUNS.append(name) or kernel(*args), key)
    return getattr(torch.ops.host_checked, name)


def only_fp32(x):
    if x.dtype != torch.float32:
        raise RuntimeError("not implemented for 'Double'")
    return x * 3


pool = define("pool(Tensor x, float scale=0.3) -> Tensor", lambda x, scale=0.3: (x * scale).tanh().mean(-1))
keep = define("keep(Tensor x, float least) -> Tensor", lambda x, least: (x > least).nonzero().flatten())
single = define("single(Tensor x) -> Tensor", only_fp32)
noisy = define("noisy(Tensor x) -> Tensor", lambda x: x + torch.rand_like(x))
compiled = define("compiled(Tensor x) -> Tensor", torch.exp)
referenced = define("referenced(Tensor x) -> Tensor", lambda x: x * 3)
define("bump(Tensor(a!) x) -> Tensor", lambda x: x.add_(1).clone())
version = define("version() -> int", lambda: 13, ["CompositeExplicitAutograd"])
define("log(Tensor x) -> ()", lambda x: None)
define("save(Tensor x, str path) -> Tensor", lambda x, path: x.clone())
define("only_on_device(Tensor x) -> Tensor", torch.clone, ["CUDA"])
define("anywhere(Tensor x) -> Tensor", torch.clone, ["CompositeExplicitAutograd"])
define("falls_back(Tensor x) -> Tensor", torch.clone, ["CPU"])


def on_device(op, *args):
    """Return a call as if a GPU had made it, whose kernel is not entered."""
    with mock.patch.object(wrappers, "key_to_enter", return_value=None):
        return replace(call_of(op, *args), device=DeviceInfo("cuda"))


def verdict_on(call):
    return check(HostChecks(Policy()).with_verdict(call))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_librarys_operator_is_checked_against_its_cpu_kernel(dtype):
    call = on_device(pool, torch.randn(50, 30).to(dtype))
    assert (verdict_on(call).status, verdict_on(call).message) == (Status.PASS, "")
    assert verdict_on(tampered(call, lambda values: values.roll(1))).status is Status.ERROR


def test_only_a_value_at_a_threshold_may_fall_on_either_side():
    call = on_device(keep, torch.tensor([0.1, 0.5 + 2**-24, 0.51, 0.9]), 0.5)
    statuses = [verdict_on(tampered(call, lambda kept, n=n: kept[n:])).status for n in range(3)]
    assert statuses == [Status.PASS, Status.PASS, Status.ERROR]


@pytest.mark.parametrize("op", [single, noisy], ids=str)
def test_a_kernel_that_lacks_fp64_or_draws_leaves_a_gap_and_the_generator_alone(op):
    call, state = on_device(op, torch.randn(5)), torch.get_rng_state()
    result = verdict_on(call)
    assert (result.status, result.skip_cause) == (Status.SKIP, SkipCause.NO_REFERENCE)
    assert "its CPU kernel cannot serve as a reference" in result.message
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["bump", "log", "save", "only_on_device", "anywhere", "falls_back"])
def test_a_kernel_that_may_have_an_effect_is_not_a_reference(name):
    assert operator_with_cpu_kernel(f"host_checked.{name}.default", "cuda") is None


def test_a_query_without_tensors_is_no_gap():
    with capturing() as calls:
        assert version() == 13
    assert not calls


def test_a_python_kernel_that_has_run_is_not_run_again():
    RUNS.clear()
    assert "the calls inside it have rows" in verdict_on(call_of(pool, torch.randn(5, 3))).message
    assert RUNS == ["pool"]


def test_a_compiled_kernel_on_a_cpu_is_compared_with_itself_and_the_verdict_says_so(monkeypatch):
    # Torch lists only the kernels that are written in Python.
    monkeypatch.setattr(torch.library, "_impls", torch.library._impls - {"host_checked/compiled/CPU"})
    call = call_of(compiled, torch.randn(4, 64))
    assert verdict_on(call).status is Status.PASS and "the kernel that ran" in verdict_on(call).message
    assert verdict_on(tampered(call, lambda values: values * 2)).status is Status.ERROR


def test_a_servers_own_reference_comes_before_the_cpu_kernel():
    call = HostChecks(Policy()).with_verdict(on_device(referenced, torch.randn(5)))
    assert call.verdict.status is Status.PASS
    msprobe_lite.bench("host_checked::referenced")(lambda x: x * 2)
    assert check(call).status is Status.ERROR


def draws(sampler, count):
    with capturing() as calls:
        kept = []
        calls.send = kept.append  # as they are, since the generator's states are not stored
        for _ in range(count):
            sampler()
    return [call for call in kept if call.generator_states]


def first_error(calls):
    checks = HostChecks(Policy())
    return next((number for number, call in enumerate(calls, 1) if checks.with_verdict(call).verdict), None)


WEIGHTS = torch.linspace(-4, 0, 1000).exp()
SAMPLERS = {
    "multinomial": lambda: torch.multinomial(WEIGHTS, 1),
    "multinomial of bf16 rows": lambda: torch.multinomial(WEIGHTS.bfloat16().expand(2, -1), 3),
    "rand": lambda: torch.rand(()),
    "rand in bf16": lambda: torch.rand(2, dtype=torch.bfloat16),
    "randn": lambda: torch.randn(3),
    "randint": lambda: torch.randint(1000, (1,)),
    "randperm": lambda: torch.randperm(3),
    "bernoulli": lambda: torch.empty(1).bernoulli_(0.3),
    "poisson": lambda: torch.poisson(WEIGHTS[-2:] * 9),
    "gamma that underflows": lambda: torch._standard_gamma(WEIGHTS[:1]),
    "binomial": lambda: torch.binomial(WEIGHTS[-1:] * 40, WEIGHTS[800:801]),
    "dirichlet": lambda: torch._sample_dirichlet(WEIGHTS[-3:]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLERS)
def test_correct_draws_pass_and_a_sampler_that_is_stuck_is_found(name):
    calls = draws(SAMPLERS[name], 260)
    assert len(calls) == 260 and first_error(calls) is None
    highest = max(calls, key=lambda call: float(call.result.values.flatten()[0])).result
    assert first_error([replace(call, result=highest) for call in calls]) <= (10 if name == "multinomial" else 64)


def test_a_sampler_that_always_takes_the_likeliest_token_is_found():
    shifts = iter(range(0, 1000, 100))
    calls = draws(lambda: torch.multinomial(WEIGHTS.roll(next(shifts)), 1), 10)
    greedy = [tampered(call, lambda _, call=call: call.arguments["self"].values.argmax()[None]) for call in calls]
    assert first_error(greedy) is not None


def test_draws_that_repeat_after_seeding_are_correct():
    calls = draws(lambda: (torch.manual_seed(3), torch.multinomial(WEIGHTS, 1)), 20)
    assert len({int(call.result.values) for call in calls}) == 1 and first_error(calls) is None


@pytest.mark.e2e
def test_one_token_a_step_is_enough_with_the_default_options(tmp_path):
    class AlwaysZero(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            return result.zero_() if op is torch.ops.aten.multinomial.default else result

    model = torch.nn.Linear(8, 100)
    with AlwaysZero(), msprobe_lite.attach(model, out=tmp_path) as session, torch.no_grad():
        for _ in range(40):
            torch.multinomial(model(torch.randn(1, 8)).softmax(-1), 1)
    assert [each.operator for each in session.summary.findings if each.status == "error"] == ["Aten.multinomial"]

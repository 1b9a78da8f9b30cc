"""Each graph of `torch.compile` is checked against the same graph run eagerly."""

import copy
import gc
import weakref

import pytest
import torch
from helpers.calls import capturing_everything
from helpers.models import have_same_bits, small_model, train, wrong_kernel
from helpers.wrong_compilers import FAULTS, Model, gelu_as_relu, in_aot, is_, rewriting, spoiled
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from msprobe_lite.capture import step_policy
from msprobe_lite.capture.shadow import memory
from msprobe_lite.capture.sources.compiled.eager import EagerRuns
from msprobe_lite.records.policy import Policy, Tolerance
from msprobe_lite.records.result import Status

pytestmark = [pytest.mark.slow, pytest.mark.all_torch_versions]
aten = torch.ops.aten
# The old environments have no C++ headers for inductor.
needs_inductor = pytest.mark.skipif(torch.__version__ < "2.11", reason="inductor is tested on a current torch")
INDUCTOR = pytest.param("inductor", marks=needs_inductor)


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch._dynamo.reset()


def graph_results(calls):
    assert not calls.tally.capture_faults
    return calls.results("compiled")


def phases(calls):
    return {each.origin.phase for each in graph_results(calls)}


def compile_counts():
    counters = torch._dynamo.utils.counters
    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


@pytest.mark.parametrize("backend", ["eager", "aot_eager", INDUCTOR])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_healthy_model_is_clean_keeps_its_bits_and_is_compiled_once(backend, dtype):
    expected = train(torch.compile(Model().to(dtype), backend=backend, fullgraph=True))
    torch._dynamo.reset()  # inductor now finds the graph in its cache
    graphs, breaks = compile_counts()
    with capturing_everything(model := torch.compile(Model().to(dtype), backend=backend, fullgraph=True)) as calls:
        assert have_same_bits(train(model), expected)
    assert compile_counts() == (graphs + 1, breaks)
    assert calls.is_clean() and phases(calls) == {"forward", "backward"}
    assert {each.op for each in graph_results(calls)} == {"compiled.Model.default"}


def test_a_model_that_is_compiled_in_place_has_its_steps_counted():
    (model := Model()).compile(backend="eager")
    with capturing_everything(model, sample_all=True) as calls, torch.no_grad():
        for _ in range(3):
            model(torch.randn(8, 16))
    assert [each.origin.step for each in graph_results(calls)] == [0, 1, 2]


def test_neither_the_end_of_a_session_nor_the_next_one_compiles_again():
    class Layer(nn.Linear):
        # As in transformers. Dynamo then traces torch's `_call_impl`, and guards on the global hooks.
        def __call__(self, x):
            return super().__call__(x)

    model, counts = torch.compile(nn.Sequential(Layer(4, 4), nn.Tanh()), backend="eager"), set()
    for _ in range(2):
        with capturing_everything() as calls:
            model(torch.ones(4))
        assert calls.is_clean() and phases(calls) == {"forward"}
        counts.add(compile_counts())
        model(torch.ones(4))
        counts.add(compile_counts())
    assert len(counts) == 1


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_graph_is_narrowed_down_to_its_node_module_and_line(name):
    fault = FAULTS[name]
    if torch.__version__ < ("2.11" if fault.backend == "inductor" else "2.5"):
        pytest.skip("the fault needs a later torch")
    model = Model()
    with fault.context(), capturing_everything(model) as calls:
        train(torch.compile(model, backend=fault.backend), 1)
    (error,) = [each for each in graph_results(calls) if each.status is not Status.PASS]
    assert (error.status, error.origin.phase) == (Status.ERROR, fault.phase)
    assert f"`{fault.node}`" in error.message.partition(";")[0], error.message
    assert error.origin.module == (fault.module or "Model")
    assert "wrong_compilers.py:" in error.origin.source


def test_a_graph_that_goes_wrong_late_gets_its_turn():
    factor = [1.0]
    backend = in_aot(rewriting(is_(aten.gelu.default), spoiled(lambda y: y * factor[0])))
    with capturing_everything(model := torch.compile(small_model(), backend=backend)) as calls:
        train(model, 8, before_step=lambda step: factor.__setitem__(0, 1.0 + (step >= 5) / 10))
    assert min(each.origin.step for each in calls.errors()) == 5


def test_without_time_a_graph_is_checked_once():
    with capturing_everything(model := torch.compile(small_model(), backend="aot_eager"), overhead=1e-9) as calls:
        train(model, 8)
    assert [each.origin.step for each in graph_results(calls)] == [0, 0]


def test_a_program_without_steps_is_not_checked_for_ever(monkeypatch):
    monkeypatch.setattr(step_policy, "_FIRST_STEP_SECONDS", 0.0)
    function = torch.compile(lambda x: x.sin(), backend="aot_eager")
    with capturing_everything(overhead=2e-5) as calls:
        for _ in range(300):
            function(torch.ones(2))
    assert 1 <= len(graph_results(calls)) < 30


def test_a_new_length_of_a_dynamic_graph_is_checked_in_any_step():
    def wrong_when_long(module, _inputs):
        return lambda *args: [each * (1.5 if len(each) > 100 else 1) for each in module(*args)]

    function = torch.compile(lambda x: x.sin() + 1, backend=wrong_when_long, dynamic=True)
    with capturing_everything(model := small_model(), overhead=1e-9) as calls:
        train(model)
        for length in (5, 6, 7, 300):
            function(torch.ones(length))
    assert [each.status for each in graph_results(calls)][-2:] == [Status.PASS, Status.ERROR]


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 4)

    def forward(self, x):
        hidden = F.dropout(F.gelu(self.up(x + 0.1 * torch.randn_like(x))).t(), 0.3).t()
        return F.dropout(self.down(hidden), 0.1) * torch.rand(4)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="an older aot_eager draws in another order, which is a gap")
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_random_operators_are_repeated_and_the_generator_is_left_alone(backend, dtype):
    def run():
        return [*train(torch.compile(Dropping().to(dtype), backend=backend), rows=200), torch.get_rng_state()]

    expected = run()
    torch._dynamo.reset()
    with capturing_everything() as calls:
        assert have_same_bits(run(), expected)
    assert calls.is_clean() and phases(calls) == {"forward", "backward"}


def test_a_fault_beside_random_operators_is_an_error():
    with capturing_everything() as calls:
        train(torch.compile(Dropping(), backend=gelu_as_relu), 1)
    assert [each.status for each in graph_results(calls)] == [Status.ERROR]


def test_a_backend_that_draws_in_another_way_is_a_gap_and_no_error():
    def draws_first(module, _inputs):
        return lambda *args: (torch.rand(3), module(*args))[1]

    with capturing_everything() as calls:
        train(torch.compile(Dropping(), backend=draws_first), 1)
    (result,) = graph_results(calls)
    assert result.status is Status.SKIP and "other random numbers" in result.message


def update(cache, position, x):
    cache[position] = x.exp()
    return cache.sum(0)


@pytest.mark.parametrize("rows", [4, 1 << 16], ids=["small", "large"])
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_a_written_input_is_written_once(backend, rows):
    cache, function = torch.zeros(rows, 8), torch.compile(lambda c, x: c.add_(x).sum(0), backend=backend)
    with capturing_everything() as calls:
        function(cache, torch.ones(8))
    assert calls.is_clean() and phases(calls) == {"forward"} and bool((cache == 1).all())


def test_a_dropped_write_is_an_error():
    def works_on_copies(module, _inputs):
        return lambda *args: module(*copy.deepcopy(args))

    with capturing_everything() as calls:
        torch.compile(update, backend=works_on_copies)(torch.zeros(4, 8), torch.tensor([1]), torch.ones(1, 8))
    (error,) = calls.errors()
    assert [each.label for each in error.outputs if each.status is Status.ERROR] == ["`cache`"]


def test_batch_norm_and_autocast_keep_their_bits():
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 2))
        compiled = torch.compile(model, backend="aot_eager")
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            return [*train(compiled), *model.buffers()]

    expected = run()
    torch._dynamo.reset()
    with capturing_everything() as calls:
        assert have_same_bits(run(), expected)
    assert calls.is_clean() and phases(calls) == {"forward", "backward"}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_outputs_that_are_computed_from_each_other_have_their_gradients_checked(backend):
    def function(x):
        hidden = x.sin()
        return hidden, hidden.t(), hidden.exp().sum(), x

    with capturing_everything() as calls:
        outputs = torch.compile(function, backend=backend)(torch.randn(5, 6, requires_grad=True))
        sum((each * each).sum() for each in outputs).backward()
    assert calls.is_clean() and phases(calls) == {"forward", "backward"}


@pytest.mark.skipif(torch.__version__ < "2.5", reason="an older torch fails on this by itself")
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_compiled_block_under_checkpointing(use_reentrant):
    def run():
        model = Model()
        block = torch.compile(model.block, backend="aot_eager")
        model.forward = lambda x: model.head(checkpoint(block, model.embed(x), use_reentrant=use_reentrant))
        return train(model)

    expected = run()
    torch._dynamo.reset()
    with capturing_everything() as calls:
        assert have_same_bits(run(), expected)
    assert calls.is_clean() and "backward" in phases(calls)


def test_an_operator_that_the_graph_calls_is_checked_by_itself():
    """The eager run calls the same wrong kernel, so the graph itself agrees with it."""
    with capturing_everything() as calls, wrong_kernel("gelu"):
        train(torch.compile(small_model(), backend="aot_eager"), 1)
    assert {each.op for each in calls.errors()} == {"aten.gelu.default"}


@pytest.mark.skipif(torch.__version__ < "2.5", reason="needs custom_op")
@pytest.mark.parametrize("has_gradients", [False, True])
def test_an_operator_that_may_have_an_effect_is_not_run_again(has_gradients):
    runs = []

    @torch.library.custom_op(f"compiled_tests::count_{has_gradients}", mutates_args=["x"])
    def count(x: torch.Tensor, name: str) -> None:
        runs.append(name)
        x.mul_(2)

    def function(x):
        count(y := x.detach().sin(), "once")
        return y * x

    with capturing_everything() as calls:
        torch.compile(function, backend="aot_eager")(torch.ones(3, requires_grad=has_gradients))
    assert runs == ["once"] and calls.named("mul_") and not calls.tally.unseen
    result = calls.results("compiled.")[0]
    assert "in it may have an effect" in result.message if has_gradients else result.status is Status.PASS


def test_without_memory_for_the_gradients_the_outputs_are_still_checked(monkeypatch):
    monkeypatch.setattr(memory, "_BYTES_BETWEEN_QUERIES", 0)
    monkeypatch.setattr(memory, "spare_bytes", lambda device: 3 << 20)
    with capturing_everything(model := nn.Sequential(nn.Linear(16, 1024), nn.Linear(1024, 1024))) as calls:
        train(torch.compile(model, backend="aot_eager"), 1)
    assert [(each.origin.phase, each.status) for each in graph_results(calls)] == [
        ("forward", Status.PASS),
        ("backward", Status.SKIP),
    ]
    assert "does not fit" in graph_results(calls)[1].message


def test_the_users_tolerance_applies():
    policy = Policy(tolerances=(Tolerance(("Compiled.*",), rtol=0.01, atol=0.01),))
    with capturing_everything(policy=policy) as calls, torch.no_grad():
        torch.compile(Model(), backend=FAULTS["through fp16"].backend)(torch.randn(8, 16))
    assert calls.is_clean() and graph_results(calls)


def test_a_graph_of_an_earlier_session_is_checked_and_one_from_before_any_is_a_gap():
    known, unknown = (torch.compile(each, backend="aot_eager") for each in (lambda x: x.sin(), lambda x: x.cos()))
    unknown(x := torch.ones(2))
    with capturing_everything():
        known(x)
    with capturing_everything() as calls:
        known(x)
    assert calls.is_clean() and graph_results(calls)
    with capturing_everything() as calls:
        unknown(x)
    assert calls.tally.unseen == ("compiled code",)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="an older graph holds its weights")
def test_no_weight_or_input_is_kept_alive():
    with capturing_everything():
        model, x = small_model(), torch.randn(8, 16)
        torch.compile(model, backend="aot_eager")(x).sum().backward()
        references = weakref.ref(model.up.weight), weakref.ref(x)
        del model, x
        gc.collect()
        assert [each() for each in references] == [None, None]


@pytest.mark.skipif(torch.__version__ < "2.5", reason="an older aot_eager draws in another order, which is a gap")
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_a_checkpoint_with_dropout_inside_a_graph_is_clean(backend):
    model = nn.Sequential(nn.Linear(16, 8), nn.Dropout(0.3), nn.GELU())
    function = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), backend=backend, fullgraph=True)
    with capturing_everything(model) as calls:
        function(torch.randn(8, 16)).square().sum().backward()
    assert calls.is_clean() and phases(calls) == {"forward", "backward"} and not calls.tally.unseen


@pytest.mark.skipif(torch.__version__ < "2.5", reason="the fault needs a later torch")
def test_a_fault_inside_a_checkpoint_is_narrowed_down_to_its_node():
    model, backend = small_model(), in_aot(rewriting(is_(aten.gelu.default), spoiled(lambda y: y * 1.1)))
    with capturing_everything() as calls:
        torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), backend=backend)(torch.randn(8, 16))
    (error,) = calls.errors()
    assert "the first wrong value is in the node " in error.message and "checkpoint" not in error.message


@pytest.mark.skipif(torch.__version__ < "2.5", reason="an older aot_eager draws in another order, which is a gap")
def test_the_gradients_of_a_graph_that_draws_have_a_wide_run(monkeypatch):
    """Without one, an error of eager code would be blamed on the compiler."""
    dtypes, run_wide = [], EagerRuns._run_wide

    def noting(runs):
        outputs = run_wide(runs)
        dtypes.append(outputs and next(iter(outputs.values())).dtype)
        return outputs

    monkeypatch.setattr(EagerRuns, "_run_wide", noting)
    backend = in_aot(rewriting(is_(aten.gelu.default), spoiled(lambda y: y * 1.004)))
    with capturing_everything():
        train(torch.compile(Dropping().bfloat16(), backend=backend), 1)
    assert dtypes == [torch.float64] * 2


@pytest.mark.skipif(torch.__version__ < "2.5", reason="an older torch breaks the graph there")
def test_a_hook_that_the_graph_registers():
    def function(x):
        (hidden := x.sin()).register_hook(lambda grad: grad * 2)
        return hidden * 3

    with capturing_everything() as calls:
        torch.compile(function, backend="aot_eager")(torch.randn(4, requires_grad=True)).sum().backward()
    assert calls.is_clean() and phases(calls) == {"forward", "backward"}


def test_integers_that_are_never_written_are_not_compared():
    def function(x):
        (table := torch.empty(4, 16, dtype=torch.long))[:, :8] = x.long()
        return table

    def fills_with_sevens(module, _inputs):
        return lambda *args: [module(*args)[0].index_fill(1, torch.arange(8, 16), 7)]

    with capturing_everything() as calls:
        torch.compile(function, backend=fills_with_sevens)(torch.randn(4, 8))
    assert calls.is_clean() and graph_results(calls)

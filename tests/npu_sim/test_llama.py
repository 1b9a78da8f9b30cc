"""A Llama of fused operators, healthy and with each fault, through a TLS server."""

from functools import partial

import pytest
import torch
from helpers.npu import attached, findings, same_bits

from msprobe_lite.testing import NPU_FAULTS, inject
from msprobe_lite.testing.npu import llama, workloads

pytestmark = pytest.mark.npu_sim


LAYERS = [
    (llama.torch_attention, llama.SwiGLU),
    (partial(llama.torch_attention, dropout=0.1), llama.Experts),
    (llama.packed_attention, llama.SwiGLU),
    (llama.unfused_attention, llama.GeGLU),
]


def state_of(model):
    parameters = list(model.parameters())
    return [
        *parameters,
        *(parameter.grad for parameter in parameters),
        torch.npu.get_rng_state(),
        torch.get_rng_state(),
    ]


def test_llama_trains_with_no_error_and_as_it_does_without_attach(server):
    alone = workloads.build("npu", LAYERS)
    losses = workloads.train(alone, 8)
    expected = state_of(alone)
    model = workloads.build("npu", LAYERS)
    with attached(server, model, steps=[0, 7]) as session:
        assert workloads.train(model, 8) == losses
    assert same_bits(state_of(model), expected)
    assert losses[-1] < 0.9 * losses[0]
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}

    assert (session.summary.exit_status, session.summary.not_sampled) == (0, 0)
    assert findings(session) == {}


@pytest.mark.parametrize("workload", dict.fromkeys(fault.workload for fault in NPU_FAULTS.values()))
def test_a_workload_alone_is_clean(server, workload):
    with attached(server) as session:
        workload("npu")
    assert findings(session) == {}


@pytest.mark.parametrize("fault", NPU_FAULTS)
def test_a_fault_is_blamed_on_its_operator_alone(server, fault):
    with inject(fault), attached(server) as session:
        NPU_FAULTS[fault].workload("npu")
    assert "SKIP" not in {status for status, _ in findings(session)}
    (blamed,) = session.summary.wrong_operators
    assert blamed.partition(".")[2] in NPU_FAULTS[fault].operators


def test_every_operator_that_computes_has_a_fault():
    names = torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1")
    simulated = {name.removeprefix("npu::").partition(".")[0] for name in names if name.startswith("npu::")}
    spoiled = {name for fault in NPU_FAULTS.values() for name in fault.operators}
    assert simulated - spoiled == {"npu_format_cast", "_npu_format_cast", "get_npu_format"}

"""A Llama of fused operators, healthy and with each fault, through a TLS server."""

import re
from functools import partial
from pathlib import Path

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


# test_serving.py has the other faults.
SERVING = (workloads.qwen_eager, workloads.qwen_graphs, workloads.deepseek_eager, workloads.deepseek_graphs)
FAULTS = {key: fault for key, fault in NPU_FAULTS.items() if fault.workload not in SERVING}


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


@pytest.mark.parametrize("workload", dict.fromkeys(fault.workload for fault in FAULTS.values()))
def test_a_workload_alone_is_clean(server, workload):
    with attached(server) as session:
        workload("npu")
    assert findings(session) == {}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_blamed_on_its_operator_alone(server, fault):
    with inject(fault), attached(server) as session:
        NPU_FAULTS[fault].workload("npu")
    assert "SKIP" not in {status for status, _ in findings(session)}
    (blamed,) = session.summary.wrong_operators
    assert blamed.partition(".")[2] in NPU_FAULTS[fault].operators


def test_every_operator_that_computes_has_a_fault():
    schemas = Path(llama.__file__).with_name("schemas.txt").read_text()
    simulated = set(re.findall(r"^(?:\w+::)?(\w+)", schemas, re.MULTILINE))
    spoiled = {name for fault in NPU_FAULTS.values() for name in fault.operators}
    assert {name for name in simulated - spoiled if "workspace" not in name} == {
        "npu_format_cast",
        "_npu_format_cast",
        "get_npu_format",
    }

"""A Llama of fused operators, healthy and with each fault, through a TLS server."""

from functools import partial

import pytest
import torch
from support import read_csv
from trials import findings, same_bits, watching

from msprobe_lite.testing import NPU_FAULTS, inject
from msprobe_lite.testing.npu import llama, workloads

LAYERS = [
    (llama.stock, llama.SwiGLU),
    (partial(llama.stock, dropout=0.1), llama.Experts),
    (llama.packed, llama.SwiGLU),
    (llama.unfused, llama.GeGLU),
]


def state_of(model):
    parameters = list(model.parameters())
    return [
        *parameters,
        *(parameter.grad for parameter in parameters),
        torch.npu.get_rng_state(),
        torch.get_rng_state(),
    ]


def test_it_trains_with_no_error_and_as_if_unwatched(server):
    alone = workloads.build("npu", LAYERS)
    losses = workloads.train(alone, 8)
    expected = state_of(alone)
    model = workloads.build("npu", LAYERS)
    with watching(server, model, steps=[0, 7]) as session:
        assert workloads.train(model, 8) == losses
    assert same_bits(state_of(model), expected)
    assert losses[-1] < 0.9 * losses[0]
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}

    assert (session.summary.exit_status, session.summary.not_sampled) == (2, 0), "attention's dropout is a gap"
    assert findings(session) == {
        ("SKIP", f"NPU.npu_fusion_attention{side}_v3"): (
            "its dropout mask comes from the device's generator and is not returned"
        )
        for side in ("", "_grad")
    }
    rows = read_csv(session.summary.files[0])
    skipped = [row for row in rows if "SKIP" in (row["Forward Test Success"], row["Backward Test Success"])]
    assert [row["Module"] for row in skipped if row["Message"]] == ["layers.1.attention"] * 4


@pytest.mark.parametrize("workload", dict.fromkeys(fault.workload for fault in NPU_FAULTS.values()))
def test_a_workload_alone_is_clean(server, workload):
    with watching(server) as session:
        workload("npu")
    assert findings(session) == {}


@pytest.mark.parametrize("fault", NPU_FAULTS)
def test_a_fault_is_blamed_on_its_operator_alone(server, fault):
    with inject(fault), watching(server) as session:
        NPU_FAULTS[fault].workload("npu")
    assert "SKIP" not in {status for status, _ in findings(session)}
    (blamed,) = session.summary.wrong_operators
    assert blamed.partition(".")[2] in NPU_FAULTS[fault].operators


def test_every_operator_that_computes_has_a_fault():
    names = torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1")
    simulated = {name.removeprefix("npu::").partition(".")[0] for name in names if name.startswith("npu::")}
    spoiled = {name for fault in NPU_FAULTS.values() for name in fault.operators}
    assert simulated - spoiled == {"npu_format_cast", "_npu_format_cast", "get_npu_format"}

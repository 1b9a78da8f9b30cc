"""Compares the references for recurrent cells and layers with torch's modules and autograd."""

import pytest
import torch
from helpers.calls import tampered
from helpers.references import (
    call_with_kernel,
    call_with_result,
    converted,
    fails,
    gradients,
    passes,
    randn,
    reference,
)
from helpers.samples import sample_calls, samples_of
from torch.testing import assert_close


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """Run torch's cell with weights that pass the precomputed gates through."""
    hidden = torch.zeros_like(cell)
    weights = torch.eye(input_gates.shape[1], dtype=cell.dtype), cell.new_zeros(input_gates.shape[1], cell.shape[1])
    return torch.lstm_cell(input_gates + hidden_gates, [hidden, cell], *weights, input_bias, hidden_bias)


def test_the_lstm_cell_and_its_gradients():
    for sample in samples_of("aten::_thnn_fused_lstm_cell"):
        op, names = "aten._thnn_fused_lstm_cell", ("input_gates", "hidden_gates", "cx", "input_bias", "hidden_bias")
        hidden, cell, gates = reference(op, **dict(zip(names, sample.args, strict=False)))
        assert_close((hidden, cell), lstm_cell(*sample.args))
        grads, has_bias = [torch.randn_like(cell) for _ in range(2)], len(sample.args) > 3
        saved = {"cx": sample.args[2], "cy": cell, "workspace": gates, "has_bias": has_bias}
        got = reference(f"{op}_backward_impl", grad_hy=grads[0], grad_cy=grads[1], **saved)
        assert_close(got, gradients(lstm_cell, grads, *sample.args)[1:4])


def test_the_gru_cell_and_its_gradients():
    module, x, hidden, grad = torch.nn.GRUCell(5, 4).double(), randn(2, 5), randn(2, 4), randn(2, 4)
    expected, op = module(x, hidden), "aten._thnn_fused_gru_cell"
    gates = {"input_gates": x @ module.weight_ih.T, "hidden_gates": hidden @ module.weight_hh.T}
    output, workspace = reference(op, **gates, hx=hidden, input_bias=module.bias_ih, hidden_bias=module.bias_hh)
    assert_close(output, expected)
    of_input, of_hidden, direct, *of_biases = reference(
        f"{op}_backward", grad_hy=grad, workspace=workspace, has_bias=True
    )
    got = (of_input @ module.weight_ih, of_hidden @ module.weight_hh + direct, *of_biases)
    assert_close(got, torch.autograd.grad(expected, (x, hidden, module.bias_ih, module.bias_hh), grad))


@pytest.mark.parametrize("name", ["aten::mkldnn_rnn_layer", "aten::mkldnn_rnn_layer_backward"])
def test_the_lstm_layer_agrees_with_torchs_cpu_kernel(name):
    for op, arguments in sample_calls(name, dtype=torch.float32):
        call = call_with_kernel(str(op), op, **arguments)
        passes(call)
        fails(tampered(call, lambda values: values * 1.01))


def test_the_lstm_layers_gradients_are_fp32_for_bf16_inputs():
    # Only some CPUs have this kernel for bf16. Here the one for fp32 runs on the same values.
    for op, arguments in sample_calls("aten::mkldnn_rnn_layer_backward", dtype=torch.bfloat16):
        call = call_with_result(str(op), op(*arguments.values()), **converted(arguments, torch.bfloat16))
        passes(call)
        fails(tampered(call, lambda values: values * 1.5))

"""Recurrent layers, which each backend fuses in its own way. The backward references are autograd's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.registry import HiddenDropout, Unspecified, bench

# By cuDNN's number for the cell.
_LAYERS: tuple[Callable[..., Any], ...] = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)
_GATES = (1, 1, 4, 3)
_LSTM = 2


def _gradients(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> list[Tensor | Unspecified]:
    with torch.enable_grad():
        leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in inputs]
        pairs = [(output, grad) for output, grad in zip(function(*leaves), grads, strict=False) if grad is not None]
        torch.autograd.backward([output for output, _ in pairs], [grad.reshape(output.shape) for output, grad in pairs])
    return [Unspecified() if leaf is None or leaf.grad is None else leaf.grad for leaf in leaves]


@bench("aten::_cudnn_rnn")
def stacked_layers(
    input: Tensor,
    weight: list[Tensor],
    weight_stride0: int,
    hx: Tensor,
    cx: Tensor | None,
    mode: int,
    hidden_size: int,
    proj_size: int,
    num_layers: int,
    batch_first: bool,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_sizes: list[int],
    **_buffers: Any,
) -> Sequence[Tensor]:
    """RNN, LSTM and GRU: stacked, bidirectional, projected or packed; not dropout."""
    if dropout and train:
        raise HiddenDropout
    # Under autocast each weight arrives as one long column.
    has_biases, rows = weight_stride0 - bool(proj_size) > 2, _GATES[mode] * hidden_size
    shapes = [(rows, -1)] * 2 + [(rows,)] * 2 * has_biases + [(proj_size, -1)] * bool(proj_size)
    weight = [tensor.reshape(shapes[position % len(shapes)]) for position, tensor in enumerate(weight)]
    state = [hx, cx] if mode == _LSTM else hx
    settings = (weight, has_biases, num_layers, 0.0, train, bidirectional)
    with torch.backends.cudnn.flags(enabled=False):
        if batch_sizes:
            return list(_LAYERS[mode](input, torch.tensor(batch_sizes), state, *settings))
        return list(_LAYERS[mode](input, state, *settings, batch_first))


@bench("aten::_cudnn_rnn_backward")
def stacked_layers_backward(
    input: Tensor,
    weight: list[Tensor],
    hx: Tensor,
    cx: Tensor | None,
    grad_output: Tensor | None,
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    **settings: Any,
) -> list[Tensor | Unspecified]:
    """The gradients of the input, the states and the weights; not dropout."""

    def layers(input: Tensor, hx: Tensor, cx: Tensor | None, *weight: Tensor) -> Sequence[Tensor]:
        return stacked_layers(input, list(weight), hx=hx, cx=cx, **settings)

    return _gradients(layers, [input, hx, cx, *weight], [grad_output, grad_hy, grad_cy])


@bench("aten::_thnn_fused_lstm_cell")
def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """One step, and the gates that it saves."""
    admit, keep, candidate, emit = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, -1)
    admit, keep, candidate, emit = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()
    cell = keep * cx + admit * candidate
    return emit * cell.tanh(), cell, torch.cat([admit, keep, candidate, emit], -1)


@bench("aten::_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    grad_hy: Tensor | None, grad_cy: Tensor | None, cx: Tensor, cy: Tensor, workspace: Tensor, has_bias: bool
) -> list[Tensor]:
    """From the saved gates."""
    admit, keep, candidate, emit = workspace.chunk(4, -1)
    grad_hy, squashed = torch.zeros_like(cy) if grad_hy is None else grad_hy, cy.tanh()
    grad_cell = _biased(grad_hy * emit * (1 - squashed.square()), grad_cy)
    slopes = [admit * (1 - admit), keep * (1 - keep), 1 - candidate.square(), emit * (1 - emit)]
    grads = [grad_cell * candidate, grad_cell * cx, grad_cell * admit, grad_hy * squashed]
    gates = torch.cat([grad * slope for grad, slope in zip(grads, slopes, strict=True)], -1)
    return [gates, grad_cell * keep, *([gates.sum(0)] if has_bias else [])]


@bench("aten::_thnn_fused_gru_cell")
def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One step, and the gates that it saves."""
    new, old = _biased(input_gates, input_bias).chunk(3, -1), _biased(hidden_gates, hidden_bias).chunk(3, -1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return candidate + keep * (hx - candidate), torch.cat([reset, keep, candidate, hx, old[2]], -1)


@bench("aten::_thnn_fused_gru_cell_backward")
def gru_cell_backward(grad_hy: Tensor, workspace: Tensor, has_bias: bool) -> list[Tensor]:
    """From the saved gates."""
    reset, keep, candidate, hx, old = workspace.chunk(5, -1)
    grad_candidate = grad_hy * (1 - keep) * (1 - candidate.square())
    shared = [grad_candidate * old * reset * (1 - reset), grad_hy * (hx - candidate) * keep * (1 - keep)]
    gates = [torch.cat([*shared, last], -1) for last in (grad_candidate, grad_candidate * reset)]
    return [*gates, grad_hy * keep, *(grad.sum(0) for grad in gates if has_bias)]


def _biased(values: Tensor, bias: Tensor | None) -> Tensor:
    return values if bias is None else values + bias


def _lstm_layer(
    input: Tensor, weights: Sequence[Tensor], hidden: Tensor, cell: Tensor, reverse: bool, has_biases: bool
) -> list[Tensor]:
    biases, outputs = weights[2:] if has_biases else (), []
    for step in input.flip(0) if reverse else input:
        hidden, cell, _ = lstm_cell(step @ weights[0].T, hidden @ weights[1].T, cell, *biases)
        outputs.append(hidden.reshape(len(step), -1))
    return [torch.stack(outputs[::-1] if reverse else outputs), hidden, cell]


@bench("aten::mkldnn_rnn_layer")
def lstm_layer(input: Tensor, hx_: Tensor, cx_: Tensor, reverse: bool, has_biases: bool, **rest: Any) -> list[Tensor]:
    """One LSTM layer, in one direction."""
    return _lstm_layer(input, [rest[f"weight{number}"] for number in range(4)], hx_, cx_, reverse, has_biases)


@bench("aten::mkldnn_rnn_layer_backward")
def lstm_layer_backward(
    input: Tensor, hx_: Tensor, cx_tmp: Tensor, reverse: bool, has_biases: bool, **rest: Any
) -> list[Tensor | Unspecified]:
    """The gradients of one LSTM layer's input, weights and states."""

    def layer(input: Tensor, *others: Tensor) -> list[Tensor]:
        return _lstm_layer(input, others[:4], others[4], others[5], reverse, has_biases)

    weights = [rest[f"weight{number}"] for number in range(1, 5)]
    grads = [rest[name] for name in ("grad_output", "grad_hy", "grad_cy")]
    return _gradients(layer, [input, *weights, hx_, cx_tmp], grads)

"""Computes recurrent layers and cells, which each backend fuses in its own way."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import HiddenDropout, Unspecified

# By cuDNN's number for the cell.
_LAYERS: tuple[Callable[..., Any], ...] = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)
_GATES = (1, 1, 4, 3)
_LSTM = 2


def _gradients(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> list[Tensor | Unspecified]:
    """Return autograd's gradient for each input, or `Unspecified` where there is none."""
    with torch.enable_grad():
        leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in inputs]
        pairs = [(output, grad) for output, grad in zip(function(*leaves), grads, strict=False) if grad is not None]
        torch.autograd.backward([output for output, _ in pairs], [grad.reshape(output.shape) for output, grad in pairs])
    return [Unspecified() if leaf is None or leaf.grad is None else leaf.grad for leaf in leaves]


def cudnn_rnn(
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
    """Compute stacked, bidirectional, projected or packed RNN, LSTM and GRU layers, without dropout."""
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


def cudnn_rnn_backward(
    input: Tensor,
    weight: list[Tensor],
    hx: Tensor,
    cx: Tensor | None,
    grad_output: Tensor | None,
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    **settings: Any,
) -> list[Tensor | Unspecified]:
    """Compute the gradients of the input, the states and the weights with autograd, without dropout."""

    def layers(input: Tensor, hx: Tensor, cx: Tensor | None, *weight: Tensor) -> Sequence[Tensor]:
        return cudnn_rnn(input, list(weight), hx=hx, cx=cx, **settings)

    return _gradients(layers, [input, hx, cx, *weight], [grad_output, grad_hy, grad_cy])


def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute one LSTM step, and the gates that it saves."""
    in_gate, keep, candidate, out_gate = (
        _add_optional(input_gates, input_bias) + _add_optional(hidden_gates, hidden_bias)
    ).chunk(4, -1)
    in_gate, keep, candidate, out_gate = in_gate.sigmoid(), keep.sigmoid(), candidate.tanh(), out_gate.sigmoid()
    cell = keep * cx + in_gate * candidate
    return out_gate * cell.tanh(), cell, torch.cat([in_gate, keep, candidate, out_gate], -1)


def lstm_cell_backward(
    grad_hy: Tensor | None, grad_cy: Tensor | None, cx: Tensor, cy: Tensor, workspace: Tensor, has_bias: bool
) -> list[Tensor]:
    """Compute the gradients of one LSTM step from the saved gates."""
    in_gate, keep, candidate, out_gate = workspace.chunk(4, -1)
    grad_hy, tanh_cell = torch.zeros_like(cy) if grad_hy is None else grad_hy, cy.tanh()
    grad_cell = _add_optional(grad_hy * out_gate * (1 - tanh_cell.square()), grad_cy)
    derivatives = [in_gate * (1 - in_gate), keep * (1 - keep), 1 - candidate.square(), out_gate * (1 - out_gate)]
    grads = [grad_cell * candidate, grad_cell * cx, grad_cell * in_gate, grad_hy * tanh_cell]
    gates = torch.cat([grad * derivative for grad, derivative in zip(grads, derivatives, strict=True)], -1)
    return [gates, grad_cell * keep, *([gates.sum(0)] if has_bias else [])]


def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute one GRU step, and the gates that it saves."""
    new, old = (
        _add_optional(input_gates, input_bias).chunk(3, -1),
        _add_optional(hidden_gates, hidden_bias).chunk(3, -1),
    )
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return candidate + keep * (hx - candidate), torch.cat([reset, keep, candidate, hx, old[2]], -1)


def gru_cell_backward(grad_hy: Tensor, workspace: Tensor, has_bias: bool) -> list[Tensor]:
    """Compute the gradients of one GRU step from the saved gates."""
    reset, keep, candidate, hx, old = workspace.chunk(5, -1)
    grad_candidate = grad_hy * (1 - keep) * (1 - candidate.square())
    shared = [grad_candidate * old * reset * (1 - reset), grad_hy * (hx - candidate) * keep * (1 - keep)]
    gates = [torch.cat([*shared, last], -1) for last in (grad_candidate, grad_candidate * reset)]
    return [*gates, grad_hy * keep, *(grad.sum(0) for grad in gates if has_bias)]


def _add_optional(values: Tensor, bias: Tensor | None) -> Tensor:
    return values if bias is None else values + bias


def _lstm_layer(
    input: Tensor, weights: Sequence[Tensor], hidden: Tensor, cell: Tensor, reverse: bool, has_biases: bool
) -> list[Tensor]:
    biases, outputs = weights[2:] if has_biases else (), []
    for step in input.flip(0) if reverse else input:
        hidden, cell, _ = lstm_cell(step @ weights[0].T, hidden @ weights[1].T, cell, *biases)
        outputs.append(hidden.reshape(len(step), -1))
    return [torch.stack(outputs[::-1] if reverse else outputs), hidden, cell]


def lstm_layer(input: Tensor, hx_: Tensor, cx_: Tensor, reverse: bool, has_biases: bool, **rest: Any) -> list[Tensor]:
    """Compute one LSTM layer in one direction."""
    return _lstm_layer(input, [rest[f"weight{number}"] for number in range(4)], hx_, cx_, reverse, has_biases)


def lstm_layer_backward(
    input: Tensor, hx_: Tensor, cx_tmp: Tensor, reverse: bool, has_biases: bool, **rest: Any
) -> list[Tensor | Unspecified]:
    """Compute the gradients of one LSTM layer's input, weights and states with autograd."""

    def layer(input: Tensor, *others: Tensor) -> list[Tensor]:
        return _lstm_layer(input, others[:4], others[4], others[5], reverse, has_biases)

    weights = [rest[f"weight{number}"] for number in range(1, 5)]
    grads = [rest[name] for name in ("grad_output", "grad_hy", "grad_cy")]
    return _gradients(layer, [input, *weights, hx_, cx_tmp], grads)

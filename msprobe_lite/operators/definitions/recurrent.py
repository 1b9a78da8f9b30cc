"""Defines recurrent layers and their fused cells."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions import recurrent
from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import (
    Sample,
    SampleMaker,
    Samples,
)
from msprobe_lite.operators.spec import OpFlag

# The value of `mode` for an LSTM.
_LSTM = 2


# The samples have 3 steps, a batch of 2, 5 input features and 4 hidden features.
def _lstm_weights(make: SampleMaker) -> list[Tensor]:
    return [make.contiguous(*shape) / 2 for shape in ((16, 5), (16, 4), (16,), (16,))]


def _cudnn_settings() -> tuple[Any, ...]:
    """Return the arguments from `mode` to `dropout_state`, for one LSTM layer in training."""
    return _LSTM, 4, 0, 1, False, 0.0, True, False, [], None


def _cudnn_rnn_samples(make: SampleMaker) -> Samples:
    states = (make.contiguous(1, 2, 4) for _ in range(2))
    yield Sample(make.contiguous(3, 2, 5), _lstm_weights(make), 4, None, *states, *_cudnn_settings())


def _cudnn_rnn_backward_samples(make: SampleMaker) -> Samples:
    x, weights = make.contiguous(3, 2, 5), _lstm_weights(make)
    hx, cx, grad_hy, grad_cy = (make.contiguous(1, 2, 4) for _ in range(4))
    output, grad = (make.contiguous(3, 2, 4) for _ in range(2))
    flat, reserve = torch.cat([weight.flatten() for weight in weights]), torch.zeros(0, dtype=torch.uint8)
    yield Sample(x, weights, 4, flat, hx, cx, output, grad, grad_hy, grad_cy, *_cudnn_settings(), reserve, [True] * 4)


def _mkldnn_rnn_samples(make: SampleMaker) -> Samples:
    inputs = (make.contiguous(3, 2, 5), *_lstm_weights(make), make.contiguous(2, 4), make.contiguous(2, 4))
    yield Sample(*inputs, make.flag(), [], _LSTM, 4, 1, True, False, False, True)


def _mkldnn_rnn_backward_samples(make: SampleMaker) -> Samples:
    """Yield an fp32 call. The kernel trusts its workspace, so that must come from a real forward call."""
    for forward in _mkldnn_rnn_samples(make):
        inputs, reverse = [tensor.float() for tensor in forward.args[:7]], forward.args[7]
        with torch.enable_grad():
            *outputs, workspace = torch.ops.aten.mkldnn_rnn_layer(*inputs, *forward.args[7:])
        grads = [make.contiguous(*output.shape).float() for output in outputs]
        yield Sample(*inputs, *outputs, *grads, reverse, _LSTM, 4, 1, True, True, False, [], False, workspace)


def _cell_samples(make: SampleMaker, *, gates: int) -> Samples:
    inputs = [make.contiguous(2, 4 * gates), make.contiguous(2, 4 * gates), make.contiguous(2, 4)]
    yield Sample(*inputs)
    yield Sample(*inputs, make.tensor(4 * gates), make.tensor(4 * gates))


def _lstm_cell_backward_samples(make: SampleMaker) -> Samples:
    for forward in _cell_samples(make, gates=4):
        _, cell, gates = recurrent.lstm_cell(*forward.args)
        yield Sample(make.contiguous(2, 4), make.contiguous(2, 4), forward.args[2], cell, gates, len(forward.args) > 3)


def _gru_cell_backward_samples(make: SampleMaker) -> Samples:
    for forward in _cell_samples(make, gates=3):
        yield Sample(make.contiguous(2, 4), recurrent.gru_cell(*forward.args)[1], len(forward.args) > 3)


# A layer's later outputs include workspaces, so only its result, or its first three gradients, are screened.
define(
    "aten::_cudnn_rnn",
    flags=OpFlag.RECURRENT,
    error=error_model.CONVOLUTION,
    reference=Reference(recurrent.cudnn_rnn),
    screened_outputs=1,
    sample_inputs=_cudnn_rnn_samples,
)
define(
    "aten::_cudnn_rnn_backward",
    flags=OpFlag.RECURRENT,
    error=error_model.CONVOLUTION_GRADIENT,
    reference=Reference(recurrent.cudnn_rnn_backward),
    screened_outputs=3,
    sample_inputs=_cudnn_rnn_backward_samples,
)
define(
    "aten::mkldnn_rnn_layer",
    flags=OpFlag.RECURRENT,
    reference=Reference(recurrent.lstm_layer),
    screened_outputs=1,
    sample_inputs=_mkldnn_rnn_samples,
)
define(
    "aten::mkldnn_rnn_layer_backward",
    flags=OpFlag.RECURRENT | OpFlag.RETURNS_FP32,
    error=error_model.GRADIENT_SUM,
    reference=Reference(recurrent.lstm_layer_backward),
    screened_outputs=3,
    sample_inputs=_mkldnn_rnn_backward_samples,
)
define("aten::miopen_rnn", flags=OpFlag.RECURRENT, screened_outputs=1)
define("aten::miopen_rnn_backward", flags=OpFlag.RECURRENT, error=error_model.GRADIENT_SUM, screened_outputs=3)

# Cells.
define(
    "aten::_thnn_fused_lstm_cell",
    reference=Reference(recurrent.lstm_cell),
    sample_inputs=partial(_cell_samples, gates=4),
)
define(
    "aten::_thnn_fused_lstm_cell_backward_impl",
    reference=Reference(recurrent.lstm_cell_backward),
    sample_inputs=_lstm_cell_backward_samples,
)
define(
    "aten::_thnn_fused_gru_cell", reference=Reference(recurrent.gru_cell), sample_inputs=partial(_cell_samples, gates=3)
)
define(
    "aten::_thnn_fused_gru_cell_backward",
    error=error_model.GRADIENT_SUM,
    reference=Reference(recurrent.gru_cell_backward),
    sample_inputs=_gru_cell_backward_samples,
)
define_each(
    "aten::_thnn_fused_lstm_cell_backward",
    "aten::_thnn_differentiable_lstm_cell_backward",
    "aten::_thnn_differentiable_gru_cell_backward",
    error=error_model.GRADIENT_SUM,
)

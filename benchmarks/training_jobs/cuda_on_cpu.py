"""Sends Megatron's uses of `torch.cuda` to the CPU, much as torch_npu's `transfer_to_npu` sends them to an NPU."""

import contextlib
import functools
import logging
from unittest import mock

import torch

_STREAM = mock.Mock()


def install():
    for name in ("tensor", "zeros", "ones", "empty", "arange", "full"):
        setattr(torch, name, _with_cpu_for_cuda(getattr(torch, name)))
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda device=None: torch.get_rng_state()
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.Stream = torch.cuda.current_stream = lambda *args, **kwargs: _STREAM
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    torch.Tensor.record_stream = lambda self, stream: None
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    torch.Tensor.type = _type_as_cuda(torch.Tensor.type)

    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    token_dispatcher.maybe_move_tensor_to_cpu = _as_on_host
    random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
    logging.getLogger(random.__name__).disabled = True  # it warns that the two generators are one


def _as_on_host(value, as_numpy=False, record_stream=False):
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


def _with_cpu_for_cuda(factory):
    @functools.wraps(factory)
    def on_cpu(*args, **kwargs):
        return factory(*args, **(kwargs | {"device": "cpu"} if kwargs.get("device") == "cuda" else kwargs))

    return on_cpu


def _type_as_cuda(original):
    def type_of(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    return type_of

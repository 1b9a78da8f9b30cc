"""Miniatures of the classes of Megatron and DeepSpeed, under their names. benchmarks/training.py runs the real ones."""

import gc
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import Variable


class MegatronModule(nn.Module):
    __module__ = "megatron.core.transformer.module"


class Layer(MegatronModule):
    def __init__(self, number):
        super().__init__()
        self.layer_number, self.linear = number + 1, nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).tanh()


class GPTModel(MegatronModule):
    def __init__(self, numbers, chunks=None):
        super().__init__()
        self.config = SimpleNamespace(virtual_pipeline_model_parallel_size=chunks)
        self.layers = nn.Sequential(*map(Layer, numbers))

    def forward(self, x):
        return self.layers(x)


class DistributedDataParallel(MegatronModule):
    __module__ = "megatron.core.distributed"

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


class MegatronOptimizer:
    """Steps on copies in reverse order, and skips an update whose gradients are not finite if it has a loss scale."""

    __module__ = "megatron.core.optimizer.optimizer"

    def __init__(self, chunks, scale=None, is_dynamic=True):
        self.config = SimpleNamespace(fp16=scale is not None, loss_scale=None if is_dynamic else scale)
        self.scale, parameters = scale, [each for chunk in chunks for each in chunk.parameters()][::-1]
        self.float16_groups = [parameters]
        self.fp32_from_float16_groups = [[each.detach().clone() for each in parameters]]
        self.optimizer = torch.optim.SGD(self.fp32_from_float16_groups[0], 0.0)

    def get_loss_scale(self):
        return torch.tensor([self.scale])


class ChainedOptimizer(MegatronOptimizer):
    def step(self):
        pairs = [*zip(self.float16_groups[0], self.fp32_from_float16_groups[0], strict=True)]
        for parameter, master in pairs:
            master.grad, parameter.grad = parameter.grad, None
        if self.scale and not all(master.grad.isfinite().all() for _, master in pairs):
            self.scale = max(self.scale / 2, 1.0)
            return False, None, None
        self.optimizer.step()
        for parameter, master in pairs:
            parameter.data.copy_(master.nan_to_num_())
        return True, None, None


class DeepSpeedOptimizer:
    """Steps torch's optimizer once for each flat shard, as ZeRO does."""

    __module__ = "deepspeed.runtime.base_optimizer"
    overflow = False

    def __init__(self):
        self.shards = [torch.zeros(3), torch.zeros(5)]
        self.inner = torch.optim.SGD(self.shards, 0.1)

    def step(self):
        for shard in () if self.overflow else self.shards:
            shard.grad, self.inner.param_groups[0]["params"] = torch.ones_like(shard), [shard]
            self.inner.step()
        self.inner.param_groups[0]["params"] = []


class DeepSpeedEngine(nn.Module):
    __module__ = "deepspeed.runtime.engine"

    def __init__(self, module):
        super().__init__()
        self.module, self.optimizer = module, DeepSpeedOptimizer()

    def forward(self, x):
        return self.module(x)

    def fp16_enabled(self):
        return False

    def _take_model_step(self):
        self.optimizer.step()


@pytest.fixture
def frameworks(monkeypatch):
    """Make the miniatures look imported."""
    for each in (MegatronOptimizer, DeepSpeedEngine):
        module = ModuleType(each.__module__)
        setattr(module, each.__name__, each)
        monkeypatch.setitem(sys.modules, each.__module__, module)
        monkeypatch.setitem(sys.modules, each.__module__.partition(".")[0], module)
    yield
    gc.collect()


def interleaved_chunks():
    return [DistributedDataParallel(GPTModel(numbers, chunks=2)) for numbers in ([2, 3], [6, 7])]


def free_data(output):
    """Replace an output's data as Megatron does, with a value that uninitialised memory can have."""
    output.data = torch.empty(1)
    output.data.numpy()[0] = float("nan")


def direct_backward(output, gradient):
    Variable._execution_engine.run_backward(
        tensors=(output,),
        grad_tensors=(gradient,),
        keep_graph=False,
        create_graph=False,
        inputs=(),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def run_pipeline(chunks, gradient=1.0):
    """Run the forward passes of three microbatches through each chunk, and then their backward passes."""
    outputs = [[chunk(torch.ones(2, 4, requires_grad=True)) for _ in range(3)] for chunk in chunks]
    for output in (each for of_chunk in reversed(outputs) for each in of_chunk):
        free_data(output)
        direct_backward(output, torch.full((2, 4), gradient))

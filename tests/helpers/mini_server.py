"""A tiny model that runs as a server's does, and stand-ins for the classes of vLLM that the plug-in hooks into."""

import math
from types import SimpleNamespace

import torch
from torch import nn

WIDTH, VOCABULARY, GRAPH_SIZES = 16, 32, [1, 2, 4, 8]
# What vLLM keeps in its forward context.
context = SimpleNamespace(tokens=0, stale=math.nan, runs=[])


def _attend(query, output, layer_name):
    """Write only the real rows. The others keep what the memory held."""
    context.runs.append(layer_name)
    real = query[: context.tokens]
    output.fill_(context.stale)
    output[: context.tokens] = (real @ real.T).softmax(-1) @ real


library = torch.library.Library("mini_server", "FRAGMENT")
library.define("attend(Tensor query, Tensor(a!) output, str layer_name) -> ()")
library.impl("attend", _attend, "CPU")
library.impl("attend", lambda query, output, layer_name: None, "Meta")


class LoadableParameter(nn.Parameter):
    pass


class Layer(nn.Module):
    def __init__(self, name, shared):
        super().__init__()
        self.name, self.rotary = name, shared
        self.project, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.project.weight = LoadableParameter(self.project.weight.data, requires_grad=False)

    def forward(self, x):
        output = torch.empty_like(x)
        torch.ops.mini_server.attend(self.rotary(self.project(x)), output, f"{self.name}.attn")
        return x + self.out(4 * output)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, shared = nn.Embedding(VOCABULARY, WIDTH), nn.Tanh()
        self.layers = nn.ModuleList(Layer(f"layers.{number}", shared) for number in range(2))

    def forward(self, input_ids):
        x = self.embed(input_ids)
        for layer in self.layers:
            x = layer(x)
        return x


@torch.inference_mode()
def run_batch(model, tokens, rows=None):
    """Return the hidden states of the real tokens of a batch that is padded to `rows`."""
    context.tokens = tokens
    return model(torch.arange(rows or tokens) % VOCABULARY)[:tokens]


def scheduler_output(*counts, **sampling):
    new = [SimpleNamespace(sampling_params=SimpleNamespace(**sampling), lora_request=None)]
    return SimpleNamespace(
        num_scheduled_tokens={str(number): count for number, count in enumerate(counts)},
        total_num_scheduled_tokens=sum(counts),
        scheduled_new_reqs=new if sampling else [],
        scheduled_spec_decode_tokens={},
        scheduled_encoder_inputs={},
    )


class Runner:
    def __init__(self, backend):
        self.model = Model()
        self.forward = torch.compile(self.model, backend=backend, dynamic=True) if backend else self.model

    def execute_model(self, output):
        if not (tokens := output.total_num_scheduled_tokens):
            return []
        self.hidden = run_batch(self.forward, tokens, min((n for n in GRAPH_SIZES if n >= tokens), default=tokens))
        return None

    def sample_tokens(self, _grammar):
        return self.hidden.argmax(-1).tolist()


class Worker:
    def __init__(self, backend):
        self.backend = backend
        torch.ones(2).erf()

    def init_device(self):
        torch.ones(2).erf()

    def load_model(self):
        torch.manual_seed(0)
        self.model_runner = Runner(self.backend)

    def get_model(self):
        return self.model_runner.model

    def compile_or_warm_up_model(self):
        """The newer model runner warms up with batches that look real."""
        self.execute_model(scheduler_output(8))
        self.sample_tokens(None)

    def execute_dummy_batch(self):
        run_batch(self.model_runner.forward, 2).erf()

    def execute_model(self, output):
        return self.model_runner.execute_model(output)

    def sample_tokens(self, grammar):
        return self.model_runner.sample_tokens(grammar)


def worker_base_module(load_plugins=lambda: None):
    """Return a new stand-in for `vllm.v1.worker.worker_base`."""

    class WorkerWrapperBase:
        def init_worker(self, backend=None, replica=0):
            graphs = SimpleNamespace(cudagraph_mode=SimpleNamespace(name="FULL"), cudagraph_capture_sizes=GRAPH_SIZES)
            graphs.mode = int(backend is not None)
            parallel = SimpleNamespace(data_parallel_index=replica, data_parallel_size=1)
            self.vllm_config = SimpleNamespace(compilation_config=graphs, parallel_config=parallel)
            load_plugins()
            self.worker = Worker(backend)

        def init_device(self):
            self.worker.init_device()

        def initialize_from_config(self, _config):
            torch.zeros(4).erf()

        def execute_model(self, output):
            return self.worker.execute_model(output)

        def shutdown(self):
            pass

        def __getattr__(self, name):
            return getattr(self.worker, name)

    return SimpleNamespace(WorkerWrapperBase=WorkerWrapperBase)


def start_worker(module, **options):
    """Make the requests that vLLM's executor makes of a new worker."""
    wrapper = module.WorkerWrapperBase()
    wrapper.init_worker(**options)
    wrapper.init_device()
    wrapper.load_model()
    wrapper.initialize_from_config(None)
    wrapper.compile_or_warm_up_model()
    return wrapper


def serve(wrapper, *counts, **sampling):
    output = wrapper.execute_model(scheduler_output(*counts, **sampling))
    return wrapper.sample_tokens(None) if output is None else output

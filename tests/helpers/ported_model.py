"""A small transformer, mistakes that can be made in porting it, and helpers that record and compare its values."""

import contextlib
import copy
import itertools
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

import msprobe_lite
from helpers.calls import CapturedCalls, capturing_into
from msprobe_lite.capture.options import CaptureOptions
from msprobe_lite.records.codec.control import Hello, encode_message
from msprobe_lite.records.module_values import encode_values
from msprobe_lite.records.trace import Trace, TraceChunk, encode_trace
from msprobe_lite.report.diff.values.compare import compare_run_values
from msprobe_lite.report.diff.values.run_values import RunValues
from msprobe_lite.report.store.database import Store
from msprobe_lite.report.store.reader import open_run
from msprobe_lite.report.store.rows import ValuesRow

WIDTH, HEADS, VOCABULARY = 32, 4, 50


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(1 + 0.1 * torch.randn(WIDTH)), 1e-6

    def forward(self, hidden):
        fp32 = hidden.float()
        return self.weight * (fp32 * torch.rsqrt(fp32.square().mean(-1, keepdim=True) + self.eps)).to(hidden.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.scale, self.dropout = (WIDTH // HEADS) ** -0.5, 0.0

    def forward(self, hidden, mask=None):
        q, k, v = (linear(hidden).unflatten(-1, (HEADS, -1)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        scores = q @ k.mT * self.scale
        weights = (scores if mask is None else scores.masked_fill(mask, -torch.inf)).softmax(-1)
        weights = functional.dropout(weights, self.dropout, self.training)
        return self.out((weights @ v).transpose(1, 2).flatten(2)), weights


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.SiLU(), nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, hidden):
        return self.down(self.act(self.up(hidden)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mixer = Norm(), Attention(), Norm(), Mixer()
        self.masks, self.between = True, torch.positive

    def forward(self, hidden, mask):
        hidden = hidden + self.attention(self.norm1(hidden), mask=mask if self.masks else None)[0]
        return hidden + self.mixer(self.between(self.norm2(hidden)))


class Model(nn.Module):
    def __init__(self, layers=3):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.01)
        self.layers = nn.ModuleList(Block() for _ in range(layers))
        self.norm, self.head, self.call = Norm(), nn.Linear(WIDTH, VOCABULARY), nn.Module.__call__

    def forward(self, tokens):
        hidden, mask = self.embedding(tokens), torch.ones(24, 24, dtype=torch.bool).triu(1).to(tokens.device)
        for layer in self.layers:
            hidden = self.call(layer, hidden, mask)
        return {"logits": self.head(self.norm(hidden))}


def model_of(change=None, layers=3, seed=0):
    torch.manual_seed(seed)
    model = Model(layers)
    if change:
        change(model)
    return model


def tokens_of(seed=0, rows=4):
    return torch.randint(VOCABULARY, (rows, 24), generator=torch.Generator().manual_seed(seed))


def loss_of(model, tokens):
    return functional.cross_entropy(model(tokens)["logits"].flatten(0, 1).float(), tokens.roll(-1, 1).flatten())


def with_gradient_times(factor):
    return lambda tensor: tensor.detach() + factor * (tensor - tensor.detach())


class SiLUWithWrongBackward(nn.Module):
    """A SiLU whose backward leaves out a term."""

    def forward(self, input):
        return input * input.sigmoid().detach()


class _DoubledGradient(torch.autograd.Function):
    forward = staticmethod(lambda context, weight: weight.clone())
    backward = staticmethod(lambda context, gradient: 2 * gradient)


class LinearWithDoubledGradient(nn.Linear):
    def forward(self, input):
        return functional.linear(input, _DoubledGradient.apply(self.weight), self.bias)


def setting(path, value):
    holder, _, name = path.rpartition(".")
    return lambda model: setattr(model.get_submodule(holder), name, copy.deepcopy(value))


def _transpose(model):
    weight = model.layers[1].attention.out.weight
    weight.data = weight.data.T.contiguous()


def _reseed(model):
    model.load_state_dict(model_of(layers=len(model.layers), seed=1).state_dict())


# The change, where the runs then first differ, and words that the output must contain.
MISTAKES = {
    "transposed weight": (_transpose, "the weights of layers.1.attention.out (", "is the transpose of"),
    "other initial weights": (_reseed, "the weights of embedding (", "weights differ too"),
    "other epsilon": (setting("layers.0.norm1.eps", 1e-5), "the outputs of layers.0.norm1 (", "`eps` is 1e-06 in the"),
    "missing mask": (
        setting("layers.1.masks", False),
        "the code of layers.1.attention (",
        "old run passes it `mask`",
    ),
    "wrong scale": (
        setting("layers.2.attention.scale", 1.0),
        "the code of layers.2.attention (",
        "`scale` is 0.35",
    ),
    "other activation": (setting("layers.1.mixer.act", nn.GELU()), "the outputs of layers.1.mixer.act (", "gelu"),
    "code between modules": (setting("layers.1.between", torch.tanh), "the code of layers.1 (", "compute tanh"),
    "wrong backward": (
        setting("layers.1.mixer.act", SiLUWithWrongBackward()),
        "the gradients that layers.1.mixer.act (",
        "in its own backward",
    ),
    "wrong backward between modules": (
        setting("layers.1.between", with_gradient_times(0.5)),
        "the code of layers.1 (Block) itself, at the gradients of the outputs of layers.1.norm2",
        "times the old one's",
    ),
    "wrong gradient of a weight": (
        setting("layers.1.mixer.up.__class__", LinearWithDoubledGradient),
        "the gradients of the weights of layers.1.mixer.up (",
        "times the old one's",
    ),
    "frozen weight": (
        lambda model: model.layers[0].norm2.requires_grad_(False),
        "the gradients of the weights of layers.0.norm2",
        "the new run has no gradient",
    ),
}


class _RecordedValues(CapturedCalls):
    """Collects the recorded values, and has no room for calls. The bodies of the trace are in `chunks`."""

    backlog = 0
    chunks = ()

    def has_room(self, nbytes):
        return False

    def send(self, call):
        pass

    def add_values(self, values, numbers):
        if isinstance(values, TraceChunk):
            self.chunks += (encode_trace(values, 1),)
        else:
            self.append(SimpleNamespace(values=values, body=encode_values(values, numbers, len(self) + 1)))


@contextlib.contextmanager
def recording_values(*models, faults=0, sources=(), **options):
    recorded = _RecordedValues()
    with capturing_into(recorded, models, CaptureOptions(**options), recorded.add_values, sources):
        yield recorded
    assert recorded.tally.capture_faults == faults


def trained(model, device="cpu", precision="float32", tokens=None, steps=1, optimizer=torch.optim.AdamW, **options):
    """Train the model, and return the values of its steps. `precision` may also be `autocast`."""
    model.to(device, torch.float32 if precision == "autocast" else getattr(torch, precision))
    instance = optimizer(model.parameters(), lr=1e-3)
    with recording_values(model, **{"steps": range(steps)} | options) as recorded:
        for step in range(steps):
            with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
                loss = loss_of(model, (tokens_of(step) if tokens is None else tokens).to(device))
            loss.backward()
            instance.step()
            instance.zero_grad()
    return recorded


_FOLDERS = itertools.count()


def stored(folder, *ranks):
    folder = folder / str(next(_FOLDERS))
    folder.mkdir()
    with contextlib.closing(Store.create(folder, None)) as store:
        for rank, recorded in enumerate(ranks):
            bodies = [(each.values.step, each.body, False) for each in recorded]
            bodies += [(0, chunk, True) for chunk in getattr(recorded, "chunks", ())]
            rows = [
                ValuesRow(str(rank), sequence, "", rank, step, lambda body=body: body, is_trace)
                for sequence, (step, body, is_trace) in enumerate(bodies)
            ]
            store.write([], {}, {}, rows)
    return store.path


def bodies_of(recorded, client=0):
    hello, tally = encode_message(Hello(str(client), "job")), encode_message(recorded.tally)
    return [hello, *(each.body for each in recorded), *recorded.chunks, tally]


def run_values_of(recorded):
    return RunValues.from_bodies([bodies_of(recorded)])


def trace_of(recorded):
    return Trace(recorded.chunks)


def compare_values(old_store, new_store):
    with open_run(old_store) as old, open_run(new_store) as new:
        return compare_run_values(RunValues.from_store(old), RunValues.from_store(new))


def compared(folder, old, new):
    return compare_values(stored(folder, old), stored(folder, new))


def assert_agree(diff):
    assert diff.exit_status == 0, diff.text
    return diff.text


def assert_differ(diff, where, words=""):
    assert diff.exit_status == 1 and where in diff.lines[0] and words in diff.text, diff.text


def record_sample(folder, run):
    """Record the run of which `tests/data/v2` has a sample, and return its losses."""
    model, losses = nn.Sequential(nn.Linear(20, 20), nn.Tanh()), []
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).view_as(parameter).sin() / 4
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.1), torch.arange(300.0).view(15, 20).cos()
    with msprobe_lite.attach(model, record=folder, run=run, include="Step.values"):
        for _ in range(9):
            (loss := model(batch).square().mean()).backward()
            losses.append(loss.item())
            optimizer.step()
        with torch.no_grad():
            model(batch)
    return losses

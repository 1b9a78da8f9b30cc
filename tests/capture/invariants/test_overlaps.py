"""A write that lands in another weight, buffer or cache is named. Ties, flat buffers and aliases are not."""

import ctypes

import pytest
import torch
from helpers.invariants import assert_first_names, findings_of, fit, named
from torch import nn

from msprobe_lite.records.invariants import Invariant

SLOTS, WIDTH = 8, 16
SIZE = SLOTS * WIDTH


def store(cache, slot, row):
    """Write one row as a kernel does, which checks no bound."""
    if cache.is_cpu:
        ctypes.memmove(cache.data_ptr() + 4 * slot * WIDTH, row.data_ptr(), 4 * WIDTH)
    else:
        cache.as_strided((WIDTH,), (1,), cache.storage_offset() + slot * WIDTH).copy_(row)


class Attention(nn.Module):
    def __init__(self, k_cache, v_cache=None):
        super().__init__()
        self.proj, self.k_cache, self.v_cache = nn.Linear(WIDTH, WIDTH), k_cache, v_cache

    def forward(self, x, slot):
        row = self.proj(x)
        store(self.k_cache, slot, row)
        if self.v_cache is not None:
            store(self.v_cache, slot, -row)
        return x + self.k_cache.mean(0)


class Decoder(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x, slot):
        for layer in self.layers:
            x = layer(x, slot)
        return x


def decode(model, device, slots=range(SLOTS), before_step=lambda step: None, forward=None):
    model.to(device)
    outputs = []
    with torch.no_grad():
        for step, slot in enumerate(slots):
            before_step(step)
            outputs.append((forward or model)(torch.randn(WIDTH, device=device), slot))
    return outputs


def carve(pool, *starts, shape=(SLOTS, WIDTH)):
    return [pool[start : start + torch.Size(shape).numel()].view(shape) for start in starts]


def cache_offset_too_small(is_faulty, device):
    caches = carve(torch.zeros(2 * SIZE, device=device), 0, SIZE - 2 * WIDTH * is_faulty)
    return decode(Decoder(*map(Attention, caches)), device)


def slot_of_minus_one(is_faulty, device):
    model = Decoder(*map(Attention, carve(torch.zeros(3 * SIZE, device=device), SIZE, 2 * SIZE)))
    return decode(model, device, [0, 1, 2, 3, -1 if is_faulty else 4, 5])


def cache_overruns_into_a_weight(is_faulty, device):
    pool = torch.zeros(SIZE + WIDTH * WIDTH, device=device)
    model = Decoder(Attention(carve(pool, 0)[0]), Attention(torch.zeros(SLOTS + 2, WIDTH, device=device)))
    model.layers[1].proj.weight = nn.Parameter(carve(pool, SIZE, shape=(WIDTH, WIDTH))[0].normal_())
    return decode(model, device, range(SLOTS + is_faulty))


def one_cache_for_all_layers(is_faulty, device):
    caches = [torch.zeros(SLOTS, WIDTH, device=device) for _ in range(2)]
    return decode(Decoder(*map(Attention, caches[:1] * 2 if is_faulty else caches)), device)


def layers_called_by_an_engine(is_faulty, device):
    caches = [torch.zeros(SLOTS, WIDTH, device=device) for _ in range(2)]
    model = Decoder(*map(Attention, caches[:1] * 2 if is_faulty else caches))
    return decode(model, device, forward=model.forward)


def keys_are_values(is_faulty, device):
    keys = torch.zeros(SLOTS, WIDTH, device=device)
    return decode(Decoder(Attention(keys, keys if is_faulty else keys.clone())), device)


def caches_as_arguments(is_faulty, device):
    class Layer(nn.Linear):
        def forward(self, x, cache, slot):
            store(cache, slot, super().forward(x))
            return x + cache.mean(0)

    class Model(Decoder):
        def forward(self, x, slot, kv_caches):
            for layer, cache in zip(self.layers, kv_caches, strict=True):
                x = layer(x, cache, slot)
            return x

    model = Model(Layer(WIDTH, WIDTH), Layer(WIDTH, WIDTH))
    caches = carve(torch.zeros(3 * SIZE, device=device), 0, SIZE)
    return decode(model, device, range(SLOTS + is_faulty), forward=lambda x, slot: model(x, slot, caches))


def two_layers(device, *weights):
    model = named(up=nn.Linear(WIDTH, WIDTH), down=nn.Linear(WIDTH, WIDTH)).to(device)
    for layer, weight in zip(model, weights, strict=False):
        layer.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)
    return model


def flat_weights(device, second=WIDTH * WIDTH):
    return two_layers(device, *carve(torch.randn(600, device=device) / 4, 0, second, shape=(WIDTH, WIDTH)))


def infer(model, device, before_step=lambda step: None):
    return decode(model, device, range(4), before_step, lambda x, _: model(x))


def flat_buffer_offset(is_faulty, device):
    return fit(flat_weights(device, WIDTH * WIDTH - 8 * is_faulty), device=device)


def staging_buffer_becomes_the_weight(is_faulty, device):
    model, staging = two_layers(device), torch.empty(WIDTH, WIDTH, device=device)
    for layer in model:
        staging.copy_(torch.randn(WIDTH, WIDTH))
        layer.weight.data = staging if is_faulty else staging.clone()
    return infer(model, device)


def padded_load(is_faulty, device):
    model = flat_weights(device)
    model.up.weight.data.as_strided((WIDTH + is_faulty, WIDTH), (WIDTH, 1)).copy_(torch.randn(WIDTH + is_faulty, WIDTH))
    return infer(model, device)


def reload_overruns(is_faulty, device):
    model = flat_weights(device)

    def reload(step):
        for row in range(WIDTH + is_faulty) if step == 2 else ():
            store(model.up.weight.data, row, torch.randn(WIDTH, device=device))

    return infer(model, device, reload)


def untied_checkpoint_in_a_tied_model(is_faulty, device):
    weight = nn.Parameter(torch.zeros(WIDTH, WIDTH, device=device))
    model, state = two_layers(device, weight, weight), two_layers(device).state_dict()
    model.load_state_dict(state if is_faulty else state | {"down.weight": state["up.weight"].bfloat16()})
    return infer(model, device)


def experts_expanded(is_faulty, device):
    model, zeros = two_layers(device), torch.zeros(1, WIDTH, device=device)
    model.experts = nn.Identity()
    model.experts.weight = nn.Parameter(zeros.expand(4, -1) if is_faulty else zeros.repeat(4, 1), False)
    for expert in range(4):
        model.experts.weight.data[expert].copy_(torch.randn(WIDTH))
    return infer(model, device)


FAULTS = {
    cache_offset_too_small: ("layers.0.k_cache", "layers.1.k_cache (in Attention)", "128 bytes"),
    slot_of_minus_one: ("layers.1 (Attention) wrote into layers.0.k_cache", "step 4", "just before"),
    cache_overruns_into_a_weight: ("layers.0 (Attention) wrote into layers.1.proj.weight (in Linear)", "step 8"),
    one_cache_for_all_layers: ("layers.1 (Attention) overwrote what layers.0", "k_cache", "step 0"),
    layers_called_by_an_engine: ("Attention", "k_cache", "same memory"),
    keys_are_values: ("layers.0.k_cache", "layers.0.v_cache"),
    caches_as_arguments: ("layers.0 (Layer) wrote into the argument kv_caches[1]",),
    flat_buffer_offset: ("up.weight (in Linear)", "down.weight", "32 bytes"),
    staging_buffer_becomes_the_weight: ("up.weight", "down.weight", "loaded with different values"),
    padded_load: ("up.weight", "down.weight", "64 bytes into"),
    reload_overruns: ("up.weight", "down.weight", "step 2"),
    untied_checkpoint_in_a_tied_model: ("loading down.weight overwrote up.weight", "tied"),
    experts_expanded: ("experts.weight", "expanded"),
}


@pytest.mark.all_torch_versions
@pytest.mark.parametrize("program", FAULTS, ids=lambda program: program.__name__)
def test_a_fault_is_named_and_its_twin_is_clean(program, device):
    assert_first_names(findings_of(program, True, device), Invariant.OVERLAP, *FAULTS[program])
    assert findings_of(program, False, device) == []


def fused_weight_with_views(device):
    fused = torch.randn(2 * WIDTH, WIDTH, device=device)
    model = two_layers(device, *fused.chunk(2))
    model.fused = nn.Identity()
    model.fused.weight = nn.Parameter(fused)
    model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()})
    return fit(model, device=device)


def transposed_alias(device):
    weight = torch.randn(WIDTH, WIDTH, device=device) / 4
    model = two_layers(device, weight, weight.T)
    for factor in (2, 0.25):
        model.load_state_dict({name: factor * value for name, value in model.state_dict().items()})
    return fit(model, device=device)


def interleaved_caches(device):
    class Paged(Attention):
        def forward(self, x, slot):
            self.k_cache[slot], self.v_cache[slot] = self.proj(x), x
            return x + self.k_cache.mean(0)

    pool = torch.zeros(300, 4, WIDTH, device=device)
    return decode(Decoder(Paged(pool[:, 0], pool[:, 1]), Paged(pool[:, 2], pool[:, 3])), device)


def later_layer_reads_an_earlier_cache(device):
    class Reader(Attention):
        def forward(self, x, slot):
            return self.proj(x) + self.k_cache.mean(0)

    cache = torch.zeros(SLOTS, WIDTH, device=device)
    return decode(Decoder(Attention(cache), Reader(cache)), device)


def windows_of_a_constant_table(device):
    model, table = two_layers(device), torch.randn(24, device=device)
    model.up.register_buffer("window", table[:16])
    model.down.register_buffer("window", table[8:])
    return fit(model, device=device)


def layer_fills_the_next_ones_cache(device):
    caches = carve(torch.zeros(2 * SIZE, device=device), 0, SIZE)

    class Prefetching(Attention):
        def forward(self, x, slot):
            caches[1][slot] = x
            return super().forward(x, slot)

    return decode(Decoder(Prefetching(caches[0]), Attention(caches[1])), device)


def shared_workspace(device):
    class Scratch(nn.Linear):
        def forward(self, x):
            return super().forward(self.workspace.copy_(x))

    model, workspace = named(a=Scratch(WIDTH, WIDTH), b=Scratch(WIDTH, WIDTH)), torch.zeros(WIDTH, device=device)
    model.a.workspace = model.b.workspace = workspace
    return infer(model, device)


def flat_buffer_loaded_in_chunks(device):
    model = flat_weights(device)
    for chunk in model.up.weight.data.as_strided((600,), (1,)).split(300):
        chunk.copy_(torch.randn(300))
    return infer(model, device, lambda step: model.up.weight.copy_(torch.randn(WIDTH, WIDTH)))


HEALTHY = [
    fused_weight_with_views,
    transposed_alias,
    interleaved_caches,
    later_layer_reads_an_earlier_cache,
    windows_of_a_constant_table,
    layer_fills_the_next_ones_cache,
    shared_workspace,
    flat_buffer_loaded_in_chunks,
]


@pytest.mark.all_torch_versions
@pytest.mark.parametrize("program", HEALTHY, ids=lambda program: program.__name__)
def test_deliberate_sharing_is_no_finding(program, device):
    assert findings_of(program, device) == []


@pytest.mark.parametrize("pattern", ["Invariant.overlap", "down", "up.weight"])
def test_exclude_turns_it_off(pattern):
    assert findings_of(flat_buffer_offset, True, "cpu", exclude=(pattern,)) == []

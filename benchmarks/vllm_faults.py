"""Puts a fault into one of vLLM's CPU kernels, in one layer. A worker loads this as `--worker-extension-cls`.

VLLM_FAULT is `NAME LAYER LAYERS`. The fault lies beneath the dispatcher, where a real one would.
"""

import itertools
import os

import torch
from vllm.platforms import current_platform


def wrong_rotary(kernel, positions, *rest):
    """Rotates by the next position's angles."""
    return kernel(positions + 1, *rest)


def wrong_cache_write(kernel, key, value, key_cache, value_cache, slots, *rest):
    """Does not write the last token."""
    return kernel(key, value, key_cache, value_cache, torch.cat([slots[:-1], slots.new_tensor([-1])]), *rest)


def wrong_attention(kernel, query, key_cache, value_cache, output, starts, lengths, scale, *rest):
    """Scales the scores a tenth too much."""
    return kernel(query, key_cache, value_cache, output, starts, lengths, 1.1 * scale, *rest)


FAULTS = {
    "rotary_embedding": wrong_rotary,
    "cpu_attn_reshape_and_cache": wrong_cache_write,
    "cpu_attention_with_kv_cache": wrong_attention,
}
library = torch.library.Library("_C", "FRAGMENT")


def inject(name, layer, layers):
    original, calls = torch.library.get_kernel(f"_C::{name}", "CPU"), itertools.count()

    def kernel(*args, **kwargs):
        return original.call_boxed(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)

    def faulty(*args, **kwargs):
        # Each layer calls each of these once in a forward pass.
        is_wrong = next(calls) % layers == layer
        return FAULTS[name](kernel, *args, **kwargs) if is_wrong else kernel(*args, **kwargs)

    library.impl(name, faulty, "CPU", allow_override=True)


class Extension:
    pass


current_platform.import_kernels()
*names, wrong_layer, layer_count = os.environ["VLLM_FAULT"].split()
for each in names:
    inject(each, int(wrong_layer), int(layer_count))

"""Puts a fault into one of vLLM's CPU kernels, in one layer. A worker loads this as `--worker-extension-cls`.

VLLM_FAULT is `KERNEL... LAYER`. The fault lies beneath the dispatcher, where a real one would.
"""

import os
import sys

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


def running_layer():
    """Return the name of the attention layer that the calling code works for."""
    frame = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name.startswith("unified_"):
            return getattr(frame.f_locals["layer_name"], "value", frame.f_locals["layer_name"])
        if frame.f_code.co_name == "forward" and hasattr(frame.f_locals.get("self"), "attn"):
            return frame.f_locals["self"].attn.layer_name
    return ""


def inject(name, layer):
    original = torch.library.get_kernel(f"_C::{name}", "CPU")

    def kernel(*args, **kwargs):
        return original.call_boxed(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)

    def faulty(*args, **kwargs):
        is_wrong = f".layers.{layer}." in running_layer()
        return FAULTS[name](kernel, *args, **kwargs) if is_wrong else kernel(*args, **kwargs)

    library.impl(name, faulty, "CPU", allow_override=True)


class Extension:
    pass


current_platform.import_kernels()
*names, wrong_layer = os.environ["VLLM_FAULT"].split()
for each in names:
    inject(each, wrong_layer)

"""Trains and serves the small models in bf16. The workloads of `NPU_FAULTS` take the device to run on."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from msprobe_lite.testing.npu import llama
from msprobe_lite.testing.npu.llama import HEAD_WIDTH, HEADS, KEY_HEADS, SCALE, VOCABULARY, Llama, npu

_BATCH, _TOKENS, _PADDING, _IGNORED = 2, 21, 6, -100
_RATE, _BETA1, _BETA2, _EPSILON = 0.02, 0.9, 0.95, 1e-8
_FLOAT32, _BFLOAT16 = 6, 15
_BLOCK = 8

Loss = Callable[[Tensor, Tensor], Tensor]


class FusedAdam(torch.optim.Optimizer):
    """Updates weights with the NPU's fused Adam, or with its fused AdamW if there is weight decay."""

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float = 0.0) -> None:
        super().__init__(parameters, {})
        self._weight_decay, self._steps = weight_decay, 0

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update every parameter. The AdamW kernel takes the beta powers of the previous step."""
        self._steps += 1
        powers = [beta ** (self._steps - bool(self._weight_decay)) for beta in (_BETA1, _BETA2)]
        for parameter in self.param_groups[0]["params"]:
            if not (state := self.state[parameter]):
                state["moments"] = parameter.new_zeros(2, *parameter.shape).unbind()
            shared, out = (_BETA1, _BETA2, _EPSILON, parameter.grad), (parameter, *state["moments"])
            if self._weight_decay:
                npu.npu_apply_adam_w(*powers, _RATE, self._weight_decay, *shared, None, False, False, out=out)
            else:
                npu.npu_apply_adam(*powers, _RATE, *shared, False, False, out=out)


def hard_labels(logits: Tensor, targets: Tensor) -> Any:
    """Return the fused cross-entropy, with the first targets ignored as padding."""
    padded = targets.masked_fill(torch.arange(len(targets)) < _PADDING, _IGNORED)
    return npu.npu_cross_entropy_loss(logits, padded.to(logits.device))[0]


def smooth_labels(logits: Tensor, targets: Tensor) -> Any:
    """Return the fused cross-entropy with smoothed labels, in fp32."""
    labels = (0.9 * torch.eye(VOCABULARY)[targets] + 0.1 / VOCABULARY).to(logits.device)
    return npu.npu_softmax_cross_entropy_with_logits(npu.npu_dtype_cast(logits, _FLOAT32), labels).mean()


def build(device: str, layers: Sequence[tuple[llama.Attend, Callable[[], nn.Module]]]) -> Llama:
    """Return a seeded bf16 Llama on the device."""
    torch.manual_seed(0)
    return Llama(layers).bfloat16().to(device)


def _counting_tokens() -> Tensor:
    return (torch.randint(VOCABULARY, (_BATCH, 1)) + torch.arange(_TOKENS + 1)) % VOCABULARY


def train(model: Llama, steps: int, loss_of: Loss = hard_labels, weight_decay: float = 0.1) -> list[float]:
    """Train the model to count, and return the losses."""
    optimizer, losses = FusedAdam(model.parameters(), weight_decay), []
    for _ in range(steps):
        text = _counting_tokens()
        loss = loss_of(model(text[:, :-1].to(model.head.weight.device)).flatten(0, 1), text[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call,unused-ignore]
        optimizer.step()
        losses.append(loss.item())
    return losses


def dense(device: str) -> None:
    """Train one step with torch's attention."""
    train(build(device, [(llama.torch_attention, llama.SwiGLU)]), 1)


def padded(device: str) -> None:
    """Train one step with fused attention and an explicit mask."""
    train(build(device, [(llama.masked_attention, llama.SwiGLU)]), 1)


def packed(device: str) -> None:
    """Train one step with packed sequences."""
    train(build(device, [(llama.packed_attention, llama.SwiGLU)]), 1)


def experts(device: str) -> None:
    """Train one step with a mixture of experts."""
    train(build(device, [(llama.masked_attention, llama.Experts)]), 1, smooth_labels)


def unfused(device: str) -> None:
    """Train one step with unfused attention, GeGLU and plain Adam."""
    train(build(device, [(llama.unfused_attention, llama.GeGLU)]), 1, smooth_labels, weight_decay=0)


class _PagedCache:
    """Attends with the keys and values of one layer kept in scattered blocks."""

    def __init__(self, device: str) -> None:
        self._blocks = torch.tensor([[5, 0, 3], [1, 6, 4]], dtype=torch.int32)
        shape = (8, _BLOCK, KEY_HEADS, HEAD_WIDTH)
        self._caches = [torch.zeros(shape, dtype=torch.bfloat16, device=device) for _ in range(2)]
        self._length = 0

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Any:
        positions = torch.arange(self._length, self._length + query.shape[1], dtype=torch.int32)
        slots = (self._blocks[:, positions // _BLOCK] * _BLOCK + positions % _BLOCK).flatten().to(query.device)
        npu.npu_scatter_pa_kv_cache(key.flatten(0, 1), value.flatten(0, 1), *self._caches, slots, cache_mode="Norm")
        is_prompt, self._length = not self._length, self._length + query.shape[1]
        options = {"num_heads": HEADS, "num_key_value_heads": KEY_HEADS, "scale": SCALE, "input_layout": "BSND"}
        if is_prompt:
            mask = torch.ones(self._length, self._length, dtype=torch.bool).triu(1).to(query.device)
            return npu.npu_fused_infer_attention_score(query, key, value, atten_mask=mask, **options)[0]
        pages = {"block_table": self._blocks.to(query.device), "block_size": _BLOCK}
        caches, lengths = (cache.flatten(2) for cache in self._caches), [self._length] * _BATCH
        return npu.npu_fused_infer_attention_score(query, *caches, actual_seq_lengths_kv=lengths, **pages, **options)[0]


class _Int8Linear(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self._weight, self._scale = npu.npu_dynamic_quant(weight)

    def forward(self, hidden: Tensor) -> Any:
        rows, scales = npu.npu_dynamic_quant(hidden.flatten(0, 1))
        result = npu.npu_quant_matmul(rows, self._weight.mT, self._scale, pertoken_scale=scales, output_dtype=_BFLOAT16)
        return result.unflatten(0, hidden.shape[:2])


@torch.no_grad()
def decoding(device: str) -> None:
    """Run a prompt and one more token, with a paged cache and an int8 linear layer."""
    model = build(device, [(_PagedCache(device), llama.SwiGLU)]).eval()
    attention: Any = model.layers[0].attention
    attention.qkv = _Int8Linear(attention.qkv.weight)
    prompt = _counting_tokens().to(device)
    model(model(prompt)[:, -1:].argmax(-1), prompt.shape[1])


def _serve(model: str, *, graphs: bool) -> None:
    # These modules need the simulated NPU, which may not be there when this one is imported.
    from msprobe_lite.testing.npu.serving import models, runner

    runner.ModelRunner(getattr(models, model)(), graphs=graphs).serve()


def qwen_eager(_device: str) -> None:
    """Serve the model like Qwen3-MoE, without graphs."""
    _serve("qwen3_moe", graphs=False)


def qwen_graphs(_device: str) -> None:
    """Serve the model like Qwen3-MoE, compiled and with graphs."""
    _serve("qwen3_moe", graphs=True)


def deepseek_eager(_device: str) -> None:
    """Serve the model like DeepSeek V3, without graphs."""
    _serve("deepseek_v3", graphs=False)


def deepseek_graphs(_device: str) -> None:
    """Serve the model like DeepSeek V3, compiled and with graphs."""
    _serve("deepseek_v3", graphs=True)

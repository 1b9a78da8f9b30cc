"""A right kernel given wrong arguments, which only the original can show. Runs on a CPU."""

import torch
from torch import nn

import msprobe


class Attention(nn.Module):
    """The model as it was."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)

    def forward(self, x):
        query, key, value = self.qkv(x).chunk(3, -1)
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        return (query @ key.mT / 32**0.5).masked_fill(later, -torch.inf).softmax(-1) @ value


class PortedAttention(Attention):
    """The ported module, which has lost `is_causal=True`."""

    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1))


model = nn.Sequential(nn.Embedding(100, 32), PortedAttention(), nn.Linear(32, 100))
msprobe.watch(model[1], reference=Attention.forward)

with msprobe.attach(model) as session:
    tokens = torch.randint(100, (4, 17))
    nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
raise SystemExit(session.summary.exit_status)

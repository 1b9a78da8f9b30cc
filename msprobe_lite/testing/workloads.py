"""Holds small examples of ordinary training code that trigger the faults. Each takes the device to run on."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from msprobe_lite.testing.stripes import StripeNet, train


def _fit(parameters: Iterable[Tensor], loss: Callable[[], Tensor], steps: int = 2, foreach: bool = False) -> None:
    optimizer = torch.optim.Adam(parameters, lr=1e-4, foreach=foreach)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def _regress(model: nn.Module, *shape: int) -> None:
    like = next(model.parameters())

    def loss() -> Tensor:
        prediction = model(like.new_empty(shape).normal_(0.5))
        return functional.mse_loss(prediction, torch.randn_like(prediction))

    _fit(model.parameters(), loss)


def stripes(device: str) -> None:
    """Train a convolutional network with hardswish under bf16 autocast."""
    train(StripeNet().to(device), 2)


def image_tokens(device: str) -> None:
    """Scatter a padded batch of image features into the image positions of a text."""
    text, vision = nn.Embedding(50, 16, device=device), nn.Linear(12, 16, device=device)
    tokens = torch.arange(24, device=device).view(2, 12) % 5

    def loss() -> Tensor:
        features = vision(torch.randn(8, 12, device=device))
        return text(tokens).masked_scatter((tokens == 0).unsqueeze(-1), features).tanh().square().mean()  # type: ignore[no-any-return]

    _fit([*text.parameters(), *vision.parameters()], loss)


def gated_residual(device: str) -> None:
    """Train an fp32 residual stream and gain around a branch that autocast runs in bf16."""
    branch, gain = nn.Linear(32, 32, device=device), nn.Parameter(torch.rand(32, device=device))

    def loss() -> Tensor:
        stream = torch.randn(16, 32, device=device)
        with torch.autocast(stream.device.type, torch.bfloat16):
            update: Tensor = branch(stream)
        return ((stream + update + gain * update) / (1 + update.abs())).square().mean()

    _fit([*branch.parameters(), gain], loss)


def transposed_weight(device: str) -> None:
    """Train a linear layer whose weight is not contiguous."""
    layer = nn.Linear(24, 16, device=device)
    layer.weight = nn.Parameter(torch.randn(24, 16, device=device).T)
    _regress(layer, 8, 24)


def encoder(device: str) -> None:
    """Train one transformer encoder layer in fp32."""
    _regress(nn.TransformerEncoderLayer(48, 4, 96, dropout=0, batch_first=True, device=device), 2, 10, 48)


def bf16_classifier(device: str) -> None:
    """Train attention pooling and a classifier entirely in bf16."""
    head = nn.Linear(16, 700, device=device, dtype=torch.bfloat16)

    def loss() -> Tensor:
        frames = torch.rand(4, 600, 16, device=device, dtype=torch.bfloat16)
        pooled = (frames.softmax(1) * frames).sum(1) + frames.mean(1)
        return functional.cross_entropy(head(pooled), torch.arange(4, device=device))

    _fit(head.parameters(), loss, steps=1)


def scaled_loss(device: str) -> None:
    """Run a backward pass with a loss scale that is too high for fp16, as a scaler's first scale usually is."""
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).to(device)
    batch = torch.randn(64, 16, device=device) * 8
    with torch.autocast(batch.device.type, torch.float16):
        loss = model(batch).float().square().mean()
    (loss * 2.0**20).backward()


def missing_values(device: str) -> None:
    """Run a model on a table that has a NaN."""
    model, table = nn.Sequential(nn.Linear(8, 16), nn.ReLU()).to(device), torch.randn(32, 8, device=device)
    table[3, 5] = math.nan
    with torch.no_grad():
        model(table).clamp(0, 6)
        table.clamp(-3, 3)


def timestamps(device: str) -> None:
    """Bucket the distances between large integer timestamps, as a relative position bias does."""
    moments = torch.randint(1_600_000_000, 1_700_000_000, (24,), device=device)
    buckets = (moments[:, None] - moments).abs().add(1).log2().long()
    nn.Embedding(32, 4, device=device)(buckets).square().mean().backward()


def padded_text(device: str) -> None:
    """Train a language model that looks up embeddings by indexing, on a batch with padding."""
    table, head = nn.Parameter(torch.randn(20, 16, device=device)), nn.Linear(16, 20, device=device)
    tokens = torch.randint(20, (48,), device=device)
    targets = tokens.roll(-1).masked_fill(torch.arange(48, device=device) >= 40, -100)
    _fit([table, *head.parameters()], lambda: functional.cross_entropy(head(table[tokens]), targets))


def attention_pool(device: str) -> None:
    """Train softmax pooling over frames."""
    scorer, frames = nn.Linear(16, 16, device=device), torch.randn(4, 10, 16, device=device)
    _fit(scorer.parameters(), lambda: (scorer(frames).softmax(1) * frames).sum(1).square().mean())


def dropout(device: str) -> None:
    """Train a network with two dropout layers."""
    layers = [layer for _ in range(2) for layer in (nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1))]
    _regress(nn.Sequential(*layers).to(device), 64, 64)


def left_padding(device: str) -> None:
    """Run attention with fully masked rows, through the fused kernel and through the unfused path."""
    query, key, value = torch.randn(3, 2, 2, 16, 16, device=device)
    visible = torch.ones(16, 16, dtype=torch.bool, device=device).tril() & (torch.arange(16, device=device) >= 3)
    functional.scaled_dot_product_attention(query, key, value, visible)
    functional.scaled_dot_product_attention(query[0], key[0], value[0, ..., :6], visible)


def gram_matrix(device: str) -> None:
    """Compute the style loss of a 184 x 184 feature map."""
    features = nn.Conv2d(3, 16, 1, device=device)(torch.randn(1, 3, 184, 184, device=device)).flatten(2)
    (torch.bmm(features, features.mT) / features.shape[-1]).square().mean().backward()


def decoding(device: str) -> None:
    """Run 350 small attention steps, one after another."""
    keys, state = torch.randn(32, 8, device=device), torch.randn(2, 8, device=device)
    for _ in range(350):
        state = ((state @ keys.T).softmax(-1).unsqueeze(-1) * keys).sum(1)


def channels_last(device: str) -> None:
    """Train a network with average pooling in the channels-last layout."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AvgPool2d(3, 1, padding=1), nn.Conv2d(8, 4, 1)).to(device)
    _regress(model.to(memory_format=torch.channels_last), 2, 3, 12, 12)  # type: ignore[call-overload]


def many_groups(device: str) -> None:
    """Run foreach Adam on many tensors, some of which were frozen at first and so have other step sizes."""
    layers = nn.Sequential(*(nn.Linear(12, 12) for _ in range(16))).to(device)
    optimizer = torch.optim.Adam(layers.parameters(), lr=1e-4, foreach=True)
    for trained in (layers[:12], layers[:12], layers):
        optimizer.zero_grad()
        trained(torch.randn(8, 12, device=device)).square().mean().backward()
        optimizer.step()


def data_parallel(device: str) -> None:
    """Run an all-reduce and a reduce-scatter, in the job's process group or else in a group of one."""
    needs_group = not torch.distributed.is_initialized()
    if needs_group:
        store = torch.distributed.HashStore()  # type: ignore[attr-defined]
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        members, layer = torch.distributed.get_world_size(), nn.Linear(6, 8, device=device)
        layer(torch.randn(4, 6, device=device)).square().mean().backward()
        torch.distributed.all_reduce(layer.bias.grad)
        rows = torch.randn(5, 4 * members, device=device).T
        torch.distributed.reduce_scatter_tensor(rows.new_empty(4, 5), rows)
    finally:
        if needs_group:
            torch.distributed.destroy_process_group()


def diffusion(device: str) -> None:
    """Run denoising steps that index their coefficients from a CPU tensor."""
    schedule, sample = torch.linspace(0.99, 0.5, 10), torch.randn(4, 16, device=device)
    denoiser = nn.Linear(16, 16, device=device)
    with torch.no_grad():
        for time in (9, 5, 1):
            sample = (sample - denoiser(sample) * schedule[time]) / schedule[time]


def router(device: str) -> None:
    """Run a mixture-of-experts gate on a batch in which one token is NaN."""
    tokens = torch.randn(512, 16, device=device)
    tokens[100] = math.nan
    with torch.no_grad():
        nn.Linear(16, 8, device=device)(tokens).softmax(-1).topk(2)


def preallocated_scores(device: str) -> None:
    """Compute attention scores with `baddbmm` and `beta=0`, into a buffer that holds NaN."""
    query, key = torch.randn(2, 4, 10, 8, device=device)
    scores = torch.full((4, 10, 10), math.nan, device=device)  # what `empty` may hold
    torch.baddbmm(scores, query, key.mT, beta=0, alpha=8**-0.5).softmax(-1)

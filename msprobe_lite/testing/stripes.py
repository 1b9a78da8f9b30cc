"""Trains a small convolutional network to tell the direction of the stripes in a picture."""

import torch
from torch import Tensor, nn

_SIZE, _DIRECTIONS = 12, 4


class StripeNet(nn.Module):
    """Classifies pictures with two blocks of convolution, batch norm and hardswish. Its weights are seeded."""

    def __init__(self) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.features = nn.Sequential(*_block(1, 8), *_block(8, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten())
            self.classifier = nn.Linear(16, _DIRECTIONS)

    def forward(self, pictures: Tensor) -> Tensor:
        """Return the logits of the four directions."""
        logits: Tensor = self.classifier(self.features(pictures))
        return logits


def _block(channels_in: int, channels_out: int) -> list[nn.Module]:
    norm = nn.BatchNorm2d(channels_out)
    nn.init.constant_(norm.weight, 2.0)  # so that the values reach both kinks of hardswish
    return [nn.Conv2d(channels_in, channels_out, 3, padding=1, bias=False), norm, nn.Hardswish()]


def batch(size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return `size` noisy pictures of stripes, and their directions."""
    labels = torch.randint(_DIRECTIONS, (size,), generator=generator)
    angles = (labels * torch.pi / _DIRECTIONS).view(-1, 1, 1, 1)
    along = torch.arange(_SIZE) * angles.cos() + torch.arange(_SIZE).view(-1, 1) * angles.sin()
    return (1.5 * along).sin() + 0.3 * torch.randn(along.shape, generator=generator), labels


def train(model: nn.Module, steps: int) -> list[float]:
    """Train the model on its own device under bf16 autocast, and return the losses."""
    device = next(model.parameters()).device
    generator, optimizer = torch.Generator().manual_seed(0), torch.optim.AdamW(model.parameters(), lr=0.03)
    losses = []
    for _ in range(steps):
        pictures, labels = (tensor.to(device) for tensor in batch(16, generator))
        with torch.autocast(device.type, torch.bfloat16):
            loss = nn.functional.cross_entropy(model(pictures), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses

"""An operator of your own, checked against a reference of your own.

python custom_operator.py            # the server on this machine finds my_references, since it is imported here
msprobe-server --bench-module my_references.py      # a server elsewhere is told of it
"""

import my_references  # noqa: F401
import torch

import msprobe

TILE = 64


@torch.library.custom_op("myops::bias_gelu", mutates_args=())
def bias_gelu(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Stands for a device kernel that forgets the bias in a last tile that is not full."""
    whole = x.shape[-1] // TILE * TILE
    return torch.nn.functional.gelu(torch.cat([x[..., :whole] + bias[:whole], x[..., whole:]], -1))


with msprobe.attach(sample="all") as session:
    for width in (128, 200):
        bias_gelu(torch.randn(16, width), torch.randn(width))
raise SystemExit(session.summary.exit_status)

"""Two ranks train one model in several ways, and each saves what it has recorded."""

import pickle
import sys
from pathlib import Path

import torch
from helpers.ported_model import bodies_of, recording_values
from torch import distributed, nn


def train(wrap=lambda model: model, *, ranks=1, rank=0, summed=None, loss_factor=1.0, shift=0):
    """Return the bodies of 10 steps. The gradients of the weights that `summed` accepts are added up by hand."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.LayerNorm(8))
    wrapped = wrap(model)
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)
    with recording_values(steps=[0], include=("Step.values",)) as recorded:
        for tokens in torch.randint(9, (11, 8, 4))[shift : shift + 10]:
            tokens = tokens[rank::ranks]
            (loss_factor * nn.functional.cross_entropy(wrapped(tokens).flatten(0, 1), tokens.flatten() % 8)).backward()
            for name, weight in model.named_parameters() if summed else ():
                if summed(name):
                    distributed.all_reduce(weight.grad)
            optimizer.step()
            optimizer.zero_grad()
    return bodies_of(recorded, rank)


def fully_sharded(model):
    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    for part in (model[1], model[3], model):
        distributed.fsdp.fully_shard(part, mesh=mesh)
    return model


def tensor_parallel(model):
    from torch.distributed.tensor import parallel

    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    return parallel.parallelize_module(model, mesh, {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()})


if __name__ == "__main__":
    import torch.distributed.fsdp

    distributed.init_process_group("gloo")
    half, ddp = {"ranks": 2, "rank": distributed.get_rank()}, nn.parallel.DistributedDataParallel
    runs = {
        "DDP": train(ddp, **half),
        "FSDP2": train(fully_sharded, **half),
        "tensor parallel": train(tensor_parallel),
        "summed by hand": train(summed=bool, loss_factor=0.5, **half),
        "the norm is not summed": train(summed=lambda name: name[0] != "4", loss_factor=0.5, **half),
        "summed, not averaged": train(fully_sharded, loss_factor=2, **half),
        "other data": train(ddp, shift=1, **half),
    }
    Path(sys.argv[1], str(distributed.get_rank())).write_bytes(pickle.dumps(runs))
    distributed.destroy_process_group()

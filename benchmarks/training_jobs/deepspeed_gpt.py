"""Trains a small GPT with DeepSpeed's engine. `benchmarks/training.py` runs it."""

import os
import warnings

import ranks
import torch
from torch import nn
from torch.nn import functional

VOCABULARY, LENGTH, BATCH, WIDTH, HEADS, MICROBATCHES = 128, 16, 2, 72, 4, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1))

    def forward(self, x):
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def loss_of(logits, labels):
    return functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def batches(seed, device):
    generator = torch.Generator().manual_seed(seed)
    while True:
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator).to(device)
        yield tokens[:, :-1].clone(), tokens[:, 1:].clone()


def build(args):
    import deepspeed

    deepspeed.init_distributed(torch.distributed.get_backend())
    torch.manual_seed(0)
    model = GPT()
    if args.pipeline:
        layers = [model.embedding, *model.blocks, model.head]
        model = deepspeed.PipelineModule(layers, args.ranks, loss_fn=loss_of, partition_method="uniform")
    # Two groups, as transformers' Trainer makes them. ZeRO steps the optimizer once for each.
    matrices, vectors = ([each for each in model.parameters() if each.dim() == dim] for dim in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], 1e-3)
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_accumulation_steps": MICROBATCHES,
        "gradient_clipping": 1.0,
        "steps_per_print": 10**6,
        "bf16": {"enabled": args.dtype == "bf16"},
        "fp16": {"enabled": args.dtype == "fp16", "initial_scale_power": 22, "hysteresis": 1},
        "zero_optimization": {
            "stage": args.zero,
            "reduce_bucket_size": 30_000,
            "stage3_param_persistence_threshold": 100,
        },
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train_step(engine, data):
    for _ in range(MICROBATCHES):
        tokens, labels = next(data)
        loss = loss_of(engine(tokens), labels)
        engine.backward(loss)
        engine.step()
    return loss


def train(args):
    engine = build(args)
    data = batches(0 if args.pipeline else torch.distributed.get_rank(), args.device)
    device_in, losses = ranks.faulty_device(args), []
    with ranks.attached(args, engine):
        for step in range(args.steps):
            with device_in(step):
                losses.append((engine.train_batch(data) if args.pipeline else train_step(engine, data)).item())
    ranks.print_digest(losses, [getattr(each, "ds_tensor", each) for each in engine.parameters()], engine.skipped_steps)


def main():
    flags = ranks.parser(__doc__)
    flags.add_argument("--zero", type=int, default=2, help="the stage of ZeRO")
    flags.add_argument("--pipeline", action="store_true", help="make each rank a pipeline stage")
    flags.add_argument("--shared-memory", action="store_true", help="build and use DeepSpeed's own CPU all-reduce")
    args = flags.parse_args()
    warnings.simplefilter("ignore")
    os.environ.update(DS_ACCELERATOR=args.device, MASTER_ADDR="127.0.0.1")
    import deepspeed

    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for a CPU with fp16 instructions
    if not args.shared_memory:  # it takes a minute to compile
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    ranks.run_ranks(train, args)


if __name__ == "__main__":
    main()

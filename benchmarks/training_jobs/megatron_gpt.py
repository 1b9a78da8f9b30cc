"""Trains a small GPT with megatron-core's own schedules, DDP and optimizers. `benchmarks/training.py` runs it."""

import os
import warnings
from functools import partial

import ranks
import torch

VOCABULARY, LENGTH, BATCH, LAYERS, MICROBATCHES = 128, 16, 2, 4, 4


def parse():
    flags = ranks.parser(__doc__)
    flags.add_argument("--tensor", type=int, default=1, help="the size of tensor parallelism")
    flags.add_argument("--pipeline", type=int, default=1, help="the number of pipeline stages")
    flags.add_argument("--chunks", type=int, default=1, help="the model chunks of each stage")
    flags.add_argument("--overlap", action="store_true", help="overlap communication with computation")
    flags.add_argument("--free-early", action="store_true", help="with --overlap, free outputs during their sends")
    flags.add_argument("--plain-optimizer", action="store_true", help="do not distribute the optimizer")
    flags.add_argument("--recompute", action="store_true")
    flags.add_argument("--experts", type=int, help="make each MLP a mixture of this many experts")
    flags.add_argument("--compile", action="store_true", help="leave Megatron's use of torch.compile on")
    return flags.parse_args()


def build(args):
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    dtype, virtual = ranks.DTYPES[args.dtype], args.chunks if args.chunks > 1 else None
    expert_ranks = args.ranks // args.tensor // args.pipeline if args.experts else 1
    parallel_state.initialize_model_parallel(
        args.tensor, args.pipeline, virtual, expert_model_parallel_size=expert_ranks
    )
    model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)
    precision = {"bf16": args.dtype == "bf16", "fp16": args.dtype == "fp16", "params_dtype": dtype}
    overlaps_messages = args.overlap and virtual is not None
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    experts = {"num_moe_experts": args.experts, "moe_token_dispatcher_type": "alltoall", "add_bias_linear": False}
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=72,
        num_attention_heads=4,
        tensor_model_parallel_size=args.tensor,
        pipeline_model_parallel_size=args.pipeline,
        virtual_pipeline_model_parallel_size=virtual,
        expert_model_parallel_size=expert_ranks,
        use_cpu_initialization=True,
        pipeline_dtype=dtype,
        # Megatron frees an output while its send may be running. NCCL keeps that memory, and gloo does not.
        deallocate_pipeline_outputs=not overlaps_messages or args.free_early,
        overlap_p2p_comm=overlaps_messages,
        batch_p2p_comm=not overlaps_messages,
        finalize_model_grads_func=finalize_model_grads,
        **precision,
        **(recompute if args.recompute else {}),
        **(experts if args.experts else {}),
    )
    is_distributed = not args.plain_optimizer
    ddp = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=is_distributed,
        overlap_grad_reduce=args.overlap,
        overlap_param_gather=args.overlap and is_distributed,
    )
    chunks = []
    for chunk in range(args.chunks):
        stage = {"ignore_virtual": False, "vp_stage": chunk if virtual else None}
        model = GPTModel(
            config,
            get_gpt_layer_local_spec(args.experts),
            VOCABULARY,
            LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(**stage),
            post_process=parallel_state.is_pipeline_last_stage(**stage),
            position_embedding_type="rope",
            share_embeddings_and_output_weights=True,
            vp_stage=stage["vp_stage"],
        ).to(args.device)
        model = model if dtype is torch.float32 else Float16Module(config, model)
        chunks.append(DistributedDataParallel(config, ddp, model))
    if args.overlap:
        no_sync = [chunk.no_sync for chunk in chunks]
        config.no_sync_func = no_sync if virtual else no_sync[0]
    settings = OptimizerConfig(
        lr=1e-3,
        use_distributed_optimizer=is_distributed,
        overlap_param_gather=ddp.overlap_param_gather,
        initial_loss_scale=2**22,
        **precision,
    )
    optimizer = get_megatron_optimizer(settings, chunks)
    config.grad_scale_func = optimizer.scale_loss
    return chunks, optimizer


def batches(device):
    from megatron.core import parallel_state

    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    while True:
        yield torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator).to(device)


def mean_loss(losses):
    loss = losses.float().mean()
    return loss, {"loss": loss.detach().clone()}


def forward_step(data, model):
    tokens = next(data)
    positions = torch.arange(LENGTH, device=tokens.device).expand(BATCH, -1)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=tokens.device).triu(1)
    return model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:]), mean_loss


def train(args):
    from megatron.core.pipeline_parallel import get_forward_backward_func

    chunks, optimizer = build(args)
    data = [batches(args.device) for _ in chunks]
    schedule = partial(
        get_forward_backward_func(),
        forward_step_func=forward_step,
        data_iterator=data if args.chunks > 1 else data[0],
        model=chunks,
        num_microbatches=MICROBATCHES,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
    )
    device_in, losses, skipped = ranks.faulty_device(args), [], 0
    with ranks.attached(args, chunks):
        for step in range(args.steps):
            with device_in(step):
                for chunk in chunks:
                    chunk.zero_grad_buffer()
                optimizer.zero_grad()
                losses += [each["loss"].item() for each in schedule(forward_only=False)]
                skipped += not optimizer.step()[0]
    if args.overlap and not args.plain_optimizer:
        for chunk in chunks:
            chunk.disable_forward_pre_hook()
    ranks.print_digest(losses, [each for chunk in chunks for each in chunk.parameters()], skipped)


def main():
    args = parse()
    warnings.simplefilter("ignore")
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    if not args.compile:  # MindSpeed turns it off too
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    import megatron.core.models.gpt  # noqa: F401 (imported once, before the ranks are forked)
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)  # Megatron leaves it undefined without Transformer Engine
    if args.device == "cpu":
        import cuda_on_cpu

        cuda_on_cpu.install()
    ranks.run_ranks(train, args)


if __name__ == "__main__":
    main()

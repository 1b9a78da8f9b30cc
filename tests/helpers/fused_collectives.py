"""Stand-ins for torch_npu's fused collectives. Each takes the arguments of all ranks, and gives one rank's result."""

import torch

from helpers.stand_ins import int8_rows

HALF, EXPERTS_PER_RANK, WIDTH = torch.bfloat16, 2, 96


def ring_sum(terms, first):
    """Add up as a ring does, rounding after each step."""
    total = terms[first]
    for step in range(1, len(terms)):
        total = total + terms[(first + step) % len(terms)]
    return total


def product(left, right, left_scale=None, right_scale=None):
    if right_scale is not None and right_scale.dim() == 3:
        left = left.float() * (left_scale.flatten(1).float() - 127).exp2().repeat_interleave(32, 1)
        right = right.float() * (right_scale.mT.flatten(0, 1).float() - 127).exp2().repeat_interleave(32, 0)
        return (left @ right).to(HALF)
    return (left.float() @ right.float() * (1 if right_scale is None else left_scale * right_scale)).to(HALF)


def mm_reduce_scatter(ranks, rank):
    products = [product(each["input"], each["x2"], each.get("x1_scale"), each.get("x2_scale")) for each in ranks]
    return ring_sum([each.chunk(len(ranks))[rank] for each in products], rank)


def mm_all_reduce(ranks, rank):
    return ring_sum([product(each["x1"], each["x2"]) + each["bias"] for each in ranks], 0)


def all_gather_mm(ranks, rank):
    own = ranks[rank]
    rows = torch.cat([each["input"].view(torch.uint8) for each in ranks]).view(own["input"].dtype)
    scale = torch.cat([each["x1_scale"] for each in ranks]) if "x1_scale" in own else None
    return product(rows, own["x2"], scale, own.get("x2_scale")), rows


def held_choices(ranks, rank):
    """Return the expert, the sender, the token and the choice of each row that this rank holds."""
    return [
        (expert, sender, token, chosen.index(expert))
        for expert in range(rank * EXPERTS_PER_RANK, (rank + 1) * EXPERTS_PER_RANK)
        for sender, each in enumerate(ranks)
        for token, chosen in enumerate(each["expert_ids"].tolist())
        if expert in chosen and each["x_active_mask"][token]
    ]


def dispatch(ranks, rank):
    held, first = held_choices(ranks, rank), rank * EXPERTS_PER_RANK
    rows = torch.full((sum(len(each["x"]) for each in ranks) * EXPERTS_PER_RANK, WIDTH), torch.nan, dtype=HALF)
    counts = torch.zeros(EXPERTS_PER_RANK, len(ranks), dtype=torch.int64)
    for row, (expert, sender, token, _) in enumerate(held):
        rows[row] = ranks[sender]["x"][token]
        counts[expert - first, sender] += 1
    rows, scales = int8_rows(rows) if ranks[rank].get("quant_mode") else (rows, torch.full((len(rows),), torch.nan))
    opaque = torch.randint(99, (len(rows) * 128,), dtype=torch.int32)
    return rows, scales, opaque, counts.sum(1), counts.flatten().cumsum(0).int(), opaque[:1].clone(), scales.clone()


def combine(ranks, rank):
    own = ranks[rank]
    total = torch.zeros(len(own["expert_ids"]), WIDTH).masked_fill(~own["x_active_mask"][:, None], torch.nan)
    for holder, each in enumerate(ranks):
        for row, (_, sender, token, choice) in enumerate(held_choices(ranks, holder)):
            if sender == rank:
                total[token] += own["expert_scales"][token, choice] * each["expand_x"][row].float()
    return total.to(HALF)


def _counts(arguments, name):
    return torch.tensor(arguments[name]).view(-1, EXPERTS_PER_RANK)


def alltoallv_gmm(ranks, rank):
    own = ranks[rank]
    arrived = torch.cat([each["gmm_x"].split(_counts(each, "send_counts").sum(1).tolist())[rank] for each in ranks])
    experts = torch.arange(EXPERTS_PER_RANK).repeat(len(ranks)).repeat_interleave(torch.tensor(own["recv_counts"]))
    experts, order = experts.sort(stable=True)
    output = product(arrived[order, None], own["gmm_weight"][experts])[:, 0]
    return output, product(own["mm_x"], own["mm_weight"]), arrived[order]


def gmm_alltoallv(ranks, rank):
    arrived = []
    for each in ranks:
        counts = _counts(each, "send_counts").T
        experts = torch.arange(EXPERTS_PER_RANK).repeat_interleave(counts.sum(1))
        receivers = torch.arange(len(ranks)).repeat(EXPERTS_PER_RANK).repeat_interleave(counts.flatten())
        arrived.append(product(each["gmm_x"][:, None], each["gmm_weight"][experts])[receivers == rank, 0])
    return torch.cat(arrived), product(ranks[rank]["mm_x"], ranks[rank]["mm_weight"])


def randn(*shape):
    return torch.randn(shape).to(HALF)


def matmul_arguments(size, group, operands="float", rows=8):
    def one_rank():
        common = {"hcom": group, "world_size": size}
        if operands == "float":
            return {"input": randn(rows * size, 128), "x2": randn(128, 48)} | common
        if operands == "int8":
            left, right = (torch.randint(-128, 128, shape).to(torch.int8) for shape in ((rows * size, 128), (128, 48)))
            scales = {"x1_scale": torch.rand(len(left), 1) / 99, "x2_scale": torch.rand(1, 48), "output_dtype": HALF}
            return {"input": left, "x2": right} | common | scales
        left, right = (randn(*shape).to(torch.float8_e4m3fn) for shape in ((rows * size, 128), (128, 48)))
        scales = (torch.randint(124, 128, shape, dtype=torch.uint8) for shape in ((len(left), 2, 2), (2, 48, 2)))
        settings = {"x1_scale_dtype": 293, "x2_scale_dtype": 293, "group_sizes": [1, 1, 32], "y_dtype": 15}
        return {"input": left, "x2": right, "x1_scale": next(scales), "x2_scale": next(scales)} | common | settings

    return [one_rank() for _ in range(size)]


def all_reduce_arguments(size, group):
    return [{"x1": randn(2, 9, 128), "x2": randn(128, 48), "hcom": group, "bias": randn(48)} for _ in range(size)]


def _routing(size, rank, group):
    """The ranks have different numbers of tokens, and the last token of each is padding."""
    tokens, experts = 9 + rank, size * EXPERTS_PER_RANK
    routing = {"expert_ids": torch.rand(tokens, experts).topk(2).indices.int(), "group_ep": group}
    routing |= {"ep_world_size": size, "ep_rank_id": rank, "moe_expert_num": experts}
    return routing | {"x_active_mask": torch.arange(tokens) < tokens - 1}


def dispatch_arguments(size, group, **settings):
    return [{"x": randn(9 + rank, WIDTH)} | _routing(size, rank, group) | settings for rank in range(size)]


def combine_arguments(size, group, bookkeeping="assist_info_for_combine"):
    ranks = dispatch_arguments(size, group)
    return [
        {"expand_x": rows * (rank + 2), bookkeeping: opaque, "ep_send_counts": counts}
        | {"expert_scales": torch.rand(len(ranks[rank]["x"]), 2)}
        | {name: value for name, value in ranks[rank].items() if name != "x"}
        for rank, (rows, _, opaque, _, counts, *_) in enumerate(dispatch(ranks, each) for each in range(size))
    ]


def exchange_arguments(size, group, **settings):
    counts = torch.randint(6, (size, size, EXPERTS_PER_RANK))
    counts[:, :, 0] += 1
    return [
        {"gmm_x": randn(int(counts[rank].sum()), 64), "gmm_weight": randn(EXPERTS_PER_RANK, 64, 40), "hcom": group}
        | {"ep_world_size": size, "send_counts": counts[rank].flatten().tolist()}
        | {"recv_counts": counts[:, rank].flatten().tolist(), "mm_x": randn(5 + rank, 64), "mm_weight": randn(64, 8)}
        | settings
        for rank in range(size)
    ]


# By a label: the operator, its stand-in, and the function that makes the arguments of all ranks.
CASES = {
    "reduce-scatter": ("npu_mm_reduce_scatter_base", mm_reduce_scatter, matmul_arguments),
    "reduce-scatter, int8": ("npu_mm_reduce_scatter_base", mm_reduce_scatter, lambda *a: matmul_arguments(*a, "int8")),
    "reduce-scatter, MX": (
        "npu_quant_mm_reduce_scatter",
        lambda *a: (mm_reduce_scatter(*a), torch.empty(0)),
        lambda *a: matmul_arguments(*a, "MX"),
    ),
    "all-gather": ("npu_all_gather_base_mm", all_gather_mm, matmul_arguments),
    "all-gather, int8": ("npu_all_gather_base_mm", all_gather_mm, lambda *a: matmul_arguments(*a, "int8")),
    "all-gather, MX": (
        "npu_all_gather_quant_mm",
        lambda *a: (*all_gather_mm(*a), torch.empty(0)),
        lambda *a: matmul_arguments(*a, "MX"),
    ),
    "all-reduce": ("npu_mm_all_reduce_base", mm_all_reduce, all_reduce_arguments),
    "dispatch": ("npu_moe_distribute_dispatch_v2", dispatch, dispatch_arguments),
    "dispatch, int8": ("npu_moe_distribute_dispatch_v2", dispatch, lambda *a: dispatch_arguments(*a, quant_mode=2)),
    "first dispatch": ("npu_moe_distribute_dispatch", dispatch, dispatch_arguments),
    "combine": ("npu_moe_distribute_combine_v2", combine, combine_arguments),
    "first combine": ("npu_moe_distribute_combine", combine, lambda *a: combine_arguments(*a, "expand_idx")),
    "exchange first": ("npu_alltoallv_gmm", alltoallv_gmm, lambda *a: exchange_arguments(*a, permute_out_flag=True)),
    "exchange last": ("npu_gmm_alltoallv", gmm_alltoallv, exchange_arguments),
}


def with_fault(result):
    """Return the result with its first output 3% too large."""
    first, *others = result if isinstance(result, tuple) else (result,)
    first = (first.float() * 1.03).round().clamp(-128, 127) if first.dtype == torch.int8 else first * 1.03
    first = first.to((result[0] if isinstance(result, tuple) else result).dtype)
    return (first, *others) if isinstance(result, tuple) else first

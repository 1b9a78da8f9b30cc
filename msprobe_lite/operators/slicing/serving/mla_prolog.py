"""Slices the fused kernels before latent attention by token and by head. Their first weights stay whole."""

from collections.abc import Iterator

from msprobe_lite.bench_functions.serving.mla_prolog import CACHE_LAYOUTS
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import WHOLE, Blocks, Computed, Layout, SlicePlan, require
from msprobe_lite.operators.slicing.rules.kv_cache import WRITER, SlotWrites, plan_writes


def _whole_but(args: BoundArguments, layouts: dict[str, Layout]) -> dict[str, Layout]:
    require(args["cache_mode"] in CACHE_LAYOUTS)
    return dict.fromkeys(args.operands(), WHOLE) | layouts


def prolog(args: BoundArguments, writes: SlotWrites) -> Iterator[SlicePlan]:
    """Slice either version of `npu_mla_prolog`, if the tokens lie along its first dimension."""
    x, (heads, _, rank) = args["token_x"], args["weight_uk"].shape
    require(x.shape[1:-1].numel() == 1)
    tokens, columns = (WRITER, *x.shape[1:-1]), (None, Blocks("head", args["weight_uq_qr"].shape[1] // heads))
    layouts: dict[str, Layout] = dict.fromkeys(("token_x", "rope_sin", "rope_cos", "dequant_scale_x"), (WRITER,))
    layouts |= {"weight_uk": ("head",), "weight_uq_qr": columns, "dequant_scale_w_uq_qr": columns}
    plan = plan_writes(args, writes, _whole_but(args, layouts))
    queries = [(*tokens, "head", width) for width in (rank, args["rope_cos"].shape[-1])]
    scale = None if args["quant_scale_ckv"] is None else (WRITER, "head", 1)
    if "query_norm_flag" not in args:
        plan.outputs = [*queries, *(plan.inputs[name] for name in writes.caches), scale]
    else:
        norm = [(*tokens, len(args["rmsnorm_gamma_cq"])), (WRITER, 1) if args["weight_quant_mode"] else None]
        plan.outputs = [*queries, scale, *(norm if args["query_norm_flag"] else ())]
    yield plan


def preprocess(args: BoundArguments, writes: SlotWrites) -> Iterator[SlicePlan]:
    """Slice `mla_preprocess`, whose second weight is in tiles."""
    columns = Blocks("head", len(args["bias1"]) // len(args["wuk"]))
    layouts: dict[str, Layout] = dict.fromkeys(("hiddenState", "cos", "sin"), (WRITER,))
    layouts |= {"wuk": ("head",), "wuq": (None, None, columns), "bias1": (columns,), "descale1": (columns,)}
    layouts |= {name: (WRITER, "head", args[name].shape[-1]) for name in ("q_out0", "q_out1")}
    layouts |= {"inner_out": (WRITER, len(args["gamma1"]))} if args["enable_inner_out"] else {}
    plan = plan_writes(args, writes, _whole_but(args, layouts))
    outputs: list[Layout | Computed | None] = [
        plan.inputs[name] for name in ("q_out0", "kv_cache_out0", "q_out1", "kv_cache_out1")
    ]
    plan.outputs = [*outputs, layouts.get("inner_out")]
    yield plan

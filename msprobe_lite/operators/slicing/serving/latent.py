"""Slices the steps before and after latent attention."""

from collections.abc import Iterator

from msprobe_lite.bench_functions.serving.latent import PAGED_MODES
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import WHOLE, SlicePlan, require
from msprobe_lite.operators.slicing.rules.kv_cache import WRITER, SlotWrites, plan_writes


def rmsnorm_rope_cache(args: BoundArguments, writes: SlotWrites) -> Iterator[SlicePlan]:
    """Slice by token, if the tokens lie along one dimension, as they do in the servers."""
    batch, heads, length, _ = args["kv"].shape
    require(args["cache_mode"] in PAGED_MODES and heads == 1 and 1 in (batch, length))
    tokens = (WRITER, 1, 1) if length == 1 else (1, 1, WRITER)
    plan = plan_writes(
        args, writes, dict.fromkeys(args.operands(), WHOLE) | dict.fromkeys(("kv", "cos", "sin"), tokens)
    )
    returned = [(*tokens, args[name].shape[-1]) if args["is_output_kv"] else None for name in ("cos", "gamma")]
    plan.outputs = [*(plan.inputs[name] for name in writes.caches), *returned]
    yield plan


def transposed_matmul(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by batch, row and column. The output has the rows first."""
    require(args["batch_split_factor"] in (None, 1))

    def before(order: list[int] | None, layout: tuple[str | None, ...]) -> tuple[str | None, ...]:
        return tuple(layout[list(order).index(dim)] for dim in range(3)) if order else layout

    left, right = before(args["perm_x1"], ("batch", "row", None)), before(args["perm_x2"], ("batch", None, "column"))
    yield SlicePlan({"input": left, "weight": right}, [("row", "batch", "column")])


def matmul_into(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by batch, row and column a product that is written to `tensor_c`."""
    require(args["tensor_b"].dim() == args["tensor_c"].dim() == 3)
    inputs = {"tensor_a": ("row", "batch"), "tensor_b": ("batch", None, "column")}
    yield SlicePlan(inputs | {"tensor_c": ("row", "batch", "column")}, [])


def merged_parts(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the merging of attention by row."""
    outputs = [("row", args["local_out"][0].shape[1]), ("row",) if args["update_type"] == 1 else None]
    yield SlicePlan({"lse": ("row",), "local_out": ("row",)}, outputs)

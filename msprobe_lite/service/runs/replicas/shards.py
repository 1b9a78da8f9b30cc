"""Tells which weights may be shards that merely started equal, from their place in the forward pass."""

from msprobe_lite.records.invariants import Exchange, Weight

_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")


def possible_shards(
    weights: list[Weight], never_equal: set[str], in_step: set[str], exchanges: tuple[Exchange, ...] | None
) -> set[str]:
    """Return the names of the weights that two ranks may hold different parts of.

    Each rank computes its own part from a weight that is known to be split, or from an all-to-all, up to the next
    exchange. Any other weight may begin such a stretch, if an exchange follows before a module whose copies agree. But
    a norm of the previous layer's whole output does not, and neither does a router.

    Args:
        weights: Those that both ranks have.
        never_equal: The names of those that differed from the start.
        in_step: The names of those that have moved, and are still equal.
        exchanges: Those of the first forward pass. None if it was not seen, so that only norms can be told.
    """
    split_modules = {each.module for each in weights if each.is_shard or each.name in never_equal}
    shards = {each.name for each in weights if each.module in split_modules or not each.position}
    if exchanges is None:
        return shards | {each.name for each in weights if "norm" not in each.role}
    unsettled_modules = {each.module for each in weights if each.name not in in_step}
    is_split = is_dispatched = has_experts = False
    widths: tuple[int, ...] = ()
    # The weights that are shards if any exchange follows, and those that are if a reduction does.
    pending: list[Weight] = []
    first_norms: list[Weight] = []
    events: list[Weight | Exchange] = [*weights, *exchanges]
    for event in sorted(events, key=lambda each: each.position):
        if isinstance(event, Exchange):
            # The all-to-all that follows the experts brings the tokens back.
            is_split, has_experts = event.pattern == "all_to_all" and not has_experts, False
            is_dispatched = is_split
            pending += first_norms if event.pattern in _REDUCTIONS else []
            shards |= {each.name for each in pending if not _is_router(each, event)}
            pending, first_norms = [], []
            continue
        is_dispatched &= event.module in unsettled_modules
        has_experts = is_dispatched
        if event.module not in unsettled_modules:
            is_split, pending, first_norms = False, [], []
        elif event.module in split_modules:
            is_split = True
        elif event.role == "head_norm":
            pass
        elif is_split:
            shards.add(event.name)
        elif event.role != "norm" or pending or (widths and not set(event.shape) <= set(widths)):
            pending.append(event)
        elif not widths:
            first_norms.append(event)
        widths = event.shape if len(event.shape) > 1 else widths
    return shards


def _is_router(weight: Weight, following: Exchange) -> bool:
    """Return whether it chooses experts. A `gate` before a reduction may be half of a split feed-forward layer."""
    name = weight.module.rpartition(".")[2].lower()
    return "router" in name or (name == "gate" and following.pattern == "all_to_all")

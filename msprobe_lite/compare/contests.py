"""When a scatter sends several values to one element, any of them may win."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.numbers import same, widen
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay import Replay
from msprobe_lite.operators.names import family
from msprobe_lite.records.call import Snapshot, map_leaves

Arguments = dict[str, Any]


def _index_put(positions: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
    targets = torch.ops.aten.index(positions, arguments["indices"])
    values = arguments["values"]
    return targets, values.reshape(values.shape[max(values.dim() - targets.dim(), 0) :]).expand(targets.shape)


def _scatter(positions: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
    index = arguments["index"].long()
    return positions.gather(arguments["dim"], index), arguments["src"][tuple(map(slice, index.shape))]


def _unpool(spatial_axes: int) -> Callable[[Tensor, Arguments], tuple[Tensor, Tensor]]:
    def routes(positions: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
        return positions.flatten(-spatial_axes).gather(-1, arguments["indices"].flatten(-spatial_axes)), arguments[
            "self"
        ]

    return routes


# Each reads, from a tensor of flat positions, where every source value goes.
_ROUTES: dict[str, Callable[[Tensor, Arguments], tuple[Tensor, Tensor]]] = {
    "index_put": _index_put,
    "_index_put_impl": _index_put,
    "_unsafe_index_put": _index_put,
    "scatter": _scatter,
    "index_copy": lambda positions, given: (positions.index_select(given["dim"], given["index"]), given["source"]),
    "put": lambda positions, given: (positions.take(given["index"]), given["source"]),
    "max_unpool2d": _unpool(2),
    "max_unpool3d": _unpool(3),
}


def lost_contest(replay: Replay, output: Output) -> Tensor | None:
    """The elements that hold one of the values sent to them."""
    if (routed := _routed(replay, output.got)) is None:
        return None
    got, (targets, sent) = widen(output.got).flatten(), routed
    won = torch.zeros_like(got, dtype=torch.bool)
    won[targets[same(got[targets], sent)]] = True
    return won.view(output.got.shape)


def contested(replay: Replay, output: Output) -> Tensor | None:
    """The elements to which several values are sent."""
    if (routed := _routed(replay, output.got)) is None:
        return None
    return routed[0].bincount(minlength=output.got.numel()).view(output.got.shape) > 1


def _routed(replay: Replay, got: Tensor) -> tuple[Tensor, Tensor] | None:
    routes = _ROUTES.get(family(replay.call.op))
    if routes is None or "value" in replay.arguments or replay.arguments.get("accumulate"):
        return None
    arguments = map_leaves(
        lambda value: widen(value.tensor().to(got.device)) if isinstance(value, Snapshot) else value, replay.arguments
    )
    targets, sent = routes(torch.arange(got.numel(), device=got.device).view(got.shape), arguments)
    return targets.flatten(), sent.flatten()

"""Defines the operators that read or write at indices: gathers, scatters and embeddings."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions import aten_backward, aten_forward
from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import (
    Sample,
    SampleMaker,
    Samples,
)
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.late import selection
from msprobe_lite.operators.slicing.rules import indexing
from msprobe_lite.operators.spec import Amplifier, OpKind


def _index_put_targets(positions: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
    targets = torch.ops.aten.index(positions, arguments["indices"])
    values = arguments["values"]
    return targets, values.reshape(values.shape[max(values.dim() - targets.dim(), 0) :]).expand(targets.shape)


def _scatter_targets(positions: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
    index = arguments["index"].long()
    return positions.gather(arguments["dim"], index), arguments["src"][tuple(map(slice, index.shape))]


def _index_copy_targets(positions: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
    return positions.index_select(arguments["dim"], arguments["index"]), arguments["source"]


def _put_targets(positions: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
    return positions.take(arguments["index"]), arguments["source"]


def _index_samples(make: SampleMaker) -> Samples:
    shape = make.sizes(3)
    yield Sample(make.tensor(*shape), [None, make.integers(shape[1], (3, 2))])


def _index_by_mask_samples(make: SampleMaker) -> Samples:
    yield from _index_samples(make)
    yield Sample(make.tensor(4, 5, 3), [make.mask(4, 5)])


def _index_select_samples(make: SampleMaker) -> Samples:
    x, dim = make.tensor(*make.sizes(3)), make.dim()
    yield Sample(x, dim, make.integers(x.shape[dim], (6,)))


def _gather_samples(make: SampleMaker) -> Samples:
    x, dim = make.tensor(*make.sizes(3)), make.dim()
    shorter = x.narrow(dim % 3 - 1, 0, 1)  # an index may be shorter than its tensor
    yield Sample(x, dim, make.integers(x.shape[dim], make.choice(x.shape, shorter.shape)))


def _index_put_samples(make: SampleMaker) -> Samples:
    rows, *rest = make.sizes(3)
    yield Sample(make.tensor(rows, *rest), [make.integers(rows, (4,))], make.broadcastable(4, *rest), True)
    yield Sample(make.tensor(rows, *rest), [make.permutation(rows)[:2]], make.tensor(2, *rest), False)
    yield Sample(make.tensor(4, 5), [make.integers(4, (9,), start=-4), make.integers(5, (9,))], make.tensor(9), True)
    mask = make.mask(4, 5)
    yield Sample(make.tensor(4, 5, 3), [mask], make.tensor(int(mask.sum()), 3), make.flag())
    yield Sample(make.tensor(4, 5), [mask], make.tensor(), False)


def _scatter_samples(make: SampleMaker) -> Samples:
    x, dim = make.tensor(*make.sizes(3)), make.dim()
    yield Sample(x, dim, make.tensor(*x.shape).argsort(dim), make.tensor(*x.shape))


def _index_copy_samples(make: SampleMaker) -> Samples:
    x, dim = make.tensor(*make.sizes(3)), make.dim()
    index = make.permutation(x.shape[dim])[:2]
    yield Sample(x, dim, index, make.tensor(*x.index_select(dim, index).shape))


def _index_fill_samples(make: SampleMaker) -> Samples:
    for sample in _index_select_samples(make):
        yield Sample(*sample.args, 2.5)


def _scatter_add_samples(make: SampleMaker, **settings: Any) -> Samples:
    for sample in _gather_samples(make):
        yield Sample(*sample.args, make.tensor(*sample.args[0].shape), **settings)


def _index_add_samples(make: SampleMaker, **settings: Any) -> Samples:
    x, dim = make.tensor(*make.sizes(3)), make.dim()
    index = make.integers(x.shape[dim], (6,))
    yield Sample(x, dim, index, make.tensor(*x.index_select(dim, index).shape), **settings).in_place()


def _gather_backward_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(3, 9, 16), [3, 5, 16], 1, make.integers(5, (3, 9, 16)), False)


def _embedding_samples(make: SampleMaker) -> Samples:
    rows = make.random.randint(1, 9)
    yield Sample(make.tensor(rows, *make.sizes(1)), make.integers(rows, make.shape(1, 2)), rows - 1)


def _embedding_backward_samples(make: SampleMaker) -> Samples:
    rows = make.random.randint(1, 9)
    tokens, padding = make.integers(rows, make.shape(1, 2)), make.random.randrange(-1, rows)
    yield Sample(make.tensor(*tokens.shape, *make.sizes(1)), tokens, rows, padding, make.flag())


def _embedding_bag_samples(make: SampleMaker) -> Samples:
    for mode in range(3):
        has_end, weights = make.flag(), None if mode else make.maybe(make.contiguous(12))
        indices, offsets = make.permutation(12) % 9, torch.tensor([0, 3, 5, 12][: 3 + has_end])
        yield Sample(make.contiguous(9, 5), indices, offsets, False, mode, False, weights, has_end, make.choice(-1, 7))


def _embedding_bag_backward_samples(make: SampleMaker, *, dense: bool = False) -> Samples:
    for sample in _embedding_bag_samples(make):
        table, indices, offsets, _, mode, _, weights, _, padding = sample.args
        _, _, sizes, largest = torch.ops.aten._embedding_bag(
            table.float(), indices, offsets[:3], False, 2, False, None, False, padding
        )
        bags = torch.bucketize(torch.arange(12), offsets[1:3], right=True)
        saved = (bags, sizes, largest if mode == 2 else sizes, len(table), False, mode)
        if dense:
            yield Sample(make.contiguous(3, 5), indices, *saved, weights, padding)
        else:
            yield Sample(make.contiguous(3, 5), indices, offsets[:3], *saved, False, weights, padding)


def _bag_bookkeeping(arguments: Arguments) -> tuple[int, ...]:
    return (1, 2) if arguments["mode"] == 2 else (1, 2, 3)


# Reads.
_INDEX: dict[str, Any] = {"kind": OpKind.EXACT, "slicing": indexing.advanced_indexing, "late_slicing": selection.index}
define("aten::index", **_INDEX, sample_inputs=_index_by_mask_samples)
define("aten::_unsafe_index", **_INDEX, sample_inputs=_index_samples)
define("aten::index_select", kind=OpKind.EXACT, slicing=indexing.index_select, sample_inputs=_index_select_samples)
define("aten::gather", kind=OpKind.EXACT, slicing=indexing.gather, sample_inputs=_gather_samples)
define("aten::take", kind=OpKind.EXACT)
define("aten::masked_select", kind=OpKind.EXACT, late_slicing=selection.masked_select)
define("aten::nonzero", late_slicing=selection.nonzero)

# Writes.
define_each(
    "aten::index_put",
    "aten::_index_put_impl",
    "aten::_unsafe_index_put",
    kind=OpKind.SCATTER,
    error=error_model.SCATTER_ADD,
    slicing=indexing.advanced_indexing,
    scatter_targets=_index_put_targets,
    sample_inputs=_index_put_samples,
)
define(
    "aten::scatter",
    kind=OpKind.SCATTER,
    error=error_model.SCATTER_ADD,
    slicing=indexing.scatter,
    scatter_targets=_scatter_targets,
    sample_inputs=_scatter_samples,
)
define("aten::put", kind=OpKind.SCATTER, error=error_model.SCATTER_ADD, scatter_targets=_put_targets)
define(
    "aten::index_copy",
    kind=OpKind.EXACT,
    slicing=indexing.index_update,
    scatter_targets=_index_copy_targets,
    sample_inputs=_index_copy_samples,
)
define("aten::index_fill", kind=OpKind.EXACT, slicing=indexing.index_update, sample_inputs=_index_fill_samples)
define("aten::masked_scatter", kind=OpKind.EXACT, late_slicing=selection.masked_scatter)
define("aten::masked_scatter_backward", kind=OpKind.EXACT, late_slicing=selection.masked_scatter_backward)

# Writes that accumulate.
define("aten::scatter_add", error=error_model.SCATTER_ADD, slicing=indexing.scatter, sample_inputs=_scatter_add_samples)
define(
    "aten::scatter_reduce",
    error=error_model.SCATTER_ADD,
    slicing=indexing.scatter,
    sample_inputs=partial(_scatter_add_samples, reduce="sum"),
)
define(
    "aten::index_add", error=error_model.SCATTER_ADD, slicing=indexing.index_update, sample_inputs=_index_add_samples
)
define(
    "aten::index_reduce",
    error=error_model.SCATTER_ADD,
    slicing=indexing.index_update,
    sample_inputs=partial(_index_add_samples, reduce="mean"),
)
define(
    "npu::npu_gather_backward",
    error=error_model.SCATTERED_GRADIENT,
    reference=Reference(aten_backward.gather_backward),
    sample_inputs=_gather_backward_samples,
)
define_each("aten::gather_backward", "aten::index_select_backward", error=error_model.GRADIENT_SUM)

# Embeddings.
define(
    "aten::embedding",
    kind=OpKind.EXACT,
    slicing=indexing.embedding,
    amplifies=Amplifier.ACCUMULATION,
    sample_inputs=_embedding_samples,
)
define(
    "aten::embedding_dense_backward",
    error=error_model.SCATTERED_GRADIENT,
    slicing=indexing.embedding_backward,
    sample_inputs=_embedding_backward_samples,
)
_BAG: dict[str, Any] = {"slicing": indexing.embedding_bag, "sample_inputs": _embedding_bag_samples}
define("aten::_embedding_bag", **_BAG, unspecified=_bag_bookkeeping)
define(
    "aten::_embedding_bag.default",
    reference=Reference(aten_forward.embedding_bag),
    sample_inputs=_embedding_bag_samples,
)
define("aten::_embedding_bag_forward_only", **_BAG, unspecified=(1, 2, 3))
_BAG_GRADIENT: dict[str, Any] = {"error": error_model.SCATTERED_GRADIENT, "slicing": indexing.embedding_bag_backward}
define("aten::_embedding_bag_backward", **_BAG_GRADIENT, sample_inputs=_embedding_bag_backward_samples)
define(
    "aten::_embedding_bag_dense_backward",
    **_BAG_GRADIENT,
    sample_inputs=partial(_embedding_bag_backward_samples, dense=True),
)
define_each(
    "aten::embedding_backward", "aten::_embedding_bag_per_sample_weights_backward", error=error_model.GRADIENT_SUM
)

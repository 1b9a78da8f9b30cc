"""Defines reductions, cumulative operators, sorting and counting."""

from functools import partial
from typing import Any

from msprobe_lite.bench_functions import aten_forward, layout
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.output_rules import IndexTies
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import (
    Sample,
    SampleMaker,
    Samples,
    along_dim_samples,
    binary_samples,
)
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.late import ordering
from msprobe_lite.operators.slicing.late import reductions as late
from msprobe_lite.operators.slicing.rules import along_dim, foreach, pointwise, reductions
from msprobe_lite.operators.spec import Amplifier, OpFlag, OpKind


def _inverse_and_counts_unless_needed(arguments: Arguments) -> tuple[int, ...]:
    flags = {1: "return_inverse", 2: "return_counts"}
    return tuple(position for position, flag in flags.items() if not arguments.get(flag))


def _reduce_dims_samples(make: SampleMaker, *, settings: tuple[Any, ...] = ()) -> Samples:
    """Yield a call with a tensor, the settings, and then two dimensions to reduce."""
    yield Sample(make.tensor(*make.shape(3)), *settings, make.random.sample(range(3), 2), keepdim=make.flag())


def _reduce_dim_samples(make: SampleMaker, *, settings: tuple[Any, ...] = ()) -> Samples:
    """Yield a call with a tensor, the settings, and then one dimension to reduce."""
    yield Sample(make.tensor(*make.shape(3)), *settings, dim=make.dim(), keepdim=make.flag())


def _half_zero_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(*make.shape(3)).relu(), make.dim())


def _list_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensors())


def _cumsum_samples(make: SampleMaker) -> Samples:
    yield from along_dim_samples(make)
    yield from (sample.in_place() for sample in along_dim_samples(make))


def _max_samples(make: SampleMaker) -> Samples:
    yield from _reduce_dim_samples(make)
    yield from (sample.overload("other") for sample in binary_samples(make))


def _sort_samples(make: SampleMaker) -> Samples:
    x, dim = make.tensor(*make.shape(3)), make.dim()
    yield Sample(x, dim, make.flag())
    yield Sample(x, dim, values=make.tensor(0), indices=make.integers(1, (0,)))


def _topk_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(*make.shape(3)), 2, make.dim())


def _npu_sort_samples(make: SampleMaker) -> Samples:
    x = make.tensor(*make.shape(2))
    yield Sample(x, -1, True)
    yield Sample(x, out=make.tensor(*x.shape))


def _repeated_values_samples(make: SampleMaker) -> Samples:
    yield Sample(make.integers(5, (24,)).to(make.dtype), return_inverse=True)


def _lookup_samples(make: SampleMaker, *, table_first: bool = False) -> Samples:
    values, table = make.integers(9, make.sizes(2, 4, 7)), make.permutation(9)[:4].sort().values
    yield Sample(table, values) if table_first else Sample(values, table)


def _histc_samples(make: SampleMaker) -> Samples:
    experts = make.integers(8, (64,))
    yield Sample(experts, 8, 0, 7)
    yield Sample(experts.to(make.dtype) + 0.5, 8, 0, 8)


_OVER_DIMS: dict[str, Any] = {"slicing": reductions.by_kept_dims, "sample_inputs": _reduce_dims_samples}
_OVER_DIM: dict[str, Any] = _OVER_DIMS | {"sample_inputs": _reduce_dim_samples}
_OF_NONZEROS: dict[str, Any] = _OVER_DIMS | {"sample_inputs": _half_zero_samples}
_OVER_LISTS: dict[str, Any] = {"slicing": foreach.whole_tensors, "sample_inputs": _list_samples}
_WITH_INDICES: dict[str, Any] = _OVER_DIMS | {"kind": OpKind.EXACT, "ties": IndexTies(), "sample_inputs": _max_samples}
_ONLY_INDICES: dict[str, Any] = _OVER_DIM | {"ties": IndexTies(output=0), "amplifies": Amplifier.CHOICE}

# Sums and their like.
define("aten::sum", late_slicing=late.total, **_OVER_DIMS)
define("aten::nansum", late_slicing=late.nansum, **_OVER_DIMS)
define("aten::mean", late_slicing=late.mean, **_OVER_DIMS)
define("aten::nanmean", **_OVER_DIMS)
define("aten::var", late_slicing=late.variance, **_OVER_DIMS)
define("aten::std", late_slicing=late.deviation, **_OVER_DIMS)
define("aten::var_mean", late_slicing=late.variance_and_mean, **_OVER_DIMS)
define("aten::std_mean", late_slicing=late.deviation_and_mean, **_OVER_DIMS)
define_each("aten::dot", "aten::vdot", late_slicing=late.dot)
define("aten::equal", late_slicing=late.equal)
define(
    "aten::prod",
    flags=OpFlag.BACKWARD_CHANGES_UNDER_MODE,
    slicing=reductions.by_kept_dims,
    sample_inputs=_reduce_dim_samples,
)
define("aten::all", late_slicing=late.all_true, **_OF_NONZEROS)
define("aten::any", late_slicing=late.any_true, **_OF_NONZEROS)
define("aten::_is_all_true", late_slicing=late.all_true)
define("aten::_is_any_true", late_slicing=late.any_true)
define("aten::count_nonzero", late_slicing=late.count_nonzero, **_OF_NONZEROS)
define_each(
    "aten::norm",
    "aten::linalg_vector_norm",
    late_slicing=late.norm,
    slicing=reductions.by_kept_dims,
    sample_inputs=partial(_reduce_dims_samples, settings=(2,)),
)
define("aten::logsumexp", flags=OpFlag.LOGARITHM, late_slicing=late.logsumexp, **_OVER_DIMS)
define("aten::linalg__powsum", late_slicing=late.powsum)
define("aten::_foreach_norm", late_slicing=late.for_lists(late.norm), **_OVER_LISTS)
define("aten::_foreach_max", late_slicing=late.for_lists(late.largest), **_OVER_LISTS)
define("aten::_foreach_powsum", late_slicing=late.for_lists(late.powsum), **_OVER_LISTS)
define("aten::cumsum", late_slicing=late.cumsum, slicing=along_dim.keep_other_dims, sample_inputs=_cumsum_samples)
define(
    "aten::cumprod",
    flags=OpFlag.BACKWARD_CHANGES_UNDER_MODE,
    slicing=along_dim.keep_other_dims,
    sample_inputs=along_dim_samples,
)
define("aten::logcumsumexp", slicing=along_dim.keep_other_dims, sample_inputs=along_dim_samples)

# Extremes and other order statistics.
define("aten::amax", kind=OpKind.EXACT, late_slicing=late.largest, **_OVER_DIMS)
define("aten::amin", kind=OpKind.EXACT, late_slicing=late.smallest, **_OVER_DIMS)
define("aten::aminmax", kind=OpKind.EXACT, late_slicing=late.extremes, **_OVER_DIM)
define("aten::max", late_slicing=late.largest, **_WITH_INDICES)
define("aten::min", late_slicing=late.smallest, **_WITH_INDICES)
define_each(
    "aten::median",
    "aten::nanmedian",
    kind=OpKind.EXACT,
    slicing=reductions.by_kept_dims,
    ties=IndexTies(),
    sample_inputs=_reduce_dim_samples,
)
define(
    "aten::kthvalue",
    kind=OpKind.EXACT,
    slicing=reductions.by_kept_dims,
    ties=IndexTies(),
    amplifies=Amplifier.CHOICE,
    sample_inputs=partial(_reduce_dim_samples, settings=(2,)),
)
define(
    "aten::mode",
    kind=OpKind.EXACT,
    slicing=reductions.by_kept_dims,
    ties=IndexTies(most_frequent=True),
    sample_inputs=_reduce_dim_samples,
)
define("aten::argmax", late_slicing=late.argmax, **_ONLY_INDICES)
define("aten::argmin", late_slicing=late.argmin, **_ONLY_INDICES)
define_each(
    "aten::cummax",
    "aten::cummin",
    kind=OpKind.EXACT,
    slicing=along_dim.keep_other_dims,
    ties=IndexTies(cumulative=True),
    sample_inputs=along_dim_samples,
)
define("aten::value_selecting_reduction_backward", amplifies=Amplifier.KINK)

# Sorting.
define(
    "aten::sort",
    kind=OpKind.EXACT,
    slicing=along_dim.keep_other_dims,
    late_slicing=ordering.sort,
    ties=IndexTies(unique=True),
    amplifies=Amplifier.CHOICE,
    sample_inputs=_sort_samples,
)
define(
    "aten::argsort",
    slicing=along_dim.keep_other_dims,
    ties=IndexTies(output=0, unique=True),
    amplifies=Amplifier.CHOICE,
    sample_inputs=along_dim_samples,
)
define(
    "aten::topk",
    kind=OpKind.EXACT,
    slicing=along_dim.keep_other_dims,
    late_slicing=ordering.sort,
    ties=IndexTies(unique=True, may_be_unsorted=True),
    amplifies=Amplifier.CHOICE,
    sample_inputs=_topk_samples,
)
define(
    "npu::npu_sort_v2",
    kind=OpKind.EXACT,
    reference=Reference(layout.sort, writes={"out"}),
    slicing=along_dim.keep_other_dims,
    amplifies=Amplifier.CHOICE,
    sample_inputs=_npu_sort_samples,
)

# Searching.
define("aten::bucketize", slicing=pointwise.table_lookup, sample_inputs=_lookup_samples)
define("aten::searchsorted", slicing=pointwise.table_lookup, sample_inputs=partial(_lookup_samples, table_first=True))
define("aten::isin", slicing=pointwise.table_lookup, sample_inputs=_lookup_samples)

# Counting.
_UNIQUE: dict[str, Any] = {"kind": OpKind.EXACT, "unspecified": _inverse_and_counts_unless_needed}
define_each(
    "aten::_unique", "aten::_unique2", late_slicing=ordering.unique, sample_inputs=_repeated_values_samples, **_UNIQUE
)
define("aten::unique_consecutive", sample_inputs=_repeated_values_samples, **_UNIQUE)
define("aten::unique_dim", **_UNIQUE)
define("aten::bincount", late_slicing=ordering.bincount)
define("aten::histc.default", reference=Reference(aten_forward.histc), sample_inputs=_histc_samples)

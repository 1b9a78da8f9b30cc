"""Defines matrix factorizations and solvers."""

import torch
from torch import Tensor

from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.output_rules import FactorForm, Factorization
from msprobe_lite.operators.samples import (
    Sample,
    SampleMaker,
    Samples,
)
from msprobe_lite.operators.spec import OpFlag


def _matrix(make: SampleMaker) -> Tensor:
    """Return a well-conditioned, symmetric positive definite matrix. There are no 16-bit solvers."""
    x = make.contiguous(5, 5).to(make.statistic_dtype)
    return x @ x.T / 5 + torch.eye(5, dtype=x.dtype)


def _matrix_samples(make: SampleMaker) -> Samples:
    yield Sample(_matrix(make))


def _matrix_pair_samples(make: SampleMaker) -> Samples:
    yield Sample(_matrix(make), _matrix(make))


# Factorizations with more than one correct result.
define(
    "aten::_linalg_svd",
    flags=OpFlag.NEEDS_FINITE_MATRICES,
    factorization=Factorization(FactorForm.SVD, free_outputs=(0, 2)),
    sample_inputs=_matrix_samples,
)
define(
    "aten::_linalg_eigh",
    flags=OpFlag.NEEDS_FINITE_MATRICES,
    factorization=Factorization(FactorForm.EIGH, free_outputs=(1,)),
    sample_inputs=_matrix_samples,
)
define(
    "aten::linalg_eig",
    flags=OpFlag.NEEDS_FINITE_MATRICES,
    factorization=Factorization(FactorForm.EIG, free_outputs=(0, 1)),
    sample_inputs=_matrix_samples,
)
define_each(
    "aten::_linalg_eigvals",
    "aten::linalg_eigvals",
    flags=OpFlag.NEEDS_FINITE_MATRICES,
    factorization=Factorization(FactorForm.EIG, free_outputs=(0,)),
    sample_inputs=_matrix_samples,
)
define(
    "aten::linalg_lu",
    flags=OpFlag.NEEDS_FINITE_MATRICES,
    factorization=Factorization(FactorForm.LU, free_outputs=(0, 1, 2)),
    sample_inputs=_matrix_samples,
)
define(
    "aten::linalg_lu_factor_ex",
    flags=OpFlag.NEEDS_FINITE_MATRICES,
    factorization=Factorization(FactorForm.PACKED_LU, free_outputs=(0, 1)),
    sample_inputs=_matrix_samples,
)

# These also return the LU factors and pivots that they used.
define(
    "aten::_linalg_solve_ex", flags=OpFlag.NEEDS_FINITE_MATRICES, unspecified=(1, 2), sample_inputs=_matrix_pair_samples
)
define("aten::_linalg_det", flags=OpFlag.NEEDS_FINITE_MATRICES, unspecified=(1, 2), sample_inputs=_matrix_samples)
define("aten::_linalg_slogdet", flags=OpFlag.NEEDS_FINITE_MATRICES, unspecified=(2, 3), sample_inputs=_matrix_samples)

define_each(
    "aten::linalg_qr",
    "aten::geqrf",
    "aten::cholesky",
    "aten::linalg_cholesky_ex",
    "aten::cholesky_inverse",
    "aten::linalg_ldl_factor_ex",
    "aten::linalg_inv_ex",
    flags=OpFlag.NEEDS_FINITE_MATRICES,
    sample_inputs=_matrix_samples,
)
define_each(
    "aten::ormqr",
    "aten::linalg_householder_product",
    "aten::linalg_lu_solve",
    "aten::linalg_ldl_solve",
    "aten::linalg_solve_triangular",
    flags=OpFlag.NEEDS_FINITE_MATRICES,
)
define_each(
    "aten::cholesky_solve",
    "aten::triangular_solve",
    flags=OpFlag.NEEDS_FINITE_MATRICES,
    sample_inputs=_matrix_pair_samples,
)
define(
    "aten::linalg_lstsq",
    flags=OpFlag.NEEDS_FINITE_MATRICES,
    # Each device has another default driver, and the driver decides which of the further outputs are empty.
    unspecified=lambda arguments: () if arguments.get("driver") else (1, 2, 3),
    sample_inputs=_matrix_pair_samples,
)
define(
    "aten::linalg_pinv",
    flags=OpFlag.NEEDS_FINITE_MATRICES | OpFlag.AUTOCAST_INSIDE,
    autocast_caller="aten.pinverse.default",
    sample_inputs=_matrix_samples,
)
define(
    "aten::linalg_matrix_exp",
    flags=OpFlag.NEEDS_FINITE_MATRICES | OpFlag.AUTOCAST_INSIDE,
    sample_inputs=_matrix_samples,
)
define("aten::trace", flags=OpFlag.AUTOCAST_INSIDE, sample_inputs=_matrix_samples)
define("aten::logdet", flags=OpFlag.LOGARITHM, sample_inputs=_matrix_samples)
define("aten::nuclear_norm", flags=OpFlag.KEEP_WHOLE, sample_inputs=_matrix_samples)

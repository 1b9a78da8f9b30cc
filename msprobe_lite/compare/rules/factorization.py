"""The rule for matrix factors whose signs, order, basis or pivots are not unique: they must reproduce the input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.context import CheckContext
from msprobe_lite.compare.floats import is_float_or_complex, to_fp64, unit_roundoff
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay.operator import Replay, output_label
from msprobe_lite.compare.rules.base import Rule
from msprobe_lite.errors import CannotCheck
from msprobe_lite.operators.error_model import WORKING_ROUNDINGS
from msprobe_lite.operators.output_rules import FactorForm
from msprobe_lite.records.call import TensorSnapshot
from msprobe_lite.records.result import OutputResult, RuleName, Status
from msprobe_lite.records.tree import leaves

# Differences that should be zero, relative to the input's norm. The key is the message if one is too large.
_Residuals = dict[str, Tensor]


class FactorizationRule(Rule):
    """Checks singular vectors, eigenvectors and LU factors by their residuals."""

    name = RuleName.FACTORS

    def applies(self, context: CheckContext, output: Output) -> bool:
        """Return whether the output is a factor that is not unique. Singular values, for example, are unique."""
        factorization = context.replay.spec.factorization
        return factorization is not None and output.label in map(output_label, factorization.free_outputs)

    def check(self, context: CheckContext, output: Output) -> OutputResult:
        """Return the verdict on all the factors together, with the first residual that is too large."""
        replay = context.replay
        assert replay.spec.factorization is not None
        form, source = replay.spec.factorization.form, next(iter(replay.tensors.values()))
        matrix, factors = to_fp64(replay.to_device(source)), _factors(replay)
        # LAPACK reads and writes out of bounds with such pivots.
        if form is FactorForm.PACKED_LU and ((factors[1] < 1) | (factors[1] > matrix.shape[-2])).any():
            return output.verdict(Status.ERROR, self.name, "a pivot is out of range")
        norm = torch.linalg.matrix_norm(matrix, keepdim=True).clamp(min=torch.finfo(torch.float64).tiny)
        # These algorithms are backward stable, with an error that grows with the size of the matrix.
        allowed = WORKING_ROUNDINGS * max(matrix.shape[-2:]) * unit_roundoff(source.dtype)
        # The factors of a matrix that is not finite are not specified.
        finite = matrix.isfinite().flatten(-2).all(-1)
        for problem, residual in _RESIDUALS[form](matrix, norm, factors, replay.arguments).items():
            if finite.any() and not (worst := float(residual[finite].abs().max())) <= allowed:
                return output.verdict(Status.ERROR, self.name, f"{problem}: off by {worst:.2g}, allowed {allowed:.2g}")
        return output.verdict(Status.PASS, self.name)


def _factors(replay: Replay) -> list[Tensor]:
    """Return all of the call's results in fp64. Raise `CannotCheck` if one has a wrong layout."""
    factors = []
    for position, (_, result) in enumerate(leaves(replay.call.result)):
        expected = replay.value(replay.fp64, output_label(position))
        is_usable = (
            isinstance(result, TensorSnapshot)
            and result.shape == expected.shape
            and is_float_or_complex(result.dtype) == is_float_or_complex(expected.dtype)
        )
        if not is_usable:
            raise CannotCheck(f"it cannot be checked without {output_label(position)}")
        factors.append(to_fp64(replay.to_device(result)))
    return factors


def _orthonormality_residual(columns: Tensor) -> Tensor:
    return columns.mH @ columns - torch.eye(columns.shape[-1], dtype=columns.dtype, device=columns.device)


def _svd(matrix: Tensor, norm: Tensor, factors: list[Tensor], _arguments: dict[str, Any]) -> _Residuals:
    left, values, right = factors
    rank = values.shape[-1]
    product = left[..., :rank] * values.unsqueeze(-2) @ right[..., :rank, :]
    return {
        "U S Vh is not the input": (product - matrix) / norm,
        "U is not orthonormal": _orthonormality_residual(left),
        "V is not orthonormal": _orthonormality_residual(right.mH),
    }


def _eigh(matrix: Tensor, norm: Tensor, factors: list[Tensor], arguments: dict[str, Any]) -> _Residuals:
    values, vectors = factors
    triangle = matrix.tril(-1) if arguments["UPLO"].upper() == "L" else matrix.triu(1)
    hermitian = triangle + triangle.mH + matrix.diagonal(0, -2, -1).real.diag_embed()
    return {
        "A V is not V diag(w)": (hermitian @ vectors - vectors * values.unsqueeze(-2)) / norm,
        "V is not orthonormal": _orthonormality_residual(vectors),
    }


def _eig(matrix: Tensor, norm: Tensor, factors: list[Tensor], _arguments: dict[str, Any]) -> _Residuals:
    matrix, values = matrix.to(torch.complex128), factors[0]
    # The trace of A^k is the sum of the eigenvalues to the power k, in whatever order they come.
    powers = [(matrix / norm).matrix_power(k).diagonal(0, -2, -1) - (values / norm[..., 0]) ** k for k in (1, 2, 3)]
    residuals = {"these are not the eigenvalues": torch.stack(powers, -2).sum(-1)}
    for vectors in factors[1:]:
        residuals["A V is not V diag(w)"] = (matrix @ vectors - vectors * values.unsqueeze(-2)) / norm
        residuals["the vectors do not have length 1"] = torch.linalg.vector_norm(vectors, dim=-2) - 1
    return residuals


def _lu(matrix: Tensor, norm: Tensor, factors: list[Tensor], arguments: dict[str, Any]) -> _Residuals:
    permutation, lower, upper = factors
    product = permutation @ lower @ upper if arguments["pivot"] else lower @ upper
    # The error of elimination is relative to the size of the factors, which may be larger than the input.
    scale = torch.linalg.matrix_norm(lower.abs() @ upper.abs(), keepdim=True).maximum(norm)
    return {
        "P L U is not the input": (product - matrix) / scale,
        "L or U is not triangular": lower.triu(1).sum((-2, -1)) + upper.tril(-1).sum((-2, -1)),
    }


def _packed_lu(matrix: Tensor, norm: Tensor, factors: list[Tensor], arguments: dict[str, Any]) -> _Residuals:
    return _lu(matrix, norm, list(torch.lu_unpack(factors[0], factors[1])), arguments)


_RESIDUALS: dict[FactorForm, Callable[[Tensor, Tensor, list[Tensor], dict[str, Any]], _Residuals]] = {
    FactorForm.SVD: _svd,
    FactorForm.EIGH: _eigh,
    FactorForm.EIG: _eig,
    FactorForm.LU: _lu,
    FactorForm.PACKED_LU: _packed_lu,
}

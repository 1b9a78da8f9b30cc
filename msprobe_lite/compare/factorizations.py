"""The rule for factorizations whose signs, order, basis or pivots are free: the factors must give the input back."""

from collections.abc import Callable

import torch
from torch import Tensor

from msprobe_lite.compare.bound import WORKING_ROUNDINGS
from msprobe_lite.compare.numbers import is_inexact, unit_roundoff, widen
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay import CannotJudge, Replay, output_label
from msprobe_lite.operators.names import family
from msprobe_lite.records.call import Snapshot, leaves
from msprobe_lite.records.result import OutputResult, Status

RULE = "factors"

# By what it means if it is large: a difference that should vanish, in units in which the input has norm 1.
Residuals = dict[str, Tensor]


def _skew(columns: Tensor) -> Tensor:
    return columns.mH @ columns - torch.eye(columns.shape[-1], dtype=columns.dtype, device=columns.device)


def _svd(matrix: Tensor, norm: Tensor, factors: list[Tensor], _replay: Replay) -> Residuals:
    left, values, right = factors
    rank = values.shape[-1]
    product = left[..., :rank] * values.unsqueeze(-2) @ right[..., :rank, :]
    skews = {"U is not orthonormal": _skew(left), "V is not orthonormal": _skew(right.mH)}
    return {"U S Vh is not the input": (product - matrix) / norm, **skews}


def _eigh(matrix: Tensor, norm: Tensor, factors: list[Tensor], replay: Replay) -> Residuals:
    values, vectors = factors
    half = matrix.tril(-1) if replay.arguments["UPLO"].upper() == "L" else matrix.triu(1)
    hermitian = half + half.mH + matrix.diagonal(0, -2, -1).real.diag_embed()
    residual = (hermitian @ vectors - vectors * values.unsqueeze(-2)) / norm
    return {"A V is not V diag(w)": residual, "V is not orthonormal": _skew(vectors)}


def _eig(matrix: Tensor, norm: Tensor, factors: list[Tensor], _replay: Replay) -> Residuals:
    matrix, values = matrix.to(torch.complex128), factors[0]
    # Equal sums of powers mean equal eigenvalues, each as often, in whatever order.
    powers = [(matrix / norm).matrix_power(k).diagonal(0, -2, -1) - (values / norm[..., 0]) ** k for k in (1, 2, 3)]
    residuals = {"these are not the eigenvalues": torch.stack(powers, -2).sum(-1)}
    for vectors in factors[1:]:
        residuals["A V is not V diag(w)"] = (matrix @ vectors - vectors * values.unsqueeze(-2)) / norm
        residuals["the vectors do not have length 1"] = torch.linalg.vector_norm(vectors, dim=-2) - 1
    return residuals


def _lu(matrix: Tensor, norm: Tensor, factors: list[Tensor], replay: Replay) -> Residuals:
    permutation, lower, upper = factors if factors[1].dim() == matrix.dim() else torch.lu_unpack(factors[0], factors[1])
    product = permutation @ lower @ upper if replay.arguments["pivot"] else lower @ upper
    # The error of elimination is relative to the size of the factors, which may outgrow the input.
    growth = torch.linalg.matrix_norm(lower.abs() @ upper.abs(), keepdim=True).maximum(norm)
    return {
        "P L U is not the input": (product - matrix) / growth,
        "L or U is not triangular": lower.triu(1).sum((-2, -1)) + upper.tril(-1).sum((-2, -1)),
    }


# With the positions of the outputs that are free. The others get the usual rule.
_RULES: dict[str, tuple[Callable[[Tensor, Tensor, list[Tensor], Replay], Residuals], tuple[int, ...]]] = {
    "_linalg_svd": (_svd, (0, 2)),
    "_linalg_eigh": (_eigh, (1,)),
    "linalg_lu": (_lu, (0, 1, 2)),
    "linalg_lu_factor_ex": (_lu, (0, 1)),
    "linalg_eig": (_eig, (0, 1)),
    "_linalg_eigvals": (_eig, (0,)),
    "linalg_eigvals": (_eig, (0,)),
}


def is_free_factor(replay: Replay, output: Output) -> bool:
    rule = _RULES.get(family(replay.call.op))
    return rule is not None and output.label in map(output_label, rule[1])


def judge_factor(replay: Replay, output: Output) -> OutputResult:
    source = next(iter(replay.tensors.values()))
    matrix = widen(source.tensor().to(replay.device))
    results = [value for _, value in leaves(replay.call.result)]
    for position, result in enumerate(results):
        due = replay.value(replay.wide, output_label(position))
        if not isinstance(result, Snapshot) or (result.shape, is_inexact(result.dtype)) != (
            due.shape,
            is_inexact(due.dtype),
        ):
            raise CannotJudge(f"it cannot be judged without {output_label(position)}")
    factors = [widen(replay.on(result)) for result in results]
    # LAPACK reads and writes out of bounds on such pivots.
    if family(replay.call.op) == "linalg_lu_factor_ex" and ((factors[1] < 1) | (factors[1] > matrix.shape[-2])).any():
        return output.verdict(Status.ERROR, RULE, "a pivot is out of range")
    norm = torch.linalg.matrix_norm(matrix, keepdim=True).clamp(min=torch.finfo(torch.float64).tiny)
    # These algorithms are backward stable, with an error that grows with the matrix's size.
    allowed = WORKING_ROUNDINGS * max(matrix.shape[-2:]) * unit_roundoff(source.dtype)
    finite = matrix.isfinite().flatten(-2).all(-1)
    for fault, residual in _RULES[family(replay.call.op)][0](matrix, norm, factors, replay).items():
        # The factors of a matrix that is not finite are not specified.
        if finite.any() and not (worst := float(residual[finite].abs().max())) <= allowed:
            return output.verdict(Status.ERROR, RULE, f"{fault}: off by {worst:.2g}, allowed {allowed:.2g}")
    return output.verdict(Status.PASS, RULE)

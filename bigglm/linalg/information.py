"""The information matrix X'WX, and its factorisation."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from bigglm.core.arrays import Array, Floats, Ints, Mask, find_indices, iterate_row_slices
from bigglm.linalg.basis import Basis
from bigglm.linalg.covariance import Covariance, NullSpace

# A squared residual below this fraction of its column's sum of squares is rounding error.
RESIDUAL_RESOLUTION = 1e-11
# A column is aliased if its residual norm is below this fraction of its centred norm.
ALIASING_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Information:
    """The symmetric block matrix [[diag(diagonal), border], [border', core]].

    The diagonal block is that of the largest factor. `eliminated_indices` and `dense_indices` map
    the rows of `diagonal` and `core` to coefficients. The last `numeric_count` dense columns are
    numeric; all others are indicators.
    """

    eliminated_indices: Ints
    diagonal: Floats
    border: Floats
    dense_indices: Ints
    core: Floats
    numeric_count: int
    # For each dense column, the squared residual below which the column is aliased.
    residual_floor: Floats

    @property
    def size(self) -> int:
        return len(self.eliminated_indices) + len(self.dense_indices)

    def get_diagonal(self) -> Floats:
        return self.merge_rows(self.diagonal, np.diag(self.core))

    def compute_column_norms(self) -> Floats:
        """Return the norms of the centred columns in the original basis."""
        return np.sqrt(
            self.merge_rows(np.abs(self.diagonal), self.residual_floor / ALIASING_TOLERANCE**2)
        )

    def merge_rows(self, eliminated: Array, dense: Array) -> Array:
        """Interleave the rows of the eliminated and dense blocks in coefficient order."""
        merged = np.empty((self.size, *dense.shape[1:]), dense.dtype)
        merged[self.eliminated_indices], merged[self.dense_indices] = eliminated, dense
        return merged

    def add_diagonal(self, ridge: Floats) -> Information:
        return replace(
            self,
            diagonal=self.diagonal + ridge[self.eliminated_indices],
            core=self.core + np.diag(ridge[self.dense_indices]),
        )

    def multiply_vector(self, coef: Floats) -> Floats:
        """Return the product with `coef`, of shape (p,) or (p, k)."""
        eliminated, dense = coef[self.eliminated_indices], coef[self.dense_indices]
        return self.merge_rows(
            (eliminated.T * self.diagonal).T + self.border @ dense,
            self.border.T @ eliminated + self.core @ dense,
        )

    def to_sparse(self) -> Any:
        border = sparse.coo_array(self.border)
        ordered = sparse.block_array(
            [[sparse.diags_array(self.diagonal), border], [border.T, sparse.coo_array(self.core)]],
            format="csr",
        )
        order = np.argsort(np.concatenate([self.eliminated_indices, self.dense_indices]))
        return ordered[order][:, order]

    def multiply_scalar(self, factor: float) -> Information:
        return replace(
            self,
            diagonal=factor * self.diagonal,
            border=factor * self.border,
            core=factor * self.core,
        )

    def mask_columns(self, included: Mask) -> Information:
        """Return a copy with zeros in the rows and columns that are not `included`."""
        eliminated, dense = included[self.eliminated_indices], included[self.dense_indices]
        return replace(
            self,
            diagonal=self.diagonal * eliminated,
            border=self.border * dense * eliminated[:, None],
            core=self.core * dense * dense[:, None],
            residual_floor=self.residual_floor * dense,
        )

    def transform_basis(self, basis: Basis) -> Information:
        """Express the quadratic form in `basis`. This does not recover lost precision."""
        if not len(basis.replaced_indices):
            return self
        columns = basis.transform_gradient(self.multiply_vector(basis.combinations))
        indices = find_indices(self.dense_indices, basis.replaced_indices)
        border, core = self.border.copy(), self.core.copy()
        border[:, indices] = columns[self.eliminated_indices]
        core[:, indices], core[indices] = columns[self.dense_indices], columns[self.dense_indices].T
        return replace(self, border=border, core=core)

    def __add__(self, other: Information) -> Information:
        return replace(
            self,
            diagonal=self.diagonal + other.diagonal,
            border=self.border + other.border,
            core=self.core + other.core,
            residual_floor=self.residual_floor + other.residual_floor,
        )


class Factorization:
    """Cholesky factorization of the Schur complement of the diagonal block.

    `is_dropped` masks the linearly dependent columns.
    """

    def __init__(self, information: Information, excluded: Mask | None = None) -> None:
        """If the aliased columns are passed as `excluded`, only rounding error drops others."""
        self.information = information
        self._excluded = np.zeros(information.size, bool) if excluded is None else excluded
        self._is_empty = self._excluded | ~(information.get_diagonal() > 0)
        is_usable = ~self._is_empty[information.eliminated_indices]
        self._inverse = 1 / np.where(is_usable, information.diagonal, np.inf)
        squares = np.where(
            self._is_empty[information.dense_indices], np.inf, np.diag(information.core)
        )
        self._scale = squares**-0.5
        schur = information.core.copy()
        for rows in iterate_row_slices(*information.border.shape) if self._scale.any() else ():
            scaled_border = information.border[rows] * np.sqrt(self._inverse[rows])[:, None]
            schur -= scaled_border.T @ scaled_border
        schur = schur * self._scale * self._scale[:, None]
        self._relative_floor = (
            information.residual_floor / squares * (1 if excluded is None else 1e-9)
        )
        min_pivots = np.maximum(self._relative_floor, RESIDUAL_RESOLUTION)
        self._lower, self._pivots, self._dropped = _factorize_cholesky(
            schur, min_pivots, self._scale == 0
        )
        self.is_dropped: Mask = self._is_empty.copy()
        self.is_dropped[information.dense_indices] |= self._dropped

    @property
    def is_indefinite(self) -> bool:
        is_negative = self.information.get_diagonal()[~self._excluded] < 0
        return bool(is_negative.any() or (self._pivots < -1e-7).any())

    def solve_system(self, vector: Floats) -> Floats:
        """Return the solution that is zero at the dropped columns."""
        matrix = self.information
        partial = vector[matrix.eliminated_indices] * self._inverse
        forward_solution = _solve_triangular(
            self._lower, self._scale * (vector[matrix.dense_indices] - partial @ matrix.border)
        )
        forward_solution[self._dropped] = 0
        solution = self._back_substitute(forward_solution[:, None])[:, 0]
        solution[matrix.eliminated_indices] += partial
        return solution

    def compute_inverse(self) -> Covariance:
        """Return the generalized inverse that is zero at the dropped columns."""
        matrix = self.information
        root = self._back_substitute(np.eye(len(matrix.dense_indices))[:, ~self._dropped])
        return Covariance(
            matrix.merge_rows(self._inverse, np.zeros(len(matrix.dense_indices))), root
        )

    def compute_log_determinant(self) -> float:
        """Return the log-determinant of the submatrix without the dropped columns."""
        pivots = self._pivots[~self._dropped] / self._scale[~self._dropped] ** 2
        return float(np.log(pivots).sum() - np.log(self._inverse[self._inverse > 0]).sum())

    def compute_null_space(self) -> NullSpace:
        """Return the null space, without the excluded columns."""
        indices = np.flatnonzero(self._dropped & (self._scale > 0))
        axes = self._is_empty & ~self._excluded
        return NullSpace(
            axes, self.information.dense_indices[indices], self._compute_residuals(indices)
        )

    @functools.cached_property
    def max_variance_inflation(self) -> float:
        """The largest variance inflation among the numeric columns."""
        numeric_start = len(self._lower) - self.information.numeric_count
        if numeric_start == len(self._lower):
            return 1.0
        inverse = lapack.dtrtri(self._lower[numeric_start:, numeric_start:], lower=True)[0]
        return float(
            np.max(np.square(inverse[~self._dropped[numeric_start:]]).sum(axis=0), initial=1.0)
        )

    def find_basis_refinement(self, includes_indicators: bool) -> tuple[Ints, Floats]:
        """Return the indices of ill-conditioned columns, and the residuals to replace them with.

        Indicator columns are considered only on request, because only extreme weights make them
        nearly dependent.
        """
        is_candidate = (
            np.arange(len(self._lower)) >= len(self._lower) - self.information.numeric_count
        )
        is_candidate = (is_candidate | includes_indicators) & (self._scale > 0)
        is_ill_conditioned = self._dropped & (self._relative_floor < RESIDUAL_RESOLUTION)
        if self.max_variance_inflation > 1e7 or (
            includes_indicators and (self._pivots[~self._dropped] < 1e-9).any()
        ):
            is_ill_conditioned |= ~self._dropped & (self._pivots < 1e-2)
        indices = np.flatnonzero(is_candidate & is_ill_conditioned)
        return self.information.dense_indices[indices], self._compute_residuals(indices)

    def _compute_residuals(self, indices: Ints) -> Floats:
        """Return the combinations that give these columns' residuals on the earlier columns."""
        selector = np.zeros((len(self._lower), len(indices)))
        selector[indices, np.arange(len(indices))] = (
            self._lower[indices, indices] / self._scale[indices]
        )
        return self._back_substitute(selector)

    def _back_substitute(self, forward_solutions: Floats) -> Floats:
        matrix = self.information
        dense = self._scale[:, None] * _solve_triangular(
            self._lower, forward_solutions, transposed=True
        )
        solution = np.empty((matrix.size, dense.shape[1]))
        solution[matrix.dense_indices] = dense
        for rows in iterate_row_slices(len(matrix.border), dense.shape[1]):
            solution[matrix.eliminated_indices[rows]] = (
                matrix.border[rows] @ dense * -self._inverse[rows, None]
            )
        return solution


def _factorize_cholesky(
    matrix: Floats, min_pivots: Floats, is_empty: Mask
) -> tuple[Floats, Floats, Mask]:
    matrix[is_empty, is_empty] = 1.0
    if not len(matrix):
        return matrix, min_pivots, is_empty
    lower, status = lapack.dpotrf(matrix.T, lower=True)
    pivots = np.diag(lower) ** 2
    if not status and (pivots > min_pivots).all():
        return lower, pivots, is_empty
    from bigglm.kernels.cholesky import factorize_unpivoted

    dropped = np.empty(len(matrix), bool)
    factorize_unpivoted(matrix, min_pivots, pivots, dropped)
    return np.asfortranarray(np.tril(matrix)), pivots, dropped | is_empty


def _solve_triangular(lower: Floats, right: Floats, transposed: bool = False) -> Floats:
    if not right.size:
        return right
    return np.asarray(lapack.dtrtrs(lower, right, lower=True, trans=int(transposed))[0])

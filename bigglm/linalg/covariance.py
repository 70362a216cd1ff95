"""Covariance matrices in factored form, and the null space of a rank-deficient design."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from bigglm.core.arrays import Floats, Ints, Mask
from bigglm.errors import UsageError
from bigglm.linalg.basis import Basis

# A null vector's entry is significant above this fraction of its largest scaled entry.
_SIGNIFICANCE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Covariance:
    """diag(diagonal_part) + root · diag(signs) · root' + links · diag(weights) · links'.

    `root` has no column for the largest factor's levels. Only robust covariances have `signs`, and
    only clustered ones the sparse `cluster_loadings`.
    NaN in `diagonal_part` marks an unknown variance.
    """

    diagonal_part: Floats
    root: Floats
    signs: Floats | None = None
    cluster_loadings: Any = None
    weights: Floats | None = None
    # Whether covariances among the coefficients with a nonzero `diagonal_part` are unknown.
    is_partial: bool = False

    def compute_diagonal(self) -> Floats:
        if self.signs is None and self.cluster_loadings is None:
            return np.asarray(self.diagonal_part + np.einsum("ij,ij->i", self.root, self.root))
        return self.compute_variances(sparse.eye_array(len(self.diagonal_part), format="csr"))

    def compute_block(self, indices: Ints) -> Floats:
        selector = sparse.eye_array(len(self.diagonal_part), format="csr")[indices]
        block = replace(self, is_partial=False).compute_cross_covariance(selector)
        if self.is_partial:
            levels = self.diagonal_part[indices] > 0
            block[np.outer(levels, levels) & (indices[:, None] != indices)] = np.nan
        return block

    def compute_cross_covariance(self, left: Any, right: Any = None) -> Floats:
        """Return Cov(left @ coef, right @ coef). Both are dense or sparse; `right` defaults to
        `left`.
        """
        right = left if right is None else right
        if self.is_partial:
            levels = [
                (abs(side).sum(axis=0) > 0) & (self.diagonal_part > 0) for side in (left, right)
            ]
            _require_known_covariances(
                not all(map(np.any, levels)) or np.sum(levels[0] | levels[1]) == 1
            )
        total = (left @ self.root * self._signs) @ (right @ self.root).T
        total = np.asarray(total + (left * np.nan_to_num(self.diagonal_part)) @ right.T)
        if self.cluster_loadings is not None:
            total = np.asarray(
                total
                + (left @ self.cluster_loadings * self.weights) @ (right @ self.cluster_loadings).T
            )
        total[self._find_unknown_rows(left)] = total[:, self._find_unknown_rows(right)] = np.nan
        return total

    def compute_variances(self, rows: Any) -> Floats:
        """Return the diagonal of `compute_cross_covariance(rows)`."""
        if self.is_partial:
            _require_known_covariances(
                ((rows != 0) @ (self.diagonal_part > 0).astype(int) <= 1).all()
            )
        squares = np.square(rows @ self.root)
        total = (rows * rows) @ np.nan_to_num(self.diagonal_part) + squares @ self._signs
        if self.cluster_loadings is not None:
            total += (rows @ self.cluster_loadings) ** 2 @ self.weights
        # Flush cancellation error in a difference of squares to zero.
        total[np.abs(total) < 1e-14 * squares.sum(axis=1)] = 0
        return np.where(self._find_unknown_rows(rows), np.nan, total)

    def to_original(self, basis: Basis) -> Covariance:
        return replace(self, root=basis.to_original(self.root))

    def add_covariance(self, other: Covariance) -> Covariance:
        """Return the sum with `other`, which must have only `diagonal_part` and `root`."""
        signs = None if self.signs is None else np.append(self.signs, other._signs)
        root = np.hstack([self.root, other.root])
        return replace(
            self, diagonal_part=self.diagonal_part + other.diagonal_part, root=root, signs=signs
        )

    @property
    def _signs(self) -> Floats:
        return np.ones(self.root.shape[1]) if self.signs is None else self.signs

    def _find_unknown_rows(self, rows: Any) -> Mask:
        is_unknown = np.isnan(self.diagonal_part)
        return (
            np.asarray(abs(rows) @ is_unknown > 0)
            if is_unknown.any()
            else np.zeros(rows.shape[0], bool)
        )


def _require_known_covariances(is_known: object) -> None:
    if not is_known:
        raise UsageError(
            "This needs covariances between levels of the largest factor, and with so many "
            "clusters and levels only their variances are kept. Use cov='HC1' without clusters."
        )


@dataclass(frozen=True)
class NullSpace:
    """The span of the unit vectors selected by `axis_mask` and the columns of `vectors`.

    Each column is 1 at its own pivot and 0 at the other pivots.
    """

    axis_mask: Mask
    pivots: Ints
    vectors: Floats

    def __bool__(self) -> bool:
        return bool(self.axis_mask.any() or len(self.pivots))

    @property
    def undetermined_mask(self) -> Mask:
        """A mask of one coefficient per null direction: those that `remove_from` sets to zero."""
        mask = self.axis_mask.copy()
        mask[self.pivots] = True
        return mask

    def compute_component(self, coef: Floats) -> Floats:
        """Return the null vector that equals `coef` at the axes and pivots."""
        component = self.vectors @ coef[self.pivots]
        component[self.axis_mask], component[self.pivots] = coef[self.axis_mask], coef[self.pivots]
        return component

    def remove_from(self, covariance: Covariance) -> Covariance:
        """Return the covariance of `coef - self.compute_component(coef)`."""
        if not self:
            return covariance
        diagonal_pivots = self.pivots[covariance.diagonal_part[self.pivots] > 0]
        extra_columns = np.zeros((len(self.axis_mask), len(diagonal_pivots)))
        extra_columns[diagonal_pivots, np.arange(len(diagonal_pivots))] = np.sqrt(
            covariance.diagonal_part[diagonal_pivots]
        )
        root = np.hstack([covariance.root, extra_columns])
        return Covariance(
            covariance.diagonal_part * ~self.undetermined_mask, root - self.compute_component(root)
        )

    def round_integer_entries(self, column_norms: Floats) -> NullSpace:
        """Round near-integer vectors (of dependent indicators), as large coefficients require."""
        rounded, scaled = np.round(self.vectors), np.abs(self.vectors) * column_norms[:, None]
        deviation = np.abs(self.vectors - rounded) * np.maximum(
            column_norms[:, None] / scaled.max(axis=0, initial=0), 1
        )
        vectors = np.where((deviation < 1e-9).all(axis=0), rounded, self.vectors)
        return NullSpace(
            self.axis_mask,
            self.pivots,
            vectors * find_significant_entries(vectors, column_norms, 1e-13),
        )

    def move_pivots_last(self, column_norms: Floats) -> NullSpace:
        """Return the same space with the last possible pivots, as R selects aliased columns."""
        vectors, pivots = self.vectors.copy(), self.pivots.copy()
        last_indices = _find_last_significant(vectors, column_norms)
        for _ in pivots:
            candidates = np.flatnonzero(last_indices == last_indices.max())
            pivot_index = last_indices[candidates[0]]
            magnitudes = np.abs(vectors[:, candidates] * column_norms[:, None])
            selected = candidates[np.argmax(magnitudes[pivot_index] / magnitudes.max(axis=0))]
            vectors[:, selected] /= vectors[pivot_index, selected]
            others = np.setdiff1d(np.flatnonzero(vectors[pivot_index]), selected)
            vectors[:, others] -= np.outer(vectors[:, selected], vectors[pivot_index, others])
            last_indices[candidates] = _find_last_significant(vectors[:, candidates], column_norms)
            pivots[selected], last_indices[selected] = pivot_index, -1
        return NullSpace(self.axis_mask, pivots, vectors)


def find_significant_entries(
    vectors: Floats, column_norms: Floats, tolerance: float = _SIGNIFICANCE_TOLERANCE
) -> Mask:
    """Return a mask of the scaled entries above `tolerance` times their vector's largest."""
    magnitudes = np.abs(vectors * column_norms[:, None])
    return np.asarray(magnitudes > tolerance * magnitudes.max(axis=0, initial=0))


def _find_last_significant(vectors: Floats, column_norms: Floats) -> Ints:
    indices = np.arange(len(vectors))[:, None]
    return np.asarray(
        (find_significant_entries(vectors, column_norms) * indices).max(axis=0, initial=0)
    )

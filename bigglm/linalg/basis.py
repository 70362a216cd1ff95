"""A change of basis that gives normal equations the accuracy of a QR factorisation."""

from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Floats, Ints


@dataclass(frozen=True)
class Basis:
    """A basis in which column `replaced_indices[k]` of X is replaced by X @ combinations[:, k].

    Forming X'WX loses the precision that distinguishes nearly dependent columns. Their residuals on
    the earlier columns span the same space, and are computed row by row before squaring.
    """

    replaced_indices: Ints
    combinations: Floats

    @classmethod
    def create_original(cls, size: int) -> Basis:
        return cls(np.empty(0, np.int64), np.empty((size, 0)))

    def to_original(self, coef: Floats) -> Floats:
        """Convert coefficients, of shape (p,) or (p, k), from this basis to the original basis."""
        if not len(self.replaced_indices):
            return coef
        unchanged = coef.copy()
        unchanged[self.replaced_indices] = 0
        return unchanged + self.combinations @ coef[self.replaced_indices]

    def from_original(self, coef: Floats) -> Floats:
        if not len(self.replaced_indices):
            return coef
        replaced_coef = np.linalg.solve(
            self.combinations[self.replaced_indices], coef[self.replaced_indices]
        )
        rebased = coef - self.combinations @ replaced_coef
        rebased[self.replaced_indices] = replaced_coef
        return rebased

    def transform_gradient(self, score: Floats) -> Floats:
        """Convert a score, of shape (p,) or (p, k), from the original basis to this basis."""
        if not len(self.replaced_indices):
            return score
        transformed = score.copy()
        transformed[self.replaced_indices] = self.combinations.T @ score
        return transformed

    def refine_columns(self, indices: Ints, residuals: Floats) -> Basis:
        """Return a basis that also replaces `indices` by `residuals`, expressed in this basis."""
        is_retained = ~np.isin(self.replaced_indices, indices)
        return Basis(
            np.concatenate([self.replaced_indices[is_retained], indices]),
            np.hstack([self.combinations[:, is_retained], self.to_original(residuals)]),
        )

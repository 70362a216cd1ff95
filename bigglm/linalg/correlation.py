"""A covariance matrix scaled to unit diagonal and factored, with its rank."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from bigglm.core.arrays import Floats, Ints

# The minimum pivot, as a fraction of the variance. Below it, rounding error dominates.
_MIN_PIVOT = 1e-13


@dataclass(frozen=True)
class CorrelationFactor:
    """A pivoted Cholesky factor: the correlation of `independent_indices` is lower @ lower.T."""

    std_errors: Floats
    independent_indices: Ints
    lower: Floats

    @classmethod
    def from_covariance(cls, covariance: Floats) -> CorrelationFactor:
        std_errors = np.sqrt(np.diag(covariance))
        scale = np.divide(1, std_errors, out=np.zeros_like(std_errors), where=std_errors > 0)
        scaled = covariance * scale * scale[:, None]
        lower, order, rank, _ = linalg.lapack.dpstrf(scaled.T, _MIN_PIVOT, True, True)
        return cls(std_errors, order[:rank] - 1, np.tril(lower[:rank, :rank]))

    @property
    def is_singular(self) -> bool:
        return len(self.independent_indices) < len(self.std_errors)

    @property
    def log_determinant(self) -> float:
        """The log-determinant of the covariance."""
        return float(
            2 * np.log(np.diag(self.lower) * self.std_errors[self.independent_indices]).sum()
        )

    def solve_system(self, vector: Floats) -> Floats:
        """Solve covariance @ x = vector on `independent_indices`; x is zero elsewhere."""
        solution, std_errors = np.zeros_like(vector), self.std_errors[self.independent_indices]
        scaled = vector[self.independent_indices] / std_errors
        solution[self.independent_indices] = (
            linalg.cho_solve((self.lower, True), scaled) / std_errors
        )
        return solution

    def compute_inverse(self) -> Floats:
        """Return the inverse of the covariance, which must be nonsingular."""
        order = np.argsort(self.independent_indices)
        inverse = linalg.cho_solve((self.lower, True), np.eye(len(order)))[np.ix_(order, order)]
        return np.asarray(inverse / self.std_errors / self.std_errors[:, None])

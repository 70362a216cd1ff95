"""Which linear functions of the coefficients a rank-deficient design identifies.

A function c·b is estimable if and only if c is orthogonal to the design's null space.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from bigglm.core.arrays import Floats, Mask
from bigglm.linalg.covariance import NullSpace

# A design row x is non-estimable if |x·probe| exceeds this. On a fitted row the product is an
# aliased column's residual in standard deviations, which the rank decision holds below 3e-6.
ROW_TOLERANCE = 1e-4
# The same for a contrast, relative to its largest standardized multiplier.
_CONTRAST_TOLERANCE = 1e-6
# The scale of a constant column, as a fraction of its value, or of 1 if that is zero.
_CONSTANT_COLUMN_SCALE = 1e-6
_PROBE_COUNT = 2


@dataclass(frozen=True)
class NullBasis:
    """A basis of the null space of the centred design matrix.

    Attributes
    ----------
    vectors
        Sparse, of shape (coefficients, aliased columns). In each column, the largest entry of
        `abs(vector) * scales` is 1.
    scales
        The root mean square of each coefficient's centred column. All are positive.
    """

    vectors: Any
    scales: Floats

    @classmethod
    def from_null_space(cls, null_space: NullSpace, scales: Floats, centres: Floats) -> NullBasis:
        """Normalize a non-empty `null_space`. `scales` and `centres` are by coefficient."""
        scales = np.maximum(scales, _CONSTANT_COLUMN_SCALE * np.abs(centres))
        scales = np.where(scales > 0, scales, _CONSTANT_COLUMN_SCALE)
        axes = sparse.eye_array(len(scales), format="csc")[:, np.flatnonzero(null_space.axis_mask)]
        vectors = sparse.hstack([axes, sparse.csc_array(null_space.vectors)], format="csc")
        norms = (sparse.diags_array(scales) @ abs(vectors)).max(axis=0).toarray()
        return cls(
            sparse.csc_array(vectors @ sparse.diags_array(1 / norms)).sorted_indices(), scales
        )

    def restrict_to(self, included: Mask) -> NullBasis:
        """Keep the vectors that involve only the `included` coefficients."""
        is_inside = (self.scales * ~included) @ abs(self.vectors) < _CONTRAST_TOLERANCE
        return replace(self, vectors=self.vectors[:, np.flatnonzero(is_inside)])

    def compute_probes(self) -> Floats:
        """Return random null vectors, of shape (probes, coefficients), from a fixed seed.

        A row that is orthogonal to them is almost surely orthogonal to the whole null space, so
        the cost of testing a row does not grow with the number of aliased columns.
        """
        shape = (self.vectors.shape[1], _PROBE_COUNT)
        multipliers = np.random.default_rng(0).uniform(1, 5, shape)
        return np.asarray((self.vectors @ multipliers).T)

    def find_non_estimable(self, rows: Any) -> Mask:
        """Test dense or sparse `rows`, of shape (functions, centred coefficients)."""
        rows = sparse.csr_array(rows)
        products = abs(rows @ self.vectors).max(axis=1).toarray()
        norms = (abs(rows) @ sparse.diags_array(1 / self.scales)).max(axis=1).toarray()
        return np.asarray(products > _CONTRAST_TOLERANCE * norms)

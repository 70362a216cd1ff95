"""Detection of aliased columns, and a well-conditioned basis for the others."""

import numpy as np

from bigglm.core.arrays import Mask
from bigglm.linalg.basis import Basis
from bigglm.linalg.covariance import NullSpace
from bigglm.linalg.information import Factorization, Information

_MAX_BASIS_CHANGES, _MAX_RESIDUAL_COLUMNS = 10, 1000


class RankTracker:
    def __init__(self, size: int, allows_basis_change: bool) -> None:
        self.basis = Basis.create_original(size)
        # Set by the first pass whose information is well conditioned.
        self.aliased: NullSpace | None = None
        self.excluded: Mask = np.zeros(size, bool)
        self.column_norms = np.ones(size)
        self.norm_weight = 1.0
        self._basis_change_count = 0 if allows_basis_change else _MAX_BASIS_CHANGES

    def factorize(self, information: Information) -> Factorization:
        return Factorization(information, None if self.aliased is None else self.excluded)

    def has_lost_rank(self, factor: Factorization) -> bool:
        """Return whether the weights, rather than the columns, made the information singular."""
        return self.aliased is not None and bool((factor.is_dropped > self.excluded).any())

    def update_rank(self, factor: Factorization, weight: float = 1.0) -> bool:
        """Return whether the basis resolves the rank; if not, refine it for later passes."""
        indices, residuals = factor.find_basis_refinement(
            includes_indicators=self.aliased is not None
        )
        is_within_limit = (
            len(np.union1d(indices, self.basis.replaced_indices)) <= _MAX_RESIDUAL_COLUMNS
        )
        if len(indices) and is_within_limit and self._basis_change_count < _MAX_BASIS_CHANGES:
            self.basis = self.basis.refine_columns(indices, residuals)
            self._basis_change_count += 1
            return False
        if self.aliased is None:
            self.column_norms, self.norm_weight = (
                factor.information.compute_column_norms(),
                weight or 1.0,
            )
            self.aliased, self.excluded = (
                self.compute_original_null_space(factor),
                factor.is_dropped,
            )
        return True

    def compute_original_null_space(self, factor: Factorization) -> NullSpace:
        null_space, basis = factor.compute_null_space(), self.basis
        # A zero residual column represents a dependency among the original columns.
        zero_indices = basis.replaced_indices[null_space.axis_mask[basis.replaced_indices]]
        unit_vectors = np.zeros((len(null_space.axis_mask), len(zero_indices)))
        unit_vectors[zero_indices, np.arange(len(zero_indices))] = 1
        axes = null_space.axis_mask.copy()
        axes[zero_indices] = False
        vectors = basis.to_original(np.hstack([null_space.vectors, unit_vectors]))
        pivots = np.concatenate([null_space.pivots, zero_indices])
        return NullSpace(axes, pivots, vectors).round_integer_entries(self.column_norms)

"""The product bread · meat · bread, in the factored form of a Covariance."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from bigglm.core.arrays import Floats
from bigglm.linalg.basis import Basis
from bigglm.linalg.covariance import Covariance
from bigglm.linalg.information import Information


@dataclass(frozen=True)
class Meat:
    """The sum of the outer products of the scores, expressed in `basis`.

    With clusters, the block of the eliminated levels is not diagonal. It is L' diag(weights) L,
    where L is `cluster_loadings`. If that is None, only the block's product with the bread's root
    is stored, in `root_product`.
    """

    sums: Information
    basis: Basis
    cluster_counts: tuple[int, ...] = ()
    root_product: Floats | None = None
    cluster_loadings: Any = None
    weights: Floats = field(default_factory=lambda: np.empty(0))
    # False for HC2 and HC3 with a row of leverage one, whose term is 0 / 0.
    is_defined: bool = True

    def compute_sandwich(self, bread: Covariance) -> Covariance:
        if not self.is_defined:
            return Covariance(np.full(len(bread.diagonal_part), np.nan), bread.root[:, :0])
        sums, bread_diagonal, root = self.sums, bread.diagonal_part, bread.root
        rebased = self.basis.from_original(root)
        product = sums.multiply_vector(rebased)
        if self.root_product is not None and len(sums.eliminated_indices):
            product[sums.eliminated_indices] += (
                self.root_product - sums.diagonal[:, None] * rebased[sums.eliminated_indices]
            )
        middle = rebased.T @ product
        if not bread_diagonal.any():
            eigenvalues, eigenvectors = np.linalg.eigh((middle + middle.T) / 2)
            return Covariance(
                bread_diagonal,
                root @ eigenvectors * np.sqrt(np.abs(eigenvalues)),
                np.sign(eigenvalues),
            )
        # half · root' + root · half' is a difference of two squares.
        half = bread_diagonal[:, None] * product + root @ middle / 2
        balance = np.sqrt(np.abs(np.diag(middle)).max(initial=0) / 2) or 1.0
        squares = np.hstack([half / balance + sign * balance * root for sign in (1, -1)])
        signs = np.repeat([0.5, -0.5], root.shape[1])
        if self.cluster_loadings is None:
            diagonal = bread_diagonal**2 * sums.merge_rows(
                sums.diagonal, np.zeros(len(sums.dense_indices))
            )
            return Covariance(diagonal, squares, signs, is_partial=bool(self.cluster_counts))
        by_level, counts = (
            self.cluster_loadings.T.tocsr(),
            np.zeros(len(bread_diagonal) + 1, self.cluster_loadings.indptr.dtype),
        )
        counts[sums.eliminated_indices + 1] = np.diff(by_level.indptr)
        by_level.data *= np.repeat(bread_diagonal, counts[1:])
        csr_arrays = by_level.data, by_level.indices, counts.cumsum(dtype=counts.dtype)
        links = sparse.csr_array(csr_arrays, (len(bread_diagonal), by_level.shape[1]))
        return Covariance(0 * bread_diagonal, squares, signs, links, self.weights)

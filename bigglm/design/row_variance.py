"""The variance x'Vx of each row's linear predictor."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.design.expanded_rows import iterate_expanded_rows
from bigglm.design.layout import EncodedColumns
from bigglm.design.matrix import ColumnPointers, DesignMatrix
from bigglm.design.sparse_rows import iterate_sparse_rows
from bigglm.linalg.covariance import Covariance
lazy from bigglm.kernels.sparse_rows import add_cell_quadratic_forms

RowVarianceFunction = Callable[[EncodedColumns, int], Floats]

# The ratio of the terms of x'Vx to their sum is the precision lost. This allows six digits.
_MAX_CANCELLATION = 1e6


def build_row_variance(
    matrix: DesignMatrix, covariance: Covariance, is_separated: bool = False
) -> RowVarianceFunction:
    """Return a function for x'Vx: by table lookup, unless cancellation would lose precision."""
    if (
        not covariance.root.size
        and not covariance.diagonal_part[matrix.layout.dense_indices].any()
        and covariance.cluster_loadings is None
    ):
        return _LevelVariance(matrix, matrix.expand_coefficients(covariance.diagonal_part))
    if is_separated or _is_nearly_collinear(matrix, covariance):
        return _FactoredVariance(matrix, covariance)
    return RowVariance.from_covariance(matrix, covariance)


def _is_nearly_collinear(matrix: DesignMatrix, covariance: Covariance) -> bool:
    """Return whether the numeric columns are nearly collinear, as raw polynomial terms are."""
    block = covariance.compute_block(np.flatnonzero(matrix.layout.source_columns >= 0))
    has_variance = np.diag(block) > 0
    std_errors = np.sqrt(np.diag(block)[has_variance])
    eigenvalues = np.linalg.eigvalsh(
        block[np.ix_(has_variance, has_variance)] / np.outer(std_errors, std_errors)
    )
    return bool(eigenvalues.min(initial=1) * _MAX_CANCELLATION < 1)


@dataclass(frozen=True)
class _LevelVariance:
    """For a diagonal covariance in which only the eliminated coefficients have variance."""

    matrix: DesignMatrix
    expanded_variances: Floats

    def __call__(self, columns: EncodedColumns, row_count: int) -> Floats:
        return self.matrix.multiply_rows(
            ColumnPointers.from_columns(columns), self.expanded_variances, 0, row_count
        )


@dataclass(frozen=True)
class _FactoredVariance:
    matrix: DesignMatrix
    covariance: Covariance

    def __call__(self, columns: EncodedColumns, row_count: int) -> Floats:
        variances, step = np.empty(row_count), 1024
        for tile in iterate_expanded_rows(self.matrix, columns, row_count):
            rows, tile_variances = (
                tile.to_sparse() @ self.matrix.centred_expansion_matrix,
                variances[tile.rows],
            )
            for start in range(0, len(tile_variances), step):
                tile_variances[start : start + step] = self.covariance.compute_variances(
                    rows[start : start + step]
                )
        return variances


@dataclass(frozen=True)
class RowVariance:
    """Computes x'Vx at a cost per row that depends on the term count, not the coefficient count."""

    matrix: DesignMatrix
    # The covariance of the expanded coefficients: the variances of the cells, and all columns
    # except the eliminated factor's. No row has two levels of that factor.
    diagonal_part: Floats
    table: Floats

    @classmethod
    def from_covariance(cls, matrix: DesignMatrix, covariance: Covariance) -> RowVariance:
        """`covariance` is that of the uncentred coefficients."""
        layout = matrix.layout
        expansion = matrix.centred_expansion_matrix
        table = covariance.compute_cross_covariance(
            expansion, expansion[layout.eliminated_cell_count :]
        )
        return cls(matrix, covariance.compute_variances(expansion[: layout.cell_count]), table)

    def __call__(self, columns: EncodedColumns, row_count: int) -> Floats:
        cells, variances = self.matrix.layout.cell_count, np.empty(row_count)
        dense_covariance = self.table[cells:, cells - self.matrix.layout.eliminated_cell_count :]
        for tile in iterate_sparse_rows(self.matrix, columns, row_count):
            tile_variances = variances[tile.rows]
            np.einsum("ji,ji->i", dense_covariance @ tile.dense, tile.dense, out=tile_variances)
            add_cell_quadratic_forms(
                tile.cells,
                tile.values,
                tile.dense,
                self.diagonal_part,
                self.table[:cells],
                tile_variances,
            )
        return variances

"""Rows of the design matrix as explicit matrices over the expanded coefficients."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from bigglm.core.arrays import Floats, Ints
from bigglm.design.layout import EncodedColumns
from bigglm.design.matrix import DesignMatrix
from bigglm.design.sparse_rows import iterate_sparse_rows


@dataclass(frozen=True)
class ExpandedRows:
    # Row indices in the batch: a slice, or an array after `select_rows`.
    rows: Any
    # Sparse, of shape (rows, cells).
    cells: Any
    # Shape (1 + dense columns, rows): the constant, then the centred dense columns.
    dense: Floats

    def multiply_left(self, vectors: Floats) -> Floats:
        """Return ``vectors @ X``, where the last axis of `vectors` runs over these rows."""
        return np.hstack([vectors @ self.cells, vectors @ self.dense.T])

    def select_rows(self, indices: Ints | None, skipped_cell_count: int) -> ExpandedRows:
        """Return the rows at `indices` (all if None), without the leading cells."""
        cells = self.cells[:, skipped_cell_count:] if skipped_cell_count else self.cells
        if indices is None:
            return ExpandedRows(self.rows, cells, self.dense)
        return ExpandedRows(self.rows.start + indices, cells[indices], self.dense[:, indices])

    def to_sparse(self) -> Any:
        return sparse.hstack([self.cells, sparse.csr_array(self.dense.T)], format="csr")


def iterate_expanded_rows(
    matrix: DesignMatrix, columns: EncodedColumns, row_count: int
) -> Iterator[ExpandedRows]:
    for tile in iterate_sparse_rows(matrix, columns, row_count):
        block_count, tile_size = tile.cells.shape
        starts = np.arange(tile_size + 1, dtype=np.int32) * block_count
        csr_arrays = (tile.values.T.ravel(), tile.cells.T.ravel(), starts)
        yield ExpandedRows(
            tile.rows,
            sparse.csr_array(csr_arrays, (tile_size, matrix.layout.cell_count)),
            tile.dense,
        )

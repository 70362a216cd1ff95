"""Rows of the design matrix in a fixed-width sparse format, for row-by-row kernels."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Floats, Ints
from bigglm.core.buffers import allocate_scratch
from bigglm.design.layout import EncodedColumns
from bigglm.design.matrix import DesignMatrix

_TILE_VALUES = 250_000


@dataclass(frozen=True)
class SparseRows:
    """A tile of rows. `cells` and `values` have shape (column blocks, rows)."""

    rows: slice
    # Indices into the expanded coefficients, and the matrix entries at those indices.
    cells: Ints
    values: Floats
    # Shape (1 + dense columns, rows): the constant, then the centred dense columns.
    dense: Floats


def iterate_sparse_rows(
    matrix: DesignMatrix, columns: EncodedColumns, row_count: int
) -> Iterator[SparseRows]:
    """Yield tiles of rows small enough to stay in the CPU cache."""
    blocks, centres = matrix.layout.column_blocks, matrix.centres
    tile_rows = max(_TILE_VALUES // (len(blocks) + len(centres) + 1), 512)
    for start in range(0, row_count, tile_rows):
        rows, size = slice(start, start + tile_rows), min(tile_rows, row_count - start)
        cells = np.empty((len(blocks), size), np.int32)
        values, dense = (
            allocate_scratch(len(blocks), size),
            allocate_scratch(len(centres) + 1, size),
        )
        for index, block in enumerate(blocks):
            np.add(
                columns.codes[block.combined_factor][rows],
                block.start,
                cells[index],
                dtype=np.int32,
            )
            is_indicator = block.multiplier < 0
            values[index] = (
                1 if is_indicator else columns.numbers[len(centres) + block.multiplier][rows]
            )
        dense[0] = 1
        for index, centre in enumerate(centres):
            np.subtract(columns.numbers[index][rows], centre, dense[index + 1], dtype=np.float64)
        yield SparseRows(rows, cells, values, dense)

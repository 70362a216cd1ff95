"""Tiles: runs of a block's rows that are short enough to stay in the processor's cache."""

from collections.abc import Iterator
from dataclasses import dataclass

from bigglm.core.arrays import Floats
from bigglm.core.buffers import allocate_scratch
from bigglm.design.blocks import Block
from bigglm.design.matrix import ColumnPointers, DesignMatrix

HIGH_DIMENSIONAL_COLUMNS = 300
# (minimum number of numeric columns, rows per tile)
_TILE_SIZES = ((HIGH_DIMENSIONAL_COLUMNS, 2_048), (40, 8_192), (0, 32_768))


@dataclass(frozen=True)
class Tile:
    """The rows of `block` from `start` on, one for each entry of the float64 response `y`."""

    block: Block
    pointers: ColumnPointers
    start: int
    y: Floats

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.y))

    @property
    def weight(self) -> Floats | None:
        return None if self.block.weight is None else self.block.weight[self.span]

    @property
    def frequency(self) -> Floats | float:
        return 1.0 if self.block.frequency is None else self.block.frequency[self.span]

    def apply_weights(self, values: Floats) -> Floats:
        return values if (weight := self.weight) is None else values * weight

    def sum_weighted(self, values: Floats) -> float:
        return float(values.sum() if (weight := self.weight) is None else values @ weight)

    def multiply_vector(self, matrix: DesignMatrix, expanded_coef: Floats) -> Floats:
        """Return X @ coef for these rows."""
        return matrix.multiply_rows(self.pointers, expanded_coef, self.start, self.span.stop)

    def compute_eta(self, matrix: DesignMatrix, expanded_coef: Floats) -> Floats:
        """Return the linear predictor X @ coef + offset."""
        eta = self.multiply_vector(matrix, expanded_coef)
        if self.block.offset is not None:
            eta += self.block.offset[self.span]
        return eta


def is_high_dimensional(block: Block) -> bool:
    """Return whether accumulating the information costs many times as much as the score."""
    return len(block.columns.numbers) >= HIGH_DIMENSIONAL_COLUMNS


def iterate_tiles(block: Block) -> Iterator[Tile]:
    """Split `block` into tiles, whose row count decreases with the number of dense columns."""
    pointers, row_count = ColumnPointers.from_columns(block.columns), len(block.y)
    column_count = len(block.columns.numbers)
    tile_size = next(size for minimum, size in _TILE_SIZES if column_count >= minimum)
    for start in range(0, row_count, tile_size):
        y = allocate_scratch(min(tile_size, row_count - start))
        y[:] = block.y[start : start + tile_size]
        yield Tile(block, pointers, start, y)

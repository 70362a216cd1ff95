"""The centred design matrix as an operator: X @ coef, X'WX and X'score, without dummy columns."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from bigglm.core.arrays import Floats, Ints, iterate_row_slices
from bigglm.core.buffers import allocate_scratch
from bigglm.core.serialization import Record
from bigglm.design.layout import EncodedColumns, Layout
from bigglm.linalg.basis import Basis
from bigglm.linalg.information import ALIASING_TOLERANCE, Information
lazy from bigglm.kernels.column_pointers import build_pointer_table
lazy from bigglm.kernels.products import (
    add_dense_products,
    add_pair_tables,
    allocate_aligned_zeros,
    get_cross_width,
    get_scratch_size,
    matvec,
    rmatvec,
)

# A column is also aliased if its residual is below the rounding error of its values.
_RELATIVE_ROUNDING = 1e-15


@dataclass(frozen=True)
class CrossProducts(Record):
    """Sums over rows in the kernels' layout. Their size grows with the cells, not the rows."""

    gram: Floats
    score: Floats
    cross: Floats
    pairs: Floats
    column_max_abs: Floats

    def __add__(self, other: CrossProducts) -> CrossProducts:
        return CrossProducts(
            self.gram + other.gram,
            self.score + other.score,
            self.cross + other.cross,
            self.pairs + other.pairs,
            np.maximum(self.column_max_abs, other.column_max_abs),
        )


@dataclass(frozen=True)
class ColumnPointers:
    """Columns with their pointer tables, which are valid only while the columns are referenced."""

    columns: EncodedColumns
    numbers: Ints
    codes: Ints

    @classmethod
    def from_columns(cls, columns: EncodedColumns) -> ColumnPointers:
        return cls(
            columns, build_pointer_table(columns.numbers), build_pointer_table(columns.codes)
        )


class DesignMatrix:
    """The design matrix, as an operator on dense columns and factor codes."""

    def __init__(self, layout: Layout, centres: Floats) -> None:
        """`centres` are subtracted from the dense columns; nonzero values require an intercept."""
        self.layout, self.centres = layout, centres
        self.size = layout.design.size

    @property
    def original_basis(self) -> Basis:
        return Basis.create_original(self.size)

    def build_null_matrix(self) -> DesignMatrix:
        return DesignMatrix(Layout(self.layout.design.build_null_design()), np.empty(0))

    def expand_coefficients(self, coef: Floats) -> Floats:
        return np.asarray(self.layout.expansion_matrix @ coef)

    def multiply_rows(
        self, pointers: ColumnPointers, expanded: Floats, start: int, stop: int
    ) -> Floats:
        out = allocate_scratch(stop - start)
        matvec(
            pointers.numbers, self.centres, pointers.codes, self._block_table, expanded, start, out
        )
        return out

    def add_transposed(
        self, pointers: ColumnPointers, start: int, weights: Floats, expanded: Floats
    ) -> None:
        """Compute ``expanded += X.T @ weights``. `contract_vector` maps it to coefficients."""
        rmatvec(
            pointers.numbers,
            self.centres,
            pointers.codes,
            self._block_table,
            weights,
            start,
            expanded,
        )

    def contract_vector(self, expanded: Floats) -> Floats:
        return np.asarray(self.layout.expansion_matrix.T @ expanded)

    @property
    def expanded_size(self) -> int:
        """The number of expanded coefficients."""
        return int(self.layout.expansion_matrix.shape[0])

    def uncentre_coefficients(self, coef: Floats) -> Floats:
        """Convert a vector or matrix of coefficients to those of the uncentred columns."""
        uncentred = coef.copy()
        if self.centres.any():
            uncentred[0] -= self.coefficient_centres @ coef
        return uncentred

    @functools.cached_property
    def coefficient_centres(self) -> Floats:
        """The centre of each coefficient's column."""
        return np.asarray(np.append(self.centres, 0.0)[self.layout.source_columns.clip(-1)])

    @functools.cached_property
    def centred_expansion_matrix(self) -> Any:
        """The sparse map from uncentred coefficients to expanded coefficients."""
        expansion, indices = self.layout.expansion_matrix, np.flatnonzero(self.coefficient_centres)
        constant = np.full(len(indices), self.layout.cell_count)
        return expansion + sparse.csr_array(
            (self.coefficient_centres[indices], (constant, indices)), expansion.shape
        )

    @functools.cached_property
    def _block_table(self) -> Ints:
        return self.build_block_table(0)

    def build_block_table(self, residual_count: int) -> Ints:
        """Return (combined factor, multiplier column, first cell) for each column block.

        `residual_count` residual columns follow the dense columns.
        """
        dense_count = len(self.centres) + residual_count
        table_rows = [
            (
                block.combined_factor,
                -1 if block.multiplier < 0 else dense_count + block.multiplier,
                block.start,
            )
            for block in self.layout.column_blocks
        ]
        return np.array(table_rows, np.int64).reshape(-1, 3)

    @functools.cached_property
    def pair_table(self) -> tuple[Ints, int]:
        """A row (block, block, stride, offset) for each cross table, and their total size."""
        blocks, table_rows, offset = self.layout.column_blocks, [], 0
        for first_index, first in enumerate(blocks):
            for second_index, second in enumerate(blocks[first_index:], first_index):
                if first_index != second_index or first.multiplier >= 0:
                    stride = 0 if first.combined_factor == second.combined_factor else second.size
                    table_rows.append((first_index, second_index, stride, offset))
                    offset += first.size * max(stride, 1)
        return np.array(table_rows, np.int64).reshape(-1, 4), offset

    def extract_score(self, products: CrossProducts, basis: Basis) -> Floats:
        expanded = np.concatenate([products.cross[:, len(products.score)], products.score])
        return np.asarray(self._build_expansion(basis).T @ expanded)

    def extract_column_max_abs(self, products: CrossProducts, basis: Basis) -> Floats:
        """Return the maximum absolute value in each coefficient's column."""
        indices = self.layout.get_numeric_indices(len(basis.replaced_indices))
        indices[basis.replaced_indices] = len(self.centres) + np.arange(len(basis.replaced_indices))
        return np.append(products.column_max_abs, 1.0)[indices]

    def extract_information(self, products: CrossProducts, basis: Basis) -> Information:
        layout, eliminated_count = self.layout, self.layout.eliminated_cell_count
        expanded = self._assemble_cross_product(products, eliminated_count)
        original_expansion = self._original_dense_expansion
        expansion = (
            self._select_dense_expansion(self._build_expansion(basis))
            if len(basis.replaced_indices)
            else original_expansion
        )
        core = expansion @ (expansion @ expanded).T
        squares = np.diag(core).copy()
        if len(basis.replaced_indices):
            original_size = original_expansion.shape[1]
            squares = original_expansion.multiply(
                original_expansion @ expanded[:original_size, :original_size]
            ).sum(axis=1)
        weight = expanded[
            layout.cell_count - eliminated_count, layout.cell_count - eliminated_count
        ]
        rounding = (_RELATIVE_ROUNDING * self.coefficient_centres[layout.dense_indices]) ** 2 * abs(
            weight
        )
        cells = self._eliminated_cells
        return Information(
            layout.eliminated_indices,
            products.cross[cells, 0],
            self._assemble_border(products, expansion),
            layout.dense_indices,
            core,
            int(np.count_nonzero(layout.source_columns != -1)),
            ALIASING_TOLERANCE**2 * np.abs(squares) + rounding,
        )

    def _assemble_cross_product(self, products: CrossProducts, eliminated_count: int) -> Floats:
        """Return the expanded X'WX without the eliminated cells."""
        blocks, dense_count = self.layout.column_blocks, len(products.score)
        cell_count = self.layout.cell_count - eliminated_count
        cross_product = np.zeros((cell_count + dense_count, cell_count + dense_count))
        cross_product[:cell_count, cell_count:] = products.cross[eliminated_count:, :dense_count]
        cross_product[cell_count:, cell_count:] = np.tril(
            products.gram[:dense_count, :dense_count]
        ).T
        indices = [
            slice(block.start - eliminated_count, block.cells.stop - eliminated_count)
            for block in blocks
        ]
        for block, block_slice in list(zip(blocks, indices, strict=True))[bool(eliminated_count) :]:
            if block.multiplier < 0:
                np.fill_diagonal(
                    cross_product[block_slice, block_slice], products.cross[block.cells, 0]
                )
        for first_index, second_index, stride, offset in self.pair_table[0].tolist():
            if eliminated_count and not first_index:
                continue
            target = cross_product[indices[first_index], indices[second_index]]
            if stride:
                target[:] = products.pairs[offset : offset + target.size].reshape(target.shape)
            else:
                np.fill_diagonal(target, products.pairs[offset : offset + len(target)])
        cross_product += np.triu(cross_product, 1).T
        return cross_product

    def _assemble_border(self, products: CrossProducts, expansion: Any) -> Floats:
        """Return the eliminated-by-dense block, built in slices: it may have millions of rows."""
        eliminated_count, dense_count, width = (
            self.layout.eliminated_cell_count,
            len(products.score),
            expansion.shape[1],
        )
        border = np.empty((len(self._eliminated_cells), expansion.shape[0]))
        for row_slice in iterate_row_slices(len(border), width):
            cells = self._eliminated_cells[row_slice]
            expanded = np.zeros((width, len(cells)))
            expanded[width - dense_count :] = products.cross[cells, :dense_count].T
            for _, second_index, stride, offset in self.pair_table[0][
                self.pair_table[0][:, 0] == 0
            ].tolist():
                start = self.layout.column_blocks[second_index].start - eliminated_count
                if stride:
                    table = products.pairs[offset : offset + eliminated_count * stride].reshape(
                        eliminated_count, stride
                    )
                    expanded[start : start + stride] = table[cells].T
                else:
                    expanded[start + cells, np.arange(len(cells))] = products.pairs[offset + cells]
            border[row_slice] = (expansion @ expanded).T
        return border

    @functools.cached_property
    def _eliminated_cells(self) -> Ints:
        return np.asarray(
            self.layout.expansion_matrix[:, self.layout.eliminated_indices].tocsc().indices
        )

    @functools.cached_property
    def cell_to_eliminated_index(self) -> Ints:
        """The index among the eliminated columns of each cell of the eliminated term, or -1."""
        indices = np.full(self.layout.eliminated_cell_count, -1)
        indices[self._eliminated_cells] = np.arange(len(self._eliminated_cells))
        return indices

    @functools.cached_property
    def _original_dense_expansion(self) -> Any:
        return self._select_dense_expansion(self.layout.expansion_matrix)

    def _select_dense_expansion(self, expansion: Any) -> Any:
        """Return the transpose of `expansion` without the eliminated cells and coefficients."""
        return expansion[self.layout.eliminated_cell_count :].T.tocsr()[self.layout.dense_indices]

    def _build_expansion(self, basis: Basis) -> Any:
        """Return the expansion matrix, with replaced coefficients mapped to residual columns."""
        count = len(basis.replaced_indices)
        if not count:
            return self.layout.expansion_matrix
        is_retained = np.ones(self.size)
        is_retained[basis.replaced_indices] = 0
        residual_entries = (np.ones(count), (np.arange(count), basis.replaced_indices))
        matrices = [
            self.layout.expansion_matrix * is_retained,
            sparse.csr_array(residual_entries, shape=(count, self.size)),
        ]
        return sparse.vstack(matrices, format="csr")


class ProductAccumulator:
    """Accumulates rows into `products`, reusing its scratch buffer."""

    def __init__(self, matrix: DesignMatrix, basis: Basis) -> None:
        layout, residual_count = matrix.layout, len(basis.replaced_indices)
        self._matrix = matrix
        self._residuals = [matrix.expand_coefficients(column) for column in basis.combinations.T]
        self._centres = np.concatenate([matrix.centres, np.zeros(residual_count)])
        self._block_table = matrix.build_block_table(residual_count)
        dense_count = len(self._centres) + 1
        self._scratch = allocate_aligned_zeros(get_scratch_size(dense_count))
        self.products = CrossProducts(
            np.zeros((dense_count + 3, dense_count + 3)),
            np.zeros(dense_count),
            allocate_aligned_zeros(layout.cell_count * get_cross_width(dense_count)).reshape(
                -1, get_cross_width(dense_count)
            ),
            np.zeros(matrix.pair_table[1]),
            np.zeros(dense_count - 1 + len(layout.multipliers)),
        )

    def add_rows(self, pointers: ColumnPointers, start: int, weight: Floats, score: Floats) -> None:
        """Add rows from index `start`. Rounds `weight` in place."""
        matrix, totals, numbers = self._matrix, self.products, pointers.numbers
        residuals = [
            matrix.multiply_rows(pointers, combination, start, start + len(weight))
            for combination in self._residuals
        ]
        if residuals:
            # Residuals begin at row `start`, which the kernels add to every pointer.
            shifted = build_pointer_table(residuals) - [8 * start, 0]
            numbers = np.insert(numbers, [len(matrix.centres)], shifted, axis=0)
        add_dense_products(
            numbers, self._centres, pointers.codes, self._block_table, start, weight, score,
            self._scratch, totals.gram, totals.score, totals.cross, totals.column_max_abs,
        )  # fmt: skip
        if len(totals.pairs):
            scratch = allocate_scratch(len(pointers.codes) + 2, len(weight))
            add_pair_tables(
                numbers,
                pointers.codes,
                self._block_table,
                matrix.pair_table[0],
                start,
                weight,
                scratch,
                totals.pairs,
            )

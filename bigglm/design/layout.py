"""Storage layout of a design's columns: numeric values, and factors as small integer codes.

Factors with few levels share one code, a *combined factor*, whose values are *cells*. A *column
block* is the cell indicators of a combined factor, optionally times a numeric *multiplier*. Kernels
use *expanded coefficients*: one per cell and per dense column. The sparse `expansion_matrix` maps
the model's coefficients to them, and so encodes all contrasts.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from bigglm.core.arrays import Array, Floats, Ints
from bigglm.core.columns import Column, select_code_dtype
from bigglm.design.design import Design, NumericVariable, Term
from bigglm.errors import DataError, FormulaError
from bigglm.formula.smooths import Smooth
from bigglm.linalg.information import Information
lazy from bigglm.kernels.column_pointers import NUMBER_TYPES, add_recoded, build_pointer_table

# The cross table of two such combined factors fits in the L1 cache.
_MAX_COMBINED_CELLS = 64
# A term with at least this many columns is eliminated (Schur complement), not solved densely.
_MIN_ELIMINATED_COLUMNS = 200
MAX_DENSE_SYSTEM = 10_000
MAX_COEFFICIENTS = 4_000_000

CombinedFactor = tuple[int, ...]
# The (variable, column) pairs whose product is one numeric column.
Product = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class EncodedColumns:
    """Encoded rows. `numbers` has the dense columns, then the multipliers."""

    numbers: tuple[Array, ...]
    codes: tuple[Array, ...]

    def take(self, rows: Ints | slice) -> EncodedColumns:
        return EncodedColumns(
            tuple(column[rows] for column in self.numbers),
            tuple(column[rows] for column in self.codes),
        )


@dataclass(frozen=True)
class ColumnBlock:
    combined_factor: int
    multiplier: int  # index in Layout.multipliers, or -1
    start: int
    size: int

    @property
    def cells(self) -> slice:
        return slice(self.start, self.start + self.size)


class Layout:
    """Assigns terms to columns. The eliminated term, if any, has the first column block alone."""

    def __init__(self, design: Design, allows_elimination: bool = True) -> None:
        self.design = design
        self.combined_factors: list[CombinedFactor] = []
        self.dense: list[Product] = []
        self.multipliers: list[Product] = []
        self.column_blocks: list[ColumnBlock] = []
        terms = [term for term in design.terms if term.size]
        factor_terms = [term for term in terms if design.get_factor_indices(term) == term.variables]
        self.eliminated_term = (
            self._select_eliminated_term(factor_terms) if allows_elimination else None
        )
        self._require_size_limits(terms, allows_elimination)
        combined_indices = self._combine_factors(
            sorted(
                factor_terms,
                key=lambda term: (term != self.eliminated_term, -self._count_cells(term)),
            )
        )
        for index in range(len(self.combined_factors)):
            self._add_column_block(index, -1)
        # The numeric column of each coefficient: dense columns count up from 0, multipliers count
        # down from -2, and -1 marks an indicator.
        self.source_columns = np.full(design.size, -1)
        entries = [
            entry for term in terms for entry in self._add_term(term, combined_indices.get(term))
        ]
        self.cell_count = sum(column_block.size for column_block in self.column_blocks)
        dense = np.flatnonzero(self.source_columns >= 0)
        constant = np.arange(int(design.formula.has_intercept))
        entries.append((constant + self.cell_count, constant, np.ones(len(constant))))
        entries.append(
            (self.cell_count + 1 + self.source_columns[dense], dense, np.ones(len(dense)))
        )
        rows, columns, values = map(np.concatenate, zip(*entries, strict=True))
        shape = (self.cell_count + 1 + len(self.dense), design.size)
        self.expansion_matrix: Any = sparse.csr_array((values, (rows, columns)), shape=shape)

    def _count_cells(self, factors: Term | Sequence[int]) -> int:
        factor_indices = (
            self.design.get_factor_indices(factors) if isinstance(factors, Term) else factors
        )
        return math.prod(map(self._count_levels, factor_indices))

    def _count_levels(self, index: int) -> int:
        """Return the level count of a factor, or the piece count of a smooth."""
        variable = self.design.variables[index]
        assert not isinstance(variable, NumericVariable)
        return variable.size

    def _select_eliminated_term(self, factor_terms: Sequence[Term]) -> Term | None:
        """Select the largest term whose columns are disjoint indicators, with a diagonal block."""

        def has_disjoint_columns(term: Term) -> bool:
            pairs = zip(term.variables, term.uses_all_levels, strict=True)
            return all(
                uses_all_levels or self.design.get_factor(i).contrast == "treatment"
                for i, uses_all_levels in pairs
            )

        largest = max(
            filter(has_disjoint_columns, factor_terms), key=lambda term: term.size, default=None
        )
        return largest if largest and largest.size >= _MIN_ELIMINATED_COLUMNS else None

    def _require_size_limits(self, terms: Sequence[Term], eliminates: bool) -> None:
        others = [term for term in terms if term != self.eliminated_term]
        remedy = "Pool rare levels with C(x, min_count=), or drop the term."
        if self.design.size > MAX_COEFFICIENTS and self.eliminated_term:
            largest_term = max(terms, key=lambda term: term.size)
            raise DataError(
                f"The model has {self.design.size:,} coefficients, {largest_term.size:,} of them "
                f"in {largest_term.label}; the limit is {MAX_COEFFICIENTS:,}. {remedy}"
            )
        if (count := sum(term.size for term in others)) > MAX_DENSE_SYSTEM:
            largest_term = max(others, key=lambda term: term.size)
            exclusion = (
                f" beside those of {self.eliminated_term.label}" if self.eliminated_term else ""
            )
            limit = "With a working correlation, the limit"
            if eliminates:
                limit = (
                    "Only one factor, of groups or with treatment contrasts, may be very large; "
                    "the limit for all the other terms together"
                )
            raise DataError(
                f"The model has {count:,} coefficients{exclusion}, {largest_term.size:,} of them "
                f"in {largest_term.label}. {limit} is {MAX_DENSE_SYSTEM:,}. {remedy}"
            )

    def _combine_factors(self, terms: Sequence[Term]) -> dict[Term, int]:
        combined_indices = {}
        for term in terms:
            for index in range(bool(self.eliminated_term), len(self.combined_factors)):
                union = tuple(sorted({*self.combined_factors[index], *term.variables}))
                if (
                    union == self.combined_factors[index]
                    or self._count_cells(union) <= _MAX_COMBINED_CELLS
                ):
                    self.combined_factors[index], combined_indices[term] = union, index
                    break
            else:
                combined_indices[term] = len(self.combined_factors)
                self.combined_factors.append(term.variables)
        return combined_indices

    def _add_column_block(self, combined_factor: int, multiplier: int) -> ColumnBlock:
        start = self.column_blocks[-1].cells.stop if self.column_blocks else 0
        self.column_blocks.append(
            ColumnBlock(
                combined_factor,
                multiplier,
                start,
                self._count_cells(self.combined_factors[combined_factor]),
            )
        )
        return self.column_blocks[-1]

    def _add_term(self, term: Term, combined_index: int | None) -> list[tuple[Ints, Ints, Floats]]:
        """Allocate the term's columns, and return its entries of `expansion_matrix`."""
        factors = self.design.get_factor_indices(term)
        if indexed_smooth := self.design.find_smooth(term):
            return self._add_smooth_term(term, *indexed_smooth)
        numeric = [axis for axis, index in enumerate(term.variables) if index not in factors]
        indices = np.arange(term.coefficient_slice.start, term.coefficient_slice.stop).reshape(
            term.widths, order="F"
        )
        indices = np.moveaxis(indices, numeric, range(len(numeric)))
        if factors and combined_index is None:
            if factors not in self.combined_factors:
                self.combined_factors.append(factors)
            combined_index = self.combined_factors.index(factors)
        coding = (
            self._build_coding(term, self.combined_factors[combined_index])
            if combined_index is not None
            else None
        )
        entries = []
        for columns in itertools.product(*(range(term.widths[axis]) for axis in numeric)):
            product = tuple(
                (term.variables[axis], column)
                for axis, column in zip(numeric, columns, strict=True)
            )
            coefficient_indices = np.ravel(indices[columns], order="F")
            if coding is None or combined_index is None:
                self.source_columns[coefficient_indices] = len(self.dense)
                self.dense.append(product)
                continue
            if product and product not in self.multipliers:
                self.multipliers.append(product)
            column_block = (
                self._add_column_block(combined_index, self.multipliers.index(product))
                if product
                else self.column_blocks[combined_index]
            )
            self.source_columns[coefficient_indices] = -2 - column_block.multiplier
            entries.append(
                (coding.row + column_block.start, coefficient_indices[coding.col], coding.data)
            )
        return entries

    def _add_smooth_term(
        self, term: Term, index: int, smooth: Smooth
    ) -> list[tuple[Ints, Ints, Floats]]:
        """Allocate four column blocks for any basis size: each row lies in one cubic piece."""
        if len(self.design.get_factor_indices(term)) < len(term.variables) - 1:
            raise FormulaError(
                f"In {term.label}, a smooth can vary only by a factor. Use factor()."
            )
        self.combined_factors.append(term.variables)
        powers: list[Product] = [((index, power),) for power in range(3)]
        self.multipliers += [product for product in powers if product not in self.multipliers]
        multipliers, entries = [-1, *map(self.multipliers.index, powers)], []
        for power, multiplier in enumerate(multipliers):
            column_block = self._add_column_block(len(self.combined_factors) - 1, multiplier)
            coding = cross_codings(
                smooth.pieces[:, :, power]
                if variable_index == index
                else self.design.get_factor(variable_index).build_coding_matrix(True)
                for variable_index in term.variables
            )
            entries.append((coding.row + column_block.start, coding.col + term.start, coding.data))
        self.source_columns[term.coefficient_slice] = -2 - multipliers[1]
        return entries

    def _build_coding(self, term: Term, combined_factor: CombinedFactor) -> Any:
        uses_all_levels = dict(zip(term.variables, term.uses_all_levels, strict=True))
        codings = [
            factor.build_coding_matrix(uses_all_levels[index])
            if index in uses_all_levels
            else np.ones((factor.size, 1))
            for index, factor in zip(
                combined_factor, map(self.design.get_factor, combined_factor), strict=True
            )
        ]
        return cross_codings(codings)

    @property
    def eliminated_cell_count(self) -> int:
        """The number of leading expanded coefficients that belong to the eliminated term."""
        return self.column_blocks[0].size if self.eliminated_term else 0

    def get_numeric_indices(self, residual_count: int = 0) -> Ints:
        """Return each coefficient's index in `EncodedColumns.numbers`, or -1 for an indicator.

        `residual_count` residual columns lie between the dense columns and the multipliers.
        """
        column = self.source_columns
        return np.where(column < -1, len(self.dense) + residual_count - 2 - column, column)

    @functools.cached_property
    def eliminated_indices(self) -> Ints:
        indices = self.eliminated_term.coefficient_slice if self.eliminated_term else slice(0, 0)
        return np.arange(indices.start, indices.stop)

    @functools.cached_property
    def dense_indices(self) -> Ints:
        """Indicators come first, so a numeric column is tested for aliasing against them."""
        indices = np.delete(np.arange(self.design.size), self.eliminated_indices)
        return np.asarray(indices[np.argsort(self.source_columns[indices] != -1, kind="stable")])

    def create_empty_information(self) -> Information:
        eliminated_count, dense_count = len(self.eliminated_indices), len(self.dense_indices)
        return Information(
            self.eliminated_indices,
            np.zeros(eliminated_count),
            np.zeros((eliminated_count, dense_count)),
            self.dense_indices,
            np.zeros((dense_count, dense_count)),
            int(np.count_nonzero(self.source_columns != -1)),
            np.zeros(dense_count),
        )

    def encode_columns(
        self, variables: Sequence[Column], levels: Mapping[int, Ints], row_count: int
    ) -> EncodedColumns:
        """Encode a batch. `levels` maps each factor's batch codes to the design's levels."""
        codes, variables, levels = [], list(variables), dict(levels)
        cells = {index: variables[index].values for index in levels}
        for index, smooth in enumerate(self.design.variables):
            if isinstance(smooth, Smooth):
                cells[index], powers = smooth.locate_pieces(variables[index].values)
                variables[index], levels[index] = Column("number", powers), np.arange(smooth.size)
        for combined_factor in self.combined_factors:
            combined, stride = np.zeros(row_count, np.uint32), 1
            for index in combined_factor:
                table = (levels[index].clip(0) * stride).astype(np.uint32)
                cell_codes = np.ascontiguousarray(cells[index])
                add_recoded(build_pointer_table([cell_codes])[0], table, combined)
                stride *= self._count_levels(index)
            codes.append(combined.astype(select_code_dtype(stride), copy=False))
        products = (*self.dense, *self.multipliers)
        return EncodedColumns(
            tuple(_multiply_columns(variables, product) for product in products), tuple(codes)
        )


def cross_codings(codings: Iterable[Any]) -> Any:
    """Return the Kronecker product of `codings`, with the first varying fastest."""
    return functools.reduce(lambda a, b: sparse.kron(b, a, "coo"), map(sparse.coo_array, codings))


def _multiply_columns(variables: Sequence[Column], product: Product) -> Array:
    result, *others = (
        values[column] if (values := variables[index].values).ndim > 1 else values
        for index, column in product
    )
    for other in others:
        result = np.multiply(result, other, dtype=np.float64)
    return np.ascontiguousarray(result, None if result.dtype in NUMBER_TYPES else np.float64)

"""Sums of design matrix rows by group, and the outer products of those sums."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from bigglm.core.arrays import Array, Floats, Ints, find_indices
from bigglm.core.serialization import Record
from bigglm.design.layout import EncodedColumns
from bigglm.design.matrix import DesignMatrix
from bigglm.design.multi_predictor import MultiPredictorDesign
from bigglm.design.sparse_rows import iterate_sparse_rows
from bigglm.linalg.basis import Basis
lazy from bigglm.kernels.hashing import assign_key_codes
lazy from bigglm.kernels.sparse_rows import add_to_groups

# Sums by group and level of the largest factor give the covariances between its levels. They are
# retained up to this many entries.
MAX_LINKS = 4_000_000
_TILE_VALUES = 200_000


class KeyEncoder:
    """Assigns consecutive codes to 64-bit keys, in order of first occurrence."""

    def __init__(self) -> None:
        self._hash_table, self._keys, self.key_count = (
            np.zeros(0, np.int32),
            np.zeros(0, np.uint64),
            0,
        )

    @property
    def keys(self) -> Array:
        return self._keys[: self.key_count]

    def __call__(self, keys: Array) -> Ints:
        if self.key_count + len(keys) > len(self._keys):
            capacity, previous_keys = 1 << (self.key_count + len(keys)).bit_length(), self.keys
            self._hash_table, self._keys = (
                np.zeros(2 * capacity, np.int32),
                np.empty(capacity, np.uint64),
            )
            assign_key_codes(
                previous_keys,
                self._hash_table,
                self._keys,
                0,
                np.empty(len(previous_keys), np.int64),
            )
        indices = np.empty(len(keys), np.int64)
        self.key_count = assign_key_codes(
            np.array(keys), self._hash_table, self._keys, self.key_count, indices
        )
        return indices


@dataclass(frozen=True)
class SparseEntries(Record):
    """A sparse matrix in coordinate format, without duplicate entries."""

    rows: Ints
    columns: Ints
    values: Floats

    @classmethod
    def concatenate_entries(cls, summands: Sequence[SparseEntries]) -> SparseEntries:
        return cls(
            *(
                np.concatenate([vars(entries)[name] for entries in summands])
                for name in vars(summands[0])
            )
        )

    @classmethod
    def from_parts(cls, summands: Sequence[SparseEntries], shape: tuple[int, int]) -> SparseEntries:
        """Return the sum of `summands`."""
        total = cls.concatenate_entries(summands).to_sparse(shape).tocoo()
        return cls(total.row.astype(np.int32), total.col.astype(np.int32), total.data)

    def to_sparse(self, shape: tuple[int, int]) -> Any:
        return sparse.csr_array((self.values, (self.rows, self.columns)), shape)


NO_ENTRIES = SparseEntries(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0))


@dataclass(frozen=True)
class OuterProducts(Record):
    """The sum of ``outer(s, s)`` over group sums s, partitioned like an `Information`."""

    group_count: int
    diagonal: Floats
    border: Floats
    core: Floats
    # The product of the eliminated block, which is never formed, with `GroupSummer.probe`.
    probed: Floats
    # Sums by group and level of the largest factor, or None above MAX_LINKS entries.
    links: SparseEntries | None

    def __add__(self, other: OuterProducts) -> OuterProducts:
        links, (left, right) = None, (self.links, other.links)
        if left and right and len(left.values) + len(right.values) <= MAX_LINKS:
            links = SparseEntries.concatenate_entries(
                [left, replace(right, rows=right.rows + self.group_count)]
            )
        summands = (vars(self)[name] + vars(other)[name] for name in OUTER_PRODUCT_FIELDS)
        diagonal, border, core, probed = summands
        return OuterProducts(
            self.group_count + other.group_count, diagonal, border, core, probed, links
        )


OUTER_PRODUCT_FIELDS = ("diagonal", "border", "core", "probed")


@dataclass(frozen=True)
class GroupSummer:
    """Computes group sums: dense columns in a row of `table`, eliminated columns as sparse."""

    matrix: DesignMatrix
    eliminated_indices: Ints
    dense_indices: Ints
    # Per linear predictor: the sparse map from dense to expanded coefficients.
    expansion_matrices: Sequence[Any]
    basis: Basis
    probe: Floats

    # The sign of the eliminated coefficients in each linear predictor: 1, -1 or 0.
    signs: Floats

    @classmethod
    def from_predictors(
        cls, predictors_design: MultiPredictorDesign, basis: Basis, root: Floats
    ) -> GroupSummer:
        """`root` is the low-rank factor of the covariance that will multiply the sums."""
        layout, (eliminated_indices, dense_indices) = (
            predictors_design.matrix.layout,
            predictors_design.index_partition,
        )
        expansion_matrices = [
            sparse.csr_array(layout.expansion_matrix @ predictor_map[:, dense_indices])
            for predictor_map in predictors_design.maps
        ]
        signs = np.array(
            [
                predictor_map[:, eliminated_indices[:1]].sum()
                for predictor_map in predictors_design.maps
            ]
        )
        probe = basis.from_original(root)[eliminated_indices]
        return cls(
            predictors_design.matrix,
            eliminated_indices,
            dense_indices,
            expansion_matrices,
            basis,
            probe,
            signs,
        )

    def add_rows(
        self, columns: EncodedColumns, groups: Ints, weights: Sequence[Floats], table: Floats
    ) -> SparseEntries:
        """Add to `table` and return the sums by level. `weights` has one array per predictor."""
        for tile in iterate_sparse_rows(self.matrix, columns, len(groups)):
            for expansion_matrix, row_weights in zip(self.expansion_matrices, weights, strict=True):
                csr_arrays = (
                    expansion_matrix.indptr.astype(np.int64),
                    expansion_matrix.indices.astype(np.int64),
                    expansion_matrix.data,
                )
                tile_arrays = groups[tile.rows], np.ascontiguousarray(row_weights[tile.rows])
                add_to_groups(tile.cells, tile.values, tile.dense, csr_arrays, *tile_arrays, table)
        if not len(self.eliminated_indices):
            return NO_ENTRIES
        levels = self.matrix.cell_to_eliminated_index[columns.codes[0]]
        has_column = levels >= 0
        shape = len(table), len(self.eliminated_indices)
        return SparseEntries.from_parts(
            [
                SparseEntries(
                    groups[has_column], levels[has_column], (self.signs @ weights)[has_column]
                )
            ],
            shape,
        )

    def compute_outer_products(self, table: Floats, links: SparseEntries) -> OuterProducts:
        """Return the outer products of the group sums. Overwrites `table`."""
        levels = links.to_sparse((len(table), len(self.eliminated_indices)))
        if len(self.basis.replaced_indices):
            combinations = self.basis.combinations
            residuals = (
                table @ combinations[self.dense_indices]
                + levels @ combinations[self.eliminated_indices]
            )
            table[:, find_indices(self.dense_indices, self.basis.replaced_indices)] = residuals
        diagonal = np.bincount(links.columns, links.values**2, len(self.eliminated_indices)).astype(
            float
        )
        border, probed = levels.T @ table, levels.T @ (levels @ self.probe)
        retained_links = links if len(links.values) <= MAX_LINKS else None
        return OuterProducts(len(table), diagonal, border, table.T @ table, probed, retained_links)

    def create_empty_products(self) -> OuterProducts:
        return self.compute_outer_products(np.zeros((0, len(self.dense_indices))), NO_ENTRIES)

    def sum_sorted_groups(
        self, columns: EncodedColumns, groups: Ints, weights: Sequence[Floats]
    ) -> OuterProducts:
        """Return the outer products, for sorted `groups` numbered from zero."""
        total = self.create_empty_products()
        for rows, group_count in self._iterate_group_slices(groups):
            table, local_groups = (
                np.zeros((group_count, len(self.dense_indices))),
                groups[rows] - groups[rows.start],
            )
            total += self.compute_outer_products(
                table,
                self.add_rows(
                    columns.take(rows),
                    local_groups,
                    [row_weights[rows] for row_weights in weights],
                    table,
                ),
            )
        return total

    def _iterate_group_slices(self, groups: Ints) -> Iterator[tuple[slice, int]]:
        """Yield row slices that contain complete groups, each with its group count."""
        step = max(
            _TILE_VALUES // max(len(self.dense_indices), 1), len(self.eliminated_indices), 256
        )
        first_groups = np.append(np.arange(0, groups[-1] + 1, step), groups[-1] + 1)
        row_bounds = np.searchsorted(groups, first_groups).tolist()
        for start, stop, group_count in zip(
            row_bounds, row_bounds[1:], np.diff(first_groups).tolist(), strict=False
        ):
            yield slice(start, stop), group_count


@dataclass(frozen=True)
class GroupTable(Record):
    """Partial sums of groups that may receive more rows."""

    keys: Array
    sums: Floats
    links: SparseEntries


class GroupTableBuilder:
    """Accumulates a `GroupTable`."""

    def __init__(self, summer: GroupSummer) -> None:
        self._summer, self._key_encoder = summer, KeyEncoder()
        self._sums, self._links = np.zeros((0, len(summer.dense_indices))), NO_ENTRIES

    def add_rows(self, columns: EncodedColumns, keys: Array, weights: Sequence[Floats]) -> None:
        groups = self._register_keys(keys)
        self._add_links(self._summer.add_rows(columns, groups, weights, self._sums))

    def add_table(self, table: GroupTable) -> None:
        groups = self._register_keys(table.keys)
        self._sums[groups] += table.sums
        self._add_links(replace(table.links, rows=groups[table.links.rows]))

    def get_table(self) -> GroupTable:
        return GroupTable(self._key_encoder.keys.copy(), self._sums, self._links)

    def _register_keys(self, keys: Array) -> Ints:
        groups = self._key_encoder(keys)
        if new_group_count := self._key_encoder.key_count - len(self._sums):
            self._sums = np.pad(self._sums, ((0, new_group_count), (0, 0)))
        return groups

    def _add_links(self, links: SparseEntries) -> None:
        if len(links.values):
            shape = len(self._sums), len(self._summer.eliminated_indices)
            self._links = SparseEntries.from_parts([self._links, links], shape)


def number_runs(keys: Array) -> Ints:
    """Return the zero-based index of each key's run of equal keys."""
    return np.cumsum(np.append(False, keys[1:] != keys[:-1]))

"""Columns as NumPy arrays, and batches of columns that record the origin of each row."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigglm.core.arrays import Array, Ints, Mask
from bigglm.core.serialization import Record

ValueType = Literal["number", "boolean", "factor", "date", "timestamp"]

SECONDS_PER_DAY = 86_400
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


@dataclass(frozen=True, slots=True)
class Column(Record):
    """A column of values with shape (rows,), () for a constant, or (columns, rows) for a basis.

    A factor's values index its `levels`. Dates are days and timestamps seconds since 1970-01-01.
    """

    value_type: ValueType
    values: Array
    missing: Mask | None = None
    # Rows where a function is undefined. Numeric columns use NaN instead.
    undefined: Mask | None = None
    levels: Any = None
    # Whether the user chose the order of the levels; otherwise it is by first appearance.
    has_declared_order: bool = False
    is_known_finite: bool = False
    zone: str | None = None
    # Whether the data lists the levels without marking them as ordered.
    is_nominal: bool = False

    @property
    def nbytes(self) -> int:
        arrays = (self.values, self.missing, self.levels)
        return sum(array.nbytes for array in arrays if array is not None)

    def take(self, indices: Ints) -> Column:
        missing, undefined = (
            mask if mask is None else mask[indices] for mask in (self.missing, self.undefined)
        )
        values = self.values.take(indices, axis=-1)
        return replace(self, values=values, missing=missing, undefined=undefined)

    def broadcast_constant(self, row_count: int) -> Column:
        """Repeat a constant for every row. Other columns are returned unchanged."""
        if self.values.ndim:
            return self
        missing, undefined = (
            mask if mask is None else np.full(row_count, mask)
            for mask in (self.missing, self.undefined)
        )
        values = np.full(row_count, self.values)
        return replace(self, values=values, missing=missing, undefined=undefined)

    def find_invalid_rows(self) -> Mask | None:
        """Return the mask of rows that are neither missing nor finite, or None for no rows."""
        if self.values.dtype.kind != "f":
            return self.undefined
        if self.is_known_finite or is_all_finite(self.values):
            return None
        is_invalid: Mask = ~np.isfinite(np.atleast_2d(self.values)).all(axis=0)
        return is_invalid if self.missing is None else is_invalid & ~self.missing

    def format_value(self, row_index: int) -> str:
        value = self.values[row_index]
        return repr(self.levels[value].as_py()) if self.value_type == "factor" else f"{value:.15g}"


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of the data, or the subset of them that passes a filter."""

    columns: Mapping[str, Column]
    row_count: int
    # (file, row count) for each run of rows as read, before filtering.
    origins: tuple[tuple[str, int], ...]
    # The index of each row before filtering; None if no rows were removed.
    positions: Ints | None = None
    # Arrow columns that are copied to the output without decoding.
    passthrough: Mapping[str, Any] = field(default_factory=dict)
    # For each run in `origins`, the index of its first row in its file.
    origin_starts: tuple[int, ...] = (0,)

    @property
    def nbytes(self) -> int:
        size = sum(column.nbytes for column in (*self.columns.values(), *self.passthrough.values()))
        return size if self.positions is None else size + self.positions.nbytes

    @property
    def read_row_count(self) -> int:
        return sum(row_count for _, row_count in self.origins)

    def take(self, indices: Ints) -> Batch:
        columns = {name: column.take(indices) for name, column in self.columns.items()}
        positions = indices.astype(np.int32) if self.positions is None else self.positions[indices]
        passthrough = {name: column.take(indices) for name, column in self.passthrough.items()}
        return Batch(
            columns, len(indices), self.origins, positions, passthrough, self.origin_starts
        )

    def get_source_file(self, row_index: int) -> str:
        return self.locate_row(row_index)[0]

    def locate_row(self, row_index: int) -> tuple[str, int]:
        """Return the source file of a row, and the row's zero-based index in that file."""
        position = row_index if self.positions is None else self.positions[row_index]
        run_stops = np.cumsum([row_count for _, row_count in self.origins])
        run_index = np.searchsorted(run_stops, position, side="right")
        file, row_count = self.origins[run_index]
        return file, int(
            self.origin_starts[run_index] + position - (run_stops[run_index] - row_count)
        )


def is_all_finite(values: Array) -> bool:
    # A dot product is the fastest scan. It can overflow, so a non-finite result is rechecked.
    flat = values.reshape(-1)
    with np.errstate(all="ignore"):
        return math.isfinite(flat.dot(flat)) or bool(np.isfinite(flat).all())


def union_masks(*masks: Mask | None) -> Mask | None:
    """Return the union of `masks`, where None represents a mask with no true entries."""
    union = None
    for mask in masks:
        if mask is not None:
            union = mask if union is None else union | mask
    return union


def select_code_dtype(level_count: int) -> type[np.unsignedinteger[Any]]:
    return np.uint8 if level_count <= 2**8 else np.uint16 if level_count <= 2**16 else np.uint32


def from_arrow(chunks: pa.ChunkedArray) -> Column:
    """Convert an Arrow column, without copying where possible. Text must be dictionary-encoded."""
    array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    dtype = array.type
    if pa.types.is_dictionary(dtype):
        return _decode_factor(array)
    missing = get_null_mask(array)
    if pa.types.is_boolean(dtype):
        return Column("boolean", array.fill_null(False).to_numpy(zero_copy_only=False), missing)
    if pa.types.is_date(dtype):
        return Column("date", _view_values(array, np.int32, missing), missing)
    if pa.types.is_timestamp(dtype):
        seconds = _view_values(array, np.int64, missing) / TICKS_PER_SECOND[dtype.unit]
        return Column("timestamp", seconds, missing, is_known_finite=True, zone=dtype.tz)
    values = _view_values(array, dtype.to_pandas_dtype(), missing)
    if pa.types.is_integer(dtype) or is_all_finite(values):
        return Column("number", values, missing, is_known_finite=True)
    return Column("number", values, union_masks(missing, np.isnan(values)))


def get_null_mask(array: pa.Array) -> Mask | None:
    if not array.null_count:
        return None
    return np.asarray(array.is_null().to_numpy(zero_copy_only=False))


def _view_values(array: pa.Array, dtype: Any, missing: Mask | None) -> Array:
    if not len(array):
        return np.empty(0, dtype)
    values = np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]
    # Arrow leaves the bytes under a null unspecified.
    return values if missing is None else np.where(missing, dtype(0), values)


def _decode_factor(array: pa.DictionaryArray) -> Column:
    levels, indices = array.dictionary, array.indices
    missing = get_null_mask(indices)
    codes = _view_values(indices, indices.type.to_pandas_dtype(), missing)
    if not len(levels):
        levels = pa.nulls(1, levels.type)
    if (normalized := normalize_text(levels)) is not levels:
        encoded = normalized.dictionary_encode("encode")
        levels, codes = encoded.dictionary, encoded.indices.to_numpy()[codes]
    if levels.null_count:
        missing = union_masks(missing, np.asarray(pc.is_null(levels))[codes])
    return Column("factor", codes.astype(select_code_dtype(len(levels))), missing, levels=levels)


def normalize_text(values: pa.Array) -> pa.Array:
    """Return text in Unicode normal form NFC, or `values` itself if that changes nothing."""
    if not pa.types.is_string(values.type):
        return values
    # Code points below U+0300, whose UTF-8 bytes are below 0xCC, are always normalized.
    if np.frombuffer(values.buffers()[2] or b"", np.uint8).max(initial=0) < 0xCC:
        return values
    normalized = pc.utf8_normalize(values, "NFC")
    return values if normalized.equals(values) else normalized


def shorten_floats(values: pa.Array) -> pa.Array:
    """Return float64 `values` with each widened float32 as the decimal it was stored from.

    The float32 nearest to 0.2 widens to 0.20000000298023224, and becomes 0.2 here.
    """
    if not pa.types.is_floating(values.type):
        return values
    values = values.cast(pa.float64())
    narrowed = values.cast(pa.float32(), safe=False)
    is_widened = pc.and_(pc.equal(narrowed, values), pc.not_equal(pc.floor(values), values))
    if not is_widened.true_count:
        return values
    # A value such as 100000.125 is exact in both types, and is not an artifact of widening.
    decimals = narrowed.cast(pa.string())
    extra_digits = pc.subtract(pc.utf8_length(values.cast(pa.string())), pc.utf8_length(decimals))
    is_widened = pc.and_(is_widened, pc.greater(extra_digits, 3))
    return pc.if_else(is_widened, decimals.cast(pa.float64()), values)

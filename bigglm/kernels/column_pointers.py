"""Columns of any dtype, read through a table of (address, dtype index) rows.

This avoids copying columns, and lets each kernel be compiled for one signature.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from bigglm.core.arrays import Array, Floats, Ints
from bigglm.kernels.compiler import (
    add_four_values,
    cast_to_pointer,
    compile_kernel,
    compile_strict_kernel,
)

NUMBER_TYPES = tuple(map(np.dtype, ("f8", "f4", "i4", "i2", "i1")))
_CODE_TYPES = tuple(map(np.dtype, ("u1", "u2", "u4")))
_TYPE_INDEX = {dtype: i for dtypes in (NUMBER_TYPES, _CODE_TYPES) for i, dtype in enumerate(dtypes)}

# The rows processed by all dense products at a time, sized for the L1 or L2 cache.
CACHE_BLOCK_ROWS = 512
_view_array: Any = numba.carray


def build_pointer_table(columns: Sequence[Array | None]) -> Ints:
    """Return the (address, dtype index) table of `columns`. The caller keeps the arrays alive."""
    assert all(column is None or column.flags.c_contiguous for column in columns)
    entries = [
        (0, 0) if column is None else (column.ctypes.data, _TYPE_INDEX[column.dtype])
        for column in columns
    ]
    return np.array(entries, np.int64).reshape(-1, 2)


@compile_strict_kernel
def _subtract_centre(source: Array, centre: float, out: Floats) -> None:
    for i in range(len(out)):
        out[i] = source[i] - centre


@compile_kernel
def read_numbers(column: Ints, start: int, centre: float, out: Floats) -> None:
    address, dtype_index, row_count = column[0], column[1], len(out)
    if dtype_index == 0:
        _subtract_centre(
            _view_array(cast_to_pointer(address + 8 * start), row_count, np.float64), centre, out
        )
    elif dtype_index == 1:
        _subtract_centre(
            _view_array(cast_to_pointer(address + 4 * start), row_count, np.float32), centre, out
        )
    elif dtype_index == 2:
        _subtract_centre(
            _view_array(cast_to_pointer(address + 4 * start), row_count, np.int32), centre, out
        )
    elif dtype_index == 3:
        _subtract_centre(
            _view_array(cast_to_pointer(address + 2 * start), row_count, np.int16), centre, out
        )
    else:
        _subtract_centre(
            _view_array(cast_to_pointer(address + start), row_count, np.int8), centre, out
        )


@compile_kernel
def _widen_codes(source: Array, out: Ints) -> None:
    for i in range(len(out)):
        out[i] = source[i]


@compile_kernel
def read_codes(column: Ints, start: int, out: Ints) -> None:
    address, dtype_index, row_count = column[0], column[1], len(out)
    if dtype_index == 0:
        _widen_codes(_view_array(cast_to_pointer(address + start), row_count, np.uint8), out)
    elif dtype_index == 1:
        _widen_codes(_view_array(cast_to_pointer(address + 2 * start), row_count, np.uint16), out)
    else:
        _widen_codes(_view_array(cast_to_pointer(address + 4 * start), row_count, np.uint32), out)


@compile_kernel
def add_recoded(column: Ints, table: Ints, out: Ints) -> None:
    """out += table[codes]."""
    buffer = np.empty(CACHE_BLOCK_ROWS, np.uint32)
    for block_start in range(0, len(out), CACHE_BLOCK_ROWS):
        block = out[block_start : block_start + CACHE_BLOCK_ROWS]
        read_codes(column, block_start, buffer[: len(block)])
        for i in range(len(block)):
            block[i] += table[buffer[i]]


@compile_kernel
def accumulate_level_sums(
    codes: Ints, starts: Ints, values: Ints, row_count: int, sums: Floats
) -> None:
    """For each factor, add each row's four `values` to sums[start + code]. Address 0 means ones."""
    cells, buffer, by_row = (
        np.empty(CACHE_BLOCK_ROWS, np.uint32),
        np.empty(CACHE_BLOCK_ROWS),
        np.ones((CACHE_BLOCK_ROWS, 4)),
    )
    for block_start in range(0, row_count, CACHE_BLOCK_ROWS):
        block_size = min(CACHE_BLOCK_ROWS, row_count - block_start)
        for j in range(4):
            if values[j, 0]:
                source = view_as_floats(values[j], block_start, buffer[:block_size])
                for i in range(block_size):
                    by_row[i, j] = source[i]
        for factor_index in range(len(codes)):
            read_codes(codes[factor_index], block_start, cells[:block_size])
            table = sums[starts[factor_index] :]
            for i in range(block_size):
                add_four_values(table, 4 * cells[i], by_row, 4 * i)


@compile_kernel
def view_as_floats(column: Ints, start: int, buffer: Floats) -> Floats:
    """Return a view of a float64 column, or convert any other dtype into `buffer`."""
    if column[1] == 0:
        return _view_array(cast_to_pointer(column[0] + 8 * start), len(buffer), np.float64)  # type: ignore[no-any-return]
    read_numbers(column, start, 0.0, buffer)
    return buffer

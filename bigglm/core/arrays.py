"""Array type aliases and index helpers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Array = NDArray[Any]

# Above this exponent, exp() overflows float64 once it is squared or weighted.
MAX_EXPONENT = 300.0


def find_indices(values: Array, targets: Array) -> Ints:
    """Return indices such that ``values[indices] == targets``.

    `values` may be in any order. Each target must occur in it; this is not checked.
    """
    order = np.argsort(values)
    return order[np.searchsorted(values, targets, sorter=order)]


def iterate_row_slices(row_count: int, column_count: int) -> list[slice]:
    """Split the rows into slices that fit the CPU cache but are large enough for BLAS."""
    step = max(100_000 // max(column_count, 1), 1024)
    return [slice(start, start + step) for start in range(0, row_count, step)]

"""Sums by level, and by bins of numbers that share their leading bits."""

import numpy as np

from bigglm.core.arrays import Floats, Ints
from bigglm.kernels.compiler import compile_inline, compile_strict_kernel

_MAX_INT64 = np.iinfo(np.int64).max
# Fibonacci hashing: 2**64 over the golden ratio.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@compile_inline
def _compute_sort_key(value: float) -> int:
    """Return an integer with the same sort order as `value`, with NaN last."""
    bits = np.float64(value + 0.0).view(np.int64)  # -0.0 joins 0.0
    return _MAX_INT64 if value != value else bits ^ ((bits >> 63) & _MAX_INT64)  # type: ignore[return-value]


@compile_strict_kernel
def compute_sort_keys(values: Floats) -> Ints:
    keys = np.empty(len(values), np.int64)
    for i in range(len(values)):
        keys[i] = _compute_sort_key(values[i])
    return keys


@compile_inline
def _find_slot(key: int, keys: Ints, bins: Ints) -> int:
    """Return the slot of `key` in an open-addressing hash table, or the empty slot for it."""
    mask = len(bins) - 1
    slot = np.int64((np.uint64(key) * _HASH_MULTIPLIER) >> np.uint64(40)) & mask
    while bins[slot] >= 0 and keys[bins[slot]] != key:
        slot = (slot + 1) & mask
    return slot  # type: ignore[return-value]


@compile_strict_kernel
def add_to_bins(
    values: Floats, summands: Floats, shift: int, table: Floats, bin_count: int
) -> tuple[int, int]:
    """Add rows until `table`, whose length is a power of two, has no capacity for another bin.

    A bin holds its minimum, its maximum, and the sums of its rows' `summands`. Returns the number
    of rows added and the number of bins in use.
    """
    keys, bins = np.empty(len(table), np.int64), np.full(4 * len(table), -1, np.int32)
    for bin_index in range(bin_count):
        keys[bin_index] = _compute_sort_key(table[bin_index, 0]) >> shift
        bins[_find_slot(keys[bin_index], keys, bins)] = bin_index
    for i in range(len(values)):
        value = values[i]
        key = _compute_sort_key(value) >> shift
        slot = _find_slot(key, keys, bins)
        if bins[slot] < 0:
            if bin_count == len(table):
                return i, bin_count
            bins[slot], keys[bin_count] = bin_count, key
            table[bin_count, :2], table[bin_count, 2:] = value, 0.0
            bin_count += 1
        bin_index = bins[slot]
        table[bin_index, 0], table[bin_index, 1] = (
            min(table[bin_index, 0], value),
            max(table[bin_index, 1], value),
        )
        for j in range(summands.shape[1]):
            table[bin_index, j + 2] += summands[i, j]
    return len(values), bin_count


@compile_strict_kernel
def add_level_sums(levels: Ints, summands: Floats, table: Floats) -> None:
    for i in range(len(levels)):
        for j in range(summands.shape[1]):
            table[levels[i], j] += summands[i, j]

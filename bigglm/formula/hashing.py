"""Hashes that depend only on a value, not on its dtype or its file."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from bigglm.core.arrays import Array
from bigglm.core.columns import Column
from bigglm.formula.operators import is_text, to_exact_numbers


def mix_bits(keys: Array, seed: int = 0) -> Array:
    """Apply the SplitMix64 finalizer, which is a bijection on uint64."""
    result: Array = keys + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        result ^= result >> np.uint64(shift)
        result *= np.uint64(multiplier)
    return result


def compute_number_bits(x: Column) -> Array:
    values = to_exact_numbers(x)
    if values.dtype.kind != "f":
        return values.astype(np.uint64)
    values = values.astype(np.float64)
    with np.errstate(all="ignore"):
        is_integer = (values == np.floor(values)) & (np.abs(values) < 2.0**63)
        return np.where(is_integer, values.astype(np.int64), values.view(np.int64)).view(np.uint64)


def hash_column(x: Column) -> Array:
    """Return a uint64 hash of each row; missing values hash to 0."""
    from bigglm.kernels.hashing import hash_texts

    if is_text(x):
        texts = x.levels.fill_null("").cast(pa.large_string())
        _, offsets, data = (np.frombuffer(buffer or b"", np.uint8) for buffer in texts.buffers())
        hashes = np.empty(len(texts), np.uint64)
        hash_texts(data, offsets.view(np.int64)[texts.offset :], hashes)
        keys = mix_bits(hashes)[x.values]
    else:
        keys = mix_bits(compute_number_bits(x))
    return keys if x.missing is None else np.where(x.missing, np.uint64(0), keys)


def combine_hashes(keys: Iterable[Array], row_count: int) -> Array:
    """Combine the hashes of several columns into one uint64 per row."""
    combined: Array = np.zeros(row_count, np.uint64)
    for column_keys in keys:
        combined = mix_bits(combined) ^ column_keys
    return combined

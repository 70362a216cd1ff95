"""64-bit hashes of text, and a hash table that encodes keys in order of first occurrence."""

import numpy as np

from bigglm.core.arrays import Array, Ints
from bigglm.kernels.compiler import compile_kernel


@compile_kernel
def hash_texts(data: Array, offsets: Ints, out: Array) -> None:
    for i in range(len(out)):
        key = np.uint64(0x9E3779B97F4A7C15)
        for byte_index in range(offsets[i], offsets[i + 1]):
            key = (key ^ np.uint64(data[byte_index] + 1)) * np.uint64(0xBF58476D1CE4E5B9)
            key ^= key >> np.uint64(29)
        out[i] = key


@compile_kernel
def assign_key_codes(
    keys: Array, slots: Ints, unique_keys: Array, key_count: int, out: Ints
) -> int:
    """Set `out` to each key's index in `unique_keys`, appending new keys; return the new count.

    `unique_keys` must have capacity for the new keys. `slots` has a power-of-two length and holds
    indices plus one. Keys must be uniformly hashed.
    """
    mask = len(slots) - 1
    for i in range(len(keys)):
        slot = np.int64(keys[i] >> np.uint64(1)) & mask
        while slots[slot] and unique_keys[slots[slot] - 1] != keys[i]:
            slot = (slot + 1) & mask
        if not slots[slot]:
            unique_keys[key_count] = keys[i]
            key_count += 1
            slots[slot] = key_count
        out[i] = slots[slot] - 1
    return key_count

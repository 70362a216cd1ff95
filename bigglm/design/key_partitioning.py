"""Shuffle that collects the rows with the same key from all work units."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bigglm.core.arrays import Array, Ints, iterate_row_slices
from bigglm.core.buffers import allocate_pooled
from bigglm.design.blocks import OPTIONAL_FIELDS, Block
from bigglm.design.layout import EncodedColumns
from bigglm.execution.reduction import Stage

PieceReader = Callable[[], Iterator[Array]]

# Bytes sorted at a time, both when splitting and in each bucket.
_RUN_BYTES = 24_000_000
_MIN_BUCKET_ROWS, _TARGET_BUCKET_COUNT = 50_000, 16
# A key with this many rows in one piece could overflow its bucket.
_LARGE_GROUP_ROWS = 1024


def choose_bucket_count(row_count: int, sample: Block) -> int:
    """Return a power of two that depends only on the data: it determines the summation order."""
    byte_count = row_count * pack_block(sample, 0).itemsize
    target_count = max(
        byte_count / _RUN_BYTES, min(row_count / _MIN_BUCKET_ROWS, _TARGET_BUCKET_COUNT), 1
    )
    return 1 << math.ceil(math.log2(target_count))


@dataclass(frozen=True)
class KeyPartitioning:
    """Shuffle plan in which each bucket becomes one block, sorted by key and then by time."""

    stages: Sequence[Stage]
    bucket_count: int
    grouping_index: int = 0
    releases_source: bool = True
    # Yield very large groups first, piece by piece, in blocks without `has_complete_groups`.
    streams_large_groups: bool = False

    def split_items(self, items: Iterator[Block]) -> Iterator[tuple[Array, Ints]]:
        for run in coalesce_records(pack_block(block, self.grouping_index) for block in items):
            # NumPy's stable sort is a radix sort for integers of at most 16 bits.
            index_type = np.uint16 if self.bucket_count <= 2**16 else np.uint32
            buckets: Array = self.assign_buckets(run["key"]).astype(index_type)
            counts = np.bincount(buckets, minlength=self.bucket_count)
            yield _take_records(run, buckets.argsort(kind="stable")), np.append(0, counts.cumsum())

    def assign_buckets(self, keys: Array) -> Array:
        return (keys >> np.uint64(40)) % np.uint64(self.bucket_count)

    def join_pieces(self, pieces: PieceReader) -> Iterator[Block]:
        large_keys, remaining_pieces = np.empty(0, np.uint64), []
        for piece in pieces() if self.streams_large_groups else ():
            if len(piece) >= _LARGE_GROUP_ROWS:
                keys = np.sort(piece["key"])
                large_keys = np.union1d(
                    large_keys,
                    keys[_LARGE_GROUP_ROWS:][keys[_LARGE_GROUP_ROWS:] == keys[:-_LARGE_GROUP_ROWS]],
                )
        for piece in pieces():
            if len(large_keys) and (is_large := np.isin(piece["key"], large_keys)).any():
                yield unpack_block(piece[is_large])
                piece = piece[~is_large]
            remaining_pieces.append(piece)
        if sum(map(len, remaining_pieces)):
            records = _concatenate_records(remaining_pieces)
            remaining_pieces.clear()
            order = np.ascontiguousarray(records["key"]).argsort()
            if "time" in (records.dtype.names or ()):
                order = np.lexsort((records["time"], records["key"]))
            yield replace(unpack_block(_take_records(records, order)), has_complete_groups=True)


def coalesce_records(arrays: Iterator[Array]) -> Iterator[Array]:
    pending, byte_count = [], 0
    for array in filter(len, arrays):
        pending.append(array)
        byte_count += array.nbytes
        if byte_count >= _RUN_BYTES:
            run, pending, byte_count = _concatenate_records(pending), [], 0
            yield run
    if pending:
        yield _concatenate_records(pending)


def _concatenate_records(arrays: Sequence[Array]) -> Array:
    """Concatenate as bytes if the dtypes agree; NumPy would copy one field at a time."""
    if any(array.dtype != arrays[0].dtype for array in arrays):
        return np.concatenate(arrays)
    combined = allocate_pooled(sum(map(len, arrays)), arrays[0].dtype)
    np.concatenate([array.view(np.uint8) for array in arrays], out=combined.view(np.uint8))
    return combined


def _take_records(records: Array, order: Ints) -> Array:
    return records.take(order, out=allocate_pooled(len(order), records.dtype), mode="clip")


def pack_block(block: Block, grouping_index: int) -> Array:
    """Return a structured array with one record per row, so that moving a row is one copy."""
    fields = {"key": block.keys[grouping_index], "y": block.y}
    fields |= {
        name: array for name in OPTIONAL_FIELDS if (array := getattr(block, name)) is not None
    }
    fields |= {f"n{index}": array for index, array in enumerate(block.columns.numbers)}
    fields |= {f"c{index}": array for index, array in enumerate(block.columns.codes)}
    records = allocate_pooled(len(block.y), [(name, array.dtype) for name, array in fields.items()])
    for rows in iterate_row_slices(len(records), records.itemsize // 8):
        for name, array in fields.items():
            records[name][rows] = array[rows]
    return records


def unpack_block(records: Array) -> Block:
    arrays = {
        name: allocate_pooled(len(records), records.dtype[name])
        for name in records.dtype.names or ()
    }
    for rows in iterate_row_slices(len(records), records.itemsize // 8):
        for name, array in arrays.items():
            array[rows] = records[name][rows]
    numbers, codes = (
        tuple(array for name, array in arrays.items() if name[0] == prefix) for prefix in "nc"
    )
    weight, offset, frequency, time = map(arrays.get, OPTIONAL_FIELDS)
    return Block(
        arrays["y"],
        weight,
        offset,
        EncodedColumns(numbers, codes),
        frequency,
        (arrays["key"],),
        time,
    )

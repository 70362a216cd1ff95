"""Shuffling: each unit sorts its rows by bucket, and then each bucket joins its pieces."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from bigglm.core.arrays import Array, Ints
from bigglm.execution.cache import CacheEntry
from bigglm.execution.memory import MEMORY_TRACKER, MemoryBudget, SpilledItem, SpillFile
from bigglm.execution.reduction import ShufflePlan


class ShuffleBlock:
    """Records sorted by bucket, in memory or in a spill file."""

    def __init__(self, records: Array, starts: Ints, budget: MemoryBudget | None) -> None:
        self._dtype, self._starts, self._budget = records.dtype, starts, budget
        # Half of the budget is left for the buckets, which are joined while the blocks exist.
        is_within_budget = budget is not None and MEMORY_TRACKER.reserve_bytes(
            records.nbytes, budget.limit // 2
        )
        self.nbytes = records.nbytes * is_within_budget
        self._records = (
            records if is_within_budget else SpillFile.append([records.view(np.uint8).data])
        )

    def read_bucket(self, bucket_index: int) -> Array:
        return self._read_records(*self._starts[bucket_index : bucket_index + 2].tolist())

    def _read_records(self, start: int, stop: int) -> Array:
        if not isinstance(self._records, SpilledItem):
            return self._records[start:stop]
        record_size, file = self._dtype.itemsize, self._records.file
        content = file.read_bytes(
            self._records.start + start * record_size, (stop - start) * record_size
        )
        return np.frombuffer(content, self._dtype)

    def __sizeof__(self) -> int:
        return self.nbytes

    def __del__(self) -> None:
        MEMORY_TRACKER.release_bytes(self.nbytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return ShuffleBlock, (
            self._read_records(0, int(self._starts[-1])),
            self._starts,
            self._budget,
        )


def split_into_blocks(entry: CacheEntry, shuffle_plan: ShufflePlan) -> list[ShuffleBlock]:
    with entry.lock:
        runs = shuffle_plan.split_items(entry.iterate_items(shuffle_plan.stages))
        blocks = [ShuffleBlock(records, starts, entry.budget) for records, starts in runs]
        if shuffle_plan.releases_source and entry.unit is not None:
            entry.clear()
            pa.default_memory_pool().release_unused()
    return blocks


@dataclass(frozen=True)
class Bucket:
    """A work unit whose items are joined from one piece of each shuffle block."""

    shuffle_plan: ShufflePlan
    pieces: Callable[[], Iterator[Array]]
    row_count: int = 0
    is_expensive_to_reread: bool = True

    @classmethod
    def from_blocks(
        cls, shuffle_plan: ShufflePlan, blocks: Sequence[ShuffleBlock], index: int
    ) -> Bucket:
        return cls(shuffle_plan, lambda: (block.read_bucket(index) for block in blocks))

    def iterate_batches(self) -> Iterator[Any]:
        return self.shuffle_plan.join_pieces(self.pieces)

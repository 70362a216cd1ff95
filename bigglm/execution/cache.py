"""Per-unit cache: between passes, items stay in memory, are spilled to disk or are reread."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bigglm.core.columns import Batch
from bigglm.execution.memory import MEMORY_TRACKER, MemoryBudget, SpilledItem, SpillFile
from bigglm.execution.reduction import Reduction, Stage, UnitContext
from bigglm.io.partitions import ScanPlan, WorkUnit

# Decoders round up their buffer sizes, so allocated memory exceeds `nbytes` by this factor.
_ALLOCATION_OVERHEAD = 1.25


@dataclass(frozen=True)
class _CachedItem:
    stage_count: int  # number of stages already applied to the item
    value: Any
    reserved_bytes: int

    def load_item(self) -> Any:
        return (
            self.value.file.read(self.value) if isinstance(self.value, SpilledItem) else self.value
        )


class CacheEntry:
    """The cache of one work unit. It affects speed only: the items are always the same.

    If `budget` is None, nothing is cached, in memory or on disk.
    """

    def __init__(
        self, unit: WorkUnit | None, context: UnitContext, budget: MemoryBudget | None
    ) -> None:
        self.unit, self.context, self.budget = unit, context, budget
        self.is_expensive_to_reread = unit is None or unit.is_expensive_to_reread
        self._items: list[_CachedItem] = []
        self._is_complete = False
        self._is_caching = budget is not None and (
            self.is_expensive_to_reread or budget.should_cache
        )
        # Dask cannot stop a cancelled task, which may still run when the next task starts.
        self.lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(cached.reserved_bytes for cached in self._items)

    def run_reduction[T](self, reduction: Reduction[T], thread_count: int = 1) -> T:
        with self.lock:
            return reduction.map_unit(
                self.iterate_items(reduction.stages),
                replace(self.context, thread_count=thread_count),
            )

    def iterate_items(self, stages: Sequence[Stage] = ()) -> Iterator[Any]:
        return self._iterate_cached(stages) if self._is_complete else self._read_unit(stages)

    def prefetch_rows(self) -> None:
        """Fill the cache before the first pass, and stop early if the budget is exhausted."""
        with self.lock:
            if self._is_caching and not self._is_complete:
                for _ in self._read_unit(()):
                    if not self._is_caching:
                        break

    def _read_unit(self, stages: Sequence[Stage]) -> Iterator[Any]:
        assert self.unit is not None
        self.clear()
        for index, batch in enumerate(self.unit.iterate_batches()):
            item = _apply_stages(batch, stages)
            self._store_item(index, item, len(stages))
            yield item
        self._is_complete = self._is_caching

    def _iterate_cached(self, stages: Sequence[Stage]) -> Iterator[Any]:
        has_replaced_items = False
        for index, cached in enumerate(self._items):
            item = _apply_stages(cached.load_item(), stages[cached.stage_count :])
            if cached.stage_count < len(stages) and not isinstance(cached.value, SpilledItem):
                self._store_item(index, item, len(stages))
                has_replaced_items = True
            yield item
        if has_replaced_items and self.budget:
            self.budget.release_unused_memory()

    def _store_item(self, index: int, item: Any, stage_count: int) -> None:
        """Replace the cached item at `index`, or append if `index` is past the end."""
        if not self._is_caching or self.budget is None:
            return
        target = slice(index, index + 1)
        size, previous_size = (
            int(item.nbytes * _ALLOCATION_OVERHEAD),
            sum(cached.reserved_bytes for cached in self._items[target]),
        )
        if self.budget.reserve_bytes(
            size - previous_size, is_optional=not self.is_expensive_to_reread and not previous_size
        ):
            self._items[target] = [_CachedItem(stage_count, item, size)]
        elif self.is_expensive_to_reread:
            self._items[target] = [_CachedItem(stage_count, SpillFile.write(item), 0)]
            MEMORY_TRACKER.release_bytes(previous_size)
        else:
            self._is_caching = False
            self.clear()

    def clear(self) -> None:
        MEMORY_TRACKER.release_bytes(self.nbytes)
        self._items, self._is_complete = [], False

    __del__ = clear

    def __reduce__(self) -> tuple[Any, ...]:
        # An entry that Dask moves or evicts drops its items, unless it has no unit to reread.
        items = (
            [(cached.load_item(), cached.stage_count) for cached in self._items]
            if self.unit is None
            else None
        )
        return CacheEntry, (self.unit, self.context, self.budget), items

    def __setstate__(self, items: list[tuple[Any, int]]) -> None:
        for index, (item, stage_count) in enumerate(items):
            self._store_item(index, item, stage_count)
        self._is_complete = True


def _apply_stages(item: Any, stages: Sequence[Stage]) -> Any:
    for stage in stages:
        item = stage(item)
    return item


@dataclass(frozen=True)
class _ColumnView:
    """A work unit that selects columns from the batches of another cache entry."""

    parent: CacheEntry
    columns: Sequence[str]
    is_expensive_to_reread: bool = False

    @property
    def row_count(self) -> int:
        return self.parent.context.row_count

    def iterate_batches(self) -> Iterator[Batch]:
        self.parent.prefetch_rows()
        for batch in self.parent.iterate_items():
            yield replace(batch, columns={name: batch.columns[name] for name in self.columns})


def create_view(parent: CacheEntry, columns: Sequence[str]) -> CacheEntry:
    return CacheEntry(_ColumnView(parent, columns), parent.context, parent.budget)


def compute_row_fractions(plan: ScanPlan) -> list[float]:
    """Return each unit's fraction of all rows; equal fractions if the counts are unknown (Dask)."""
    row_counts = [1 if plan.is_deferred else max(unit.row_count, 1) for unit in plan.units]
    total = sum(row_counts)
    return [count / total for count in row_counts]


def create_cache_entry(
    unit: WorkUnit, index: int, row_fraction: float, budget: MemoryBudget | None
) -> CacheEntry:
    return CacheEntry(unit, UnitContext(index, unit.row_count, row_fraction), budget)


def cache_in_memory_unit(
    unit: WorkUnit, index: int, row_fraction: float, budget: MemoryBudget | None
) -> CacheEntry:
    """Cache an in-memory unit and drop the reference to it, so that the budget covers its rows."""
    entry = create_cache_entry(unit, index, row_fraction, budget)
    entry.prefetch_rows()
    entry.unit = None
    return entry

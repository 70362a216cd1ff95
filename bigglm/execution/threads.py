"""Run reductions on threads in this process."""

import collections
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pyarrow as pa
lazy from dask.base import compute
lazy from dask.delayed import delayed

from bigglm.core.control import Control
from bigglm.core.resources import get_memory_limit
from bigglm.execution.cache import (
    CacheEntry,
    cache_in_memory_unit,
    compute_row_fractions,
    create_cache_entry,
    create_view,
)
from bigglm.execution.memory import DEFAULT_MEMORY_FRACTION, MemoryBudget
from bigglm.execution.reduction import Reduction, ShufflePlan, TaskProgressCallback, merge_tree
from bigglm.execution.shuffle import Bucket, split_into_blocks
from bigglm.io.partitions import ScanPlan

# I/O-bound threads for object storage may outnumber the cores.
_IO_THREAD_COUNT = 8


class ThreadExecutor:
    """An `Executor` on threads in this process."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._thread_count = self._first_pass_thread_count = control.thread_count
        self._entries: list[CacheEntry] = []
        self.unit_count = 0

    def map[T](
        self, function: Callable[[Any], T], items: Sequence[Any], is_io_bound: bool
    ) -> list[T]:
        """Use threads only for I/O: they slow down a function that holds the GIL."""
        return list(_map_in_order(function, items, 4 * _IO_THREAD_COUNT if is_io_bound else 1))

    def open(self, plan: ScanPlan, reread_count: int | None) -> None:
        self.unit_count = len(plan.units)
        memory_bytes = self._control.memory_bytes or int(
            DEFAULT_MEMORY_FRACTION * get_memory_limit()
        )
        max_thread_count = max(memory_bytes // plan.working_bytes, 1)
        self._thread_count = min(self._thread_count, max_thread_count)
        io_thread_count = _IO_THREAD_COUNT if plan.is_remote else 0
        self._first_pass_thread_count = min(
            max(self._thread_count, io_thread_count), max_thread_count
        )
        budget = MemoryBudget(
            memory_bytes - self._first_pass_thread_count * plan.working_bytes, reread_count or 0
        )
        unit_arguments = list(
            zip(plan.units, range(len(plan.units)), compute_row_fractions(plan), strict=True)
        )
        if not plan.is_deferred:
            self._entries = [
                create_cache_entry(*arguments, None if reread_count is None else budget)
                for arguments in unit_arguments
            ]
            return

        # Compute one graph for the frame, so that tasks shared by partitions run once.
        loads = [
            delayed(cache_in_memory_unit, pure=False)(*arguments, budget)
            for arguments in unit_arguments
        ]
        self._entries = list(compute(*loads, scheduler="threads", num_workers=self._thread_count))

    def reduce[T](self, reduction: Reduction[T], report: TaskProgressCallback) -> T:
        thread_count, self._first_pass_thread_count = (
            self._first_pass_thread_count,
            self._thread_count,
        )
        threads_per_unit = max(self._control.thread_count // max(len(self._entries), 1), 1)
        partials = _map_in_order(
            lambda entry: entry.run_reduction(reduction, threads_per_unit),
            self._entries,
            thread_count,
        )

        def iterate_with_progress() -> Iterator[T]:
            for done_count, partial in enumerate(partials, 1):
                report(done_count, len(self._entries))
                yield partial

        report(0, len(self._entries))
        try:
            return merge_tree(reduction.merge, iterate_with_progress())
        finally:
            partials.close()

    def shuffle(self, shuffle_plan: ShufflePlan, report: TaskProgressCallback) -> ThreadExecutor:
        task_count, blocks = len(self._entries) + shuffle_plan.bucket_count, []
        report(0, task_count)
        for done_count, unit_blocks in enumerate(
            _map_in_order(
                lambda entry: split_into_blocks(entry, shuffle_plan),
                self._entries,
                self._thread_count,
            ),
            1,
        ):
            blocks += unit_blocks
            report(done_count, task_count)

        def load_bucket(index: int) -> CacheEntry:
            bucket = Bucket.from_blocks(shuffle_plan, blocks, index)
            return cache_in_memory_unit(
                bucket, index, 1 / shuffle_plan.bucket_count, self._entries[0].budget
            )

        executor = ThreadExecutor(self._control)
        executor._thread_count = executor._first_pass_thread_count = self._thread_count
        for entry in _map_in_order(
            load_bucket, range(shuffle_plan.bucket_count), self._thread_count
        ):
            executor._entries.append(entry)
            report(len(self._entries) + len(executor._entries), task_count)
        executor.unit_count = shuffle_plan.bucket_count
        blocks.clear()
        pa.default_memory_pool().release_unused()
        return executor

    def create_view(self, columns: Sequence[str], control: Control) -> ThreadExecutor:
        view = ThreadExecutor(control)
        view.unit_count = self.unit_count
        view._entries = [create_view(entry, columns) for entry in self._entries]
        return view

    def close(self) -> None:
        for entry in self._entries:
            entry.clear()

    release_cache = close


def _map_in_order[T](
    function: Callable[[Any], T], items: Sequence[Any], thread_count: int
) -> Generator[T]:
    """Map in threads with a bounded queue of results, cancelling pending items on an error."""
    if thread_count == 1 or len(items) == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(thread_count, thread_name_prefix="bigglm")
    try:
        futures: collections.deque[Future[T]] = collections.deque()
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > 2 * thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)

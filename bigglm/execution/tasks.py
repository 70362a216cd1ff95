"""The functions that run on Dask workers."""

import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import distributed

from bigglm.core.arrays import Array
from bigglm.core.control import Control
from bigglm.core.resources import get_memory_limit
from bigglm.errors import ClusterError
from bigglm.execution.cache import CacheEntry, cache_in_memory_unit, create_cache_entry, create_view
from bigglm.execution.memory import DEFAULT_MEMORY_FRACTION, MemoryBudget
from bigglm.execution.reduction import Reduction, ShufflePlan, limit_blas_threads, merge_tree
from bigglm.execution.shuffle import Bucket, ShuffleBlock, split_into_blocks
from bigglm.execution.threads import ThreadExecutor
from bigglm.io.partitions import WorkUnit

# The tasks of one job share one budget per worker, while any of their cache entries exists.
_budgets: weakref.WeakValueDictionary[str, MemoryBudget] = weakref.WeakValueDictionary()


class OpaqueArgument:
    """Hides an argument from Dask, which would search it for futures and print it in logs."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return "<bigglm>"


@dataclass(frozen=True)
class LoadRequest:
    """The indices of the units that a task loads, and the memory settings for caching them."""

    job_key: str
    first_unit_index: int
    row_fractions: Sequence[float]
    working_bytes: int
    reread_count: int | None
    is_deferred: bool
    memory_bytes: int | None


class CacheGroup:
    """The cache entries of one task. Dask stores the group, and later passes run on its worker."""

    def __init__(self, entries: list[CacheEntry]) -> None:
        self.entries = entries

    def __sizeof__(self) -> int:
        return sum(entry.nbytes for entry in getattr(self, "entries", ()))


def require_version(driver_version: str, worker_version: str, worker: str) -> None:
    if worker_version != driver_version:
        installed = worker_version if worker_version[0].isalpha() else f"bigglm {worker_version}"
        raise ClusterError(
            f"The worker at {worker} has {installed}, but this process has bigglm "
            f"{driver_version}. Install the same version on every worker."
        )


def run_task[T](version: str, task: Callable[..., T], *arguments: Any) -> T:
    # Each task checks the version too, since workers can join during a fit.
    require_version(version, sys.modules["bigglm"].__version__, distributed.get_worker().address)
    try:
        with limit_blas_threads():
            return task(*map(unwrap_argument, arguments))
    except Exception as error:
        # The worker's log keeps the error, and through it these frames and the arguments.
        # The arguments must stay intact, since Dask may retry the task: see `discard_groups`.
        traceback.clear_frames(error.__traceback__)
        raise


def discard_groups(keys: Sequence[Any], dask_worker: Any) -> None:
    """Free the rows of a failed job's groups, which the worker's log may still refer to."""
    for key in keys:
        if isinstance(group := dask_worker.data.get(key), CacheGroup):
            del group.entries


def unwrap_argument(argument: Any) -> Any:
    return argument.value if isinstance(argument, OpaqueArgument) else argument


def map_items[T](items: Sequence[Any], function: Callable[[Any], T], is_io_bound: bool) -> list[T]:
    return ThreadExecutor(Control()).map(function, items, is_io_bound)


def load_group(request: LoadRequest, *units: WorkUnit) -> CacheGroup:
    worker = distributed.get_worker()
    limit = worker.memory_manager.memory_limit or get_memory_limit()
    working_bytes = worker.state.nthreads * request.working_bytes
    new_budget = MemoryBudget(
        (request.memory_bytes or int(DEFAULT_MEMORY_FRACTION * limit)) - working_bytes,
        request.reread_count or 0,
    )
    budget = _budgets.setdefault(request.job_key, new_budget)
    unit_arguments = zip(units, itertools.count(request.first_unit_index), request.row_fractions)
    if request.is_deferred:
        return CacheGroup(
            [cache_in_memory_unit(*arguments, budget) for arguments in unit_arguments]
        )
    entries = [
        create_cache_entry(*arguments, None if request.reread_count is None else budget)
        for arguments in unit_arguments
    ]
    for entry in entries:
        entry.prefetch_rows()
    return CacheGroup(entries)


def create_group_view(group: CacheGroup, columns: Sequence[str]) -> CacheGroup:
    return CacheGroup([create_view(entry, columns) for entry in group.entries])


def split_group(group: CacheGroup, shuffle_plan: ShufflePlan) -> list[ShuffleBlock]:
    return [block for entry in group.entries for block in split_into_blocks(entry, shuffle_plan)]


def read_bucket_pieces(blocks: list[ShuffleBlock], bucket: int) -> list[Array]:
    return [block.read_bucket(bucket) for block in blocks]


def join_bucket(
    bucket_input: tuple[LoadRequest, list[list[Array]]], shuffle_plan: ShufflePlan
) -> CacheGroup:
    request, pieces = unwrap_argument(bucket_input[0]), bucket_input[1]
    return load_group(request, Bucket(shuffle_plan, lambda: itertools.chain(*pieces)))


def reduce_group[T](group: CacheGroup, reduction: Reduction[T]) -> T:
    return merge_tree(reduction.merge, (entry.run_reduction(reduction) for entry in group.entries))


def merge_partials[T](partials: Sequence[T], reduction: Reduction[T]) -> T:
    return merge_tree(reduction.merge, partials)

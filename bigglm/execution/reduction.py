"""The protocols of passes and executors, and the merge tree that all executors use."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import threadpoolctl

from bigglm.core.arrays import Array, Ints
from bigglm.core.control import Control
from bigglm.io.partitions import ScanPlan

# A transformation of an item; the first stage receives a Batch. Each result has `nbytes`.
Stage = Callable[[Any], Any]
# Called with the number of completed tasks and the total number of tasks in a pass.
TaskProgressCallback = Callable[[int, int], None]


@dataclass(frozen=True)
class UnitContext:
    """The index of a work unit, its row count, and its fraction of all rows."""

    index: int
    row_count: int
    row_fraction: float
    # The number of threads available to this unit. Results must not depend on it.
    thread_count: int = 1


class Reduction[T](Protocol):
    """One pass over the data: map each work unit to a partial result, and merge the results."""

    @property
    def stages(self) -> Sequence[Stage]:
        """The batch transformations: those of the previous pass, possibly extended."""

    def map_unit(self, items: Iterator[Any], context: UnitContext) -> T: ...

    def merge(self, left: T, right: T) -> T:
        """Merge without mutating the arguments, since a cluster may retry the call."""


class ShufflePlan(Protocol):
    """Assigns rows to buckets, which replace the work units in later passes."""

    @property
    def stages(self) -> Sequence[Stage]: ...

    @property
    def bucket_count(self) -> int: ...

    @property
    def releases_source(self) -> bool:
        """Whether the unshuffled rows can be freed, because no later pass reads them."""

    def split_items(self, items: Iterator[Any]) -> Iterator[tuple[Array, Ints]]:
        """Yield arrays of records sorted by bucket, each with the start index of every bucket."""

    def join_pieces(self, pieces: Callable[[], Iterator[Array]]) -> Iterator[Any]:
        """Yield the items of one bucket, given its slice of each array from `split_items`."""


class Executor(Protocol):
    """Runs reductions over the work units of a scan plan, and caches the units between passes."""

    unit_count: int

    def map[T](
        self, function: Callable[[Any], T], items: Sequence[Any], is_io_bound: bool
    ) -> list[T]:
        """Apply `function` to each item. `is_io_bound` means that it waits on remote storage."""

    def open(self, plan: ScanPlan, reread_count: int | None) -> None:
        """Load the work units of `plan` for `reduce`.

        `reread_count` is the expected number of passes after the first. None means that there is
        exactly one pass, so nothing is cached.
        """

    def reduce[T](self, reduction: Reduction[T], report: TaskProgressCallback) -> T: ...

    def shuffle(self, shuffle_plan: ShufflePlan, report: TaskProgressCallback) -> Executor:
        """Return an open executor whose work units are the buckets of `shuffle_plan`."""

    def create_view(self, columns: Sequence[str], control: Control) -> Executor:
        """Return an open executor over `columns` of this executor's cached batches."""

    def release_cache(self) -> None:
        """Free the cache without blocking. This is safe to call from the garbage collector."""

    def close(self) -> None:
        """Stop all tasks and free the cache."""


def merge_tree[T](merge: Callable[[T, T], T], partials: Iterable[T]) -> T:
    """Merge `partials` in the order of a binary tree over their indices.

    Any aligned run of 2**k indices is a subtree, so the result is bit-identical for any task size
    that is a power of two.
    """
    stack: list[T] = []
    for count, partial in enumerate(partials, 1):
        while count % 2 == 0:
            partial, count = merge(stack.pop(), partial), count // 2
        stack.append(partial)
    return functools.reduce(lambda right, left: merge(left, right), reversed(stack))


class _BlasThreadLimiter:
    """Limits BLAS to one thread: more would change summation order and oversubscribe the cores."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0
        self._limits: Any = None

    @functools.cached_property
    def _controller(self) -> Any:
        import scipy.linalg  # noqa: F401 (loads SciPy's BLAS, which must be limited too)

        return threadpoolctl.ThreadpoolController()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._user_count:
                self._limits = self._controller.limit(limits=1, user_api="blas")
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count:
                    self._limits.restore_original_limits()


limit_blas_threads = _BlasThreadLimiter()

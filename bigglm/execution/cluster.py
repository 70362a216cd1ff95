"""Dask executor: workers read the files and merge results, and the driver receives one result."""

import collections
import concurrent.futures
import contextlib
import functools
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

import distributed
from dask.delayed import delayed
from distributed.comm.core import CommClosedError

from bigglm.core.control import Control
from bigglm.errors import ClusterError, UsageError
from bigglm.execution import tasks
from bigglm.execution.cache import compute_row_fractions
from bigglm.execution.reduction import Reduction, ShufflePlan, TaskProgressCallback
from bigglm.execution.tasks import OpaqueArgument
from bigglm.io.partitions import ScanPlan
from bigglm.io.redaction import redact_url
from bigglm.version import __version__

# Several tasks per thread balance the load, up to the count at which the scheduler's overhead of
# about 1 ms per task outweighs the benefit.
_TASKS_PER_THREAD, _TASK_COUNT_THRESHOLD = 4, 1000
_MERGE_FAN_IN = 16
_CONNECT_TIMEOUT_SECONDS = 10
_NO_WORKER_TIMEOUT_SECONDS = 300
_POLL_INTERVAL_SECONDS = 0.02
_MAX_WORKER_LOSSES = 3
_WORKER_LOSS_MESSAGE = (
    "Workers kept dying on the same task, usually because they ran out of memory. "
    "Raise their memory limit, or lower Control(memory=)."
)


class _WorkerLostError(Exception):
    """A worker has left the cluster. The arguments are the indices of its groups."""


class _TaskCounter:
    """Reports the tasks of a pass to a progress callback as they finish."""

    def __init__(self, report: TaskProgressCallback, task_count: int) -> None:
        self._report, self._done_count, self._task_count = report, 0, task_count
        report(0, task_count)

    def count_finished(self, pending: list[Any]) -> None:
        """Remove finished futures from `pending`, so that partial results are freed once merged."""
        previous_count = len(pending)
        pending[:] = [future for future in pending if future.status != "finished"]
        for _ in range(previous_count - len(pending)):
            self._done_count += 1
            self._report(self._done_count, self._task_count)


class ClusterExecutor:
    """An `Executor` on a Dask cluster. `client` is a Client or a scheduler address."""

    def __init__(self, client: Any, control: Control) -> None:
        self._owns_client = isinstance(client, str)
        self._client: Any = _connect_client(client) if self._owns_client else client
        self._control = control
        self.unit_count = 0
        self._groups: list[Any] = []
        # The groups whose workers determine where passes run. A view uses its parent's groups.
        self._anchor_groups: list[Any] = []
        self._columns: Sequence[str] | None = None
        self._group_workers: list[str] = []
        self._load_request: tasks.LoadRequest
        self._has_failed = False
        try:
            with self._translate_errors():
                self._require_same_version()
                self.thread_count = max(sum(self._client.nthreads().values()), 2)
        except BaseException:
            self.close()
            raise

    def map[T](
        self, function: Callable[[Any], T], items: Sequence[Any], is_io_bound: bool
    ) -> list[T]:
        chunk_size = -(-len(items) // self.thread_count)
        chunks = [
            OpaqueArgument(items[start : start + chunk_size])
            for start in range(0, len(items), chunk_size)
        ]
        with self._translate_errors():
            futures = self._submit_tasks(
                "inspect", tasks.map_items, chunks, OpaqueArgument(function), is_io_bound
            )
            try:
                return [result for chunk in self._gather_results(futures) for result in chunk]
            finally:
                _release_futures(futures)

    def open(self, plan: ScanPlan, reread_count: int | None) -> None:
        self.unit_count = len(plan.units)
        units = list(plan.units if plan.is_deferred else map(OpaqueArgument, plan.units))
        group_size, target_task_count = (
            1,
            min(
                _TASKS_PER_THREAD * self.thread_count, max(self.thread_count, _TASK_COUNT_THRESHOLD)
            ),
        )
        while not plan.is_deferred and len(units) >= 2 * group_size * target_task_count:
            group_size *= 2
        prefix, row_fractions = _create_key_prefix("read"), compute_row_fractions(plan)
        settings = plan.working_bytes, reread_count, plan.is_deferred, self._control.memory_bytes
        self._load_request = tasks.LoadRequest(prefix, 0, (), *settings)
        # Submit one graph with a Dask frame's tasks, so that unread partitions do not accumulate.
        load = delayed(
            functools.partial(tasks.run_task, __version__, tasks.load_group), name=prefix
        )
        loads = [
            load(
                OpaqueArgument(
                    replace(
                        self._load_request,
                        first_unit_index=start,
                        row_fractions=row_fractions[start : start + group_size],
                    )
                ),
                *units[start : start + group_size],
                dask_key_name=(prefix, start),
            )
            for start in range(0, len(units), group_size)
        ]
        with self._translate_errors(), warnings.catch_warnings():
            # A frame in the driver's memory can reach the workers only through the graph.
            warnings.filterwarnings("ignore", "Sending large graph")
            self._groups = self._client.compute(loads)
        self._anchor_groups = [] if reread_count is None else self._groups

    def reduce[T](self, reduction: Reduction[T], report: TaskProgressCallback) -> T:
        loss_counts: collections.Counter[int] = collections.Counter()
        while max(loss_counts.values(), default=0) <= _MAX_WORKER_LOSSES:
            try:
                with self._translate_errors():
                    return self._run_reduction(reduction, report)
            except _WorkerLostError as error:
                loss_counts.update(error.args)
                self._handle_worker_loss()
            except Exception:
                self._record_failure()
                raise
        raise ClusterError(_WORKER_LOSS_MESSAGE)

    def _record_failure(self) -> None:
        self._has_failed = True

    def _handle_worker_loss(self) -> None:
        """Do nothing: Dask recomputes lost groups."""

    def _prepare_groups(
        self, report: TaskProgressCallback, pending_task_count: int
    ) -> tuple[list[str], _TaskCounter]:
        """Wait until the groups are loaded, and return the worker of each and a task counter."""
        loading = [group for group in self._anchor_groups if group.status != "finished"]
        counter = _TaskCounter(report, len(loading) + pending_task_count)
        group_workers = (
            self._wait_for_results(self._anchor_groups, lambda: counter.count_finished(loading))
            if self._anchor_groups
            else []
        )
        if self._columns is not None and group_workers != self._group_workers:
            _release_futures(self._groups)
            self._group_workers, columns = group_workers, OpaqueArgument(self._columns)
            self._groups = self._submit_tasks(
                "view",
                tasks.create_group_view,
                self._anchor_groups,
                columns,
                target_workers=group_workers,
            )
        return group_workers, counter

    def _run_reduction[T](self, reduction: Reduction[T], report: TaskProgressCallback) -> T:
        """Run one pass with each task pinned to its group's worker.

        Otherwise Dask would move groups between workers, which rereads their rows.
        """
        group_workers, counter = self._prepare_groups(
            report, len(self._anchor_groups or self._groups)
        )
        # A task, unlike scattered data, can be recomputed if its worker dies.
        (reduction_future,) = self._submit_tasks(
            "plan", tasks.unwrap_argument, [OpaqueArgument(reduction)]
        )
        level = self._submit_tasks(
            "sum", tasks.reduce_group, self._groups, reduction_future, target_workers=group_workers
        )
        partials = list(level)
        try:
            while len(level) > 1:
                level = self._submit_tasks(
                    "merge", tasks.merge_partials, _group_for_merge(level), reduction_future
                )
            result: T = self._gather_results(
                level, lambda: counter.count_finished(partials), group_workers
            )[0]
            return result
        finally:
            _release_futures([*level, *partials, reduction_future])

    def create_view(self, columns: Sequence[str], control: Control) -> ClusterExecutor:
        view = ClusterExecutor(self._client, control)
        view.unit_count, view._anchor_groups, view._columns = self.unit_count, self._groups, columns
        view._load_request = self._load_request
        return view

    def shuffle(self, shuffle_plan: ShufflePlan, report: TaskProgressCallback) -> ClusterExecutor:
        return _ShuffledExecutor(self, shuffle_plan, report)

    def release_cache(self) -> None:
        _release_futures(self._groups)
        self._groups, self._anchor_groups = [], []

    def close(self) -> None:
        if self._has_failed and self._groups and self._client.status == "running":
            keys = [group.key for group in self._groups]
            # The job's own error is propagating, and must not be replaced by this call's.
            with contextlib.suppress(Exception):
                self._client.run(
                    tasks.discard_groups,
                    keys,
                    on_error="ignore",
                    callback_timeout=_CONNECT_TIMEOUT_SECONDS,
                )
        self.release_cache()
        if self._owns_client:
            with contextlib.suppress(OSError, TimeoutError):
                self._client.close(timeout=2)

    def _submit_tasks(
        self,
        name: str,
        task: Callable[..., Any],
        items: list[Any],
        *shared_arguments: Any,
        target_workers: Sequence[str] = (),
    ) -> list[Any]:
        """Submit one task per item, pinned to the item's entry in `target_workers` if given."""
        prefix, run = _create_key_prefix(name), functools.partial(tasks.run_task, __version__, task)
        indices_by_worker: dict[str | None, list[int]] = collections.defaultdict(list)
        for index in range(len(items)):
            indices_by_worker[target_workers[index] if target_workers else None].append(index)
        futures: dict[int, Any] = {}
        for worker, indices in indices_by_worker.items():
            arguments = [
                [items[index] for index in indices],
                *([value] * len(indices) for value in shared_arguments),
            ]
            keys = [(prefix, index) for index in indices]
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                submitted = self._client.map(run, *arguments, key=keys, workers=worker)
            futures.update(zip(indices, submitted, strict=True))
        return [futures[index] for index in range(len(items))]

    def _wait_for_results(
        self, futures: list[Any], on_poll: Callable[[], None], required_workers: Sequence[str] = ()
    ) -> list[str]:
        """Wait for all futures, and return the address of a worker that has each result."""
        for _ in self._poll_cluster(required_workers):
            on_poll()
            for future in futures:
                if future.status in ("error", "cancelled"):
                    future.result()
            if all(future.status == "finished" for future in futures):
                workers_by_key = self._client.who_has(futures)
                if all(workers_by_key.values()):
                    break
            time.sleep(_POLL_INTERVAL_SECONDS)
        return [min(workers_by_key[future.key]) for future in futures]

    def _gather_results(
        self,
        futures: list[Any],
        on_poll: Callable[[], None] = lambda: None,
        group_workers: Sequence[str] = (),
    ) -> list[Any]:
        """Gather in a thread, since `Client.gather` blocks forever if a pinned worker is lost."""
        result_future: concurrent.futures.Future[list[Any]] = concurrent.futures.Future()

        def gather_results() -> None:
            try:
                result_future.set_result(self._client.gather(futures))
            except BaseException as error:
                result_future.set_exception(error)

        threading.Thread(target=gather_results, name="bigglm-gather", daemon=True).start()
        for _ in self._poll_cluster(group_workers):
            done = concurrent.futures.wait([result_future], _POLL_INTERVAL_SECONDS).done
            on_poll()
            if done:
                break
        return result_future.result()

    def _poll_cluster(self, group_workers: Sequence[str] = ()) -> Iterator[None]:
        """Yield while the scheduler, at least one worker and all `group_workers` are alive."""
        last_check_time = last_worker_time = time.monotonic()
        while self._client.status == "running":
            yield
            if time.monotonic() - last_check_time < 1 or self._client.status != "running":
                continue
            last_check_time, workers = time.monotonic(), self._client.nthreads()
            if lost_indices := [
                index for index, worker in enumerate(group_workers) if worker not in workers
            ]:
                raise _WorkerLostError(*lost_indices)
            if workers:
                last_worker_time = last_check_time
            elif last_check_time - last_worker_time > _NO_WORKER_TIMEOUT_SECONDS:
                raise ClusterError(
                    f"The Dask cluster has had no workers for {_NO_WORKER_TIMEOUT_SECONDS} "
                    "seconds. Start some, or pass client=False to fit in this process."
                )
        raise CommClosedError("the connection closed")

    def _require_same_version(self) -> None:
        # A nested function is pickled by value, so it runs even on a worker without bigglm.
        def get_installed_version() -> str:
            try:
                return str(__import__("bigglm").__version__)
            except ImportError:
                return "no bigglm"

        if self._client.status != "running":
            raise CommClosedError("the client is closed")
        for worker, version in self._client.run(get_installed_version, on_error="ignore").items():
            tasks.require_version(__version__, version, worker)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except distributed.KilledWorker:
            raise ClusterError(_WORKER_LOSS_MESSAGE) from None
        except ImportError, AttributeError:
            # A late-joining worker with another bigglm version, or none, cannot unpickle a task.
            self._require_same_version()
            raise
        except (CancelledError, CommClosedError, distributed.client.ClosedClientError) as error:
            raise _build_connection_error(error) from None
        except OSError as error:
            if self._client.status == "running" and "connect" not in str(error):
                raise
            raise _build_connection_error(error) from None


class _ShuffledExecutor(ClusterExecutor):
    """An executor over shuffled buckets. Its tasks are pinned, so a worker loss reshuffles."""

    def __init__(
        self, source: ClusterExecutor, shuffle_plan: ShufflePlan, report: TaskProgressCallback
    ) -> None:
        super().__init__(source._client, source._control)
        self._source, self._shuffle_plan, self._report = source, shuffle_plan, report
        self.unit_count = shuffle_plan.bucket_count

    def _record_failure(self) -> None:
        super()._record_failure()
        self._source._record_failure()

    def _handle_worker_loss(self) -> None:
        self.release_cache()

    def _prepare_groups(
        self, report: TaskProgressCallback, pending_task_count: int
    ) -> tuple[list[str], _TaskCounter]:
        if not self._groups:
            self._run_shuffle()
        return self._group_workers, _TaskCounter(report, self.unit_count)

    def _run_shuffle(self) -> None:
        source, shuffle_plan = self._source, OpaqueArgument(self._shuffle_plan)
        source_workers, counter = source._prepare_groups(
            self._report, len(source._anchor_groups) + self.unit_count
        )
        workers = sorted(self._client.nthreads())
        self._group_workers = [workers[bucket % len(workers)] for bucket in range(self.unit_count)]
        request = replace(
            source._load_request, is_deferred=True, row_fractions=[1 / self.unit_count]
        )
        blocks = self._submit_tasks(
            "split", tasks.split_group, source._groups, shuffle_plan, target_workers=source_workers
        )
        pieces: list[list[Any]] = []
        try:
            pending = list(blocks)
            self._wait_for_results(blocks, lambda: counter.count_finished(pending), source_workers)
            # Join a few buckets at a time, to bound the number of pieces in transfer.
            for first_bucket in range(0, self.unit_count, self.thread_count):
                buckets = range(
                    first_bucket, min(first_bucket + self.thread_count, self.unit_count)
                )
                pieces = [
                    self._submit_tasks(
                        "piece",
                        tasks.read_bucket_pieces,
                        blocks,
                        bucket,
                        target_workers=source_workers,
                    )
                    for bucket in buckets
                ]
                bucket_inputs = [
                    (
                        OpaqueArgument(replace(request, first_unit_index=bucket)),
                        pieces[bucket - first_bucket],
                    )
                    for bucket in buckets
                ]
                pending = self._submit_tasks(
                    "bucket",
                    tasks.join_bucket,
                    bucket_inputs,
                    shuffle_plan,
                    target_workers=self._group_workers[first_bucket:],
                )
                self._groups += pending
                self._wait_for_results(
                    list(pending),
                    functools.partial(counter.count_finished, pending),
                    [*source_workers, *workers],
                )
                _release_futures([piece for bucket_pieces in pieces for piece in bucket_pieces])
        finally:
            _release_futures(
                [*blocks, *(piece for bucket_pieces in pieces for piece in bucket_pieces)]
            )


def _release_futures(futures: list[Any]) -> None:
    """Stop the futures' tasks and free their results, even if references to them remain.

    `cancel` is not used: it breaks the connection when a dependent task has no future.
    """
    for future in futures:
        with contextlib.suppress(RuntimeError):  # the client's event loop has closed
            future.release()


def _create_key_prefix(name: str) -> str:
    return f"bigglm_{name}-{uuid.uuid4().hex}"


def _group_for_merge(level: list[Any]) -> list[list[Any]]:
    return [level[start : start + _MERGE_FAN_IN] for start in range(0, len(level), _MERGE_FAN_IN)]


def _build_connection_error(error: BaseException) -> ClusterError:
    reason = (str(error) or type(error).__name__).splitlines()[0].rstrip(".")
    return ClusterError(
        f"Lost the Dask scheduler ({reason}). Check that the cluster is running, and try again."
    )


def _connect_client(address: str) -> Any:
    try:
        return distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except OSError:
        raise ClusterError(
            f"Cannot reach a Dask scheduler at {redact_url(address)}. Check the address, "
            "and that `dask scheduler` is running there."
        ) from None
    except ValueError:
        raise UsageError(
            f"{redact_url(address)!r} is not a scheduler address. Write it as tcp://HOST:8786."
        ) from None

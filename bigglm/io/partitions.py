"""Work units: groups of partitions that are reduced together, determined by the layout only."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from bigglm.core.column_types import Types
from bigglm.core.columns import Batch
from bigglm.formula.nodes import Node
from bigglm.io.arrow_conversion import cast_passthrough, decode_column
from bigglm.io.listing import DataFile

BATCH_ROWS = 131_072
# Partitions up to this size are decoded at once, since a streaming reader buffers as much.
DECODED_ROWS = 4 * BATCH_ROWS
_MAX_BATCH_VALUES = 16_000_000
_UNIT_ROW_BOUNDS = (65_536, 1_000_000)
_TARGET_UNIT_COUNT = 32
# Limits on the remote partitions that are fetched ahead of the one being decoded.
_PREFETCH_BYTES, _PREFETCH_PARTITIONS = 32_000_000, 16

Tables = Iterator[pa.Table]
# For each passthrough column, one Arrow type that represents the values of all files.
PassthroughTypes = Mapping[str, pa.DataType]
# Applies a function to each item, on threads or a cluster. The flag means that it is I/O-bound.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any], bool], list[Any]]


class Partition(Protocol):
    """A small, picklable reference to consecutive rows of one file or frame."""

    @property
    def label(self) -> str: ...

    @property
    def start_row(self) -> int:
        """The index of the partition's first row in its file."""

    @property
    def row_count(self) -> int:
        """The number of rows: an estimate for text files, and otherwise exact."""

    @property
    def is_expensive_to_reread(self) -> bool:
        """Whether rereading the rows costs more than reading them from a local spill file."""

    @property
    def download_bytes(self) -> int:
        """The number of bytes that `open` downloads."""

    def open(self, columns: Sequence[str], batch_row_count: int) -> Tables:
        """Download the data if applicable, and return a lazy iterator of decoded tables."""


class WorkUnit(Protocol):
    """The rows that one task reads and reduces to one partial result."""

    @property
    def row_count(self) -> int: ...

    @property
    def is_expensive_to_reread(self) -> bool: ...
    def iterate_batches(self) -> Iterator[Batch]: ...


@dataclass(frozen=True)
class ScanRequest:
    """The columns and rows that a job reads. `expected_types` replace type inference."""

    columns: Sequence[str]
    where: Node | None = None
    expected_types: Types = field(default_factory=dict)
    # Columns to copy unchanged to an output, whether or not they are also in `columns`.
    passthrough_columns: Sequence[str] = ()
    # Whether the rows outlive the job: each is read once, and each remote read is verified.
    is_persisted: bool = False

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.columns, *self.passthrough_columns]))


@dataclass(frozen=True)
class ScanPlan:
    """The work units of a scan. If `is_deferred`, they are Dask objects that compute to units."""

    units: Sequence[Any]
    types: Types
    is_deferred: bool = False
    is_remote: bool = False
    require_unchanged: Callable[[], None] = lambda: None
    # Every listed file, and whether its rows may be among the units.
    files: Mapping[DataFile, bool] = field(default_factory=dict)

    @property
    def working_bytes(self) -> int:
        """The approximate number of bytes that one thread needs to decode and encode a batch."""
        row_count = 4 * choose_batch_row_count(len(self.types))
        if not self.is_deferred:
            max_row_count = max(
                (partition.row_count for unit in self.units for partition in unit.partitions),
                default=0,
            )
            row_count = max(row_count, 2 * min(max_row_count, DECODED_ROWS))
        return 8 * row_count * max(len(self.types), 1)


class Source(Protocol):
    """A set of files or a frame, from which scans are planned."""

    def get_column_names(self) -> list[str]:
        """Return the columns that `.` expands to in a formula."""

    def plan_scan(self, request: ScanRequest, mapper: Mapper) -> ScanPlan: ...


def choose_batch_row_count(column_count: int) -> int:
    """Choose the batch size. It ignores the memory budget, so that summation order is fixed."""
    row_count = BATCH_ROWS
    while row_count * column_count > _MAX_BATCH_VALUES and row_count > 1024:
        row_count //= 2
    return row_count


def choose_unit_row_count(total_row_count: int) -> int:
    """Choose units that are numerous enough for many cores, and large enough to amortize merges."""
    return min(max(total_row_count // _TARGET_UNIT_COUNT, _UNIT_ROW_BOUNDS[0]), _UNIT_ROW_BOUNDS[1])


def group_partitions(
    partitions: Sequence[Partition], types: Types, passthrough: PassthroughTypes
) -> list[WorkUnit]:
    unit_row_count = choose_unit_row_count(sum(partition.row_count for partition in partitions))
    units: list[WorkUnit] = []
    start = row_count = 0
    for stop, partition in enumerate(partitions, 1):
        row_count += partition.row_count
        if row_count >= unit_row_count or stop == len(partitions):
            units.append(PartitionGroup(tuple(partitions[start:stop]), types, passthrough))
            start, row_count = stop, 0
    return units or [PartitionGroup((), types, passthrough)]


@dataclass(frozen=True)
class PartitionGroup:
    partitions: tuple[Partition, ...]
    types: Types
    passthrough_types: PassthroughTypes

    @property
    def row_count(self) -> int:
        return sum(partition.row_count for partition in self.partitions)

    @property
    def is_expensive_to_reread(self) -> bool:
        return any(partition.is_expensive_to_reread for partition in self.partitions)

    def iterate_batches(self) -> Iterator[Batch]:
        """Yield batches, concatenating small tables to amortize the overhead of each batch."""
        max_row_count = choose_batch_row_count(len(self.types) + len(self.passthrough_types))
        pending: list[tuple[str, pa.Table, int]] = []
        row_count = 0
        for partition, tables in zip(
            self.partitions, self._open_partitions(max_row_count), strict=True
        ):
            label, start = partition.label, partition.start_row
            for table in tables:
                if not table.num_rows:
                    continue
                if pending and (
                    row_count + len(table) > max_row_count or table.schema != pending[0][1].schema
                ):
                    yield self._build_batch(pending)
                    pending, row_count = [], 0
                pending.append((label, table, start))
                row_count, start = row_count + table.num_rows, start + table.num_rows
                if 2 * row_count > max_row_count:
                    yield self._build_batch(pending)
                    pending, row_count = [], 0
        if pending:
            yield self._build_batch(pending)

    def _open_partitions(self, max_row_count: int) -> Iterator[Tables]:
        columns = list({**self.types, **self.passthrough_types})
        if len(self.partitions) < 2 or not any(
            partition.download_bytes for partition in self.partitions
        ):
            yield from (partition.open(columns, max_row_count) for partition in self.partitions)
            return
        with ThreadPoolExecutor(_PREFETCH_PARTITIONS) as pool:
            prefetched: collections.deque[tuple[Future[Tables], int]] = collections.deque()
            for partition in self.partitions:
                prefetched.append(
                    (pool.submit(partition.open, columns, max_row_count), partition.download_bytes)
                )
                while len(prefetched) >= _PREFETCH_PARTITIONS or (
                    len(prefetched) > 1 and sum(size for _, size in prefetched) > _PREFETCH_BYTES
                ):
                    yield prefetched.popleft()[0].result()
            while prefetched:
                yield prefetched.popleft()[0].result()

    def _build_batch(self, pending: Sequence[tuple[str, pa.Table, int]]) -> Batch:
        origins = tuple((label, table.num_rows) for label, table, _ in pending)
        tables = [table for _, table, _ in pending]
        joined = tables[0] if len(tables) == 1 else pa.concat_tables(tables)
        location = origins[0][0] + (f" (or one up to {origins[-1][0]})" if len(pending) > 1 else "")
        columns = {
            name: decode_column(joined[name], dtype, name, location)
            for name, dtype in self.types.items()
        }
        passthrough = {
            name: cast_passthrough(joined[name], dtype, name, location)
            for name, dtype in self.passthrough_types.items()
        }
        starts = tuple(start for _, _, start in pending)
        return Batch(
            columns, sum(row_count for _, row_count in origins), origins, None, passthrough, starts
        )


def build_columnless_table(row_count: int) -> pa.Table:
    """Return a table with `row_count` rows and no columns."""
    return pa.table({"": pa.nulls(row_count)}).select([])

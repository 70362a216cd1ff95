"""`Scan`: a dataset that is open on an executor, ready for passes."""

import contextlib
import functools
import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigglm.core.column_types import TIME_TYPE_NAMES, Type, Types, to_column_type
from bigglm.core.columns import Batch
from bigglm.core.control import Control, ProgressCallback
from bigglm.errors import DataError, UsageError, format_suggestion
from bigglm.execution.checkpoints import Checkpoint
from bigglm.execution.dataset import Dataset, clear_frames_on_error, combine_conditions
from bigglm.execution.factory import choose_executor
from bigglm.execution.progress import report_progress
from bigglm.execution.reduction import (
    Executor,
    Reduction,
    ShufflePlan,
    Stage,
    UnitContext,
    limit_blas_threads,
)
from bigglm.formula.evaluation import evaluate_expression, report_operand_errors
from bigglm.formula.fitted_types import convert_batch
from bigglm.formula.hashing import combine_hashes, hash_column
from bigglm.formula.nodes import Node, get_column_names
from bigglm.formula.operators import find_true_rows, to_boolean
from bigglm.formula.time_units import validate_time_units
from bigglm.io.hive import get_numeric_level_type
from bigglm.io.listing import DataFile
from bigglm.io.partitions import ScanRequest
from bigglm.io.schemas import require_same_unit
from bigglm.io.storage import Location

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _RowFilter:
    where: Node | None
    columns: Sequence[str]
    # The fitted types of the columns that were decoded as another type.
    types: Types

    def __call__(self, batch: Batch) -> Batch:
        if self.types:
            batch = convert_batch(batch, self.types)
        if self.where is None:
            return batch
        with report_operand_errors(self.where):
            condition = to_boolean(evaluate_expression(self.where, batch, {}))
        if condition.undefined is not None and condition.undefined.any():
            raise DataError(
                f"The filter {self.where.text} has no value on some rows of "
                f"{batch.get_source_file(int(condition.undefined.argmax()))}: a function in it "
                "gives NaN. Guard it, as in x > 0 & log(x) < 5."
            )
        retained_indices = np.flatnonzero(find_true_rows(condition))
        batch = replace(batch, columns={name: batch.columns[name] for name in self.columns})
        return batch if len(retained_indices) == batch.row_count else batch.take(retained_indices)


@dataclass(frozen=True)
class _FingerprintReduction:
    """Hashes the rows of data that has no versioned files to identify it."""

    stages: Sequence[Stage] = ()

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> str:
        digest = hashlib.sha256()
        for batch in items:
            digest.update(
                combine_hashes(map(hash_column, batch.columns.values()), batch.row_count).tobytes()
            )
            # The same instants fall on other dates in another zone.
            digest.update(repr([column.zone for column in batch.columns.values()]).encode())
            declared_levels = (
                column.levels for column in batch.columns.values() if column.has_declared_order
            )
            digest.update(repr([levels.to_pylist() for levels in declared_levels]).encode())
        return digest.hexdigest()

    def merge(self, left: str, right: str) -> str:
        return hashlib.sha256((left + right).encode()).hexdigest()


@dataclass
class Scan:
    """An open dataset. The first stage of each reduction over it must be `self.filter`."""

    data: Dataset
    types: Types
    files: Mapping[DataFile, bool]
    filter: Stage
    _executor: Executor
    _progress: ProgressCallback
    _checkpoint: Checkpoint | None = None
    pass_count: int = 0

    @property
    def unit_count(self) -> int:
        return self._executor.unit_count

    def reduce[T](
        self, reduction: Reduction[T], stage: str, request_key: Any = None, is_partial: bool = False
    ) -> T:
        """Run one pass, or load its result from the checkpoint.

        `stage` is the progress label. `request_key` is a serializable value that identifies the
        pass in a checkpoint. If `is_partial`, most units are skipped and `pass_count` is unchanged.
        """

        def compute_result() -> T:
            start_time = time.perf_counter()
            result = self._executor.reduce(reduction, functools.partial(self._progress, stage))
            elapsed = time.perf_counter() - start_time
            _logger.info("Finished %s in %.3f s", stage, elapsed)
            return result

        self.pass_count += not is_partial
        return (
            self._checkpoint.load_or_compute([stage, request_key], compute_result)
            if self._checkpoint
            else compute_result()
        )

    @contextlib.contextmanager
    def shuffle_rows(self, shuffle_plan: ShufflePlan) -> Iterator[None]:
        """Run the passes inside the context over the buckets of `shuffle_plan`."""
        source = self._executor
        self._executor = source.shuffle(shuffle_plan, functools.partial(self._progress, "shuffle"))
        self.pass_count += 1
        try:
            yield
        finally:
            self._executor.close()
            self._executor = source

    def _open_checkpoint(self, directory: Any, checkpoint_key: Any) -> Checkpoint:
        fingerprint: Any = [(file.location.address, file.size, file.version) for file in self.files]
        if not (fingerprint and all(file.version for file in self.files)):
            fingerprint = self.reduce(_FingerprintReduction(), "identify")
        if not isinstance(directory, Location):
            directory = Location.from_path(directory).inherit_options(self.data.locations)
        types = {name: to_column_type(dtype).get_key() for name, dtype in self.types.items()}
        fit_key = [checkpoint_key, self.data.description, types, fingerprint]
        self._checkpoint = Checkpoint(directory, fit_key)
        return self._checkpoint


@contextlib.contextmanager
def open_scan(
    data: Dataset,
    columns: Sequence[str],
    *,
    where: Node | None = None,
    expected_types: Types | None = None,
    numeric_columns: Sequence[str] = (),
    passthrough_columns: Sequence[str] = (),
    reread_count: int | None = None,
    checkpoint_key: Any = None,
    client: Any,
    control: Control,
) -> Iterator[Scan]:
    """Open `data`, and verify on exit that none of its files changed.

    `checkpoint_key` enables checkpoints: it is a serializable value that identifies the job. A
    categorical of numbers in `numeric_columns` is read as numbers, and not as a factor. See
    `Executor.open` for `reread_count`, and `ScanRequest` for the other arguments.
    """
    where = combine_conditions(data.where, where)
    required_columns = list(dict.fromkeys([*columns, *get_column_names(where)]))
    conversions: dict[str, Type] = {}
    require_unchanged: Callable[[], None] = lambda: None  # noqa: E731
    with contextlib.ExitStack() as stack:
        stack.enter_context(clear_frames_on_error())
        stack.enter_context(limit_blas_threads())
        # Persisted columns are decoded for modelling, so passthrough columns need the source.
        if data.cached and not passthrough_columns:
            for name in set(required_columns) - set(data.cached.types):
                hint = format_suggestion(name, data.cached.types)
                raise UsageError(f"The persisted data has no column {name!r}. {hint}")
            executor = data.cached.executor.create_view(required_columns, control)
            stack.callback(executor.close)
            types: Types = {name: data.cached.types[name] for name in required_columns}
            for name, dtype in (expected_types or {}).items():
                if name in types:
                    require_same_unit(name, dtype, types[name], "the persisted data")
                    if dtype in TIME_TYPE_NAMES and types[name] in TIME_TYPE_NAMES:
                        conversions[name] = dtype
            files = data.cached.files
        else:
            executor = choose_executor(client, control)
            stack.callback(executor.close)
            plan = data.source.plan_scan(
                ScanRequest(required_columns, where, expected_types or {}, passthrough_columns),
                executor.map,
            )
            executor.open(plan, reread_count)
            types, files, require_unchanged = plan.types, plan.files, plan.require_unchanged
        for name in types.keys() & numeric_columns:
            if (level_type := get_numeric_level_type(types[name])) in ("integer", "number"):
                conversions[name] = level_type
        types = {**types, **conversions}
        if where is not None:
            validate_time_units(where, types)
        progress = stack.enter_context(report_progress(control.progress))
        scan = Scan(data, types, files, _RowFilter(where, columns, conversions), executor, progress)
        if checkpoint_key is not None and control.checkpoint is not None:
            stack.enter_context(scan._open_checkpoint(control.checkpoint, checkpoint_key))
        try:
            yield scan
        except DataError:
            # A remote file that is replaced during a read can appear to be corrupt.
            require_unchanged()
            raise
        require_unchanged()

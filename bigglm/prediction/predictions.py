"""Compute per-row values, such as predictions, into pandas objects or Parquet files."""

import collections
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from bigglm.core.arrays import Floats, Ints
from bigglm.core.column_types import Types
from bigglm.core.columns import Batch
from bigglm.core.control import Control
from bigglm.errors import UsageError, parse_names
from bigglm.execution.dataset import Dataset, resolve_control, to_dataset
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.execution.scan import open_scan
from bigglm.fitting.result import FitResult
from bigglm.io.frames import FrameSource, get_frame_library
from bigglm.io.storage import Location
from bigglm.prediction.intervals import build_intervals
from bigglm.prediction.output_directory import flush_to_disk, stage_output
from bigglm.prediction.predictor import Predictor
from bigglm.prediction.undefined_counts import UndefinedCounts

PREDICTION = "prediction"


@dataclass(frozen=True)
class RowFunction:
    """A function from a batch to one or more values per row. It is sent to every worker."""

    # The label of the progress bar.
    stage: str
    # A string gives a Series, and a tuple of any length gives a DataFrame.
    heading: str | tuple[str, ...]
    columns: Sequence[str]
    types: Types
    # Returns an array (names, rows), or (rows,) for a single name.
    compute: Callable[[Batch], tuple[Floats, UndefinedCounts]]

    def __post_init__(self) -> None:
        for name, count in collections.Counter(self.names).most_common(1):
            if count > 1:
                raise UsageError(f"Two columns would be named {name!r}. Rename that class.")

    @property
    def names(self) -> tuple[str, ...]:
        return (self.heading,) if isinstance(self.heading, str) else self.heading

    def __call__(self, batch: Batch) -> tuple[Floats, UndefinedCounts]:
        values, counts = self.compute(batch)
        return values.reshape(len(self.names), batch.row_count), counts

    def to_pandas(self, values: Floats, index: Any = None) -> Any:
        if isinstance(self.heading, str):
            return pd.Series(values[0], index=index, name=self.heading, copy=False)
        return pd.DataFrame(values.T, index=index, columns=list(self.names), copy=False)


def build_prediction_function(
    result: FitResult, scale: str, unseen: str, offset: bool, interval: str | None, level: float
) -> RowFunction:
    predictor = Predictor.from_result(result, scale, unseen, offset)
    classes = _get_class_columns(result, predictor)
    if interval is None:
        heading = classes or PREDICTION
        return RowFunction(
            "predict", heading, predictor.columns, predictor.types, predictor.predict
        )
    intervals = build_intervals(result, predictor, interval, level)
    bound_names = ("conf_low", "conf_high")
    names = (*classes, *(f"{bound}[{name}]" for bound in bound_names for name in classes))
    return RowFunction(
        "predict",
        names or (PREDICTION, *bound_names),
        intervals.columns,
        predictor.types,
        intervals,
    )


def _get_class_columns(result: FitResult, predictor: Predictor) -> tuple[str, ...]:
    """Return the column names of a categorical model's probabilities or linear predictors."""
    if predictor.categorical_likelihood is None or result.response_levels is None:
        return ()
    if predictor.link:
        return result.response_levels.labels
    thresholds = tuple(result.names[: predictor.predictor_count])
    return (
        thresholds
        if predictor.categorical_likelihood.family.is_ordered
        else result.response_levels.labels[1:]
    )


def apply_row_function(
    function: RowFunction,
    data: Any,
    output: str | os.PathLike[str] | None,
    keep: str | Sequence[str],
    overwrite: bool,
    storage_options: Mapping[str, Any] | None,
    client: Any,
    control: Control | None,
) -> Any:
    dataset, control = to_dataset(data), resolve_control(control)
    passthrough_columns = list(dict.fromkeys(parse_names("keep", keep)))
    if output is None:
        if passthrough_columns:
            raise UsageError(
                f"keep={passthrough_columns!r} names columns to copy to the output, so it needs "
                "output=."
            )
        return _collect_values(function, dataset, client, control)
    target = Location.from_path(output, storage_options)
    if storage_options is None:
        target = target.inherit_options(dataset.locations)
    return _write_dataset(
        function, dataset, target, passthrough_columns, overwrite, client, control
    )


def _collect_values(function: RowFunction, data: Dataset, client: Any, control: Control) -> Any:
    source = data.source
    frame: Any = source.frame if isinstance(source, FrameSource) else None
    if get_frame_library(frame) == "dask.dataframe" and not data.cached:
        assert isinstance(source, FrameSource)
        required_columns = {*function.columns, *data.filter_columns}
        source.require_columns(required_columns)
        frame = frame[[label for label in frame.columns if str(label) in required_columns]]
        empty_dataset = replace(data, source=replace(source, frame=None))
        meta = function.to_pandas(np.empty((len(function.names), 0)), frame._meta.index)
        return frame.map_partitions(_PartitionFunction(function, empty_dataset), meta=meta)
    with open_scan(
        data, function.columns, expected_types=function.types, client=client, control=control
    ) as scan:
        batch_results = scan.reduce(_CollectionPass([scan.filter], function), function.stage)
    sum(
        (batch_result.undefined for batch_result in batch_results), UndefinedCounts()
    ).emit_warnings("row")
    values = np.hstack(
        [
            np.empty((len(function.names), 0)),
            *(batch_result.values for batch_result in batch_results),
        ]
    )
    index = frame.index if get_frame_library(frame) == "pandas" else None
    if index is not None and len(index) > values.shape[1]:
        starts = itertools.accumulate(
            (batch_result.read_row_count for batch_result in batch_results), initial=0
        )
        indices = [
            start + batch_result.row_indices
            for start, batch_result in zip(starts, batch_results, strict=False)
        ]
        index = index[np.concatenate(indices)]
    return function.to_pandas(values, index)


@dataclass(frozen=True)
class _PartitionFunction:
    function: RowFunction
    data: Dataset

    def __call__(self, frame: pd.DataFrame) -> Any:
        assert isinstance(self.data.source, FrameSource)
        partition = replace(self.data, source=replace(self.data.source, frame=frame))
        return _collect_values(self.function, partition, False, Control(threads=1))


@dataclass(frozen=True)
class _BatchResult:
    values: Floats
    undefined: UndefinedCounts
    read_row_count: int
    retained_indices: Ints | None

    @property
    def row_indices(self) -> Ints:
        return (
            np.arange(self.read_row_count)
            if self.retained_indices is None
            else self.retained_indices.astype(np.int64)
        )


@dataclass(frozen=True)
class _CollectionPass:
    stages: Sequence[Stage]
    function: RowFunction

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> list[_BatchResult]:
        return [
            _BatchResult(*self.function(batch), batch.read_row_count, batch.positions)
            for batch in items
        ]

    def merge(self, left: list[_BatchResult], right: list[_BatchResult]) -> list[_BatchResult]:
        return left + right


def _write_dataset(
    function: RowFunction,
    data: Dataset,
    output: Location,
    keep: Sequence[str],
    overwrite: bool,
    client: Any,
    control: Control,
) -> None:
    for name in (name for name in keep if name in function.names):
        raise UsageError(
            f"Cannot keep a column named {name!r}: the output has a column of that name. Keep "
            "another column, such as an ID, and join on it."
        )
    with stage_output(output, data.locations, overwrite) as staging:
        with open_scan(
            data, function.columns, expected_types=function.types, passthrough_columns=keep,
            client=client, control=control,
        ) as scan:  # fmt: skip
            write_pass = _WritePass([scan.filter], function, staging.directory)
            staging.files, undefined = scan.reduce(write_pass, function.stage)
        if not staging.files:
            empty = {name: pa.nulls(0) for name in keep}
            empty |= dict.fromkeys(function.names, pa.array([], pa.float64()))
            staging.files = [write_pass.write_file(iter([pa.table(empty)]), 0)]
    undefined.emit_warnings("row")


# The names of the files that were written, and the counts of their NaN rows.
type _WriteResult = tuple[list[str], UndefinedCounts]


@dataclass(frozen=True)
class _WritePass:
    stages: Sequence[Stage]
    function: RowFunction
    directory: Location

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> _WriteResult:
        undefined = UndefinedCounts()

        def build_table(batch: Batch) -> pa.Table:
            nonlocal undefined
            values, counts = self.function(batch)
            undefined += counts
            computed = zip(self.function.names, values, strict=True)
            return pa.table(
                {**batch.passthrough, **{name: pa.array(row) for name, row in computed}}
            )

        tables = (build_table(batch) for batch in items if batch.row_count)
        first_table = next(tables, None)
        names = (
            []
            if first_table is None
            else [self.write_file(itertools.chain([first_table], tables), context.index)]
        )
        return names, undefined

    def merge(self, left: _WriteResult, right: _WriteResult) -> _WriteResult:
        return left[0] + right[0], left[1] + right[1]

    def write_file(self, tables: Iterator[pa.Table], index: int) -> str:
        name, first_table = f"part-{index:07d}.parquet", next(tables)
        target = self.directory / name
        # Predictions are nearly all distinct, so dictionary encoding and compression only cost
        # time.
        computed = self.function.names
        passthrough_columns = first_table.column_names[: -len(computed)]
        options = {
            "use_dictionary": [
                field.name for field in first_table.schema if not pa.types.is_primitive(field.type)
            ],
            "compression": dict.fromkeys(passthrough_columns, "snappy")
            | dict.fromkeys(computed, "none"),
            "write_statistics": passthrough_columns,
        }
        with target.translate_errors("write"):
            filesystem, path = target.open_filesystem()
            with (
                filesystem.open(path, "wb") if target.is_remote else pa.OSFile(path, "wb") as sink,
                pq.ParquetWriter(sink, first_table.schema, **options) as writer,
            ):
                for table in itertools.chain([first_table], tables):
                    writer.write_table(table)
            if not target.is_remote:
                flush_to_disk(path)
        return name

"""pandas, Polars, Arrow and Dask frames as sources."""

import collections
import functools
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
lazy from dask.delayed import delayed

from bigglm.core.column_types import Types
from bigglm.errors import DataError, UsageError, format_suggestion
from bigglm.io.arrow_conversion import select_passthrough_type
from bigglm.io.partitions import (
    BATCH_ROWS,
    Mapper,
    PartitionGroup,
    PassthroughTypes,
    ScanPlan,
    ScanRequest,
    Tables,
    build_columnless_table,
    group_partitions,
)
from bigglm.io.schemas import (
    get_index_names,
    infer_schema_types,
    is_generated_index_name,
    override_types,
    resolve_type,
)


def get_frame_library(data: object) -> str | None:
    """Return the name of the frame's library, or None. No library is imported."""
    class_names = {
        "pandas": ("DataFrame",),
        "pyarrow": ("Table", "RecordBatch"),
        "polars": ("DataFrame", "LazyFrame"),
        "dask.dataframe": ("DataFrame",),
    }
    for library, names in class_names.items():
        module = sys.modules.get(library)
        if module and isinstance(data, tuple(getattr(module, name) for name in names)):
            return library
    return None


@dataclass(frozen=True)
class TablePartition:
    table: pa.Table
    row_count: int
    label: str = "the frame"
    is_expensive_to_reread: bool = False
    start_row: int = 0
    download_bytes: int = 0

    def open(self, columns: Sequence[str], batch_row_count: int) -> Tables:
        for start in range(0, self.row_count, batch_row_count):
            row_count = min(batch_row_count, self.row_count - start)
            yield (
                self.table.slice(start, row_count) if columns else build_columnless_table(row_count)
            )

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled slice would include the entire buffers that it refers to.
        stream = _serialize_table(self.table)
        return _restore_partition, (
            stream,
            self.row_count,
            self.label,
            self.is_expensive_to_reread,
            self.start_row,
        )


def _serialize_table(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _deserialize_table(stream: pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(stream).read_all()


def _restore_partition(stream: pa.Buffer, *fields: Any) -> TablePartition:
    return TablePartition(_deserialize_table(stream), *fields)


@dataclass(frozen=True)
class FrameSource:
    frame: Any
    types: Types

    def get_column_names(self) -> list[str]:
        index_names = self.get_index_names()
        return [name for name in self._get_all_names() if name not in index_names]

    def get_index_names(self) -> list[str]:
        if get_frame_library(self.frame) == "pyarrow":
            return get_index_names(self.frame.schema)
        # Polars reads a stored index as a column, and drops pandas' metadata.
        return list(filter(is_generated_index_name, self._get_all_names()))

    def copy_frame(self) -> FrameSource:
        """Return a shallow copy that later writes to the frame do not affect."""
        match get_frame_library(self.frame):
            case "pandas" | "dask.dataframe":
                return replace(self, frame=self.frame.copy(deep=False))
            case "polars":
                return replace(self, frame=self.frame.clone())
        return self

    def _get_all_names(self) -> list[str]:
        match get_frame_library(self.frame):
            case "polars":
                return list(self.frame.collect_schema().names())
            case "pyarrow":
                return list(self.frame.column_names)
        return [str(label) for label in self.frame.columns]

    def require_columns(self, names: Iterable[str]) -> None:
        counts = collections.Counter(self._get_all_names())
        for name in names:
            if name not in counts:
                raise UsageError(
                    f"The frame has no column {name!r}. {format_suggestion(name, counts)}"
                )
            if counts[name] > 1:
                raise DataError(f"The frame has two columns named {name!r}. Rename one.")

    def plan_scan(self, request: ScanRequest, mapper: Mapper) -> ScanPlan:
        self.require_columns(request.names)
        if get_frame_library(self.frame) == "dask.dataframe":
            return self._plan_deferred(request)
        table, row_count = _to_arrow(self.frame, request.names)
        if request.is_persisted and request.names:
            # The frame's buffers may be NumPy arrays that the caller still writes to.
            table = _deserialize_table(_serialize_table(table))
        types, passthrough_types = self._resolve_types(table.schema, request)
        partitions = [
            TablePartition(
                table.slice(start, BATCH_ROWS), min(BATCH_ROWS, row_count - start), start_row=start
            )
            for start in range(0, row_count, BATCH_ROWS)
        ]
        return ScanPlan(group_partitions(partitions, types, passthrough_types), types)

    def _plan_deferred(self, request: ScanRequest) -> ScanPlan:
        # Selecting before `to_delayed` is what lets Dask read only these columns.
        frame = self.frame[[label for label in self.frame.columns if str(label) in request.names]]
        # The type of an object column can be inferred only from actual rows.
        has_object_columns = any(dtype == np.dtype(object) for dtype in frame.dtypes)
        sample = frame.partitions[0].compute() if has_object_columns else frame._meta_nonempty
        types, passthrough_types = self._resolve_types(
            _to_arrow(sample, request.names)[0].schema, request
        )
        create_unit = delayed(
            functools.partial(_create_dask_unit, types, passthrough_types), pure=False
        )
        units = [
            create_unit(partition, index) for index, partition in enumerate(frame.to_delayed())
        ]
        return ScanPlan(units, types, is_deferred=True)

    def _resolve_types(
        self, schema: pa.Schema, request: ScanRequest
    ) -> tuple[Types, PassthroughTypes]:
        expected = override_types(request.expected_types, self.types)
        stored_types = infer_schema_types(
            schema, {name: schema.field(name).type for name in request.columns}
        )
        types = {
            name: resolve_type(name, [(dtype, "the frame")], expected.get(name), name in self.types)
            for name, dtype in stored_types.items()
        }
        return types, {
            name: select_passthrough_type(schema.field(name).type, None)
            for name in request.passthrough_columns
        }


def _create_dask_unit(
    types: Types, passthrough_types: PassthroughTypes, frame: Any, index: int
) -> PartitionGroup:
    table, row_count = _to_arrow(frame, list({**types, **passthrough_types}))
    label = f"partition {index} of the Dask frame"
    return PartitionGroup(
        (TablePartition(table, row_count, label, is_expensive_to_reread=True),),
        types,
        passthrough_types,
    )


def _to_arrow(frame: Any, columns: Sequence[str]) -> tuple[pa.Table, int]:
    library = get_frame_library(frame)
    if library == "pyarrow":
        return pa.table(frame).select(columns), frame.num_rows
    if library == "polars":
        return _from_polars(frame, columns)
    labels: Mapping[str, Any] = {str(label): label for label in frame.columns}
    arrays = {name: _from_pandas(frame[labels[name]]) for name in columns}
    # Recorded as pandas records it, so that a frame and its Parquet file have the same types.
    categoricals = [
        {"field_name": name, "pandas_type": "categorical"}
        for name, array in arrays.items()
        if pa.types.is_dictionary(array.type) and frame[labels[name]].dtype.name == "category"
    ]
    metadata = {"pandas": json.dumps({"columns": categoricals})}
    return pa.table(arrays, metadata=metadata), len(frame)


def _from_polars(frame: Any, columns: Sequence[str]) -> tuple[pa.Table, int]:
    polars = sys.modules["polars"]
    if not columns:
        return pa.table({}), frame.lazy().select(polars.len()).collect().item()
    selection = frame.lazy().select(polars.selectors.by_name(*columns))
    for name, dtype in selection.collect_schema().items():
        # Arrow lacks these types, and would receive raw pointers or unreadable buffers.
        if str(dtype) in ("Object", "Int128", "UInt128"):
            raise DataError(
                f"Column {name!r} of the frame has the type {dtype}, which a model cannot use. "
                "Cast it to Int64, Float64 or String."
            )
    # Only an Enum declares its order; a Categorical's order is that of first appearance.
    selection = selection.cast({polars.Categorical: polars.String}).collect()
    return selection.to_arrow(compat_level=polars.CompatLevel.newest()), selection.height


def _from_pandas(series: Any) -> Any:
    dtype = series.dtype
    if dtype.name == "category" and str(dtype.categories.dtype).startswith(("interval", "period")):
        series = series.cat.rename_categories(dtype.categories.astype(str))
    elif dtype.name.startswith("Sparse"):
        series = series.sparse.to_dense()
    try:
        # NaN is treated as missing, so NumPy floats need no validity bitmap.
        return pa.array(series, from_pandas=dtype.name not in ("float64", "float32"))
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(
            f"Column {series.name!r} of the frame has mixed types: {error.args[0]}. "
            "Convert it with astype(str) or pandas.to_numeric."
        ) from None

"""Scan planning from Parquet footers: column types, row groups and pruning."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from bigglm.core.column_types import Types
from bigglm.errors import DataError
from bigglm.formula.nodes import Node, get_column_names
from bigglm.io.arrow_conversion import decode_column
from bigglm.io.listing import DataFile
from bigglm.io.parquet import INT96_UNIT, Footer, ParquetPartition, find_leaf_indices, read_footer
from bigglm.io.partitions import BATCH_ROWS, Partition, ScanRequest
from bigglm.io.pruning import may_match_rows
from bigglm.io.schemas import get_index_names, infer_schema_types, infer_type, is_text_type

# Row groups of more rows than this may be read in slices.
_SLICING_ROW_THRESHOLD = 16 * BATCH_ROWS
_ORDERED_TYPES = (pa.float32(), pa.float64(), pa.string(), pa.large_string(), pa.string_view())
_ORDER_COMPATIBLE_TYPES = ({"integer", "number"}, {"text", "category"}, {"date", "timestamp"})


@dataclass(frozen=True)
class RowGroup:
    row_count: int
    byte_count: int  # decoded size if local; stored size of the requested columns if remote
    ranges: Mapping[str, pa.Array]  # minimum and maximum of each filter column


@dataclass(frozen=True)
class ParquetInfo:
    """The metadata of a Parquet file, restricted to the requested columns."""

    file: DataFile
    names: list[str]
    types: Mapping[str, str]
    passthrough_types: Mapping[str, pa.DataType]
    dictionary_columns: tuple[str, ...]
    row_groups: Sequence[RowGroup]
    footer: Footer

    @property
    def row_count(self) -> int:
        return sum(group.row_count for group in self.row_groups)

    def create_partitions(
        self, request: ScanRequest, types: Types, keys: Mapping[str, Any], unit_row_count: int
    ) -> Iterator[Partition]:
        template = ParquetPartition(
            self.file, (), 0, 0, self.dictionary_columns, keys, self.footer, request.is_persisted
        )
        group_indices: list[int] = []
        row_count = byte_count = 0
        starts = [0, *itertools.accumulate(group.row_count for group in self.row_groups)]
        for index, group in enumerate(self.row_groups):
            if not group.row_count or not self._may_match(group, request.where, types):
                continue
            if group_indices and (
                row_count + group.row_count > BATCH_ROWS
                or starts[group_indices[0]] + row_count < starts[index]
            ):
                yield replace(
                    template,
                    row_group_indices=tuple(group_indices),
                    row_count=row_count,
                    byte_count=byte_count,
                    start_row=starts[group_indices[0]],
                )
                group_indices, row_count, byte_count = [], 0, 0
            if (
                group.row_count > max(2 * unit_row_count, _SLICING_ROW_THRESHOLD)
                and not self.file.location.is_remote
            ):
                # Slicing a very large row group lets all cores share the later passes over it.
                step = -(-unit_row_count // BATCH_ROWS) * BATCH_ROWS
                for skipped_row_count in range(0, group.row_count, step):
                    slice_row_count = min(step, group.row_count - skipped_row_count)
                    partition = replace(
                        template,
                        row_group_indices=(index,),
                        row_count=slice_row_count,
                        byte_count=group.byte_count,
                        skipped_row_count=skipped_row_count,
                    )
                    yield replace(partition, start_row=starts[index] + skipped_row_count)
            else:
                group_indices.append(index)
                row_count, byte_count = row_count + group.row_count, byte_count + group.byte_count
        if group_indices:
            yield replace(
                template,
                row_group_indices=tuple(group_indices),
                row_count=row_count,
                byte_count=byte_count,
                start_row=starts[group_indices[0]],
            )

    def _may_match(self, group: RowGroup, where: Node | None, types: Types) -> bool:
        if where is None or not group.ranges:
            return True
        ranges = {}
        for name, bounds in group.ranges.items():
            # A column read as another type sorts differently from its statistics.
            if (
                self.types[name] == types[name]
                or {self.types[name], types[name]} in _ORDER_COMPATIBLE_TYPES
            ):
                # A value that cannot be converted is reported when its row is read.
                with contextlib.suppress(DataError):
                    values = pa.chunked_array([bounds])
                    ranges[name] = decode_column(values, types[name], name, str(self.file))
        return may_match_rows(where, {}, ranges)


class ParquetInspector:
    """Reads footers, and reuses the previous file's column metadata if the schema is the same."""

    def __init__(self, request: ScanRequest) -> None:
        self._request = request
        self._cached_schema: (
            tuple[Any, ParquetInfo, dict[str, int], dict[str, pa.DataType]] | None
        ) = None

    def __call__(self, file: DataFile) -> ParquetInfo:
        footer = read_footer(file)
        metadata, cached = footer.metadata, self._cached_schema
        if cached is None or not _has_same_schema(cached[0], metadata):
            cached = self._cached_schema = (metadata, *self._inspect_schema(file, footer))
        _, info, indices, filter_types = cached
        groups = [
            _inspect_row_group(group, indices, filter_types, file.location.is_remote)
            for group in _iterate_row_groups(metadata)
        ]
        dictionary_columns = tuple(
            name
            for name in info.dictionary_columns
            if not _is_delta_encoded(metadata, indices[name])
        )
        return ParquetInfo(
            file, info.names, info.types, info.passthrough_types, dictionary_columns, groups, footer
        )

    def _inspect_schema(
        self, file: DataFile, footer: Footer
    ) -> tuple[ParquetInfo, dict[str, int], dict[str, pa.DataType]]:
        """Return the metadata without row groups, the leaf indices and the filter types."""
        request, metadata = self._request, footer.metadata
        schema, requested_names = metadata.schema.to_arrow_schema(), set(request.names)
        dtypes: dict[str, pa.DataType] = {}
        for index, name in enumerate(schema.names):
            if name in dtypes:
                raise DataError(f"{file} has two columns named {name!r}. Rename one of them.")
            if name in requested_names:
                dtypes[name] = _get_read_type(schema.field(index), metadata)
        index_names = get_index_names(schema)
        info = ParquetInfo(
            file,
            names=[name for name in schema.names if name not in index_names],
            types=infer_schema_types(schema, dtypes),
            passthrough_types={
                name: dtypes[name] for name in request.passthrough_columns if name in dtypes
            },
            dictionary_columns=tuple(
                name
                for name, dtype in dtypes.items()
                if is_text_type(dtype) and name in request.columns
            ),
            row_groups=(),
            footer=footer,
        )
        filter_types = {
            name: dtypes[name] for name in get_column_names(request.where) if name in dtypes
        }
        return info, find_leaf_indices(metadata, dtypes), filter_types


def _has_same_schema(first: Any, second: Any) -> bool:
    """Compare the key-value metadata too, since Arrow stores its more specific types there."""
    return bool(first.schema.equals(second.schema) and first.metadata == second.metadata)


def _is_delta_encoded(metadata: Any, column_index: int) -> bool:
    """Arrow cannot decode delta-encoded text into a dictionary."""
    chunks = (group.column(column_index) for group in _iterate_row_groups(metadata))
    return any(encoding.startswith("DELTA") for chunk in chunks for encoding in chunk.encodings)


def read_index_names(file: DataFile) -> list[str]:
    return get_index_names(read_footer(file).metadata.schema.to_arrow_schema())


def is_all_null(file: DataFile, name: str) -> bool:
    """Whether the statistics show only nulls, in which case the stored type is arbitrary."""
    metadata = read_footer(file).metadata
    index = find_leaf_indices(metadata, [name]).get(name)
    if index is None:
        return False
    counts = (
        (group.column(index).statistics, group.num_rows) for group in _iterate_row_groups(metadata)
    )
    return all(
        statistics and statistics.null_count == row_count for statistics, row_count in counts
    )


def _iterate_row_groups(metadata: Any) -> Iterator[Any]:
    return map(metadata.row_group, range(metadata.num_row_groups))


def _get_read_type(column: pa.Field, metadata: Any) -> pa.DataType:
    dtype = column.type
    if pa.types.is_dictionary(dtype):
        # Polars marks an Enum, whose order is declared, in the field's metadata.
        if any(key.startswith(b"_PL_ENUM") for key in column.metadata or ()):
            return pa.dictionary(dtype.index_type, dtype.value_type, ordered=True)
        if any(key.startswith(b"_PL_CATEGORICAL") for key in column.metadata or ()):
            return dtype.value_type
    elif pa.types.is_timestamp(dtype) and dtype.unit == "ns":
        index = find_leaf_indices(metadata, [column.name])[column.name]
        if metadata.schema.column(index).physical_type == "INT96":
            return pa.timestamp(INT96_UNIT, dtype.tz)
    return dtype


def _inspect_row_group(
    group: Any, indices: Mapping[str, int], filter_types: Mapping[str, pa.DataType], is_remote: bool
) -> RowGroup:
    byte_count = group.total_byte_size
    if is_remote:
        byte_count = sum(group.column(index).total_compressed_size for index in indices.values())
    ranges = {}
    for name, dtype in filter_types.items():
        if (
            name in indices
            and (bounds := _read_min_max(group.column(indices[name]), dtype)) is not None
        ):
            ranges[name] = bounds
    return RowGroup(group.num_rows, byte_count, ranges)


def _read_min_max(chunk: Any, dtype: pa.DataType) -> pa.Array | None:
    statistics = chunk.statistics
    if statistics is None or not statistics.has_min_max or chunk.physical_type == "INT96":
        return None
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    if pa.types.is_timestamp(dtype) or pa.types.is_date32(dtype):
        # Python's datetime represents neither nanoseconds nor every year.
        return pa.array([statistics.min_raw, statistics.max_raw], dtype)
    if infer_type(dtype) != "integer" and dtype not in _ORDERED_TYPES:
        return None
    bounds = [statistics.min, statistics.max]
    if is_text_type(dtype) and not all(bound.isascii() for bound in bounds):
        return None  # Unicode normalization may reorder the values.
    # Old writers include NaN in the statistics, which then are not valid bounds.
    return pa.array(bounds, dtype) if bounds[0] <= bounds[1] else None

"""A set of files as one table, with one type per column and hive partition keys as columns."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import pyarrow as pa

from bigglm.core.column_types import Type, Types
from bigglm.errors import DataError, UsageError, format_suggestion
from bigglm.formula.nodes import get_column_names
from bigglm.io import csv, parquet_metadata
from bigglm.io.arrow_conversion import select_passthrough_type, unify_arrow_types
from bigglm.io.csv_layout import normalize_name
from bigglm.io.csv_text import is_text_file
from bigglm.io.hive import PartitionKeys
from bigglm.io.listing import DataFile, list_files, require_unchanged
from bigglm.io.partitions import (
    Mapper,
    Partition,
    ScanPlan,
    ScanRequest,
    choose_unit_row_count,
    group_partitions,
)
from bigglm.io.schemas import override_types, resolve_type
from bigglm.io.storage import Location


class FileInfo(Protocol):
    """The metadata of one file. `passthrough_types` are Arrow types; `types` are type names."""

    @property
    def file(self) -> DataFile: ...

    @property
    def names(self) -> list[str]: ...

    @property
    def types(self) -> Mapping[str, str]: ...

    @property
    def passthrough_types(self) -> Mapping[str, pa.DataType]: ...

    @property
    def row_count(self) -> int: ...

    def create_partitions(
        self, request: ScanRequest, types: Types, keys: Mapping[str, Any], unit_row_count: int
    ) -> Iterator[Partition]: ...


@dataclass(frozen=True)
class FileSource:
    roots: tuple[Location, ...]
    types: Types
    require: str | None
    csv_options: csv.CsvOptions
    # A fixed listing that replaces a new one, and the subset of its files to read.
    listing: tuple[DataFile, ...] | None = None
    selected_files: frozenset[DataFile] | None = None

    def list_files(self) -> Sequence[DataFile]:
        return self.listing or list_files(self.roots, self.require)

    def get_column_names(self) -> list[str]:
        files = self.list_files()
        infos = map(self._create_inspector(ScanRequest([])), files)
        stored_names = next((info.names for info in infos if info.row_count), [])
        keys = PartitionKeys(files, ScanRequest([]), {}).values_by_key
        # A key with a single value may be only a component of the path, and not a column.
        return list(dict.fromkeys([*stored_names, *(key for key in keys if len(keys[key]) > 1)]))

    def plan_scan(self, request: ScanRequest, mapper: Mapper) -> ScanPlan:
        request = replace(
            request, expected_types=override_types(request.expected_types, self.types)
        )
        files = self.list_files()
        keys = PartitionKeys(files, request, self.types)
        files = [
            file for file in files if self.selected_files is None or file in self.selected_files
        ]
        is_remote = any(root.is_remote for root in self.roots)
        inspect_file = self._create_inspector(request)
        retained_files = keys.prune_files(files, request.where)
        inspected_infos: list[FileInfo] = mapper(
            inspect_file, retained_files or files[:1], is_remote
        )
        # A stored column takes precedence over a partition key of the same name, so that key cannot
        # prune files.
        shadowed_keys = [
            name
            for name in get_column_names(request.where)
            if any(name in info.types for info in inspected_infos)
        ]
        if (
            len(retained_files) < len(files)
            and (unpruned_files := keys.prune_files(files, request.where, shadowed_keys))
            != retained_files
        ):
            retained_files, inspected_infos = (
                unpruned_files,
                mapper(inspect_file, unpruned_files, is_remote),
            )
        infos = self._reconcile_csv(
            [info for info in inspected_infos if info.row_count] or inspected_infos
        )

        shared_types = {
            name: self._find_shared_type(name, infos) for name in request.passthrough_columns
        }
        typed_names = [
            name for name in request.names if name in request.columns or shared_types[name] is None
        ]
        types = {
            name: self._resolve_column_type(name, infos, keys, request) for name in typed_names
        }
        passthrough_types = {
            name: select_passthrough_type(dtype, types.get(name))
            for name, dtype in shared_types.items()
        }
        unit_row_count = choose_unit_row_count(sum(info.row_count for info in infos))
        partitions = [
            partition
            for info in infos
            if retained_files and info.row_count
            for partition in info.create_partitions(
                request, types, keys.get_key_values(info.file, info.types), unit_row_count
            )
        ]
        types = {name: types[name] for name in request.columns}
        return ScanPlan(
            group_partitions(partitions, types, passthrough_types),
            types,
            is_remote=is_remote,
            require_unchanged=functools.partial(require_unchanged, self.roots, retained_files),
            files=dict.fromkeys(files, False) | dict.fromkeys(retained_files, True),
        )

    def _reconcile_csv(self, infos: Sequence[FileInfo]) -> list[FileInfo]:
        csv_infos = [info for info in infos if isinstance(info, csv.CsvFile)]
        reconciled = iter(csv.reconcile_files(csv_infos, self.csv_options))
        return [next(reconciled) if isinstance(info, csv.CsvFile) else info for info in infos]

    def _create_inspector(self, request: ScanRequest) -> Callable[[DataFile], FileInfo]:
        return functools.partial(
            _inspect_file, request, self.csv_options, parquet_metadata.ParquetInspector(request)
        )

    def _find_shared_type(self, name: str, infos: Sequence[FileInfo]) -> pa.DataType | None:
        if name in self.types or any(name not in info.passthrough_types for info in infos):
            return None
        return unify_arrow_types(dict.fromkeys(info.passthrough_types[name] for info in infos))

    def _resolve_column_type(
        self, name: str, infos: Sequence[FileInfo], keys: PartitionKeys, request: ScanRequest
    ) -> Type:
        file_types = [
            (info.types.get(name) or keys.get_key_type(info.file, name), info.file)
            for info in infos
        ]
        files_without_column = [file for dtype, file in file_types if dtype is None]
        if not any(info.names for info in infos):
            raise DataError(f"{infos[0].file} is empty. Check the program that wrote it.")
        if len(files_without_column) == len(file_types):
            raise UsageError(
                f"There is no column {name!r} in {files_without_column[0]}. "
                f"{format_suggestion(name, [*infos[0].names, *keys.values_by_key])}"
            )
        if files_without_column:
            names = next(info.names for info in infos if info.file == files_without_column[0])
            variants = [other for other in names if normalize_name(other) == normalize_name(name)]
            remedy = "Add it, with nulls if necessary"
            if variants:
                remedy = (
                    f"That file has {variants[0]!r}, which differs by case or spaces. Rename it"
                )
            raise DataError(
                f"Column {name!r} is absent from {files_without_column[0]} "
                f"({len(files_without_column):,} of {len(file_types):,} files lack it). "
                f"{remedy}, or leave those files out."
            )
        stored_types = [(dtype, file) for dtype, file in file_types if dtype]
        expected, is_overridden = request.expected_types.get(name), name in self.types
        try:
            return resolve_type(name, stored_types, expected, is_overridden)
        except DataError:
            # Files where the column is all null may declare any type. Finding them rereads the
            # footers, so it is done only after a conflict.
            non_null_types = [pair for pair in stored_types if not _is_all_null(pair[1], name)]
            return resolve_type(name, non_null_types, expected, is_overridden)


def _is_all_null(file: DataFile, name: str) -> bool:
    return not is_text_file(file) and parquet_metadata.is_all_null(file, name)


def _inspect_file(
    request: ScanRequest,
    options: csv.CsvOptions,
    inspect_parquet: parquet_metadata.ParquetInspector,
    file: DataFile,
) -> FileInfo:
    if is_text_file(file):
        return csv.inspect_csv(file, request, options)
    return inspect_parquet(file)

"""CSV and TSV files as partitions: planned from a sample, then read and typed in batches."""

import codecs
import functools
import io
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bigglm.core.column_types import Types
from bigglm.errors import DataError, UsageError
from bigglm.io.csv_layout import (
    CsvLayout,
    detect_layout,
    drop_blank_rows,
    drop_repeated_headers,
    normalize_name,
)
from bigglm.io.csv_text import (
    copy_body,
    get_codec,
    read_fields,
    read_sample,
    write_temporary_file,
)
from bigglm.io.csv_totals import TOTAL_LABEL, drop_total_rows
from bigglm.io.csv_types import TextColumn, ValueFormat, infer_value_format
from bigglm.io.hive import append_key_columns, parse_keys
from bigglm.io.listing import DataFile
from bigglm.io.partitions import BATCH_ROWS, Partition, ScanRequest, Tables, build_columnless_table

# The length of the sample from which the header and the column types are inferred.
_SAMPLE_CHARACTERS = 500_000
_TYPICAL_COMPRESSION_RATIO = 4
# Besides the requested ones, this many text and numeric columns are searched for total rows.
_TOTAL_COLUMN_COUNT = 4
_CLASSIFICATION_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class CsvOptions:
    value_format: ValueFormat
    encoding: str = "utf-8"
    delimiter: str | None = None

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise UsageError(f"Unknown encoding {self.encoding!r}. Try cp1252 or utf-16.") from None


@dataclass(frozen=True)
class CsvFile:
    """The metadata of a CSV file, inferred from a sample at its start."""

    file: DataFile
    options: CsvOptions
    names: list[str]
    types: Mapping[str, str]
    row_count: int
    layout: CsvLayout
    # The index of each requested column's field.
    field_indices: Mapping[str, int] = field(default_factory=dict)
    # For each column of dates that are not ISO 8601, the keys of `DATE_FORMATS` that fit.
    date_orders: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The error for each column with several possible date orders, unless another file resolves it.
    date_errors: Mapping[str, str] = field(default_factory=dict)
    # Whether the sampled numbers have points, all of which could be thousands separators.
    has_ambiguous_points: bool = False
    # The fields that can have the label of a total row, and those that can have its sums.
    label_indices: Sequence[int] = ()
    number_indices: Sequence[int] = ()
    passthrough_types: Mapping[str, pa.DataType] = field(default_factory=dict)

    def create_partitions(
        self, request: ScanRequest, types: Types, keys: Mapping[str, Any], unit_row_count: int
    ) -> Iterator[Partition]:
        inferred_columns = set(request.columns) - set(request.expected_types)
        # A passthrough column stays text, so that no ID loses a leading zero.
        converted_types = {
            name: types[name]
            for name in self.types
            if name in request.columns or types[name] != "text"
        }
        yield CsvPartition(self, converted_types, inferred_columns, keys)


@dataclass(frozen=True)
class CsvPartition:
    info: CsvFile
    types: Types
    inferred_columns: set[str]
    keys: Mapping[str, Any]
    is_expensive_to_reread: bool = True
    download_bytes: int = 0
    start_row: int = 0

    @property
    def label(self) -> str:
        return str(self.info.file)

    @property
    def row_count(self) -> int:
        return self.info.row_count

    def open(self, columns: Sequence[str], batch_row_count: int) -> Tables:
        info = self.info
        with copy_body(info.file, info.options.encoding, info.layout.header_line_count) as path:
            read_rows = functools.partial(_read_rows, path, info.file, info.layout, batch_row_count)
            for cells in drop_total_rows(
                read_rows,
                info.label_indices,
                info.number_indices,
                info.options.value_format,
                self.label,
            ):
                arrays = {
                    name: self._convert_column(cells.column(index), name)
                    for name, index in info.field_indices.items()
                }
                yield append_key_columns(
                    pa.table(arrays) if arrays else build_columnless_table(len(cells)), self.keys
                )
        info.file.require_unchanged()

    def _convert_column(self, cells: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
        if name not in self.types:
            return cells
        date_order = next(iter(self.info.date_orders.get(name, ())), None)
        column = TextColumn(cells, self.info.options.value_format, name, self.label, date_order)
        if name in self.inferred_columns and self.types[name] == "text":
            column.validate_text()
        # `decode_column` converts timestamps to dates, in the time zone that the model expects.
        has_times = self.types[name] == "date" and self.info.types[name] == "timestamp"
        return column.convert_to("timestamp" if has_times else self.types[name])


def _read_rows(path: str, file: DataFile, layout: CsvLayout, batch_row_count: int) -> Tables:
    for table in read_fields(path, file, layout.delimiter, len(layout.names), batch_row_count):
        yield drop_repeated_headers(drop_blank_rows(table), layout, file)


def inspect_csv(file: DataFile, request: ScanRequest, options: CsvOptions) -> CsvFile:
    text = read_sample(file, options.encoding, _SAMPLE_CHARACTERS)
    layout = detect_layout(text, file, options.delimiter, request.names)
    names = [name for name in layout.names if name]
    if not names:
        return CsvFile(file, options, names, {}, 0, layout)
    body = "".join(io.StringIO(text, newline="").readlines()[layout.header_line_count :])
    with write_temporary_file("\n" * layout.header_line_count + body) as path:
        tables = list(_read_rows(path, file, layout, _SAMPLE_CHARACTERS))
    empty_column = pa.array([], pa.string())
    sample = (
        pa.concat_tables(tables)
        if tables
        else pa.table([empty_column] * len(layout.names), layout.names)
    )

    field_indices = _match_names(layout, request.names, file)
    columns = {
        name: TextColumn(
            _drop_total_labels(sample.column(index)), options.value_format, name, str(file)
        )
        for name, index in field_indices.items()
    }
    types = {
        name: column.infer_type(
            request.expected_types.get(name, None if name in request.columns else "text")
        )
        for name, column in columns.items()
    }
    numeric_columns = [columns[name] for name in columns if types[name] in ("integer", "number")]
    value_format = infer_value_format(numeric_columns, options.value_format, layout.delimiter)
    decimal_comma_format = replace(value_format, decimal=",", thousands=".")
    label_indices, number_indices = _classify_fields(sample, layout, field_indices.values())
    size = file.size * (_TYPICAL_COMPRESSION_RATIO if get_codec(file) else 1)
    info = CsvFile(
        file,
        replace(options, value_format=value_format),
        names,
        types,
        max(len(sample), len(sample) * size // _SAMPLE_CHARACTERS),
        layout,
        field_indices,
        has_ambiguous_points=value_format.decimal == "."
        and any(
            column.has_point() and column.is_numeric(decimal_comma_format)
            for column in numeric_columns
        ),
        label_indices=label_indices,
        number_indices=number_indices,
    )
    if info.has_ambiguous_points and not value_format.thousands:
        _reject_decimal_commas(sample, info)
    date_columns = {name: columns[name] for name in columns if types[name] in ("date", "timestamp")}
    date_orders = {name: column.find_date_orders() for name, column in date_columns.items()}
    ambiguous_names = [name for name in date_orders if len(date_orders[name]) > 1]
    if ambiguous_names and len(text) >= _SAMPLE_CHARACTERS // 2:
        date_orders |= _scan_date_orders(
            info, {name: date_orders[name] for name in ambiguous_names}
        )
    errors = {name: str(date_columns[name].build_date_order_error()) for name in ambiguous_names}
    return replace(info, date_orders=date_orders, date_errors=errors)


def _reject_decimal_commas(sample: pa.Table, info: CsvFile) -> None:
    """Decimal commas in a column that was not requested make 1.234 ambiguous in the others."""
    value_format = info.options.value_format
    for name, cells in zip(info.layout.names, sample.columns, strict=True):
        column = TextColumn(
            cells.slice(0, _CLASSIFICATION_SAMPLE_ROWS), value_format, name, str(info.file)
        )
        if infer_value_format([column], value_format, info.layout.delimiter).decimal == ",":
            raise DataError(
                f"Column {name!r} of {info.file} has decimal commas, so numbers such as 1.234 in "
                "other columns are ambiguous. If they are thousands, pass decimal=',' and "
                "thousands='.'; otherwise pass thousands=','."
            )


def _match_names(
    layout: CsvLayout, requested_names: Sequence[str], file: DataFile
) -> dict[str, int]:
    """Match each name exactly or else, unless it is a hive key, ignoring case and spaces."""
    hive_keys = parse_keys(file.location.address)
    indices_by_key: dict[str, list[int]] = {}
    for index, name in enumerate(layout.names):
        indices_by_key.setdefault(normalize_name(name), []).append(index)
    field_indices = {}
    for name in requested_names:
        variants = indices_by_key.get(normalize_name(name), [])
        indices = [index for index in variants if layout.names[index] == name]
        if not indices and name not in hive_keys:
            indices = [index for index in variants if layout.names[index] not in requested_names]
        if len(indices) > 1:
            raise DataError(f"{file} has two columns named {name!r}. Rename one of them.")
        if indices:
            field_indices[name] = indices[0]
    return field_indices


def _drop_total_labels(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """The label of a total row, in a column of dates or numbers, must not decide its type."""
    unlabelled_cells = cells.filter(pc.invert(pc.match_substring_regex(cells, TOTAL_LABEL)))
    return unlabelled_cells if len(unlabelled_cells) else cells


def _classify_fields(
    sample: pa.Table, layout: CsvLayout, requested_indices: Collection[int]
) -> tuple[list[int], list[int]]:
    """Return the indices of the fields that can label a total row, and of the numeric fields."""
    text_indices, number_indices = [], []
    for index, cells in enumerate(sample.slice(0, _CLASSIFICATION_SAMPLE_ROWS).columns):
        is_number = pc.match_substring_regex(cells, r"^\s*[-+]?[\d.,][\d.,'’\s\x{a0}eE+]*$")
        if 2 * pc.sum(is_number, min_count=0).as_py() > len(cells) - cells.null_count:
            number_indices += [index] if layout.names[index] else []
        elif cells.null_count < len(cells) or layout.names[index]:
            text_indices.append(index)

    def select_indices(indices: list[int]) -> list[int]:
        return sorted(
            {*indices[:_TOTAL_COLUMN_COUNT], *set(indices).intersection(requested_indices)}
        )

    return sorted({0, *select_indices(text_indices)}), select_indices(number_indices)


def _scan_date_orders(
    info: CsvFile, date_orders: dict[str, tuple[str, ...]]
) -> dict[str, tuple[str, ...]]:
    """Read beyond the sample until a date in each column determines the day/month order."""
    with copy_body(info.file, info.options.encoding, info.layout.header_line_count) as path:
        for table in _read_rows(path, info.file, info.layout, BATCH_ROWS):
            for name in [name for name in date_orders if len(date_orders[name]) > 1]:
                cells = table.column(info.field_indices[name])
                column = TextColumn(cells, info.options.value_format, name, str(info.file))
                date_orders[name] = column.find_date_orders() or date_orders[name]
            if all(len(candidates) == 1 for candidates in date_orders.values()):
                break
    return date_orders


def reconcile_files(infos: Sequence[CsvFile], options: CsvOptions) -> list[CsvFile]:
    """Resolve ambiguous date orders from the other files, and reject conflicts between files."""
    _reject_name_conflicts(infos)
    comma_file = next(
        (info.file for info in infos if info.options.value_format.decimal == ","), None
    )
    for info in infos:
        if comma_file and info.has_ambiguous_points and options.value_format.decimal == ".":
            raise DataError(
                f"{comma_file} has decimal commas, so numbers such as 1.234 in {info.file} are "
                "ambiguous. If they are thousands, pass decimal=',' and thousands='.'."
            )
    known_orders: dict[str, set[str]] = {}
    for info in infos:
        for name, candidates in info.date_orders.items():
            known_orders.setdefault(name, set()).update(candidates if len(candidates) == 1 else ())
    reconciled = []
    for info in infos:
        date_orders = dict(info.date_orders)
        for name, message in info.date_errors.items():
            date_orders[name] = tuple(known_orders[name].intersection(date_orders[name]))
            if len(date_orders[name]) != 1:
                raise DataError(message)
        reconciled.append(replace(info, date_orders=date_orders))
    return reconciled


def _reject_name_conflicts(infos: Sequence[CsvFile]) -> None:
    """Reject matching `X` to the requested column `x` if another file has both."""
    variants = {
        (name, info.layout.names[index]): info.file
        for info in infos
        for name, index in info.field_indices.items()
        if info.layout.names[index] != name
    }
    for (name, variant), file in variants.items():
        for info in infos:
            if name in info.names and variant in info.names:
                raise DataError(
                    f"Column {name!r} is absent from {file}, and {variant!r} is another column "
                    f"in {info.file}. Add {name!r}, or leave that file out."
                )

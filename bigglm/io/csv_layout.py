"""The position and meaning of a CSV file's header, and of its repetitions among the rows."""

import contextlib
import csv
import functools
import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigglm.errors import DataError
from bigglm.io.csv_text import build_field_count_error, detect_delimiter
from bigglm.io.listing import DataFile

_MAX_TITLE_ROWS = 50
_SAMPLE_RECORDS = 1000
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\1*\n', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,]*\d(?:[eE][-+]?\d+)?")
# Concatenation leaves a byte-order mark, and the quotes after it, in a repeated header.
_PADDING = ' \t\xa0\ufeff"'


@dataclass(frozen=True)
class CsvLayout:
    """How to split a file: `names` has one entry per field, "" for a field without a name."""

    delimiter: str
    header_line_count: int
    names: tuple[str, ...]


class _Record(NamedTuple):
    fields: list[str]
    last_line: int

    @property
    def filled_count(self) -> int:
        return sum(map(bool, self.fields))

    @property
    def number_pattern(self) -> list[bool]:
        return [bool(_NUMBER.fullmatch(field)) for field in self.fields]


def normalize_name(name: str) -> str:
    """Return the key under which names that differ by case, spaces or Unicode form are equal."""
    return " ".join(unicodedata.normalize("NFKC", name).strip(_PADDING).casefold().split())


def detect_layout(
    sample: str, file: DataFile, delimiter: str | None, requested_names: Collection[str]
) -> CsvLayout:
    """Find the header in `sample`, the start of `file`, by the names that it must contain."""
    if declaration := _SEPARATOR_LINE.match(sample):
        delimiter, sample = delimiter or declaration[1], "\n" + sample[declaration.end() :]
    if not sample.strip():
        return CsvLayout(",", 0, ())
    delimiter = (delimiter or detect_delimiter(sample, file)).replace("\\t", "\t")
    records = _parse_records(sample, delimiter)
    if not records:
        return CsvLayout(delimiter, 0, ())
    requested_keys = set(map(normalize_name, requested_names))
    leading_records = records[:_MAX_TITLE_ROWS]
    max_filled = max(record.filled_count for record in leading_records)
    # The header is the first row with the most requested names; a title fills few of its cells.
    scores = [
        (
            len(requested_keys & set(map(normalize_name, record.fields))),
            2 * record.filled_count > max_filled,
        )
        for record in leading_records
    ]
    index = scores.index(max(scores))
    header, body = records[index], records[index + 1 :]
    if not scores[index][0]:
        words = (
            word
            for record in leading_records
            for field in record.fields
            for word in re.split("[,;\t|]", field)
        )
        if requested_keys & set(map(normalize_name, words)):
            raise build_field_count_error(file, "they cannot be split like the header")
    elif body:
        _reject_data_above_header(records[:index], header, body[0], file)
    return CsvLayout(delimiter, header.last_line, _name_fields(header, body, file))


def _parse_records(sample: str, delimiter: str) -> list[_Record]:
    """Return the first non-blank records. Unlike DuckDB's, they may differ in length."""
    # The csv module takes only delimiters of one character.
    reader = csv.reader(
        io.StringIO(sample.replace(delimiter, "\x1f"), newline=""),
        delimiter="\x1f",
        skipinitialspace=True,
    )
    records = []
    # DuckDB later validates what this reader rejects, such as a field above its size limit.
    with contextlib.suppress(csv.Error):
        for row in itertools.islice(reader, _SAMPLE_RECORDS):
            fields = [field.replace("\x1f", delimiter).strip() for field in row]
            if any(fields):
                records.append(_Record(fields, reader.line_num))
    return records


def _reject_data_above_header(
    title: Sequence[_Record], header: _Record, first_row: _Record, file: DataFile
) -> None:
    names = set(header.fields) - {""}
    has_earlier_header = any(
        len(names.intersection(record.fields)) > 1 and any(following.number_pattern)
        for record, following in itertools.pairwise(title)
    )
    pattern = first_row.number_pattern
    data_row_count = sum(any(pattern) and record.number_pattern == pattern for record in title)
    # One or two lines such as "Year,2024" are metadata.
    if has_earlier_header or data_row_count > (2 if len(pattern) < 3 else 0):
        raise DataError(
            f"{file} has data rows above the header on line {header.last_line}. "
            "Save each section as its own file, with its header first."
        )


def _name_fields(header: _Record, body: Sequence[_Record], file: DataFile) -> tuple[str, ...]:
    names = header.fields
    named_count = max(index for index, name in enumerate(names, 1) if name)
    field_count = min((len(record.fields) for record in body), default=named_count)
    if field_count == len(names) + 1 and any(any(record.fields[len(names) :]) for record in body):
        if not _has_row_names(body):
            raise build_field_count_error(
                file,
                f"the header has {len(names)} fields and the rows have {field_count}, "
                "of which the first is not a row name",
            )
        return ("", *names)
    return tuple(names[: max(named_count, field_count)])


def _has_row_names(body: Sequence[_Record]) -> bool:
    """R's `write.table` omits the row names from the header. They are unique labels or integers."""
    labels = [record.fields[0] for record in body]
    if len(body[0].fields) == 2 and all(map(_NUMBER.fullmatch, labels)):
        # Two numbers could also be one with a decimal comma.
        return labels == [str(number) for number in range(1, len(labels) + 1)]
    has_fractions = all(map(_NUMBER.fullmatch, labels)) and not all(map(str.isdigit, labels))
    # R names the copies of row 7 "7.1", "7.2", ..., and writes row 7 too.
    has_copies = {label.partition(".")[0] for label in labels} <= set(labels)
    return all(labels) and len(set(labels)) == len(labels) and (has_copies or not has_fractions)


def drop_blank_rows(table: pa.Table) -> pa.Table:
    if not all(column.null_count for column in table.columns):
        return table
    return table.filter(functools.reduce(pc.or_, (column.is_valid() for column in table.columns)))


def drop_repeated_headers(table: pa.Table, layout: CsvLayout, file: DataFile) -> pa.Table:
    """Remove the copies of the header that concatenation leaves, and reject a different header."""
    named_indices = [index for index, name in enumerate(layout.names) if name]
    if len(named_indices) < 2:
        return table
    names = [layout.names[index] for index in named_indices]
    keys = pc.utf8_lower(pc.utf8_trim(pa.array(names), _PADDING))

    def find_name_indices(cells: pa.ChunkedArray) -> pa.ChunkedArray:
        return pc.index_in(pc.utf8_lower(pc.utf8_trim(cells, _PADDING)), keys)

    row_indices = pc.indices_nonzero(find_name_indices(table.column(named_indices[0])).is_valid())
    if not len(row_indices):
        return table
    candidates = table.take(row_indices)
    # Shape (candidates, names): the index of the name that each cell equals, or -1.
    matches = np.column_stack(
        [
            find_name_indices(candidates.column(index)).fill_null(-1).to_numpy()
            for index in named_indices
        ]
    )
    is_copy = (matches == pc.index_in(keys, keys).to_numpy()).all(axis=1)
    distinct_counts = (np.diff(np.sort(matches, axis=1), prepend=-1) > 0).sum(axis=1)
    for index in np.flatnonzero(~is_copy & (2 * distinct_counts > len(names)))[:1]:
        fields = [column[index].as_py() or "" for column in candidates.columns]
        raise DataError(
            f"{file} has a second header, {layout.delimiter.join(fields)[:80]!r}, that differs "
            "from the first. Save each section as its own file."
        )
    is_data = np.ones(len(table), bool)
    is_data[row_indices.to_numpy()[is_copy]] = False
    return table.filter(is_data)

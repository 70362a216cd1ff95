"""Detection of total and subtotal rows: labelled rows with the sums or means of other rows."""

import collections
import contextlib
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigglm.core.arrays import Floats
from bigglm.errors import DataError
from bigglm.io.csv_types import ValueFormat, parse_numbers_leniently
from bigglm.io.partitions import Tables

_AVERAGE_LABEL = r"\b(average|avg\.?|mean|mittelwert|durchschnitt|moyenne|promedio):?\s*$"
_TOTAL_WORD = (
    r"((sub|sous)?-?tota(l|ls|le|al)|sums?|(zwischen|gesamt)?summe|(ins)?gesamt|suma|somme)"
)
# "East total" names a sum, whereas "Total loss" and "All" are also common levels.
_EXPLICIT_LABEL = re.compile(rf"\b{_TOTAL_WORD}\W*$", re.IGNORECASE)
_GRAND_TOTAL_LABEL = re.compile(r"\s*(grand\s+)?totals?:?\s*", re.IGNORECASE)
TOTAL_LABEL = (
    rf"(?i)\b{_TOTAL_WORD}\b"
    r"|^\s*(\(?all\)?|overall|ergebnis|gesamtergebnis|итого|всего|[合总總小][计計]|합계):?\s*$"
    rf"|{_AVERAGE_LABEL}"
)
# A sum of fewer rows can equal another row by chance.
_MIN_BLOCK_ROWS = 5
# A total can span this many earlier subtotals, or start at the first row.
_MAX_BOUNDARIES = 1000
# A label with this many exact sums is treated as a total wherever it occurs.
_MIN_CONFIRMATIONS = 2
# An unlabelled or outdated total must exceed the data rows by this factor, in some column.
_MIN_TOTAL_RATIO = 1.2


class _Match(NamedTuple):
    row_index: int
    values: Floats
    is_conclusive: bool
    # Whether neither the label nor a second column rules out a chance match.
    is_ambiguous: bool = False


class _Comparison(NamedTuple):
    is_match: bool
    is_conclusive: bool
    # Whether several columns contain sums, or all columns that have a value do.
    is_corroborated: bool


class _Boundary(NamedTuple):
    """The running totals before row `row_index`, where a block of rows can start."""

    row_index: int
    sums: Floats
    value_counts: Floats


class _Candidate(NamedTuple):
    """A labelled row that does not summarize preceding rows, and the boundary that follows it."""

    label: str
    row_index: int
    values: Floats
    resolutions: Floats
    boundary: _Boundary


def drop_total_rows(
    read_tables: Callable[[], Tables],
    label_indices: Sequence[int],
    number_indices: Sequence[int],
    value_format: ValueFormat,
    file_name: str,
) -> Tables:
    """Yield the text tables of `read_tables()` without their total rows.

    A label in one of the columns `label_indices` starts a second reader. That reader runs until
    the label proves to be an ordinary level, or else to the end of the file.
    """
    if not number_indices:
        yield from read_tables()
        return
    detector = _TotalDetector(len(number_indices), file_name)

    def parse_columns(table: pa.Table) -> list[tuple[Floats, Floats]]:
        return [
            parse_numbers_leniently(table.column(index), value_format) for index in number_indices
        ]

    def read_labelled_tables() -> Generator[tuple[pa.Table, pa.Array | None]]:
        for table, is_last in _flag_last_table(read_tables()):
            is_unlabelled_total = (
                is_last
                and any(not table.column(index)[-1].is_valid for index in label_indices)
                and _ends_with_outlier(parse_columns(table))
            )
            yield table, _find_labels(table, label_indices, is_unlabelled_total)

    total_rows: list[int] | None = None
    offset = 0
    with contextlib.closing(read_labelled_tables()) as second_reader:
        for table, labels in read_labelled_tables():
            names = set() if labels is None else set(labels.unique().drop_null().to_pylist())
            while total_rows is None and not names <= detector.levels:
                if batch := next(second_reader, None):
                    detector.add_rows(parse_columns(batch[0]), batch[1])
                else:
                    total_rows = detector.get_total_rows()
            start, offset = offset, offset + len(table)
            if total_rows:
                table = table.filter(~np.isin(np.arange(start, offset), total_rows))
            yield table


def _ends_with_outlier(columns: Sequence[tuple[Floats, Floats]]) -> bool:
    """Whether the last row is large enough to be a sum, in some column."""
    magnitudes = (np.abs(np.nan_to_num(values, posinf=0.0, neginf=0.0)) for values, _ in columns)
    return any(
        magnitude[-1] > _MIN_TOTAL_RATIO * magnitude[:-1].max(initial=0.0)
        for magnitude in magnitudes
    )


def _flag_last_table(tables: Iterable[pa.Table]) -> Iterator[tuple[pa.Table, bool]]:
    previous = None
    for table in filter(len, tables):
        if previous is not None:
            yield previous, False
        previous = table
    if previous is not None:
        yield previous, True


def _find_labels(
    table: pa.Table, indices: Sequence[int], includes_last_row: bool
) -> pa.Array | None:
    """Return each row's total label or null, or None if there is none. The last row's may be ""."""
    labels = []
    for cells in map(table.column, indices):
        if not _contains_label(cells):
            continue
        values = cells.unique()
        matches = values.filter(pc.match_substring_regex(values, TOTAL_LABEL))
        if len(matches):
            labels.append(pc.if_else(pc.is_in(cells, matches), cells, None).combine_chunks())
    if includes_last_row:
        labels.append(pa.concat_arrays([pa.nulls(len(table) - 1, pa.string()), pa.array([""])]))
    return pc.coalesce(*labels) if labels else None


def _contains_label(cells: pa.ChunkedArray) -> bool:
    """Search all cells as the lines of one string, which avoids a regex call for each cell."""
    values = cells.drop_null().combine_chunks()
    lines = pc.binary_join(pa.ListArray.from_arrays([0, len(values)], values), "\n")
    return bool(pc.match_substring_regex(lines, f"(?m){TOTAL_LABEL}")[0].as_py())


class _TotalDetector:
    """Compares labelled rows with the running sums of the data rows, in one pass.

    Each vector has one entry per numeric column. A label is an ordinary level, such as
    "Total loss", as soon as one of its rows is a sum of neither preceding nor following rows.
    """

    def __init__(self, column_count: int, file_name: str) -> None:
        self._file_name = file_name
        self._row_count = 0
        self._sums = np.zeros(column_count)
        self._value_counts = np.zeros(column_count)
        self._max_abs = np.zeros(column_count)
        self._has_fractions = np.zeros(column_count, bool)
        self._origin = self._get_boundary(0)
        # The boundary that follows each total.
        self._boundaries: collections.deque[_Boundary] = collections.deque(maxlen=_MAX_BOUNDARIES)
        self._matches: dict[str, list[_Match]] = {}
        self.levels: set[str] = set()
        self._first_row: tuple[Floats, Floats, str] | None = None
        # The latest labelled row, if it may be the subtotal of the rows that follow it.
        self._candidate: _Candidate | None = None
        self._leading_matches: dict[str, list[_Match]] = {}
        # Rows that are not sums, but are the only ones so far with a label such as "Grand total".
        self._unmatched_totals: dict[str, _Candidate] = {}

    def add_rows(self, columns: Sequence[tuple[Floats, Floats]], labels: pa.Array | None) -> None:
        """Add a batch. Each column is (values, resolutions), as from `parse_numbers_leniently`."""
        values, resolutions = (np.column_stack(arrays) for arrays in zip(*columns, strict=True))
        start = 0
        if labels is not None:
            is_level = pc.is_in(labels, pa.array(self.levels, pa.string()))
            indices = pc.indices_nonzero(pc.and_not(labels.is_valid(), is_level))
            for index, label in zip(
                indices.to_pylist(), labels.take(indices).to_pylist(), strict=True
            ):
                if label in self.levels:
                    continue
                self._add_data_rows(values[start:index])
                start = index
                self._resolve_candidate()
                if previous := self._unmatched_totals.pop(label, None):
                    self._add_level(previous)
                if label in self.levels:
                    continue
                if not self._row_count:
                    # This row may be a total above the data, which only the final sums can show.
                    self._first_row = values[index], resolutions[index], label
                    self._boundaries.append(self._get_boundary(1))
                    self._row_count, start = 1, index + 1
                elif self._classify_row(label, values[index], resolutions[index]):
                    self._row_count, start = self._row_count + 1, index + 1
                elif label not in self.levels:
                    self._add_candidate(label, values[index], resolutions[index])
                    start = index + 1
        self._add_data_rows(values[start:])

    def _get_boundary(self, row_index: int) -> _Boundary:
        return _Boundary(row_index, self._sums, self._value_counts)

    def _add_data_rows(self, values: Floats) -> None:
        finite_values = np.nan_to_num(values, posinf=0.0, neginf=0.0)
        self._row_count += len(values)
        self._sums = self._sums + finite_values.sum(axis=0)
        self._value_counts = self._value_counts + np.isfinite(values).sum(axis=0)
        self._max_abs = np.maximum(self._max_abs, np.abs(finite_values).max(axis=0, initial=0.0))
        self._has_fractions |= (finite_values % 1 != 0).any(axis=0)

    def _add_candidate(self, label: str, values: Floats, resolutions: Floats) -> None:
        """Add a row as data, but exclude it from `_max_abs` until its label is a level."""
        row_index, max_abs = self._row_count, self._max_abs
        self._add_data_rows(values[None])
        self._max_abs = max_abs
        boundary = self._get_boundary(row_index + 1)
        self._candidate = _Candidate(label, row_index, values, resolutions, boundary)

    def _resolve_candidate(self) -> None:
        """Compare the candidate with the sums of the rows that were added after it."""
        row, self._candidate = self._candidate, None
        if row is None:
            return
        comparison = self._compare_row(row.label, row.values, row.resolutions, [row.boundary])
        if comparison.is_match and (
            comparison.is_corroborated or _EXPLICIT_LABEL.search(row.label)
        ):
            match = _Match(row.row_index, row.values, comparison.is_conclusive)
            self._leading_matches.setdefault(row.label, []).append(match)
        elif _GRAND_TOTAL_LABEL.fullmatch(row.label) and row.label not in self._leading_matches:
            self._unmatched_totals[row.label] = row
        else:
            self._add_level(row)

    def _add_level(self, row: _Candidate) -> None:
        self.levels.add(row.label)
        magnitudes = np.abs(np.nan_to_num(row.values, posinf=0.0, neginf=0.0))
        self._max_abs = np.maximum(self._max_abs, magnitudes)

    def _compare_row(
        self, label: str, values: Floats, resolutions: Floats, starts: Sequence[_Boundary]
    ) -> _Comparison:
        is_average = re.search(_AVERAGE_LABEL, label, re.IGNORECASE)
        compare = self._compare_means if is_average else self._compare_sums
        return compare(values, resolutions, starts)

    def _compare_sums(
        self, values: Floats, resolutions: Floats, starts: Sequence[_Boundary]
    ) -> _Comparison:
        """Compare `values` with the sums since each of `starts`."""
        row_counts = self._row_count - np.array([start.row_index for start in starts])
        sums = self._sums - np.array([start.sums for start in starts])
        # The total and each summand are rounded to the unit of the last decimal place.
        summand_error = np.sqrt(row_counts)[:, None] * np.where(resolutions < 1, resolutions, 0.0)
        tolerance = (
            resolutions / 2 + summand_error * self._has_fractions + 1e-12 * np.abs(self._sums)
        )
        is_equal = np.abs(sums - values) <= tolerance
        is_nonzero = (np.abs(values) > 4 * tolerance) | ((sums == values) & (values != 0))
        is_evidence = is_equal & is_nonzero
        all_equal = (is_equal | np.isnan(values)).all(axis=1) & is_equal.any(axis=1)
        exceeds_data = (is_evidence & (np.abs(values) > self._max_abs)).any(axis=1)
        is_conclusive = (exceeds_data & (row_counts >= _MIN_BLOCK_ROWS)) | (
            all_equal & (is_evidence.sum(axis=1) > 1) & (row_counts > 1)
        )
        is_match = (all_equal | is_evidence.any(axis=1)) & (row_counts > 0)
        is_corroborated = is_match & (all_equal | (is_evidence.sum(axis=1) > 1))
        return _Comparison(
            bool(is_match.any()), bool(is_conclusive.any()), bool(is_corroborated.any())
        )

    def _compare_means(
        self, values: Floats, resolutions: Floats, starts: Sequence[_Boundary]
    ) -> _Comparison:
        """Compare `values` with the means since each of `starts`. Every value must be a mean."""
        counts = self._value_counts - np.array([start.value_counts for start in starts])
        sums = self._sums - np.array([start.sums for start in starts])
        means = sums / np.where(counts > 0, counts, np.nan)
        has_decimals = resolutions < 1
        # The mean and each summand are rounded to the unit of the last decimal place.
        summand_error = resolutions * has_decimals * self._has_fractions / np.sqrt(counts.clip(1))
        tolerance = resolutions / 2 + summand_error / 2 + 1e-9 * np.abs(means)
        is_equal = np.abs(means - values) <= tolerance
        # A data row often equals a mean that is zero, rounded to an integer, or of a constant.
        is_evidence = is_equal & (values != 0) & (np.abs(values) < self._max_abs - tolerance)
        is_evidence &= has_decimals | (means == values)
        is_match = (is_equal | np.isnan(values)).all(axis=1) & is_evidence.any(axis=1)
        is_evidence &= has_decimals & (counts >= _MIN_BLOCK_ROWS)
        is_fraction_of_integers = is_evidence & ~self._has_fractions & (values != np.floor(values))
        is_conclusive = (is_evidence.sum(axis=1) > 1) | is_fraction_of_integers.any(axis=1)
        return _Comparison(bool(is_match.any()), bool((is_match & is_conclusive).any()), True)

    def _classify_row(self, label: str, values: Floats, resolutions: Floats) -> bool:
        """Record the next row, and return whether it is excluded from the running sums."""
        starts = [self._origin, *self._boundaries]
        if self._first_row is not None:
            first_values = self._first_row[0]
            starts[0] = _Boundary(0, -np.nan_to_num(first_values), -1.0 * np.isfinite(first_values))
        is_match, is_conclusive, is_corroborated = self._compare_row(
            label, values, resolutions, starts
        )
        if is_match and (label or is_conclusive) and label not in self._leading_matches:
            is_ambiguous = not (is_corroborated or _EXPLICIT_LABEL.search(label))
            self._matches.setdefault(label, []).append(
                _Match(self._row_count, values, is_conclusive, is_ambiguous)
            )
            self._boundaries.append(self._get_boundary(self._row_count + 1))
            return True
        matches = self._matches.pop(label, [])
        confirmation_count = sum(match.is_conclusive for match in matches)
        if confirmation_count >= _MIN_CONFIRMATIONS:
            raise DataError(
                f"Data row {self._row_count + 1:,} of {self._file_name} is labelled {label!r} like "
                "the subtotal rows above it, but it is not the sum or mean of the preceding rows. "
                "Delete the total rows."
            )
        for match in matches:
            self._sums = self._sums + np.nan_to_num(match.values)
            self._value_counts = self._value_counts + np.isfinite(match.values)
        if matches:
            self.levels.add(label)
        return False

    def _build_row_error(self, row_index: int, label: str, reason: str) -> DataError:
        return DataError(
            f"Data row {row_index + 1:,} of {self._file_name} is labelled {label!r} and {reason}. "
            "Delete the row if it is a total, or change its label if it is data."
        )

    def _reject_unsupported_totals(self) -> None:
        """Raise `DataError` for a subtotal above its group, or an outdated grand total."""
        for label, matches in self._leading_matches.items():
            conclusive = [match for match in matches if match.is_conclusive]
            if len(conclusive) >= (_MIN_CONFIRMATIONS if label in self.levels else 1):
                reason = "summarizes the rows below it, like a subtotal above its group"
                raise self._build_row_error(conclusive[0].row_index, label, reason)
        for label, row in self._unmatched_totals.items():
            exceeds_data = np.abs(row.values) > _MIN_TOTAL_RATIO * self._max_abs
            if self._row_count > _MIN_BLOCK_ROWS and exceeds_data.any():
                reason = "exceeds all other rows without being their sum, like an outdated total"
                raise self._build_row_error(row.row_index, label, reason)

    def get_total_rows(self) -> list[int]:
        """Return the indices of the total rows. Without one conclusive match there are none."""
        self._resolve_candidate()
        self._reject_unsupported_totals()
        matches = [(label, match) for label, group in self._matches.items() for match in group]
        if self._first_row is not None and self._first_row[2] not in self.levels:
            values, resolutions, label = self._first_row
            comparison = self._compare_row(
                label, values, resolutions, [self._origin._replace(row_index=1)]
            )
            if comparison.is_conclusive:
                is_ambiguous = not (comparison.is_corroborated or _EXPLICIT_LABEL.search(label))
                matches.append((label, _Match(0, values, True, is_ambiguous)))
        if not any(match.is_conclusive for _, match in matches):
            return []
        ambiguous = [(label, match) for label, match in matches if match.is_ambiguous]
        if ambiguous and sum(match.is_conclusive for _, match in ambiguous) < _MIN_CONFIRMATIONS:
            label, match = ambiguous[0]
            reason = "contains the total of other rows in only one of its numeric columns"
            raise self._build_row_error(match.row_index, label, reason)
        return [match.row_index for _, match in matches]

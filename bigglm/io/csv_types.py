"""Type inference and conversion for the text cells of a CSV file. Ambiguity is an error."""

import contextlib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigglm.core.arrays import Floats
from bigglm.core.column_types import TIME_TYPE_NAMES, Type
from bigglm.errors import DataError, UsageError
from bigglm.io.csv_dates import find_date_orders, parse_dates
from bigglm.io.hive import get_numeric_level_type
from bigglm.io.schemas import infer_type

_DEFAULT_NULL_VALUES = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)$"
# Text that looks like a number, whether or not it parses as one.
_NUMBER_LIKE = (
    r"(?i)^[-+−(']*[$€£¥]?\s?[-+−]?[.,]?\d[\d.,'’ \x{a0}\x{202f}]*(e[-+]?\d+)?\s?[-%$€£¥)]?$"
)
_FULL_WIDTH_NUMBER = r"^[-\x{ff0d}]?[\x{ff10}-\x{ff19}][.,\x{ff0c}\x{ff0e}\x{ff10}-\x{ff19}]*$"
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*"
_DATE_LIKE = (
    r"^(\d{1,4}[-/]\d\d?[-/]\d{2,4}|\d{4}[-/]\d\d?[-/]\d)([ T].*)?$"
    r"|^(\d\d?\.\d\d?\.\d{4}|\d{4}\.\d\d?\.\d\d?)( .*)?$"
    rf"|^(\d{{1,4}}[-/ ]?{_MONTH}[-/ ]?|{_MONTH} \d\d?,? )\d{{2,4}}( .*)?$"
)
_NUMBER_WITH_UNIT = r"^(?P<before>(?:[A-Z]{3} )?)[-+]?\d[\d.,]*(?P<after> ?[^\d.,]{0,12})$"
# Up to this many distinct values, text such as "36 months" is treated as a label.
_MAX_LABEL_COUNT = 12
_BOOLEAN = r"(?i)^(true|false)$"
_DATE = r"^\d{4}-\d\d-\d\d$"
_TIMESTAMP = r"^\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d(:?\d\d)?)?)?$"
_PATTERNS = {"boolean": _BOOLEAN, "date": _DATE, "timestamp": _TIMESTAMP}
_ARROW_TYPES = {
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "date": pa.date32(),
}
_SEPARATOR_HINT = (
    "For decimal commas pass decimal=',' (--decimal ,), "
    "and for a thousands separator pass it, as in thousands=',' (--thousands ,)"
)
# Pairs of decimal separator and thousands separator, in order of preference.
_SEPARATOR_PAIRS = (
    *((".", separator) for separator in (None, ",", " ", "'", "’")),
    *((",", separator) for separator in (None, ".", " ")),
)
# Columns with more distinct values are identifiers, in which case can be significant.
_MAX_CHECKED_LEVELS = 1000
# Case can also be significant in shorter codes, such as the genotypes "AA" and "Aa".
_MIN_WORD_LENGTH = 3
_NULL_HINT = "Correct it, or list the words that mean missing in null_values=[...] (--null-value)"


@dataclass(frozen=True)
class ValueFormat:
    """The number format and null values of a CSV file. An empty cell is always missing."""

    decimal: str = "."
    thousands: str | None = None
    null_values: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (".", ",") or self.decimal == self.thousands:
            raise UsageError(
                "decimal must be '.' or ',', and differ from thousands, not "
                f"decimal={self.decimal!r} with thousands={self.thousands!r}."
            )


class TextColumn:
    """A sample or batch of one column's cells, before conversion from text."""

    def __init__(
        self,
        cells: pa.ChunkedArray,
        value_format: ValueFormat,
        name: str,
        file: str,
        date_order: str | None = None,
    ) -> None:
        self._value_format, self._name, self._file = value_format, name, file
        self._date_order = date_order
        self._raw_cells = pc.utf8_trim_whitespace(cells)
        nulls = (
            _DEFAULT_NULL_VALUES if value_format.null_values is None else value_format.null_values
        )
        self._cells = pc.if_else(
            pc.is_in(self._raw_cells, pa.array(["", *nulls])), None, self._raw_cells
        )

    def infer_type(self, expected: Type | None) -> str:
        """Return the column's `Type`, or "null" if every cell is missing."""
        non_null = self._cells.drop_null()
        if expected == "integer":
            # A model that was fitted to integers can still be applied to fractional values.
            return _infer_numeric_type(non_null)
        if expected == "number":
            return infer_type(pa.float64())
        if expected and expected not in TIME_TYPE_NAMES:
            return expected
        if not len(non_null):
            return "null"
        if expected or _all_match(non_null, _TIMESTAMP):
            return _infer_time_type(non_null)
        if _all_match(non_null, _BOOLEAN):
            return "boolean"
        if not _is_mostly_numeric(non_null):
            return "text"
        if _is_mostly_dates(non_null):
            return _infer_time_type(non_null)
        if _all_match(non_null, r"^\(.*\)$"):
            raise self._build_error(
                f"only values in parentheses, like {non_null[0].as_py()!r}, which may be negative. "
                f"If so, pass types={{{self._name!r}: 'number'}}; {self._factor_hint}"
            )
        if zero_padded := _find_first_match(non_null, r"^0\d+$"):
            raise self._build_error(
                f"{zero_padded!r}, which may be a code or a number. Choose with "
                f"types={{{self._name!r}: 'text'}} or 'number' (--type {self._name}=text)"
            )
        return _infer_numeric_type(non_null)

    def find_date_orders(self) -> tuple[str, ...]:
        """Return the keys of `DATE_FORMATS` that fit best; none if the cells are ISO 8601."""
        non_null = self._cells.drop_null()
        is_iso = not len(non_null) or _all_match(non_null, _TIMESTAMP)
        return () if is_iso else find_date_orders(non_null, self._file)

    def build_date_order_error(self) -> DataError:
        return self._build_error(
            f"ambiguous dates such as {_find_first_match(self._cells, _DATE_LIKE)!r}: no number "
            "above 12 distinguishes the day from the month. Write them as 2024-12-31; "
            f"{self._factor_hint}"
        )

    def is_numeric(self, value_format: ValueFormat) -> bool:
        """Whether every cell is missing or a number with the separators of `value_format`."""
        try:
            _normalize_numbers(self._cells, value_format).cast(pa.float64())
        except pa.ArrowInvalid:
            return False
        return True

    def has_point(self) -> bool:
        return bool(pc.any(pc.match_substring(self._cells, ".")).as_py())

    def validate_text(self) -> None:
        """Reject a column inferred as text that later has numbers, or variants of one level."""
        non_null = self._cells.drop_null()
        if len(non_null) > 100 and _is_mostly_numeric(non_null):
            self.convert_to("number")
            raise self._build_error(
                f"text in its first rows and numbers later. {_NULL_HINT}; {self._factor_hint}"
            )
        levels = non_null.unique()
        levels_by_key: dict[str, str] = {}
        for level in levels.to_pylist() if len(levels) <= _MAX_CHECKED_LEVELS else ():
            text = unicodedata.normalize("NFC", level)
            key = " ".join(unicodedata.normalize("NFKC", text).split()).removesuffix(".")
            key = key.casefold() if len(key) >= _MIN_WORD_LENGTH else key
            if levels_by_key.setdefault(key, text) != text:
                raise self._build_error(
                    f"both {levels_by_key[key]!r} and {text!r}, which differ only by case, spaces, "
                    "character width or a final period. Correct one, or keep them as two levels "
                    f"with types={{{self._name!r}: 'text'}} (--type {self._name}=text)"
                )

    def convert_to(self, dtype: Type) -> pa.ChunkedArray:
        if level_type := get_numeric_level_type(dtype):
            is_boolean = level_type == "boolean"
            return self.convert_to(
                level_type if is_boolean else _infer_numeric_type(self._cells.drop_null())
            )
        if dtype in ("text", "category"):
            self._reject_ambiguous_na()
            return self._cells
        if dtype in ("date", "timestamp") and self._date_order:
            return self._convert_dates(dtype, self._date_order)
        cells = self._cells
        if dtype in ("integer", "number"):
            with contextlib.suppress(pa.ArrowInvalid):
                return _normalize_separators(cells, self._value_format).cast(_ARROW_TYPES[dtype])
            cells = _normalize_numbers(cells, self._value_format)
        try:
            return cells.cast(
                _infer_timestamp_type(cells) if dtype == "timestamp" else _ARROW_TYPES[dtype]
            )
        except pa.ArrowInvalid as error:
            is_valid = pc.match_substring_regex(cells, _PATTERNS.get(dtype, _NUMBER))
            invalid_cells = self._cells.filter(pc.invert(is_valid))
            description = (
                self._describe_invalid_cell(invalid_cells[0].as_py(), dtype)
                if len(invalid_cells)
                else f"an invalid value: {error}"
            )
            raise self._build_error(f"{description}; {self._factor_hint}") from None

    def _convert_dates(self, dtype: Type, date_order: str) -> pa.ChunkedArray:
        timestamps = parse_dates(self._cells, date_order, self._file)
        is_invalid = timestamps.is_null()
        if dtype == "date":
            is_invalid = pc.or_(is_invalid, pc.match_substring(self._cells, ":"))
        invalid = self._cells.filter(is_invalid).drop_null()
        if len(invalid):
            raise self._build_error(
                f"{self._describe_invalid_cell(invalid[0].as_py(), dtype)}; {self._factor_hint}"
            )
        return timestamps if dtype == "timestamp" else timestamps.cast(pa.date32())

    def _reject_ambiguous_na(self) -> None:
        """Reject "NA" among upper-case codes, where it may mean North America or Namibia."""
        if (
            self._value_format.null_values is None
            and pc.any(pc.equal(self._raw_cells, "NA")).as_py()
        ):
            levels = self._cells.drop_null().unique()
            if len(levels) and _all_match(levels, "^[A-Z]{2,5}$"):
                raise self._build_error(
                    "'NA' among other codes, so it may be a code or a missing value. "
                    "Pass null_values=[] (--null-value '') or null_values=['NA']"
                )

    def _describe_invalid_cell(self, cell: str, dtype: Type) -> str:
        if re.match(_DATE_LIKE, cell):
            return (
                f"the date {cell!r}, which is invalid, has a year of two digits, or differs in "
                "format from other cells. Write a column's dates all as 2024-12-31, or with times"
            )
        hint = _SEPARATOR_HINT if re.fullmatch(r"[-+]?\d[\d.,'’\s]*", cell) else _NULL_HINT
        if re.fullmatch(r"[-+]?([$€£¥]\s?-?\d[\d.,]*|\d[\d.,]*\s?[%$€£¥])", cell):
            hint = "Save the column as plain numbers, without currency or percent signs"
        is_unique = pc.sum(pc.equal(self._cells, cell)).as_py() == 1
        if is_unique and self._cells[0].as_py() == cell and not re.search(r"\d|^#.", cell):
            hint = f"A row of units below the header is not data. {hint}"
        return f"{cell!r} where {dtype}s are expected. {hint}"

    @property
    def _factor_hint(self) -> str:
        return f"for a factor, pass types={{{self._name!r}: 'text'}} (--type {self._name}=text)"

    def _build_error(self, description: str) -> DataError:
        return DataError(f"Column {self._name!r} of {self._file} has {description}.")


def infer_value_format(
    columns: Sequence[TextColumn], value_format: ValueFormat, delimiter: str
) -> ValueFormat:
    """Return `value_format` with the separators that the numeric `columns` imply.

    Separators that the user set are retained. So are the defaults if the cells match them, match no
    separators, or match both decimal separators, as "1,234" does.
    """
    if value_format.decimal != "." or value_format.thousands:
        return value_format
    candidates: dict[str, ValueFormat] = {}
    for decimal, thousands in _SEPARATOR_PAIRS:
        candidate = replace(value_format, decimal=decimal, thousands=thousands)
        if all(column.is_numeric(candidate) for column in columns):
            if candidate == value_format:
                return value_format
            candidates.setdefault(decimal, candidate)
    # In a comma-separated file, "1,2" can be a list of codes.
    if len(candidates) != 1 or ("," in candidates and delimiter == ","):
        return value_format
    return candidates.popitem()[1]


def parse_numbers_leniently(
    cells: pa.ChunkedArray, value_format: ValueFormat
) -> tuple[Floats, Floats]:
    """Return the values (NaN for other text) and their resolutions, such as 0.01 for "1.25"."""
    texts = _normalize_separators(pc.utf8_trim_whitespace(cells), value_format)
    texts = pc.if_else(pc.match_substring_regex(texts, _NUMBER), texts, None)
    point_indices = pc.find_substring(texts, ".").fill_null(-1).to_numpy()
    lengths = pc.binary_length(texts).fill_null(0).to_numpy()
    decimal_counts = np.where(point_indices < 0, 0, lengths - point_indices - 1)
    return texts.cast(pa.float64()).to_numpy(), 10.0**-decimal_counts


def _normalize_separators(cells: pa.ChunkedArray, value_format: ValueFormat) -> pa.ChunkedArray:
    if separator := value_format.thousands:
        separator = r"[ \x{a0}\x{202f}]" if separator.isspace() else re.escape(separator)
        # A separator that is not between digit groups must fail to parse: 1,5 is not 15.
        fraction_pattern = rf"([{value_format.decimal}]\d*)?"
        grouped_pattern = (
            rf"^[-+(]?[1-9]\d{{0,2}}({separator}\d{{2,3}})*{separator}\d{{3}}"
            rf"{fraction_pattern}[-)]?$"
        )
        ungrouped = pc.replace_substring_regex(cells, separator, "")
        cells = pc.if_else(pc.match_substring_regex(cells, grouped_pattern), ungrouped, cells)
    if value_format.decimal == ",":
        # A remaining point must fail to parse, and not be read as the decimal separator.
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    return cells


def _normalize_numbers(cells: pa.ChunkedArray, value_format: ValueFormat) -> pa.ChunkedArray:
    """Also rewrite full-width characters and the other notations of negative numbers."""
    # NFKC would also turn the exponent of "10²" into a digit.
    is_full_width = pc.match_substring_regex(cells, r"^[\x{20}-\x{7e}\x{ff01}-\x{ff5e}]*$")
    cells = pc.if_else(is_full_width, pc.utf8_normalize(cells, "NFKC"), cells)
    cells = _normalize_separators(pc.replace_substring(cells, "−", "-"), value_format)
    # Without decimals, "(1)" and "1-" can be labels.
    return pc.replace_substring_regex(cells, r"^(?:\((\d*\.\d+)\)|(\d*\.\d+)-)$", r"-\1\2")


def _is_mostly_dates(non_null: pa.ChunkedArray) -> bool:
    values = non_null.unique()
    return bool(2 * pc.sum(pc.match_substring_regex(values, _DATE_LIKE)).as_py() >= len(values))


def _all_match(non_null: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(non_null, pattern)).as_py())


def _find_first_match(cells: pa.ChunkedArray, pattern: str) -> str | None:
    matches = cells.filter(pc.match_substring_regex(cells, pattern))
    return matches[0].as_py() if len(matches) else None


def _infer_numeric_type(non_null: pa.ChunkedArray) -> Type:
    # Floats hold integers exactly only up to 15 digits.
    is_long_integer = _all_match(non_null, r"^-?\d+$") and _find_first_match(non_null, r"\d{16}")
    return infer_type(pa.int64() if is_long_integer else pa.float64())


def _infer_time_type(non_null: pa.ChunkedArray) -> Type:
    return infer_type(
        _infer_timestamp_type(non_null) if _find_first_match(non_null, ":") else pa.date32()
    )


def _infer_timestamp_type(cells: pa.ChunkedArray) -> pa.DataType:
    # Nanosecond timestamps cannot represent 9999-12-31, so they are used only if needed.
    unit = "ns" if _find_first_match(cells, r"\.\d{7}") else "us"
    return pa.timestamp(
        unit, "UTC" if _find_first_match(cells, r":\d\d(\.\d+)?(Z|[-+]\d\d)") else None
    )


def _is_mostly_numeric(non_null: pa.ChunkedArray) -> bool:
    """Whether most rows or most distinct values look numeric: "unknown" can fill most rows."""
    values, counts = non_null.value_counts().flatten()
    is_numeric = pc.match_substring_regex(
        values, f"{_NUMBER_LIKE}|{_FULL_WIDTH_NUMBER}|{_DATE_LIKE}"
    )
    numeric_row_count = pc.sum(counts.filter(is_numeric)).as_py() or 0
    return bool(
        2 * numeric_row_count >= len(non_null)
        or 2 * is_numeric.true_count > len(values)
        or _has_common_unit(values)
    )


def _has_common_unit(values: pa.Array) -> bool:
    """Whether `values` are many numbers with the same unit, as in "75 kW" or "CHF 12.50"."""
    units = pc.extract_regex(values, _NUMBER_WITH_UNIT).drop_null()
    if len(units) <= max(_MAX_LABEL_COUNT, len(values) // 2):
        return False
    return all(len(affixes.unique()) == 1 for affixes in units.flatten())

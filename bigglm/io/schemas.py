"""Column types from Arrow schemas, and one type for each column across all files."""

import json
import re
import zoneinfo
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
import pyarrow as pa

from bigglm.core.column_types import (
    MIXED_ZONES,
    NAIVE_ZONE,
    TIME_TYPE_NAMES,
    TYPE_NAMES,
    ColumnType,
    Type,
    Types,
    to_column_type,
)
from bigglm.errors import DataError, require_choice

_SYNONYMS = {"str": "text", "string": "text", "int": "integer", "int64": "integer"}
_SYNONYMS |= {"float": "number", "float64": "number", "double": "number", "bool": "boolean"}
_SYNONYMS |= {"factor": "category", "datetime": "timestamp"}
# Types that can be promoted to each other, narrowest first.
_PROMOTION_ORDERS = (("boolean", "integer", "number"), ("category", "text"), ("date", "timestamp"))
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_TEXT_IDS = {dtype.id for dtype in (*_STRINGS, pa.binary(), pa.large_binary(), pa.binary_view())}
PERIOD_EXTENSION = "pandas.period"

# This registers pandas' extension types, without which Arrow reads a period as a bare integer.
pa.array(pd.period_range("2000", periods=1))


def parse_types(types: Mapping[str, Any] | None) -> dict[str, ColumnType]:
    """Parse the argument `types`, whose values are names such as "text" or "timestamp[UTC]"."""
    parsed = {}
    for column, value in (types or {}).items():
        name, zone = getattr(value, "__name__", str(value)), None
        if match := re.fullmatch(r"(?i)(timestamp)\[(.+)\]", name):
            name, zone = match[1], _validate_zone(column, match[2])
        name = _SYNONYMS.get(name.lower(), name.lower())
        require_choice(f"type for column {column!r}:", name, TYPE_NAMES)
        parsed[column] = ColumnType(name, zone)
    return parsed


def _validate_zone(column: str, zone: str) -> str:
    if not re.fullmatch(r"[-+](0\d|1[0-4]):[0-5]\d", zone):
        require_choice(f"time zone for column {column!r}:", zone, zoneinfo.available_timezones())
    return zone


def is_text_type(dtype: pa.DataType) -> bool:
    return dtype.id in _TEXT_IDS


def infer_type(dtype: pa.DataType) -> ColumnType:
    """Return the type for `dtype`: "null" if it has no values, Arrow's name if it is unusable."""
    types = pa.types
    if isinstance(dtype, pa.BaseExtensionType):
        is_period = dtype.extension_name == PERIOD_EXTENSION
        return ColumnType("text") if is_period else infer_type(dtype.storage_type)
    if types.is_dictionary(dtype):
        level_type = infer_type(dtype.value_type)
        if level_type == "null":
            return level_type
        storage = str(level_type) if level_type in ("integer", "number", "boolean") else "text"
        return ColumnType("category", storage=storage, has_declared_order=bool(dtype.ordered))
    if types.is_integer(dtype) or (types.is_decimal(dtype) and not dtype.scale):
        return ColumnType("integer")
    if types.is_duration(dtype):
        return ColumnType("number", storage="duration")
    if types.is_floating(dtype) or types.is_decimal(dtype):
        return ColumnType("number", storage="float32" if dtype == pa.float32() else "float64")
    if is_text_type(dtype) or types.is_fixed_size_binary(dtype):
        return ColumnType("text")
    if types.is_timestamp(dtype):
        return ColumnType("timestamp", dtype.tz or NAIVE_ZONE)
    if types.is_date(dtype):
        return ColumnType("date", storage="date")
    return ColumnType("boolean" if types.is_boolean(dtype) else str(dtype))


def infer_schema_types(schema: pa.Schema, dtypes: Mapping[str, pa.DataType]) -> dict[str, Type]:
    """Return the types of the columns in `dtypes`, using what pandas recorded in `schema`.

    Parquet stores a pandas categorical of numbers as plain numbers, and one of text as a
    dictionary that looks like any other.
    """
    categoricals = {
        entry.get("field_name")
        for entry in _read_pandas_metadata(schema).get("columns", ())
        if entry.get("pandas_type") == "categorical"
    }
    types: dict[str, Type] = {}
    for name, dtype in dtypes.items():
        inferred = infer_type(dtype)
        if name in categoricals and inferred == "category":
            inferred = ColumnType("category", storage=inferred.storage, has_declared_order=True)
        elif name in categoricals and inferred in ("integer", "number"):
            inferred = ColumnType("category", storage=str(inferred))
        types[name] = inferred
    return types


def get_index_names(schema: pa.Schema) -> list[str]:
    """Return the columns of `schema` that hold a stored pandas or Dask index."""
    recorded = _read_pandas_metadata(schema).get("index_columns", ())
    return [name for name in schema.names if name in recorded or is_generated_index_name(name)]


def is_generated_index_name(name: str) -> bool:
    """Whether pandas, Dask, Polars or readr gives `name` to an unnamed index or CSV field."""
    pattern = r"__null_dask_index__|__index_level_.*|Unnamed: \d+(\.\d+)*|\.\.\.\d+|"
    return re.fullmatch(pattern, name) is not None


def _read_pandas_metadata(schema: pa.Schema) -> dict[str, Any]:
    return dict(json.loads((schema.metadata or {}).get(b"pandas", "{}")))


def override_types(expected: Types, overrides: Types) -> dict[str, Type]:
    """Return the types to read: the user's `overrides`, in the time zones that a model expects."""
    types = {**expected, **overrides}
    for name, dtype in overrides.items():
        if dtype == expected.get(name) and to_column_type(dtype).zone is None:
            types[name] = ColumnType(dtype, to_column_type(expected[name]).zone)
    return types


def resolve_type(
    column: str,
    stored_types: Iterable[tuple[Type, object]],
    expected: Type | None,
    is_overridden: bool,
) -> ColumnType:
    """Return the type in which to read a column from all files.

    Parameters
    ----------
    column : str
        The column's name, for messages.
    stored_types : iterable of (type, file)
        How each file stores the column.
    expected : type or None
        The column's entry in `override_types`.
    is_overridden : bool
        Whether `expected` comes from the user's `types=`, and not from a fitted model.

    Raises
    ------
    DataError
        If no type holds the values of all files.
    """
    files = {to_column_type(dtype).get_key(): file for dtype, file in stored_types}
    stored = [(ColumnType(*key), file) for key, file in files.items() if key[0] != "null"]
    target = None if expected is None else to_column_type(expected)
    if target is not None and is_overridden:
        return _complete_override(column, target, stored)
    if not stored:
        return target or ColumnType("number")
    if target in TIME_TYPE_NAMES and all(dtype in TIME_TYPE_NAMES for dtype, _ in stored):
        assert target is not None
        return target
    promoted = _promote_types(column, stored)
    if target is not None:
        require_same_unit(column, target, promoted, stored[0][1])
    return promoted


def _complete_override(
    column: str, override: ColumnType, stored: list[tuple[ColumnType, object]]
) -> ColumnType:
    """Fill in the attributes that `types=` omits, such as the time zone, from the files."""
    if override in TIME_TYPE_NAMES:
        if override.zone is not None:
            return override
        zones = {dtype.zone for dtype, _ in stored} - {None}
        is_ambiguous = override == "date" and len(zones) > 1
        return ColumnType(override, None if is_ambiguous else _promote_zones(column, stored))
    return stored[0][0] if [dtype for dtype, _ in stored] == [override] else override


def require_same_unit(column: str, expected: Type, actual: Type, file: object) -> None:
    """Reject a duration where the model was fitted to numbers, and the reverse."""
    pair = [to_column_type(dtype) for dtype in (expected, actual)]
    is_duration = [dtype.storage == "duration" for dtype in pair]
    is_number = [dtype == "integer" or dtype.storage in ("float32", "float64") for dtype in pair]
    if any(is_duration) and any(is_number):
        actual_name, expected_name = ("durations", "plain numbers")[:: 1 if is_duration[1] else -1]
        raise DataError(
            f"Column {column!r} holds {actual_name} in {file}, but the model was fitted to "
            f"{expected_name}. A duration counts seconds: convert the column, or if both count "
            f"seconds pass types={{{column!r}: 'number'}} (--type {column}=number)."
        )


def _promote_types(column: str, stored: list[tuple[ColumnType, object]]) -> ColumnType:
    for dtype, file in stored:
        if dtype not in TYPE_NAMES:
            raise DataError(
                f"Column {column!r} in {file} has the type {dtype}, which a model cannot use. "
                "Convert it to numbers, text, dates or booleans."
            )
    dtypes = [dtype for dtype, _ in stored]
    storages = {dtype.storage for dtype in dtypes}
    order = next((order for order in _PROMOTION_ORDERS if set(dtypes) <= set(order)), None)
    if order is None or ("duration" in storages and len(storages) > 1):
        names = {
            "duration" if dtype.storage == "duration" else str(dtype): file
            for dtype, file in stored
        }
        locations = " and ".join(f"{name} in {file}" for name, file in names.items())
        raise DataError(
            f"Column {column!r} is {locations}. Choose one with "
            f"types={{{column!r}: 'text'}} or 'number' (--type {column}=text)."
        )
    promoted = max(dtypes, key=order.index)
    match promoted:
        case "timestamp":
            storage = "date" if "date" in dtypes else None
            return ColumnType("timestamp", _promote_zones(column, stored), storage)
        case "category":
            is_declared = all(dtype.has_declared_order for dtype in dtypes)
            return ColumnType("category", storage=promoted.storage, has_declared_order=is_declared)
        case "number" if "float32" in storages:
            return ColumnType("number", storage="float32")
    return promoted


def _promote_zones(column: str, stored: list[tuple[ColumnType, object]]) -> str | None:
    files = {dtype.zone: file for dtype, file in stored if dtype.zone is not None}
    if NAIVE_ZONE in files and len(files) > 1:
        # Spark's INT96 timestamps are in UTC, but have no time zone metadata.
        naive_file = files.pop(NAIVE_ZONE)
        for zone in files.keys() - {"UTC"}:
            raise DataError(
                f"Column {column!r} has the time zone {zone} in {files[zone]}, and none in "
                f"{naive_file}. State the zone of the latter, as in "
                f"types={{{column!r}: 'timestamp[{zone}]'}}."
            )
    return MIXED_ZONES if len(files) > 1 else next(iter(files), None)

"""Convert decoded columns to the types that a model was fitted with."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from bigglm.core.column_types import (
    MIXED_ZONES,
    NAIVE_ZONE,
    TIME_TYPE_NAMES,
    Type,
    Types,
    normalize_zone,
    to_column_type,
)
from bigglm.core.columns import SECONDS_PER_DAY, Batch, Column
from bigglm.errors import DataError
from bigglm.formula.operators import is_text, to_exact_numbers
from bigglm.formula.time_zones import compute_local_seconds, localize_times, to_local_dates

_LEVEL_TYPES = {"integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}


def convert_batch(batch: Batch, types: Types) -> Batch:
    """Return `batch` with each column that `types` names in that type's unit and time zone.

    Raises
    ------
    DataError
        If a column holds times and its type does not, or the reverse.
    """
    location = batch.origins[0][0] if batch.origins else "the data"
    columns = {
        name: _convert_column(column, types[name], name, location) if name in types else column
        for name, column in batch.columns.items()
    }
    return replace(batch, columns=columns)


def build_changed_type_error(name: str, description: str, location: str) -> DataError:
    return DataError(
        f"{name} holds {description} in {location}, which it did not when the model was "
        "fitted. Convert it, as with dataset(..., types=) (--type)."
    )


def _convert_column(column: Column, dtype: Type, name: str, location: str) -> Column:
    if column.missing is not None and column.missing.all():
        return _build_missing_column(column, dtype)
    if dtype in TIME_TYPE_NAMES and column.value_type in TIME_TYPE_NAMES:
        return convert_times(column, dtype, name, location)
    if dtype in TIME_TYPE_NAMES or column.value_type in TIME_TYPE_NAMES:
        description = "text" if is_text(column) else "numbers"
        description = "dates" if column.value_type in TIME_TYPE_NAMES else description
        raise build_changed_type_error(name, description, location)
    if dtype in ("integer", "number") and column.value_type != "number" and not is_text(column):
        values = to_exact_numbers(column)
        values = values.view(np.int8) if values.dtype == bool else values
        return Column("number", values, column.missing)
    return column


def _build_missing_column(column: Column, dtype: Type) -> Column:
    """Build an all-missing column of `dtype`; writers store one with an arbitrary type."""
    dtype, zeros = to_column_type(dtype), np.zeros(len(column.values), np.uint8)
    if dtype == "category" and dtype.storage is None and column.value_type == "factor":
        return column
    match dtype:
        case "text" | "category":
            levels = pa.nulls(1, _LEVEL_TYPES.get(dtype.storage or "text", pa.string()))
            return Column("factor", zeros, column.missing, levels=levels)
        case "boolean":
            return Column("boolean", zeros.view(bool), column.missing)
        case "date":
            return Column("date", zeros.astype(np.int32), column.missing)
        case "timestamp":
            return Column("timestamp", zeros.astype(np.float64), column.missing)
    return Column("number", zeros.astype(np.int64), column.missing)


def convert_times(column: Column, dtype: Type, name: str, location: str) -> Column:
    """Return dates or timestamps as `dtype`, in its time zone if it has one.

    Raises
    ------
    DataError
        If the result would depend on the time zone in which `column` is displayed.
    """
    zone, source_zone = to_column_type(dtype).zone, normalize_zone(column.zone)
    if dtype == "date":
        if column.value_type == "date":
            return column
        if source_zone and zone:
            column = replace(column, zone=zone)
        elif source_zone and to_column_type(dtype).storage == "date":
            _require_midnight(column, name, location)
        return to_local_dates(column)
    if zone in (None, MIXED_ZONES):
        return localize_times(column, None) if column.value_type == "date" else column
    if source_zone is None:
        is_converted = zone == NAIVE_ZONE and column.value_type == "timestamp"
        return column if is_converted else localize_times(column, zone)
    if zone == NAIVE_ZONE and source_zone != "UTC":
        raise DataError(
            f"Column {name!r} of {location} has the time zone {source_zone}, but the model was "
            "fitted to timestamps without one. Convert the column to the fitted data's wall-clock "
            f"time and remove its zone, or fit again with types={{{name!r}: 'timestamp[ZONE]'}}."
        )
    return replace(column, zone=zone or None)


def _require_midnight(column: Column, name: str, location: str) -> None:
    has_time = compute_local_seconds(column) % SECONDS_PER_DAY != 0
    if (has_time if column.missing is None else has_time & ~column.missing).any():
        raise DataError(
            f"Column {name!r} of {location} holds timestamps in {column.zone}, but the model was "
            "fitted to dates, and an instant's date depends on the time zone. To take the dates in "
            f"{column.zone}, pass types={{{name!r}: 'date'}} (--type {name}=date)."
        )

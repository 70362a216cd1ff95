"""Convert between dates, naive timestamps and timestamps in a time zone."""

import datetime as dt
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigglm.core.arrays import Floats
from bigglm.core.columns import SECONDS_PER_DAY, Column


def to_arrow_timestamps(column: Column) -> pa.Array:
    """Return dates or timestamps as Arrow timestamps, rounded down to the second."""
    scale = SECONDS_PER_DAY if column.value_type == "date" else 1
    seconds = np.floor(np.nan_to_num(np.atleast_1d(column.values).astype(np.float64) * scale))
    return pa.array(seconds.astype(np.int64), pa.timestamp("s", column.zone))


def compute_local_seconds(column: Column) -> Floats:
    """Return the seconds from 1970 that a wall clock in the column's zone shows, rounded down."""
    seconds = pc.local_timestamp(to_arrow_timestamps(column)).cast(pa.int64()).to_numpy()
    return np.asarray(seconds, np.float64).reshape(column.values.shape)


def to_local_dates(column: Column) -> Column:
    """Return the date of each timestamp in the column's time zone."""
    days = compute_local_seconds(column) // SECONDS_PER_DAY
    return Column("date", np.asarray(days, np.int32), column.missing, column.undefined)


def localize_times(column: Column, zone: str | None) -> Column:
    """Read dates (at midnight) or naive timestamps as wall-clock times in `zone`.

    A time that occurs twice is the earlier instant, and one that is skipped is the next instant.
    """
    seconds = column.values * (float(SECONDS_PER_DAY) if column.value_type == "date" else 1.0)
    if zone and zone != "UTC":
        naive = to_arrow_timestamps(column)
        instants = pc.assume_timezone(naive, zone, ambiguous="earliest", nonexistent="latest")
        offsets = instants.cast(pa.int64()).to_numpy() - naive.cast(pa.int64()).to_numpy()
        seconds = seconds + offsets.reshape(column.values.shape)
    return replace(column, value_type="timestamp", values=np.asarray(seconds), zone=zone or None)


def parse_iso_time(text: str, zone: str | None) -> Column:
    """Return ISO 8601 `text` as a constant timestamp; without an offset it is a time in `zone`."""
    parsed_time = dt.datetime.fromisoformat(text)
    seconds = np.array(parsed_time.replace(tzinfo=parsed_time.tzinfo or dt.UTC).timestamp())
    column = Column("timestamp", seconds)
    return column if parsed_time.tzinfo else localize_times(column, zone)

"""Dates and timestamps in SQL, in the fitted time zone regardless of the session's."""

import datetime as dt
from dataclasses import replace
from typing import Any

import numpy as np

from bigglm.core.column_types import MIXED_ZONES
from bigglm.core.columns import SECONDS_PER_DAY, Column
from bigglm.export.sql.builder import Value, Writer, cast_sql
from bigglm.formula.time_zones import localize_times, parse_iso_time

TIME_TYPES = ("date", "timestamp")


def to_date(sql: Any, writer: Writer) -> Value:
    date = cast_sql(sql, "date")
    return Value(
        writer,
        cast_sql(writer.parse_snippet(writer.engine.epoch_days, date)),
        "date",
        exact_sql=date,
    )


def to_timestamp(sql: Any, writer: Writer, zone: str | None) -> Value:
    seconds = Value(
        writer,
        cast_sql(writer.parse_snippet(writer.engine.epoch_seconds, sql)),
        "timestamp",
        exact_sql=sql,
    )
    if not zone or zone == MIXED_ZONES:
        return seconds
    offset = _get_fixed_offset(zone)
    instant = writer.call_function("FLOOR", seconds + offset if offset else seconds).sql.copy()
    wall_clock = writer.parse_snippet(
        writer.engine.wall_clock,
        instant,
        writer.build_text_literal(zone if offset is None else "UTC"),
    )
    return replace(seconds, exact_sql=wall_clock, zone=zone)


def _get_fixed_offset(zone: str) -> float | None:
    """Return the seconds east of UTC of a zone such as "+05:30", whose sign engines disagree on."""
    if zone != "UTC" and zone[0] not in "+-":
        return None
    return -float(parse_iso_time("1970-01-01", zone).values)


def to_midnight(date: Value, zone: str | None) -> Value:
    """Return the seconds from 1970 at which `date` begins in `zone`."""
    writer = date.writer
    if date.constant is not None:
        return writer.to_value(
            float(localize_times(Column("date", np.array(date.constant)), zone).values)
        )
    offset = _get_fixed_offset(zone) if zone else 0.0
    if zone and offset is None and date.exact_sql is not None:
        instant = writer.parse_snippet(
            writer.engine.midnight, date.exact_sql.copy(), writer.build_text_literal(zone)
        )
        return Value(writer, cast_sql(writer.parse_snippet(writer.engine.epoch_seconds, instant)))
    return date * SECONDS_PER_DAY - offset if offset else date * SECONDS_PER_DAY


def parse_time_level(level: Any, value_type: str) -> Any:
    """Return the days or seconds of a level of dates or timestamps, and other levels unchanged."""
    if value_type not in TIME_TYPES or not isinstance(level, str):
        return level
    parsed_time = dt.datetime.fromisoformat(level)
    seconds = parsed_time.replace(tzinfo=parsed_time.tzinfo or dt.UTC).timestamp()
    return seconds / SECONDS_PER_DAY if value_type == "date" else seconds

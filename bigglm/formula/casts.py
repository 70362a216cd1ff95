"""Type conversions: `as.numeric`, `as.integer`, `as.logical`, `as.character` and `as.Date`."""

import datetime as dt
import functools
import math
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigglm.core.arrays import Floats
from bigglm.core.columns import Column
from bigglm.formula.levels import to_factor
from bigglm.formula.operators import (
    OperandError,
    build_derived_column,
    is_text,
    to_boolean,
    to_floats,
)
from bigglm.formula.time_zones import to_local_dates

# These patterns are also written into SQL, so they use only POSIX syntax.
NUMBER_PATTERN = "^[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]+)?$"
DATE_PATTERN = "^[0-9][0-9][0-9][0-9][-/][0-9][0-9]?[-/][0-9][0-9]?"
TRUE_TEXTS, FALSE_TEXTS = ("TRUE", "true", "True", "T"), ("FALSE", "false", "False", "F")
_EPOCH = dt.date(1970, 1, 1)


def _take_levels(x: Column, level_values: Floats) -> Column:
    """Return the number of each row's level. NaN marks text that could not be converted."""
    values = level_values[x.values]
    if x.undefined is not None:
        values = np.where(x.undefined, np.nan, values)
    return build_derived_column(values, x)


def convert_to_number(x: Column) -> Column:
    if not is_text(x):
        return build_derived_column(to_floats(x), x)
    texts = pc.utf8_trim(x.levels, " ")
    valid_texts = pc.if_else(pc.match_substring_regex(texts, NUMBER_PATTERN), texts, None)
    return _take_levels(x, valid_texts.cast(pa.float64()).to_numpy(zero_copy_only=False))


def convert_to_integer(x: Column) -> Column:
    return build_derived_column(np.trunc(convert_to_number(x).values) + 0.0, x)


def convert_to_boolean(x: Column) -> Column:
    if not is_text(x):
        return to_boolean(x)
    value_by_text = dict.fromkeys(TRUE_TEXTS, 1.0) | dict.fromkeys(FALSE_TEXTS, 0.0)
    return to_boolean(
        _take_levels(
            x, np.array([value_by_text.get(text, np.nan) for text in x.levels.to_pylist()])
        )
    )


def format_level(value: object) -> str:
    """Return a level as R's `as.character` writes it, but with all the digits of a fraction."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return str(value)


def convert_to_text(x: Column) -> Column:
    x = to_factor(x)
    levels = x.levels
    if pa.types.is_integer(levels.type):
        levels = levels.cast(pa.string())
    elif not is_text(x):
        texts = [None if value is None else format_level(value) for value in levels.to_pylist()]
        levels = pa.array(texts, pa.string())
    return replace(x, levels=levels, has_declared_order=False)


@functools.lru_cache(maxsize=2**16)
def _parse_days(text: str | None, date_format: str | None) -> float:
    """Return the days from 1970, or NaN. Like R, ignore a time of day after an ISO date."""
    text = text or ""
    if date_format is None:
        match = re.match(DATE_PATTERN, text)
        text, date_format = match[0].replace("/", "-") if match else "", "%Y-%m-%d"
    try:
        return (dt.datetime.strptime(text, date_format).date() - _EPOCH).days
    except ValueError:
        return math.nan


def convert_to_date(x: Column, date_format: str | None) -> Column:
    if date_format is not None and not re.fullmatch(
        r"(?=.*%[yY])(?!.*(%.).*\1).*", str(date_format)
    ):
        raise OperandError('needs a format with a year and no repeated field, as in "%d/%m/%Y"')
    if x.value_type in ("date", "timestamp"):
        return x if x.value_type == "date" else to_local_dates(x)
    if not is_text(x):
        raise OperandError(
            "needs text, a date or a timestamp. For numbers such as 20250115, write "
            'as.Date(as.character(x), format="%Y%m%d")'
        )
    level_days = np.array([_parse_days(text, date_format) for text in x.levels.to_pylist()], float)
    days = _take_levels(x, level_days).values
    invalid = np.isnan(days)
    undefined = invalid if x.missing is None else invalid & ~x.missing
    if not days.ndim and undefined:
        raise OperandError('needs a date such as "2024-12-31", or its format=')
    values = np.where(invalid, 0, days).astype(np.int32)
    return Column("date", values, x.missing, undefined if undefined.any() else None)

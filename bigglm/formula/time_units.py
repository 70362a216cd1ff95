"""Reject expressions whose value would depend on the storage type of times.

As numbers, dates count days, while timestamps and durations count seconds.
"""

import math
import re
from dataclasses import dataclass

from bigglm.core.column_types import MIXED_ZONES, NAIVE_ZONE, Types, to_column_type
from bigglm.core.columns import SECONDS_PER_DAY
from bigglm.errors import DataError, FormulaError
from bigglm.formula.nodes import RANDOM_INTERCEPT, Call, Literal, Name, Node, get_column_names
from bigglm.formula.registry import RELABEL

_COMPARISONS = frozenset({"==", "!=", "<", "<=", ">", ">=", "%in%"})
_CALENDAR_FUNCTIONS = frozenset({"year", "quarter", "month", "day", "weekday", "hour", "as.Date"})
_LEVEL_FUNCTIONS = frozenset({"factor", "as.character", "interaction", RELABEL, RANDOM_INTERCEPT})
# Functions whose result has no unit. With `as.numeric`, the user handles the unit explicitly.
_UNITLESS_FUNCTIONS = frozenset(
    {"as.numeric", "as.integer", "sign", "scale", "standardize", "cut", "var"}
)
_PREDICATES = frozenset({"is.na", "is.finite", "as.logical", "fold"})
_TYPE_PRESERVING_FUNCTIONS = frozenset({"I", "mean", "median", "min", "max", "quantile"})
_UNQUOTED_DATE = re.compile(r"(19|20)\d\d((\s*[-/]\s*\d\d?){2}|[01]\d[0-3]\d)?")


@dataclass(frozen=True)
class _TimeValue:
    """An expression that derives from dates, timestamps or durations."""

    node: Node
    unit: str
    # Whether it is still a date or a timestamp, and not a number computed from one.
    is_instant: bool = False
    zone: str | None = None
    # Whether some files store it as dates, and others as timestamps.
    has_mixed_storage: bool = False
    # The constant by which the expression multiplies the count of `unit`.
    multiplier: float = 1.0

    @property
    def count_per_day(self) -> float:
        return self.multiplier * (SECONDS_PER_DAY if self.unit == "seconds" else 1)


def validate_time_units(node: Node, types: Types, *, is_number: bool = True) -> None:
    """Check that `node` mixes neither days with seconds nor time zones.

    Parameters
    ----------
    node : Node
        A variable, offset, weight or filter.
    types : mapping
        The type of each column that `node` uses.
    is_number : bool
        Whether the value enters the model as a number, unlike a cluster's ID.

    Raises
    ------
    FormulaError, DataError
        With the conversion that makes the expression unambiguous.
    """
    value = _infer_time_value(node, types)
    if value and is_number:
        _require_one_storage(value)


def _infer_time_value(node: Node, types: Types) -> _TimeValue | None:
    if isinstance(node, Name):
        dtype = to_column_type(types[node.name])
        if dtype in ("date", "timestamp"):
            if dtype == "date":
                return _TimeValue(node, "days", True)
            return _TimeValue(node, "seconds", True, dtype.zone, dtype.storage == "date")
        return _TimeValue(node, "seconds") if dtype.storage == "duration" else None
    if not isinstance(node, Call):
        return None
    inferred = (_infer_time_value(arg, types) for arg in node.args if _reads_columns(arg, types))
    values = [value for value in inferred if value]
    function = node.function
    if function in _CALENDAR_FUNCTIONS | _LEVEL_FUNCTIONS:
        for value in values:
            _require_one_zone(value, node)
        return _TimeValue(node, "days", True) if function == "as.Date" else None
    if not values or function in _PREDICATES:
        return None
    if function in _TYPE_PRESERVING_FUNCTIONS and len(values) == 1:
        return values[0]
    if function in _COMPARISONS:
        _validate_comparison(node, values)
        return None
    for value in values:
        _require_one_storage(value)
    if function in _UNITLESS_FUNCTIONS or (function == "*" and len(values) > 1):
        return None
    _require_one_unit(node, values)
    _require_comparable_zones(node, values)
    if function in ("/", "%/%") and len(values) > 1:
        return None
    multiplier = values[0].multiplier * _compute_multiplier(node)
    return _TimeValue(node, values[0].unit, zone=values[0].zone, multiplier=multiplier)


def _compute_multiplier(node: Node) -> float:
    """Return the constant factor of a product or quotient: 1/86400 for `term / (24 * 3600)`."""
    if isinstance(node, Literal):
        return 1.0 if isinstance(node.value, str) else float(node.value)
    if not isinstance(node, Call) or node.function not in ("*", "/", "%/%"):
        return 1.0
    first, *others = (
        1.0 if get_column_names(arg) else _compute_multiplier(arg) for arg in node.args
    )
    return first * math.prod(
        others if node.function == "*" else (1 / divisor for divisor in others if divisor)
    )


def _reads_columns(node: Node, types: Types) -> bool:
    """A bare name among a call's arguments may be an option, such as `contr.sum`."""
    return not isinstance(node, Name) or node.name in types


def _validate_comparison(node: Call, values: list[_TimeValue]) -> None:
    _require_comparable_zones(node, values)
    if len(values) > 1 and all(value.is_instant for value in values):
        if len({value.unit for value in values}) > 1:
            for value in values:
                _require_one_zone(value, node)
        return
    _require_one_unit(node, values)
    for value in values:
        others = [arg for arg in node.args if not get_column_names(arg)]
        for other in others if value.is_instant else ():
            if isinstance(other, Literal) and isinstance(other.value, str):
                _require_one_zone(value, node)
            elif _UNQUOTED_DATE.fullmatch(other.text):
                raise FormulaError(
                    f"{node.text} compares {value.node.text}, which counts {value.unit} from "
                    f'1970, with the number {other.text}. Quote a date, as in "2025-01-31"; '
                    f"or write year({value.node.text}) or as.numeric({value.node.text})."
                )


def _require_one_unit(node: Call, values: list[_TimeValue]) -> None:
    by_unit = {value.unit: value.node.text.removeprefix("-").strip() for value in values}
    is_converted = all(
        math.isclose(value.count_per_day, values[0].count_per_day) for value in values
    )
    if len(by_unit) > 1 and not is_converted:
        days, seconds = by_unit["days"], by_unit["seconds"]
        raise FormulaError(
            f"{node.text} mixes days and seconds: {days} derives from a date, and {seconds} from a "
            "timestamp or a duration. Convert a timestamp with as.Date(), or a duration to days "
            "with as.numeric(duration) / 86400."
        )


def _require_one_storage(value: _TimeValue) -> None:
    if value.has_mixed_storage:
        name = value.node.text
        raise DataError(
            f"Column {name!r} is a date in some files and a timestamp in others, so as a number it "
            f"could count days or seconds. Choose with types={{{name!r}: 'date'}} or 'timestamp' "
            f"(--type {name}=date)."
        )


def _require_one_zone(value: _TimeValue, node: Call) -> None:
    if value.zone == MIXED_ZONES:
        name = value.node.text
        raise DataError(
            f"{node.text} depends on the time zone of column {name!r}, which differs between "
            f"files. Choose one with types={{{name!r}: 'timestamp[UTC]'}} "
            f"(--type '{name}=timestamp[UTC]')."
        )


def _require_comparable_zones(node: Call, values: list[_TimeValue]) -> None:
    naive = [value for value in values if value.zone == NAIVE_ZONE]
    zoned = [value for value in values if value.zone not in (None, NAIVE_ZONE, "UTC")]
    if naive and zoned:
        name = naive[0].node.text.removeprefix("-").strip()
        raise FormulaError(
            f"{node.text} combines {name}, which has no time zone, with timestamps in "
            f"{zoned[0].zone}. State its zone, as in types={{{name!r}: 'timestamp[UTC]'}}."
        )

"""Arithmetic, comparison and logic on columns. Missing values propagate as in R."""

import functools
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigglm.core.arrays import Array, Floats, Mask
from bigglm.core.columns import Column, union_masks
from bigglm.formula.time_zones import localize_times, parse_iso_time

_ISO_DATE = r"^\d{4}-\d\d-\d\d($|[ T])"


class OperandError(Exception):
    """An invalid argument. The evaluator prefixes the message with the expression's text."""


@dataclass(frozen=True, slots=True)
class Float32Selection(Column):
    """float64 values selected from a float32 column, which compare at float32 precision.

    The values stay float64 so that other operands, such as the 0.3 of pmin(x, 0.3), enter
    arithmetic and the design matrix without rounding.
    """


def build_constant(value: bool | float | str) -> Column:
    if isinstance(value, str):
        return Column("factor", np.array(0, np.uint8), levels=pa.array([normalize_literal(value)]))
    return Column("boolean" if isinstance(value, bool) else "number", np.array(value))


def normalize_literal[T](value: T) -> T | str:
    """Return text in Unicode normal form NFC, in which all levels are read."""
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def is_text(column: Column) -> bool:
    return column.value_type == "factor" and pa.types.is_string(column.levels.type)


def to_exact_numbers(column: Column) -> Array:
    """Return the values in their own dtype, so that large integers stay distinct."""
    if is_text(column):
        raise OperandError(
            "needs numbers but was given text. Compare text with == or %in%, "
            "or read the column as numbers with types= (--type)"
        )
    if column.values.ndim > 1:
        raise OperandError("cannot compute with a basis of several columns")
    values = column.values
    if column.value_type == "factor":
        # With a null level, boolean levels would convert to an object array.
        levels = column.levels
        levels = levels.cast(pa.float64(), safe=False) if levels.null_count else levels
        values = levels.to_numpy(zero_copy_only=False)[values]
    return values if column.undefined is None else np.where(column.undefined, np.nan, values)


def to_floats(column: Column) -> Floats:
    return to_exact_numbers(column).astype(np.float64, copy=False)


def has_float32_precision(column: Column) -> bool:
    return column.values.dtype == np.float32 or isinstance(column, Float32Selection)


def inherit_precision(result: Column, operands: Sequence[Column]) -> Column:
    """Give `result`, whose values are selected from `operands`, the lowest of their precisions."""
    if result.values.dtype != np.float64 or not any(map(has_float32_precision, operands)):
        return result
    return Float32Selection(result.value_type, result.values, result.missing, result.undefined)


def round_to_precision(values: Array, column: Column) -> Array:
    """Round float64 `values` to the precision of `column`, so that a float32 0.2 equals 0.2."""
    if values.dtype != np.float64 or not has_float32_precision(column):
        return values
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32)
    # Integers and values beyond the range of float32 would move by more than a rounding error.
    return np.where((values == np.floor(values)) | (rounded == 0), values, rounded)


def find_undefined_rows(column: Column) -> Mask | None:
    if column.values.dtype.kind != "f" or column.is_known_finite:
        return column.undefined
    is_nan = np.isnan(column.values)
    if column.missing is not None:
        is_nan = is_nan & ~column.missing
    return is_nan if is_nan.any() else None


def build_derived_column(values: Array, *inputs: Column) -> Column:
    """Wrap numeric or boolean `values` in a column that is missing wherever an input is."""
    values = np.asarray(values)
    missing = _broadcast_mask(union_masks(*(column.missing for column in inputs)), values)
    if values.dtype.kind == "f":
        return Column("number", values, missing)
    undefined = _broadcast_mask(union_masks(*map(find_undefined_rows, inputs)), values)
    return Column("boolean" if values.dtype == bool else "number", values, missing, undefined)


def _broadcast_mask(mask: Mask | None, values: Array) -> Mask | None:
    return mask if mask is None else np.broadcast_to(mask, values.shape[-1:])


def lift_arithmetic(function: Callable[..., Any]) -> Callable[..., Column]:
    """Lift a NumPy function of one or two arrays; more arguments are folded from the left."""

    def apply_function(*columns: Column) -> Column:
        arrays = [to_floats(column) for column in _align_time_units(*columns)]
        is_unary = getattr(function, "nin", 2) == 1
        return build_derived_column(
            function(*arrays) if is_unary else functools.reduce(function, arrays), *columns
        )

    return apply_function


def negate_column(x: Column) -> Column:
    # A negated date keeps its type, so that `timestamp - date` converts both to seconds.
    result = build_derived_column(-to_floats(x), x)
    return (
        replace(result, value_type=x.value_type)
        if x.value_type in ("date", "timestamp")
        else result
    )


def raise_to_power(base: Floats, exponent: Floats) -> Floats:
    # NumPy's fast paths for squares and square roots require a Python scalar exponent.
    return base ** (exponent if exponent.ndim else float(exponent))


def build_comparison(name: str) -> Callable[[Column, Column], Column]:
    """Return the comparison function that NumPy and Arrow both call `name`."""

    def compare_columns(left: Column, right: Column) -> Column:
        left, right = _align_time_units(
            _parse_time_operand(left, right), _parse_time_operand(right, left)
        )
        if is_text(left) != is_text(right):
            raise OperandError(
                "compares text with a number. Quote the value, "
                "or change the column's type with types="
            )
        if is_text(left) and name not in ("equal", "not_equal"):
            _require_iso_dates(left, right)
            _require_iso_dates(right, left)
        if not is_text(left):
            result = getattr(np, name)(*_match_precisions(left, right))
        elif right.values.ndim == 0:
            by_level = pc.call_function(name, [left.levels, right.levels[right.values.item()]])
            result = np.asarray(by_level.fill_null(False))[left.values]
        else:
            row_count = len(right.values)
            sides = [
                side.levels.take(side.broadcast_constant(row_count).values)
                for side in (left, right)
            ]
            result = np.asarray(pc.call_function(name, sides).fill_null(False))
        return build_derived_column(result, left, right)

    return compare_columns


def _match_precisions(left: Column, right: Column) -> list[Array]:
    """Round both sides to float32 if either has that precision. Integers compare exactly."""
    least_precise = left if has_float32_precision(left) else right
    return [round_to_precision(to_exact_numbers(side), least_precise) for side in (left, right)]


def _require_iso_dates(column: Column, bound: Column) -> None:
    """Text is ordered against an ISO date only if it is one too: "20250115" > "2025-12-31"."""
    if bound.values.ndim or not re.match(_ISO_DATE, bound.levels[bound.values.item()].as_py()):
        return
    is_valid = pc.match_substring_regex(column.levels, f"{_ISO_DATE}|^$").fill_null(True)
    is_invalid = ~np.asarray(is_valid)[np.atleast_1d(column.values)]
    if column.missing is not None:
        is_invalid &= ~column.missing
    if is_invalid.any():
        text = column.levels[np.atleast_1d(column.values)[is_invalid.argmax()]].as_py()
        raise OperandError(
            f"compares a date with the text {text!r:.40}, which is not a date such as "
            '"2024-12-31". Store the column as dates, or as text of that form'
        )


def _parse_time_operand(column: Column, other: Column) -> Column:
    """Parse a text constant beside a date or timestamp, in the time zone of `other`."""
    if other.value_type not in ("date", "timestamp") or not is_text(column) or column.values.ndim:
        return column
    text = column.levels[column.values.item()].as_py()
    try:
        return parse_iso_time(text, other.zone)
    except ValueError:
        raise OperandError(f'needs a date such as "2024-12-31", not {text!r}') from None


def _align_time_units(*columns: Column) -> tuple[Column, ...]:
    """Convert each date that meets a timestamp to its midnight in that timestamp's zone."""
    zones = [column.zone for column in columns if column.value_type == "timestamp"]
    if not zones:
        return columns
    return tuple(
        localize_times(column, zones[0]) if column.value_type == "date" else column
        for column in columns
    )


def to_boolean(column: Column) -> Column:
    return (
        column
        if column.value_type == "boolean"
        else build_derived_column(to_floats(column) != 0, column)
    )


def logical_not(column: Column) -> Column:
    return build_derived_column(~to_boolean(column).values, column)


def logical_or(left: Column, right: Column) -> Column:
    """Evaluate three-valued OR: true if either operand is true, even if the other is missing."""
    sides = to_boolean(left), to_boolean(right)
    result = build_derived_column(sides[0].values | sides[1].values, *sides)
    if result.missing is None and result.undefined is None:
        return result
    is_true = find_true_rows(sides[0]) | find_true_rows(sides[1])
    missing, undefined = (
        mask if mask is None else mask & ~is_true for mask in (result.missing, result.undefined)
    )
    return Column("boolean", result.values, missing, undefined)


def logical_and(left: Column, right: Column) -> Column:
    return logical_not(logical_or(logical_not(left), logical_not(right)))


def find_true_rows(condition: Column) -> Mask:
    is_invalid = union_masks(condition.missing, condition.undefined)
    return condition.values if is_invalid is None else condition.values & ~is_invalid


def is_in(column: Column, candidates: Any) -> Column:
    """Evaluate `%in%`. As in R, it is false for a missing value."""
    choices = candidates if isinstance(candidates, tuple) else (candidates,)
    if is_text(column) and all(isinstance(choice, str) for choice in choices):
        texts = pa.array(map(normalize_literal, choices), pa.string())
        is_member = np.asarray(pc.is_in(column.levels, texts))[column.values]
    elif (
        column.values.dtype.kind == "i" and column.value_type == "number" and _are_integers(choices)
    ):
        # A long list of codes would otherwise cost a scan for each.
        is_member = np.isin(column.values, choices)
    else:
        is_member = np.zeros(column.values.shape, bool)
        for choice in choices:
            is_member |= build_comparison("equal")(column, build_constant(choice)).values
    if column.missing is not None:
        is_member = is_member & ~column.missing
    return replace(build_derived_column(is_member, column), missing=None)


def _are_integers(values: tuple[Any, ...]) -> bool:
    return set(map(type, values)) == {int}

"""The SQL of formula functions. `formula.registry` maps each function to its implementation."""

import datetime as dt
import math
import operator
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from sqlglot import exp

from bigglm.core.columns import Column, shorten_floats
from bigglm.errors import UsageError
from bigglm.export.sql import bases as bases
from bigglm.export.sql import math_functions as math_functions
from bigglm.export.sql.builder import Value, bind_values, cast_sql, fold_values
from bigglm.export.sql.times import TIME_TYPES, parse_time_level, to_date, to_midnight
from bigglm.formula import casts, functions
from bigglm.formula.operators import build_constant, round_to_precision
from bigglm.formula.time_zones import parse_iso_time
from bigglm.formula.vectors import to_vector

# Integers up to this magnitude are exactly representable as doubles.
MAX_EXACT_INTEGER = 2**53
_COMPARISONS = {"==": exp.EQ, "!=": exp.NEQ, "<": exp.LT, ">": exp.GT, "<=": exp.LTE, ">=": exp.GTE}


def build_inexpressible_error(subject: str, reason: str) -> UsageError:
    return UsageError(
        f"Cannot write {subject} in SQL: {reason}. Make it a column of the data, and fit on that."
    )


def to_double(column: Value) -> Value:
    writer, double = column.writer, cast_sql(column.sql)
    if writer.engine.nullify_nan:
        return Value(writer, writer.parse_snippet(writer.engine.nullify_nan, double))
    return Value(writer, double, may_be_nan=True)


def to_number(x: Value) -> Value:
    if x.value_type == "boolean":
        return x.writer.build_case(exp.true(), 1.0, exp.false(), 0.0, operand=x.sql)
    if x.value_type == "category":
        return replace(to_double(x), exact_sql=x.sql)
    return x if x.value_type == "number" else replace(x, value_type="number", exact_sql=None)


def to_text(x: Value) -> Value:
    if x.value_type in TIME_TYPES:
        # The levels of a factor of times are their text.
        return Value(x.writer, cast_sql(x.exact_sql, "text"), "text")
    return x if x.value_type == "text" else x.cast_to("text")


def to_bigint(x: Value) -> Value:
    """Return the exact integer value, which may exceed the precision of a double."""
    return Value(x.writer, x.exact_sql, "bigint").where(x <= math.inf)


def _to_numbers(*values: Value) -> list[Value]:
    """Convert to numbers. With a timestamp among `values`, dates are converted to seconds."""
    zones = [x.zone for x in values if x.value_type == "timestamp"]
    return [
        to_midnight(x, zones[0]) if zones and x.value_type == "date" else to_number(x)
        for x in values
    ]


def lift_numeric(function: Callable[..., Value]) -> Callable[..., Value]:
    def apply_function(*values: Value) -> Value:
        return replace(
            function(*_to_numbers(*values)), exact_sql=None, constant=None, is_float32=False
        )

    return apply_function


def negate_value(x: Value) -> Value:
    return replace(
        -to_number(x), value_type=x.value_type if x.value_type in TIME_TYPES else "number"
    )


def _to_boolean(x: Value) -> Value:
    return x if x.value_type == "boolean" else ~to_number(x).nullify_nan().equals(0)


def compare_values(sign: str, left: Value, right: Value) -> Value:
    operation = _COMPARISONS[sign]
    for x, literal in ((left, right.constant), (right, left.constant)):
        if sign in ("==", "!=") and isinstance(literal, str) and not literal.isascii():
            return _match_any(x, literal) if sign == "==" else ~_match_any(x, literal)
    sides = _to_comparable(left, right, operation not in (exp.EQ, exp.NEQ))
    return sides[0].apply_operator(operation, sides[1], "boolean")


def _to_comparable(left: Value, right: Value, is_ordered: bool) -> list[Value]:
    writer, value_types = left.writer, {left.value_type, right.value_type}
    if right.value_type in TIME_TYPES and isinstance(left.constant, str):
        return _to_comparable(right, left, is_ordered)[::-1]
    if left.value_type in TIME_TYPES and isinstance(right.constant, str):
        parsed_time = dt.datetime.fromisoformat(right.constant)
        if left.value_type == "date" or left.zone or parsed_time.tzinfo or left.exact_sql is None:
            seconds = float(parse_iso_time(right.constant, left.zone).values)
            return _to_numbers(left, replace(writer.to_value(seconds), value_type="timestamp"))
        sides = left.exact_sql, writer.build_text_literal(parsed_time.isoformat(" "))
        return [
            Value(writer, writer.parse_snippet(writer.engine.local_time, side), "timestamp")
            for side in sides
        ]
    if "text" in value_types or value_types == {"category"}:
        order = writer.engine.code_point_collation if is_ordered else "_a"
        return [
            Value(writer, writer.parse_snippet(order, to_text(x).sql), "text")
            for x in (left, right)
        ]
    values = _to_numbers(left, right)
    if left.is_float32 or right.is_float32:
        return [_round_to_float32(x).nullify_nan() for x in values]
    if all(
        x.exact_sql is not None and (x.constant is None or abs(x.constant) >= MAX_EXACT_INTEGER)
        for x in values
    ):
        return list(map(to_bigint, values))
    return [x.nullify_nan() for x in values]


def _round_to_float32(x: Value) -> Value:
    """Round as `round_to_precision` does, by Veltkamp's split (BigQuery has no REAL)."""
    if x.constant is not None:
        return x.writer.to_value(_round_constants([x.constant])[0])

    def split_double(x: Value) -> Value:
        scaled = x * (2.0**29 + 1)
        return x.writer.build_case(abs(x) < 2.0**23, scaled - (scaled - x), x)

    return replace(bind_values(split_double, x), may_be_nan=x.may_be_nan)


def _round_constants(values: Sequence[float]) -> list[float]:
    float32_column = Column("number", np.empty(0, np.float32))
    return list(map(float, round_to_precision(np.array(values, float), float32_column)))


def expand_level_variants[T](table: Mapping[Any, T]) -> dict[Any, T]:
    """Add the keys that bigglm reads as the same level: widened float32, and text in form NFD."""
    variants: dict[Any, T] = {}
    if floats := [key for key in table if isinstance(key, float) and 1e-38 < abs(key) < 1e38]:
        widened = np.array(floats, np.float32).astype(float).tolist()
        shortened = shorten_floats(pa.array(widened)).to_pylist()
        triples = zip(floats, widened, shortened, strict=True)
        variants = {
            widened_key: table[key]
            for key, widened_key, shortened_key in triples
            if shortened_key == key
        }
    for key, value in table.items():
        if isinstance(key, str) and not key.isascii():
            variants[unicodedata.normalize("NFD", key)] = value
    return {**table, **{key: value for key, value in variants.items() if key not in table}}


def is_in(x: Value, candidates: Any) -> Value:
    """As in R, false for a missing value."""
    return _match_any(x, candidates).coalesce(False)


def _match_any(x: Value, candidates: Any) -> Value:
    choices = candidates if isinstance(candidates, tuple) else (candidates,)
    if not choices:
        return x.writer.to_value(False).where(x.nullify_nan().is_not_null())
    if x.value_type in TIME_TYPES:
        return fold_values(
            operator.or_, [compare_values("==", x, x.writer.to_value(choice)) for choice in choices]
        )
    if x.is_float32:
        x, choices = _round_to_float32(x), tuple(_round_constants(choices))
    elif isinstance(choices[0], str):
        choices = tuple(expand_level_variants(dict.fromkeys(choices)))
    key, literals = build_match_operands(x, choices)
    return Value(x.writer, exp.In(this=exp.Paren(this=key.sql), expressions=literals), "boolean")


def build_match_operands(x: Value, choices: Any) -> tuple[Value, list[Any]]:
    """Return `x` and the literals of `choices`, in types whose SQL equality matches evaluation."""
    writer = x.writer
    if x.value_type not in TIME_TYPES and any(isinstance(choice, str) for choice in choices):
        return to_text(x), list(map(writer.build_text_literal, choices))
    if x.value_type in ("boolean", "category") and all(
        isinstance(choice, bool) for choice in choices
    ):
        return x, [exp.Boolean(this=choice) for choice in choices]
    x = to_number(x)
    has_large_integer = any(
        isinstance(choice, int) and abs(choice) >= MAX_EXACT_INTEGER for choice in choices
    )
    if has_large_integer and x.exact_sql is not None:
        return to_bigint(x), [
            exp.Literal(this=repr(+choice), is_string=False) for choice in choices
        ]
    return x.nullify_nan(), list(map(writer.build_number_literal, choices))


def select_by_condition(test: Value, yes: Value, no: Value) -> Value:
    writer, value_types = test.writer, {yes.value_type, no.value_type}
    if "text" in value_types:
        yes, no = to_text(yes), to_text(no)
    elif value_types not in ({"boolean"}, {"category"}):
        yes, no = to_number(yes), to_number(no)

    test = _to_boolean(test)
    result = writer.build_case(exp.true(), yes, exp.false(), no, operand=test.sql)
    if yes.exact_sql is None or no.exact_sql is None:
        return result
    return replace(
        result,
        exact_sql=writer.build_case(
            test, Value(writer, yes.exact_sql), Value(writer, no.exact_sql)
        ).sql,
    )


def extract_calendar(field_name: str, x: Value) -> Value:
    writer = x.writer
    if x.value_type in ("text", "category"):
        x = convert_to_date(x, None)
    if x.exact_sql is None:
        raise build_inexpressible_error(
            f"{field_name.lower()}()", "its argument is not a column of dates"
        )
    if field_name == "WEEKDAY":
        # 1970-01-01 was a Thursday.
        return bind_values(
            lambda days: days - writer.call_function("FLOOR", days / 7) * 7,
            to_number(to_date(x.exact_sql, writer)) + 3,
        )
    if field_name == "HOUR" and x.value_type == "date":
        return writer.to_value(0.0).where(x.is_not_null())
    return Value(writer, cast_sql(exp.Extract(this=exp.var(field_name), expression=x.exact_sql)))


def cut_into_bands(
    x: Value, breaks: Any, labels: Any, right: bool, include_lowest: bool, label_digits: int
) -> Value:
    options = breaks, labels, right, include_lowest, label_digits
    labels = functions.cut_into_bands(build_constant(0.0).broadcast_constant(1), *options).levels
    if x.is_float32:
        x, breaks = _round_to_float32(x), _round_constants(breaks)
    lowest_break, *upper_breaks = sorted(map(float, breaks))

    def select_band(x: Value) -> Value:
        conditions = [
            x <= upper_break if right else x < upper_break for upper_break in upper_breaks
        ]
        is_below = x < lowest_break if include_lowest or not right else x <= lowest_break
        if include_lowest:
            conditions[-1] = x <= upper_breaks[-1]
        branches = [
            item for branch in zip(conditions, labels.to_pylist(), strict=True) for item in branch
        ]
        return x.writer.build_case(*branches).where(~is_below)

    return bind_values(select_band, to_number(x))


def build_factor(x: Value, reference: Any = None, levels: Any = None, *coding: Any) -> Value:
    """Return `x`, or NULL outside `levels`. `FactorBasis` maps its values to levels."""
    if x.value_type == "number":
        x = replace(x.nullify_non_finite(), exact_sql=x.exact_sql, is_float32=x.is_float32)
    if levels is None:
        return x
    is_declared = _match_any(x, levels)
    exact_sql = None if x.exact_sql is None else Value(x.writer, x.exact_sql).where(is_declared).sql
    return replace(x.where(is_declared), exact_sql=exact_sql)


def lift_unary(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, *options: lift_numeric(lambda x: function(x, *options))(x)


def logical_and(left: Value, right: Value) -> Value:
    return _to_boolean(left) & _to_boolean(right)


def logical_or(left: Value, right: Value) -> Value:
    return _to_boolean(left) | _to_boolean(right)


def logical_not(x: Value) -> Value:
    return ~_to_boolean(x)


def is_missing(x: Value) -> Value:
    return ~x.nullify_nan().is_not_null()


def is_finite(x: Value) -> Value:
    return (abs(to_number(x)) < math.inf).coalesce(False)


def write_aggregate(keeps_type: bool, x: Value, values: Sequence[float]) -> Value:
    value = x.writer.to_value(float(values[0]))
    return (
        replace(value, value_type=x.value_type, zone=x.zone)
        if keeps_type and x.value_type in TIME_TYPES
        else value
    )


def convert_to_number(x: Value) -> Value:
    if x.value_type not in ("text", "category"):
        return replace(to_number(x), exact_sql=None, is_float32=False)
    writer = x.writer

    def parse_number(x: Value) -> Value:
        parsed = writer.parse_snippet(
            writer.engine.parse_number, x.sql, writer.build_text_literal(casts.NUMBER_PATTERN)
        )
        return Value(writer, parsed, may_be_nan=True).nullify_non_finite()

    return bind_values(
        parse_number, Value(writer, writer.call_function("TRIM", to_text(x)).sql, "text")
    )


def convert_to_integer(x: Value) -> Value:
    return math_functions.truncate(convert_to_number(x))


def convert_to_boolean(x: Value) -> Value:
    if x.value_type not in ("text", "category"):
        return _to_boolean(x)
    texts = {True: casts.TRUE_TEXTS, False: casts.FALSE_TEXTS}
    branches = [
        item
        for value in texts
        for key in texts[value]
        for item in (x.writer.build_text_literal(key), value)
    ]
    parsed = x.writer.build_case(*branches, operand=to_text(x).sql)
    return parsed if x.value_type == "text" else parsed.coalesce(_to_boolean(convert_to_number(x)))


def convert_to_text(x: Value) -> Value:
    writer = x.writer
    if x.value_type == "boolean":
        return writer.build_case(exp.true(), "TRUE", exp.false(), "FALSE", operand=x.sql)
    if x.zone or x.is_float32:
        reason = "engines format float32 and zoned timestamps differently (factor() works)"
        raise build_inexpressible_error("as.character()", reason)
    if x.value_type != "number":
        return to_text(x)

    def format_number(x: Value) -> Value:
        is_integer = (abs(x) < MAX_EXACT_INTEGER) & math_functions.floor(x).equals(x)
        return writer.build_case(is_integer, x.cast_to("bigint").cast_to("text"), x.cast_to("text"))

    formatted = bind_values(format_number, x.nullify_non_finite())
    if x.exact_sql is None:
        return formatted
    return writer.build_case((abs(x) < MAX_EXACT_INTEGER), formatted, to_bigint(x).cast_to("text"))


def convert_to_date(x: Value, date_format: str | None) -> Value:
    writer = x.writer
    if x.value_type == "date":
        return x
    if x.value_type == "timestamp" and x.exact_sql is not None:
        return to_date(x.exact_sql, writer)
    if date_format not in (None, "%Y-%m-%d", "%Y/%m/%d") or x.value_type == "timestamp":
        raise build_inexpressible_error(
            "as.Date()", "it reads only columns and year-month-day text"
        )
    iso_text = writer.parse_snippet("REPLACE(SUBSTRING(_a, 1, 10), '/', '-')", to_text(x).sql)
    pattern = writer.build_text_literal(casts.DATE_PATTERN)
    return to_date(writer.parse_snippet(writer.engine.parse_date, iso_text, pattern).copy(), writer)


def relabel_levels(x: Value, levels: Any, labels: Sequence[Any]) -> Value:
    keys = (parse_time_level(level, x.value_type) for level in to_vector(levels))
    table = expand_level_variants(dict(zip(keys, map(str, labels), strict=True)))
    key, literals = build_match_operands(x, list(table))
    branches = [item for branch in zip(literals, table.values(), strict=True) for item in branch]
    return x.writer.build_case(*branches, operand=key.sql)


def combine_factors(*arguments: Any) -> Value:
    """The arguments are the factors, and then the options `sep`, `drop` and `levels`."""
    *factors, separator, _, levels = arguments
    writer, parts = factors[0].writer, []
    for x, values in zip(factors, levels, strict=True):
        labels = list(map(casts.format_level, values))
        parts += [writer.to_value(separator), relabel_levels(x, values, labels)]
    joined = fold_values(
        lambda a, b: Value(writer, exp.DPipe(this=a.sql, expression=b.sql), "text"), parts[1:]
    )
    return replace(joined, sql=exp.Paren(this=joined.sql))

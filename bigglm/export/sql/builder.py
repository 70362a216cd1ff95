"""Typed SQL expressions, with arithmetic that behaves as float64 does.

NULL represents both a missing value and an undefined one, such as log(-1).
"""

import functools
import itertools
import json
import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlglot
from sqlglot import exp

from bigglm.errors import UsageError
from bigglm.export.sql.dialects import Engine

# The logarithms of the smallest and the largest positive double, rounded inwards.
MIN_LOG, MAX_LOG = -745.1, 709.7827128933
# An expression with at most this many nodes is repeated instead of bound to a variable.
_MAX_INLINE_NODES = 16
# Longer sums are parenthesized into a tree, because engines limit the depth of an expression.
_MAX_CHAIN_LENGTH = 32
_SQL_TYPES = {"text": "TEXT", "boolean": "BOOLEAN", "bigint": "BIGINT", "date": "DATE"}
_PRECEDENCE = {exp.Mul: 5, exp.Div: 5, exp.Add: 4, exp.Sub: 4, exp.And: 2, exp.Or: 1}


class Writer:
    """Builds the literals, calls and variable names of one expression for one engine."""

    def __init__(self, engine: Engine, columns: Collection[str]) -> None:
        self.engine, self.dialect = engine, sqlglot.Dialect.get_or_raise(engine.dialect)
        prefix = "_v"
        while any(name.lower().startswith(prefix) for name in columns):
            prefix += "v"
        self.variable_names = (f"{prefix}{number}" for number in itertools.count(1))

    def parse_snippet(
        self, text: str, *operands: Any, variable_name: str = "", value_type: str = "number"
    ) -> Any:
        type_name = exp.DataType.build(_SQL_TYPES.get(value_type, "DOUBLE")).sql(self.dialect)
        root = exp.Paren(
            this=sqlglot.parse_one(text.format(v=variable_name, type=type_name), self.dialect)
        )
        by_placeholder = dict(zip(("_a", "_b", "_c"), operands, strict=False))
        for placeholder in list(root.find_all(exp.Column)):
            if placeholder.name in by_placeholder:
                operand = by_placeholder[placeholder.name]
                placeholder.replace(
                    _parenthesize(operand)
                    if isinstance(placeholder.parent, exp.Binary)
                    else operand
                )
        return root.this

    def build_column(self, name: str) -> Any:
        if any(forbidden in name for forbidden in ("\0", *self.engine.forbidden_in_names)):
            raise UsageError(
                f"The column name {name!r} cannot be written in {self.engine.dialect}. "
                "Rename the column and fit again."
            )
        return exp.column(name, quoted=True)

    def build_text_literal(self, text: str) -> Any:
        if "\0" in text:
            raise UsageError(
                f"The text {text!r:.80} has a NUL character, which SQL cannot hold. "
                "Clean the data and fit again."
            )
        prefix = self.engine.substitution_prefix
        if not prefix or prefix not in text:
            return exp.Literal.string(text)
        fragments = text.replace(prefix, f"{prefix[0]}\0{prefix[1:]}").split("\0")
        return exp.Anonymous(this="CONCAT", expressions=list(map(exp.Literal.string, fragments)))

    def build_number_literal(self, number: float) -> Any:
        if math.isnan(number):
            return cast_sql(exp.Null())
        digits = repr(float(number))
        if math.isfinite(number) and self.engine.has_float_literals:
            return exp.Literal(this=digits if "e" in digits else f"{digits}e0", is_string=False)
        return cast_sql(exp.Literal.string(digits))

    def to_value(self, value: Value | float | str) -> Value:
        if isinstance(value, Value):
            return value
        if isinstance(value, str):
            return Value(self, self.build_text_literal(value), "text", constant=value)
        if isinstance(value, bool):
            return Value(self, exp.Boolean(this=value), "boolean", constant=value)
        exact_sql = (
            exp.Literal(this=str(value), is_string=False) if isinstance(value, int) else None
        )
        return Value(self, self.build_number_literal(value), exact_sql=exact_sql, constant=value)

    def call_function(self, function: str, *arguments: Value | float) -> Value:
        """Call a SQL function that has the same name and semantics in every engine."""
        values = list(map(self.to_value, arguments))
        sql = exp.Anonymous(this=function, expressions=[value.sql for value in values])
        return Value(
            self, sql, may_be_nan=True, may_be_extreme=any(value.may_be_extreme for value in values)
        )

    def build_case(self, *arguments: Any, operand: Any = None) -> Value:
        """Build CASE from alternating conditions and results, and an optional default.

        With `operand`, the conditions are SQL literals that it is compared with.
        """
        results = [
            self.to_value(argument)
            for argument in (*arguments[1::2], *arguments[len(arguments) // 2 * 2 :])
        ]
        conditions = (
            condition.sql if operand is None else condition for condition in arguments[:-1:2]
        )
        branches = [
            exp.If(this=condition, true=value.sql)
            for condition, value in zip(conditions, results, strict=False)
        ]
        default = results[-1].sql if len(arguments) % 2 else None
        may_be_nan, may_be_extreme = (
            any(value.may_be_nan for value in results),
            any(value.may_be_extreme for value in results),
        )
        sql = exp.Case(this=operand, ifs=branches, default=default)
        return Value(self, sql, results[0].value_type, may_be_nan, may_be_extreme)

    def build_lookup(self, key: Value, keys: Sequence[str], numbers: Iterable[float]) -> Value:
        """Look up `key` in a table too long for CASE, as JSON that the engine parses once."""
        texts = list(map(repr, numbers))
        tables = (
            [dict(zip(keys, texts, strict=True))] if self.engine.uses_json_object else [keys, texts]
        )
        documents = [
            self.build_text_literal(json.dumps(table, separators=(",", ":"))) for table in tables
        ]
        result = self.parse_snippet(
            self.engine.lookup, key.sql, *documents, variable_name=next(self.variable_names)
        )
        return Value(self, cast_sql(result))


@dataclass(frozen=True, eq=False)
class Value:
    writer: Writer
    sql: Any
    # number, bigint, boolean, text, date or timestamp; or category, which may be text or numbers.
    value_type: str = "number"
    # Engines order NaN above every number, so comparisons must remove it first.
    may_be_nan: bool = False
    # Whether it may be near enough to the limits of float64 for an engine to raise an error.
    may_be_extreme: bool = False
    # The SQL of a number as an integer, or of a time in the engine's native type.
    exact_sql: Any = None
    constant: Any = None
    # A timestamp's time zone. If set, `exact_sql` is the wall-clock time in it.
    zone: str | None = None
    # Whether it is, or is selected from, a column fitted as float32; it compares at that precision.
    is_float32: bool = False

    def cast_to(self, value_type: str) -> Value:
        return Value(self.writer, cast_sql(self.sql, value_type), value_type)

    def where(self, condition: Value) -> Value:
        return self.writer.build_case(condition, self)

    def is_not_null(self) -> Value:
        present = exp.Not(this=exp.Is(this=_parenthesize(self.sql), expression=exp.Null()))
        return Value(self.writer, present, "boolean")

    def coalesce(self, default: Value | float) -> Value:
        sql = exp.Coalesce(this=self.sql, expressions=[self.writer.to_value(default).sql])
        return replace(self, sql=sql, exact_sql=None)

    def nullify_nan(self) -> Value:
        if not self.may_be_nan:
            return self
        cleaned = bind_values(lambda x: x.where(x <= math.inf), self)
        return replace(cleaned, may_be_nan=False, exact_sql=self.exact_sql)

    def nullify_non_finite(self) -> Value:
        return replace(bind_values(lambda x: x.where(abs(x) < math.inf), self), may_be_nan=False)

    def apply_operator(
        self, operation: Any, other: Any, value_type: str = "number", **flags: Any
    ) -> Value:
        other = self.writer.to_value(other)
        precedence = _PRECEDENCE.get(operation, 3)
        # Parentheses on the right operand preserve the order of rounding.
        sides = (
            _parenthesize(self.sql, precedence - (precedence != 3)),
            _parenthesize(other.sql, precedence),
        )
        sql = operation(this=sides[0], expression=sides[1], **flags)
        is_numeric = value_type == "number"
        return Value(
            self.writer,
            sql,
            value_type,
            is_numeric,
            is_numeric and (self.may_be_extreme or other.may_be_extreme),
        )

    def equals(self, other: Any) -> Value:
        return self.apply_operator(exp.EQ, other, "boolean")

    def __lt__(self, other: Any) -> Value:
        return self.apply_operator(exp.LT, other, "boolean")

    def __le__(self, other: Any) -> Value:
        return self.apply_operator(exp.LTE, other, "boolean")

    def __gt__(self, other: Any) -> Value:
        return self.apply_operator(exp.GT, other, "boolean")

    def __and__(self, other: Value) -> Value:
        return self.apply_operator(exp.And, other, "boolean")

    def __or__(self, other: Value) -> Value:
        return self.apply_operator(exp.Or, other, "boolean")

    def __invert__(self) -> Value:
        return Value(self.writer, exp.Not(this=_parenthesize(self.sql)), "boolean")

    def __neg__(self) -> Value:
        negated = exp.Neg(this=exp.Paren(this=self.sql))
        return Value(self.writer, negated, "number", self.may_be_nan, self.may_be_extreme)

    def __abs__(self) -> Value:
        return self.writer.call_function("ABS", self)

    def __add__(self, other: Value | float) -> Value:
        return self.apply_operator(exp.Add, other)

    def __sub__(self, other: Value | float) -> Value:
        return self.apply_operator(exp.Sub, other)

    def __mul__(self, other: Value | float) -> Value:
        return _guard_overflow(lambda a, b: a.apply_operator(exp.Mul, b), operator.add, self, other)

    def __truediv__(self, other: Value | float) -> Value:
        """Divide by a value that is not zero."""
        dialect = self.writer.dialect
        division_flags: dict[str, Any] = {
            "typed": dialect.TYPED_DIVISION,
            "safe": dialect.SAFE_DIVISION,
        }
        return _guard_overflow(
            lambda a, b: a.apply_operator(exp.Div, b, **division_flags), operator.sub, self, other
        )


def _guard_overflow(
    operation: Callable[[Value, Value], Value],
    log_operation: Any,
    left: Value,
    right: Value | float,
) -> Value:
    """Return a product or quotient that underflows to 0 or overflows to infinity without error."""
    writer = left.writer
    right = writer.to_value(right)
    if not (writer.engine.raises_on_overflow and (left.may_be_extreme or right.may_be_extreme)):
        return operation(left, right)

    def apply_guarded(a: Value, b: Value) -> Value:
        log_magnitude = log_operation(
            writer.call_function("LN", abs(a)), writer.call_function("LN", abs(b))
        )
        sign = operation(writer.call_function("SIGN", a), writer.call_function("SIGN", b))
        is_finite_nonzero = (abs(a) > 0) & (abs(a) < math.inf) & (abs(b) > 0) & (abs(b) < math.inf)
        out_of_range = writer.build_case(
            log_magnitude < MIN_LOG,
            0.0,
            log_magnitude > MAX_LOG,
            sign.apply_operator(exp.Mul, math.inf),
        )
        return out_of_range.where(is_finite_nonzero).coalesce(operation(a, b))

    return bind_values(apply_guarded, left, right)


def bind_values(body: Callable[..., Value], *values: Value) -> Value:
    """Return `body(*values)`, with large values bound to variables so that each appears once."""
    writer, arguments, bindings = values[0].writer, list(values), []
    for index, value in enumerate(values):
        if count_nodes(value.sql, _MAX_INLINE_NODES + 1) > _MAX_INLINE_NODES:
            name = next(writer.variable_names)
            variable = writer.parse_snippet(
                writer.engine.variable, variable_name=name, value_type=value.value_type
            )
            arguments[index] = replace(value, sql=variable)
            bindings.append((name, value.sql))
    # Bind the largest outermost: DuckDB's planning time doubles with each nested lambda.
    if len(bindings) > 1:
        bindings.sort(key=lambda pair: count_nodes(pair[1], 10_000))
    result = body(*arguments)
    for name, sql in bindings:
        bound = writer.parse_snippet(
            writer.engine.let, sql, result.sql, variable_name=name, value_type=result.value_type
        )
        result = replace(result, sql=bound)
    return result


def count_nodes(sql: Any, limit: int) -> int:
    """Count the nodes of an expression, up to `limit`."""
    return sum(1 for _ in itertools.islice(sql.walk(), limit))


def fold_values(operation: Callable[[Value, Value], Value], operands: Sequence[Value]) -> Value:
    """Fold from the left, in chains within every engine's depth limit."""
    while len(operands) > _MAX_CHAIN_LENGTH:
        starts = range(0, len(operands), _MAX_CHAIN_LENGTH)
        operands = [
            functools.reduce(operation, operands[i : i + _MAX_CHAIN_LENGTH]) for i in starts
        ]
    return functools.reduce(operation, operands)


def sum_values(operands: Iterable[Value]) -> Value:
    return fold_values(operator.add, list(operands))


def cast_sql(sql: Any, value_type: str = "number") -> Any:
    return exp.Cast(this=sql, to=_build_data_type(value_type).copy())


@functools.cache
def _build_data_type(value_type: str) -> Any:
    return exp.DataType.build(_SQL_TYPES.get(value_type, "DOUBLE"))


def _parenthesize(sql: Any, precedence: int = 9) -> Any:
    """Parenthesize `sql` unless it binds more tightly than operators of `precedence`."""
    is_operator = isinstance(sql, exp.Binary | exp.Not | exp.In)
    return (
        exp.Paren(this=sql) if is_operator and _PRECEDENCE.get(type(sql), 3) <= precedence else sql
    )

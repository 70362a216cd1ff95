"""Factors in SQL: lookup tables from values to numbers or expressions."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sqlglot import exp

from bigglm.core.arrays import Floats
from bigglm.design.factors import Factor
from bigglm.export.sql.bases import Basis
from bigglm.export.sql.builder import Value, bind_values, fold_values
from bigglm.export.sql.expressions import Translator
from bigglm.export.sql.operations import (
    MAX_EXACT_INTEGER,
    build_match_operands,
    expand_level_variants,
)
from bigglm.export.sql.times import parse_time_level
from bigglm.formula.evaluation import get_factor_options
from bigglm.formula.nodes import Node

# CASE tests its branches sequentially, so a longer table uses the engine's JSON lookup.
MAX_CASE_BRANCHES = 200
# One component of a group's label, as `build_grouping_factor` writes it, and the colon after it.
_LABEL_COMPONENT = re.compile(r"((?:[^:\\]|\\.)*):", re.DOTALL)


def build_factor_basis(factor: Factor, node: Node, translator: Translator) -> FactorBasis:
    x, values = translator.translate(node), factor.values.to_pylist()
    if isinstance(x, list):
        x, values = (x[0], values) if len(x) == 1 else _combine_group_keys(x, values)
    level_codes = dict(zip(values, factor.level_codes.tolist(), strict=True))
    missing = level_codes.pop(None, factor.pooled_level)
    if get_factor_options(node).get("missing") != "level" or missing is None:
        return FactorBasis(x, level_codes, factor.size, factor.pooled_level)
    select_missing = functools.partial(translator.select_if_missing, node, x)
    return FactorBasis(x, level_codes, factor.size, factor.pooled_level, (missing, select_missing))


def _combine_group_keys(
    components: Sequence[Value], names: Sequence[str]
) -> tuple[Value, list[str]]:
    """Key the groups a:b by their components' codes, because engines format values differently."""
    writer, keys, columns = components[0].writer, [], []
    for x, texts in zip(
        components,
        zip(*(_LABEL_COMPONENT.findall(f"{name}:") for name in names), strict=True),
        strict=True,
    ):
        codes = {text: str(code) for code, text in enumerate(dict.fromkeys(texts))}
        level_codes = {
            _parse_level_text(text, x.value_type): int(code) for text, code in codes.items()
        }
        code_value = FactorBasis(x, level_codes, len(codes) + 1, len(codes)).weight_by_numbers(
            np.arange(len(codes) + 1.0)
        )
        keys += [writer.to_value(":"), code_value.cast_to("bigint").cast_to("text")]
        columns.append(map(codes.__getitem__, texts))
    key = fold_values(
        lambda a, b: Value(writer, exp.DPipe(this=a.sql, expression=b.sql), "text"), keys[1:]
    )
    return replace(key, sql=exp.Paren(this=key.sql)), list(
        map(":".join, zip(*columns, strict=True))
    )


def _parse_level_text(text: str, value_type: str) -> Any:
    if value_type == "number":
        return int(text) if text.lstrip("-").isdigit() else float(text)
    return text == "true" if value_type == "boolean" else re.sub(r"\\([:\\])", r"\1", text)


class FactorBasis(Basis):
    """An indicator column for each level."""

    def __init__(
        self,
        x: Value,
        level_codes: Mapping[Any, int],
        size: int,
        pooled_level: int | None,
        missing: tuple[int, Callable[[Value, Value], Value]] | None = None,
    ) -> None:
        """`missing` is the level code of missing values, and the function that selects it."""
        self.x, self.size, self.pooled_level, self.missing = x, size, pooled_level, missing
        # Pooled values need no entry, but the table cannot be empty.
        level_codes = {
            value: code for value, code in level_codes.items() if code != pooled_level
        } or level_codes
        level_codes = expand_level_variants(level_codes)
        self.values = [parse_time_level(value, x.value_type) for value in level_codes]
        self.level_codes = list(level_codes.values())

    @property
    def width(self) -> int:
        return self.size

    @property
    def folding_priority(self) -> int:
        return len(self.values) * 100 if len(self.values) > MAX_CASE_BRANCHES else -1

    def weight_by_numbers(self, weights: Floats) -> Value:
        writer, numbers = self.x.writer, weights.tolist()
        if self.pooled_level is not None and not weights.any():
            return self._add_fallback_levels(
                writer.to_value(0.0), lambda level: writer.to_value(0.0)
            )
        if len(self.values) <= MAX_CASE_BRANCHES or not (keys := self._format_keys()):
            return self.weight_by_expressions(lambda level: writer.to_value(numbers[level]))
        result = writer.build_lookup(*keys, (numbers[code] for code in self.level_codes))
        return self._add_fallback_levels(result, lambda level: writer.to_value(numbers[level]))

    def weight_by_expressions(self, weight: Callable[[int], Value]) -> Value:
        writer = self.x.writer
        if not self.values:
            return self._add_fallback_levels(writer.to_value(float("nan")), weight)
        # NaN equals none of the keys, so it needs no test of its own.
        key, literals = build_match_operands(replace(self.x, may_be_nan=False), self.values)
        branches = [
            item
            for branch in zip(literals, map(weight, self.level_codes), strict=True)
            for item in branch
        ]
        return self._add_fallback_levels(writer.build_case(*branches, operand=key.sql), weight)

    def _add_fallback_levels(self, result: Value, weight: Callable[[int], Value]) -> Value:
        """Extend `result` with the levels for unseen and missing values."""
        if self.pooled_level is not None:
            result = result.coalesce(weight(self.pooled_level))
        if self.missing:
            level, select_missing = self.missing
            return select_missing(weight(level), result)
        return (
            result
            if self.pooled_level is None
            else result.where(self.x.nullify_nan().is_not_null())
        )

    def _format_keys(self) -> tuple[Value, list[str]] | None:
        """Return the key and the table's keys as text, or None if their format is not portable."""
        key = build_match_operands(self.x, [self.values[0], min(self.values), max(self.values)])[0]
        if key.value_type == "text":
            return key, self.values
        if key.value_type == "number":
            if not all(
                abs(value) < MAX_EXACT_INTEGER and value == int(value) for value in self.values
            ):
                return None
            key = bind_values(_cast_if_integer, key)
        return key.cast_to("text"), [str(int(value)) for value in self.values]


def _cast_if_integer(x: Value) -> Value:
    return x.cast_to("bigint").where(
        (abs(x) < MAX_EXACT_INTEGER) & x.writer.call_function("FLOOR", x).equals(x)
    )

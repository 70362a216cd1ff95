"""Translate expression trees into SQL values."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigglm.core.column_types import Types, to_column_type
from bigglm.core.columns import Batch
from bigglm.export.sql import operations
from bigglm.export.sql.builder import Value, Writer, fold_values
from bigglm.export.sql.operations import build_inexpressible_error, to_double
from bigglm.export.sql.times import to_date, to_timestamp
from bigglm.formula.evaluation import (
    TransformStates,
    bind_call,
    evaluate_expression,
    get_factor_options,
    get_parameters,
)
from bigglm.formula.nodes import Call, Name, Node, get_column_names, is_call, walk_nodes


@dataclass(frozen=True)
class Translator:
    writer: Writer
    types: Types
    transform_states: TransformStates

    def translate(self, node: Node) -> Any:
        """Return a `Value`, a `Basis` for several columns, or a list of a grouping's factors."""
        if isinstance(node, Name):
            return self._translate_column(node.name)
        if not get_column_names(node):
            return self.translate_constant(node)
        assert isinstance(node, Call)
        function, inputs, _ = bind_call(node)
        for inner in inputs:
            if get_factor_options(inner).get("missing") == "level":
                raise build_inexpressible_error(
                    node.text, 'it has missing="level" inside another call'
                )
        arguments = list(map(self.translate, inputs))
        if function.sql is None:
            raise build_inexpressible_error(node.text, f"SQL has no {node.function}()")
        result = function.sql(operations)(*arguments, *get_parameters(node, self.transform_states))
        if function.preserves_precision:
            operands = arguments[function.condition_count :]
            result = replace(result, is_float32=any(operand.is_float32 for operand in operands))
        if node.function in ("is.na", "%in%") and not isinstance(inputs[0], Name):
            # These have a value for a missing input, but not for an undefined one.
            return self.select_if_missing(
                inputs[0], arguments[0], self.writer.to_value(node.function == "is.na"), result
            )
        return result

    def select_if_missing(
        self, node: Node, x: Value, then: Value, otherwise: Value | bool
    ) -> Value:
        """Return `then` if `x` is missing, NULL if it is undefined, and else `otherwise`."""
        columns = [
            self._translate_column(name).nullify_nan().is_not_null()
            for name in get_column_names(node)
        ]
        has_missing_input = ~fold_values(operator.and_, columns or [self.writer.to_value(True)])
        if any(is_call(descendant, "NA") for descendant in walk_nodes(node)):
            has_missing_input = self.writer.to_value(True)
        return self.writer.build_case(
            x.nullify_nan().is_not_null(), otherwise, has_missing_input, then
        )

    def _translate_column(self, name: str) -> Value:
        writer, column_type = self.writer, to_column_type(self.types[name])
        if column_type.storage == "duration":
            reason = "engines read a duration as an interval, or as an integer of unknown unit"
            raise build_inexpressible_error(f"the column {name!r} in seconds", reason)
        column = Value(writer, writer.build_column(name), column_type)
        if column_type == "text":
            return column.cast_to("text")
        if column_type == "date":
            return to_date(column.sql, writer)
        if column_type == "timestamp":
            return to_timestamp(column.sql, writer, column_type.zone)
        if column_type in ("integer", "number"):
            # A column of integers turns into floats where it has gaps.
            return replace(
                to_double(column),
                exact_sql=column.sql if column_type == "integer" else None,
                is_float32=column_type.storage == "float32",
            )
        return column

    def translate_constant(self, node: Node) -> Value:
        column = evaluate_expression(node, Batch({}, 1, ()), self.transform_states)
        value = column.values.item()
        if column.value_type == "factor":
            value = column.levels[value].as_py()
        literal = self.writer.to_value(value)
        if column.value_type == "date":
            return to_date(
                self.writer.build_text_literal(str(np.datetime64(int(value), "D"))), self.writer
            )
        is_known = column.undefined is None and not (
            column.missing is not None and column.missing.any()
        )
        return literal if is_known else literal.where(self.writer.to_value(False))

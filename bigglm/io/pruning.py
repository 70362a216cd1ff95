"""Predicate pushdown: prove from partition keys and statistics that no row passes a filter."""

from collections.abc import Mapping

import numpy as np

from bigglm.core.columns import Batch, Column
from bigglm.errors import BigGLMError
from bigglm.formula.evaluation import evaluate_expression
from bigglm.formula.nodes import Call, Name, Node, get_column_names
from bigglm.formula.operators import OperandError, find_true_rows, to_boolean

_MIRRORED_OPERATORS = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "=="}


def may_match_rows(
    where: Node, constants: Mapping[str, Column], ranges: Mapping[str, Column]
) -> bool:
    """Return False only if no row can satisfy `where`.

    Each of `constants` has one row. Each of `ranges` has two: the minimum and the maximum.
    """
    try:
        return _may_match(where, constants, ranges)
    except BigGLMError, OperandError:
        return True  # an invalid filter is reported when it is evaluated on the rows


def _may_match(where: Node, constants: Mapping[str, Column], ranges: Mapping[str, Column]) -> bool:
    if set(get_column_names(where)) <= set(constants):
        return _may_be_true(where, Batch(constants, 1, ()))
    match where:
        case Call("&", operands):
            return all(_may_match(operand, constants, ranges) for operand in operands)
        case Call("|", operands):
            return any(_may_match(operand, constants, ranges) for operand in operands)
        case Call("%in%", (Name() as name, Call("c", choices))):
            if any(
                isinstance(choice, Call) and choice.function in ("c", ":") for choice in choices
            ):
                return True
            comparisons = (Call("==", (name, choice), text=where.text) for choice in choices)
            return any(_may_match(comparison, constants, ranges) for comparison in comparisons)
        case Call(operator, (left, right)) if operator in _MIRRORED_OPERATORS:
            if not get_column_names(left):
                operator, left, right = _MIRRORED_OPERATORS[operator], right, left
            if isinstance(left, Name) and left.name in ranges and not get_column_names(right):
                operators = ("<=", ">=") if operator == "==" else (operator,)
                comparisons = (Call(symbol, (left, right), text=where.text) for symbol in operators)
                return all(
                    _may_be_true(comparison, Batch(ranges, 2, ())) for comparison in comparisons
                )
    return True


def _may_be_true(expression: Node, batch: Batch) -> bool:
    """Whether `expression` is true or undefined on some row. The filter reports undefined rows."""
    condition = to_boolean(evaluate_expression(expression, batch, {}))
    undefined = condition.undefined
    return bool(np.any(find_true_rows(condition)) or (undefined is not None and undefined.any()))

"""Exact derivatives of expressions, by the chain rule."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bigglm.core.columns import Batch
from bigglm.formula.evaluation import TransformStates, evaluate_expression, get_parameters
from bigglm.formula.nodes import Call, Name, Node
from bigglm.formula.registry import FUNCTIONS, is_aggregate


def find_differentiable_inputs(node: Node, transform_states: TransformStates) -> list[Node]:
    """Return the columns and step functions with respect to which `node` is differentiable."""
    if isinstance(node, Name):
        return [node]
    if not isinstance(node, Call):
        return []
    function = FUNCTIONS[node.function]
    if function.is_step:
        return [node] if _varies_by_row(node) else []
    if function.derivative is None:
        return []
    inputs = _get_inputs(node)[function.condition_count :]
    return list(
        dict.fromkeys(
            leaf for arg in inputs for leaf in find_differentiable_inputs(arg, transform_states)
        )
    )


def _get_inputs(call: Call) -> Sequence[Node]:
    return call.args[: FUNCTIONS[call.function].input_count]


def _varies_by_row(node: Node) -> bool:
    if isinstance(node, Call):
        return not is_aggregate(node) and any(map(_varies_by_row, _get_inputs(node)))
    return isinstance(node, Name)


def differentiate_expression(
    node: Node, along: Node, batch: Batch, transform_states: TransformStates
) -> Any:
    """Return d node / d along: a scalar, shape (rows,), or shape (columns, rows) for a basis."""
    if node == along:
        return 1.0
    if not isinstance(node, Call) or along not in find_differentiable_inputs(
        node, transform_states
    ):
        return 0.0
    derivative, inputs = FUNCTIONS[node.function].derivative, _get_inputs(node)
    assert derivative is not None
    inner = [differentiate_expression(arg, along, batch, transform_states) for arg in inputs]
    columns = [evaluate_expression(arg, batch, transform_states) for arg in inputs]
    with np.errstate(all="ignore"):
        return derivative(columns, inner, *get_parameters(node, transform_states))

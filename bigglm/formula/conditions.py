"""Parse filters and weights: expressions that use no fitted transform."""

from bigglm.errors import FormulaError
from bigglm.formula.evaluation import find_stateful_calls, validate_expression
from bigglm.formula.nodes import Node
from bigglm.formula.parser import parse_expression


def parse_condition(text: str | None) -> Node | None:
    return None if text is None else parse_rowwise_expression(text)


def parse_rowwise_expression(text: str) -> Node:
    """Parse an expression that needs no fitted state, and so can be evaluated in the first pass."""
    node = parse_expression(text)
    validate_expression(node)
    for call in find_stateful_calls(node):
        raise FormulaError(
            f"{text!r} uses {call.text}, whose parameters are estimated from the data, so it "
            "cannot choose or weigh rows. Use only row-wise functions in filters and weights."
        )
    return node

"""Rebuild long chains of `|`, `&`, `*`, `:`, `+` and `ifelse` as trees of logarithmic depth."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from bigglm.errors import FormulaError
from bigglm.formula.nodes import Call, Node, is_call, map_children

MAX_DEPTH = 64
MAX_BRANCHES = 2_000
_ASSOCIATIVE = ("|", "&", "*", ":", "+")


def build_depth_error() -> FormulaError:
    return FormulaError(
        f"The formula is nested more than {MAX_DEPTH} deep, which is the limit. "
        "Compute the inner expression as a column of the data."
    )


def balance_chains(node: Node, get_text: Callable[[Node], str], depth: int = 1) -> Node:
    """Return an equivalent tree no deeper than `MAX_DEPTH`; `get_text` gives a node's source."""
    if depth > MAX_DEPTH:
        raise build_depth_error()
    if not isinstance(node, Call):
        return replace(node, text=get_text(node))
    if node.function in _ASSOCIATIVE:
        operands = _flatten_operator(node)
        added_depth = 1 if node.function == "+" else (len(operands) - 1).bit_length()
        operands = [balance_chains(operand, get_text, depth + added_depth) for operand in operands]
        result = (
            Call("+", tuple(operands))
            if node.function == "+"
            else _join_operands(node.function, operands)
        )
    elif _is_if_else(node):
        arguments = _flatten_if_else(node)
        added_depth = (len(arguments) // 2).bit_length()
        arguments = [
            balance_chains(operand, get_text, depth + added_depth) for operand in arguments
        ]
        result = _join_branches(arguments[:-1:2], [*arguments[1::2], arguments[-1]], node.text)
    else:
        result = map_children(node, lambda child: balance_chains(child, get_text, depth + 1))
    return replace(result, text=get_text(node))


def _flatten_operator(chain: Call) -> list[Node]:
    operands: list[Node] = []
    stack: list[Node] = [chain]
    while stack:
        node = stack.pop()
        if is_call(node, chain.function):
            stack.extend(reversed(node.args))
        else:
            operands.append(node)
    return operands


def _join_operands(operator: str, operands: Sequence[Node]) -> Node:
    if len(operands) == 1:
        return operands[0]
    middle = (len(operands) + 1) // 2
    halves = (
        _join_operands(operator, operands[:middle]),
        _join_operands(operator, operands[middle:]),
    )
    separator = f" {operator} " if len(operands) == 2 else f" {operator} ... {operator} "
    return Call(operator, halves, text=operands[0].text + separator + operands[-1].text)


def _is_if_else(node: Node) -> bool:
    return is_call(node, "ifelse") and len(node.args) == 3 and not node.keywords


def _flatten_if_else(node: Node) -> list[Node]:
    """Return conditions and values in turn, and then the last alternative."""
    arguments: list[Node] = []
    while isinstance(node, Call) and _is_if_else(node):
        arguments += node.args[:2]
        node = node.args[2]
    if len(arguments) > 2 * MAX_BRANCHES:
        raise FormulaError(
            f"A chain of ifelse() has more than {MAX_BRANCHES:,} branches, which is the limit. "
            "Use cut() or factor(), or compute it as a column of the data."
        )
    return [*arguments, node]


def _join_branches(conditions: Sequence[Node], values: Sequence[Node], text: str) -> Node:
    """Select the value of the first true condition, or the last of `values` if none is true.

    The first half applies if any of its conditions holds, which makes its last one redundant.
    A missing condition before the first true one gives a missing result, as in the chain.
    """
    if not conditions:
        return values[0]
    middle = (len(conditions) + 1) // 2
    first = _join_branches(conditions[: middle - 1], values[:middle], text)
    second = _join_branches(conditions[middle:], values[middle:], text)
    return Call("ifelse", (_join_operands("|", conditions[:middle]), first, second), text=text)

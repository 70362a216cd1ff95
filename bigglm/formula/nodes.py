"""The nodes of an expression tree."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeGuard

# The function that represents (1 | group). The name is not a valid identifier in formulas.
RANDOM_INTERCEPT = "1|"


@dataclass(frozen=True, kw_only=True)
class Node:
    """An expression. Equality is structural and ignores `text`, the source text."""

    text: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True)
class Name(Node):
    name: str


@dataclass(frozen=True)
class Literal(Node):
    value: bool | int | float | str


@dataclass(frozen=True)
class Call(Node):
    """A function or an operator. A sum is one call, with a `negate` for each minus."""

    function: str
    args: tuple[Node, ...]
    keywords: tuple[tuple[str, Node], ...] = ()

    @property
    def children(self) -> tuple[Node, ...]:
        return (*self.args, *(value for _, value in self.keywords))


def is_call(node: Node, function: str) -> TypeGuard[Call]:
    return isinstance(node, Call) and node.function == function


def build_column_node(name: str) -> Name:
    return Name(name, text=name)


def walk_nodes(node: Node) -> Iterator[Node]:
    """Yield `node` and its descendants in post-order."""
    stack = [(node, False)]
    while stack:
        current, is_expanded = stack.pop()
        if is_expanded or not isinstance(current, Call):
            yield current
        else:
            stack.append((current, True))
            stack.extend((child, False) for child in reversed(current.children))


def map_children(call: Call, function: Callable[[Node], Node]) -> Call:
    """Return `call` with `function` applied to each argument and keyword value."""
    keywords = tuple((key, function(value)) for key, value in call.keywords)
    return replace(call, args=tuple(map(function, call.args)), keywords=keywords)


def get_column_names(*nodes: Node | None) -> list[str]:
    descendants = (
        descendant for node in nodes if node is not None for descendant in walk_nodes(node)
    )
    return list(
        dict.fromkeys(descendant.name for descendant in descendants if isinstance(descendant, Name))
    )

"""Parse formulas and expressions into trees, with R's precedence. No code is executed."""

import functools
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput

from bigglm.errors import FormulaError
from bigglm.formula.balancing import MAX_DEPTH, balance_chains, build_depth_error
from bigglm.formula.idioms import normalize_function_name, rewrite_idiom, rewrite_membership
from bigglm.formula.nodes import (
    Call,
    Literal,
    Name,
    Node,
    is_call,
)

MAX_LENGTH = 100_000

_GRAMMAR = r"""
    formula: either "~" either
    expression: either
    !?either: both | either ("|" | "||") both -> binary
    !?both: negation | both ("&" | "&&") negation -> binary
    !?negation: comparison | "!" negation -> unary
    !?comparison: sum | sum ("==" | "!=" | "<" | "<=" | ">" | ">=") sum -> binary
    !?sum: product (("+" | "-") product)*
    !?product: special | product ("*" | "/") special -> binary
    !?special: cross | special ("%in%" | "%%" | "%/%") cross -> binary
    !?cross: signed | cross ":" signed -> binary
    !?signed: power | ("-" | "+") signed -> unary
    !?power: atom | atom ("^" | "**") signed -> binary
    !?atom: NUMBER -> number
        | TEXT -> text
        | (NAME | QUOTED) -> name
        | NAME "(" (argument ("," argument)*)? ")" -> call
        | "[" (either ("," either)*)? "]" -> vector
        | "(" either ")" -> group
    ?argument: either | NAME "=" either -> keyword

    NUMBER.2: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?L?/
    NAME: /([A-Za-z]\w*::)?([^\W\d]|\.)[\w.]*/
    QUOTED: /`[^`]+`/
    TEXT: /"(\\.|[^"\\])*"|'(\\.|[^'\\])*'/
    %ignore /\s+/
"""
_SYNONYMS = {"**": "^", "||": "|", "&&": "&"}
_CONSTANTS = {"TRUE": True, "True": True, "FALSE": False, "False": False}
_CONSTANTS_BY_NAME: dict[str, bool | float] = {**_CONSTANTS, "Inf": math.inf, "np.inf": math.inf}
_CONSTANTS_BY_NAME |= {"np.pi": math.pi, "math.pi": math.pi, "math.inf": math.inf, "np.e": math.e}


def parse_formula(text: str) -> tuple[Node, Node]:
    """Parse `response ~ terms` into its left and right sides."""
    if isinstance(text, str) and "~" not in text:
        raise FormulaError(f"The formula {text[:80]!r} has no '~'. Write it as 'y ~ x + z'.")
    left, right = _parse(text, "formula")
    return left, right


def parse_expression(text: str) -> Node:
    return _parse(text, "expression")[0]


def _parse(text: str, start: str) -> list[Node]:
    if not isinstance(text, str):
        remedy = "Put the values in a column of the data and give its name."
        if start == "formula":
            remedy = "It comes before the data, as in fit('y ~ x', data)."
        raise FormulaError(f"The {start} must be text, not {type(text).__name__}. {remedy}")
    if re.search("[\ud800-\udfff]", text):
        raise FormulaError(f"The {start} {text[:80]!r} is not valid text. Write it in UTF-8.")
    if len(text) > MAX_LENGTH:
        raise FormulaError(
            f"The {start} has {len(text):,} characters; the limit is {MAX_LENGTH:,}. "
            "Use '.' to stand for all the other columns, and %in% for a list of values."
        )
    try:
        tree = _build_parser().parse(text, start=start)
    except UnexpectedInput as error:
        raise FormulaError(_format_syntax_error(text, start, error)) from None
    # Depth is checked from the leaves up, without recursion, before anything walks the tree.
    builder = _TreeBuilder(text)
    results: dict[int, Any] = {}
    try:
        for subtree in tree.iter_subtrees():
            children = [
                results[id(child)] if isinstance(child, Tree) else child
                for child in subtree.children
            ]
            results[id(subtree)] = (
                children if subtree is tree else getattr(builder, subtree.data)(*children)
            )
    except RecursionError:
        raise build_depth_error() from None
    return [
        span.node if span.depth <= MAX_DEPTH else balance_chains(span.node, builder.get_text)
        for span in results[id(tree)]
    ]


@functools.cache
def _build_parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", start=["formula", "expression"], maybe_placeholders=False)


def _format_syntax_error(text: str, start: str, error: UnexpectedInput) -> str:
    token = getattr(error, "token", None)
    is_at_end = token is not None and token.type == "$END"
    position = len(text) if is_at_end else error.pos_in_stream or 0
    excerpt_start = max(position - 60, 0)
    excerpt = re.sub(r"\s", " ", text[excerpt_start : position + 20])
    problem = (
        "it ends too soon"
        if is_at_end
        else f"{str(token or text[position])!r} is not expected here"
    )
    hint = "Check the brackets and quotes, and put unusual column names in `backticks`."
    if str(token) in ("=", "<", "<=", ">", ">=", "and", "or", "not", "in"):
        hint = "Conditions are written with ==, &, |, ! and %in%, as in x > 1 & x <= 5."
    elif text[position : position + 1] == "%":
        hint = "The remainder is written x %% 2, and integer division x %/% 2."
    elif text[position : position + 1] in ("$", "["):
        hint = "Name a column by itself, as in x rather than data$x or data['x']."
    padding = " " * (position - excerpt_start)
    return f"Cannot read the {start}: {problem}.\n  {excerpt}\n  {padding}^\n{hint}"


@dataclass(frozen=True)
class _Span:
    node: Node
    start_pos: int
    end_pos: int
    depth: int
    # Consecutive pairs of parentheses around the node.
    parenthesis_count: int = 0


class _TreeBuilder:
    """Builds nodes. `_parse` dispatches by name to one method for each rule of the grammar."""

    def __init__(self, source: str) -> None:
        self.source = source
        # A copy of its text in each link of a long chain would take quadratic memory. The key is
        # the node's id, which stays unique because the entry holds the node.
        self._deep_ranges: dict[int, tuple[Node, slice]] = {}

    def get_text(self, node: Node) -> str:
        entry = self._deep_ranges.get(id(node))
        return node.text if entry is None else self.source[entry[1]]

    def _build_span(
        self, node: Node, *children: Any, text: str | None = None, added_depth: int = 1
    ) -> _Span:
        start, end = children[0].start_pos, children[-1].end_pos
        depth = added_depth + max(getattr(child, "depth", 0) for child in children)
        if depth <= MAX_DEPTH:
            return _Span(replace(node, text=text or self.source[start:end]), start, end, depth)
        node = replace(node, text=f"{self.source[start : min(start + 40, end)]}...")
        self._deep_ranges[id(node)] = node, slice(start, end)
        return _Span(node, start, end, depth)

    def number(self, token: Token) -> _Span:
        digits = token.removesuffix("L")
        if digits.isdigit() and len(digits) <= 19 and int(digits) < 2**63:
            return self._build_span(Literal(int(digits)), token)
        value = float(digits)
        is_integer = token.endswith("L") and value.is_integer() and value < 2**63
        return self._build_span(Literal(int(value) if is_integer else value), token)

    def text(self, token: Token) -> _Span:
        return self._build_span(Literal(re.sub(r"\\(.)", r"\1", token[1:-1])), token)

    def name(self, token: Token) -> _Span:
        if token in _CONSTANTS_BY_NAME:
            return self._build_span(Literal(_CONSTANTS_BY_NAME[token]), token)
        if token == "np.nan":
            return self._build_span(Call("NA", ()), token)
        name = token.strip("`")
        return self._build_span(Name(name), token, text=name)

    def group(self, opening: Token, inner: _Span, closing: Token) -> _Span:
        if inner.parenthesis_count >= MAX_DEPTH:
            raise build_depth_error()
        return _Span(
            inner.node,
            opening.start_pos or 0,
            closing.end_pos or 0,
            inner.depth + 1,
            inner.parenthesis_count + 1,
        )

    def unary(self, sign: Token, operand: _Span) -> _Span:
        function = {"-": "negate", "+": "+", "!": "!"}[sign]
        return self._build_span(Call(function, (operand.node,)), sign, operand)

    def binary(self, left: _Span, sign: Token, right: _Span) -> _Span:
        function = _SYNONYMS.get(sign, str(sign))
        call = Call(function, (left.node, right.node))
        if function == "%in%" and is_call(right.node, "c"):
            membership = self._build_span(call, left, right).node
            assert isinstance(membership, Call)
            call = rewrite_membership(membership)
        return self._build_span(call, left, right)

    def sum(self, first: _Span, *rest: Any) -> _Span:
        pairs = zip(rest[::2], rest[1::2], strict=True)
        children = [
            first,
            *(self.unary(sign, term) if sign == "-" else term for sign, term in pairs),
        ]
        return self._build_span(Call("+", tuple(child.node for child in children)), *children)

    def vector(self, *children: Any) -> _Span:
        return self._build_span(
            Call("c", tuple(child.node for child in children if isinstance(child, _Span))),
            *children,
        )

    def keyword(self, name: Token, value: _Span) -> tuple[str, _Span]:
        return str(name), value

    def call(self, name: Token, *children: Any) -> _Span:
        args = [child for child in children if isinstance(child, _Span)]
        keywords = [child for child in children if isinstance(child, tuple)]
        spans = (name, *args, *(value for _, value in keywords), children[-1])
        call = Call(
            normalize_function_name(name),
            tuple(arg.node for arg in args),
            tuple((key, value.node) for key, value in keywords),
        )
        span = self._build_span(call, *spans)
        assert isinstance(span.node, Call)
        node = rewrite_idiom(span.node)
        if node is span.node:
            return span
        # An upper bound on the levels that the rewrite adds.
        added_depth = 3 + len(args)
        text = node.name if isinstance(node, Name) else None
        return self._build_span(node, *spans, text=text, added_depth=added_depth)

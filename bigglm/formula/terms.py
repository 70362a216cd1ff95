"""R's algebra of model terms: from the right side of a formula to an ordered list of terms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bigglm.errors import FormulaError
from bigglm.formula.nodes import (
    RANDOM_INTERCEPT,
    Call,
    Literal,
    Name,
    Node,
    build_column_node,
    get_column_names,
    is_call,
)
from bigglm.formula.parser import parse_formula
from bigglm.formula.registry import is_aggregate

MAX_TERMS = 10_000

_Terms = list[frozenset[int]]


@dataclass(frozen=True)
class Formula:
    """An expanded formula. Each term is a tuple of indices into `variables`."""

    response: Node
    variables: tuple[Node, ...]
    terms: tuple[tuple[int, ...], ...]
    has_intercept: bool
    offsets: tuple[Node, ...]
    # Messages about arithmetic that the term algebra discards, such as x^2. A new fit rejects them,
    # whereas a saved model that has them still loads.
    discarded_arithmetic: tuple[str, ...] = ()
    # Each product such as x * x, with the operand that it repeats.
    self_products: tuple[tuple[Node, Node], ...] = ()

    def has_call(self, function: str) -> bool:
        return any(is_call(node, function) for node in self.variables)

    def get_term_label(self, term: tuple[int, ...]) -> str:
        return ":".join(self.variables[index].text for index in term)


def expand_formula(text: str, available: Sequence[str] = ()) -> Formula:
    """Expand a formula into terms. A dot denotes the `available` columns not in the response."""
    response, right = parse_formula(text)
    response_columns = set(get_column_names(response))
    expander = _TermExpander([name for name in available if name not in response_columns])
    nodes, terms = expander.variables, expander.expand_terms(right, is_added=True)
    random_indices, smooth_indices = (
        {index for node, index in nodes.items() if is_call(node, name)}
        for name in (RANDOM_INTERCEPT, "s")
    )
    terms.sort(key=lambda term: (bool(term & random_indices), len(term)))
    for term in terms:
        if (term & random_indices and len(term) > 1) or len(term & smooth_indices) > 1:
            label = ":".join(node.text for node, index in nodes.items() if index in term)
            raise FormulaError(
                f"Cannot use the interaction {label}. A smooth may vary by a factor, as in "
                "s(x, by=g), and groups may combine, as in (1 | a:b)."
            )
    if frozenset([expander.variables.get(response)]) in terms:
        raise FormulaError(f"{response.text} is on both sides of the formula. Remove one.")
    new_indices = {old: new for new, old in enumerate(sorted(set().union(*terms)))}
    return Formula(
        response,
        tuple(node for node, index in expander.variables.items() if index in new_indices),
        tuple(tuple(sorted(new_indices[index] for index in term)) for term in terms),
        expander.has_intercept,
        tuple(expander.offsets),
        tuple(expander.discarded_arithmetic),
        tuple(expander.self_products),
    )


class _TermExpander:
    def __init__(self, dot_columns: Sequence[str]) -> None:
        self.dot_columns = dot_columns
        self.variables: dict[Node, int] = {}
        self.offsets: dict[Node, None] = {}
        self.has_intercept = True
        self.discarded_arithmetic: list[str] = []
        self.self_products: list[tuple[Node, Node]] = []

    def expand_terms(self, node: Node, is_added: bool) -> _Terms:
        match node:
            case Literal(0 | 1 as value):
                self.has_intercept = bool(value) == is_added
                return []
            case Literal():
                raise FormulaError(
                    f"{node.text} cannot be a term. Put arithmetic inside I(), as in I(2 * x), "
                    "and unusual column names in `backticks`."
                )
            case Name("."):
                return _deduplicate_terms(
                    self._register_variable(build_column_node(name)) for name in self.dot_columns
                )
            case Call("+", args):
                return self._expand_sum(args, is_added)
            case Call("negate"):
                return self._expand_sum([node], is_added)
            case Call("offset", args, keywords):
                if len(args) != 1 or keywords or not is_added:
                    raise FormulaError(f"Cannot use {node.text}. Write + offset(log(exposure)).")
                self.offsets[args[0]] = None
                return []
            case Call("^", (base, exponent)):
                terms = self._expand_operand(base, is_added)
                if len(terms) == 1 and exponent != Literal(1) and "." not in get_column_names(base):
                    self.discarded_arithmetic.append(
                        f"In a formula, {node.text} is just {base.text}, because outside I() ^ "
                        f"crosses terms. For a power, write I({node.text})."
                    )
                return self._expand_power(terms, exponent)
            case Call("*" | ":" | "/" | "%in%" as operator, (first, second)):
                left, right = (
                    self._expand_operand(first, is_added),
                    self._expand_operand(second, is_added),
                )
                if (
                    operator in "*:"
                    and len(right) == 1
                    and second in _get_operands(first, operator)
                ):
                    self.self_products.append((node, second))
                return _combine_terms(operator, left, right)
            case Call("|", (Literal(1), groups)):
                return [
                    self._register_variable(
                        Call(RANDOM_INTERCEPT, operands, text=_format_grouping(operands))
                    )
                    for operands in _expand_groupings(groups)
                ]
            case Call("|"):
                raise FormulaError(
                    f"Cannot use ({node.text}): a random effect must be an intercept, as in "
                    f"(1 | group). For 'either of two conditions', write I({node.text})."
                )
            case Call("s", (_, _, *_)):
                raise FormulaError(
                    f"Cannot use {node.text}: a smooth has one variable, and its options have "
                    "names. Write s(x, k=10) + s(z), or s(x, by=g) for a curve in each level."
                )
            case Call("s", args, keywords) if args and "by" in dict(keywords):
                options = tuple(pair for pair in keywords if pair[0] != "by")
                argument_texts = [
                    *(arg.text for arg in args),
                    *(f"{key}={value.text}" for key, value in options),
                ]
                smooth = Call("s", args, options, text=f"s({', '.join(argument_texts)})")
                return [
                    self._register_variable(smooth) | self._register_variable(dict(keywords)["by"])
                ]
        if is_aggregate(node):
            self.discarded_arithmetic.append(
                f"{node.text} is a constant, so it cannot be a term. Put arithmetic inside I(), "
                f"as in I(x - {node.text})."
            )
        return [self._register_variable(node)]

    def _register_variable(self, node: Node) -> frozenset[int]:
        return frozenset([self.variables.setdefault(node, len(self.variables))])

    def _expand_operand(self, node: Node, is_added: bool) -> _Terms:
        offset_count = len(self.offsets)
        terms = self.expand_terms(node, is_added)
        if len(self.offsets) > offset_count or isinstance(node, Literal):
            raise FormulaError(
                f"{node.text} cannot be part of an interaction. Add offsets with +, "
                "and put arithmetic inside I(), as in I(x / 2)."
            )
        return terms

    def _expand_sum(self, operands: Sequence[Node], is_added: bool) -> _Terms:
        result: dict[frozenset[int], None] = {}
        for operand in operands:
            if isinstance(operand, Call) and operand.function == "negate":
                for term in self.expand_terms(operand.args[0], not is_added):
                    result.pop(term, None)
            else:
                result.update(dict.fromkeys(self.expand_terms(operand, is_added)))
                _validate_term_count(len(result))
        return list(result)

    def _expand_power(self, base: _Terms, exponent: Node) -> _Terms:
        order = exponent.value if isinstance(exponent, Literal) else None
        if not isinstance(order, int) or order < 1:
            raise FormulaError(
                f"Terms cannot be raised to the power {exponent.text}. "
                "For a power of a number, write I(x^0.5)."
            )
        terms = base
        for _ in range(min(order, len(base)) - 1):
            terms = _combine_terms(":", base, terms)
        return terms


def _get_operands(node: Node, operator: str) -> list[Node]:
    """Return the operands of a chain such as a * b * c."""
    if not is_call(node, operator):
        return [node]
    return [operand for arg in node.args for operand in _get_operands(arg, operator)]


def _expand_groupings(node: Node) -> list[tuple[Node, ...]]:
    """Expand a grouping expression: a/b nests b in a, and a:b is their combination."""
    match node:
        case Call("/", (outer, inner)):
            outer_groupings = _expand_groupings(outer)
            return [
                *outer_groupings,
                *(outer_groupings[-1] + grouping for grouping in _expand_groupings(inner)),
            ]
        case Call(":", (first, second)):
            return [a + b for a in _expand_groupings(first) for b in _expand_groupings(second)]
        case Call("+" | "*") | Literal():
            raise FormulaError(
                f"Cannot group by {node.text}. Write crossed groups as (1 | a) + (1 | b), and "
                "nested ones as (1 | a/b)."
            )
    return [(node,)]


def _format_grouping(operands: Sequence[Node]) -> str:
    return ":".join(operand.text for operand in operands)


def _combine_terms(operator: str, left: _Terms, right: _Terms) -> _Terms:
    if operator == "%in%":
        return _deduplicate_terms(term.union(*right) for term in left)
    if operator == "/":
        return _deduplicate_terms([*left, *(term.union(*left) for term in right)])
    # The product may contain duplicates, so bound the work by 100 times the limit.
    _validate_term_count(len(left) * len(right) // 100)
    crossed = (first | second for first in left for second in right)
    return _deduplicate_terms(crossed if operator == ":" else [*left, *right, *crossed])


def _deduplicate_terms(terms: Iterable[frozenset[int]]) -> _Terms:
    unique_terms: dict[frozenset[int], None] = {}
    for term in terms:
        unique_terms[term] = None
        _validate_term_count(len(unique_terms))
    return list(unique_terms)


def _validate_term_count(term_count: int) -> None:
    if term_count > MAX_TERMS:
        raise FormulaError(
            f"The formula expands to more than {MAX_TERMS:,} terms, which is the limit. "
            "Use fewer or lower-order interactions."
        )

"""Parse linear equations in the coefficients from arrays, mappings or text."""

import functools
import itertools
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bigglm.core.arrays import Floats, Ints
from bigglm.errors import FormulaError, UsageError, format_suggestion
from bigglm.fitting.result import FitResult
from bigglm.formula.nodes import Call, Literal, Name, Node
from bigglm.formula.parser import MAX_LENGTH, parse_expression
from bigglm.inference.coefficient_labels import (
    build_coefficient_cells,
    compute_leading_components,
    get_smooth_curves,
    get_term_label,
)

_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?(?![\w.])")
_OPERATOR = re.compile(r"==|[-+*/(),;=]")
_QUOTED = re.compile(r"`([^`]+)`")
_SYNTAX_HINT = "Write linear combinations of coefficients, as in '2*a - b = 1'."
_MAX_LABEL_TERMS = 4

# Multipliers by cell index. The key None is the constant.
_LinearCombination = dict[int | None, float]


@dataclass(frozen=True)
class Equations:
    """The system `rows @ coef = constants`, where `rows` is sparse."""

    labels: list[str]
    rows: Any
    constants: Floats


class HypothesisParser:
    """Parses hypotheses about one model. The name of a baseline level evaluates to zero."""

    def __init__(self, result: FitResult, accepts_terms: bool) -> None:
        self._result, self._aliased = result, result.coefficients.aliased
        self._names, self._accepts_terms, design = result.names, accepts_terms, result.design
        # The term index of each label. A fixed term takes precedence over a random one.
        self._term_indices: dict[str, int] = {}
        for term_index, term in reversed(list(enumerate(design.terms))):
            curves = get_smooth_curves(result, term) if design.find_smooth(term) else {}
            self._term_indices |= dict.fromkeys(
                [term.label, get_term_label(design, term), *curves], term_index
            )

    @functools.cached_property
    def _cells(self) -> tuple[dict[str, int], Any]:
        names, rows = build_coefficient_cells(self._result)
        return {name: index for index, name in enumerate(names)}, rows

    @functools.cached_property
    def _name_lengths(self) -> list[int]:
        return sorted({len(name) for name in (*self._cells[0], *self._term_indices)}, reverse=True)

    def is_term(self, label: str) -> bool:
        """Return whether `label` names a term, or one curve of a smooth."""
        return label in self._term_indices

    def parse_equations(self, hypothesis: Any) -> Equations:
        blocks = list(self._iterate_equations(hypothesis))
        if not sum(len(block.labels) for block in blocks):
            raise UsageError(
                f"There is nothing to test in {hypothesis!r:.80}: it names no coefficient that "
                f"has an estimate. {_SYNTAX_HINT}"
            )
        equations = Equations(
            [label for block in blocks for label in block.labels],
            sparse.vstack([block.rows for block in blocks], format="csr"),
            np.concatenate([block.constants for block in blocks]),
        )
        equations.rows.eliminate_zeros()
        if not (np.isfinite(equations.rows.data).all() and np.isfinite(equations.constants).all()):
            raise UsageError("Every multiplier and constant must be a finite number.")
        for index in equations.rows.indices[self._aliased[equations.rows.indices]]:
            raise UsageError(
                f"{self._names[index]} is aliased with earlier columns, so it has no "
                "estimate. Leave it out, or remove the redundant term from the formula."
            )
        return equations

    def _iterate_equations(self, hypothesis: Any) -> Iterator[Equations]:
        if isinstance(hypothesis, np.ndarray) and hypothesis.dtype.kind in "OU":
            hypothesis = hypothesis.tolist()
        if isinstance(hypothesis, pd.DataFrame):
            for label, row in hypothesis.iterrows():
                yield self._parse_mapping(row, label)
        elif isinstance(hypothesis, list | tuple | pd.Index) and any(
            isinstance(item, str | Mapping | pd.Series) for item in hypothesis
        ):
            for item in hypothesis:
                yield from self._iterate_equations(item)
        elif isinstance(hypothesis, str):
            yield from self._parse_text(hypothesis)
        elif isinstance(hypothesis, Mapping | pd.Series):
            yield self._parse_mapping(hypothesis, None)
        else:
            yield self._parse_array(hypothesis)

    def _parse_array(self, hypothesis: Any) -> Equations:
        names, size = self._names, len(self._names)
        try:
            rows = np.atleast_2d(
                hypothesis.toarray() if sparse.issparse(hypothesis) else hypothesis
            ).astype(float)
        except TypeError, ValueError:
            rows = np.empty((0, 0, 0))
        if rows.ndim != 2 or rows.shape[1] != size:
            raise UsageError(
                f"Pass a number for each of the {size:,} coefficients, a matrix of such rows, a "
                f"dict of numbers by name, or text, not {hypothesis!r:.80}."
            )
        labels = [
            _format_combination([(names[i], row[i]) for i in np.flatnonzero(row)]) for row in rows
        ]
        padded = sparse.csr_array(rows) @ sparse.eye_array(size, len(self._aliased))
        return Equations(labels, padded, np.zeros(len(rows)))

    def _parse_mapping(self, hypothesis: Any, label: object) -> Equations:
        combination: _LinearCombination = {}
        for name, value in hypothesis.items():
            if not isinstance(value, numbers.Real):
                raise UsageError(f"The multiplier of {name} must be a number, not {value!r:.40}.")
            combination = _add_combinations(
                combination, {self._find_cell_index(name): float(value)}
            )
        if not isinstance(label, str):
            label = _format_combination(
                [(name, value) for name, value in hypothesis.items() if value]
            )
        return self._build_equation(label, combination)

    def _build_equation(self, label: str, combination: _LinearCombination) -> Equations:
        indices = [index for index in combination if index is not None]
        row = (
            sparse.csr_array([[combination[index] for index in indices]]) @ self._cells[1][indices]
        )
        return Equations([label], row, np.array([-combination.get(None, 0.0)]))

    def _find_cell_index(self, name: str) -> int:
        cell_indices = self._cells[0]
        if name in cell_indices:
            return cell_indices[name]
        if name in self._term_indices:
            example = self._names[self._find_term_indices(name).min(initial=len(self._names) - 1)]
            raise UsageError(
                f"{name} is a term, which only wald_test accepts, and not inside an equation. "
                f"Name its coefficients, as in {example}."
            )
        # Restrict the suggestion to names with the same prefix, since there can be very many.
        candidates = [other for other in cell_indices if other[:3] == str(name)[:3]] or list(
            cell_indices
        )
        raise UsageError(
            f"There is no coefficient {name!r:.100}. "
            f"{format_suggestion(str(name)[:100], candidates[:5_000])}"
        )

    def _parse_text(self, text: str) -> Iterator[Equations]:
        if len(text) > MAX_LENGTH:
            raise UsageError(
                f"The hypothesis has {len(text):,} characters; the limit is {MAX_LENGTH:,}. Pass "
                "a list of equations instead."
            )
        for tokens in _split_tokens(list(self._tokenize_text(text)), (",", ";")):
            if len(tokens) == 1 and self._accepts_terms and tokens[0].name in self._term_indices:
                for rows in self._build_term_rows(tokens[0].name):
                    yield Equations([tokens[0].name] * rows.shape[0], rows, np.zeros(rows.shape[0]))
            elif tokens:
                yield from self._parse_chain(text, _split_tokens(tokens, ("=", "==")))

    def _find_term_indices(self, label: str) -> Ints:
        """Return the coefficient indices of a term, in all classes."""
        design, term_index = self._result.design, self._term_indices[label]
        if design.is_random(design.terms[term_index]):
            raise UsageError(
                f"{label} is a random intercept, which has a variance rather than coefficients. "
                "See model.random_sd, and test it with compare(smaller, larger)."
            )
        return np.flatnonzero(self._result.predictors_design.term_indices == term_index)

    def _build_term_rows(self, label: str) -> list[Any]:
        """Return the rows of the hypothesis that a term, or one curve of a smooth, is zero."""
        result, indices = self._result, self._find_term_indices(label)
        if result.design.find_smooth(term := result.design.terms[self._term_indices[label]]):
            curves = get_smooth_curves(result, term)
            selected_curves = [curves[label]] if label in curves else curves.values()
            return [compute_leading_components(result, *curve) for curve in selected_curves]
        return [
            sparse.eye_array(len(self._aliased), format="csr")[indices[~self._aliased[indices]]]
        ]

    def _parse_chain(self, text: str, sides: Sequence[Sequence[_Token]]) -> Iterator[Equations]:
        """Yield two equations for `a = b = c`, and `a = 0` for `a` alone."""
        if not all(sides):
            raise UsageError(f"An = in {text!r:.100} has nothing on one side. {_SYNTAX_HINT}")
        labels = [text[side[0].start : side[-1].end] for side in sides]
        combinations = list(map(self._parse_combination, sides, labels, strict=True))
        if len(sides) == 1:
            yield self._build_equation(labels[0], combinations[0])
        for (left_label, left), (right_label, right) in itertools.pairwise(
            zip(labels, combinations, strict=True)
        ):
            yield self._build_equation(
                f"{left_label} = {right_label}",
                _add_combinations(left, _scale_combination(right, -1)),
            )

    def _parse_combination(self, tokens: Sequence[_Token], label: str) -> _LinearCombination:
        # Names can contain operators, so each is replaced by a placeholder before parsing.
        expression = " ".join(
            token.symbol or f"b{self._find_cell_index(token.name)}" for token in tokens
        )
        try:
            return _evaluate_linear(parse_expression(expression))
        except FormulaError, ZeroDivisionError:
            raise UsageError(
                f"Cannot parse {label!r:.100} as a linear expression. {_SYNTAX_HINT}"
            ) from None

    def _tokenize_text(self, text: str) -> Iterator[_Token]:
        start = 0
        while (start := len(text) - len(text[start:].lstrip())) < len(text):
            name, number = self._match_longest_name(text, start), _NUMBER.match(text, start)
            if name and not (number and len(number[0]) >= len(name)):
                token = _Token(start, start + len(name), name=name)
            elif match := number or _OPERATOR.match(text, start):
                token = _Token(start, match.end(), symbol=match[0])
            elif match := _QUOTED.match(text, start):
                token = _Token(start, match.end(), name=match[1])
            else:
                unknown_name = _extract_unknown_name(text[start:])
                token = _Token(start, start + len(unknown_name), name=unknown_name)
            yield token
            start = token.end

    def _match_longest_name(self, text: str, start: int) -> str:
        for length in self._name_lengths:
            name = text[start : start + length]
            next_character = text[start + length : start + length + 1]
            is_known = name in self._cells[0] or name in self._term_indices
            if is_known and not re.match(r"[\w.\[(:]", next_character):
                return name
        return ""


@dataclass(frozen=True)
class _Token:
    start: int
    end: int
    name: str = ""
    # An operator or a number.
    symbol: str = ""


def _extract_unknown_name(text: str) -> str:
    """Return the prefix of `text` that resembles a name, for the error message."""
    match = re.match(r"(?:\[.*?\]+|\((?:[^()]|\([^()]*\))*\)|[^-+*/,;=\s])+", text[:200])
    return match[0] if match else text[0]


def _split_tokens(tokens: Sequence[_Token], separators: Sequence[str]) -> list[list[_Token]]:
    groups: list[list[_Token]] = [[]]
    for token in tokens:
        if token.symbol in separators:
            groups.append([])
        else:
            groups[-1].append(token)
    return groups


def _evaluate_linear(node: Node) -> _LinearCombination:
    match node:
        case Literal(value):
            return {None: float(value)}
        case Name(name):
            return {int(name[1:]): 1.0}
        case Call("negate", (inner,)):
            return _scale_combination(_evaluate_linear(inner), -1)
        case Call("+", operands):
            return _add_combinations(*map(_evaluate_linear, operands))
        case Call("*" | "/" as symbol, (first, second)):
            left, right = _evaluate_linear(first), _evaluate_linear(second)
            if set(right) == {None}:
                return _scale_combination(left, right[None] if symbol == "*" else 1 / right[None])
            if set(left) == {None} and symbol == "*":
                return _scale_combination(right, left[None])
    raise FormulaError("not linear")


def _scale_combination(combination: _LinearCombination, factor: float) -> _LinearCombination:
    return {index: value * factor for index, value in combination.items()}


def _add_combinations(*combinations: _LinearCombination) -> _LinearCombination:
    combination: _LinearCombination = {}
    for index, value in itertools.chain.from_iterable(addend.items() for addend in combinations):
        combination[index] = combination.get(index, 0.0) + value
    return combination


def _format_combination(multipliers: Sequence[tuple[str, float]]) -> str:
    summands = (
        f"{'-' if value < 0 else '+'} {'' if abs(value) == 1 else f'{abs(value):g}*'}{name}"
        for name, value in multipliers[:_MAX_LABEL_TERMS]
    )
    return (
        " ".join(summands).removeprefix("+ ") + " + ..." * (len(multipliers) > _MAX_LABEL_TERMS)
        or "0"
    )

"""The fixed encoding of a model: the columns of each term, and their names."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from bigglm.core.arrays import Floats, Ints
from bigglm.design.factors import Factor
from bigglm.formula.evaluation import TransformStates
from bigglm.formula.nodes import RANDOM_INTERCEPT, Node, is_call
from bigglm.formula.smooths import Smooth
from bigglm.formula.terms import Formula

INTERCEPT = "Intercept"


@dataclass(frozen=True)
class NumericVariable:
    """A single numeric column, or a basis of `width` columns."""

    width: int | None = None

    def get_column_labels(self, uses_all_levels: bool) -> tuple[str, ...]:
        return tuple(str(column + 1) for column in range(self.width or 1))


def build_numeric_variable(
    node: Node, transform_states: TransformStates, width: int | None
) -> NumericVariable | Smooth:
    return (
        Smooth.from_state(transform_states[node]) if is_call(node, "s") else NumericVariable(width)
    )


@dataclass(frozen=True)
class Term:
    """A model term. Its coefficients begin at `start`, with the first variable varying fastest."""

    label: str
    variables: tuple[int, ...]
    # Per variable: whether a factor has a column for every level, and the column count.
    uses_all_levels: tuple[bool, ...]
    widths: tuple[int, ...]
    start: int

    @property
    def size(self) -> int:
        return math.prod(self.widths)

    @property
    def coefficient_slice(self) -> slice:
        return slice(self.start, self.start + self.size)


@dataclass(frozen=True)
class Design:
    """The terms of a formula, with the fitted state of each variable, which define the columns."""

    formula: Formula
    transform_states: TransformStates
    variables: tuple[Factor | NumericVariable | Smooth, ...]

    @property
    def size(self) -> int:
        return (
            self.terms[-1].coefficient_slice.stop if self.terms else int(self.formula.has_intercept)
        )

    @functools.cached_property
    def terms(self) -> tuple[Term, ...]:
        """The coded terms. As in R, a factor uses contrasts if the term without it is present."""
        terms: list[Term] = []
        start, spans_constant = int(self.formula.has_intercept), self.formula.has_intercept
        earlier_terms: list[set[int]] = []
        for variable_indices in self.formula.terms:
            full_codings = []
            for index in variable_indices:
                other_indices = set(variable_indices) - {index}
                is_factor = isinstance(self.variables[index], Factor)
                is_full_coding = (
                    is_factor
                    and bool(other_indices)
                    and not any(other_indices <= term for term in earlier_terms)
                )
                if is_factor and any(map(self._is_penalized, variable_indices)):
                    is_full_coding = True
                elif is_factor and not spans_constant:
                    is_full_coding = spans_constant = True
                full_codings.append(is_full_coding)
            widths = tuple(map(self._get_width, variable_indices, full_codings, strict=True))
            terms.append(
                Term(
                    self.formula.get_term_label(variable_indices),
                    variable_indices,
                    tuple(full_codings),
                    widths,
                    start,
                )
            )
            start += terms[-1].size
            earlier_terms.append(set(variable_indices))
        return tuple(terms)

    def _get_width(self, index: int, uses_all_levels: bool) -> int:
        variable = self.variables[index]
        return (
            variable.size - (not uses_all_levels)
            if isinstance(variable, Factor)
            else variable.width or 1
        )

    @functools.cached_property
    def names(self) -> list[str]:
        return self.fixed_names + self._build_names(filter(self.is_random, self.terms))

    @functools.cached_property
    def fixed_names(self) -> list[str]:
        """The coefficient names without the random effects, which come last and may be numerous."""
        fixed = itertools.filterfalse(self.is_random, self.terms)
        return [INTERCEPT] * self.formula.has_intercept + self._build_names(fixed)

    def _build_names(self, terms: Iterable[Term]) -> list[str]:
        names: list[str] = []
        for term in terms:
            names_by_variable = list(
                map(self.get_column_names, term.variables, term.uses_all_levels, strict=True)
            )
            if len(names_by_variable) == 1:
                names += names_by_variable[0]
            else:
                names += (
                    ":".join(cell[::-1]) for cell in itertools.product(*names_by_variable[::-1])
                )
        return names

    def _is_penalized(self, index: int) -> bool:
        return any(is_call(self.formula.variables[index], name) for name in ("s", RANDOM_INTERCEPT))

    @property
    def has_penalized_terms(self) -> bool:
        return any(map(self._is_penalized, range(len(self.variables))))

    def is_random(self, term: Term) -> bool:
        return is_call(self.formula.variables[term.variables[0]], RANDOM_INTERCEPT)

    def find_smooth(self, term: Term) -> tuple[int, Smooth] | None:
        smooths = (
            (i, variable)
            for i in term.variables
            if isinstance(variable := self.variables[i], Smooth)
        )
        return next(smooths, None)

    def iterate_penalty_blocks(self, term: Term) -> Iterator[tuple[str, Ints, Floats | float]]:
        """Yield the label, coefficient indices and penalty weights per smoothing parameter."""
        indices = np.arange(term.coefficient_slice.start, term.coefficient_slice.stop)
        if self.is_random(term):
            yield term.label, indices, 1.0
        elif indexed_smooth := self.find_smooth(term):
            index, smooth = indexed_smooth
            axis, factors = term.variables.index(index), self.get_factor_indices(term)
            curves = np.moveaxis(indices.reshape(term.widths, order="F"), axis, -1).reshape(
                -1, smooth.width
            )
            cells = itertools.product(*(self.get_column_names(i, True) for i in factors))
            for cell, curve_indices in zip(cells, curves, strict=True):
                yield (
                    ":".join([self.formula.variables[index].text, *cell]),
                    curve_indices,
                    smooth.penalty,
                )

    def get_column_names(self, index: int, uses_all_levels: bool) -> list[str]:
        text, variable = self.formula.variables[index].text, self.variables[index]
        if variable == NumericVariable():
            return [f"`{text}`" if text == INTERCEPT and self.formula.has_intercept else text]
        return [f"{text}[{label}]" for label in variable.get_column_labels(uses_all_levels)]

    @property
    def term_starts(self) -> Ints:
        starts = [0] * self.formula.has_intercept + [term.start for term in self.terms if term.size]
        return np.array(starts, np.int64)

    def get_factor_indices(self, term: Term) -> tuple[int, ...]:
        return tuple(i for i in term.variables if isinstance(self.variables[i], Factor))

    def get_factor(self, index: int) -> Factor:
        variable = self.variables[index]
        assert isinstance(variable, Factor)
        return variable

    def get_constant_slice(self) -> slice | None:
        """Return the coefficients whose columns sum to one on every row, or None."""
        if self.formula.has_intercept:
            return slice(0, 1)
        return next(
            (
                term.coefficient_slice
                for term in self.terms
                if all(term.uses_all_levels) and not self.is_random(term)
            ),
            None,
        )

    def build_null_design(self) -> Design:
        """Return the design with only the intercept and offsets."""
        return Design(replace(self.formula, variables=(), terms=()), self.transform_states, ())

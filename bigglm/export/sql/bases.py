"""Variables in SQL. Each is a basis of columns that can generate their weighted sum."""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal

from bigglm.core.arrays import Floats
from bigglm.export.sql.builder import Value, bind_values, sum_values
from bigglm.export.sql.math_functions import evaluate_horner, floor
from bigglm.formula.smooths import Smooth
from bigglm.formula.transforms import build_spline_pieces


class Basis(abc.ABC):
    @property
    @abc.abstractmethod
    def width(self) -> int: ...

    @property
    def folding_priority(self) -> int:
        """In an interaction, the basis with the highest priority gets `weight_by_numbers`."""
        return 0

    @abc.abstractmethod
    def weight_by_numbers(self, weights: Floats) -> Value:
        """Return the columns' sum with constant `weights`; non-finite where the variable is."""

    def weight_by_expressions(self, weight: Callable[[int], Value]) -> Value:
        """Return the columns' sum, where `weight(column)` is the SQL value of each weight."""
        unit_vectors = enumerate(np.eye(self.width))
        return sum_values(
            self.weight_by_numbers(unit_vector) * weight(column)
            for column, unit_vector in unit_vectors
        )


@dataclass(frozen=True)
class NumericBasis(Basis):
    x: Value
    width = 1

    def weight_by_numbers(self, weights: Floats) -> Value:
        return self.x if weights[0] == 1 else self.x * float(weights[0])


@dataclass(frozen=True)
class PiecewiseBasis(Basis):
    """Piecewise polynomials as pieces[i, column, power], where piece i + 1 starts at breaks[i].

    They are in Newton form: each power adds the factor (x - origins[i, power]).
    """

    x: Value
    breaks: Floats
    origins: Floats
    pieces: Floats

    @property
    def width(self) -> int:
        return int(self.pieces.shape[1])

    @property
    def folding_priority(self) -> int:
        return self.width

    def weight_by_numbers(self, weights: Floats) -> Value:
        def evaluate_piece(x: Value, i: int) -> Value:
            coefficients = (weights @ self.pieces[i]).tolist()
            while len(coefficients) > 2 and not coefficients[-1]:
                coefficients.pop()
            return evaluate_horner(x, coefficients, self.origins[i].tolist())

        def select_piece(x: Value) -> Value:
            branches = [
                item
                for i, upper_bound in enumerate(self.breaks)
                for item in (x < upper_bound, evaluate_piece(x, i))
            ]
            last_piece = evaluate_piece(x, len(self.breaks))
            return x.writer.build_case(*branches, last_piece) if branches else last_piece

        return bind_values(select_piece, self.x) if weights.any() else self.x * 0.0


def build_spline_basis(
    x: Value,
    knots: Sequence[float],
    degree: int,
    intercept: bool,
    natural: bool,
    reflections: Sequence[int],
) -> Basis:
    origins, pieces = build_spline_pieces(
        tuple(knots), degree, intercept, natural, tuple(reflections)
    )
    return PiecewiseBasis(x, origins[1:], np.repeat(origins[:, None], degree, axis=1), pieces)


def build_smooth_basis(x: Value, *state: Any) -> Basis:
    smooth = Smooth(*state)
    position, starts = (
        (x - smooth.knots[0]) / smooth.knot_spacing,
        np.arange(smooth.size, dtype=float),
    )
    if smooth.cyclic:
        position = bind_values(lambda t: t - floor(t / smooth.k) * smooth.k, position)
    else:
        # The linear piece below the knots has its origin at the first knot.
        starts = (starts - 1).clip(0)
    return PiecewiseBasis(
        position, starts[1:], np.repeat(starts[:, None], 3, axis=1), smooth.pieces
    )


def build_polynomial_basis(
    x: Value, degree: int, centres: Sequence[float] = (), scales: Sequence[float] = ()
) -> Basis:
    if not centres:
        return PiecewiseBasis(x, np.empty(0), np.zeros((1, degree)), np.eye(degree + 1)[None, 1:])
    nodes, columns = _convert_to_newton_form(tuple(centres[:degree]), tuple(scales))
    return PiecewiseBasis(x, np.empty(0), nodes[None], columns[None])


@functools.lru_cache(maxsize=256)
def _convert_to_newton_form(
    centres: tuple[float, ...], scales: tuple[float, ...]
) -> tuple[Floats, Floats]:
    """Convert orthogonal polynomials to Newton form, which SQL can evaluate without a loop.

    The nodes are the roots of the last polynomial in Leja order, which avoids the cancellation of
    the monomial basis. Returns the nodes and the coefficients by [column, power].
    """
    roots = list(eigvalsh_tridiagonal(centres, scales[1 : len(centres)]))
    nodes = [roots.pop(int(np.argmin(np.abs(np.subtract(roots, centres[0])))))]
    while roots:
        distances = np.log(np.abs(np.subtract.outer(roots, nodes))).sum(axis=1)
        nodes.append(roots.pop(int(np.argmax(distances))))
    exact_nodes = np.array([*map(Fraction, nodes), 0], object)
    previous: Any = 0
    current = np.array([1 / Fraction(scales[0])] + [0] * len(nodes), object)
    columns = []
    for j, centre in enumerate(centres):
        shifted_product = np.roll(current, 1) + (exact_nodes - Fraction(centre)) * current
        next_polynomial = (shifted_product - Fraction(scales[j]) * previous) / Fraction(
            scales[j + 1]
        )
        previous, current = current, next_polynomial
        columns.append(current)
    return np.array(nodes), np.array(columns, float)

"""The derivative rules that the function registry refers to."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.core.columns import SECONDS_PER_DAY, Column
from bigglm.formula import transforms
from bigglm.formula.operators import to_boolean, to_floats
from bigglm.formula.smooths import Smooth

# (input columns, derivatives of the inputs, *parameters) -> derivative of the result.
type DerivativeRule = Callable[..., Any]


def build_chain_rule(partials: Callable[..., Sequence[Any]]) -> DerivativeRule:
    """Return the rule for a function whose partials are `partials(*inputs, *parameters)`."""

    def differentiate(columns: Sequence[Column], inner: Sequence[Any], *parameters: Any) -> Any:
        outer = partials(*map(to_floats, columns), *parameters)
        return functools.reduce(np.add, map(multiply_derivatives, outer, inner, strict=True))

    return differentiate


def differentiate_identity(columns: Sequence[Column], inner: Sequence[Any]) -> Any:
    return inner[0]


def differentiate_if_else(columns: Sequence[Column], inner: Sequence[Any]) -> Any:
    return np.where(to_boolean(columns[0]).values, inner[1], inner[2])


def differentiate_sum(columns: Sequence[Column], inner: Sequence[Any]) -> Any:
    in_seconds = any(column.value_type == "timestamp" for column in columns)
    outer = [
        SECONDS_PER_DAY if in_seconds and column.value_type == "date" else 1.0 for column in columns
    ]
    return functools.reduce(np.add, map(multiply_derivatives, outer, inner, strict=True))


def build_extremum_partials(extremum: np.ufunc) -> Callable[..., Sequence[Any]]:
    """Return the partials of `pmin` or `pmax`. At a tie, average the one-sided derivatives."""

    def compute_partials(*values: Floats) -> Sequence[Any]:
        is_extremum = [value == functools.reduce(extremum, values) for value in values]
        return [mask / np.sum(is_extremum, axis=0) for mask in is_extremum]

    return compute_partials


def multiply_derivatives(outer: Any, inner: Any) -> Any:
    """Return `outer * inner`, with zero where `inner` is zero even if `outer` is infinite."""
    if isinstance(inner, float):
        return outer * inner if inner else 0.0
    return np.where(inner == 0, 0.0, outer * inner)


def differentiate_polynomials(
    x: Floats, degree: int, centres: Sequence[float] = (), scales: Sequence[float] = ()
) -> Floats:
    if not centres:
        return np.stack([power * x ** (power - 1) for power in range(1, degree + 1)])
    values = [1 / scales[0], *transforms.evaluate_polynomials(x, degree, centres, scales)]
    derivatives: list[Any] = [0.0, 0.0]
    for j in range(degree):
        numerator = values[j] + (x - centres[j]) * derivatives[-1] - scales[j] * derivatives[-2]
        derivatives.append(numerator / scales[j + 1])
    return np.stack(derivatives[2:])


def differentiate_splines(
    x: Floats,
    knots: Sequence[float],
    degree: int,
    intercept: bool,
    natural: bool,
    reflections: Sequence[int],
) -> Floats:
    from bigglm.kernels.piecewise import evaluate_pieces

    origins, pieces = transforms.build_spline_pieces(
        tuple(knots), degree, intercept, natural, tuple(reflections)
    )
    derivative_pieces = np.ascontiguousarray(pieces[..., 1:] * np.arange(1, degree + 1))
    # A linear spline has kinks at its knots: average the one-sided derivatives, as `pmin` does.
    sides = [x, np.nextafter(x, -np.inf)] if degree == 1 else [x]
    derivatives = np.empty((len(sides), pieces.shape[1], len(x)))
    for side, out in zip(sides, derivatives, strict=True):
        evaluate_pieces(np.array(side), origins, derivative_pieces, out)
    return np.asarray(derivatives.mean(axis=0) if degree == 1 else derivatives[0])


def differentiate_smooth(x: Floats, *state: Any) -> Floats:
    """Differentiate the encoding of a smooth: (t, t², t³) of the position t within a piece."""
    smooth = Smooth(*state)
    position = smooth.locate_pieces(x)[1][0]
    return np.stack([np.ones(len(x)), 2 * position, 3 * position**2]) / smooth.knot_spacing

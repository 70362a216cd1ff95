"""Stateful transforms: fitted on the full dataset, then applied to any rows.

Each has a generator that yields sketch requests and returns the state, and a function that takes
the state in the registry's order. Model files store the state.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.formula.operators import OperandError
from bigglm.formula.sketches import MomentRequest, TransformFitGenerator, fit_exact_quantiles

MAX_BASIS = 1_000
MAX_DEGREE = 25


def fit_scale(center: bool | float, scale: bool | float, ddof: int = 1) -> TransformFitGenerator:
    if any(isinstance(value, str | tuple) or math.isinf(value) for value in (center, scale)):
        raise OperandError("needs TRUE, FALSE or a finite number for center and scale")
    shift, divisor = float(center), 1.0 if scale is False else float(scale)
    if center is True or scale is True:
        (rule,) = yield [MomentRequest(1)]
        total_weight = rule.weights.sum()
        if not total_weight:
            raise OperandError("has no non-missing values")
        if center is True:
            shift = rule.compute_recurrence()[0][0]
        if scale is True:
            divisor = math.sqrt(
                rule.weights @ (rule.points - shift) ** 2 / max(total_weight - ddof, 1)
            )
    if not divisor:
        raise OperandError("cannot scale a constant. Remove the term")
    return {"shift": shift, "spread": divisor}


def fit_center() -> TransformFitGenerator:
    return fit_scale(True, False)


def fit_standardize(center: bool, rescale: bool, ddof: int) -> TransformFitGenerator:
    """Fit patsy's `standardize`: the deviation is about the mean even if x is not centred."""
    require_count("ddof", ddof, 0, 1)
    state = yield from fit_scale(True, bool(rescale), ddof)
    return state if center else state | {"shift": 0.0}


def standardize_values(x: Floats, shift: float, scale: float) -> Floats:
    return (x - shift) / scale


def fit_polynomials(degree: int, raw: bool) -> TransformFitGenerator:
    require_count("degree", degree, 1, MAX_DEGREE)
    if raw:
        return {"degree": degree}
    (rule,) = yield [MomentRequest(degree)]
    centres, scales = rule.compute_recurrence()
    if len(centres) <= degree:
        raise OperandError(f"needs more than {degree} different values. Lower the degree")
    return {"degree": degree, "centres": centres, "scales": scales}


def evaluate_polynomials(
    x: Floats, degree: int, centres: Sequence[float] = (), scales: Sequence[float] = ()
) -> Floats:
    require_count("degree", degree, 1, MAX_DEGREE)
    if not centres:
        return np.stack([x**power for power in range(1, degree + 1)])
    basis = np.empty((degree, len(x)))
    previous: Any = 0.0
    current: Any = 1 / scales[0]
    for j in range(degree):
        basis[j] = ((x - centres[j]) * current - scales[j] * previous) / scales[j + 1]
        previous, current = current, basis[j]
    return basis


def fit_b_splines(
    df: int | None, knots: Any, degree: int, intercept: bool, boundary_knots: Any
) -> TransformFitGenerator:
    require_count("degree", degree, 1, MAX_DEGREE)
    all_knots = yield from _fit_knots(df, degree + bool(intercept), knots, boundary_knots)
    return {"knots": all_knots, "degree": degree, "intercept": bool(intercept), "natural": False}


def fit_natural_splines(
    df: int | None, knots: Any, intercept: bool, boundary_knots: Any
) -> TransformFitGenerator:
    all_knots = yield from _fit_knots(df, 1 + bool(intercept), knots, boundary_knots)
    return {"knots": all_knots, "degree": 3, "intercept": bool(intercept), "natural": True}


def _fit_knots(df: int | None, min_df: int, knots: Any, boundary: Any) -> TransformFitGenerator:
    """Return the ascending knots: lower boundary, interior knots, upper boundary."""
    interior, bounds = (
        parse_sorted_numbers("knots", knots),
        parse_sorted_numbers("Boundary.knots", boundary),
    )
    if len(bounds) != (0 if boundary is None else 2):
        raise OperandError("needs two numbers for Boundary.knots")
    interior_count = 0
    if df is not None and knots is None:
        require_count("df", df, min_df, MAX_BASIS)
        interior_count = df - min_df
    if interior_count or not bounds:
        probabilities = [(i + 1) / (interior_count + 1) for i in range(interior_count)]
        quantiles = yield from fit_exact_quantiles(
            probabilities, *(bounds or (-math.inf, math.inf))
        )
        if quantiles is None:
            raise OperandError("has no non-missing values")
        interior, bounds = interior or quantiles[1], bounds or [quantiles[0], quantiles[2]]
    if bounds[0] == bounds[1]:
        raise OperandError("needs values that vary. Remove the term")
    if interior and (interior[0] < bounds[0] or interior[-1] > bounds[1]):
        raise OperandError(f"needs its knots between {bounds[0]:g} and {bounds[1]:g}")
    return [
        bounds[0],
        *(_move_off_boundary(interior, *bounds) if interior_count else interior),
        bounds[1],
    ]


def _move_off_boundary(knots: list[float], low: float, high: float) -> list[float]:
    """As in R, move quantiles that equal a boundary knot 1/8 of the way to the next knot."""
    for boundary, nearest in ((low, min), (high, max)):
        if others := [knot for knot in knots if knot != boundary]:
            moved = boundary + (nearest(others) - boundary) / 8
            knots = [moved if knot == boundary else knot for knot in knots]
    return knots


def evaluate_splines(
    x: Floats,
    knots: Sequence[float],
    degree: int,
    intercept: bool,
    natural: bool,
    reflections: Sequence[int],
) -> Floats:
    from bigglm.kernels.piecewise import evaluate_pieces

    starts, pieces = build_spline_pieces(
        tuple(knots), degree, intercept, natural, tuple(reflections)
    )
    basis = np.empty((pieces.shape[1], len(x)))
    evaluate_pieces(np.array(x), starts, pieces, basis)
    return basis


@functools.lru_cache(maxsize=256)
def build_spline_pieces(
    knots: tuple[float, ...],
    degree: int,
    intercept: bool,
    natural: bool,
    reflections: tuple[int, ...],
) -> tuple[Floats, Floats]:
    """Return a spline basis as polynomials: pieces[i, column, power] in (x - origins[i]).

    Piece i starts at origins[i], except the first, which extrapolates below the lower boundary.
    """
    origins, pieces = build_b_spline_pieces(knots, degree, intercept)
    if natural:
        rotation = compute_natural_rotation(pieces, reflections)
        pieces = np.einsum("icp,cn->inp", pieces, rotation)
        pieces[[0, -1], :, 2:] = 0
    return origins, np.ascontiguousarray(pieces)


def build_b_spline_pieces(
    knots: Sequence[float], degree: int, intercept: bool
) -> tuple[Floats, Floats]:
    require_count("degree", degree, 1, MAX_DEGREE)
    require_count("the number of knots", len(knots), 2, MAX_BASIS + 2)
    breaks = np.unique(knots)
    padded = np.array([knots[0]] * degree + list(knots) + [knots[-1]] * degree)
    origins = np.concatenate([breaks[:1], breaks])
    span_starts = np.concatenate([breaks[:1], breaks[:-1], breaks[-2:-1]])
    pieces = np.stack(
        [
            _compute_b_splines(padded, degree, *bounds)
            for bounds in zip(span_starts, origins, strict=True)
        ]
    )
    return origins, pieces[:, 0 if intercept else 1 :]


def compute_natural_rotation(pieces: Floats, reflections: Sequence[int]) -> Floats:
    """Return R's (columns, columns - 2) rotation that removes the curvature at both boundaries.

    It is the null space from LINPACK's Householder QR. Each reflection takes the sign of its
    pivot, positive for zero, times its entry of `reflections`, which is (1, 1) for R's basis.
    """
    curvature = pieces[[0, -1], :, 2].T
    # Only the last three B-splines of the last piece are curved at the boundary. Rounding error
    # in the one before them would decide the sign of a pivot that is exactly zero.
    last_active = np.flatnonzero(pieces[-1].any(axis=1))[-1]
    curvature[: max(last_active - 2, 0), 1] = 0
    rotation = np.eye(len(curvature))
    for index, direction in enumerate(reflections):
        normal = (rotation.T @ curvature[:, index])[index:]
        normal[0] += direction * (-1 if normal[0] < 0 else 1) * np.linalg.norm(normal)
        if squared_norm := normal @ normal:
            block = rotation[:, index:]
            block -= np.outer(block @ normal, normal * (2 / squared_norm))
    return rotation[:, 2:]


def _compute_b_splines(knots: Floats, degree: int, start: float, origin: float) -> Floats:
    """Apply the Cox-de Boor recursion to polynomials in (x - origin), on the span at `start`."""
    basis = np.zeros((len(knots) - 1, degree + 1))
    basis[np.searchsorted(knots, start, side="right") - 1, 0] = 1
    for order in range(1, degree + 1):
        width = knots[order:] - knots[:-order]
        ramp = np.roll(basis, 1, axis=1) + (origin - knots[:-order, None]) * basis
        ramp /= np.where(width > 0, width, np.inf)[:, None]
        basis = ramp[:-1] + (basis - ramp)[1:]
    return basis


def require_count(name: str, value: Any, minimum: int, maximum: int) -> None:
    if type(value) is not int or not minimum <= value <= maximum:
        raise OperandError(
            f"needs a whole number from {minimum} to {maximum:,} for {name}, not {value!r}"
        )


def parse_sorted_numbers(name: str, value: Any) -> list[float]:
    values = () if value is None else value if isinstance(value, tuple) else (value,)
    if len(values) > MAX_BASIS or any(
        isinstance(number, str) or not math.isfinite(number) for number in values
    ):
        raise OperandError(f"needs at most {MAX_BASIS:,} finite numbers for {name}")
    return sorted(map(float, values))

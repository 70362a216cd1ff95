"""Small, mergeable summaries of a numeric column, from which transforms are fitted exactly."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.core.serialization import Record
from bigglm.formula.operators import OperandError

# The maximum number of distinct values in a RankSketch before it is compressed.
SKETCH_POINTS = 32_768


class Sketch(Protocol):
    def merge(self, other: Self) -> Self: ...


class SketchRequest(Protocol):
    """A request for a sketch of a transform's argument. `counts` are frequency weights."""

    def summarize(self, values: Any, counts: Floats | None) -> Sketch: ...


# Yields the requests for one pass over the data, and receives the merged sketches.
TransformFitGenerator = Generator[Sequence[SketchRequest], Sequence[Any], Any]


@dataclass(frozen=True)
class ValueRange(Record):
    low: float = math.inf
    high: float = -math.inf

    def summarize(self, values: Floats, counts: Floats | None) -> ValueRange:
        return ValueRange(float(values.min(initial=math.inf)), float(values.max(initial=-math.inf)))

    def merge(self, other: ValueRange) -> ValueRange:
        return ValueRange(min(self.low, other.low), max(self.high, other.high))


@dataclass(frozen=True)
class MomentRequest:
    """A request for the moments up to order 2 * `degree`."""

    degree: int

    def summarize(self, values: Floats, counts: Floats | None) -> GaussRule:
        if max(values.max(initial=0), -values.min(initial=0)) > 1e150:
            raise OperandError("has values whose squares overflow. Divide them by a constant")
        weights = np.ones(len(values)) if counts is None else counts
        return GaussRule(values, weights, self.degree).reduce_points()


@dataclass(frozen=True)
class GaussRule(Record):
    """A Gaussian quadrature rule with the data's moments; it avoids cancellation in power sums."""

    points: Floats
    weights: Floats
    degree: int

    def merge(self, other: GaussRule) -> GaussRule:
        points = np.concatenate([self.points, other.points])
        return GaussRule(
            points, np.concatenate([self.weights, other.weights]), self.degree
        ).reduce_points()

    def compute_recurrence(self) -> tuple[list[float], list[float]]:
        """Return the three-term recurrence of the orthonormal polynomials (Stieltjes procedure).

        p[0] = 1 / scales[0], and p[j+1] = ((x - centres[j]) p[j] - scales[j] p[j-1]) / scales[j+1].
        It stops below `degree` if there are too few distinct points.
        """
        if not len(self.points):
            return [], []
        origin = self.points[0]
        x = self.points - origin
        centres: list[float] = []
        scales = [math.sqrt(self.weights.sum())]
        previous: Floats | float = 0.0
        current = np.sqrt(self.weights) / scales[0]
        while True:
            next_values = x * current
            centre = float(next_values @ current)
            centres.append(centre + origin)
            if len(centres) > self.degree:
                return centres, scales
            initial_norm = math.sqrt(next_values @ next_values)
            next_values -= centre * current + scales[-1] * previous
            scale = math.sqrt(next_values @ next_values)
            if scale <= 1e-9 * max(initial_norm, *scales[1:], 0.0):
                return centres, scales
            scales.append(scale)
            previous, current = current, next_values / scale

    def reduce_points(self) -> GaussRule:
        """Return the rule with degree + 1 points and the same moments (Golub and Welsch, 1969)."""
        if len(self.points) <= self.degree + 1:
            return self
        centres, scales = self.compute_recurrence()
        jacobi = np.diag(np.subtract(centres, centres[0])) + np.diag(scales[1:], -1)
        points, vectors = np.linalg.eigh(jacobi)
        return GaussRule(points + centres[0], (scales[0] * vectors[0]) ** 2, self.degree)


@dataclass(frozen=True)
class RankRequest:
    """A request for the ranks of the values in the open interval (low, high)."""

    low: float = -math.inf
    high: float = math.inf

    def summarize(self, values: Floats, counts: Floats | None) -> RankSketch:
        is_below = values <= self.low
        is_inside = ~is_below & (values < self.high)
        if counts is None:
            points, weights = np.unique(values[is_inside], return_counts=True)
            weight_below = float(np.count_nonzero(is_below))
            return RankSketch(points, weights.astype(float), weight_below).compress_points()
        return _build_rank_sketch(
            values[is_inside], counts[is_inside], float(counts[is_below].sum()), 0.0
        )


@dataclass(frozen=True)
class RankSketch(Record):
    """Sorted points whose cumulative weight underestimates the true rank by at most `error`."""

    points: Floats
    weights: Floats
    weight_below: float
    error: float = 0.0

    def merge(self, other: RankSketch) -> RankSketch:
        return _build_rank_sketch(
            np.concatenate([self.points, other.points]),
            np.concatenate([self.weights, other.weights]),
            self.weight_below + other.weight_below,
            self.error + other.error,
        )

    def compress_points(self) -> RankSketch:
        if len(self.points) <= SKETCH_POINTS:
            return self
        cumulative = np.cumsum(self.weights)
        rank_step = cumulative[-1] / (SKETCH_POINTS // 2)
        is_retained = np.diff(cumulative // rank_step, prepend=-1) > 0
        is_retained[-1] = True
        weights = np.diff(cumulative[is_retained], prepend=0)
        return RankSketch(
            self.points[is_retained], weights, self.weight_below, self.error + rank_step
        )

    def bracket_rank(self, rank: float, request: RankRequest) -> RankRequest:
        """Return bounds on the value of rank `rank`. They are equal once it is known exactly."""
        cumulative = self.weight_below + np.concatenate([[0], np.cumsum(self.weights)])
        if rank <= cumulative[0]:
            return RankRequest(request.low, request.low)
        if rank > cumulative[-1]:
            return RankRequest(request.high, request.high)
        high = int(np.searchsorted(cumulative, rank)) - 1
        low = int(np.searchsorted(cumulative, rank - self.error)) - 2 if self.error else high
        return RankRequest(float(self.points[max(low, 0)]), float(self.points[high]))


def _build_rank_sketch(
    values: Floats, counts: Floats, weight_below: float, error: float
) -> RankSketch:
    order = np.argsort(values, kind="stable")
    starts = np.flatnonzero(np.diff(values[order], prepend=-np.inf))
    weights = np.add.reduceat(counts[order], starts) if len(starts) else counts
    return RankSketch(values[order[starts]], weights, weight_below, error).compress_points()


def fit_exact_quantiles(
    probabilities: Sequence[float], low: float, high: float
) -> TransformFitGenerator:
    """Return (minimum, type-7 quantiles, maximum) of the values in [low, high], or None.

    Takes one pass if there are few distinct values. Each further pass narrows the brackets by a
    factor of about 1,000.
    """
    full_range = RankRequest(math.nextafter(low, -math.inf), math.nextafter(high, math.inf))
    (sketch,) = yield [full_range]
    if not len(sketch.points):
        return None
    minimum, maximum, total_weight = (
        float(sketch.points[0]),
        float(sketch.points[-1]),
        sketch.weights.sum(),
    )
    positions = [1 + max(total_weight - 1, 0) * probability for probability in probabilities]
    ranks = [
        rank for position in positions for rank in (math.floor(position), math.floor(position) + 1)
    ]
    targets = [sketch.weight_below + min(rank, total_weight) for rank in ranks]
    brackets = [sketch.bracket_rank(target, full_range) for target in targets]
    while requests := list(
        dict.fromkeys(bracket for bracket in brackets if bracket.low < bracket.high)
    ):
        sketches = dict(zip(requests, (yield requests), strict=True))
        brackets = [
            sketches[bracket].bracket_rank(target, bracket) if bracket in sketches else bracket
            for target, bracket in zip(targets, brackets, strict=True)
        ]
    values = [min(bracket.low, maximum) for bracket in brackets]
    quantiles = [
        lower + (position - math.floor(position)) * (upper - lower)
        for position, lower, upper in zip(positions, values[::2], values[1::2], strict=True)
    ]
    return minimum, quantiles, maximum

"""Partition the range of a numeric variable into bands of bounded error."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Floats, Ints, Mask

# A variable with at most this many distinct values gets a table row for each value.
MAX_DISTINCT_VALUES = 1_000
_INITIAL_STEP_COUNT = 500
# Sampling is this many times finer than the tolerance, so that bands are nearly maximal.
_OVERSAMPLING = 4
# Bisection of a discontinuity reaches adjacent floats in about 60 rounds, except at zero.
_MAX_BISECTION_ROUNDS = 100
# Bounds one step of the cumulative change, which would otherwise lose the small steps to rounding.
_MAX_STEP_CHANGE = 1.0

# Maps interval bounds (n,), (n,) to the absolute change of the linear predictor (n,),
# which is NaN if that is not finite at a bound.
type ChangeFunction = Callable[[Floats, Floats], Floats]


@dataclass(frozen=True)
class Domain:
    """The values of a numeric variable: a mergeable summary of bounded size."""

    # Sorted. All the distinct values if `is_complete`, else the extremes of each sign.
    # Those nearest to zero bound the search for bands where a term has a pole, as 1 / x does.
    values: Floats
    is_complete: bool = True
    is_integer: bool = True

    @classmethod
    def from_values(cls, values: Floats) -> Domain:
        values = values.astype(np.float64, copy=False)
        return cls(np.empty(0)).merge(cls(values, True, np.array_equal(values, values.round())))

    @classmethod
    def from_range(cls, low: float, high: float, is_integer: bool) -> Domain:
        if is_integer:
            low, high = math.floor(low), math.ceil(high)
            if high - low < MAX_DISTINCT_VALUES:
                return cls(np.arange(low, high + 1, dtype=float))
        return cls(np.array([low, high], float), False, is_integer)

    def merge(self, other: Domain) -> Domain:
        values = np.union1d(self.values, other.values)
        is_complete = self.is_complete and other.is_complete and len(values) <= MAX_DISTINCT_VALUES
        is_integer = self.is_integer and other.is_integer
        return Domain(values if is_complete else _select_extremes(values), is_complete, is_integer)

    def sample_points(self, step_count: int) -> Floats:
        """Return sorted points that span the domain: its bounds and about `step_count` more."""
        if self.is_complete:
            return np.union1d(self.values[:: -(-len(self.values) // step_count)], self.values[-1:])
        low, high = self.values[[0, -1]]
        minimum_step = max((high - low) / step_count, float(self.is_integer))
        power_of_ten = 10.0 ** math.floor(math.log10(minimum_step))
        step = next(
            power_of_ten * factor
            for factor in (1, 2, 5, 10)
            if power_of_ten * factor >= minimum_step
        )
        multiples = np.arange(low // step, high // step + 1) * step
        rounded = [float(f"{point:.15g}") for point in multiples]
        return np.unique(np.clip([*self.values, *rounded], low, high))


@dataclass(frozen=True)
class Bands:
    """Band i is (high[i - 1], high[i]], and is evaluated at points[i]."""

    points: Floats
    # None if `points` lists every value of the variable.
    edges: Floats | None = None


@dataclass(frozen=True)
class Profile:
    """The cumulative absolute change of the linear predictor along one variable."""

    points: Floats  # (n,), sorted
    variation: Floats  # (n,), non-decreasing
    # (n - 1,): no value of the variable lies strictly between points i and i + 1.
    is_gap: Mask

    @classmethod
    def sample(
        cls, domain: Domain, compute_change: ChangeFunction, tolerance: float, max_points: int
    ) -> Profile:
        """Bisect intervals until each changes by much less than `tolerance`."""
        points = domain.values if domain.is_complete else domain.sample_points(_INITIAL_STEP_COUNT)
        change = compute_change(points[:-1], points[1:])
        is_gap = np.full(len(change), domain.is_complete)
        for _ in range(_MAX_BISECTION_ROUNDS):
            indices = np.flatnonzero(~is_gap & (change > tolerance / _OVERSAMPLING))
            low, high = points[indices], points[indices + 1]
            middle = _choose_split_points(low, high, domain.is_integer)
            is_interior = (low < middle) & (middle < high)
            is_gap[indices[~is_interior]] = True
            indices, middle = indices[is_interior], middle[is_interior]
            if not len(indices) or len(points) + len(indices) > max_points:
                break
            upper_change = compute_change(middle, points[indices + 1])
            change[indices] = compute_change(points[indices], middle)
            points = np.insert(points, indices + 1, middle)
            change = np.insert(change, indices + 1, upper_change)
            is_gap = np.insert(is_gap, indices + 1, False)
        # NaN, where a term is undefined, counts as a discontinuity.
        variation = np.append(0, np.cumsum(np.fmin(change, _MAX_STEP_CHANGE)))
        return cls(points, variation, is_gap)

    def partition(self, tolerance: float) -> Bands:
        """Return the fewest bands whose variation from their point is at most `tolerance`."""
        last_within_tolerance = (
            np.searchsorted(self.variation, self.variation + tolerance, "right") - 1
        )
        centres, edges, start = [], [0], 0
        while True:
            centres.append(last_within_tolerance[start])
            edges.append(end := last_within_tolerance[last_within_tolerance[start]])
            if end == len(self.points) - 1:
                return Bands(self.points[centres], self.points[edges])
            # The next band excludes `end`, so a discontinuity just above it causes no error.
            start = end + 1 if self.is_gap[end] or last_within_tolerance[end] == end else end

    def partition_within(self, tolerance: float, max_bands: int) -> Bands:
        """As `partition`, with `tolerance` increased until there are at most `max_bands`."""
        while (band_count := len((bands := self.partition(tolerance)).points)) > max_bands:
            tolerance *= max(band_count / max_bands, 1.02)
        return bands


def _select_extremes(values: Floats) -> Floats:
    """Return the first and the last of the sorted `values` for each of the signs -1, 0 and 1."""
    boundaries = np.flatnonzero(np.diff(np.sign(values)))
    indices: Ints = np.unique([0, *boundaries, *(boundaries + 1), len(values) - 1])
    return values[indices]


def _choose_split_points(low: Floats, high: Floats, is_integer: bool) -> Floats:
    """Return a number with few decimal digits within a quarter width of each midpoint."""
    middle = low + (high - low) / 2
    if is_integer:
        middle = np.floor(middle)
    exponent = np.floor(np.log10(np.maximum((high - low) / 2, 1 if is_integer else 1e-300)))
    scale = 10.0 ** np.abs(exponent)
    with np.errstate(over="ignore"):
        rounded = np.where(
            exponent < 0, np.round(middle * scale) / scale, np.round(middle / scale) * scale
        )
    return np.where((low < rounded) & (rounded < high), rounded, middle)

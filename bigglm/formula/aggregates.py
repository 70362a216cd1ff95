"""Aggregates such as `mean` and `quantile`: fitted once from all rows, and constant afterwards.

The state of each is {"values": [...]}. Missing values are left out, and frequency weights count.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.core.columns import Column
from bigglm.core.serialization import Record
from bigglm.formula.operators import OperandError
from bigglm.formula.sketches import TransformFitGenerator, ValueRange, fit_exact_quantiles
from bigglm.formula.transforms import MAX_BASIS, parse_sorted_numbers, require_count
from bigglm.formula.vectors import to_vector

_NO_VALUES_MESSAGE = "has no non-missing values"


@dataclass(frozen=True)
class CentralMoments(Record):
    """The count, the sum as total + residual, and the squared deviations from the mean.

    The sum is compensated, so that `x > mean(x)` is right where a value equals the mean.
    """

    count: float = 0.0
    total: float = 0.0
    residual: float = 0.0
    sum_of_squares: float = 0.0

    @property
    def mean(self) -> float:
        return float((np.longdouble(self.total) + self.residual) / self.count)

    def summarize(self, values: Floats, counts: Floats | None) -> CentralMoments:
        if not len(values):
            return CentralMoments()
        if max(values.max(), -values.min()) > 1e150:
            raise OperandError("has values whose squares overflow. Divide them by a constant")
        count = float(len(values) if counts is None else counts.sum())
        total = np.sum(values if counts is None else values * counts, dtype=np.longdouble)
        squares = (values - float(total / count)) ** 2
        sum_of_squares = float(np.sum(squares if counts is None else squares * counts))
        return CentralMoments(count, float(total), float(total - float(total)), sum_of_squares)

    def merge(self, other: CentralMoments) -> CentralMoments:
        if not (self.count and other.count):
            return self if self.count else other
        count, summands = (
            self.count + other.count,
            (self.total, self.residual, other.total, other.residual),
        )
        total = math.fsum(summands)
        between_squares = (self.mean - other.mean) ** 2 * (self.count / count * other.count)
        within_squares = self.sum_of_squares + other.sum_of_squares
        return CentralMoments(
            count, total, math.fsum((*summands, -total)), within_squares + between_squares
        )


def evaluate_statistic(x: Column, values: Sequence[float]) -> Column:
    if len(values) != 1:
        raise OperandError(
            f"gives {len(values)} values where one is needed. A vector can only be an option, "
            "as in cut(x, quantile(x), include.lowest=TRUE)"
        )
    return Column("number", np.array(float(values[0])))


def evaluate_location(x: Column, values: Sequence[float]) -> Column:
    """Return the statistic in the type of `x`, so that the minimum of dates is a date."""
    statistic = evaluate_statistic(x, values)
    if x.value_type in ("factor", "boolean"):
        return statistic
    return replace(x, values=statistic.values, missing=None, undefined=None)


def _fit_moments() -> TransformFitGenerator:
    (moments,) = yield [CentralMoments()]
    if not moments.count:
        raise OperandError(_NO_VALUES_MESSAGE)
    return moments


def fit_mean(na_rm: bool) -> TransformFitGenerator:
    return {"values": [(yield from _fit_moments()).mean]}


def fit_sum(na_rm: bool) -> TransformFitGenerator:
    return {"values": [(yield from _fit_moments()).total]}


def fit_variance(ddof: int, na_rm: bool) -> TransformFitGenerator:
    require_count("ddof", ddof, 0, 1)
    moments = yield from _fit_moments()
    if moments.count <= ddof:
        raise OperandError("needs at least two values")
    return {"values": [moments.sum_of_squares / (moments.count - ddof)]}


def fit_standard_deviation(ddof: int, na_rm: bool) -> TransformFitGenerator:
    (variance,) = (yield from fit_variance(ddof, na_rm))["values"]
    return {"values": [math.sqrt(variance)]}


def fit_range(na_rm: bool) -> TransformFitGenerator:
    (bounds,) = yield [ValueRange()]
    if bounds.low > bounds.high:
        raise OperandError(_NO_VALUES_MESSAGE)
    return {"values": [bounds.low, bounds.high]}


def fit_minimum(na_rm: bool) -> TransformFitGenerator:
    return {"values": (yield from fit_range(na_rm))["values"][:1]}


def fit_maximum(na_rm: bool) -> TransformFitGenerator:
    return {"values": (yield from fit_range(na_rm))["values"][1:]}


def fit_quantiles(
    probabilities: Any, na_rm: bool, names: bool = True, method: int = 7
) -> TransformFitGenerator:
    sorted_probabilities = parse_sorted_numbers("probs", probabilities)
    if not sorted_probabilities or sorted_probabilities[0] < 0 or sorted_probabilities[-1] > 1:
        raise OperandError("needs probabilities from 0 to 1, as in quantile(x, 0.95)")
    if method != 7:
        raise OperandError("supports only type=7, R's default")
    result = yield from fit_exact_quantiles(to_vector(probabilities), -math.inf, math.inf)
    if result is None:
        raise OperandError(_NO_VALUES_MESSAGE)
    return {"values": result[1]}


def fit_median(na_rm: bool) -> TransformFitGenerator:
    return fit_quantiles(0.5, na_rm)


def fit_interquartile_range(na_rm: bool) -> TransformFitGenerator:
    lower, upper = (yield from fit_quantiles((0.25, 0.75), na_rm))["values"]
    return {"values": [upper - lower]}


def fit_equal_breaks(interval_count: int) -> TransformFitGenerator:
    """Fit the breaks of R's `cut(x, n)`: equal widths, with margins of 0.1% of the range."""
    require_count("the number of intervals", interval_count, 2, MAX_BASIS)
    low, high = (yield from fit_range(True))["values"]
    if low == high:
        raise OperandError("needs values that vary. Remove the term")
    margin, interior_breaks = (high - low) / 1000, np.linspace(low, high, interval_count + 1)[1:-1]
    return {"values": [low - margin, *interior_breaks.tolist(), high + margin]}

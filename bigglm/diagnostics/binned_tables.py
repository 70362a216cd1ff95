"""Tables of the binned sums by factor level, and by band of a predictor or of the prediction."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bigglm.core.arrays import Floats
from bigglm.design.factors import MISSING_LABEL
from bigglm.diagnostics import aggregation
from bigglm.diagnostics.predictors import PredictorVariable, format_number
from bigglm.prediction.histogram import BinSketch, merge_bins

UNSEEN_LABEL = "(unseen)"
_MAX_BANDS, _MAX_UNMERGED_BINS, _CURVE_POINTS = 20, 30, 200


def compute_quantiles(sketch: BinSketch, fractions: Any) -> Floats:
    """Return observed values with about `fractions` of the exposure below them."""
    finite = np.isfinite(sketch.low)
    if not finite.any():
        return np.full(np.shape(fractions), np.nan)
    return _compute_weighted_quantiles(
        sketch.low[finite], sketch.sums[finite, aggregation.EXPOSURE], fractions
    )


def _compute_weighted_quantiles(values: Floats, exposure: Floats, fractions: Any) -> Floats:
    cumulative = np.cumsum(exposure)
    return np.asarray(
        values[np.searchsorted(cumulative, np.multiply(fractions, cumulative[-1] * (1 - 1e-9)))]
    )


def is_skewed(low: float, median: float, high: float) -> bool:
    """Return whether values with this range and median need a logarithmic axis."""
    return low > 0 and median - low < 0.15 * (high - low) and high > 10 * low


def compute_linear_width(values: Floats, exposure: Floats) -> float:
    """Return the width w of an ``asinh(x / w)`` axis, a log scale that includes zero.

    `values` must be sorted. Return 0, meaning a linear axis, unless they are non-negative and
    long-tailed.
    """
    positive = (values > 0) & np.isfinite(values)
    if positive.sum() < 3 or values[0] < 0:
        return 0.0
    low, first_decile, median, high = _compute_weighted_quantiles(
        values[positive], exposure[positive], [0, 0.1, 0.5, 0.995]
    )
    width = max(low / 100 if values[0] else first_decile, high / 1e12)
    return float(width) if is_skewed(low, median, high) else 0.0


def tabulate_predictor(predictor: PredictorVariable, sums: Any, dispersion: float) -> pd.DataFrame:
    if predictor.factor is None:
        return tabulate_bands(sums, dispersion, predictor.format_value, refines_tails=True)
    return tabulate_levels([predictor], sums, dispersion)


def tabulate_levels(
    factors: Sequence[PredictorVariable], sums: Floats, dispersion: float
) -> pd.DataFrame:
    """Tabulate the observed levels of one factor, or the observed cells of several."""
    cells = itertools.product(
        *(predictor.factor.labels for predictor in factors if predictor.factor)
    )
    present = sums[:, aggregation.ROWS] > 0
    labels = itertools.compress(itertools.chain(map(":".join, cells), [UNSEEN_LABEL]), present)
    index = pd.Index(labels, name="band")
    return _build_band_table(sums[present], dispersion, _deduplicate_labels(index))


def _deduplicate_labels(labels: pd.Index[str]) -> pd.Index[str]:
    """Append primes to duplicates, which rounding or a colon in a level's name can cause."""
    while not labels.is_unique:
        labels = labels.where(~labels.duplicated(), labels + "′")
    return labels


def tabulate_bands(
    sketch: BinSketch,
    dispersion: float,
    format_label: Callable[[float], str] = format_number,
    refines_tails: bool = False,
) -> pd.DataFrame:
    """Tabulate bands of about equal exposure; `refines_tails` splits sparse ranges further."""
    exposure = sketch.sums[:, aggregation.EXPOSURE]
    band = np.arange(len(exposure), dtype=float)
    if len(band) > _MAX_UNMERGED_BINS:
        position = (np.cumsum(exposure) - exposure / 2) / exposure.sum()
        low, high = compute_quantiles(sketch, [0.005, 0.995])
        if refines_tails and low < high:
            values = sketch.low.clip(low, high)
            if width := compute_linear_width(values, exposure):
                values = np.arcsinh(values / width)
            position = (position + (values - values[0]) / (np.nanmax(values) - values[0])) / 2
        band_count = int(np.clip(np.sqrt(sketch.sums[:, aggregation.ROWS].sum()), 2, _MAX_BANDS))
        # The 1e-7 prevents rounding error from deciding the band of a bin on a band edge.
        band = np.where(np.isnan(sketch.low), band_count, np.floor(position * (band_count - 1e-7)))
    starts = np.flatnonzero(np.diff(band, prepend=-1))
    table = merge_bins(sketch.table, starts)
    low, high = table[:, :2].T
    labels = [
        MISSING_LABEL
        if np.isnan(minimum)
        else format_label(minimum)
        if minimum == maximum
        else f"{format_label(minimum)} to {format_label(maximum)}"
        for minimum, maximum in zip(low, high, strict=True)
    ]
    measures = _build_band_table(
        table[:, 2:], dispersion, _deduplicate_labels(pd.Index(labels, name="band"))
    )
    weighted_midpoints = np.add.reduceat((sketch.low / 2 + sketch.high / 2) * exposure, starts)
    centre = (weighted_midpoints / measures["exposure"].to_numpy()).clip(low, high)
    return measures.assign(low=low, high=high, centre=centre)


def _build_band_table(sums: Floats, dispersion: float, index: pd.Index[str]) -> pd.DataFrame:
    rows, _, exposure, actual, expected, variance, deviance, pearson = sums.T
    error = np.sqrt(dispersion * variance)
    columns = {
        **dict.fromkeys(("low", "high", "centre"), np.nan),
        "rows": rows,
        **_compute_rates(exposure, actual, expected),
        "residual": (actual - expected) / exposure,
        "std_error": error / exposure,
        "z": (actual - expected) / error,
        "deviance": deviance,
        "mean_deviance": deviance / rows,
        "dispersion": pearson / rows,
    }
    return pd.DataFrame(columns, index=index)


def _compute_rates(exposure: Floats, actual: Floats, expected: Floats) -> dict[str, Floats]:
    totals = {"exposure": exposure, "actual": actual, "expected": expected}
    rates = {"actual_rate": actual / exposure, "expected_rate": expected / exposure}
    return totals | rates | {"ratio": actual / expected}


def _interpolate_cumulative_sums(sketch: BinSketch, column_index: int, step_count: int) -> Floats:
    """Return cumulative sums at equal steps of one column, splitting edge bins linearly."""
    cumulative = np.cumsum(np.pad(sketch.sums, ((1, 0), (0, 0))), axis=0).T
    edges = np.linspace(0, cumulative[column_index, -1], step_count + 1)
    return np.stack([np.interp(edges, cumulative[column_index], column) for column in cumulative])


def build_lift_table(rates: BinSketch) -> pd.DataFrame:
    deciles = np.diff(_interpolate_cumulative_sums(rates, aggregation.EXPOSURE, 10))
    exposure, actual, expected = deciles[
        [aggregation.EXPOSURE, aggregation.ACTUAL, aggregation.EXPECTED]
    ]
    table = pd.DataFrame(
        _compute_rates(exposure, actual, expected), pd.RangeIndex(1, 11, name="decile")
    )
    return table.assign(lift=table["actual_rate"] / (actual.sum() / exposure.sum()))


def build_lorenz_table(rates: BinSketch) -> pd.DataFrame:
    cumulative = _interpolate_cumulative_sums(rates, aggregation.EXPOSURE, _CURVE_POINTS)
    fractions = (cumulative / cumulative[:, -1:])[
        [aggregation.EXPOSURE, aggregation.ACTUAL, aggregation.EXPECTED]
    ]
    return pd.DataFrame(fractions.T, columns=["exposure", "actual", "expected"])


def build_roc_table(fitted: BinSketch) -> pd.DataFrame:
    trials, successes = _interpolate_cumulative_sums(fitted, aggregation.WEIGHT, _CURVE_POINTS)[
        [aggregation.WEIGHT, aggregation.ACTUAL]
    ]
    totals = {"false_positive_rate": trials - successes, "true_positive_rate": successes}
    return pd.DataFrame(
        {name: 1 - cumulative[::-1] / cumulative[-1] for name, cumulative in totals.items()}
    )

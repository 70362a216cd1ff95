"""Exposure, predicted rates, and ranking metrics: concordance and the Gini coefficient."""

import math
from typing import NamedTuple

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.families.links import Log
from bigglm.prediction.histogram import BinSketch
from bigglm.prediction.labeled_rows import LabeledRowBuilder, LabeledRows
from bigglm.spec.model_spec import ModelSpec

RATE_BIN_COUNT = 16_384


def is_offset_exposure(spec: ModelSpec) -> bool:
    return bool(spec.offsets) and spec.link == Log()


def compute_exposure_and_rate(
    row_builder: LabeledRowBuilder, labeled_rows: LabeledRows
) -> tuple[Floats, Floats]:
    """Return (exposure, rate), whose product is each row's weighted mean.

    Under a log link, exp(offset) is part of the exposure.
    """
    if not is_offset_exposure(row_builder.frame_builder.spec):
        return labeled_rows.weight, labeled_rows.mean
    assert labeled_rows.frame.offset is not None
    # Subtracting the offset from eta would leave rounding errors, which break ties.
    eta = row_builder.predictor.multiply_columns(labeled_rows.columns, len(labeled_rows))
    with np.errstate(over="ignore"):
        exposure = labeled_rows.weight * np.exp(labeled_rows.frame.offset, dtype=np.float64)
        return exposure, np.exp(eta)


class BoundedValue(NamedTuple):
    """The exact value lies within `error` of `value`."""

    value: float
    error: float


def compute_concordance(rates: BinSketch, lower: Floats, higher: Floats) -> BoundedValue:
    """Return P(rate of a unit of `higher` > rate of a unit of `lower`), with ties as 1/2.

    `lower` and `higher` have an amount for each bin. Only pairs within a bin that contains several
    distinct rates contribute to the error bound.
    """
    if not (lower.sum() > 0 and higher.sum() > 0) or np.isnan(rates.low).any():
        return BoundedValue(math.nan, math.nan)
    lower, higher = lower / lower.sum(), higher / higher.sum()
    error_bound = (lower * higher)[rates.low < rates.high].sum() / 2
    return BoundedValue(float(higher @ (np.cumsum(lower) - lower / 2)), float(error_bound))


def compute_gini(
    rates: BinSketch, exposure: Floats, actual: Floats, negative_count: float
) -> BoundedValue:
    """Return 1 - 2 * (area under the Lorenz curve), or NaN if any response is negative."""
    if negative_count:
        return BoundedValue(math.nan, math.nan)
    concordance, error_bound = compute_concordance(rates, exposure, actual)
    return BoundedValue(2 * concordance - 1, 2 * error_bound)

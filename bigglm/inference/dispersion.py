"""The overdispersion test for families with a fixed dispersion."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bigglm.core.arrays import Floats
from bigglm.core.columns import Batch
from bigglm.core.control import Control
from bigglm.errors import DataError, UsageError
from bigglm.execution.dataset import Dataset
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.execution.scan import open_scan
from bigglm.fitting.result import FitResult
from bigglm.inference.estimation_sample import require_rows
from bigglm.prediction.intervals import get_effective_df
from bigglm.prediction.labeled_rows import LabeledRowBuilder
from bigglm.prediction.residuals import compute_residuals
from bigglm.spec.features import Feature

_REMEDY_BY_UNSUPPORTED_FEATURE = {
    Feature.CLASSES: "Each row has one class, whose variance is determined by the probabilities.",
    Feature.FAMILY_PARAMETER: (
        "The estimated theta absorbs the overdispersion. Test the fit with family='poisson'."
    ),
    Feature.GEE: "Its standard errors are robust to overdispersion. See model.dispersion.",
    Feature.RANDOM_EFFECTS: (
        "They absorb part of each residual. Add one for each row, and use compare()."
    ),
}


def run_overdispersion_test(
    result: FitResult, data: Dataset, client: Any, control: Control
) -> pd.Series:
    """Run Cameron and Trivedi's (1990) test that Var(y) = c V(mu) with c > 1.

    Each row contributes r² - (y - mu) V'(mu) / V(mu), where r is its Pearson residual. The second
    term has mean zero, and removes the first term's correlation with the estimated coefficients.
    """
    family, spec = result.spec.family, result.scoring_spec
    if (fixed_dispersion := family.fixed_dispersion) is None:
        raise UsageError(
            f"The {family} family estimates its dispersion, so there is no fixed value to test. "
            "See model.dispersion, or fit with family='poisson' or 'binomial'."
        )
    for features, remedy in _REMEDY_BY_UNSUPPORTED_FEATURE.items():
        result.reject_features("A test of overdispersion", features, remedy)
    with open_scan(
        data, spec.columns, where=spec.where, expected_types=result.types,
        client=client, control=control,
    ) as scan:  # fmt: skip
        totals = scan.reduce(
            _MomentPass([scan.filter], LabeledRowBuilder.from_result(result), fixed_dispersion),
            "dispersion",
        )
    nobs, pearson, usable_count, excess_sum, excess_sum_squares = totals
    require_rows(nobs, result)
    if usable_count < 2:
        raise DataError(
            "The overdispersion test needs at least two rows, and for a binomial model several "
            "trials in each. Group the trials, as cbind(successes, failures)."
        )
    excess, df = excess_sum / usable_count, nobs - get_effective_df(result)
    with np.errstate(all="ignore"):
        statistic = excess / np.sqrt(
            (excess_sum_squares / usable_count - excess**2) / (usable_count - 1)
        )
    entries = {"dispersion": fixed_dispersion + excess, "statistic": statistic}
    entries |= {"p_value": special.ndtr(-statistic), "pearson_chi2": pearson, "df": df}
    return pd.Series(entries | {"pearson_dispersion": pearson / df if df > 0 else np.nan})


@dataclass(frozen=True)
class _MomentPass:
    stages: Sequence[Stage]
    row_builder: LabeledRowBuilder
    dispersion: float

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> Floats:
        totals = np.zeros(5)
        for labeled_rows in map(self.row_builder, items):
            family = labeled_rows.spec.family
            residual = labeled_rows.y - labeled_rows.mean
            frequency = labeled_rows.frequency
            squared_residuals = compute_residuals(labeled_rows, "pearson") ** 2
            totals[:2] += frequency.sum(), frequency @ squared_residuals
            prior_weight, copies = labeled_rows.frame.prior_weight, labeled_rows.frame.copies
            if copies is not None:
                squared_residuals, frequency = squared_residuals / copies, frequency * copies
            if family.counts_trials:
                # The variance of a single trial is determined by its mean.
                frequency = frequency * (prior_weight is not None and prior_weight > 1)
            with np.errstate(all="ignore"):
                correction = (
                    residual
                    * family.variance_derivative(labeled_rows.mean)
                    / family.variance(labeled_rows.mean)
                )
            excess = squared_residuals - self.dispersion * (
                1 + np.where(residual == 0, -1.0, correction)
            )
            totals[2:] += frequency.sum(), frequency @ excess, frequency @ excess**2
        return totals

    def merge(self, left: Floats, right: Floats) -> Floats:
        return left + right

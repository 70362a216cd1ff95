"""Automatic checks of the diagnostics, which the report lists as warnings."""

import math

import numpy as np
import pandas as pd

from bigglm.diagnostics.predictors import FITTED
from bigglm.diagnostics.result import Diagnostics
from bigglm.errors import format_list
from bigglm.fitting.result import FitResult
from bigglm.spec.features import Feature

# In standard errors: large enough that few of several hundred bands exceed it at random.
ALERT_THRESHOLD = 4.0
# Below about this many rows or events, the normal approximation is unreliable.
_MIN_BAND_COUNT = 25
_MAX_DISPERSION_RATIO, _MAX_COOKS_DISTANCE = 1.2, 0.5


def select_testable_bands(result: FitResult, bands: pd.DataFrame) -> pd.DataFrame:
    """Return the bands large enough for their standardized residuals to be about normal."""
    support, mean, error = result.spec.family.support, bands["expected_rate"], bands["std_error"]
    low, high = (0, 1) if Feature.CLASSES in result.spec.features else (support.low, support.high)
    boundary_distance = np.minimum(mean - low, high - mean)
    return bands[
        (bands["rows"] >= _MIN_BAND_COUNT)
        & (boundary_distance >= math.sqrt(_MIN_BAND_COUNT) * error)
    ]


def build_alerts(result: FitResult, diagnostics: Diagnostics) -> list[str]:
    alerts = (
        _check_totals(result, diagnostics)
        if diagnostics.classes.empty
        else _check_classes(diagnostics)
    )
    # Random intercepts are estimated from the fitted rows, so miscalibration and high influence on
    # those rows are expected.
    has_random_effects = bool(result.hyperparameters.random_sd)
    if _find_outlying_bands(result, diagnostics.calibration).size and not (
        has_random_effects and diagnostics.on_fitted_rows
    ):
        cause = (
            "the penalty may be too strong"
            if result.hyperparameters.alpha
            else "the link may be misspecified"
        )
        alerts.append(
            "Poor calibration: in some bands of the prediction, actual and expected are over "
            f"{ALERT_THRESHOLD:g} standard errors apart. A term may be missing, or {cause}."
        )
    if outlying_predictors := list(
        _find_outlying_bands(result, diagnostics.actual_vs_expected).unique(0)
    ):
        alerts.append(
            f"Actual and expected are over {ALERT_THRESHOLD:g} standard errors apart in some "
            f"levels or bands of: {format_list(outlying_predictors)}."
        )
    if diagnostics.statistics["deviance_explained"] < -0.01:
        alerts.append("On these rows the model has a higher deviance than its null model.")
    max_distance = (
        0
        if has_random_effects or diagnostics.influence.empty
        else diagnostics.influence["cooks_distance"].max()
    )
    if max_distance > _MAX_COOKS_DISTANCE:
        alerts.append(
            f"One row has a Cook's distance of {max_distance:.3g}. See the influential rows."
        )
    return alerts


def _check_classes(diagnostics: Diagnostics) -> list[str]:
    table, alerts = diagnostics.classes, []
    if not math.isfinite(diagnostics.statistics["deviance"]):
        alerts.append(
            "The deviance is infinite: some predictions give an observed value zero probability."
        )
    if outlying_classes := list(
        table.index[(table["z"].abs() > ALERT_THRESHOLD) & (table["expected"] >= _MIN_BAND_COUNT)]
    ):
        alerts.append(
            f"The actual total is over {ALERT_THRESHOLD:g} standard errors from the expected in: "
            f"{format_list(outlying_classes)}."
        )
    return alerts


def _check_totals(result: FitResult, diagnostics: Diagnostics) -> list[str]:
    statistics, family, alerts = diagnostics.statistics, result.spec.family, []
    if not math.isfinite(statistics["deviance"] + statistics["expected"]):
        alerts.append(
            "The expected total or the deviance is infinite: some predictions overflow, lie "
            f"outside the range of the {family} family, "
            "or give an observed value zero probability."
        )
    fitted = diagnostics.residuals.loc[FITTED]
    error = math.sqrt(((fitted["std_error"] * fitted["exposure"]) ** 2).sum())
    difference = statistics["actual"] - statistics["expected"]
    if abs(difference) > ALERT_THRESHOLD * error > 0:
        direction = "above" if difference > 0 else "below"
        alerts.append(
            f"The actual total is {abs(difference) / error:,.1f} standard errors "
            f"{direction} the expected."
        )
    # GEE estimates the dispersion of every family.
    fixed_dispersion = None if result.spec.arguments.correlation else family.fixed_dispersion
    # The variance of a single trial is determined by its mean.
    is_binary = family.counts_trials and statistics["exposure"] == statistics["nobs"]
    if (
        fixed_dispersion
        and not is_binary
        and statistics["dispersion"] > _MAX_DISPERSION_RATIO * fixed_dispersion
    ):
        alerts.append(
            f"Overdispersion: the Pearson dispersion is {statistics['dispersion']:.3g}, where the "
            f"{family} family assumes {fixed_dispersion:g}. Standard errors may be too small, and "
            "confidence intervals too narrow."
        )
    return alerts


def _find_outlying_bands(result: FitResult, bands: pd.DataFrame) -> pd.Index[str]:
    testable = select_testable_bands(result, bands)
    return testable.index[
        (testable["actual_rate"] - testable["expected_rate"]).abs()
        > ALERT_THRESHOLD * testable["std_error"]
    ]

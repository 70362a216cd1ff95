"""Tables of estimates with their tests and intervals, and blocks of the covariance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bigglm.core.arrays import Floats
from bigglm.errors import UsageError, format_suggestion
from bigglm.fitting.result import FitResult
from bigglm.prediction.intervals import compute_critical_value, get_test_df
from bigglm.prediction.undefined_counts import UndefinedCounts

MAX_COVARIANCE = 10_000


def build_estimates_table(
    names: Sequence[str], estimates: Floats, std_errors: Floats, df: float | None, level: float
) -> pd.DataFrame:
    """Return the standard table, using t with `df` degrees of freedom, or z if `df` is None."""
    quantile = compute_critical_value(level, df)
    with np.errstate(all="ignore"):
        statistic = estimates / std_errors
    # The lower tail is accurate where 1 - cdf would underflow to zero.
    lower = -np.abs(statistic)
    tail = special.ndtr(lower) if df is None else special.stdtr(df, lower)
    columns = {
        "estimate": estimates,
        "std_error": std_errors,
        "statistic": statistic,
        "p_value": 2 * tail,
        "conf_low": estimates - quantile * std_errors,
        "conf_high": estimates + quantile * std_errors,
    }
    return pd.DataFrame(columns, index=pd.Index(names, name="term"))


def compute_combinations(
    result: FitResult, values: Floats, gradients: Any
) -> tuple[Floats, Floats, UndefinedCounts]:
    """Return `values` and their standard errors, each NaN where the data does not identify it.

    `gradients` is dense or sparse, of shape (values, coefficients).
    """
    non_estimable = result.find_non_estimable(gradients)
    variances = result.compute_variances(gradients)
    is_undefined = np.isnan(variances) & np.isfinite(values) & ~non_estimable
    # An elastic net or a bound withholds variances by design, which the summary states.
    is_withheld = bool(result.hyperparameters.alpha or result.spec.arguments.bounds)
    counts = UndefinedCounts(
        int(non_estimable.sum()), 0 if is_withheld else int(is_undefined.sum())
    )
    values, variances = np.where(non_estimable, np.nan, [values, variances])
    return values, np.sqrt(variances), counts


def build_coefficient_table(result: FitResult, level: float) -> pd.DataFrame:
    df = get_test_df(result)
    names, fixed = result.names, slice(len(result.names))
    return build_estimates_table(names, result.coef[fixed], result.std_error[fixed], df, level)


def build_covariance_block(result: FitResult, names: Sequence[str]) -> pd.DataFrame:
    if len(names) > MAX_COVARIANCE:
        raise UsageError(
            f"The covariance of {len(names):,} coefficients is too large; the limit is "
            f"{MAX_COVARIANCE:,}. Ask for a block of it with cov_of(names)."
        )
    index_by_name = {name: index for index, name in enumerate(result.names)}
    for name in names:
        if name not in index_by_name:
            raise UsageError(
                f"There is no coefficient {name!r}. {format_suggestion(str(name), index_by_name)}"
            )
    indices = np.array([index_by_name[name] for name in names], np.int64)
    block = result.coefficients.covariance.compute_block(indices)
    aliased = result.coefficients.aliased[indices]
    block[aliased] = block[:, aliased] = np.nan
    index = pd.Index(names, name="term")
    return pd.DataFrame(block, index=index, columns=index)


def compute_information_criterion(result: FitResult, penalty_per_parameter: float) -> float:
    """Return -2 * loglik + penalty_per_parameter * (parameters, including any dispersion)."""
    return -2 * result.statistics.loglik + penalty_per_parameter * result.parameter_count

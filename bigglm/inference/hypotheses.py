"""Contrasts, and the joint Wald test of linear hypotheses."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special
from scipy.sparse.linalg import LinearOperator, cg

from bigglm.core.arrays import Floats, Ints, Mask
from bigglm.errors import UsageError
from bigglm.fitting.result import FitResult
from bigglm.inference.hypothesis_parser import Equations, HypothesisParser
from bigglm.inference.tables import MAX_COVARIANCE, build_estimates_table, compute_combinations
from bigglm.linalg.correlation import CorrelationFactor
from bigglm.linalg.covariance import Covariance
from bigglm.prediction.intervals import get_test_df, require_variances
from bigglm.prediction.undefined_counts import UndefinedCounts

_MAX_CG_ITERATIONS = 500
_NO_TEST = (np.nan, np.nan)


def build_contrast_table(result: FitResult, hypothesis: Any, level: float) -> pd.DataFrame:
    """Return a row per equation, whose estimate is its left side minus its right side."""
    equations = HypothesisParser(result, accepts_terms=False).parse_equations(hypothesis)
    require_variances(result, "This contrast", equations.rows.indices)
    values = equations.rows @ np.nan_to_num(result.coef) - equations.constants
    values, std_errors, counts = compute_combinations(result, values, equations.rows)
    counts.emit_warnings("contrast")
    return build_estimates_table(equations.labels, values, std_errors, get_test_df(result), level)


def run_wald_test(result: FitResult, hypothesis: Any) -> pd.Series:
    """Return the chi-square or F test of all equations. Redundant equations count once."""
    parser = HypothesisParser(result, accepts_terms=True)
    equations = parser.parse_equations(hypothesis)
    require_variances(result, "This Wald test", equations.rows.indices)
    independent_indices = _select_independent_equations(equations)
    rows = equations.rows[independent_indices]
    differences = rows @ np.nan_to_num(result.coef) - equations.constants[independent_indices]
    # The test of a whole term is that of its columns in the model without the aliased ones.
    is_equation = np.array([not parser.is_term(label) for label in equations.labels])
    counts = UndefinedCounts(
        int((result.find_non_estimable(equations.rows) & is_equation).sum()),
        int(np.isnan(result.compute_variances(rows)).sum()),
    )
    counts.emit_warnings("equation")
    test = (
        _compute_wald_test(result, rows, differences) if counts == UndefinedCounts() else _NO_TEST
    )
    if test is None:
        raise UsageError(
            "The covariance of these combinations is unknown or not positive definite, so they "
            "have no Wald test. The causes are nearly aliased coefficients or, with robust "
            "errors, too few clusters or levels with one row. Test fewer equations at once."
        )
    return pd.Series(
        {"statistic": test[0], "df": len(independent_indices), "p_value": test[1]}, dtype=float
    )


def compute_submodel_test(
    result: FitResult, tested: Mask, omitted: Mask, df: int
) -> tuple[float, float]:
    """Return the Wald statistic and p-value of `tested` in the model without `omitted`.

    Both masks are by coefficient. With the model-based covariance V, the submodel's estimates are
    b_t - V_to V_oo^-1 b_o: exactly for a linear model, and otherwise to first order. The result is
    NaN unless `df`, the rank that `tested` adds, is its number of unaliased coefficients, and
    their covariance is positive definite.
    """
    coefficients = result.coefficients
    identity = sparse.eye_array(len(tested), format="csr")
    rows, omitted_rows = (
        identity[np.flatnonzero(mask & ~coefficients.aliased)] for mask in (tested, omitted)
    )
    if not df or rows.shape[0] != df:
        return _NO_TEST
    if omitted_rows.shape[0]:
        if df + omitted_rows.shape[0] > MAX_COVARIANCE:
            raise UsageError(
                f"With cluster=, this test needs the covariance of {df + omitted_rows.shape[0]:,} "
                f"coefficients; the limit is {MAX_COVARIANCE:,}. Use type=3 or wald_test(term)."
            )
        factored = CorrelationFactor.from_covariance(
            coefficients.model_based.compute_cross_covariance(omitted_rows)
        )
        slopes = [
            factored.solve_system(row)
            for row in coefficients.model_based.compute_cross_covariance(rows, omitted_rows)
        ]
        rows = rows - sparse.csr_array(np.array(slopes)) @ omitted_rows
    if np.isnan(result.compute_variances(rows)).any():
        return _NO_TEST
    return _compute_wald_test(result, rows, rows @ np.nan_to_num(result.coef)) or _NO_TEST


def _compute_wald_test(
    result: FitResult, rows: Any, differences: Floats
) -> tuple[float, float] | None:
    """Return the statistic and p-value of independent `rows`; None for a singular covariance."""
    covariance = result.coefficients.covariance
    df = len(differences)
    denominator_df = get_test_df(result)
    if result.coefficients.separated.any():
        rows, differences = _isolate_separated_direction(covariance, rows, differences)
    solution = _solve_covariance(covariance, rows, differences)
    if solution is None:
        return None
    statistic = float(differences @ solution)
    if denominator_df is None:
        return statistic, float(special.chdtrc(df, statistic))
    return statistic / df, float(special.fdtrc(df, denominator_df, statistic / df))


def _isolate_separated_direction(
    covariance: Covariance, rows: Any, differences: Floats
) -> tuple[Any, Floats]:
    """Return an equivalent hypothesis with a separated baseline's variance in only one row.

    If all rows shared that unbounded variance, rounding would destroy their differences.
    """
    variances = covariance.compute_variances(rows)
    scale = variances**-0.5
    correlation_sums = covariance.compute_cross_covariance(rows, (scale @ rows)[None])[:, 0] * scale
    pivot = int(correlation_sums.argmax())
    multipliers = (
        covariance.compute_cross_covariance(rows, rows[[pivot]].toarray())[:, 0] / variances[pivot]
    )
    multipliers[pivot] = 0
    return rows - sparse.csr_array(multipliers[:, None]) @ rows[
        [pivot]
    ], differences - multipliers * differences[pivot]


def _solve_covariance(covariance: Covariance, rows: Any, differences: Floats) -> Floats | None:
    """Solve Cov(rows @ coef) x = differences. Return None if the covariance is singular."""
    if len(differences) <= MAX_COVARIANCE:
        factored = CorrelationFactor.from_covariance(covariance.compute_cross_covariance(rows))
        return None if factored.is_singular else factored.solve_system(differences)
    # A large factor's covariance is diagonal plus low rank, so conjugate gradients converge fast.
    std_errors = np.sqrt(covariance.compute_variances(rows))
    scaled = sparse.diags_array(1 / std_errors) @ rows
    correlation = LinearOperator(
        (len(differences), len(differences)),
        lambda x: covariance.compute_cross_covariance(scaled, (x @ scaled)[None]),
        dtype=float,
    )
    solution, status = cg(
        correlation, differences / std_errors, rtol=1e-8, maxiter=_MAX_CG_ITERATIONS
    )
    return None if status else solution / std_errors


def _select_independent_equations(equations: Equations) -> Ints:
    """Return the indices of a maximal independent subset, after checking consistency."""
    # Scale the columns, so that the units of the variables do not affect the rank.
    column_scales = abs(equations.rows).max(axis=0).toarray().ravel()
    rows = equations.rows @ sparse.diags_array(1 / np.where(column_scales > 0, column_scales, 1))
    products, constants = rows @ rows.T, equations.constants
    if products.nnz == np.count_nonzero(products.diagonal()) == len(constants):
        return np.arange(len(constants))
    if len(constants) > MAX_COVARIANCE:
        raise UsageError(
            f"These {len(constants):,} equations share coefficients; the limit for overlapping "
            f"equations is {MAX_COVARIANCE:,}. To test all coefficients of a term, pass its label."
        )
    factored = CorrelationFactor.from_covariance(products.toarray())
    if not len(factored.independent_indices):
        raise UsageError(
            f"{equations.labels[0]!r:.100} contains no coefficient, so it cannot be tested."
        )
    solution = factored.solve_system(constants)
    tolerance = 1e-9 * (abs(products) @ np.abs(solution) + np.abs(constants))
    for row in np.flatnonzero(np.abs(products @ solution - constants) > tolerance):
        raise UsageError(
            f"The equations are inconsistent: {equations.labels[row]!r:.100} contradicts the "
            "others. Correct or remove it."
        )
    return np.sort(factored.independent_indices)

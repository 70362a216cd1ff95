"""Analysis of deviance, equivalent to R's `anova` and `car::Anova`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bigglm.core.arrays import Floats
from bigglm.core.control import Control
from bigglm.errors import UsageError
from bigglm.execution.dataset import Dataset
from bigglm.fitting.result import FitResult
from bigglm.fitting.submodels import Submodel, fit_submodels
from bigglm.inference.hypotheses import compute_submodel_test
from bigglm.inference.summary_notes import PERFECT_FIT_MESSAGE
from bigglm.prediction.undefined_counts import emit_inference_warning
from bigglm.spec.features import Feature

_ANOVA_TYPES = {"1": 1, "2": 2, "3": 3, "I": 1, "II": 2, "III": 3}


def compute_anova(
    result: FitResult, anova_type: int | str, data: Dataset, client: Any, control: Control
) -> pd.DataFrame:
    if str(anova_type) not in _ANOVA_TYPES:
        raise UsageError(f"anova's type must be 1, 2 or 3, not {anova_type!r}.")
    result.reject_features(
        "An analysis of deviance", Feature.ELASTIC_NET, "Use compare(..., data=) on hold-out rows."
    )
    result.reject_features(
        "An analysis of deviance",
        Feature.FIRTH
        | Feature.PRIOR
        | Feature.BOUNDS
        | Feature.SMOOTHS
        | Feature.RANDOM_EFFECTS
        | Feature.GEE,
        "Test a term with wald_test(term).",
    )
    terms, all_terms = result.design.terms, frozenset(range(len(result.design.terms)))
    larger_models = []
    for index, term in enumerate(terms):
        containing_terms = {
            i for i, other in enumerate(terms) if set(term.variables) < set(other.variables)
        }
        term_sets_by_type = frozenset(range(index + 1)), all_terms - containing_terms, all_terms
        larger_models.append(term_sets_by_type[_ANOVA_TYPES[str(anova_type)] - 1])
    pairs = [(term_set - {index}, term_set) for index, term_set in enumerate(larger_models)]
    term_sets = list(
        dict.fromkeys(term_set for pair in pairs for term_set in pair if term_set != all_terms)
    )
    masks = [
        np.isin(result.predictors_design.term_indices, [-1, *term_set]) for term_set in term_sets
    ]
    submodels = dict(
        zip(term_sets, fit_submodels(result, masks, data, client, control), strict=True)
    )
    submodels[all_terms] = Submodel(result.statistics.deviance, result.rank)
    df = np.array(
        [submodels[larger].rank - submodels[smaller].rank for smaller, larger in pairs], np.int64
    )
    deviance_changes = np.array(
        [submodels[smaller].deviance - submodels[larger].deviance for smaller, larger in pairs]
    )
    table = compute_deviance_tests(df, deviance_changes.clip(0) * (df > 0), result)
    if result.spec.arguments.cluster:
        term_indices = result.predictors_design.term_indices
        tests = [
            compute_submodel_test(
                result, term_indices == index, ~np.isin(term_indices, [-1, *term_set]), term_df
            )
            for index, (term_set, term_df) in enumerate(zip(larger_models, df, strict=True))
        ]
        table = substitute_clustered_tests(table, tests)
    return table.set_axis(pd.Index([term.label for term in terms], name="term"))


def substitute_clustered_tests(
    table: pd.DataFrame, tests: Sequence[tuple[float, float]]
) -> pd.DataFrame:
    """Replace each row's deviance test, which assumes independent rows, by (statistic, p-value)."""
    statistics, p_values = np.reshape(tests, (-1, 2)).T
    if undefined_count := int((table["p_value"].notna() & np.isnan(p_values)).sum()):
        emit_inference_warning(
            f"With cluster=, these are Wald tests, and {undefined_count:,} of them cannot be "
            "computed: the clusters are too few, or the hypothesis does not set unaliased "
            "coefficients of the larger model to zero. Test fewer coefficients, or write the "
            "equations for wald_test."
        )
    return table.assign(statistic=statistics, p_value=p_values)


def compute_deviance_tests(
    df: Any, deviance_changes: Floats, largest: FitResult, is_scaled: bool = False
) -> pd.DataFrame:
    """Return chi-square tests, or F tests if the largest model estimates its dispersion.

    If `is_scaled`, `deviance_changes` are differences of -2 * loglik, and are not divided by the
    dispersion.
    """
    with np.errstate(all="ignore"):
        statistic = np.where(df == 0, np.nan, deviance_changes * np.sign(df))
        numerator_df = np.abs(df)
        statistic /= 1 if is_scaled else largest.statistics.dispersion
        if largest.is_perfect_fit:
            emit_inference_warning(PERFECT_FIT_MESSAGE)
            statistic[:] = np.nan
        if largest.estimates_dispersion and not is_scaled:
            statistic /= numerator_df
            p_values = special.fdtrc(numerator_df, largest.df_resid, statistic.clip(0))
        else:
            p_values = special.chdtrc(numerator_df, statistic.clip(0))
    return pd.DataFrame(
        {"df": df, "deviance": deviance_changes, "statistic": statistic, "p_value": p_values}
    )

"""Tables computed from the fit alone: random intercepts and the elastic net path."""

import numpy as np
import pandas as pd
from scipy import special

from bigglm.diagnostics.result import mark_approximate
from bigglm.diagnostics.sampling import select_ranks
from bigglm.fitting.result import FitResult
from bigglm.inference.hyperparameter_tables import (
    build_path_table,
    build_random_effects,
    build_validation_table,
)
from bigglm.inference.tables import build_estimates_table

# This many of the lowest and of the highest groups are always included.
EXTREME_COUNT = 5


def build_penalty_tables(result: FitResult) -> dict[str, pd.DataFrame]:
    tables, alpha = {}, result.hyperparameters.alpha
    if result.hyperparameters.random_sd:
        tables["random_effects"] = _tabulate_random_effects(result)
    if (path := result.hyperparameters.path) and len(path.alphas) > 1:
        slopes = build_path_table(result).loc[:, result.predictors_design.term_indices >= 0]
        tables["path"] = mark_approximate(slopes, "", alpha=alpha)
        tables["cv"] = mark_approximate(build_validation_table(result), "", alpha=alpha)
    return tables


def _tabulate_random_effects(result: FitResult) -> pd.DataFrame:
    """Tabulate about 200 order statistics of each term, however many groups it has."""
    design, standard_deviations, tables = result.design, result.hyperparameters.random_sd, {}
    effects_by_term, errors = build_random_effects(result), result.std_error
    for term in filter(design.is_random, design.terms):
        effects, labels = (
            np.asarray(effects_by_term[term.label], float),
            design.get_factor(term.variables[0]).labels,
        )
        count = len(effects)
        extreme_ranks = np.arange(1, min(EXTREME_COUNT, count) + 1)
        ranks = np.union1d(select_ranks(count), [extreme_ranks, count + 1 - extreme_ranks])
        indices = np.argsort(effects, kind="stable")[ranks - 1]
        error = (
            errors[term.start + indices]
            if standard_deviations[term.label]
            else np.zeros(len(indices))
        )
        table = build_estimates_table(
            [labels[index] for index in indices], effects[indices], error, None, 0.95
        )
        table = table.drop(columns=["statistic", "p_value"]).rename(columns={"estimate": "effect"})
        tables[term.label] = table.assign(
            rank=ranks, theoretical=special.ndtri((ranks - 0.5) / count)
        )
    group_counts = {label: len(effects) for label, effects in effects_by_term.items()}
    is_subset = any(len(tables[label]) < count for label, count in group_counts.items())
    note = (
        "About 200 of the groups are shown, at ranks across the whole range." if is_subset else ""
    )
    return mark_approximate(
        pd.concat(tables, names=["grouping", "group"]),
        note,
        sd=dict(standard_deviations),
        groups=group_counts,
    )

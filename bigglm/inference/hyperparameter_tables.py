"""Tables of the penalty path, the cross-validation results and the random effects."""

import numpy as np
import pandas as pd

from bigglm.errors import UsageError
from bigglm.fitting.result import FitResult
from bigglm.fitting.solution import PenaltyPath


def _get_penalty_path(result: FitResult) -> tuple[PenaltyPath, pd.Index]:
    if (path := result.hyperparameters.path) is None:
        raise UsageError(
            "The model has no regularization path. Fit it with ElasticNet('cv') or "
            "ElasticNet('path')."
        )
    return path, pd.Index(path.alphas, name="alpha")


def build_path_table(result: FitResult) -> pd.DataFrame:
    path, index = _get_penalty_path(result)
    return pd.DataFrame(path.coef, index, pd.Index(result.names, name="term"))


def build_validation_table(result: FitResult) -> pd.DataFrame:
    path, index = _get_penalty_path(result)
    columns = {
        "nonzero": np.count_nonzero(
            path.coef[:, result.predictors_design.term_indices >= 0], axis=1
        ),
        "mean_deviance": path.deviance / result.provenance.profile.weight,
        "cv_deviance": path.cv_deviance,
        "cv_std_error": path.cv_std_error,
    }
    return pd.DataFrame(columns, index)


def build_random_effects(result: FitResult) -> dict[str, pd.Series]:
    design, coef, effects = result.design, result.coefficients.centred, {}
    for term in filter(design.is_random, design.terms):
        index = pd.Index(design.get_factor(term.variables[0]).values.to_pandas(), name=term.label)
        values = coef[term.coefficient_slice][:-1] * bool(
            result.hyperparameters.random_sd[term.label]
        )
        effects[term.label] = pd.Series(values, index, name="effect")
    return effects

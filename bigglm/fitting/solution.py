"""The solution of a model before inference, and the hyperparameters that a result keeps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from bigglm.core.arrays import Floats, Mask
from bigglm.linalg.sandwich import Meat
from bigglm.optimize.requests import Solution
from bigglm.spec.model_spec import ModelSpec


@dataclass(frozen=True)
class PenaltyPath:
    """An elastic net's fits, in decreasing order of alpha.

    Attributes
    ----------
    coef : ndarray of shape (alphas, coefficients)
        On the scale of the original columns.
    cv_deviance, cv_std_error : ndarray of shape (alphas,)
        The held-out deviance per unit of weight, and its standard error over the folds; or NaN.
    """

    alphas: Floats
    coef: Floats
    deviance: Floats
    cv_deviance: Floats
    cv_std_error: Floats


@dataclass(frozen=True)
class Hyperparameters:
    """What a fit estimates besides its coefficients.

    Attributes
    ----------
    effective_df : float or None
        The coefficients' degrees of freedom, if a penalty makes them less than the rank.
    smoothing_parameters, edf, random_sd : mapping
        By the label of the smooth or grouping factor.
    likelihood_dispersion : float or None
        With an estimated Tweedie power, the dispersion that maximizes the likelihood. Standard
        errors use Pearson's instead, which is `FitStatistics.dispersion`.
    """

    effective_df: float | None = None
    alpha: float | None = None
    path: PenaltyPath | None = None
    smoothing_parameters: Mapping[str, float] = field(default_factory=dict)
    edf: Mapping[str, float] = field(default_factory=dict)
    random_sd: Mapping[str, float] = field(default_factory=dict)
    working_correlation: float | None = None
    likelihood_dispersion: float | None = None


@dataclass(frozen=True)
class ModelSolution:
    """The optimizers' solutions for the model and for its null model.

    Attributes
    ----------
    spec : ModelSpec
        With any estimated theta or power in its family.
    deviance : float
        Without penalties.
    coefficient_df : ndarray or None
        Each coefficient's effective degrees of freedom, under a penalty or constraint.
    untestable : ndarray of bool or None
        The coefficients whose standard errors are undefined.
    loglik, dispersion : float or None
        Given only where they do not follow from the deviance and the residuals.
    """

    spec: ModelSpec
    main: Solution
    null: Solution
    deviance: float
    coefficient_df: Floats | None = None
    untestable: Mask | None = None
    loglik: float | None = None
    dispersion: float | None = None
    meat: Meat | None = None
    hyperparameters: Hyperparameters = Hyperparameters()

    def estimate_dispersion(self, nobs: float) -> float:
        """Return the known dispersion, or Pearson's statistic over the residual df."""
        if (dispersion := self.dispersion or self.spec.family.fixed_dispersion) is not None:
            return dispersion
        assert self.main.aliased is not None
        is_estimated = ~self.main.aliased.undetermined_mask
        df = float((is_estimated if self.coefficient_df is None else self.coefficient_df).sum())
        pearson = self.deviance if self.spec.is_quadratic else self.main.pearson
        return max(pearson, 0.0) / float(nobs - df) if nobs > df else math.nan

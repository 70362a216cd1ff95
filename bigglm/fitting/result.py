"""The immutable result of a fit."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigglm.core.arrays import Floats, Mask
from bigglm.core.column_types import Types
from bigglm.design.design import Design
from bigglm.design.factors import Factor
from bigglm.design.layout import Layout
from bigglm.design.matrix import DesignMatrix
from bigglm.design.multi_predictor import MultiPredictorDesign
from bigglm.design.row_variance import RowVarianceFunction, build_row_variance
from bigglm.errors import DataError
from bigglm.fitting.categorical_likelihood import CategoricalLikelihood
from bigglm.fitting.likelihood_factory import build_likelihood_model, get_coefficient_names
from bigglm.fitting.provenance import Provenance
from bigglm.fitting.scalar_likelihood import ScalarLikelihood
from bigglm.fitting.solution import Hyperparameters, ModelSolution
from bigglm.linalg.covariance import Covariance, find_significant_entries
from bigglm.linalg.estimability import NullBasis
from bigglm.optimize.requests import Iteration
from bigglm.spec.features import Feature, reject_features
from bigglm.spec.model_spec import ModelSpec

# Represents the infinite standard error of a coefficient that has no finite estimate.
UNBOUNDED_ERROR = 1e6
# A robust variance below this fraction of the model-based one is rounding error.
_ZERO_VARIANCE_RATIO = 1e-10
# Residuals are rounding error if their squares are below these fractions of the null deviance
# and of the response's own squares.
_PERFECT_FIT_RATIO, _SQUARED_ROUNDING_ERROR = 1e-22, 1e-29


def mask_zero_variances(variances: Floats, model_based: Floats, ratio: float) -> Floats:
    """Return NaN for variances up to `ratio * model_based`, and for negative ones.

    A constant, such as a baseline's zero, has no model-based variance and keeps its own zero.
    """
    with np.errstate(invalid="ignore"):
        is_zero = (model_based > 0) & (variances <= ratio * model_based)
    return np.where(is_zero | (variances < 0) | (ratio == math.inf), np.nan, variances)


@dataclass(frozen=True)
class FitStatistics:
    """The scalar results of a fit.

    Attributes
    ----------
    nobs, row_count
        The number of fitted rows, with and without their frequency weights.
    dropped_by_column : mapping
        The number of dropped rows on which each column is missing.
    cluster_counts : sequence of int
        The number of clusters in each grouping.
    """

    nobs: float
    row_count: int
    n_dropped: int
    dropped_by_column: Mapping[str, int]
    deviance: float
    null_deviance: float
    dispersion: float
    loglik: float
    pass_count: int
    on_boundary: bool
    cluster_counts: Sequence[int] = ()


@dataclass(frozen=True)
class Coefficients:
    """The estimates with their covariance.

    Attributes
    ----------
    centred : ndarray
        The coefficients of the dense columns minus their `centres`, which keeps predictions
        accurate. An aliased coefficient is zero.
    covariance : Covariance
        Of the uncentred coefficients, including the dispersion.
    bread : Covariance or None
        The inverse information times the dispersion, if `covariance` is robust or withheld.
    null_basis : NullBasis or None
        The directions that the design does not identify, if any column is aliased.
    """

    centred: Floats
    centres: Floats
    aliased: Mask
    separated: Mask
    covariance: Covariance
    bread: Covariance | None = None
    null_basis: NullBasis | None = None

    @property
    def model_based(self) -> Covariance:
        return self.bread or self.covariance

    @classmethod
    def from_solution(
        cls, solution: ModelSolution, design: MultiPredictorDesign, dispersion: float
    ) -> Coefficients:
        """Choose the solution that R reports, in which each aliased coefficient is zero."""
        main, uncentring = solution.main, design.uncentring_matrix
        unbounded, column_norms = main.unbounded, main.column_norms
        assert not (unbounded is None or column_norms is None)
        aliased, bread = main.resolve_aliasing()
        # The reported covariance, followed by the model-based one if that differs.
        covariances = [
            Covariance(bread.diagonal_part * dispersion, bread.root * np.sqrt(dispersion))
        ]
        if solution.meat:
            covariances.insert(0, solution.meat.compute_sandwich(bread))
        if solution.untestable is not None:
            diagonal = np.where(solution.untestable, np.nan, covariances[0].diagonal_part)
            covariances = [replace(covariances[0], diagonal_part=diagonal), covariances[-1]]
        covariances = [replace(matrix, root=uncentring @ matrix.root) for matrix in covariances]
        separated = np.zeros(design.size, bool)
        if unbounded:
            divergent = aliased.remove_from(
                Covariance(unbounded.axis_mask.astype(float), unbounded.vectors)
            )
            centred = divergent.root * find_significant_entries(divergent.root, column_norms)
            directions = uncentring @ centred
            # Uncentring can cancel the intercept's entry in a direction.
            directions *= np.abs(directions) > 1e-6 * abs(uncentring) @ np.abs(centred)
            separated = (divergent.diagonal_part > 0) | directions.any(axis=1)
            inflation = Covariance(
                divergent.diagonal_part * UNBOUNDED_ERROR**2, directions * UNBOUNDED_ERROR
            )
            covariances = [matrix.add_covariance(inflation) for matrix in covariances]
        null_basis = None
        if aliased:
            scales = column_norms / math.sqrt(main.norm_weight)
            centres = design.matrix.coefficient_centres[design.column_indices]
            null_basis = NullBasis.from_null_space(aliased, scales, centres)
        return cls(
            main.coef - aliased.compute_component(main.coef),
            design.matrix.centres,
            aliased.undetermined_mask,
            separated,
            covariances[0],
            covariances[1] if len(covariances) > 1 else None,
            null_basis,
        )


@dataclass(frozen=True)
class FitResult:
    """Everything that a `Model` stores. It holds no rows."""

    spec: ModelSpec
    design: Design
    types: Types
    response_levels: Factor | None
    coefficients: Coefficients
    statistics: FitStatistics
    history: tuple[Iteration, ...]
    provenance: Provenance
    hyperparameters: Hyperparameters

    @functools.cached_property
    def scoring_spec(self) -> ModelSpec:
        """`spec` without the cluster, fold and time columns, which scoring does not read."""
        return replace(self.spec, groupings=(), groups_by_row_values=False, time=None)

    @functools.cached_property
    def matrix(self) -> DesignMatrix:
        return DesignMatrix(Layout(self.design), self.coefficients.centres)

    @property
    def coef(self) -> Floats:
        """The uncentred coefficients: those in `names`, followed by any random effects."""
        uncentred = self.predictors_design.uncentring_matrix @ self.coefficients.centred
        return np.where(self.coefficients.aliased, np.nan, uncentred)

    @property
    def std_error(self) -> Floats:
        variances = self._mask_undefined(Covariance.compute_diagonal)
        return np.where(self.coefficients.aliased, np.nan, np.sqrt(variances))

    def compute_variances(self, rows: Any) -> Floats:
        """Return the variances of `rows @ coef`, with NaN where they support no test."""
        return self._mask_undefined(lambda covariance: covariance.compute_variances(rows))

    def _mask_undefined(self, compute: Callable[[Covariance], Floats]) -> Floats:
        variances = compute(self.coefficients.covariance)
        if not (self.spec.is_robust or self.is_perfect_fit):
            return variances
        reference = compute(self.coefficients.model_based)
        return mask_zero_variances(variances, reference, self.zero_variance_ratio)

    @property
    def zero_variance_ratio(self) -> float:
        """A variance counts as zero up to this multiple of the model-based variance."""
        if self.is_perfect_fit:
            return math.inf
        if self.spec.family.fixed_dispersion is None:
            return _ZERO_VARIANCE_RATIO
        # A fixed dispersion can be far above the true one, as for Poisson rates in small units.
        return _ZERO_VARIANCE_RATIO * min(self.statistics.deviance / self.statistics.nobs, 1)

    @functools.cached_property
    def is_perfect_fit(self) -> bool:
        """Whether the variances are estimated from residuals that are only rounding error."""
        statistics, likelihood = self.statistics, self.likelihood
        uses_residuals = self.spec.family.fixed_dispersion is None or self.spec.is_robust
        if not (uses_residuals and isinstance(likelihood, ScalarLikelihood) and self.df_resid > 0):
            return False
        mean = likelihood.response_model.mean
        with np.errstate(all="ignore"):
            squares = mean**2 / self.spec.family.variance(np.array([mean]))[0]
        limit = _SQUARED_ROUNDING_ERROR * self.provenance.profile.weight * np.nan_to_num(squares)
        limit += _PERFECT_FIT_RATIO * np.nan_to_num(statistics.null_deviance, posinf=0)
        residual = statistics.deviance
        if self.spec.family.fixed_dispersion is None:
            residual = statistics.dispersion * self.df_resid
        return bool(residual <= limit)

    def find_non_estimable(self, rows: Any) -> Mask:
        """Return, for each dense or sparse row, whether `row @ coef` is not identified."""
        null_basis = self.coefficients.null_basis
        if null_basis is None:
            return np.zeros(rows.shape[0], bool)
        return null_basis.find_non_estimable(rows @ self.predictors_design.uncentring_matrix)

    @functools.cached_property
    def likelihood(self) -> ScalarLikelihood | CategoricalLikelihood:
        return build_likelihood_model(
            self.spec, self.matrix, self.provenance.profile, self.response_levels
        )

    @functools.cached_property
    def predictors_design(self) -> MultiPredictorDesign:
        return self.likelihood.predictors_design

    @functools.cached_property
    def names(self) -> list[str]:
        return get_coefficient_names(self.spec, self.design, self.response_levels)

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(~self.coefficients.aliased[: len(self.names)]))

    @property
    def df_resid(self) -> float:
        return self.statistics.nobs - self._effective_df

    @property
    def _effective_df(self) -> float:
        effective_df = self.hyperparameters.effective_df
        return self.rank if effective_df is None else effective_df

    @property
    def estimates_dispersion(self) -> bool:
        """Whether the dispersion counts as a parameter. In GEE it does not."""
        return self.spec.family.fixed_dispersion is None and not self.spec.arguments.correlation

    @property
    def likelihood_dispersion(self) -> float:
        """The dispersion of the fitted distribution, as its density and quantiles need it."""
        return self.hyperparameters.likelihood_dispersion or self.statistics.dispersion

    @property
    def parameter_count(self) -> float:
        """The number of parameters in the AIC, including the dispersion and variances."""
        other_count = (
            self.estimates_dispersion
            + len(self.spec.estimated_family_parameters)
            + len(self.hyperparameters.random_sd)
        )
        return self._effective_df + other_count

    def build_row_variance(self, covariance: Covariance) -> RowVarianceFunction:
        return build_row_variance(self.matrix, covariance, bool(self.coefficients.separated.any()))

    def reject_features(self, operation: str, unsupported: Feature, remedy: str) -> None:
        """Raise `UsageError` if the model has a feature that is `unsupported` by `operation`."""
        reject_features(self.spec.features, operation, unsupported, remedy)

    def require_fitted_rows(self, deviance: float) -> None:
        """Refuse rows whose `deviance` at the coefficients differs from the fitted one."""
        fitted = self.statistics
        # Without an intercept, the null model's means may be out of range.
        rounding_error = 1e-12 * np.nan_to_num(fitted.null_deviance, posinf=0)
        if not abs(deviance - fitted.deviance) <= 1e-7 * fitted.deviance + rounding_error:
            raise DataError(
                "These are not the rows that the model was fitted to: their deviance is "
                f"{deviance:.9g}, not {fitted.deviance:.9g}. Pass the same data, or refit first."
            )

    @property
    def deviance_explained(self) -> float:
        deviance, null_deviance = self.statistics.deviance, self.statistics.null_deviance
        return 1 - deviance / null_deviance if null_deviance else math.nan

    def compute_r_squared(self, adjusted: bool = False) -> float:
        if not self.spec.is_quadratic or (adjusted and self.df_resid <= 0):
            return math.nan
        null_df = self.statistics.nobs - self.design.formula.has_intercept
        return 1 - (1 - self.deviance_explained) * (null_df / self.df_resid if adjusted else 1)

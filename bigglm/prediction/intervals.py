"""Variances, confidence intervals and prediction intervals of per-row predictions."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from bigglm.core.arrays import Floats, Ints
from bigglm.core.columns import Batch
from bigglm.design.layout import EncodedColumns
from bigglm.design.model_frame import require_non_negative
from bigglm.design.row_variance import RowVarianceFunction
from bigglm.errors import UsageError, require_choice
from bigglm.families.links import IDENTITY, Link
from bigglm.fitting.result import FitResult, mask_zero_variances
from bigglm.formula.evaluation import evaluate_expression
from bigglm.formula.nodes import Node, get_column_names
from bigglm.linalg.covariance import Covariance
from bigglm.prediction.predictor import Predictor
from bigglm.prediction.response_scale import build_response, iterate_spans
from bigglm.prediction.undefined_counts import UndefinedCounts
from bigglm.spec.features import Feature


def get_test_df(result: FitResult) -> float | None:
    """Return the degrees of freedom of t and F tests, or None if z and chi-square apply."""
    if result.spec.arguments.cluster and not result.spec.arguments.correlation:
        # A third count is that of the intersection of two cluster columns.
        return min(result.statistics.cluster_counts[:2]) - 1
    return result.df_resid if result.estimates_dispersion else None


def get_effective_df(result: FitResult) -> float:
    """Return the model's effective degrees of freedom: the rank, reduced by any penalty."""
    return result.statistics.nobs - result.df_resid


def require_variances(
    result: FitResult, operation: str, indices: Ints | slice = slice(None)
) -> None:
    """Raise `UsageError` if the fit has no variance for any coefficient in `indices`."""
    if np.isnan(result.coefficients.covariance.diagonal_part[indices]).any():
        penalty_reason = "Penalized estimates are biased by design, and have no standard errors."
        result.reject_features(
            operation,
            Feature.ELASTIC_NET,
            f"{penalty_reason} Use prior=NormalPrior(scale) instead.",
        )
        bound_reason = "A coefficient that lies on its bound has no standard error."
        result.reject_features(
            operation, Feature.BOUNDS, f"{bound_reason} Make it an offset, and fit again."
        )


def compute_critical_value(level: float, df: float | None) -> float:
    """Return the two-sided quantile of t with `df` degrees of freedom, or of z for None."""
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise UsageError(f"level must be a float between 0 and 1, such as 0.95, not {level!r}.")
    tail = (1 - level) / 2
    return -float(special.ndtri(tail) if df is None else special.stdtrit(df, tail))


def build_intervals(
    result: FitResult, predictor: Predictor, interval_type: str, level: float
) -> Intervals | CategoricalIntervals:
    require_choice("interval type", interval_type, ("confidence", "prediction"))
    family, quantile = result.spec.family, compute_critical_value(level, get_test_df(result))
    if interval_type == "prediction" and not family.has_normal_errors:
        raise UsageError(
            f"interval='prediction' needs the gaussian family, not {family}. "
            "interval='confidence' bounds the mean in any family."
        )
    require_variances(result, "An interval")
    if predictor.categorical_likelihood:
        return CategoricalIntervals.from_result(result, predictor, quantile)
    return Intervals.from_result(result, predictor, interval_type, quantile)


@dataclass(frozen=True)
class _CheckedVariance:
    """A row's variance, or NaN where it is at most `ratio` times the model-based variance."""

    variance: RowVarianceFunction
    model_based: RowVarianceFunction
    ratio: float

    def __call__(self, columns: EncodedColumns, row_count: int) -> Floats:
        variances = self.variance(columns, row_count)
        reference = self.model_based(columns, row_count)
        return mask_zero_variances(variances, reference, self.ratio)


def _build_row_variance(
    result: FitResult, transform: Callable[[Covariance], Covariance] = lambda covariance: covariance
) -> RowVarianceFunction:
    """`transform` maps a covariance of the coefficients to one of the design's columns."""
    variance = result.build_row_variance(transform(result.coefficients.covariance))
    if not (result.spec.is_robust or result.is_perfect_fit):
        return variance
    model_based = result.build_row_variance(transform(result.coefficients.model_based))
    return _CheckedVariance(variance, model_based, result.zero_variance_ratio)


def _transform_covariance(mapping: Any, covariance: Covariance) -> Covariance:
    """Return the covariance of `mapping @ coef`, for a sparse `mapping`."""
    links = None if covariance.cluster_loadings is None else mapping @ covariance.cluster_loadings
    return replace(
        covariance,
        diagonal_part=(mapping * mapping) @ covariance.diagonal_part,
        root=mapping @ covariance.root,
        cluster_loadings=links,
    )


def _count_undefined_variances(eta: Floats, variances: Floats) -> UndefinedCounts:
    """Count the rows, along the last axis, that have a prediction but no variance."""
    is_undefined = np.atleast_2d(np.isnan(variances) & ~np.isnan(eta)).any(axis=0)
    return UndefinedCounts(undefined_variance=int(is_undefined.sum()))


@dataclass(frozen=True)
class Intervals:
    """Maps a batch to an array (3, rows): predictions, lower bounds and upper bounds."""

    predictor: Predictor
    link: Link
    variance: RowVarianceFunction
    quantile: float
    # For a prediction interval: the variance of a new response of unit weight, and the weights.
    residual_variance: float | None = None
    weights: Node | None = None

    @classmethod
    def from_result(
        cls, result: FitResult, predictor: Predictor, interval_type: str, quantile: float
    ) -> Intervals:
        spec, variance = result.spec, _build_row_variance(result)
        if interval_type == "confidence":
            return cls(predictor, spec.link, variance, quantile)
        if predictor.link is None and spec.link != IDENTITY:
            raise UsageError(
                "interval='prediction' bounds a response, so it needs type='response', not 'link'."
            )
        residual_variance = result.statistics.dispersion
        return cls(predictor, spec.link, variance, quantile, residual_variance, result.spec.weights)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.predictor.columns, *get_column_names(self.weights)]))

    def __call__(self, batch: Batch) -> tuple[Floats, UndefinedCounts]:
        eta, columns, counts = self.predictor.compute_linear_predictor(batch)
        with np.errstate(all="ignore"):
            variance = self.variance(columns, batch.row_count)
        counts += _count_undefined_variances(eta, variance)
        return self._compute_bounds(batch, eta, variance), counts

    def _compute_bounds(self, batch: Batch, eta: Floats, variance: Floats) -> Floats:
        centre = self.predictor.to_output_scale(eta)
        with np.errstate(all="ignore"):
            if self.residual_variance is not None:
                variance *= self.link.derivative(eta) ** 2
                half_width = self.quantile * np.sqrt(
                    variance + self.residual_variance / self._evaluate_weights(batch)
                )
                return np.stack([centre, centre - half_width, centre + half_width])
            half_width = self.quantile * np.sqrt(variance)
            if self.predictor.link is None:
                return np.stack([eta, eta - half_width, eta + half_width])
            bounds = [
                self._transform_bound(bound, eta) for bound in (eta - half_width, eta + half_width)
            ]
        return np.stack([centre, np.minimum(*bounds), np.maximum(*bounds)])

    def _transform_bound(self, bound: Floats, eta: Floats) -> Floats:
        """Apply the inverse link to `bound`, clipped at the link's domain boundary or pole."""
        low, high = self.link.get_predictor_domain(self.link.means)
        bound = np.where((eta < low) | (eta > high), np.nan, bound.clip(low, high))
        if not np.isfinite(self.link.inverse(np.zeros(1))).all():
            bound = np.where(bound * eta <= 0, np.copysign(0, eta), bound)
        return self.link.inverse(bound)

    def _evaluate_weights(self, batch: Batch) -> Floats | float:
        if self.weights is None:
            return 1.0
        column = evaluate_expression(self.weights, self.predictor.convert_types(batch), {})
        weight = require_non_negative("weight", self.weights, column, batch, column.missing)
        return weight if column.missing is None else np.where(column.missing, np.nan, weight)


@dataclass(frozen=True)
class CategoricalIntervals:
    """Intervals of class probabilities, built on the log odds by the delta method."""

    predictor: Predictor
    # Keyed by (j, k) with j <= k: the variance of (eta_j + eta_k) / 2.
    variances: Mapping[tuple[int, int], RowVarianceFunction]
    quantile: float

    @classmethod
    def from_result(
        cls, result: FitResult, predictor: Predictor, quantile: float
    ) -> CategoricalIntervals:
        maps, variances = result.predictors_design.maps, {}
        for j, k in itertools.combinations_with_replacement(range(len(maps)), 2):
            transform = functools.partial(_transform_covariance, (maps[j] + maps[k]) / 2)
            variances[j, k] = _build_row_variance(result, transform)
        return cls(predictor, variances, quantile)

    @property
    def columns(self) -> list[str]:
        return self.predictor.columns

    def __call__(self, batch: Batch) -> tuple[Floats, UndefinedCounts]:
        eta, columns, counts = self.predictor.compute_linear_predictor(batch)
        centre = self.predictor.to_output_scale(eta)
        bounds = np.empty((2, *centre.shape))
        with np.errstate(all="ignore"):
            for span in iterate_spans(batch.row_count, len(eta)):
                bounds[..., span] = self._compute_bounds(
                    np.nan_to_num(eta[:, span]), columns.take(span)
                )
        # A probability of exactly 0 or 1 has no log odds, whatever its variance.
        counts += _count_undefined_variances(np.where(centre % 1, centre, np.nan), bounds[0])
        return np.concatenate([centre, *np.where(np.isnan(centre), np.nan, bounds)]), counts

    def _compute_bounds(self, eta: Floats, columns: EncodedColumns) -> Floats:
        predictor_count, row_count = eta.shape
        pair_variances = np.empty((predictor_count, predictor_count, row_count))
        signed_quantiles = self.quantile * np.array([[[-1]], [[1]]])
        for (j, k), variance in self.variances.items():
            pair_variances[j, k] = pair_variances[k, j] = variance(columns, row_count)
        variances = np.einsum("jji->ji", pair_variances)
        if self.predictor.link is None or self.predictor.categorical_likelihood is None:
            return np.asarray(eta + signed_quantiles * np.sqrt(variances))
        covariance = 2 * pair_variances - (variances + variances[:, None]) / 2
        response = build_response(
            self.predictor.categorical_likelihood.family, self.predictor.link, eta
        )
        # Summing the other classes avoids the cancellation in 1 - p.
        complement_matrix = 1 - np.eye(predictor_count + 1)
        complement = complement_matrix @ response.values
        complement_derivatives = np.tensordot(complement_matrix, response.first_derivatives, 1)
        log_odds_derivatives = (
            response.first_derivatives / response.values[:, None]
            - complement_derivatives / complement[:, None]
        )
        std_errors = np.sqrt(
            np.einsum("cji,jki,cki->ci", log_odds_derivatives, covariance, log_odds_derivatives)
        )
        return np.asarray(
            special.expit(np.log(response.values / complement) + signed_quantiles * std_errors)
        )

"""Residuals, leverage and Cook's distance; with frequency weights, those of one copy."""

from dataclasses import dataclass, replace

import numpy as np

from bigglm.core.arrays import Floats, Ints
from bigglm.core.columns import Batch, union_masks
from bigglm.design.row_variance import RowVarianceFunction
from bigglm.errors import require_choice
from bigglm.fitting.result import UNBOUNDED_ERROR, FitResult
from bigglm.formula.evaluation import evaluate_expression
from bigglm.formula.levels import to_factor
from bigglm.formula.operators import to_floats
from bigglm.prediction.intervals import get_effective_df
from bigglm.prediction.labeled_rows import LabeledRowBuilder, LabeledRows
from bigglm.prediction.predictions import RowFunction
from bigglm.prediction.undefined_counts import UndefinedCounts
from bigglm.spec.features import Feature

_WEIGHTED_TYPES, _UNWEIGHTED_TYPES = ("deviance", "pearson"), ("response", "working")
# Rounding error leaves a leverage of exactly 1 about this far from 1.
_MAX_LEVERAGE = 1 - 1e-10


def build_residual_function(result: FitResult, residual_type: str, unseen: str) -> RowFunction:
    require_choice("type of residual", residual_type, _WEIGHTED_TYPES + _UNWEIGHTED_TYPES)
    if residual_type == "working":
        result.reject_features("A working residual", Feature.CLASSES, "Use type='response'.")
    row_builder = LabeledRowBuilder.from_result(result, unseen)
    response_levels = result.response_levels
    is_by_class = row_builder.predictor.categorical_likelihood and residual_type != "deviance"
    heading = response_levels.labels if response_levels and is_by_class else "residual"
    compute = _ResidualFunction(row_builder, residual_type)
    return RowFunction("residuals", heading, result.scoring_spec.columns, result.types, compute)


def build_influence_function(result: FitResult, unseen: str) -> RowFunction:
    remedy = "Large values of residuals(data) show the rows that fit worst."
    result.reject_features("A row's leverage", Feature.CLASSES | Feature.CORRELATED_ROWS, remedy)
    compute = _InfluenceFunction(
        LabeledRowBuilder.from_result(result, unseen), Influence.from_result(result)
    )
    names = ("leverage", "cooks_distance")
    return RowFunction("influence", names, result.scoring_spec.columns, result.types, compute)


def compute_residuals(labeled_rows: LabeledRows, residual_type: str) -> Floats:
    """Return residuals of shape (rows,), or (classes, rows) for a categorical family.

    Deviance residuals always have shape (rows,), and are unsigned with more than two classes.
    """
    family = labeled_rows.spec.family
    with np.errstate(all="ignore"):
        if residual_type == "deviance":
            magnitude = np.sqrt(
                labeled_rows.terms.deviance.clip(0) * _get_prior_weights(labeled_rows)
            )
            return np.asarray(np.where(labeled_rows.y < labeled_rows.mean, -magnitude, magnitude))
        if family.has_classes:
            raw_residual = _compute_class_residuals(labeled_rows.y, labeled_rows.probabilities)
            variance = labeled_rows.probabilities
        else:
            raw_residual = labeled_rows.y - labeled_rows.mean
            variance = family.variance(labeled_rows.mean)
        if residual_type == "pearson":
            return np.where(
                raw_residual == 0,
                0.0,
                raw_residual / np.sqrt(variance / _get_prior_weights(labeled_rows)),
            )
        return (
            raw_residual
            if residual_type == "response"
            else raw_residual / labeled_rows.spec.link.derivative(labeled_rows.eta)
        )


def _compute_class_residuals(y: Floats, probabilities: Floats) -> Floats:
    return np.where(
        np.isnan(y), np.nan, (np.arange(len(probabilities))[:, None] == y) - probabilities
    )


def _get_prior_weights(labeled_rows: LabeledRows) -> Floats:
    return (
        labeled_rows.weight
        if labeled_rows.frame.frequency is None
        else labeled_rows.weight / labeled_rows.frame.frequency
    )


@dataclass(frozen=True)
class Influence:
    """Maps `LabeledRows` to an array (2, rows): leverage and Cook's distance."""

    variance: RowVarianceFunction
    dispersion: float
    # The effective degrees of freedom.
    rank: float
    has_separation: bool

    @classmethod
    def from_result(cls, result: FitResult) -> Influence:
        coefficients, dispersion = result.coefficients, result.statistics.dispersion
        variance = result.build_row_variance(coefficients.model_based)
        return cls(
            variance, dispersion, get_effective_df(result), bool(coefficients.separated.any())
        )

    def __call__(self, labeled_rows: LabeledRows) -> Floats:
        variance = self.variance(labeled_rows.columns, len(labeled_rows)).clip(0)
        if self.has_separation:
            # The working weight of a separated row tends to zero, and so does its leverage.
            variance[variance > UNBOUNDED_ERROR] = 0
        with np.errstate(all="ignore"):
            leverage = (
                _get_prior_weights(labeled_rows)
                * labeled_rows.terms.expected
                * variance
                / self.dispersion
            )
            scaled_distance = (
                compute_residuals(labeled_rows, "pearson") / (1 - leverage)
            ) ** 2 * leverage
            distance = scaled_distance / (self.dispersion * self.rank)
        return np.stack([leverage, np.where(leverage < _MAX_LEVERAGE, distance, np.nan)])


@dataclass(frozen=True)
class _InfluenceFunction:
    row_builder: LabeledRowBuilder
    influence: Influence

    def __call__(self, batch: Batch) -> tuple[Floats, UndefinedCounts]:
        labeled_rows = self.row_builder(batch)
        zero_weight_indices = _find_zero_weight_rows(self.row_builder, batch, labeled_rows)
        return _scatter_to_batch(
            self.influence(labeled_rows), labeled_rows, batch, zero_weight_indices
        ), labeled_rows.undefined_counts


@dataclass(frozen=True)
class _ResidualFunction:
    row_builder: LabeledRowBuilder
    residual_type: str

    def __call__(self, batch: Batch) -> tuple[Floats, UndefinedCounts]:
        labeled_rows = self.row_builder(batch)
        zero_weight_indices = _find_zero_weight_rows(self.row_builder, batch, labeled_rows)
        values = _scatter_to_batch(
            compute_residuals(labeled_rows, self.residual_type),
            labeled_rows,
            batch,
            zero_weight_indices,
        )
        if self.residual_type in _UNWEIGHTED_TYPES and len(zero_weight_indices):
            valid_indices, residuals = self._compute_zero_weight_residuals(
                batch.take(zero_weight_indices)
            )
            values[..., zero_weight_indices] = np.nan
            values[..., zero_weight_indices[valid_indices]] = residuals
        return values, labeled_rows.undefined_counts

    def _compute_zero_weight_residuals(self, batch: Batch) -> tuple[Ints, Floats]:
        """Return the indices of the rows that can be predicted, and their residuals.

        Rows of zero weight are not validated by the fit, so they may contain any value.
        """
        frame_builder = self.row_builder.frame_builder
        spec, batch = frame_builder.spec, self.row_builder.predictor.convert_types(batch)
        columns = (
            evaluate_expression(node, batch, frame_builder.transform_states)
            for node in spec.expressions
        )
        is_invalid = union_masks(*(column.find_invalid_rows() for column in columns))
        valid_indices = (
            np.arange(batch.row_count) if is_invalid is None else np.flatnonzero(~is_invalid)
        )
        batch = batch.take(valid_indices)
        predictor = replace(self.row_builder.predictor, offsets=spec.offsets, unseen="nan")
        eta, link = predictor.predict(batch)[0], spec.link
        response, *failures = (
            evaluate_expression(node, batch, frame_builder.transform_states)
            for node in spec.response
        )
        with np.errstate(all="ignore"):
            if frame_builder.response_levels is not None:
                response = to_factor(response)
                levels = frame_builder.response_levels.lookup_levels(response.levels)[
                    response.values
                ]
                y = np.where(levels < 0, np.nan, levels)
            else:
                y = to_floats(response) / (
                    to_floats(response) + to_floats(*failures) if failures else 1
                )
            means = replace(predictor, link=link).to_output_scale(eta)
            raw_residual = (
                _compute_class_residuals(y, means)
                if predictor.categorical_likelihood
                else y - means
            )
            return (
                valid_indices,
                raw_residual
                if self.residual_type == "response"
                else raw_residual / link.derivative(eta),
            )


def _find_zero_weight_rows(
    row_builder: LabeledRowBuilder, batch: Batch, labeled_rows: LabeledRows
) -> Ints:
    """Return the rows excluded only because a weight or the number of trials is zero."""
    spec = row_builder.frame_builder.spec
    count_nodes = spec.response if len(spec.response) > 1 else ()
    if labeled_rows.retained_indices is None or not (spec.weight_expressions or count_nodes):
        return np.empty(0, np.int64)
    excluded_indices = np.delete(np.arange(batch.row_count), labeled_rows.retained_indices)
    batch = row_builder.predictor.convert_types(batch.take(excluded_indices))
    values = {
        node: evaluate_expression(node, batch, row_builder.frame_builder.transform_states)
        for node in spec.expressions
    }
    weights = [to_floats(values[node]) for node in spec.weight_expressions]
    if count_nodes:
        weights.append(np.add(*(to_floats(values[node]) for node in count_nodes)))
    has_zero_weight = (np.stack(weights) == 0).any(axis=0)
    missing = union_masks(*(column.missing for column in values.values()))
    return np.asarray(
        excluded_indices[has_zero_weight if missing is None else has_zero_weight & ~missing]
    )


def _scatter_to_batch(
    values: Floats, labeled_rows: LabeledRows, batch: Batch, zero_weight_indices: Ints
) -> Floats:
    """Expand `values` to all rows of `batch`: 0 at zero weight, NaN for other excluded rows."""
    if labeled_rows.retained_indices is None:
        return values
    scattered = np.full((*values.shape[:-1], batch.row_count), np.nan)
    scattered[..., labeled_rows.retained_indices], scattered[..., zero_weight_indices] = values, 0.0
    return scattered

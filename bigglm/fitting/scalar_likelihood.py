"""The likelihood of a model with one linear predictor: its deviance, score X'u and X'WX."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bigglm.core.arrays import Floats, Mask
from bigglm.core.buffers import allocate_scratch
from bigglm.design.blocks import Block
from bigglm.design.data_profile import DataProfile
from bigglm.design.matrix import ColumnPointers, DesignMatrix, ProductAccumulator
from bigglm.design.multi_predictor import MultiPredictorDesign
from bigglm.families.base import RowTerms
from bigglm.families.likelihood import ResponseModel
from bigglm.fitting.passes import Accumulator, PassRequest, PassResult
from bigglm.fitting.tiles import Tile, iterate_tiles
from bigglm.optimize.requests import (
    DomainViolation,
    EvaluationRequest,
    EvaluationResponse,
    EvaluationResult,
    Problem,
    ScoreResult,
)

# The next three are multiples of the IRLS weight at the mean response.
_CLIPPED_WEIGHT_RANGE = (1e-3, 1e6)
# A diverging row with a smaller score has reached its asymptote.
_ASYMPTOTE_TOLERANCE = 1e-14
_MAX_BOUNDARY_WEIGHT = 1e8


class RowAdjustment(Protocol):
    """Changes each row's likelihood terms, as Firth's penalty does."""

    def adjust_terms(self, tile: Tile, eta: Floats, terms: RowTerms) -> tuple[RowTerms, float]:
        """Return the new terms, and the weighted sum of what they add to the deviance."""


@dataclass(frozen=True)
class ScalarLikelihood:
    """The `LikelihoodModel` of a family with one linear predictor."""

    matrix: DesignMatrix
    response_model: ResponseModel
    row_adjustment: RowAdjustment | None = None

    @property
    def predictors_design(self) -> MultiPredictorDesign:
        return MultiPredictorDesign.from_matrix(self.matrix)

    @property
    def is_canonical(self) -> bool:
        """Whether the observed information equals the expected information."""
        model = self.response_model
        return model.family.is_canonical(model.link) and self.row_adjustment is None

    def describe_problem(self, profile: DataProfile) -> Problem:
        model = self.response_model
        return Problem(
            self.matrix.size,
            self.matrix.layout.design.term_starts,
            profile.nobs,
            link_scale=model.link_scale,
            deviance_scale=profile.weight * model.weight * model.link_scale**2,
            is_quadratic=model.is_quadratic,
            estimates_dispersion=model.family.fixed_dispersion is None,
            allows_boundary_optimum=model.allows_boundary_optimum,
        )

    def create_accumulator(self, request: PassRequest) -> Accumulator:
        return _ScalarAccumulator(self, request)

    def build_response(self, request: EvaluationRequest, result: PassResult) -> EvaluationResponse:
        matrix, basis, products = self.matrix, request.basis, result.products
        if result.boundary_distance <= 0:
            return DomainViolation(min(result.feasible_fraction, 0.999))
        if request.is_score_only:
            score = matrix.contract_vector(result.get_score(0, matrix.expanded_size))
            if not math.isfinite(result.deviance + score.sum()):
                return DomainViolation(1.0)
            return ScoreResult(result.deviance, result.pearson, score)
        observed = products.get("observed")
        if observed is None or not math.isfinite(
            result.deviance + observed.gram.sum() + observed.score.sum()
        ):
            return DomainViolation(1.0)
        information = non_diverging = matrix.extract_information(observed, basis)
        if "diverging" in products:
            information += matrix.extract_information(products["diverging"], basis)
        expected = None
        if "expected" in products:
            expected = matrix.extract_information(products["expected"], basis)
        elif self.is_canonical and not request.barrier and not result.clipped_tile_count:
            expected = information
        return EvaluationResult(
            result.deviance,
            result.pearson,
            matrix.extract_score(observed, basis),
            information,
            matrix.extract_column_max_abs(observed, basis),
            total_weight=float(observed.gram[0, 0]),
            non_diverging_information=non_diverging if "diverging" in products else None,
            expected_information=expected,
            has_clipped_weights=bool(result.clipped_tile_count),
            barrier_penalties=(result.barrier_penalty, result.previous_barrier_penalty),
            boundary_distance=result.boundary_distance / self.response_model.link_scale,
            reachable_boundary_distance=result.reachable_boundary_distance,
        )

    def compute_row_scores(self, block: Block, expanded_coefs: Sequence[Floats]) -> list[Floats]:
        """Return each row's weighted score, in a list with one array per linear predictor."""
        family, link = self.response_model.family, self.response_model.link
        terms = (
            family.row_terms(link, tile.y, tile.compute_eta(self.matrix, expanded_coefs[0]))
            for tile in iterate_tiles(block)
        )
        scores = np.concatenate([tile_terms.score for tile_terms in terms])
        return [scores if block.weight is None else scores * block.weight]

    def compute_row_deviances(self, y: Floats, eta: Floats, offset: Floats | None) -> Floats:
        """Return unit deviances for `eta` of shape (1, rows); infinite for a mean out of range."""
        model, eta = self.response_model, eta[0] if offset is None else eta[0] + offset
        deviances = model.family.row_terms(model.link, y, eta).deviance
        for boundary in model.boundaries:
            deviances[boundary.side * (eta - boundary.eta) < 0] = math.inf
        return deviances


class _ScalarAccumulator:
    def __init__(self, likelihood: ScalarLikelihood, request: PassRequest) -> None:
        self._matrix, self._model = likelihood.matrix, likelihood.response_model
        self._row_adjustment = likelihood.row_adjustment
        self._is_canonical, self._request = likelihood.is_canonical, request.evaluation
        self._expanded_coef = self._matrix.expand_coefficients(self._request.coef)
        step = self._request.last_step
        self._expanded_step = None if step is None else self._matrix.expand_coefficients(step[0])
        self._product_accumulators: dict[str, ProductAccumulator] = {}
        self.result = PassResult()
        self._statistics = [
            (statistic, self.result.add_statistic(statistic.create_value()))
            for statistic in request.statistics
        ]

    def add_tile(self, tile: Tile) -> None:
        eta, eta_change, initial_part = self._compute_predictors(tile)
        if not self._check_domain(eta, eta_change):
            return
        result, terms = self.result, self._model.family.row_terms(self._model.link, tile.y, eta)
        for statistic, value in self._statistics:
            statistic.accumulate_tile(value, tile, eta, terms)
        if self._row_adjustment:
            terms, penalty = self._row_adjustment.adjust_terms(tile, eta, terms)
            result.row_penalty += penalty
        result.deviance += tile.sum_weighted(terms.deviance)
        if terms.pearson is not None:
            result.pearson += tile.sum_weighted(terms.pearson)
        if self._request.is_score_only:
            score = result.get_score(0, self._matrix.expanded_size)
            row_scores = tile.apply_weights(terms.score)
            self._matrix.add_transposed(tile.pointers, tile.start, row_scores, score)
            return
        is_diverging = None
        if self._model.has_asymptotes:
            is_diverging = self._find_diverging_rows(tile.y, eta, terms, eta_change)
        score, curvature, expected = self._compute_derivatives(tile, terms)
        self._add_barrier(tile.y, eta, score, curvature)
        if initial_part is not None:
            score += curvature * initial_part
        if is_diverging is not None:
            rows = np.flatnonzero(is_diverging)
            pointers = ColumnPointers.from_columns(tile.block.columns.take(rows + tile.start))
            self._add_products("diverging", pointers, 0, curvature[rows], score[rows])
            curvature[rows] = 0
        self._add_products("observed", tile.pointers, tile.start, curvature, score)
        if expected is not None:
            self._add_products("expected", tile.pointers, tile.start, expected, score)

    def _compute_predictors(self, tile: Tile) -> tuple[Floats, Floats | None, Floats | None]:
        """Return eta, its change in the last step, and its part from the rows' initial means."""
        request, eta_change, initial_part = self._request, None, None
        eta = tile.compute_eta(self._matrix, self._expanded_coef)
        if self._expanded_step is not None:
            eta_change = tile.multiply_vector(self._matrix, self._expanded_step)
        if request.initial_mean_fraction or (request.last_step and request.last_step[1]):
            offset = 0.0 if tile.block.offset is None else tile.block.offset[tile.span]
            initial_eta = self._model.compute_initial_predictors(tile.y) - offset
            initial_part = request.initial_mean_fraction * initial_eta
            eta += initial_part
            if eta_change is not None and request.last_step:
                eta_change -= request.last_step[1] * initial_eta
        return eta, eta_change, initial_part

    def _compute_derivatives(
        self, tile: Tile, terms: RowTerms
    ) -> tuple[Floats, Floats, Floats | None]:
        """Return each row's weighted score, curvature and, if needed, expected curvature."""
        request, typical_weight = self._request, self._model.weight
        score, curvature, expected = terms.score, terms.observed, None
        if (request.forces_convexity or request.initial_mean_fraction) and not self._is_canonical:
            curvature = np.maximum(np.abs(curvature), 0.1 * terms.expected)
        if request.needs_expected_information and (request.barrier or not self._is_canonical):
            maximum = _MAX_BOUNDARY_WEIGHT * typical_weight if request.barrier else math.inf
            expected = np.minimum(terms.expected, maximum, out=allocate_scratch(len(tile.y)))
        if request.clips_weights:
            lower, upper = (bound * typical_weight for bound in _CLIPPED_WEIGHT_RANGE)
            if curvature.min() < lower or curvature.max() > upper:
                curvature.clip(lower, upper, out=curvature)
                self.result.clipped_tile_count += 1
        if (weight := tile.weight) is not None:
            for values in (score, curvature, expected):
                if values is not None:
                    values *= weight
        return score, curvature, expected

    def _add_products(
        self, key: str, pointers: ColumnPointers, start: int, weight: Floats, score: Floats
    ) -> None:
        if key not in self._product_accumulators:
            accumulator = ProductAccumulator(self._matrix, self._request.basis)
            self._product_accumulators[key] = accumulator
            self.result.products[key] = accumulator.products
        self._product_accumulators[key].add_rows(pointers, start, weight, score)

    def _check_domain(self, eta: Floats, eta_change: Floats | None) -> bool:
        """Record the distance from the boundaries. Return whether all rows so far are in range."""
        result = self.result
        for boundary in self._model.boundaries:
            slack = boundary.side * (eta - boundary.eta)
            approach = np.zeros_like(eta) if eta_change is None else -boundary.side * eta_change
            # A step that ends very close to a boundary would make the next step very short.
            is_outside = slack <= np.maximum(1e-3 * approach, 0)
            if not is_outside.any():
                result.boundary_distance = min(result.boundary_distance, float(slack.min()))
                continue
            fraction = 0.5
            if eta_change is not None:
                fraction = float((1 + slack[is_outside] / approach[is_outside]).min())
            result.boundary_distance = 0.0
            result.feasible_fraction = min(
                result.feasible_fraction, fraction if fraction > 1e-12 else 1e-12
            )
        return result.boundary_distance > 0

    def _find_diverging_rows(
        self, y: Floats, eta: Floats, terms: RowTerms, eta_change: Floats | None
    ) -> Mask | None:
        """Zero the `terms` of rows at their asymptote, and return the rows that approach it."""
        model = self._model
        if terms.expected.min() < 1e3 * _ASYMPTOTE_TOLERANCE * model.weight:
            threshold = _ASYMPTOTE_TOLERANCE * model.weight * model.link_scale**2
            is_saturated = (np.abs(terms.score * eta) < threshold) & model.find_asymptotic_rows(y)
            for values in (terms.score, terms.observed, terms.expected):
                values[is_saturated] = 0
        if eta_change is None:
            return None
        # A diverging row alone would step by score / curvature. These moved a third of that.
        curvature = np.maximum(terms.observed, terms.expected)
        is_diverging = 3 * eta_change * curvature / terms.score > 1
        is_diverging &= model.find_asymptotic_rows(y)
        return is_diverging if is_diverging.any() else None

    def _add_barrier(self, y: Floats, eta: Floats, score: Floats, curvature: Floats) -> None:
        """Add the barrier's derivatives for the rows whose deviance is finite on a boundary."""
        request, result, link_scale = self._request, self.result, self._model.link_scale
        for boundary in self._model.boundaries:
            rows = np.flatnonzero(self._model.find_boundary_rows(boundary, y))
            slack = boundary.side * (eta[rows] - boundary.eta) / link_scale
            result.reachable_boundary_distance = float(
                slack.min(initial=result.reachable_boundary_distance)
            )
            if (barrier := request.barrier) is not None:
                previous = request.previous_barrier or barrier
                result.barrier_penalty += barrier.compute_penalty(slack)
                result.previous_barrier_penalty += previous.compute_penalty(slack)
                score[rows] += boundary.side * barrier.compute_gradient(slack) / link_scale
                curvature[rows] += previous.compute_curvature(slack) / link_scale**2

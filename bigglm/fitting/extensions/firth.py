"""Firth's bias reduction: maximize the log-likelihood plus half of log|X'WX| (Firth, 1993).

The gradient of log|X'WX| is that of sum(h log(w)) at fixed leverages h, so each pass adds that sum
with the leverages of an earlier pass.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from bigglm.core.arrays import Floats, Mask
from bigglm.design.matrix import DesignMatrix
from bigglm.design.row_variance import RowVarianceFunction, build_row_variance
from bigglm.errors import UsageError
from bigglm.families.base import RowTerms
from bigglm.families.likelihood import ResponseModel
from bigglm.fitting.context import FitContext
from bigglm.fitting.hyperparameters import HyperparameterEstimator, IterationState, Update
from bigglm.fitting.objective import Objective
from bigglm.fitting.scalar_likelihood import ScalarLikelihood
from bigglm.fitting.solution import ModelSolution
from bigglm.fitting.tiles import Tile
from bigglm.linalg.basis import Basis
from bigglm.linalg.information import Factorization
from bigglm.optimize.quasi_newton import BfgsStepper

# After this many updates the iteration switches to BFGS, with steps limited in standard errors.
_BFGS_ITERATION_THRESHOLD, _MAX_BFGS_STEP = 7, 0.8
# Added to the penalty per unit of leverage, since the optimizer expects a positive deviance.
_PENALTY_OFFSET = 30.0
_MIN_WEIGHT = 1e-290


@dataclass(frozen=True)
class _JeffreysPenalty:
    """The `RowAdjustment` that subtracts h log(w) from each row's deviance.

    `anchor` has the expanded coefficients and the row variances that determine the leverages h.
    Before there is one, every row has `initial_leverage` per unit of weight.
    """

    matrix: DesignMatrix
    model: ResponseModel
    initial_leverage: float
    anchor: tuple[Floats, RowVarianceFunction] | None = None

    def adjust_terms(self, tile: Tile, eta: Floats, terms: RowTerms) -> tuple[RowTerms, float]:
        leverage: Floats = np.full(len(eta), self.initial_leverage)
        anchor_weight: Floats = np.full(len(eta), self.model.weight)
        if self.anchor:
            expanded_coef, compute_variances = self.anchor
            anchor_weight = self._compute_weights(
                tile.y, tile.compute_eta(self.matrix, expanded_coef)
            )
            leverage = anchor_weight * compute_variances(
                tile.block.columns.take(tile.span), len(eta)
            )
        # Central differences give the first two derivatives of log(w) in eta.
        step = 2e-4 * self.model.link_scale
        above, below = (
            _compute_log_ratio(self._compute_weights(tile.y, eta + sign * step), terms.expected)
            for sign in (1, -1)
        )
        first_derivative, second_derivative = (
            (above - below) / (2 * step),
            (above + below) / step**2,
        )
        penalty = leverage * (_PENALTY_OFFSET - _compute_log_ratio(terms.expected, anchor_weight))
        adjusted = terms._replace(
            deviance=terms.deviance + penalty,
            score=terms.score + leverage * first_derivative / 2,
            observed=terms.observed + leverage * np.maximum(-second_derivative / 2, 0),
        )
        return adjusted, tile.sum_weighted(penalty)

    def _compute_weights(self, y: Floats, eta: Floats) -> Floats:
        return self.model.family.row_terms(self.model.link, y, eta).expected


def _compute_log_ratio(weight: Floats, reference_weight: Floats) -> Floats:
    return np.log((weight + _MIN_WEIGHT) / (reference_weight + _MIN_WEIGHT))


class FirthEstimator(HyperparameterEstimator[None]):
    """Updates the leverages until they are those of the current coefficients."""

    def __init__(self, context: FitContext) -> None:
        model, spec = context.response_model, context.spec
        if model.boundaries or spec.family.fixed_dispersion is None:
            raise UsageError(
                "penalty='firth' needs a fixed dispersion and a link that keeps the mean in its "
                "range, such as binomial with logit or probit, or poisson with log; not "
                f"{spec.family} with {spec.link}."
            )
        mean_leverage = context.matrix.size / context.profile.weight
        self._penalty = _JeffreysPenalty(context.matrix, model, mean_leverage)
        self._anchor_coef: Floats | None = None
        self._penalty_value, self._update_count = 0.0, 0
        self._bfgs: tuple[Basis, Mask, BfgsStepper] | None = None

    def extend_objective(self, objective: Objective) -> Objective:
        assert isinstance(objective.likelihood, ScalarLikelihood)
        likelihood = replace(objective.likelihood, row_adjustment=self._penalty)
        return replace(objective, likelihood=likelihood, needs_expected_information=True)

    def propose_update(self, state: IterationState) -> Update[None]:
        iterate, self._penalty_value = state.iterate, state.pass_result.row_penalty
        if self._anchor_coef is None:
            return Update(None, math.inf)
        change = iterate.request.basis.from_original(iterate.request.coef - self._anchor_coef)
        # The leverages are current if no linear predictor has changed much since the anchor.
        staleness = iterate.problem.compute_predictor_change(
            change, iterate.evaluation.column_max_abs
        )
        return Update(None, iterate.compute_distance(state.step) if staleness < 1e-5 else math.inf)

    def apply_update(self, state: IterationState, values: None) -> Floats | None:
        request, information = state.iterate.request, state.iterate.evaluation.expected_information
        assert information is not None
        was_current = self._anchor_coef is not None and np.array_equal(
            self._anchor_coef, request.coef
        )
        matrix, self._anchor_coef = self._penalty.matrix, request.coef
        inverse = Factorization(information, state.step.factor.is_dropped).compute_inverse()
        inverse = inverse.to_original(request.basis)
        inverse = replace(inverse, root=matrix.uncentre_coefficients(inverse.root))
        anchor = matrix.expand_coefficients(request.coef), build_row_variance(matrix, inverse)
        self._penalty = replace(self._penalty, anchor=anchor)
        self._update_count += 1
        if self._update_count <= _BFGS_ITERATION_THRESHOLD:
            return None
        # Near separation, Newton steps converge slowly. BFGS needs this point's own leverages.
        if not was_current:
            return request.coef
        if (solver := state.objective.step_solver) is None:
            return request.coef + self._compute_bfgs_step(state, np.zeros(matrix.size, bool))
        # BFGS ignores the bounds, so it applies only while the active set is constant.
        is_active = solver.find_active(request.coef)
        if (is_active != solver.find_active(solver.project_to_bounds(state.next_coef))).any():
            self._bfgs = None
            return None
        return solver.project_to_bounds(request.coef + self._compute_bfgs_step(state, is_active))

    def _compute_bfgs_step(self, state: IterationState, is_active: Mask) -> Floats:
        """Return the step of the coefficients that are not at a bound, which `is_active` marks."""
        evaluation, basis = state.iterate.evaluation, state.iterate.request.basis
        if self._bfgs is None or self._bfgs[0] is not basis or (self._bfgs[1] != is_active).any():
            factor = state.step.factor
            if is_active.any():
                factor = Factorization(evaluation.information, factor.is_dropped | is_active)
            self._bfgs = basis, is_active, BfgsStepper(factor)
        coef = basis.from_original(state.iterate.request.coef)
        direction, _ = self._bfgs[2](coef, evaluation.score)
        squared_length = float(direction @ evaluation.information.multiply_vector(direction))
        length = math.sqrt(max(squared_length, 1e-300))
        return basis.to_original(direction) * min(_MAX_BFGS_STEP / length, 1)

    def finalize_solution(self, solution: ModelSolution) -> ModelSolution:
        return replace(solution, deviance=solution.deviance - self._penalty_value)

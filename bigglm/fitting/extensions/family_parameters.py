"""Maximum-likelihood estimation of the negative binomial's theta and of the Tweedie power."""

import math
from dataclasses import dataclass, replace

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.core.serialization import Record
from bigglm.errors import DataError
from bigglm.families.base import RowTerms
from bigglm.families.likelihood import ResponseModel
from bigglm.families.links import Link
from bigglm.families.parameters import FamilyParameters, create_family_parameters
from bigglm.fitting.context import FitContext
from bigglm.fitting.hyperparameters import HyperparameterEstimator, IterationState, Update
from bigglm.fitting.objective import Objective
from bigglm.fitting.scalar_likelihood import ScalarLikelihood
from bigglm.fitting.solution import ModelSolution
from bigglm.fitting.tiles import Tile
from bigglm.optimize.bounded_newton import compute_bounded_step

# In the logarithmic coordinates of `FamilyParameters.point`.
_MAX_STEP = 1.5


def estimate_initial_dispersion(context: FitContext) -> float:
    """Return the pilot's Pearson dispersion under a constant mean."""
    if fixed_dispersion := context.spec.family.fixed_dispersion:
        return fixed_dispersion
    y, weight, model = context.pilot.y, context.pilot.weight, context.response_model
    sum_of_squares = (y - model.mean) ** 2 @ (np.ones(len(y)) if weight is None else weight)
    variance = model.family.variance(np.array([model.mean]))[0]
    return max(float(sum_of_squares / context.profile.nobs / variance), 1e-100)


@dataclass
class FamilyParameterSums(Record):
    """`derivatives` holds the log-likelihood, its gradient, and its Hessian row by row."""

    derivatives: Floats
    deviance: float = 0.0

    def __add__(self, other: FamilyParameterSums) -> FamilyParameterSums:
        return FamilyParameterSums(
            self.derivatives + other.derivatives, self.deviance + other.deviance
        )


@dataclass(frozen=True)
class _FamilyParameterStatistic:
    parameters: FamilyParameters
    link: Link

    def create_value(self) -> FamilyParameterSums:
        size = len(self.parameters.point)
        return FamilyParameterSums(np.zeros(1 + size + size**2))

    def accumulate_tile(
        self, value: FamilyParameterSums, tile: Tile, eta: Floats, terms: RowTerms
    ) -> None:
        frequency = np.ones(len(eta)) * tile.frequency
        prior_weight = tile.apply_weights(1 / frequency)
        mu = self.link.inverse(eta).clip(1e-100, 1e100)
        value.derivatives += self.parameters.sum_loglik_derivatives(
            tile.y, mu, prior_weight, frequency
        )
        value.deviance += tile.sum_weighted(terms.deviance)


class FamilyParameterEstimator(HyperparameterEstimator[Floats]):
    """Estimates theta, or Tweedie's power and dispersion.

    These are orthogonal to the coefficients in expectation, so they take their own Newton step.
    """

    def __init__(self, context: FitContext) -> None:
        self._context, model = context, context.response_model
        dispersion = context.previous and context.previous.likelihood_dispersion
        dispersion = dispersion or estimate_initial_dispersion(context)
        self.parameters = create_family_parameters(model.family, model.mean, dispersion)
        self._max_step, self._last_step = _MAX_STEP, np.zeros(len(self.parameters.point))
        self._loglik = self._deviance = math.nan

    def build_response_model(self) -> ResponseModel:
        spec = replace(self._context.spec, family=self.parameters.family)
        return self._context.profile.build_response_model(spec)

    def extend_objective(self, objective: Objective) -> Objective:
        model = self.build_response_model()
        statistic = _FamilyParameterStatistic(self.parameters, model.link)
        return _replace_response_model(objective, model).add_statistic(statistic)

    def propose_update(self, state: IterationState) -> Update[Floats]:
        sums, problem = state.pass_result.get_statistic(FamilyParameterSums), state.iterate.problem
        if problem.estimates_dispersion and sums.deviance <= 1e-13 * problem.deviance_scale:
            raise DataError(
                "The model fits the response exactly, so the power cannot be estimated. Check the "
                "response, or give the power, as in tweedie(1.5)."
            )
        self._loglik, self._deviance = sums.derivatives[0], sums.deviance
        point, size = self.parameters.point, len(self.parameters.point)
        gradient = -2 * sums.derivatives[1 : size + 1]
        hessian = -2 * sums.derivatives[size + 1 :].reshape(size, size)
        target, distance = compute_bounded_step(
            point, gradient, hessian, self.parameters.bounds, self._max_step
        )
        return Update(target, 0.0 if np.abs(target - point).max() < 1e-11 else distance)

    def apply_update(self, state: IterationState, values: Floats) -> None:
        point, last_step = self.parameters.point, self._last_step
        step = values - point
        # There is no line search, so a step that reverses the last one reduces the limit.
        if step @ last_step < -0.6 * last_step @ last_step:
            self._max_step = float(np.linalg.norm(last_step)) / 2
            values = point + step * min(self._max_step / np.linalg.norm(step), 1)
        elif step @ last_step > 0 and np.linalg.norm(step) >= 0.99 * self._max_step:
            # The limit truncated a second step in the same direction, so it is too small.
            self._max_step = min(2 * self._max_step, _MAX_STEP)
        self.parameters, self._last_step = self.parameters.move_to(values), values - point

    def record_convergence(self, state: IterationState, values: Floats) -> None:
        self._max_step, self._last_step = _MAX_STEP, np.zeros(len(values))

    def finalize_solution(self, solution: ModelSolution) -> ModelSolution:
        family, dispersion = self.parameters.family, self.parameters.dispersion
        hyperparameters = solution.hyperparameters
        if family.fixed_dispersion is None:
            hyperparameters = replace(hyperparameters, likelihood_dispersion=dispersion)
        return replace(
            solution,
            spec=replace(solution.spec, family=family),
            # The last Newton step was not evaluated.
            loglik=self._loglik + (self._deviance - solution.deviance) / (2 * dispersion),
            hyperparameters=hyperparameters,
        )


class NullModelTracker(HyperparameterEstimator[None]):
    """Keeps the null model in the family that `estimator` has reached for the full model."""

    def __init__(self, context: FitContext, estimator: FamilyParameterEstimator) -> None:
        self._estimator, self._response_model = estimator, context.response_model

    def extend_objective(self, objective: Objective) -> Objective:
        return _replace_response_model(objective, self._response_model)

    def propose_update(self, state: IterationState) -> Update[None]:
        is_current = self._response_model.family == self._estimator.parameters.family
        return Update(None, 0.0 if is_current else math.inf)

    def apply_update(self, state: IterationState, values: None) -> None:
        self.synchronize_family()

    def synchronize_family(self) -> bool:
        """Adopt the estimator's family, and return whether it differs from the previous one."""
        previous, self._response_model = (
            self._response_model,
            self._estimator.build_response_model(),
        )
        return previous.family != self._response_model.family


def _replace_response_model(objective: Objective, model: ResponseModel) -> Objective:
    assert isinstance(objective.likelihood, ScalarLikelihood)
    return replace(objective, likelihood=replace(objective.likelihood, response_model=model))

"""A normal prior: a ridge penalty of dispersion / scale² on each coefficient but the intercept."""

import math

import numpy as np

from bigglm.errors import DataError
from bigglm.fitting.context import FitContext
from bigglm.fitting.extensions.family_parameters import (
    FamilyParameterEstimator,
    estimate_initial_dispersion,
)
from bigglm.fitting.hyperparameters import HyperparameterEstimator, IterationState, Update
from bigglm.fitting.objective import Objective
from bigglm.optimize.penalties import RidgePenalty
from bigglm.spec.penalties import NormalPrior


class PriorScaleEstimator(HyperparameterEstimator[float]):
    """Estimates the dispersion, which scales the prior against the deviance.

    A relative change in the dispersion moves the coefficients by about as many standard errors.
    """

    tolerance_multiple = 1.0

    def __init__(
        self, context: FitContext, prior: NormalPrior, family: FamilyParameterEstimator | None
    ) -> None:
        """With `family`, its maximum-likelihood dispersion replaces Pearson's."""
        self._precision = (context.predictors_design.term_indices >= 0) / prior.scale**2
        self._nobs, self._family = context.profile.nobs, family
        self._dispersion = (
            family.parameters.dispersion if family else estimate_initial_dispersion(context)
        )
        # The log dispersion of the last update, and its proposed change.
        self._last_update: tuple[float, float] | None = None

    def extend_objective(self, objective: Objective) -> Objective:
        return objective.add_penalties(RidgePenalty(self._dispersion * self._precision))

    def propose_update(self, state: IterationState) -> Update[float] | None:
        if not state.iterate.problem.estimates_dispersion:
            return None
        if self._family:
            dispersion = self._family.parameters.dispersion
        else:
            dispersion = self._accelerate_update(state, self._estimate_pearson_dispersion(state))
        return Update(dispersion, abs(dispersion / self._dispersion - 1))

    def apply_update(self, state: IterationState, values: float) -> None:
        self._dispersion = values

    def _estimate_pearson_dispersion(self, state: IterationState) -> float:
        """Return Pearson's statistic divided by the effective residual degrees of freedom."""
        request, step = state.iterate.request, state.step
        variances = step.factor.compute_inverse().to_original(request.basis).compute_diagonal()
        weights = self._dispersion * self._precision
        residual_df = self._nobs - np.sum(variances > 0) + weights @ variances
        if residual_df < 0.01:
            raise DataError(
                "Under this prior the model fits every row exactly, so the dispersion cannot be "
                "estimated. Use a prior with a smaller scale, or fewer terms."
            )
        pearson = state.iterate.evaluation.pearson
        if state.iterate.problem.is_quadratic:  # Then it is also known at the end of the step.
            ridge = RidgePenalty(weights)
            penalty_change = ridge.compute_value(request.coef) - ridge.compute_value(
                state.next_coef
            )
            pearson += penalty_change - step.decrement
        return max(float(pearson / residual_df), 1e-200)

    def _accelerate_update(self, state: IterationState, dispersion: float) -> float:
        """Take a secant step: with few residual degrees of freedom, plain iteration is slow."""
        current = math.log(self._dispersion)
        change, step_size = math.log(dispersion) - current, 1.0
        last, self._last_update = self._last_update, (current, change)
        if (
            last
            and last[1] * change > 0
            and abs(change) < 0.5
            and state.iterate.problem.is_quadratic
        ):
            slope = (last[1] - change) / (current - last[0] or 1)
            step_size = 1 / min(max(slope, abs(change)), 1)
        return math.exp(current + step_size * change)

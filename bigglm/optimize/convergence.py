"""Convergence criteria of the Newton iteration."""

import math
from dataclasses import dataclass

from bigglm.core.arrays import Floats
from bigglm.linalg.information import Factorization
from bigglm.optimize.requests import EvaluationRequest, EvaluationResult, Problem

# The final step is not evaluated, so it must be too small to affect the standard errors or the
# dispersion. These bound its change in the linear predictor, on any row and on average.
_MAX_FINAL_CHANGE, _MAX_FINAL_MEAN_CHANGE = 1e-5, 1e-6
# A change in the linear predictor this large may indicate divergence toward an asymptote.
DIVERGENCE_STEP = 0.2


def get_deviance_tolerance(deviance: float, dispersion: float) -> float:
    """Return a tolerance small enough for likelihood-ratio tests, within float64 precision."""
    return max(min(1e-8 * dispersion, 1e-11 * deviance), 1e-13 * deviance)


@dataclass(frozen=True)
class NewtonStep:
    """A Newton step from the current iterate.

    `direction` is in the iterate's basis and `change` in the original basis. `decrement` is the
    predicted decrease in deviance, and `predictor_change` estimates the maximum change in a row's
    linear predictor, in units of the link scale.
    """

    factor: Factorization
    direction: Floats
    change: Floats
    decrement: float
    predictor_change: float
    is_corrected: bool = False


@dataclass(frozen=True)
class Iterate:
    """An evaluation request and its result."""

    problem: Problem
    request: EvaluationRequest
    evaluation: EvaluationResult

    @property
    def dispersion(self) -> float:
        """The dispersion estimate that scales distances."""
        if not self.problem.estimates_dispersion:
            return 1.0
        return max(
            min(self.evaluation.pearson, self.evaluation.deviance) / self.problem.nobs, 1e-300
        )

    @property
    def deviance_tolerance(self) -> float:
        return get_deviance_tolerance(self.evaluation.deviance, self.dispersion)

    @property
    def is_barrier_negligible(self) -> bool:
        """Whether the barrier is absent or too weak to bias the estimates."""
        barrier, evaluation = self.request.barrier, self.evaluation
        if barrier is not None and not self.problem.allows_boundary_optimum:
            return (
                barrier.strength * barrier.width
                <= 1e-16 * evaluation.deviance * evaluation.reachable_boundary_distance
            )
        return barrier is None or barrier.is_negligible(
            evaluation.deviance, evaluation.reachable_boundary_distance
        )

    @property
    def is_exact(self) -> bool:
        """Whether the evaluation is free of clipped weights, initial means and barrier bias."""
        is_modified = (
            self.evaluation.has_clipped_weights
            or self.request.initial_mean_fraction
            or self.request.previous_barrier
        )
        return self.is_barrier_negligible and not is_modified

    def compute_distance(self, step: NewtonStep) -> float:
        """Return the distance to the optimum, in standard errors."""
        return math.sqrt(max(step.decrement, 0) / self.dispersion)

    def is_roughly_converged(self, step: NewtonStep) -> bool:
        if self.request.initial_mean_fraction or self.request.previous_barrier:
            return False
        return (
            self.problem.is_quadratic
            or step.predictor_change < 0.02
            or self.compute_distance(step) < 1
        )

    def is_safe_step(self, step: NewtonStep) -> bool:
        """Return whether the step is safe without a line search."""
        is_small = step.predictor_change < min(1.0, self.evaluation.boundary_distance / 2)
        return self.is_roughly_converged(step) or (
            is_small and not self.request.initial_mean_fraction
        )

    def is_converged(self, step: NewtonStep, tolerance: float, last_decrement: float) -> bool:
        """Return whether the step ends within `tolerance` standard errors of the optimum."""
        if not self.is_exact:
            return False
        evaluation, problem, distance = self.evaluation, self.problem, self.compute_distance(step)
        is_stalled = step.decrement >= last_decrement / 4
        if problem.is_quadratic:
            error = distance * (1e-10 + 1e-14 * step.factor.max_variance_inflation)
            return is_stalled or (error <= tolerance and 2 * step.decrement <= evaluation.deviance)
        if problem.target == "deviance" and not self.request.forces_convexity:
            # Approximate difference between the actual and the predicted decrease.
            error = step.decrement * step.predictor_change / min(evaluation.boundary_distance, 1)
            if step.predictor_change < 0.01 and error <= self.deviance_tolerance:
                return True
        rounding_error = 1e-9 + 1e-14 * problem.compute_predictor_change(
            self.request.coef, evaluation.column_max_abs
        )
        # Near a boundary, steps are small even when the optimum is far from it.
        is_below_rounding = step.predictor_change <= rounding_error and (
            distance < 0.1 or step.predictor_change < evaluation.boundary_distance / 1e3
        )
        if (step.predictor_change <= _MAX_FINAL_CHANGE and distance <= tolerance) or (
            is_stalled and is_below_rounding
        ):
            return True
        # Near a boundary, the weights change in proportion to the distance from it.
        change = step.predictor_change / min(evaluation.boundary_distance, 1)
        mean_change = (
            math.sqrt(max(step.decrement, 0) / max(evaluation.total_weight, 1e-300))
            / problem.link_scale
        )
        # On small data a pass is cheap, so require one more digit of the dispersion.
        strictness = 10 if problem.nobs < 1e6 else 1
        return (
            change <= _MAX_FINAL_CHANGE
            and distance * (1 if self.request.forces_convexity else change) <= tolerance
            and (
                mean_change * strictness <= _MAX_FINAL_MEAN_CHANGE
                or not problem.estimates_dispersion
            )
        )

    def is_flat_step(self, step: NewtonStep) -> bool:
        """Return whether a large step leaves the deviance unchanged: undetected divergence."""
        relative_decrease = step.decrement / max(self.evaluation.deviance, self.dispersion)
        # Heavy-tailed links need coefficients so large that continuing would lose precision.
        is_flat = relative_decrease <= min(max(1e-14, 1e-17 * step.predictor_change), 3e-9)
        is_perfect_fit = (
            self.evaluation.deviance < 1e-14 * self.problem.deviance_scale
            and step.factor.is_dropped.any()
        )
        return (
            self.is_exact
            and step.predictor_change > DIVERGENCE_STEP
            and bool(is_flat or is_perfect_fit)
        )

"""Newton's method for a GLM, as a generator of evaluation requests.

The optimizer minimizes the deviance with a backtracking line search. It also:

- detects aliased columns once, and changes basis if columns are nearly dependent;
- extrapolates along directions in which the likelihood has no maximum (separation);
- follows a decreasing barrier if the optimum may be on the boundary of the mean's domain;
- lets the caller update hyperparameters between steps;
- applies an L1 penalty and box constraints.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.linalg.basis import Basis
from bigglm.linalg.information import Factorization
from bigglm.optimize.barrier import Barrier
from bigglm.optimize.constrained_step import ConstrainedStepSolver
from bigglm.optimize.convergence import DIVERGENCE_STEP, Iterate, NewtonStep
from bigglm.optimize.rank import RankTracker
from bigglm.optimize.requests import (
    DomainViolation,
    EvaluationRequest,
    EvaluationResult,
    Iteration,
    Problem,
    Solution,
    SolverGenerator,
)

_logger = logging.getLogger(__name__)

# Maps (coef, step, basis) to an estimate of the score after the step, in that basis.
ThirdOrderCorrection = Callable[[Floats, Floats, Basis], Floats | None]
# May change the objective. Returns the coefficients to continue from, or None if it is unchanged.
HyperparameterUpdate = Callable[[Iterate, NewtonStep], Floats | None]

# After a change in the linear predictor this small, the next pass is likely to be the last.
_NEAR_CONVERGENCE_CHANGE = 4e-3
# A Newton step divides a diverging row's weight by about e; extrapolation takes this many at once.
_EXTRAPOLATION_FACTOR, _MAX_EXTRAPOLATION = 40.0, 1e9
_MAX_FLAT_STEPS = 4
# In units of the link scale, for a coefficient that is still small.
_MAX_STEP = 4.0
_MAX_LINE_SEARCH_TRIALS = 50


class _NoProgressError(Exception):
    pass


class NewtonOptimizer:
    """Minimizes the deviance of a `Problem` to within `tolerance` standard errors."""

    def __init__(
        self,
        problem: Problem,
        max_iterations: int,
        tolerance: float,
        third_order_correction: ThirdOrderCorrection | None = None,
        update_hyperparameters: HyperparameterUpdate | None = None,
        constraint: ConstrainedStepSolver | None = None,
    ) -> None:
        self._problem, self._is_approximate = problem, problem.target == "start"
        self._update_hyperparameters, self._constraint = update_hyperparameters, constraint
        self._third_order_correction = None if constraint else third_order_correction
        self._max_iterations, self._tolerance = max_iterations, tolerance
        self._history: list[Iteration] = []
        self._rank = RankTracker(problem.size, problem.allows_basis_change and constraint is None)
        self._violation_count = self._extrapolation_cooldown = self._flat_step_count = 0
        self._initial_step_size, self._last_predictor_change = 1.0, math.inf
        self._request: EvaluationRequest
        self._evaluation: EvaluationResult

    def minimize(
        self,
        starts: Sequence[Floats],
        max_initial_deviance: float = math.inf,
        is_near_optimum: bool = False,
    ) -> SolverGenerator[Solution]:
        """Start at the first of `starts` within `max_initial_deviance`, or else at the last.

        `is_near_optimum` requests the expected information in the first pass, which may then be the
        only one. Non-convergence is reported in `Solution.failure`.
        """
        try:
            yield from self._evaluate_starts(starts, max_initial_deviance, is_near_optimum)
            for _ in range(self._max_iterations):
                solution = yield from self._run_iteration()
                if solution is not None:
                    return solution
            failure = f"it reached the limit of {self._max_iterations} iterations"
        except _NoProgressError as error:
            failure = str(error)
        if self._request.initial_mean_fraction:
            failure = "no coefficients were found that keep every mean in its range"
        return Solution(self._request.coef, tuple(self._history), failure)

    def _evaluate_starts(
        self, starts: Sequence[Floats], max_initial_deviance: float, is_near_optimum: bool
    ) -> SolverGenerator[None]:
        clips_weights = not self._is_approximate
        for start_number, coef in enumerate(starts, 1):
            coef = self._constraint.project_to_bounds(coef) if self._constraint else coef
            self._request = EvaluationRequest(
                coef,
                self._rank.basis,
                clips_weights=clips_weights,
                needs_expected_information=is_near_optimum,
            )
            response = yield self._request
            if isinstance(response, EvaluationResult) and (
                response.deviance <= max_initial_deviance or start_number == len(starts)
            ):
                self._evaluation = response
                return
        if not self._problem.size:
            raise _NoProgressError("the offset alone puts some means out of their range")
        # As in R, start each row at its own initial mean; the steps reduce that fraction to zero.
        self._request = EvaluationRequest(
            np.zeros(self._problem.size), self._rank.basis, 1.0, clips_weights=clips_weights
        )
        yield from self._reevaluate_request()

    def _reevaluate_request(self, **changes: object) -> SolverGenerator[None]:
        """Repeat the current request in the current basis, with `changes` to its fields."""
        request = replace(self._request, basis=self._rank.basis, **changes)  # type: ignore[arg-type]
        response = yield request
        if not isinstance(response, EvaluationResult):
            raise _NoProgressError("the likelihood cannot be evaluated at the last iterate")
        self._request, self._evaluation = request, response

    def _run_iteration(self) -> SolverGenerator[Solution | None]:
        step = self._compute_newton_step()
        has_lost_rank = self._rank.has_lost_rank(step.factor)
        if has_lost_rank and self._can_add_barrier():
            yield from self._add_barrier(step)
            step = self._compute_newton_step()
        if step.factor.is_indefinite or (has_lost_rank and self._has_score_in_null_space(step)):
            yield from self._reevaluate_request(forces_convexity=True)
            step = self._compute_newton_step()
        is_converged, step = self._check_convergence(step), self._apply_third_order_correction(step)
        if self._update_hyperparameters and (
            is_converged or self._iterate.is_safe_step(step) or not self._problem.has_merit_function
        ):
            coef = self._update_hyperparameters(self._iterate, step)
            if coef is not None:
                yield from self._move_without_line_search(step, coef)
                return None
        if is_converged:
            return (yield from self._build_solution(step))
        yield from self._run_line_search(self._damp_step(step))
        return None

    def _move_without_line_search(self, step: NewtonStep, coef: Floats) -> SolverGenerator[None]:
        """Move to `coef` unconditionally: deviances of different objectives are not comparable."""
        current = self._request
        self._record_iteration(Iteration(self._evaluation.deviance, step.decrement, 1.0))
        self._flat_step_count = min(self._flat_step_count, _MAX_FLAT_STEPS - 1)
        is_final = self._is_next_pass_final(step, step.predictor_change)
        overrides = {
            "clips_weights": self._clips_weights,
            "needs_expected_information": is_final,
            "forces_convexity": False,
            "previous_barrier": None,
        }
        try:
            yield from self._reevaluate_request(coef=coef, last_step=None, **overrides)
        except _NoProgressError:
            yield from self._reevaluate_request(coef=current.coef, last_step=None, **overrides)

    @property
    def _clips_weights(self) -> bool:
        return self._rank.aliased is None and not self._is_approximate

    def _is_next_pass_final(self, step: NewtonStep, predictor_change: float) -> bool:
        is_near_optimum = predictor_change < _NEAR_CONVERGENCE_CHANGE * (
            10 if step.is_corrected else 1
        )
        return is_near_optimum and self._problem.target == "estimates"

    def _compute_newton_step(self) -> NewtonStep:
        evaluation, constraint = self._evaluation, self._constraint
        if constraint is None:
            return self._solve_for_step(
                self._rank.factorize(evaluation.information), evaluation.score
            )
        factor = self._rank.factorize(constraint.regularize_information(evaluation.information))
        step, decrement = constraint.compute_step(
            evaluation.information, evaluation.score, self._request.coef, factor.is_dropped
        )
        return NewtonStep(
            factor,
            step,
            step,
            decrement,
            self._problem.compute_predictor_change(step, evaluation.column_max_abs),
        )

    def _solve_for_step(self, factor: Factorization, score: Floats) -> NewtonStep:
        direction = factor.solve_system(score)
        predictor_change = self._problem.compute_predictor_change(
            direction, self._evaluation.column_max_abs
        )
        change = self._request.basis.to_original(direction)
        return NewtonStep(factor, direction, change, float(direction @ score), predictor_change)

    def _apply_third_order_correction(self, step: NewtonStep) -> NewtonStep:
        """Apply a third-order correction to the first step only, which often saves a pass."""
        third_order_correction, self._third_order_correction, current = (
            self._third_order_correction,
            None,
            self._request,
        )
        if (
            third_order_correction is None
            or self._problem.is_quadratic
            or current.initial_mean_fraction
            or step.predictor_change < 1e-5
        ):
            return step
        residual_score = third_order_correction(current.coef, step.change, current.basis)
        if residual_score is None:
            return step
        correction = step.factor.solve_system(residual_score)
        if not correction @ residual_score < step.decrement / 25:
            return step
        return replace(
            step, change=step.change + current.basis.to_original(correction), is_corrected=True
        )

    def _damp_step(self, step: NewtonStep) -> NewtonStep:
        """Damp levels with almost no curvature, whose long steps would stall the line search."""
        evaluation, current = self._evaluation, self._request
        if (
            self._problem.is_quadratic
            or current.initial_mean_fraction
            or self._is_approximate
            or self._constraint
        ):
            return step
        max_step = np.maximum(_MAX_STEP * self._problem.link_scale, 2 * np.abs(current.coef))
        damping = np.abs(evaluation.score) / max_step - evaluation.information.get_diagonal()
        # Only indicator columns: the maximum of a numeric column may be an outlier.
        damping *= (damping > 0) & (evaluation.column_max_abs == 1) & ~step.factor.is_dropped
        if not damping.any():
            return step
        factor = Factorization(evaluation.information.add_diagonal(damping), step.factor.is_dropped)
        return replace(self._solve_for_step(factor, evaluation.score), factor=step.factor)

    def _has_score_in_null_space(self, step: NewtonStep) -> bool:
        """Return whether the score is nonzero where the observed information is singular."""
        if (
            self._evaluation.expected_information is self._evaluation.information
            or self._constraint
        ):
            return False
        null_space, score = step.factor.compute_null_space(), self._evaluation.score
        projected_scores = np.abs(
            np.concatenate([score[null_space.axis_mask], score @ null_space.vectors])
        )
        norms = np.concatenate(
            [
                self._rank.column_norms[null_space.axis_mask],
                self._rank.column_norms @ np.abs(null_space.vectors),
            ]
        )
        return bool((projected_scores > 1e-6 * norms * math.sqrt(self._iterate.dispersion)).any())

    @property
    def _iterate(self) -> Iterate:
        return Iterate(self._problem, self._request, self._evaluation)

    def _check_convergence(self, step: NewtonStep) -> bool:
        iterate = self._iterate
        if self._is_approximate:
            return iterate.is_roughly_converged(step)
        if not self._rank.update_rank(step.factor, self._evaluation.total_weight):
            return False
        last_decrement = self._history[-1].decrement if self._history else math.inf
        if iterate.is_converged(step, self._tolerance, last_decrement):
            return True
        self._flat_step_count = self._flat_step_count + 1 if iterate.is_flat_step(step) else 0
        return self._flat_step_count >= _MAX_FLAT_STEPS

    def _record_iteration(self, iteration: Iteration) -> None:
        self._history.append(iteration)
        _logger.debug(
            "Iteration %d with %d coefficients: deviance %.12g, decrement %.3g, step size %.3g",
            len(self._history),
            len(self._request.coef),
            iteration.deviance,
            iteration.decrement,
            iteration.step_size,
        )

    def _build_solution(self, step: NewtonStep) -> SolverGenerator[Solution]:
        self._record_iteration(Iteration(self._evaluation.deviance, step.decrement, 1.0))
        coef, history = self._request.coef, tuple(self._history)
        if self._is_approximate:
            coef = coef + step.change * (self._evaluation.boundary_distance > step.predictor_change)
            return Solution(coef, history, information=self._evaluation.information)
        if self._evaluation.expected_information is None and self._problem.target == "estimates":
            yield from self._reevaluate_request(needs_expected_information=True, last_step=None)
        evaluation, factor, constraint = self._evaluation, step.factor, self._constraint
        expected = evaluation.expected_information or evaluation.information
        if expected is not factor.information or self._rank.excluded.any():
            factor = self._rank.factorize(
                constraint.regularize_information(expected) if constraint else expected
            )
        unbounded = self._rank.compute_original_null_space(factor)
        if self._flat_step_count >= _MAX_FLAT_STEPS:
            predictor_changes = (
                np.abs(step.change) * evaluation.column_max_abs / self._problem.link_scale
            )
            unbounded = replace(
                unbounded,
                axis_mask=unbounded.axis_mask
                | (predictor_changes > 1e-3 * min(predictor_changes.max(), 1e3)),
            )
        if (
            max(evaluation.total_weight * self._problem.link_scale**2, evaluation.deviance)
            < 1e-12 * self._problem.deviance_scale
        ):
            unbounded = replace(unbounded, axis_mask=~self._rank.excluded)  # all rows diverge
        on_boundary = (
            self._problem.allows_boundary_optimum and evaluation.reachable_boundary_distance < 1e-7
        )
        decrease = 0.0
        if not on_boundary and self._flat_step_count < _MAX_FLAT_STEPS:
            coef, decrease = coef + step.change, min(step.decrement, evaluation.deviance)
        if constraint:
            coef = constraint.project_to_bounds(coef)
            decrease -= constraint.compute_value(self._request.coef) - constraint.compute_value(
                coef
            )
            factor = Factorization(expected, self._rank.excluded | constraint.find_active(coef))
        return Solution(
            coef,
            history,
            deviance=max(evaluation.deviance - decrease, 0.0),
            pearson=evaluation.pearson - decrease * self._problem.is_quadratic,
            on_boundary=on_boundary,
            covariance=factor.compute_inverse().to_original(self._request.basis),
            aliased=self._rank.aliased,
            unbounded=unbounded,
            column_norms=self._rank.column_norms,
            norm_weight=self._rank.norm_weight,
            basis=self._request.basis,
            information=None
            if len(self._request.basis.replaced_indices)
            else evaluation.information,
        )

    def _run_line_search(self, step: NewtonStep) -> SolverGenerator[None]:
        """Move to a better iterate, by extrapolation if possible, else along the Newton step."""
        previous_deviance, forces_convexity = (
            self._evaluation.deviance,
            self._request.forces_convexity,
        )
        extrapolation_step = self._compute_extrapolation(step)
        step_size = _EXTRAPOLATION_FACTOR
        if (
            extrapolation_step is None
            or (yield from self._try_step(step, extrapolation_step, 1.0)) is not None
        ):
            if extrapolation_step is not None:
                self._extrapolation_cooldown = 2
            step_size = self._initial_step_size
            # A predicted decrease above the total deviance means the curvature is far too small.
            max_decrease = 2 * previous_deviance + 1e-12 * self._problem.deviance_scale
            max_decrease += (
                2 * self._constraint.compute_value(self._request.coef) if self._constraint else 0
            )
            if step.decrement > max_decrease and not (
                self._request.initial_mean_fraction or self._request.barrier
            ):
                step_size = max_decrease / step.decrement
            for _ in range(_MAX_LINE_SEARCH_TRIALS):
                backtrack_factor = yield from self._try_step(
                    step, step_size * step.change, step_size
                )
                if backtrack_factor is None:
                    break
                if self._violation_count > 1 and self._can_add_barrier():
                    yield from self._add_barrier(step)
                    return
                step_size = 1.0 if step_size > 1 else step_size * backtrack_factor
            else:
                raise _NoProgressError("no step along the Newton direction lowered the deviance")
        self._record_iteration(Iteration(previous_deviance, step.decrement, step_size))
        if self._request.initial_mean_fraction and step_size < 1e-6:
            raise _NoProgressError("the step size fell below 1e-6 while keeping the means in range")
        # On an exponential, Newton steps have constant length and are far too short.
        decrease = previous_deviance - self._evaluation.deviance
        is_step_too_short = (
            forces_convexity or decrease > previous_deviance / 2
        ) and decrease > min(1.15 * step.decrement, 0.999 * previous_deviance)
        can_lengthen_step = (
            not (self._request.initial_mean_fraction or self._constraint)
            and self._problem.has_merit_function
        )
        self._initial_step_size = (
            2 * step_size
            if is_step_too_short and 1 <= step_size < _EXTRAPOLATION_FACTOR and can_lengthen_step
            else 1.0
        )

    def _compute_extrapolation(self, step: NewtonStep) -> Floats | None:
        """Return the step plus a multiple of its component that changes only diverging rows."""
        self._extrapolation_cooldown -= 1
        information = self._evaluation.non_diverging_information
        if (
            information is None
            or self._extrapolation_cooldown >= 0
            or self._request.initial_mean_fraction
            or self._is_approximate
            or self._constraint
            or self._flat_step_count
        ):
            return None
        factor = Factorization(information, step.factor.is_dropped)
        null_space = factor.compute_null_space()
        if not null_space or factor.is_indefinite:
            return None
        direction = null_space.compute_component(step.direction)
        multiplier = min(
            _EXTRAPOLATION_FACTOR,
            _MAX_EXTRAPOLATION
            / max(
                self._problem.compute_predictor_change(direction, self._evaluation.column_max_abs),
                1,
            ),
        )
        return step.change + multiplier * self._request.basis.to_original(direction)

    def _try_step(
        self, step: NewtonStep, change: Floats, step_size: float
    ) -> SolverGenerator[float | None]:
        """Accept `change` and return None if it improves the objective, else a backtrack factor."""
        current, evaluation = self._request, self._evaluation
        predictor_change = step_size * step.predictor_change
        next_barrier = self._propose_next_barrier(step, step_size)
        is_persistent = predictor_change > max(self._last_predictor_change / 2, DIVERGENCE_STEP / 4)
        monitors_step = (
            predictor_change > 3 * DIVERGENCE_STEP
            or is_persistent
            or evaluation.boundary_distance < math.inf
            or evaluation.non_diverging_information is not None
        )
        request = EvaluationRequest(
            current.coef + change,
            self._rank.basis,
            initial_mean_fraction=current.initial_mean_fraction * max(1 - step_size, 0),
            last_step=(change, current.initial_mean_fraction * step_size)
            if monitors_step
            else None,
            clips_weights=self._clips_weights,
            needs_expected_information=self._is_next_pass_final(step, predictor_change),
            barrier=next_barrier or current.barrier,
            previous_barrier=next_barrier and current.barrier,
        )
        response = yield request
        if isinstance(response, DomainViolation):
            self._violation_count += step_size <= 1 and response.feasible_fraction < 1
            return 0.8 * response.feasible_fraction if response.feasible_fraction < 1 else 0.1
        assert isinstance(response, EvaluationResult)
        old_value = evaluation.deviance + evaluation.barrier_penalties[0]
        new_value = response.deviance + response.barrier_penalties[next_barrier is not None]
        if self._constraint:
            old_value += self._constraint.compute_value(current.coef)
            new_value += self._constraint.compute_value(request.coef)
        # Near the optimum, the deviance's rounding error exceeds the decrease of a good step.
        is_trusted = self._problem.is_quadratic or predictor_change < 1e-5 * min(
            evaluation.boundary_distance, 1
        )
        is_trusted |= not self._problem.has_merit_function
        predictor_magnitude = 10 + self._problem.compute_predictor_change(
            current.coef, evaluation.column_max_abs
        )
        rounding_error = (
            1e-12 * abs(old_value) + 1e-16 * predictor_magnitude * self._problem.deviance_scale
        )
        if (
            new_value <= old_value + rounding_error
            or current.initial_mean_fraction
            or (is_trusted and new_value < 2 * old_value + 1e-9)
        ):
            self._request, self._evaluation, self._last_predictor_change = (
                request,
                response,
                predictor_change,
            )
            return None
        slope = 2 * step_size * step.decrement
        return min(max(slope / (2 * (new_value - old_value + slope)), 0.1), 0.5)

    def _can_add_barrier(self) -> bool:
        return (
            self._request.barrier is None
            and self._evaluation.reachable_boundary_distance < math.inf
        )

    def _add_barrier(self, step: NewtonStep) -> SolverGenerator[None]:
        # While initial means contribute, the deviance understates the force on the barrier.
        deviance = max(
            self._evaluation.deviance, step.decrement if self._request.initial_mean_fraction else 0
        )
        yield from self._reevaluate_request(
            barrier=Barrier.create_initial(deviance / self._problem.nobs)
        )

    def _propose_next_barrier(self, step: NewtonStep, step_size: float) -> Barrier | None:
        """Return a weaker barrier once the iterate is near the optimum for the current one."""
        request = self._request
        if request.barrier is None or self._iterate.is_barrier_negligible:
            return None
        is_in_transition = (
            step_size < 1
            or request.initial_mean_fraction
            or request.previous_barrier
            or request.forces_convexity
        )
        if is_in_transition or step.decrement > request.barrier.strength:
            return None
        return request.barrier.reduce_strength(self._evaluation.reachable_boundary_distance)

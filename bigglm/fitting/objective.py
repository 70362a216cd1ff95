"""The objective of a fit: it forwards an optimizer's requests to passes, and adds penalties."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigglm.core.arrays import Floats, Mask
from bigglm.core.control import Control
from bigglm.design.data_profile import DataProfile
from bigglm.fitting.pass_generators import PassGenerator
from bigglm.fitting.passes import LikelihoodModel, PassRequest, PassResult, Statistic
from bigglm.linalg.information import Factorization
from bigglm.optimize.constrained_step import ConstrainedStepSolver
from bigglm.optimize.convergence import Iterate, NewtonStep
from bigglm.optimize.newton import NewtonOptimizer, ThirdOrderCorrection
from bigglm.optimize.penalties import (
    BoxConstraint,
    L1Penalty,
    QuadraticPenalty,
    RidgePenalty,
    build_step_solver,
)
from bigglm.optimize.quasi_newton import BfgsStepper, QuasiNewtonState, run_quasi_newton
from bigglm.optimize.requests import (
    DomainViolation,
    EvaluationRequest,
    EvaluationResponse,
    EvaluationResult,
    Problem,
    Solution,
    SolverGenerator,
    SolveTarget,
)

# Newton's method takes over from quasi-Newton at a step of this size, in units of the link scale.
_QUASI_NEWTON_TOLERANCE = 2e-5


@dataclass(frozen=True)
class Objective:
    """The deviance of `likelihood` plus all penalties, to be minimized within all constraints.

    Attributes
    ----------
    column_mask : ndarray of bool, optional
        The coefficients that may be nonzero.
    folds : frozenset of int, optional
        The cross-validation folds whose rows count.
    statistics : tuple of Statistic
        Additional sums for each pass to compute.
    needs_expected_information, allows_basis_change : bool
        What hyperparameter estimators require of each pass.
    """

    likelihood: LikelihoodModel
    quadratic_penalties: tuple[QuadraticPenalty, ...] = ()
    nonsmooth_penalties: tuple[L1Penalty, ...] = ()
    constraints: tuple[BoxConstraint, ...] = ()
    column_mask: Mask | None = None
    folds: frozenset[int] | None = None
    statistics: tuple[Statistic[Any], ...] = ()
    needs_expected_information: bool = False
    allows_basis_change: bool = True

    @functools.cached_property
    def step_solver(self) -> ConstrainedStepSolver | None:
        """The nonsmooth penalties and the constraints together, or None if there are none."""
        return build_step_solver(self.nonsmooth_penalties, self.constraints)

    def add_penalties(self, *penalties: QuadraticPenalty) -> Objective:
        return replace(self, quadratic_penalties=(*self.quadratic_penalties, *penalties))

    def add_statistic(self, statistic: Statistic[Any]) -> Objective:
        return replace(self, statistics=(*self.statistics, statistic))

    def compute_quadratic_penalty(self, coef: Floats) -> float:
        return sum(penalty.compute_value(coef) for penalty in self.quadratic_penalties)

    def sum_ridge_weights(self) -> Floats | float:
        """Return the diagonal that the ridge penalties add to the information."""
        return sum(p.weights for p in self.quadratic_penalties if isinstance(p, RidgePenalty))

    def evaluate(self, request: EvaluationRequest) -> PassGenerator[EvaluationResponse]:
        """Compute the smooth part of the objective, with its derivatives, in one pass."""
        response, _ = yield from self.evaluate_likelihood(request)
        return self.apply_penalties(response, request)

    def evaluate_likelihood(
        self, request: EvaluationRequest
    ) -> PassGenerator[tuple[EvaluationResponse, PassResult]]:
        """Compute the unpenalized deviance with its derivatives, and the `statistics`."""
        if self.needs_expected_information:
            request = replace(request, needs_expected_information=True)
        (result,) = yield [PassRequest(self.likelihood, request, self.folds, self.statistics)]
        response = self.likelihood.build_response(request, result)
        result.products.clear()  # They may be large, and `result` lives until the next pass.
        return response, result

    def apply_penalties(
        self, response: EvaluationResponse, request: EvaluationRequest
    ) -> EvaluationResponse:
        if isinstance(response, DomainViolation):
            return response
        for penalty in self.quadratic_penalties:
            response = penalty.add_to(response, request)
        if (mask := self.column_mask) is not None:
            response = replace(response, score=response.score * mask)
            if isinstance(response, EvaluationResult):
                response = response.map_information(lambda matrix: matrix.mask_columns(mask))
        return response


@dataclass(frozen=True)
class Start:
    """Where an optimizer begins.

    Attributes
    ----------
    candidates : sequence of ndarray
        Coefficient vectors. The first with a deviance of at most `max_deviance` is used, or else
        the last.
    third_order_correction : callable, optional
        Improves the first Newton step.
    is_near_optimum : bool
        Whether the first pass may also be the last.
    approximate_evaluation : EvaluationResult, optional
        Information for quasi-Newton steps, where accumulating it in each pass would cost more.
    constant_candidates : sequence of ndarray
        Coefficients that give every row the same linear predictor, if the model has any.
    pilot_ridge : RidgePenalty, optional
        The penalty that stabilized a fit to the pilot sample, if there was one.
    """

    candidates: Sequence[Floats]
    max_deviance: float = math.inf
    third_order_correction: ThirdOrderCorrection | None = None
    is_near_optimum: bool = False
    approximate_evaluation: EvaluationResult | None = None
    constant_candidates: Sequence[Floats] = ()
    pilot_ridge: RidgePenalty | None = None


def minimize_objective(
    objective: Objective,
    start: Start,
    profile: DataProfile,
    control: Control,
    target: SolveTarget = "estimates",
) -> PassGenerator[Solution]:
    """Minimize an objective that has no hyperparameters to estimate."""
    optimizer = create_optimizer(objective, start, profile, control, target)
    return forward_requests(optimizer, objective.evaluate)


def forward_requests[T](
    optimizer: SolverGenerator[T],
    evaluate: Callable[[EvaluationRequest], PassGenerator[EvaluationResponse]],
) -> PassGenerator[T]:
    """Run `optimizer` to its end, responding to each of its requests with `evaluate`."""
    response: Any = None
    while True:
        try:
            request = optimizer.send(response)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        response = yield from evaluate(request)


def create_optimizer(
    objective: Objective,
    start: Start,
    profile: DataProfile,
    control: Control,
    target: SolveTarget,
    update_hyperparameters: Callable[[Iterate, NewtonStep], Floats | None] | None = None,
) -> SolverGenerator[Solution]:
    """Run Newton's method, after quasi-Newton steps if `start` has information for them."""
    problem = objective.likelihood.describe_problem(profile)
    allows_basis_change = problem.allows_basis_change and objective.allows_basis_change
    problem = replace(problem, target=target, allows_basis_change=allows_basis_change)
    candidates, is_near_optimum = start.candidates, start.is_near_optimum
    if not candidates and (problem.is_quadratic or not problem.size):
        candidates = [np.zeros(problem.size)]
    is_smooth = not (update_hyperparameters or objective.step_solver or problem.is_quadratic)
    if start.approximate_evaluation and is_smooth:
        state = yield from create_bfgs_optimizer(
            candidates[0], start.approximate_evaluation, problem, _QUASI_NEWTON_TOLERANCE
        )
        if state:
            candidates = [state.coef + state.is_converged * state.step, *candidates]
            is_near_optimum = state.is_converged
    newton = NewtonOptimizer(
        problem,
        control.max_iterations,
        control.tolerance,
        start.third_order_correction,
        update_hyperparameters,
        objective.step_solver,
    )
    return (yield from newton.minimize(candidates, start.max_deviance, is_near_optimum))


def create_bfgs_optimizer(
    coef: Floats, evaluation: EvaluationResult, problem: Problem, tolerance: float
) -> SolverGenerator[QuasiNewtonState | None]:
    """Run BFGS from `evaluation.information`, until no linear predictor changes by `tolerance`."""

    def is_converged(state: QuasiNewtonState) -> bool:
        return problem.compute_predictor_change(state.step, evaluation.column_max_abs) <= tolerance

    return run_quasi_newton(coef, BfgsStepper(Factorization(evaluation.information)), is_converged)

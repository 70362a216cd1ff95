"""The iteration that estimates hyperparameters, such as theta or a smoothing parameter.

Updates are interleaved with Newton steps, because a nested loop would multiply the passes.
"""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bigglm.core.arrays import Floats
from bigglm.fitting.context import FitContext
from bigglm.fitting.objective import Objective, Start, create_optimizer, forward_requests
from bigglm.fitting.pass_generators import PassGenerator
from bigglm.fitting.passes import PassResult
from bigglm.fitting.solution import ModelSolution
from bigglm.optimize.convergence import Iterate, NewtonStep
from bigglm.optimize.requests import (
    EvaluationRequest,
    EvaluationResponse,
    EvaluationResult,
    Solution,
    SolveTarget,
)

# The tolerance of a fit to the pilot sample, in standard errors.
_PILOT_TOLERANCE = 0.3


@dataclass(frozen=True)
class IterationState:
    """What an estimator sees after a pass.

    Attributes
    ----------
    objective : Objective
        The objective with all updates so far.
    iterate, step
        The penalized evaluation, and the Newton step from it.
    unpenalized : EvaluationResult
        The same evaluation without the penalties.
    pass_result : PassResult
        The sums of that pass, with the objective's statistics.
    """

    objective: Objective
    iterate: Iterate
    step: NewtonStep
    unpenalized: EvaluationResult
    pass_result: PassResult

    @property
    def next_coef(self) -> Floats:
        """The coefficients after the full Newton step."""
        return self.iterate.request.coef + self.step.change


@dataclass(frozen=True)
class Update[V]:
    """Proposed `values`, and their `distance` from the current ones in standard errors."""

    values: V
    distance: float


class HyperparameterEstimator[V](abc.ABC):
    """Holds some hyperparameters, and proposes updates whose values are of type V."""

    # An update is applied if its distance exceeds this multiple of `Control.tolerance`.
    tolerance_multiple = 5.0

    @abc.abstractmethod
    def extend_objective(self, objective: Objective) -> Objective:
        """Add the penalties, statistics or family that the current values imply."""

    @abc.abstractmethod
    def propose_update(self, state: IterationState) -> Update[V] | None:
        """Return the next values, or None to leave this iteration to the line search."""

    @abc.abstractmethod
    def apply_update(self, state: IterationState, values: V) -> Floats | None:
        """Adopt `values`. Return the next coefficients, or None for `state.next_coef`."""

    def record_convergence(self, state: IterationState, values: V) -> None:  # noqa: B027
        """Handle an update that is within the tolerance, and so is not applied."""

    def finalize_solution(self, solution: ModelSolution) -> ModelSolution:
        """Add the estimates to a converged solution."""
        return solution


type Estimators = Sequence[HyperparameterEstimator[Any]]


def build_objective(base: Objective, estimators: Estimators) -> Objective:
    """Return `base` under the current values of all hyperparameters."""
    return functools.reduce(lambda total, item: item.extend_objective(total), estimators, base)


def solve_model(
    context: FitContext,
    objective: Objective,
    estimators: Estimators,
    start: Start,
    target: SolveTarget = "estimates",
) -> PassGenerator[Solution]:
    """Minimize `objective` until the coefficients and all hyperparameters have converged."""
    iteration = _HyperparameterIteration(objective, estimators, context.control.tolerance)
    update = iteration.update_hyperparameters if estimators else None
    optimizer = create_optimizer(
        iteration.objective, start, context.profile, context.control, target, update
    )
    return forward_requests(optimizer, iteration.evaluate)


class _HyperparameterIteration:
    def __init__(self, base: Objective, estimators: Estimators, tolerance: float) -> None:
        self._base, self._estimators, self._tolerance = base, estimators, tolerance
        self.objective = build_objective(base, estimators)
        self._last_pass: tuple[EvaluationResult, PassResult]

    def evaluate(self, request: EvaluationRequest) -> PassGenerator[EvaluationResponse]:
        response, result = yield from self.objective.evaluate_likelihood(request)
        if isinstance(response, EvaluationResult):
            self._last_pass = response, result
        return self.objective.apply_penalties(response, request)

    def update_hyperparameters(self, iterate: Iterate, step: NewtonStep) -> Floats | None:
        """Apply each estimator's update in turn. Return the next coefficients if any changed."""
        proposals: list[Floats | None] = []
        for estimator in self._estimators:
            state = IterationState(self.objective, iterate, step, *self._last_pass)
            if (update := estimator.propose_update(state)) is None:
                continue
            tolerance = estimator.tolerance_multiple * self._tolerance
            if update.distance <= (
                _PILOT_TOLERANCE if iterate.problem.target == "start" else tolerance
            ):
                estimator.record_convergence(state, update.values)
            else:
                proposals.append(estimator.apply_update(state, update.values))
                self.objective = build_objective(self._base, self._estimators)
        if not proposals:
            return None
        # The estimators' corrections to the Newton step add up.
        first, *others = [coef for coef in proposals if coef is not None] or [state.next_coef]
        return sum((coef - state.next_coef for coef in others), first)

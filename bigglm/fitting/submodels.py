"""Compute the deviances of models that omit some columns, all in shared passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigglm.core.arrays import Floats, Mask
from bigglm.core.control import Control
from bigglm.errors import ConvergenceError
from bigglm.execution.dataset import Dataset
from bigglm.fitting.fit import reopen_fitted_rows
from bigglm.fitting.objective import Objective, Start, forward_requests, minimize_objective
from bigglm.fitting.pass_generators import PassGenerator, combine_generators
from bigglm.fitting.result import FitResult
from bigglm.linalg.basis import Basis
from bigglm.linalg.information import Factorization, Information
from bigglm.optimize.convergence import get_deviance_tolerance
from bigglm.optimize.quasi_newton import BfgsStepper, QuasiNewtonState, run_quasi_newton
from bigglm.optimize.rank import RankTracker
from bigglm.optimize.requests import EvaluationRequest, EvaluationResult


@dataclass(frozen=True)
class Submodel:
    """The deviance and rank of a fit to a subset of the columns."""

    deviance: float
    rank: int


def fit_submodels(
    result: FitResult, column_masks: Sequence[Mask], data: Dataset, client: Any, control: Control
) -> list[Submodel]:
    """Fit one model for each mask of the coefficients to keep, on the rows of `result`."""
    with reopen_fitted_rows(result, data, client, control) as runner:
        return runner.run_passes(_solve_submodels(result, column_masks, control))


def _solve_submodels(
    result: FitResult, column_masks: Sequence[Mask], control: Control
) -> PassGenerator[list[Submodel]]:
    information = yield from _compute_shared_information(result)
    generators = [
        _solve_by_newton(result, mask, None, control)
        if information is None
        else _solve_by_bfgs(result, mask, information, control)
        for mask in column_masks
    ]
    return (yield from combine_generators(generators))


def _compute_shared_information(result: FitResult) -> PassGenerator[Information | None]:
    """Verify the rows, and return the full model's information if it is well conditioned."""
    coef, on_boundary = result.coefficients.centred, result.statistics.on_boundary
    request = EvaluationRequest(coef, Basis.create_original(len(coef)), clips_weights=True)
    evaluation = yield from Objective(result.likelihood).evaluate(request)
    if not isinstance(evaluation, EvaluationResult):
        # An optimum on the boundary may lie a rounding error outside it.
        if not on_boundary:
            result.require_fitted_rows(math.nan)
        return None
    result.require_fitted_rows(evaluation.deviance)
    if on_boundary or result.coefficients.separated.any():
        return None
    factor = Factorization(evaluation.information)
    is_usable = not factor.is_indefinite and RankTracker(len(coef), True).update_rank(factor)
    return evaluation.information if is_usable else None


def _solve_by_bfgs(
    result: FitResult, mask: Mask, information: Information, control: Control
) -> PassGenerator[Submodel]:
    def is_converged(state: QuasiNewtonState) -> bool:
        # The last step's predicted decrease is accurate to a few percent.
        tolerance = get_deviance_tolerance(state.deviance, result.statistics.dispersion)
        return state.decrement <= 30 * tolerance

    coef, factor = result.coefficients.centred, Factorization(information.mask_columns(mask))
    start = coef * mask + factor.solve_system(information.multiply_vector(coef * ~mask))
    optimizer = run_quasi_newton(start, BfgsStepper(factor), is_converged)
    objective = Objective(result.likelihood, column_mask=mask)
    state = yield from forward_requests(optimizer, objective.evaluate)
    if state is None or not state.is_converged:
        return (yield from _solve_by_newton(result, mask, state.coef if state else None, control))
    return Submodel(state.deviance - state.decrement, int(np.sum(~factor.is_dropped)))


def _solve_by_newton(
    result: FitResult, mask: Mask, initial_coef: Floats | None, control: Control
) -> PassGenerator[Submodel]:
    null_deviance, provenance = result.statistics.null_deviance, result.provenance
    if not mask.any():
        return Submodel(null_deviance, 0)
    candidates = [] if initial_coef is None else [initial_coef]
    if len(provenance.null_coef):
        candidates += result.predictors_design.build_constant_coefficients(provenance.null_coef)
    objective = Objective(result.likelihood, column_mask=mask)
    solution = yield from minimize_objective(
        objective, Start(candidates, null_deviance), provenance.profile, control, "deviance"
    )
    if solution.failure or solution.aliased is None:
        raise ConvergenceError(
            f"A model with fewer terms did not converge: {solution.failure}. Increase "
            f"Control(max_iterations={control.max_iterations}), or fit the models separately."
        )
    return Submodel(solution.deviance, int(np.sum(~solution.aliased.undetermined_mask)))

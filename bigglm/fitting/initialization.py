"""Choose starting coefficients from the pilot sample. A start changes the passes, not the fit."""

import math
from dataclasses import replace

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.fitting import starting_values
from bigglm.fitting.categorical_likelihood import CategoricalLikelihood
from bigglm.fitting.context import FitContext
from bigglm.fitting.hyperparameters import Estimators, solve_model
from bigglm.fitting.objective import Objective, Start, create_bfgs_optimizer, forward_requests
from bigglm.fitting.pass_generators import combine_generators
from bigglm.fitting.scalar_likelihood import ScalarLikelihood
from bigglm.fitting.tiles import is_high_dimensional
from bigglm.linalg.basis import Basis
from bigglm.optimize.newton import ThirdOrderCorrection
from bigglm.optimize.penalties import RidgePenalty
from bigglm.optimize.requests import EvaluationRequest, EvaluationResult, ScoreResult

# With fewer pilot rows per coefficient, the pilot's third derivatives are mostly sampling noise.
_MIN_CORRECTION_ROWS_PER_COEFFICIENT = 150
# Quasi-Newton on the pilot stops at a step of this size, in units of the link scale.
_PILOT_STEP_TOLERANCE = 0.1


def compute_cold_starts(context: FitContext, is_partial: bool = False) -> tuple[Start, Start]:
    """Return starts for the model and its null model. `is_partial`: only some rows are profiled."""
    null_design = context.null_likelihood.predictors_design
    fits_pilot = context.has_small_pilot or is_partial
    fits_pilot = fits_pilot and context.predictors_design.size > null_design.size
    # The null model's optimum may lie next to a boundary, from which steps would be short.
    fits_intercept = context.pilot.offset is not None and null_design.size
    fits_intercept = fits_intercept and not _has_boundaries(context)
    predictors, null_deviance = _compute_constant_predictors(context), math.nan
    if fits_pilot or fits_intercept:
        null_start = Start(null_design.build_constant_coefficients(predictors))
        null_solution = context.run_pilot_passes(
            context.minimize_objective(Objective(context.null_likelihood), null_start, "deviance")
        )
        null_deviance = null_solution.deviance
        if fits_intercept and not null_solution.failure:
            predictors = null_solution.coef
    constants = context.predictors_design.build_constant_coefficients(predictors)
    start = Start(constants, constant_candidates=constants)
    if fits_pilot:
        start = _fit_pilot(context, start, null_deviance)
    return start, Start(null_design.build_constant_coefficients(predictors))


def compute_warm_starts(
    context: FitContext, coef: Floats, null_coef: Floats, is_near_optimum: bool
) -> tuple[Start, Start]:
    """Return starts at an earlier fit, with constant coefficients in case that is invalid."""
    predictors = _compute_constant_predictors(context)
    constants = context.predictors_design.build_constant_coefficients(predictors)
    null_design = context.null_likelihood.predictors_design
    start = Start(
        [coef, *constants],
        _compute_max_warm_deviance(context),
        _build_third_order_correction(context),
        is_near_optimum,
        constant_candidates=constants,
    )
    return start, Start([null_coef, *null_design.build_constant_coefficients(predictors)])


def refine_start(
    context: FitContext, objective: Objective, estimators: Estimators, start: Start
) -> Start:
    """Fit the pilot again with the objective's penalties, which also updates `estimators`."""
    is_extended = objective.quadratic_penalties or objective.step_solver or estimators
    if start.is_near_optimum or not start.pilot_ridge or not is_extended:
        return start
    objective = objective.add_penalties(start.pilot_ridge)
    solution = context.run_pilot_passes(
        solve_model(context, objective, estimators, Start(start.candidates), "start")
    )
    # The maximum was computed under the initial hyperparameters.
    max_deviance = math.inf if estimators else start.max_deviance
    return start if solution.failure else Start([solution.coef, *start.candidates], max_deviance)


def _compute_constant_predictors(context: FitContext) -> Floats:
    likelihood, profile, pilot = context.likelihood, context.profile, context.pilot
    if isinstance(likelihood, CategoricalLikelihood):
        return starting_values.compute_class_predictors(likelihood, profile, pilot)
    return np.array([starting_values.compute_intercept(likelihood.response_model, profile, pilot)])


def _has_boundaries(context: FitContext) -> bool:
    likelihood = context.likelihood
    return isinstance(likelihood, ScalarLikelihood) and bool(likelihood.response_model.boundaries)


def _compute_max_warm_deviance(context: FitContext) -> float:
    """The previous coefficients may give an extreme new row a mean that is many steps away."""
    previous = context.previous
    if previous is None or context.spec.is_quadratic:
        return math.inf
    growth = context.profile.weight / previous.provenance.profile.weight
    return 2 * growth * max(previous.statistics.null_deviance, previous.statistics.deviance)


def _fit_pilot(context: FitContext, start: Start, null_deviance: float) -> Start:
    """Prepend a ridge-stabilized fit of the pilot to the constant candidates of `start`."""
    profile, pilot, constants = context.profile, context.pilot, start.candidates
    variance_scale, max_deviance = profile.row_count / len(pilot.y), math.inf
    if null_deviance > 0:
        max_deviance = 2 * null_deviance
        if context.spec.family.fixed_dispersion is None:
            variance_scale *= null_deviance / profile.nobs
    origin = constants[0] if constants else np.zeros(context.predictors_design.size)
    ridge = _build_pilot_ridge(context, origin, variance_scale)
    objective, centre = Objective(context.likelihood, (ridge,)), np.asarray(ridge.centre)
    start, has_boundaries = replace(start, pilot_ridge=ridge), _has_boundaries(context)
    if (
        is_high_dimensional(pilot)
        and constants
        and not (has_boundaries or context.spec.is_quadratic)
    ):
        start = replace(start, max_deviance=max_deviance)
        return _fit_pilot_by_bfgs(context, objective, centre, start)
    pilot_start = Start(constants and [centre, *constants], max_deviance)
    solution = context.run_pilot_passes(context.minimize_objective(objective, pilot_start, "start"))
    if solution.failure:
        return start
    interior = [0.9 * solution.coef + 0.1 * origin] if has_boundaries and constants else []
    return replace(
        start,
        candidates=[solution.coef, *interior, *constants],
        max_deviance=max_deviance,
        third_order_correction=_build_third_order_correction(context),
    )


def _build_pilot_ridge(context: FitContext, origin: Floats, variance_scale: float) -> RidgePenalty:
    matrix, pilot = context.matrix, context.pilot
    if isinstance(context.likelihood, ScalarLikelihood):
        return starting_values.build_pilot_ridge(
            matrix, context.response_model, context.profile, pilot, origin, variance_scale
        )
    prior_scales = starting_values.compute_prior_scales(matrix, pilot)
    column_indices = context.predictors_design.column_indices
    return RidgePenalty(variance_scale / prior_scales[column_indices] ** 2, origin)


def _fit_pilot_by_bfgs(
    context: FitContext, objective: Objective, coef: Floats, start: Start
) -> Start:
    """Accumulate the pilot's information only twice, and pass the second on to the full fit."""
    basis = Basis.create_original(len(coef))
    evaluation = context.run_pilot_passes(objective.evaluate(EvaluationRequest(coef, basis)))
    if not isinstance(evaluation, EvaluationResult):
        return start
    problem = context.likelihood.describe_problem(context.profile)
    optimizer = create_bfgs_optimizer(coef, evaluation, problem, _PILOT_STEP_TOLERANCE)
    state = context.run_pilot_passes(forward_requests(optimizer, objective.evaluate))
    if not state:
        return start
    evaluation = context.run_pilot_passes(objective.evaluate(EvaluationRequest(state.coef, basis)))
    if not isinstance(evaluation, EvaluationResult):
        return start
    candidates = [state.coef, *start.candidates]
    return replace(start, candidates=candidates, approximate_evaluation=evaluation)


def _build_third_order_correction(context: FitContext) -> ThirdOrderCorrection | None:
    """Estimate the score left after a Newton step by the pilot score's second difference."""

    def estimate_remaining_score(coef: Floats, step: Floats, basis: Basis) -> Floats | None:
        objective = Objective(context.likelihood)
        evaluations = [
            objective.evaluate(EvaluationRequest(coef + sign * step, basis, is_score_only=True))
            for sign in (-1, 0, 1)
        ]
        responses = context.run_pilot_passes(combine_generators(evaluations))
        scores = [response.score for response in responses if isinstance(response, ScoreResult)]
        if len(scores) < 3:
            return None
        return basis.transform_gradient((scores[0] + scores[2]) / 2 - scores[1])

    min_row_count = _MIN_CORRECTION_ROWS_PER_COEFFICIENT * context.predictors_design.size
    is_informative = len(context.pilot.y) >= min_row_count and context.has_small_pilot
    return estimate_remaining_score if is_informative else None

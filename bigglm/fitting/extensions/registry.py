"""Assemble and solve the objective for a specification that goes beyond a plain likelihood."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from bigglm.errors import UsageError
from bigglm.fitting.context import FitContext
from bigglm.fitting.extensions.coefficient_options import build_box_constraint
from bigglm.fitting.extensions.cross_validation import partition_into_folds
from bigglm.fitting.extensions.elastic_net import ElasticNetFitter
from bigglm.fitting.extensions.family_parameters import FamilyParameterEstimator, NullModelTracker
from bigglm.fitting.extensions.firth import FirthEstimator
from bigglm.fitting.extensions.gee import solve_estimating_equations
from bigglm.fitting.extensions.grouped_passes import open_grouped_passes
from bigglm.fitting.extensions.prior import PriorScaleEstimator
from bigglm.fitting.extensions.smoothing_parameters import SmoothingParameterEstimator
from bigglm.fitting.hyperparameters import HyperparameterEstimator, build_objective, solve_model
from bigglm.fitting.initialization import refine_start
from bigglm.fitting.objective import Objective, Start
from bigglm.fitting.pass_generators import PassGenerator, combine_generators
from bigglm.fitting.solution import Hyperparameters, ModelSolution
from bigglm.spec.features import Feature
from bigglm.spec.penalties import ElasticNet


def solve_extended_model(context: FitContext, start: Start, null_start: Start) -> ModelSolution:
    """Solve the model and its null model, with all features that `context.spec` requests."""
    with partition_into_folds(context), open_grouped_passes(context) as runner:
        solution = runner.run_passes(_solve_both_models(context, start, null_start))
    if context.spec.arguments.correlation is None or solution.main.failure:
        return solution
    if context.spec.arguments.correlation == "independence":
        solution = replace(solution, hyperparameters=Hyperparameters(working_correlation=0.0))
    else:
        solution = solve_estimating_equations(context, solution)
    dispersion = solution.main.pearson / context.profile.nobs
    return replace(solution, loglik=math.nan, dispersion=dispersion)


def _solve_both_models(
    context: FitContext, start: Start, null_start: Start
) -> PassGenerator[ModelSolution]:
    spec, hyperparameters, parameterization = context.spec, Hyperparameters(), None
    constraints = (build_box_constraint(context),) if spec.arguments.bounds else ()
    objective = Objective(context.likelihood, constraints=constraints)
    if isinstance(spec.arguments.penalty, ElasticNet):
        fitter = ElasticNetFitter(context, spec.arguments.penalty, start)
        objective, start, hyperparameters, parameterization = yield from fitter.choose_penalty()

    family_estimator = (
        FamilyParameterEstimator(context) if Feature.FAMILY_PARAMETER in spec.features else None
    )
    estimators: list[HyperparameterEstimator[Any]] = [family_estimator] if family_estimator else []
    # The pilot's ridge penalty is in the model's own coefficients.
    if parameterization is None:
        start = refine_start(context, objective, estimators, start)
    if spec.arguments.prior:
        estimators.append(PriorScaleEstimator(context, spec.arguments.prior, family_estimator))
    if spec.arguments.penalty == "firth":
        estimators.append(FirthEstimator(context))
    smoothing = SmoothingParameterEstimator(context) if context.design.has_penalized_terms else None
    estimators += [smoothing] if smoothing else []

    null_objective = Objective(context.null_likelihood)
    trackers = [NullModelTracker(context, family_estimator)] if family_estimator else []
    main, null = yield from combine_generators(
        [
            solve_model(
                context,
                objective,
                estimators,
                start,
                "coefficients" if spec.arguments.prior else "estimates",
            ),
            solve_model(context, null_objective, trackers, null_start, "deviance"),
        ]
    )
    if main.failure:
        return ModelSolution(spec, main, null, math.nan)
    # A null model that converged early has not seen the last updates of the family.
    if any(tracker.synchronize_family() for tracker in trackers):
        null = yield from solve_model(
            context, null_objective, trackers, Start([null.coef]), "deviance"
        )

    solution = ModelSolution(spec, main, null, main.deviance, hyperparameters=hyperparameters)
    solution = _account_for_penalties(solution, build_objective(objective, estimators))
    if parameterization:
        solution = parameterization.reduce_solution(solution)
    for estimator in estimators:
        solution = estimator.finalize_solution(solution)
    return (yield from smoothing.correct_covariance(solution)) if smoothing else solution


def _account_for_penalties(solution: ModelSolution, objective: Objective) -> ModelSolution:
    """Subtract the penalties from the deviance, and compute each coefficient's degrees of freedom.

    These are the diagonal of (H + P)⁻¹ H for the ridge penalty P, and zero for a coefficient at a
    bound or at the lasso's zero.
    """
    main, step_solver = solution.main, objective.step_solver
    if not (objective.quadratic_penalties or step_solver):
        return solution
    aliased, covariance = main.resolve_aliasing()
    variances = covariance.compute_diagonal()
    coefficient_df = (variances > 0).astype(np.float64)
    if objective.quadratic_penalties:
        coefficient_df -= objective.sum_ridge_weights() * variances
    untestable = None
    if step_solver:
        untestable = step_solver.find_active(main.coef)
        identified = main.coef - aliased.compute_component(main.coef)
        if not np.allclose(identified, step_solver.project_to_bounds(identified), 1e-9, 1e-12):
            raise UsageError(
                "Some coefficients in bounds= are aliased with others, so their bounds are "
                "undefined. Remove the redundant terms, which a fit without bounds lists."
            )
    if solution.hyperparameters.alpha:
        untestable = np.ones(len(coefficient_df), bool)
    deviance = max(main.deviance - objective.compute_quadratic_penalty(main.coef), 0.0)
    return replace(
        solution, deviance=deviance, coefficient_df=coefficient_df, untestable=untestable
    )

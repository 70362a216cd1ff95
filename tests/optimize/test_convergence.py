"""The convergence criteria, at known distances from the optimum of a small likelihood."""

from dataclasses import replace

import numpy as np
import pytest
from dense_objectives import DenseGlm, compute_poisson_terms

from bigglm.linalg.basis import Basis
from bigglm.linalg.information import Factorization
from bigglm.optimize.barrier import Barrier
from bigglm.optimize.convergence import Iterate, NewtonStep, get_deviance_tolerance
from bigglm.optimize.requests import EvaluationRequest

# The estimate is log(mean(y)) = log(25), with standard error 1 / sqrt(sum(y)) = 0.1.
GLM = DenseGlm(np.ones((4, 1)), np.array([10.0, 20, 30, 40]), compute_poisson_terms)


def build_iterate(distance, **request_fields):
    """Return the iterate `distance` standard errors above the optimum, and its Newton step."""
    coef = np.array([np.log(25) + 0.1 * distance])
    request = EvaluationRequest(coef, Basis.create_original(1), **request_fields)
    evaluation = GLM.evaluate_request(request)
    factor = Factorization(evaluation.information)
    change = factor.solve_system(evaluation.score)
    step = NewtonStep(factor, change, change, change @ evaluation.score, abs(change[0]))
    return Iterate(GLM.build_problem(), request, evaluation), step


def test_distance_is_in_standard_errors():
    iterate, step = build_iterate(0.01)
    assert iterate.compute_distance(step) == pytest.approx(0.01, rel=1e-6)
    scaled = replace(iterate, problem=replace(iterate.problem, estimates_dispersion=True))
    dispersion = iterate.evaluation.deviance / 4
    assert scaled.compute_distance(step) == pytest.approx(0.01 / np.sqrt(dispersion), rel=1e-6)


@pytest.mark.parametrize(("distance", "expected"), [(1.0, False), (1e-2, False), (1e-5, True)])
def test_convergence_implies_that_the_step_ends_within_tolerance(distance, expected):
    iterate, step = build_iterate(distance)
    error = abs(iterate.request.coef[0] + step.change[0] - np.log(25)) / 0.1
    assert iterate.is_converged(step, 1e-8, np.inf) == (error <= 1e-8) == expected


@pytest.mark.parametrize("fields", [{"initial_mean_fraction": 0.5}, {"barrier": Barrier(1.0, 1.0)}])
def test_modified_objective_is_never_converged(fields):
    iterate, step = build_iterate(1e-9, **fields)
    evaluation = replace(iterate.evaluation, reachable_boundary_distance=1.0)
    assert not replace(iterate, evaluation=evaluation).is_converged(step, 1e-8, np.inf)


@pytest.mark.parametrize(("distance", "expected"), [(0.5, True), (5.0, True), (-20.0, False)])
def test_only_short_steps_are_safe_without_a_line_search(distance, expected):
    iterate, step = build_iterate(distance)
    assert iterate.is_safe_step(step) == expected


@pytest.mark.parametrize("deviance", [1e-3, 1e4, 1e12])
def test_deviance_tolerance_is_small_but_above_rounding_error(deviance):
    assert 100 * np.spacing(deviance) < get_deviance_tolerance(deviance, 1.0) <= 1e-11 * deviance

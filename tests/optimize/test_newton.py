"""`NewtonOptimizer` on small likelihoods whose optima are known in closed form or from SciPy."""

from dataclasses import replace

import numpy as np
import pytest
from dense_objectives import (
    DenseGlm,
    compute_gaussian_terms,
    compute_logistic_terms,
    compute_poisson_terms,
    make_glm,
    run_optimizer,
)
from numpy.testing import assert_allclose
from scipy import optimize, special

from bigglm.optimize.constrained_step import ConstrainedStepSolver
from bigglm.optimize.newton import NewtonOptimizer
from bigglm.optimize.requests import DomainViolation


def minimize_deviance(glm, start=None, *, max_iterations=100, constraint=None, evaluate=None):
    optimizer = NewtonOptimizer(glm.build_problem(), max_iterations, 1e-8, None, None, constraint)
    start = np.zeros(glm.x.shape[1]) if start is None else np.array(start, float)
    return run_optimizer(optimizer.minimize([start]), evaluate or glm.evaluate_request)


def solve_score_equations(glm):
    result = optimize.root(glm.compute_gradient, np.zeros(glm.x.shape[1]), tol=1e-12)
    assert np.abs(result.fun).max() < 1e-8
    return result.x


def test_quadratic_is_solved_in_one_evaluation():
    glm = make_glm("gaussian")
    solution, requests = minimize_deviance(glm, glm.x.T @ glm.y / len(glm.y))
    expected, (residual_sum,), *_ = np.linalg.lstsq(glm.x, glm.y)
    assert_allclose(solution.coef, expected, atol=1e-12)
    assert solution.deviance == pytest.approx(residual_sum, rel=1e-12)
    assert len(requests) == 1


@pytest.mark.parametrize("family", ["logistic", "poisson"])
def test_estimates_and_covariance_match_scipy(family):
    glm = make_glm(family)
    solution, requests = minimize_deviance(glm)
    expected = solve_score_equations(glm)
    assert solution.failure is None and len(requests) <= 8
    assert_allclose(solution.coef, expected, atol=1e-8)
    assert solution.deviance == pytest.approx(glm.compute_deviance(expected), rel=1e-11)
    covariance = np.linalg.inv(glm.compute_information(expected))
    assert_allclose(solution.covariance.compute_block(np.arange(4)), covariance, atol=1e-7)


@pytest.mark.parametrize("start", [-20.0, 0.0, 30.0])
def test_line_search_reaches_the_poisson_mean_from_a_distant_start(start):
    y = np.array([3.0, 7, 12, 18])
    solution, _ = minimize_deviance(DenseGlm(np.ones((4, 1)), y, compute_poisson_terms), [start])
    assert_allclose(solution.coef, np.log(y.mean()), atol=1e-8)
    deviances = [iteration.deviance for iteration in solution.history]
    assert (np.diff(deviances) <= 1e-9).all()


def test_step_outside_the_domain_is_shortened():
    glm, violations = DenseGlm(np.ones((2, 1)), np.array([4.0, 6]), compute_poisson_terms), []

    def evaluate_below_two(request):
        if request.coef[0] > 2:
            violations.append(request)
            return DomainViolation(0.5)
        return glm.evaluate_request(request)

    solution, _ = minimize_deviance(glm, evaluate=evaluate_below_two)
    assert violations
    assert_allclose(solution.coef, np.log(5), atol=1e-8)


def test_start_above_max_initial_deviance_is_skipped():
    glm = make_glm("poisson")
    starts = [np.full(4, 3.0), np.zeros(4), np.ones(4)]
    max_deviance = glm.compute_deviance(starts[1]) + 1
    generator = NewtonOptimizer(glm.build_problem(), 100, 1e-8).minimize(starts, max_deviance)
    solution, _ = run_optimizer(generator, glm.evaluate_request)
    assert solution.history[0].deviance == pytest.approx(glm.compute_deviance(starts[1]))


def test_iteration_limit_is_reported_as_a_failure():
    solution, _ = minimize_deviance(make_glm("logistic"), max_iterations=2)
    assert "limit of 2 iterations" in solution.failure


@pytest.mark.parametrize("family", ["gaussian", "logistic"])
def test_aliased_column_is_detected_and_does_not_change_the_fit(family):
    glm = make_glm(family)
    redundant = replace(glm, x=np.column_stack([glm.x, glm.x[:, 1] - 2 * glm.x[:, 2]]))
    solution, _ = minimize_deviance(redundant)
    (null_vector,) = solution.aliased.vectors.T
    assert_allclose(null_vector / null_vector[4], [0, -1, 2, 0, 1], atol=1e-10)
    assert_allclose(redundant.x @ solution.coef, glm.x @ solve_score_equations(glm), atol=1e-7)


def test_nearly_collinear_columns_are_solved_in_a_refined_basis():
    rng = np.random.default_rng(0)
    t, noise = rng.normal(size=(2, 100))
    x = np.column_stack([np.ones(100), t, t + 1e-6 * noise])
    glm = DenseGlm(x, rng.normal(t + noise), compute_gaussian_terms)
    solution, requests = minimize_deviance(glm)
    assert not solution.aliased and len(requests[-1].basis.replaced_indices) == 1
    assert_allclose(solution.coef, np.linalg.lstsq(x, glm.y)[0], rtol=1e-6)


def test_quasi_complete_separation_marks_only_the_diverging_coefficient():
    x = np.column_stack([np.ones(12), np.arange(12) >= 8])
    y = np.array([1.0, 0, 0, 0] * 2 + [1] * 4)
    solution, _ = minimize_deviance(DenseGlm(x, y, compute_logistic_terms))
    assert solution.failure is None
    assert list(solution.unbounded.undetermined_mask) == [False, True]
    assert solution.coef[0] == pytest.approx(special.logit(0.25), abs=1e-8)
    assert solution.deviance == pytest.approx(-4 * np.log(0.25) - 12 * np.log(0.75))


def test_complete_separation_marks_all_coefficients():
    x = np.column_stack([np.ones(6), [-3.0, -2, -1, 1, 2, 4]])
    solution, _ = minimize_deviance(DenseGlm(x, (x[:, 1] > 0) * 1.0, compute_logistic_terms))
    assert solution.failure is None and solution.unbounded.undetermined_mask.all()
    assert solution.deviance < 1e-10


def test_lasso_solution_satisfies_the_optimality_conditions():
    glm, l1_weights = make_glm("logistic"), np.array([0.0, 8, 8, 30])
    constraint = ConstrainedStepSolver(l1_weights, np.full(4, -np.inf), np.full(4, np.inf))
    coef = minimize_deviance(glm, constraint=constraint)[0].coef
    score, is_zero = -glm.compute_gradient(coef) / 2, coef == 0
    assert is_zero.any() and not is_zero[1]
    assert_allclose(score[~is_zero], (l1_weights * np.sign(coef))[~is_zero], atol=1e-6)
    assert (np.abs(score[is_zero]) <= l1_weights[is_zero]).all()


def test_bounded_solution_matches_scipy():
    glm = make_glm("poisson")
    lower, upper = np.array([-np.inf, 0, -0.1, -1]), np.array([np.inf, 0.5, np.inf, 1])
    solution, _ = minimize_deviance(
        glm, constraint=ConstrainedStepSolver(np.zeros(4), lower, upper)
    )
    expected = optimize.minimize(
        glm.compute_deviance,
        np.zeros(4),
        jac=glm.compute_gradient,
        bounds=optimize.Bounds(lower, upper),
        tol=1e-14,
    )
    assert list(solution.coef[1:3]) == [0.5, -0.1]
    assert_allclose(solution.coef, expected.x, atol=1e-6)

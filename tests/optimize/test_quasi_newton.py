"""BFGS updates, and the quasi-Newton iteration that evaluates only the score."""

import numpy as np
from dense_objectives import build_information, make_glm, make_positive_definite, run_optimizer
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

from bigglm.linalg.information import Factorization
from bigglm.optimize.quasi_newton import BfgsStepper, run_quasi_newton
from bigglm.optimize.requests import DomainViolation


def build_stepper(matrix):
    return BfgsStepper(Factorization(build_information(matrix)))


def is_converged(state):
    return state.decrement < 1e-18


def test_steps_match_the_dense_bfgs_formula():
    hessian, initial = make_positive_definite(4, seed=0), make_positive_definite(4, seed=1)
    stepper, inverse = build_stepper(initial), np.linalg.inv(initial)
    points = np.random.default_rng(2).normal(size=(4, 4))
    for index, coef in enumerate(points):
        if index:
            s = coef - points[index - 1]
            y = hessian @ s
            projection = np.eye(4) - np.outer(s, y) / (s @ y)
            inverse = projection @ inverse @ projection.T + np.outer(s, s) / (s @ y)
        score = -hessian @ coef
        step, decrement = stepper(coef, score)
        assert_allclose(step, inverse @ score)
        assert_allclose(decrement, score @ inverse @ score)


def test_update_with_negative_curvature_is_skipped():
    stepper = build_stepper(np.eye(2))
    stepper(np.zeros(2), np.ones(2))
    assert_allclose(stepper(np.ones(2), np.array([2.0, 3]))[0], [2, 3])


def test_approximate_information_converges_with_score_only_requests():
    glm = make_glm("logistic")
    expected = optimize.root(glm.compute_gradient, np.zeros(4), tol=1e-12).x
    stepper = build_stepper(1.2 * glm.compute_information(expected))
    generator = run_quasi_newton(expected + 0.2, stepper, is_converged)
    state, requests = run_optimizer(generator, glm.evaluate_request)
    assert state.is_converged and all(request.is_score_only for request in requests)
    assert_allclose(state.coef, expected, atol=1e-8)


def test_divergence_returns_the_best_state():
    glm = make_glm("gaussian")
    generator = run_quasi_newton(np.zeros(4), lambda _, score: (score, score @ score), is_converged)
    state, requests = run_optimizer(generator, glm.evaluate_request)
    assert not state.is_converged and len(requests) == 2
    assert_array_equal(state.coef, np.zeros(4))


def test_start_outside_the_domain_returns_none():
    generator = run_quasi_newton(np.zeros(2), build_stepper(np.eye(2)), is_converged)
    assert run_optimizer(generator, lambda _: DomainViolation(0.0))[0] is None

"""`ConstrainedStepSolver` on quadratics with an L1 penalty or box constraints."""

import numpy as np
import pytest
from dense_objectives import build_information, make_positive_definite
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

from bigglm.optimize.constrained_step import ConstrainedStepSolver


def build_solver(size, l1_weights=0.0, lower=-np.inf, upper=np.inf):
    return ConstrainedStepSolver(*(np.full(size, value) for value in (l1_weights, lower, upper)))


def compute_step_from_zero(solver, matrix, score, frozen=False):
    size = len(score)
    information = build_information(matrix)
    return solver.compute_step(information, score, np.zeros(size), np.full(size, frozen))


def test_diagonal_lasso_is_soft_thresholding():
    curvature, score = np.array([1.0, 2, 4, 0.5]), np.array([3.0, -5, 0.9, -1])
    step, decrease = compute_step_from_zero(build_solver(4, 1.0), np.diag(curvature), score)
    assert_allclose(step, [2, -2, 0, 0], rtol=1e-14)
    assert decrease == pytest.approx(curvature @ step**2)


@pytest.mark.parametrize("seed", range(5))
def test_box_constraints_match_bounded_least_squares(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(12, 6)), rng.normal(scale=2, size=12)
    step, decrease = compute_step_from_zero(build_solver(6, 0.0, -0.2, 0.3), x.T @ x, x.T @ y)
    expected = optimize.lsq_linear(x, y, (-0.2, 0.3), method="bvls", tol=1e-14)
    assert expected.active_mask.any()
    assert_allclose(step, expected.x, atol=1e-10)
    assert decrease == pytest.approx(y @ y - 2 * expected.cost)


@pytest.mark.parametrize("row_count", [4, 30], ids=["singular", "full_rank"])
@pytest.mark.parametrize("seed", range(3))
def test_correlated_lasso_satisfies_the_optimality_conditions(row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 8)) + rng.normal(size=(row_count, 1))
    y = rng.normal(scale=2, size=row_count)
    step, _ = compute_step_from_zero(build_solver(8, 0.5), x.T @ x, x.T @ y)
    score, is_nonzero = x.T @ (y - x @ step), step != 0
    assert is_nonzero.any() and np.abs(score).max() <= 0.5 + 1e-7
    assert_allclose(score[is_nonzero], 0.5 * np.sign(step[is_nonzero]), atol=1e-7)


def test_frozen_coefficient_does_not_change():
    matrix, score = make_positive_definite(3, seed=0), np.array([1.0, 2, 3])
    step, _ = compute_step_from_zero(build_solver(3), matrix, score, [True, False, False])
    assert_allclose(step, [0, *np.linalg.solve(matrix[1:, 1:], score[1:])])


def test_projection_removes_rounding_error_at_a_bound():
    solver = build_solver(4, 1.0, -1.0, 0.3)
    coef = solver.project_to_bounds(np.array([np.nextafter(0.3, 0), -2, 0, 0.1]))
    assert_array_equal(coef, [0.3, -1, 0, 0.1])
    assert_array_equal(solver.find_active(coef), [True, True, True, False])
    assert solver.compute_value(coef) == pytest.approx(2 * 1.4)

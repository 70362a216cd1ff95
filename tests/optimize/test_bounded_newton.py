"""The projected Newton step for a few bounded parameters."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from bigglm.optimize.bounded_newton import compute_bounded_step

HESSIAN = np.array([[4.0, 1], [1, 2]])
UNBOUNDED = np.full(2, -np.inf), np.full(2, np.inf)


def test_quadratic_minimum_and_its_distance_are_exact():
    minimum = np.array([1.0, -2])
    point, distance = compute_bounded_step(np.zeros(2), -HESSIAN @ minimum, HESSIAN, UNBOUNDED, 10)
    assert_allclose(point, minimum)
    # The information is half the Hessian of a deviance.
    assert distance == pytest.approx(np.sqrt(minimum @ HESSIAN @ minimum / 2))


def test_active_bound_is_held_while_the_free_parameter_is_optimized():
    bounds, gradient = (np.array([0, -np.inf]), UNBOUNDED[1]), np.array([3.0, -1])
    point, _ = compute_bounded_step(np.zeros(2), gradient, HESSIAN, bounds, 10)
    assert_allclose(point, [0, 0.5])


@pytest.mark.parametrize(("curvature", "expected"), [(0.0, -3), (1e-3, -3), (-4.0, -0.5)])
def test_step_descends_at_most_max_step_without_positive_curvature(curvature, expected):
    hessian = np.diag([curvature, 1.0])
    point, _ = compute_bounded_step(np.zeros(2), np.array([2.0, 0]), hessian, UNBOUNDED, 3)
    assert_allclose(point, [expected, 0])


def test_iteration_finds_the_bounded_rosenbrock_minimum():
    point, bounds = np.zeros(2), (np.array([-2.0, -2]), np.array([0.5, 2]))
    for _ in range(30):
        derivatives = optimize.rosen_der(point), optimize.rosen_hess(point)
        point, distance = compute_bounded_step(point, *derivatives, bounds, 0.5)
    assert_allclose(point, [0.5, 0.25])
    assert distance < 1e-10

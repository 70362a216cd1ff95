"""Anderson acceleration of linear fixed-point iterations."""

import numpy as np
from numpy.testing import assert_allclose

from bigglm.optimize.anderson import AndersonAccelerator


def test_slow_linear_iteration_converges_in_few_steps():
    matrix, constant = np.array([[0.95, 0.02], [0.02, 0.6]]), np.array([0.1, -0.4])
    expected = np.linalg.solve(np.eye(2) - matrix, constant)
    accelerate, accelerated, unaccelerated = AndersonAccelerator(100.0), np.zeros(2), np.zeros(2)
    for _ in range(10):
        accelerated = accelerate(accelerated, matrix @ accelerated + constant, np.ones(2))
        unaccelerated = matrix @ unaccelerated + constant
    assert_allclose(accelerated, expected, atol=1e-6)
    assert np.abs(unaccelerated - expected).max() > 0.5


def test_diverging_oscillation_is_stabilized():
    accelerate, x = AndersonAccelerator(10.0), np.zeros(1)
    for _ in range(8):
        x = accelerate(x, 5 - 1.5 * x, np.ones(1))
    assert_allclose(x, 2, atol=1e-6)


def test_max_step_applies_to_the_limited_entries_and_preserves_the_direction():
    result = np.array([4.0, 100])
    assert_allclose(AndersonAccelerator(1.0)(np.zeros(2), result, np.ones(2)), [0.04, 1])
    assert_allclose(AndersonAccelerator(1.0, 1)(np.zeros(2), result, np.ones(2)), [1, 25])


def test_fixed_point_is_returned_unchanged():
    accelerate, x = AndersonAccelerator(1.0), np.array([1.0, 2])
    for _ in range(3):
        assert_allclose(accelerate(x, x, np.ones(2)), x)

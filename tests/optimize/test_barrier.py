"""The value and derivatives of the logarithmic barrier, and its reduction schedule."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bigglm.optimize.barrier import Barrier

BARRIER = Barrier(strength=0.3, width=2.0)


def differentiate(function, slack):
    step = 1e-5 * slack
    return (function(np.array([slack + step])) - function(np.array([slack - step]))) / (2 * step)


def test_penalty_is_on_the_deviance_scale():
    assert BARRIER.compute_penalty(np.array([2.0, 1])) == pytest.approx(0.6 * np.log(2 * 3))


@pytest.mark.parametrize("slack", [1e-8, 0.01, 2.0, 1e4])
def test_derivatives_match_finite_differences(slack):
    gradient = -differentiate(BARRIER.compute_penalty, slack) / 2
    curvature = -differentiate(BARRIER.compute_gradient, slack)
    assert_allclose(BARRIER.compute_gradient(np.array([slack])), gradient, rtol=1e-7)
    assert_allclose(BARRIER.compute_curvature(np.array([slack])), curvature, rtol=1e-7)


@pytest.mark.parametrize("slack", [1e-12, 1e-6, 1.0])
def test_repeated_reduction_makes_the_barrier_negligible(slack):
    barrier = Barrier.create_initial(1.0)
    assert not barrier.is_negligible(100.0, slack)
    for _ in range(10):
        barrier = barrier.reduce_strength(slack)
    assert barrier.is_negligible(100.0, slack)


def test_strength_is_not_reduced_once_the_slack_is_rounding_error():
    assert BARRIER.reduce_strength(1e-15).strength == BARRIER.strength

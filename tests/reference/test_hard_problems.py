"""Hard problems converge to a verified optimum, separation or boundary."""

import numpy as np
import pandas as pd
import pytest
from hard_family_parameter_problems import (
    make_family_parameter_problem,
    solve_family_parameter_problem,
)
from hard_problems import ACCEPTED_OUTCOMES, make_problem, solve_problem

import bigglm

SEEDS = range(150)


@pytest.mark.parametrize("seed", SEEDS)
def test_hard_problem_is_solved(seed):
    problem = make_problem(seed)
    verdict = solve_problem(problem)
    assert verdict.outcome in ACCEPTED_OUTCOMES, f"{problem}: {verdict.reason}"


@pytest.mark.parametrize("seed", range(30))
def test_estimated_family_parameter_is_verified_maximum(seed):
    problem = make_family_parameter_problem(seed)
    verdict = solve_family_parameter_problem(problem)
    assert verdict.outcome in ACCEPTED_OUTCOMES, f"{problem}: {verdict.reason}"


def test_theta_converges_after_its_step_limit_shrinks():
    rng = np.random.default_rng(255)
    x, z = rng.normal(size=300), rng.lognormal(size=300)
    y = rng.negative_binomial(1, 1 / (1 + np.exp(x - 2.5)))
    frame = pd.DataFrame({"x": x, "z": z, "y": y})
    model = bigglm.fit("y ~ x + z", frame, family="negative_binomial")
    assert model.family.theta == pytest.approx(1.2459, abs=5e-5)


def test_every_problem_has_valid_coefficients():
    for problem in map(make_problem, SEEDS):
        lower, upper = problem.likelihood.eta_bounds
        eta = problem.design @ problem.valid_coef + problem.frame["shift"]
        assert np.all((lower < eta) & (eta < upper)), str(problem)

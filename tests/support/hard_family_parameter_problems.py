"""Seeded problems with an estimated theta or Tweedie power, and an independent verifier.

`python tests/support/hard_family_parameter_problems.py 500` counts the outcomes of 500 fits.

`hard_problems` verifies the coefficients at the estimated family parameter. The parameter is
verified at the fitted means, with the densities defined here.
"""

import sys
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from hard_problems import Likelihood, Problem, Verdict, run_problems, verify_model
from scipy import optimize, special

import bigglm

POWER_BOUNDS = (1.001, 1.999)
# Maximum log-likelihood gain from a better family parameter: about 0.005 standard errors.
LOGLIK_TOLERANCE = 1e-5


def make_family_parameter_problem(seed):
    """Return sparse counts for two seeds in three, and sparse claim amounts for the third."""
    rng = np.random.default_rng(seed)
    row_count = round(100 * 10 ** rng.random())
    frame = pd.DataFrame({"x": rng.normal(size=row_count), "z": rng.lognormal(size=row_count)})
    coef = np.array([rng.uniform(-3, 0), rng.uniform(0.3, 1.3), 0])
    design = frame.assign(Intercept=1.0)[["Intercept", "x", "z"]]
    offset = np.log(rng.uniform(0.05, 1, row_count)) * (rng.random() < 0.3)
    mean, family = np.exp(design.to_numpy() @ coef + offset), "negative_binomial"
    y = np.zeros(row_count)
    while np.count_nonzero(y) < 8:
        if seed % 3:
            theta = 10 ** rng.uniform(-0.7, 1)
            y = rng.negative_binomial(theta, theta / (theta + mean)).astype(float)
        else:
            family = "tweedie"
            y = rng.gamma(rng.poisson(mean) * rng.uniform(0.5, 4), 10 ** rng.uniform(-1, 3))
        mean *= 1.5
    frame = frame.assign(y=y, w=1.0, shift=offset)
    return Problem(seed, Likelihood(family, "log"), (), "y ~ x + z", frame, design, coef)


def compute_count_loglik(y, mean, alpha):
    """Return the negative binomial log-likelihood at alpha = 1 / theta (Poisson at zero)."""
    log_rising_factorial = np.append(0, np.cumsum(np.log1p(alpha * np.arange(y.max()))))[
        y.astype(int)
    ]
    log_ratio = np.log1p(alpha * mean)
    exponent = log_ratio / alpha if alpha else mean
    return np.sum(
        log_rising_factorial
        - special.gammaln(y + 1)
        + special.xlogy(y, mean)
        - y * log_ratio
        - exponent
    )


def compute_tweedie_loglik(y, mean, power, dispersion):
    """Return the log-likelihood of a Poisson sum of gamma variables, by its series."""
    rate = mean ** (2 - power) / (dispersion * (2 - power))
    shape, scale = (2 - power) / (power - 1), dispersion * (power - 1) * mean ** (power - 1)
    is_positive = y > 0
    modal_count = y.max() ** (2 - power) / (dispersion * (2 - power))
    counts = np.arange(1, 2 * modal_count + 60)[:, None]
    ratio = y[is_positive] / scale[is_positive]
    terms = counts * (np.log(rate[is_positive]) + shape * np.log(ratio))
    terms -= special.gammaln(counts + 1) + special.gammaln(counts * shape)
    return np.sum(special.logsumexp(terms, axis=0) - ratio - np.log(y[is_positive])) - rate.sum()


def find_family_parameter_fault(problem, model):
    """Return why the family parameter is not a local maximum at the fitted means, or None."""
    y = problem.frame["y"].to_numpy()
    mean = np.exp(problem.design @ model.coef + problem.frame["shift"]).to_numpy()
    if problem.likelihood.family == "tweedie":
        start = np.array([model.family.power, np.log(model.dispersion)])
        bounds = [
            np.clip(start[0] + np.array([-0.01, 0.01]), *POWER_BOUNDS),
            (start[1] - 0.1, start[1] + 0.1),
        ]

        def compute_loss(point):
            return -compute_tweedie_loglik(y, mean, point[0], np.exp(point[1]))
    else:
        start, bounds = np.array([1 / model.family.theta]), [(0, None)]

        def compute_loss(point):
            return -compute_count_loglik(y, mean, point[0])

    loglik = -compute_loss(start)
    if not abs(loglik - model.loglik) <= LOGLIK_TOLERANCE:
        return f"loglik {model.loglik:.10g}, but {loglik:.10g} at its estimates"
    optimum = optimize.minimize(compute_loss, start, method="L-BFGS-B", bounds=bounds)
    if not -optimum.fun - loglik <= LOGLIK_TOLERANCE:
        return f"the family parameter {optimum.x} gains {-optimum.fun - loglik:.2g} over {start}"
    return None


def solve_family_parameter_problem(problem):
    """Fit with bigglm, and verify the family parameter and the coefficients."""
    with warnings.catch_warnings(action="ignore", category=bigglm.BigGLMWarning):
        try:
            model = problem.fit()
        except bigglm.ConvergenceError as error:
            return Verdict("no convergence", str(error))
    if fault := find_family_parameter_fault(problem, model):
        return Verdict("wrong", fault)
    if problem.likelihood.family == "tweedie":
        family, on_boundary = f"tweedie({model.family.power})", model.family.power in POWER_BOUNDS
    else:
        on_boundary = np.isinf(model.family.theta)
        family = "poisson" if on_boundary else f"negative_binomial({model.family.theta})"
    verdict = verify_model(replace(problem, likelihood=Likelihood(family, "log")), model)
    return Verdict("boundary") if on_boundary and verdict.outcome == "optimum" else verdict


if __name__ == "__main__":
    seed_count = int(sys.argv[1]) if sys.argv[1:] else 500
    sys.exit(
        0
        if run_problems(seed_count, make_family_parameter_problem, solve_family_parameter_problem)
        else 1
    )

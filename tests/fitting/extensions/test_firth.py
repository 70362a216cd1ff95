"""Firth's penalty with bounds, against direct maximization of the penalized likelihood."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import bigglm


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "bounds", [{"x": (None, 0.1)}, {"x": (None, 5)}, {"rare": (-4, None)}, {"rare": (-6.5, 0)}]
)
def test_bounded_fit_of_separated_data_maximizes_penalized_likelihood(bounds, seed):
    rng = np.random.default_rng(seed)
    x, rare = rng.normal(size=1500), (rng.uniform(size=1500) < 0.25).astype(float)
    y = (rng.uniform(size=1500) < special.expit(0.4 * x)) * (1 - rare)
    matrix = np.column_stack([np.ones(1500), x, rare])

    def compute_objective(coef):
        eta = matrix @ coef
        mu = special.expit(eta)
        information = matrix.T * (mu * (1 - mu)) @ matrix
        leverage = mu * (1 - mu) * np.sum(matrix @ np.linalg.inv(information) * matrix, axis=1)
        loglik = y @ eta - np.logaddexp(0, eta).sum() + np.linalg.slogdet(information)[1] / 2
        return -loglik, -matrix.T @ (y - mu + leverage * (0.5 - mu))

    expected = optimize.minimize(
        compute_objective,
        np.zeros(3),
        jac=True,
        bounds=[bounds.get(name, (None, None)) for name in ("intercept", "x", "rare")],
        options={"ftol": 0, "gtol": 1e-10},
    ).x
    data = pd.DataFrame({"y": y, "x": x, "rare": rare})
    model = bigglm.fit("y ~ x + rare", data, family="binomial", penalty="firth", bounds=bounds)
    np.testing.assert_allclose(model.coef, expected, atol=1e-5)

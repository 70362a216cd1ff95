"""Posterior draws, compared with moments computed by quadrature."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from synthetic import make_responses

import bigglm
from bigglm.execution.scan import Scan

LOG_LIKELIHOODS = {
    "binomial": lambda y, eta: special.log_expit((2 * y - 1) * eta),
    "poisson": lambda y, eta: y * eta - np.exp(eta),
    "multinomial": lambda y, eta: special.log_expit((2 * y - 1) * eta),
}


@pytest.mark.parametrize("family", LOG_LIKELIHOODS)
def test_skewed_posterior_matches_quadrature(family):
    frame = make_responses(25)
    frame["hit"] = (frame.x > 0.3) * 1
    model = bigglm.fit("hit ~ x", frame, family=family, weights="w", prior="normal(3)")
    draws = model.posterior(frame, draws=4000, seed=1)
    grid = np.stack(np.meshgrid(*[np.linspace(-16, 20, 241)] * 2), axis=-1).reshape(-1, 2)
    row_logliks = LOG_LIKELIHOODS[family](frame.hit.to_numpy(), grid @ [np.ones(25), frame.x])
    mass = special.softmax(row_logliks @ frame.w - grid[:, 1] ** 2 / 18)
    mean = mass @ grid
    posterior_sd = np.sqrt(mass @ (grid - mean) ** 2)
    tolerance = 4 * posterior_sd / np.sqrt(2000)
    assert draws.attrs["effective_sample_size"] >= 2000
    assert (abs(model.coef - mean) > tolerance).any()  # the Laplace approximation fails
    np.testing.assert_array_less(abs(draws.mean() - mean), tolerance)
    np.testing.assert_allclose(draws.std(), posterior_sd, rtol=0.07)


@pytest.mark.parametrize(
    ("y", "family"), [("y", "gaussian"), ("count", "negative_binomial"), ("grade", "ordinal")]
)
def test_large_sample_takes_one_pass_and_is_nearly_normal(y, family, monkeypatch):
    frame, passes, reduce = make_responses(1000), [], Scan.reduce
    model = bigglm.fit(f"{y} ~ x + z + g + offset(o)", frame, family=family, prior="normal(1)")
    monkeypatch.setattr(Scan, "reduce", lambda *args: passes.append(1) or reduce(*args))
    draws = model.posterior(frame, draws=500, seed=0)
    assert len(passes) == 1
    assert draws.attrs["acceptance_rate"] > 0.6
    np.testing.assert_array_less(abs(draws.mean() - model.coef), 0.25 * model.std_error)
    np.testing.assert_allclose(draws.std(), model.std_error, rtol=0.15)


def test_seeded_draws_are_independent_of_executor(cluster):
    frame = make_responses(300)
    model = bigglm.fit("hit ~ x + I(2 * x)", frame, family="binomial", client=False)
    first, second = (model.posterior(frame, 200, 5, client=client) for client in (False, cluster))
    pd.testing.assert_frame_equal(first, second)
    assert list(first.columns[first.isna().any()]) == model.aliased
    with pytest.raises(bigglm.DataError):
        model.posterior(frame[:200], 200, client=False)

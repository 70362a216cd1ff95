"""Quantile residuals against SciPy's distributions, and against data drawn from each family."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bigglm
from bigglm.families.quantile_residuals import NoDistributionError, compute_quantile_residuals

RNG = np.random.default_rng(0)
ROW_COUNT = 400
MU, WEIGHTS, UNIFORMS = (
    RNG.uniform(0.05, 0.9, ROW_COUNT),
    RNG.integers(1, 6, ROW_COUNT).astype(float),
    RNG.random(ROW_COUNT),
)
PHI = 0.7


@pytest.mark.parametrize(
    ("family", "distribution"),
    [
        (bigglm.Gaussian(), stats.norm(MU, np.sqrt(PHI / WEIGHTS))),
        (bigglm.Gamma(), stats.gamma(WEIGHTS / PHI, scale=MU * PHI / WEIGHTS)),
        (bigglm.Tweedie(2), stats.gamma(WEIGHTS / PHI, scale=MU * PHI / WEIGHTS)),
        (bigglm.InverseGaussian(), stats.invgauss(MU * PHI / WEIGHTS, scale=WEIGHTS / PHI)),
    ],
)
def test_continuous_families(family, distribution):
    assert_allclose(
        [distribution.mean(), distribution.var()], [MU, PHI * family.variance(MU) / WEIGHTS]
    )
    scores = np.linspace(-5, 5, ROW_COUNT)
    actual = compute_quantile_residuals(
        family, distribution.ppf(stats.norm.cdf(scores)), MU, WEIGHTS, PHI, UNIFORMS
    )
    assert_allclose(actual, scores, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "distribution"),
    [
        (bigglm.Poisson(), stats.poisson(WEIGHTS * MU)),
        (bigglm.Binomial(), stats.binom(WEIGHTS.astype(int), MU)),
        (bigglm.NegativeBinomial(1.5), stats.nbinom(1.5 * WEIGHTS, 1.5 / (1.5 + MU))),
    ],
)
def test_discrete_families(family, distribution):
    assert_allclose(
        [distribution.mean() / WEIGHTS, distribution.var() / WEIGHTS**2],
        [MU, family.variance(MU) / WEIGHTS],
    )
    count = distribution.rvs(random_state=1)
    expected = stats.norm.ppf(distribution.cdf(count - 1) + UNIFORMS * distribution.pmf(count))
    assert_allclose(
        compute_quantile_residuals(family, count / WEIGHTS, MU, WEIGHTS, 1.0, UNIFORMS),
        expected,
        atol=1e-9,
    )


def test_extreme_tail_is_accurate():
    one = np.ones(1)
    actual = compute_quantile_residuals(bigglm.Poisson(), 60 * one, one, one, 1.0, 0 * one)
    assert_allclose(actual, stats.norm.isf(stats.poisson.sf(59, 1)))


@pytest.mark.parametrize("power", [1.1, 1.5, 1.9])
@pytest.mark.parametrize("phi", [20.0, 0.7, 0.002])
def test_tweedie_matches_the_full_series(power, phi):
    mu, w, u = MU[:60], WEIGHTS[:60], UNIFORMS[:60]
    rate = w * mu ** (2 - power) / (phi * (2 - power))
    shape, scale = (2 - power) / (power - 1), phi / w * (power - 1) * mu ** (power - 1)
    assert_allclose(rate * shape * (1 + shape) * scale**2, phi * mu**power / w)
    rng = np.random.default_rng(2)
    y = rng.gamma(shape * rng.poisson(rate), scale)
    n = np.arange(1, 1.3 * rate.max() + 100)[:, None]
    series = (stats.poisson.pmf(n, rate) * stats.gamma.cdf(y, n * shape, scale=scale)).sum(axis=0)
    expected = stats.norm.ppf(np.exp(-rate) * np.where(y > 0, 1, u) + series)
    assert_allclose(
        compute_quantile_residuals(bigglm.Tweedie(power), y, mu, w, phi, u), expected, atol=1e-6
    )


class PoissonSubclass(bigglm.Poisson):
    pass


@pytest.mark.parametrize(
    "family",
    [
        bigglm.QuasiPoisson(),
        bigglm.QuasiBinomial(),
        bigglm.Tweedie(2.5),
        PoissonSubclass(),
        bigglm.Poisson(),
    ],
)
def test_missing_distribution_function_raises(family):
    y = UNIFORMS if type(family) is bigglm.Poisson else np.ones(ROW_COUNT)
    with pytest.raises(NoDistributionError):
        compute_quantile_residuals(family, y, MU, WEIGHTS, 1.0, UNIFORMS)

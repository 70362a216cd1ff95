"""Each family's row terms against its deviance and variance functions."""

import numpy as np
import pytest
from scipy import stats

import bigglm
from bigglm.families.base import Family
from bigglm.families.registry import resolve_family, resolve_link

PROBABILITY_LINKS = ["logit", "probit", "cloglog", "loglog", "cauchit", "log", "identity"]
POSITIVE_LINKS = [
    "log",
    "identity",
    "sqrt",
    "inverse",
    "negative_inverse",
    "inverse_squared",
    "power(0.3)",
]
FAMILIES = ["gaussian", "quasipoisson", "gamma", "inverse_gaussian", "tweedie(1.3)", "tweedie(2.6)"]
PAIRS = [("quasibinomial", link) for link in PROBABILITY_LINKS]
PAIRS += [
    (family, link) for family in [*FAMILIES, "negative_binomial(1.7)"] for link in POSITIVE_LINKS
]


@pytest.mark.parametrize(("family", "link"), PAIRS)
def test_derivatives_match_finite_differences(family, link):
    family, link = resolve_family(family), resolve_link(link)
    rng = np.random.default_rng(0)
    y, mu = rng.uniform(0.05, 0.95, (2, 200))
    if family.support.closed:
        y[:30] = 0
    eta = link.link(mu)
    step = 1e-6 * (np.abs(eta) + 0.01)
    below, terms, above = (family.row_terms(link, y, eta + sign * step) for sign in (-1, 0, 1))

    np.testing.assert_allclose(link.inverse(eta), mu, rtol=1e-12)
    np.testing.assert_allclose(terms.deviance, family.unit_deviance(y, mu), rtol=1e-9, atol=1e-13)
    first_derivative = (below.deviance - above.deviance) / (4 * step)
    np.testing.assert_allclose(terms.score, first_derivative, rtol=1e-5, atol=1e-7)
    second_derivative = (below.score - above.score) / (2 * step)
    np.testing.assert_allclose(terms.observed, second_derivative, rtol=1e-5, atol=1e-6)
    # At y = mu the observed information is the expected one.
    np.testing.assert_allclose(terms.expected, family.row_terms(link, mu, eta).observed, rtol=1e-9)
    if family.fixed_dispersion is None:
        np.testing.assert_allclose(terms.pearson, (y - mu) ** 2 / family.variance(mu), rtol=1e-9)
    for specialized, generic in zip(
        terms[:4], Family.row_terms(family, link, y, eta), strict=False
    ):
        np.testing.assert_allclose(specialized, generic, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("link", "distribution"),
    [
        ("logit", stats.logistic),
        ("probit", stats.norm),
        ("cauchit", stats.cauchy),
        ("cloglog", stats.gumbel_l),
        ("loglog", stats.gumbel_r),
    ],
)
def test_binomial_deviance_is_accurate_in_the_tails(link, distribution):
    eta = np.array([-200.0, -37, -9, 9, 37, 200])
    for y, tail in ((1.0, distribution.logcdf), (0.0, distribution.logsf)):
        terms = bigglm.Binomial().row_terms(resolve_link(link), np.full(6, y), eta)
        np.testing.assert_allclose(terms.deviance, -2 * tail(eta), rtol=1e-12, atol=1e-15)
        assert np.isfinite(terms[:4]).all()


@pytest.mark.parametrize(
    ("family", "eta", "slope"),
    [
        ("poisson", -1, 6),
        ("gamma", 1, 2),
        ("negative_binomial(2)", 1, 4),
        ("negative_binomial(2)", -1, 6),
    ],
)
def test_deviance_is_linear_where_the_mean_overflows(family, eta, slope):
    extreme_eta = eta * np.array([1000.0, 5000.0])
    deviance = (
        resolve_family(family).row_terms(resolve_link("log"), np.full(2, 3.0), extreme_eta).deviance
    )
    assert np.diff(deviance)[0] == pytest.approx(slope * 4000)

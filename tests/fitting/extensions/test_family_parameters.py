"""Estimation of theta and the Tweedie power: log-likelihood derivatives and edge cases."""

import math

import mpmath
import numpy as np
import pytest
from synthetic import assert_same_fit, make_responses

import bigglm
from bigglm.families.parameters import create_family_parameters


def compute_negative_binomial_log_density(y, mu, parameters, log1p_scaled_alpha):
    theta = 1 / (parameters.alpha_scale * mpmath.expm1(log1p_scaled_alpha))
    log_coefficient = mpmath.loggamma(y + theta) - mpmath.loggamma(theta) - mpmath.loggamma(y + 1)
    return log_coefficient - theta * mpmath.log1p(mu / theta) - y * mpmath.log1p(theta / mu)


def compute_tweedie_log_density(y, mu, parameters, log_shape, log_dispersion):
    """Return the log-density of a Poisson sum of gamma variables, by its series."""
    alpha = mpmath.exp(log_shape)
    power = 1 + 1 / (1 + alpha)
    phi = mpmath.exp(log_dispersion) * parameters.response_scale ** (2 - power)
    rate, scale = mu ** (2 - power) / phi / (2 - power), phi * (power - 1) * mu ** (power - 1)
    if not y:
        return -rate
    modal_index = y ** (2 - parameters.power) / parameters.dispersion / (2 - parameters.power)
    half_width = 12 * math.sqrt(modal_index * (parameters.power - 1)) + 25
    log_z = mpmath.log(rate) + alpha * mpmath.log(y / scale)
    terms = (
        mpmath.exp(j * log_z - mpmath.loggamma(j + 1) - mpmath.loggamma(j * alpha))
        for j in range(max(int(modal_index - half_width), 1), int(modal_index + half_width))
    )
    return mpmath.log(mpmath.fsum(terms) / y) - rate - y / scale


def assert_derivatives(parameters, log_density, y, mu, tolerance):
    actual = parameters.sum_loglik_derivatives(
        np.array([y], float), np.array([mu], float), np.ones(1), np.ones(1)
    )
    axes, step = np.eye(len(parameters.point), dtype=int), mpmath.mpf("1e-12")
    cache = {}

    def evaluate_at(offsets):
        point = [
            mpmath.mpf(coordinate) + step * int(multiple)
            for coordinate, multiple in zip(parameters.point, offsets, strict=True)
        ]
        if tuple(offsets) not in cache:
            cache[tuple(offsets)] = log_density(mpmath.mpf(y), mpmath.mpf(mu), parameters, *point)
        return cache[tuple(offsets)]

    with mpmath.workdps(60):
        value = evaluate_at(0 * axes[0])
        gradient = [(evaluate_at(a) - value) / step for a in axes]
        hessian = [
            (evaluate_at(a + b) - evaluate_at(a) - evaluate_at(b) + value) / step**2
            for a in axes
            for b in axes
        ]
    expected = np.array([value, *gradient, *hessian], float)
    hessian_start = 1 + len(axes)
    np.testing.assert_allclose(
        actual[:hessian_start], expected[:hessian_start], tolerance, tolerance
    )
    # Second derivatives affect only the step, not the optimum, so their tolerance is looser.
    np.testing.assert_allclose(actual[hessian_start:], expected[hessian_start:], 1e-4, 1e-3)


@pytest.mark.parametrize("theta", [1e-3, 0.7, 29.9, 30.1, 1e4, 1e10])
@pytest.mark.parametrize(("y", "mu"), [(0, 0.3), (1, 2), (2.5, 0.01), (40, 31), (1e6, 1.001e6)])
def test_negative_binomial_derivatives(theta, y, mu):
    parameters = create_family_parameters(bigglm.NegativeBinomial(theta), mu, 1.0)
    assert_derivatives(parameters, compute_negative_binomial_log_density, y, mu, 1e-8)


@pytest.mark.parametrize("power", [1.002, 1.1, 1.5, 1.9])
@pytest.mark.parametrize(
    ("y", "mu", "phi"),
    [(0, 2, 1), (1e-4, 2, 1), (3, 2, 0.7), (90, 2, 4), (1, 1.03, 6e-4), (1, 1.03, 4e-4)],
)
def test_tweedie_derivatives(power, y, mu, phi):
    assert_derivatives(
        create_family_parameters(bigglm.Tweedie(power), 1.7, phi),
        compute_tweedie_log_density,
        y,
        mu,
        1e-6,
    )


def test_tweedie_derivatives_near_gamma_limit():
    assert_derivatives(
        create_family_parameters(bigglm.Tweedie(1.998), 1.7, 2.0),
        compute_tweedie_log_density,
        3,
        2,
        1e-7,
    )


def test_underdispersed_counts_give_the_poisson_fit():
    frame = make_responses(400).assign(count=np.random.default_rng(0).binomial(4, 0.5, 400))
    with pytest.warns(bigglm.BoundaryWarning, match="No overdispersion"):
        model = bigglm.fit("count ~ x + g", frame, family="negative_binomial")
    poisson = bigglm.fit("count ~ x + g", frame, family="poisson")
    assert model.family.theta == math.inf
    assert_same_fit(model, poisson)
    assert model.loglik == pytest.approx(poisson.loglik, rel=1e-10)


@pytest.mark.parametrize(
    ("response", "family"), [("count", "negative_binomial"), ("loss", "tweedie")]
)
def test_all_zero_level_does_not_affect_family_parameter(response, family):
    frame = make_responses(400)
    frame.loc[frame.g == "g002", response] = 0
    with pytest.warns(bigglm.SeparationWarning):
        model = bigglm.fit(f"{response} ~ x + g", frame, family=family)
    unseparated = bigglm.fit(f"{response} ~ x + g", frame[frame.g != "g002"], family=family)
    assert model.separated == ["g[g002]"]
    assert vars(model.family) == pytest.approx(vars(unseparated.family), rel=1e-6)
    assert model.loglik == pytest.approx(unseparated.loglik, rel=1e-9)


@pytest.mark.parametrize(("response", "power"), [("exp(y)", 1.999), ("count", 1.001)])
def test_power_at_bound_warns(response, power):
    with pytest.warns(bigglm.BoundaryWarning, match="end of its range"):
        assert (
            bigglm.fit(f"{response} ~ x", make_responses(400), family="tweedie").family.power
            == power
        )


def test_power_is_invariant_to_response_scale():
    small, large = (
        bigglm.fit(f"I(loss * {scale}) ~ x", make_responses(400), family="tweedie")
        for scale in (1e-6, 1e9)
    )
    assert small.family.power == pytest.approx(large.family.power, rel=1e-8)


def test_power_is_recovered_from_totals_of_many_claims():
    rng, frame = np.random.default_rng(0), make_responses(2000)
    mu, exposure = np.exp(2 * frame.x), 1e8
    total = rng.gamma(rng.poisson(exposure * mu**0.5 * 2), mu**0.5 / 2) / exposure
    frame = frame.assign(loss=total, w=exposure)
    model = bigglm.fit("loss ~ x", frame, family="tweedie", weights="w")
    assert model.family.power == pytest.approx(1.5, abs=0.05)
    assert model.dispersion == pytest.approx(1, abs=0.1)


def test_constant_response_is_rejected():
    with pytest.raises(bigglm.DataError, match="give the power"):
        bigglm.fit("loss ~ x", make_responses(50).assign(loss=3.0), family="tweedie")

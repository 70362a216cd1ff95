"""Distribution functions and randomized quantile residuals (Dunn and Smyth, 1996).

A response of prior weight w is the mean of w responses: its dispersion is phi / w, and for a
discrete family w * y is the count.
"""

import numpy as np
from scipy import special

from bigglm.core.arrays import Floats
from bigglm.families.base import Family
from bigglm.families.discrete import Binomial, NegativeBinomial
from bigglm.families.power import Exponential, Gamma, Gaussian, InverseGaussian, Poisson, Tweedie

# The probabilities below and above the observed response. Each is accurate where it is small.
Tails = tuple[Floats, Floats]

# A rate times its exposure may differ from an integer by this much, through rounding.
_INTEGER_TOLERANCE = 0.01
_SERIES_TERMS = 256


class NoDistributionError(Exception):
    """Quantile residuals are undefined for these rows; the message gives the reason."""


def compute_quantile_residuals(
    family: Family, y: Floats, mean: Floats, weight: Floats, dispersion: float, uniform: Floats
) -> Floats:
    """Return residuals that are N(0, 1) under the model. `uniform` randomizes point masses."""
    with np.errstate(all="ignore"):
        below, above = _compute_tails(family, y, mean, weight, dispersion / weight, uniform)
    magnitude = -special.ndtri(np.minimum(below, above).clip(1e-300))
    return np.asarray(np.where(below < above, -magnitude, magnitude))


def _compute_tails(
    family: Family, y: Floats, mu: Floats, weight: Floats, phi: Floats, uniform: Floats
) -> Tails:
    # Dispatch on the exact type, because a subclass may override the variance.
    family_type, power = type(family), getattr(family, "power", 0)
    if family_type is Gaussian:
        z = (y - mu) / np.sqrt(phi)
        return special.ndtr(z), special.ndtr(-z)
    if family_type in (Poisson, Binomial, NegativeBinomial):
        count = _round_counts(weight * y)
        (less_than, at_least), (at_most, greater_than) = (
            _compute_count_tails(family, k, mu, weight) for k in (count - 1, count)
        )
        return less_than + uniform * (at_most - less_than), at_least + uniform * (
            greater_than - at_least
        )
    if family_type in (Gamma, Exponential, InverseGaussian, Tweedie):
        if power == 2:
            return special.gammainc(1 / phi, y / mu / phi), special.gammaincc(1 / phi, y / mu / phi)
        if power == 3:
            return _compute_inverse_gaussian_tails(y, mu, phi)
        if 1 < power < 2:
            return _compute_poisson_gamma_tails(power, y, mu, phi, uniform)
    raise NoDistributionError(f"the {family} family has no distribution function here")


def _round_counts(counts: Floats) -> Floats:
    rounded = np.round(counts)
    if (np.abs(counts - rounded) > _INTEGER_TOLERANCE).any():
        raise NoDistributionError("the counts, times their prior weights, are not integers")
    return rounded


def _compute_count_tails(family: Family, k: Floats, mu: Floats, weight: Floats) -> Tails:
    """Return P(Y <= k) and P(Y > k)."""
    is_certain = np.zeros(len(k), bool)
    if isinstance(family, Poisson) or family == NegativeBinomial(np.inf):
        tails = special.gammaincc(k + 1, weight * mu), special.gammainc(k + 1, weight * mu)
    else:
        if isinstance(family, NegativeBinomial):
            beta_shape, probability = (
                weight * family.current_theta,
                mu / (mu + family.current_theta),
            )
        else:
            beta_shape, probability = _round_counts(weight) - k, mu
            is_certain = beta_shape <= 0
        tails = (
            special.betaincc(k + 1, beta_shape, probability),
            special.betainc(k + 1, beta_shape, probability),
        )
    edge_cases = [k < 0, is_certain]
    return np.select(edge_cases, [0, 1], tails[0]), np.select(edge_cases, [1, 0], tails[1])


def _compute_inverse_gaussian_tails(y: Floats, mu: Floats, phi: Floats) -> Tails:
    root = np.sqrt(phi * y)
    z = (y / mu - 1) / root
    # exp(2 / (phi mu)) Phi(-(y / mu + 1) / root), with the exponents combined to avoid overflow.
    reflected_term = np.exp(-z * z / 2) * special.erfcx((y / mu + 1) / root / np.sqrt(2)) / 2
    return special.ndtr(z) + reflected_term, special.ndtr(-z) - reflected_term


def _compute_poisson_gamma_tails(
    power: float, y: Floats, mu: Floats, phi: Floats, uniform: Floats
) -> Tails:
    """Sum the tail away from the mean over the Poisson counts near the modal count."""
    poisson_mean, modal_count = (x ** (2 - power) / (phi * (2 - power)) for x in (mu, y))
    shape, scaled = (2 - power) / (power - 1), y / (phi * (power - 1) * mu ** (power - 1))
    half_width = 8 * np.sqrt(modal_count) + 12
    first_count, last_count = (
        np.maximum(np.floor(modal_count - half_width), 1),
        modal_count + half_width,
    )
    # A long series varies slowly, so sample every `step`-th term and weight it by `step`.
    step = np.ceil((last_count - first_count) / _SERIES_TERMS)
    is_upper = y > mu
    tail = np.where(is_upper, 0, np.exp(-poisson_mean))
    for side, function in ((is_upper, special.gammaincc), (~is_upper & (y > 0), special.gammainc)):
        rows = np.flatnonzero(side)
        for term in range(_SERIES_TERMS):
            rows = rows[first_count[rows] + term * step[rows] < last_count[rows]]
            n = first_count[rows] + term * step[rows]
            probability = np.exp(
                n * np.log(poisson_mean[rows]) - poisson_mean[rows] - special.gammaln(n + 1)
            )
            tail[rows] += step[rows] * probability * function(n * shape, scaled[rows])
    tail *= np.where(y > 0, 1, uniform)
    return np.where(is_upper, 1 - tail, tail), np.where(is_upper, tail, 1 - tail)

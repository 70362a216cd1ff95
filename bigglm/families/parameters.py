"""Family parameters that are estimated by maximum likelihood jointly with the coefficients."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.core.buffers import allocate_scratch
from bigglm.families.base import Family
from bigglm.families.discrete import NegativeBinomial
from bigglm.families.power import Tweedie

# The series needs a power strictly between 1 and 2.
POWER_RANGE = (1.001, 1.999)
_MAX_LOG_SHAPE = math.log(999)
_SADDLEPOINT_THRESHOLD = 5e-4
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(10)
# Saddlepoint correction terms, keyed by the power of u, as polynomials in the Tweedie power.
_CORRECTIONS = {
    1: np.polynomial.Polynomial.fromroots([0, 3]) / 24,
    2: np.polynomial.Polynomial.fromroots([0, 1, 2, 3]) / -48,
}


class FamilyParameters(Protocol):
    """A family's parameters, in coordinates in which Newton's method is well conditioned."""

    @property
    def point(self) -> Floats: ...

    @property
    def bounds(self) -> tuple[Floats, Floats]: ...

    @property
    def family(self) -> Family: ...

    @property
    def dispersion(self) -> float: ...

    def move_to(self, point: Floats) -> FamilyParameters: ...

    def sum_loglik_derivatives(
        self, y: Floats, mu: Floats, prior: Floats, frequency: Floats
    ) -> Floats:
        """Return the log-likelihood, its gradient and its row-major Hessian, concatenated."""


def create_family_parameters(family: Family, mean: float, dispersion: float) -> FamilyParameters:
    """Return initial parameters from the response's `mean` and an initial `dispersion`."""
    if isinstance(family, NegativeBinomial):
        return _NegativeBinomialParameters(1 / family.current_theta, 0.3 / (1 + mean))
    assert isinstance(family, Tweedie)
    response_scale = mean or 1.0
    return _TweedieParameters(
        family.power, dispersion * response_scale ** (family.power - 2), response_scale
    )


@dataclass(frozen=True)
class _NegativeBinomialParameters:
    """Theta as log(1 + alpha / alpha_scale), with alpha = 1 / theta. Zero is the Poisson limit."""

    alpha: float
    alpha_scale: float
    dispersion = 1.0
    bounds = np.zeros(1), np.full(1, 40.0)

    @property
    def point(self) -> Floats:
        return np.array([math.log1p(self.alpha / self.alpha_scale)])

    @property
    def family(self) -> Family:
        return NegativeBinomial(1 / self.alpha if self.alpha else math.inf)

    def move_to(self, point: Floats) -> FamilyParameters:
        return _NegativeBinomialParameters(
            self.alpha_scale * math.expm1(point[0]), self.alpha_scale
        )

    def sum_loglik_derivatives(
        self, y: Floats, mu: Floats, prior: Floats, frequency: Floats
    ) -> Floats:
        from bigglm.kernels.family_parameters import (
            compute_negative_binomial_count_part,
            compute_negative_binomial_mean_part,
        )

        weight, terms = prior * frequency, allocate_scratch(3, len(y))
        compute_negative_binomial_mean_part(self.alpha, y, mu, terms)
        total, counts = terms @ weight, y.astype(np.int64)
        if y.max() < len(y) and (counts == y).all():
            weight = np.bincount(counts, weight).astype(float)
            y, weight = np.flatnonzero(weight).astype(float), weight[weight > 0]
        terms = allocate_scratch(3, len(y))
        compute_negative_binomial_count_part(self.alpha, y, terms)
        value, first_derivative, second_derivative = total + terms @ weight
        jacobian = self.alpha + self.alpha_scale
        return np.array(
            [
                value,
                first_derivative * jacobian,
                (second_derivative * jacobian + first_derivative) * jacobian,
            ]
        )


@dataclass(frozen=True)
class _TweedieParameters:
    """Tweedie parameters, as log((2 - power) / (power - 1)) and log(scaled_dispersion)."""

    power: float
    # The dispersion of y / response_scale, which is nearly independent of the power.
    scaled_dispersion: float
    response_scale: float
    bounds = np.array([-_MAX_LOG_SHAPE, -600.0]), np.array([_MAX_LOG_SHAPE, 600.0])

    @property
    def point(self) -> Floats:
        point: Floats = np.log([(2 - self.power) / (self.power - 1), self.scaled_dispersion])
        if self.power in POWER_RANGE:
            point[0] = math.copysign(_MAX_LOG_SHAPE, point[0])
        return point

    @property
    def dispersion(self) -> float:
        return float(self.scaled_dispersion * self.response_scale ** (2 - self.power))

    @property
    def family(self) -> Family:
        return Tweedie(self.power)

    def move_to(self, point: Floats) -> FamilyParameters:
        return _TweedieParameters(
            round(1 + 1 / (1 + math.exp(point[0])), 13), math.exp(point[1]), self.response_scale
        )

    def sum_loglik_derivatives(
        self, y: Floats, mu: Floats, prior: Floats, frequency: Floats
    ) -> Floats:
        y, mu = y / self.response_scale, mu / self.response_scale
        # Where a row sums very many gamma variables, the series and the exponent would cancel.
        if (self.scaled_dispersion < _SADDLEPOINT_THRESHOLD * prior * np.maximum(y, 1)).any():
            uses_saddlepoint = self.scaled_dispersion < _SADDLEPOINT_THRESHOLD * prior * y ** (
                2 - self.power
            )
            uses_saddlepoint &= (y < 7 * mu) & (mu < 7 * y)
            rows = np.stack([y, mu, prior, frequency])
            sums = self._sum_exact_terms(*rows[:, ~uses_saddlepoint]) + self._sum_saddlepoint_terms(
                *rows[:, uses_saddlepoint]
            )
        else:
            sums = self._sum_exact_terms(y, mu, prior, frequency)
        sums[0] -= math.log(self.response_scale) * (frequency @ (y > 0))
        return sums

    def _transform_derivatives(self, sums: Sequence[float]) -> Floats:
        """Convert derivatives in p (the power) and f (log phi) to the coordinates of `point`."""
        value, p, f, pp, pf, ff = sums
        jacobian = (self.power - 1) * (self.power - 2)
        second_derivative = jacobian * (pp * jacobian + p * (2 * self.power - 3))
        return np.array(
            [value, p * jacobian, f, second_derivative, pf * jacobian, pf * jacobian, ff]
        )

    def _sum_saddlepoint_terms(
        self, y: Floats, mu: Floats, prior: Floats, frequency: Floats
    ) -> Floats:
        """Sum the saddlepoint expansion in u = phi y ** (power - 2), with error u ** 3 / 360."""
        power, log_y, log_phi = self.power, np.log(y), np.log(self.scaled_dispersion / prior)
        u, log_ratio = np.exp(log_phi + (power - 2) * log_y), np.log(mu / y)
        # Half the deviance divided by y ** (2 - power), as an integral without cancellation.
        t = np.outer((1 + _NODES) / 2, log_ratio)
        integrand = np.exp((1 - power) * t) * np.expm1(t) * log_ratio / -2
        terms = {-1: [_WEIGHTS @ (integrand * (-t) ** order) for order in range(3)]}
        terms |= {
            n: [polynomial.deriv(order)(power) for order in range(3)]
            for n, polynomial in _CORRECTIONS.items()
        }
        sums = np.zeros((6, len(y)))
        sums[0], sums[1] = -(math.log(2 * math.pi) + log_phi + power * log_y) / 2, -log_y / 2
        sums[2] = -0.5
        for n, (value, first_derivative, second_derivative) in terms.items():
            u_power, rate = u**n, n * log_y
            first = u_power * (first_derivative + value * rate)
            second = u_power * (second_derivative + first_derivative * rate) + first * rate
            sums += [
                u_power * value,
                first,
                n * u_power * value,
                second,
                n * first,
                n * n * u_power * value,
            ]
        return self._transform_derivatives(list(sums @ frequency))

    def _sum_exact_terms(self, y: Floats, mu: Floats, prior: Floats, frequency: Floats) -> Floats:
        power_minus_one, two_minus_power = self.power - 1, 2 - self.power
        shape, log_mu = two_minus_power / power_minus_one, np.log(mu)
        # The two terms of the exponent, each with its derivatives in the power.
        poisson_mean = prior * frequency * np.exp(two_minus_power * log_mu) / self.scaled_dispersion
        value = first_derivative = second_derivative = 0.0
        for term, inverse in (
            (-poisson_mean / two_minus_power, 1 / two_minus_power),
            (-poisson_mean * y / mu / power_minus_one, -1 / power_minus_one),
        ):
            rate = inverse - log_mu
            total = float(term.sum())
            value, first_derivative = value + total, first_derivative + float(term @ rate)
            second_derivative += float((term * rate) @ rate) + total * inverse**2
        exponent = self._transform_derivatives(
            [value, first_derivative, -value, second_derivative, -first_derivative, value]
        )
        positive = np.flatnonzero(y)
        return exponent + self._sum_series_terms(
            shape, np.log(y[positive]), prior[positive], frequency[positive]
        )

    def _sum_series_terms(
        self, shape: float, log_y: Floats, prior: Floats, frequency: Floats
    ) -> Floats:
        """Sum the log of the series of Dunn and Smyth (2005) and its derivatives, for y > 0."""
        from bigglm.kernels.family_parameters import sum_tweedie_series

        log_phi, shape_plus_one = np.log(self.scaled_dispersion / prior), 1 + shape
        # log(z), and its first and second derivatives in the gamma shape.
        d_log_z = log_y - log_phi + math.log(shape_plus_one)
        log_z = shape * d_log_z - log_phi + math.log(shape_plus_one / shape)
        d_log_z += 1 - 1 / shape
        d2_log_z = 1 / shape_plus_one + 1 / shape**2
        terms = allocate_scratch(6, len(log_y))
        sum_tweedie_series(log_z, shape, _build_tweedie_table(shape), terms)
        value, z, s, zz, zs, ss = terms
        first_derivative = shape * (z * d_log_z + s) @ frequency
        second_derivative = (
            shape**2 * (d_log_z * (zz * d_log_z + 2 * zs) + ss + z * d2_log_z) @ frequency
            + first_derivative
        )
        cross_derivative = -shape * (shape_plus_one * (zz * d_log_z + zs) + z) @ frequency
        dispersion_derivatives = [
            -shape_plus_one * z @ frequency,
            shape_plus_one**2 * zz @ frequency,
        ]
        return np.array(
            [
                (value - log_y) @ frequency,
                first_derivative,
                dispersion_derivatives[0],
                second_derivative,
                cross_derivative,
                cross_derivative,
                dispersion_derivatives[1],
            ]
        )


@functools.lru_cache(maxsize=4)
def _build_tweedie_table(shape: float) -> Floats:
    from bigglm.kernels.family_parameters import fill_tweedie_table

    table = np.zeros((8192, 3))
    fill_tweedie_table(shape, table)
    return table

"""The families whose variance is a power of the mean."""

import math
import numbers
from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.core.buffers import allocate_scratch
from bigglm.errors import UsageError
from bigglm.families.base import (
    Family,
    LikelihoodSums,
    RowTerms,
    Support,
    compute_log_gamma,
    compute_x_log_y,
)
from bigglm.families.links import IDENTITY, Link, Log, Power


class PowerVariance(Family):
    """Base class of families with variance phi * mu ** power."""

    power: float
    default_link = "log"

    @property
    def support(self) -> Support:  # type: ignore[override]
        return Support(0.0, closed=self.power < 2)

    def variance(self, mu: Floats) -> Floats:
        return mu**self.power

    def variance_derivative(self, mu: Floats) -> Floats:
        return self.power * mu ** (self.power - 1)

    def is_canonical(self, link: Link) -> bool:
        if isinstance(link, Power):
            return link.exponent == 1 - self.power
        return link == Log() and self.power == 1

    def unit_deviance(self, y: Floats, mu: Floats) -> Floats:
        power = self.power
        if power == 1:
            return 2 * (compute_x_log_y(y, y / mu) - (y - mu))
        if power == 2:
            return 2 * (y / mu - 1 - np.log(y / mu))
        if power == 3:
            return (y / mu - 1) ** 2 / y
        cross_term = np.where(y > 0, y * mu ** (1 - power), 0.0)
        y_term = y ** (2 - power)
        return 2 * (
            (y_term - cross_term) / (1 - power) + (mu ** (2 - power) - y_term) / (2 - power)
        )

    def row_terms(self, link: Link, y: Floats, eta: Floats) -> RowTerms:
        if link != Log():
            return super().row_terms(link, y, eta)
        from bigglm.kernels.likelihood import compute_log_link_terms

        out = allocate_scratch(5, len(y))
        compute_log_link_terms(float(self.power), y, eta, out)
        return RowTerms(*out) if self.fixed_dispersion is None else RowTerms(*out[:4])


@dataclass(frozen=True)
class Gaussian(Family):
    """Gaussian family: constant variance phi, for any real response.

    The default link is the identity, which gives least squares.
    """

    has_normal_errors = True

    def variance(self, mu: Floats) -> Floats:
        return np.ones_like(mu)

    def variance_derivative(self, mu: Floats) -> Floats:
        return np.zeros_like(mu)

    def unit_deviance(self, y: Floats, mu: Floats) -> Floats:
        return (y - mu) ** 2

    def is_canonical(self, link: Link) -> bool:
        return link == IDENTITY

    def row_terms(self, link: Link, y: Floats, eta: Floats) -> RowTerms:
        if link != IDENTITY:
            return super().row_terms(link, y, eta)
        residual, squares, ones = allocate_scratch(3, len(y))
        np.square(np.subtract(y, eta, out=residual), out=squares)
        ones.fill(1)
        return RowTerms(squares, residual, ones, ones, squares)

    def loglik_constant(self, y: Floats, weight: Floats | None) -> Floats | float:
        return 0.0 if weight is None else np.log(weight) / 2

    def loglik(self, sums: LikelihoodSums) -> float:
        return sums.constant + _compute_profile_loglik(sums.deviance, sums.nobs)


@dataclass(frozen=True)
class Poisson(PowerVariance):
    """Poisson family: variance mu, with dispersion 1, for y >= 0. The default link is log."""

    power = 1.0
    fixed_dispersion = 1.0

    def loglik_constant(self, y: Floats, weight: Floats | None) -> Floats | float:
        saturated, count_indices = -y, np.flatnonzero(y != y * y)
        counts = y[count_indices]
        saturated[count_indices] += counts * np.log(counts) - compute_log_gamma(counts + 1)
        return saturated if weight is None else saturated * weight


@dataclass(frozen=True)
class QuasiPoisson(PowerVariance):
    """Quasi-Poisson family: variance phi * mu, with phi estimated, for y >= 0.

    It has the coefficients of `Poisson`, and no likelihood. The default link is log.
    """

    name = "quasipoisson"
    power = 1.0


@dataclass(frozen=True)
class Gamma(PowerVariance):
    """Gamma family: variance phi * mu ** 2, for y > 0. The default link is the inverse."""

    power = 2.0
    default_link = "inverse"

    def loglik_constant(self, y: Floats, weight: Floats | None) -> Floats | float:
        return -np.log(y) if weight is None else -np.log(y) * weight

    def loglik(self, sums: LikelihoodSums) -> float:
        if sums.deviance <= 0:
            return math.inf
        shape = sums.weight / sums.deviance
        if shape > 1e4:  # Stirling's series, where the exact terms would cancel
            per_weight = math.log(shape / (2 * math.pi)) / 2 - 1 / (12 * shape)
        else:
            per_weight = shape * (math.log(shape) - 1) - math.lgamma(shape)
        return sums.constant + sums.weight * (per_weight - 0.5)


@dataclass(frozen=True)
class Exponential(Gamma):
    """Exponential family: `Gamma` with the dispersion fixed at 1."""

    fixed_dispersion = 1.0

    def loglik(self, sums: LikelihoodSums) -> float:
        return sums.constant - sums.weight - sums.deviance / 2


@dataclass(frozen=True)
class InverseGaussian(PowerVariance):
    """Inverse Gaussian family: variance phi * mu ** 3, for y > 0. The default link is 1 / mu²."""

    power = 3.0
    default_link = "inverse_squared"

    def loglik_constant(self, y: Floats, weight: Floats | None) -> Floats | float:
        return -1.5 * np.log(y) * (1.0 if weight is None else weight)

    def loglik(self, sums: LikelihoodSums) -> float:
        return sums.constant + _compute_profile_loglik(sums.deviance, sums.weight)


@dataclass(frozen=True)
class Tweedie(PowerVariance):
    """Tweedie family: variance phi * mu ** power. The default link is log.

    Parameters
    ----------
    power : float, optional
        From 1 to 4. Below 2 the response may be zero. By default, a power between 1 and 2 is
        estimated by maximum likelihood.

    Raises
    ------
    UsageError
        If `power` is not a number from 1 to 4.
    """

    power: float = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        is_valid = isinstance(self.power, numbers.Real) and 1 <= float(self.power) <= 4
        if not is_valid and self.power is not None:
            raise UsageError(
                f"A Tweedie power must be from 1 to 4, not {self.power!r}. "
                "Claim amounts with zeros lie between 1 and 2, as in tweedie(1.5)."
            )

    @property
    def name(self) -> str:
        return "tweedie" + ("" if self.power is None else f"({float(self.power)!r})")

    def get_initial_family(self) -> Family:
        return Tweedie(1.5) if self.power is None else self

    def get_parameters(self) -> dict[str, float]:
        return {"power": self.power}


@dataclass(frozen=True)
class Quasi(PowerVariance):
    """Quasi-likelihood family with variance phi * mu ** power, and no distribution.

    Parameters
    ----------
    power : float
        From -10 to 10. The default link is the identity if it is 0, and otherwise log.

    Raises
    ------
    UsageError
        If `power` is not a number from -10 to 10.
    """

    power: float

    def __post_init__(self) -> None:
        if not isinstance(self.power, numbers.Real) or not abs(float(self.power)) <= 10:
            raise UsageError(
                f"quasi needs a power from -10 to 10, as in quasi(1.3), not {self.power!r}."
            )

    @property
    def name(self) -> str:
        return f"quasi({float(self.power)!r})"

    @property
    def support(self) -> Support:  # type: ignore[override]
        return Support() if self.power == 0 else super().support

    @property
    def default_link(self) -> str:  # type: ignore[override]
        return "identity" if self.power == 0 else "log"

    def unit_deviance(self, y: Floats, mu: Floats) -> Floats:
        return super().unit_deviance(y, mu) if self.power else (y - mu) ** 2

    def row_terms(self, link: Link, y: Floats, eta: Floats) -> RowTerms:
        return super().row_terms(link, y, eta) if self.power else Gaussian().row_terms(link, y, eta)


def _compute_profile_loglik(deviance: float, count: float) -> float:
    return -count / 2 * (math.log(2 * math.pi * deviance / count) + 1) if deviance > 0 else math.inf

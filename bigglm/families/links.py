"""Link functions, in forms that are numerically stable in the tails."""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bigglm.core.arrays import MAX_EXPONENT, Floats
from bigglm.core.buffers import allocate_scratch
from bigglm.errors import UsageError

Interval = tuple[float, float]
REAL_LINE: Interval = (-math.inf, math.inf)


class Tails(NamedTuple):
    """Tail probabilities p(eta) and q = 1 - p, and their derivatives, for a binomial likelihood."""

    log_p: Floats
    log_q: Floats
    d_log_p: Floats  # p' / p
    negative_d_log_q: Floats  # p' / q
    density_log_derivative: Floats  # p'' / p'


def estimate_derivative(function: Callable[[Floats], Floats], x: Floats) -> Floats:
    """Return a central finite difference. Its error affects the steps, but not the optimum."""
    step = 1e-6 * np.abs(x) + 1e-12
    return (function(x + step) - function(x - step)) / (2 * step)


class Link(abc.ABC):
    """Base class of link functions, which map the mean mu to the linear predictor eta.

    A subclass must implement `link`, `inverse` and `derivative`. It should override `means` if it
    cannot produce every real mean, and may override `name`, `second_derivative`, `get_scale` and
    `compute_tails`. Methods operate elementwise on float64 arrays, and may be called from several
    threads.
    """

    @property
    def name(self) -> str:
        """The name in summaries and model files; by default, the class name in lower case."""
        return type(self).__name__.lower()

    @property
    def means(self) -> Interval:
        """The open interval of means that the link can produce."""
        return REAL_LINE

    @abc.abstractmethod
    def link(self, mu: Floats) -> Floats:
        """Compute the linear predictor from the mean.

        Parameters
        ----------
        mu : ndarray
            Means.

        Returns
        -------
        ndarray
            eta = g(mu).
        """

    @abc.abstractmethod
    def inverse(self, eta: Floats) -> Floats:
        """Compute the mean from the linear predictor.

        Parameters
        ----------
        eta : ndarray
            Linear predictors.

        Returns
        -------
        ndarray
            The means mu such that g(mu) = eta.
        """

    @abc.abstractmethod
    def derivative(self, eta: Floats) -> Floats:
        """Compute the derivative of the inverse link.

        Parameters
        ----------
        eta : ndarray
            Linear predictors.

        Returns
        -------
        ndarray
            d mu / d eta.
        """

    def second_derivative(self, eta: Floats) -> Floats:
        """Compute the second derivative of the inverse link; by default, by finite differences.

        Parameters
        ----------
        eta : ndarray
            Linear predictors.

        Returns
        -------
        ndarray
            d² mu / d eta².
        """
        return estimate_derivative(self.derivative, eta)

    def get_scale(self, eta: float) -> float:
        """Return the scale on which changes in the linear predictor are measured.

        Parameters
        ----------
        eta : float
            A typical linear predictor.

        Returns
        -------
        float
            A change that is large near `eta`. The default is 1.
        """
        return 1.0

    def get_predictor_domain(self, means: Interval) -> Interval:
        """Return the interval of linear predictors that give means in an interval.

        Parameters
        ----------
        means : tuple of float
            Lower and upper bound of the mean.

        Returns
        -------
        tuple of float
            Lower and upper bound of eta; the real line if they cannot be determined.
        """
        with np.errstate(all="ignore"):
            bounds = self.link(np.clip(means, *self.means))
        if np.isnan(bounds).any() or bounds[0] == bounds[1]:
            return REAL_LINE
        return float(bounds.min()), float(bounds.max())

    def compute_tails(self, eta: Floats) -> Tails:
        """Compute the log-probabilities that binomial and ordinal likelihoods use.

        Override it if 1 - mu can be computed without cancellation.

        Parameters
        ----------
        eta : ndarray
            Linear predictors.

        Returns
        -------
        Tails
            log(p), log(q), p' / p, p' / q and p'' / p', where p = mu and q = 1 - mu.
        """
        p, density = self.inverse(eta), self.derivative(eta)
        density_log_derivative = self.second_derivative(eta) / density
        return Tails(
            np.log(p), np.log1p(-p), density / p, density / (1 - p), density_log_derivative
        )

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Log(Link):
    """The log link: eta = log(mu)."""

    means = (0.0, math.inf)

    def link(self, mu: Floats) -> Floats:
        return np.log(mu)

    def inverse(self, eta: Floats) -> Floats:
        return np.exp(eta)

    derivative = second_derivative = inverse

    def compute_tails(self, eta: Floats) -> Tails:
        q, ones = -np.expm1(eta), np.ones_like(eta)
        return Tails(eta, np.log(q), ones, np.exp(eta) / q, ones)


@dataclass(frozen=True)
class Power(Link):
    """The power link: eta = sign * mu ** exponent.

    Parameters
    ----------
    exponent : float
        1 is the identity link, -1 the inverse and 0.5 the square root.
    sign : float, default 1
        1 or -1.

    Raises
    ------
    UsageError
        If `exponent` is zero or not finite.
    """

    exponent: float
    sign: float = 1.0

    def __post_init__(self) -> None:
        if not math.isfinite(self.exponent) or not self.exponent:
            raise UsageError(
                f"A power link needs a finite exponent other than 0, not {self.exponent!r}; "
                "use log for 0."
            )

    @property
    def name(self) -> str:
        names = (name for name, link in NAMED_LINKS.items() if link == self)
        return next(names, f"power({float(self.exponent)!r})")

    @property
    def means(self) -> Interval:
        return REAL_LINE if abs(self.exponent) == 1 else (0.0, math.inf)

    def link(self, mu: Floats) -> Floats:
        return self.sign * mu**self.exponent

    def inverse(self, eta: Floats) -> Floats:
        return self._compute_root(eta, 0)

    def derivative(self, eta: Floats) -> Floats:
        return self._compute_root(eta, 1) * (self.sign / self.exponent)

    def second_derivative(self, eta: Floats) -> Floats:
        if self.exponent == 1:
            return np.zeros_like(eta)
        return self._compute_root(eta, 2) * ((1 - self.exponent) / self.exponent**2)

    def _compute_root(self, eta: Floats, derivative_order: int) -> Floats:
        return (self.sign * eta) ** (1 / self.exponent - derivative_order)

    def get_scale(self, eta: float) -> float:
        return abs(eta) or 1.0


class _ProbabilityLink(Link):
    """A link whose inverse is a distribution function, defined by `compute_tails`."""

    means = (0.0, 1.0)

    def inverse(self, eta: Floats) -> Floats:
        return np.exp(self.compute_tails(eta).log_p)

    def derivative(self, eta: Floats) -> Floats:
        tails = self.compute_tails(eta)
        return np.exp(tails.log_p) * tails.d_log_p

    def second_derivative(self, eta: Floats) -> Floats:
        return self.derivative(eta) * self.compute_tails(eta).density_log_derivative


@dataclass(frozen=True)
class Logit(_ProbabilityLink):
    """The logit link: eta = log(mu / (1 - mu))."""

    def link(self, mu: Floats) -> Floats:
        return np.log(mu) - np.log1p(-mu)

    def inverse(self, eta: Floats) -> Floats:
        odds_against: Floats = np.exp(np.minimum(-eta, 700))
        return 1 / (1 + odds_against)

    def compute_tails(self, eta: Floats) -> Tails:
        from bigglm.kernels.likelihood import compute_logit_tails

        out = allocate_scratch(5, len(eta))
        compute_logit_tails(eta, out)
        return Tails(*out)


@dataclass(frozen=True)
class Probit(_ProbabilityLink):
    """The probit link: eta is the standard normal quantile of mu."""

    def link(self, mu: Floats) -> Floats:
        from scipy.special import ndtri

        return np.asarray(ndtri(mu))

    def compute_tails(self, eta: Floats) -> Tails:
        from scipy.special import erfcx

        exponent = -0.5 * eta * eta
        gaussian, scaled = np.exp(exponent), 0.5 * erfcx(np.abs(eta) * math.sqrt(0.5))
        small_tail, normalizer = gaussian * scaled, 1 / math.sqrt(2 * math.pi)
        log_small_tail, log_large_tail = np.log(scaled) + exponent, np.log1p(-small_tail)
        small_tail_ratio, large_tail_ratio = (
            normalizer / scaled,
            normalizer * gaussian / (1 - small_tail),
        )
        # Multiplying by 0 and 1 selects exactly, and avoids branch mispredictions.
        left = (eta < 0).astype(float)
        right = 1 - left
        return Tails(
            left * log_small_tail + right * log_large_tail,
            right * log_small_tail + left * log_large_tail,
            left * small_tail_ratio + right * large_tail_ratio,
            right * small_tail_ratio + left * large_tail_ratio,
            -eta,
        )


@dataclass(frozen=True)
class CLogLog(_ProbabilityLink):
    """The complementary log-log link: eta = log(-log(1 - mu))."""

    def link(self, mu: Floats) -> Floats:
        return np.log(-np.log1p(-mu))

    def compute_tails(self, eta: Floats) -> Tails:
        bounded = eta.clip(-MAX_EXPONENT, MAX_EXPONENT)
        hazard = np.exp(bounded)
        p = -np.expm1(-hazard)
        log_p = np.log(p) + np.minimum(eta - bounded, 0)
        return Tails(log_p, -hazard, hazard * np.exp(-hazard) / p, hazard, 1 - hazard)


@dataclass(frozen=True)
class LogLog(_ProbabilityLink):
    """The log-log link: eta = -log(-log(mu))."""

    def link(self, mu: Floats) -> Floats:
        return -np.log(-np.log(mu))

    def compute_tails(self, eta: Floats) -> Tails:
        reflected = CLogLog().compute_tails(-eta)
        return Tails(
            reflected.log_q,
            reflected.log_p,
            reflected.negative_d_log_q,
            reflected.d_log_p,
            -reflected.density_log_derivative,
        )


@dataclass(frozen=True)
class Cauchit(_ProbabilityLink):
    """The cauchit link: eta is the standard Cauchy quantile of mu."""

    def link(self, mu: Floats) -> Floats:
        return np.where(mu * (1 - mu) > 0, np.tan(np.pi * (mu - 0.5)), np.sign(mu - 0.5) * np.inf)

    def compute_tails(self, eta: Floats) -> Tails:
        p, q = np.arctan2(1, -eta) / np.pi, np.arctan2(1, eta) / np.pi
        density = 1 / (np.pi * (1 + eta * eta))
        return Tails(np.log(p), np.log(q), density / p, density / q, -2 * np.pi * eta * density)


IDENTITY = Power(1)
NAMED_LINKS: dict[str, Link] = {
    "identity": IDENTITY,
    "log": Log(),
    "logit": Logit(),
    "probit": Probit(),
    "cloglog": CLogLog(),
    "loglog": LogLog(),
    "cauchit": Cauchit(),
    "inverse": Power(-1),
    "negative_inverse": Power(-1, sign=-1),
    "inverse_squared": Power(-2),
    "sqrt": Power(0.5),
}

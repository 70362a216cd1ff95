"""The binomial and negative binomial families."""

import math
import numbers
from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.core.buffers import allocate_scratch
from bigglm.errors import UsageError
from bigglm.families.base import Family, RowTerms, Support, compute_log_gamma, compute_x_log_y
from bigglm.families.links import Link, Log, Logit
from bigglm.families.power import Poisson


@dataclass(frozen=True)
class QuasiBinomial(Family):
    """Quasi-binomial family: variance phi * mu * (1 - mu), with phi estimated.

    It takes the same responses as `Binomial`, and has no likelihood. The default link is logit.
    """

    name = "quasibinomial"
    support = Support(0.0, 1.0)
    default_link = "logit"
    counts_trials = True

    def variance(self, mu: Floats) -> Floats:
        return mu * (1 - mu)

    def variance_derivative(self, mu: Floats) -> Floats:
        return 1 - 2 * mu

    def is_canonical(self, link: Link) -> bool:
        return link == Logit()

    def unit_deviance(self, y: Floats, mu: Floats) -> Floats:
        return 2 * (compute_x_log_y(y, y / mu) + compute_x_log_y(1 - y, (1 - y) / (1 - mu)))

    def row_terms(self, link: Link, y: Floats, eta: Floats) -> RowTerms:
        # Use both tail probabilities, because 1 - mu cancels where mu is near 1.
        from bigglm.kernels.likelihood import compute_binomial_terms

        tails = link.compute_tails(eta)
        deviance, score, observed, expected = out = allocate_scratch(4, len(y))
        if compute_binomial_terms(y, *tails, out):
            deviance += 2 * (compute_x_log_y(y, y) + compute_x_log_y(1 - y, 1 - y))
        pearson = None
        if self.fixed_dispersion is None:
            odds = np.exp((tails.log_p - tails.log_q).clip(-600, 600) / 2)
            pearson = (y / odds - (1 - y) * odds) ** 2
        observed = expected if self.is_canonical(link) else observed
        return RowTerms(deviance, score, observed, expected, pearson)


@dataclass(frozen=True)
class Binomial(QuasiBinomial):
    """Binomial family: variance mu * (1 - mu), with dispersion 1. The default link is logit.

    The response is 0 or 1, boolean, two-level text, a proportion whose weight is the number of
    trials, or ``cbind(successes, failures)``.
    """

    name = "binomial"
    fixed_dispersion = 1.0

    def loglik_constant(self, y: Floats, weight: Floats | None) -> Floats | float:
        fractional_indices = np.flatnonzero(y != y * y)
        if not len(fractional_indices):
            return 0.0
        proportion, saturated = y[fractional_indices], np.zeros_like(y)
        trials = np.ones_like(proportion) if weight is None else weight[fractional_indices]
        saturated[fractional_indices] = compute_log_gamma(trials + 1)
        for fraction in (proportion, 1 - proportion):
            saturated[fractional_indices] += trials * fraction * np.log(
                fraction
            ) - compute_log_gamma(trials * fraction + 1)
        return saturated


@dataclass(frozen=True)
class NegativeBinomial(Family):
    """Negative binomial family: variance mu + mu ** 2 / theta. The default link is log.

    Parameters
    ----------
    theta : float, optional
        Positive shape parameter; infinity gives the Poisson distribution. By default it is
        estimated by maximum likelihood.

    Raises
    ------
    UsageError
        If `theta` is not a positive number.
    """

    theta: float | None = None
    support = Support(0.0)
    default_link = "log"
    fixed_dispersion = 1.0

    def __post_init__(self) -> None:
        if self.theta is not None and not (
            isinstance(self.theta, numbers.Real) and self.current_theta > 0
        ):
            raise UsageError(
                f"theta must be a positive number, as in negative_binomial(2), not {self.theta!r}."
            )

    @property
    def current_theta(self) -> float:
        """`theta` as a float, or the initial value 1 if it is to be estimated."""
        return 1.0 if self.theta is None else float(self.theta)

    @property
    def name(self) -> str:
        return "negative_binomial" + ("" if self.theta is None else f"({self.current_theta!r})")

    def get_initial_family(self) -> Family:
        return NegativeBinomial(self.current_theta) if self.theta is None else self

    def get_parameters(self) -> dict[str, float]:
        return {"theta": self.current_theta}

    def variance(self, mu: Floats) -> Floats:
        return mu + mu * mu / self.current_theta

    def variance_derivative(self, mu: Floats) -> Floats:
        return 1 + 2 * mu / self.current_theta

    def unit_deviance(self, y: Floats, mu: Floats) -> Floats:
        if (theta := self.current_theta) == math.inf:
            return Poisson().unit_deviance(y, mu)
        # log((y + theta) / (mu + theta)), accurate whichever of the two is the larger.
        log_ratio = np.copysign(np.log1p(np.abs(y - mu) / (np.minimum(y, mu) + theta)), y - mu)
        return 2 * (compute_x_log_y(y, y / mu) - (y + theta) * log_ratio)

    def row_terms(self, link: Link, y: Floats, eta: Floats) -> RowTerms:
        if link != Log():
            return super().row_terms(link, y, eta)
        from bigglm.kernels.family_parameters import compute_negative_binomial_terms

        out = allocate_scratch(4, len(y))
        compute_negative_binomial_terms(1 / self.current_theta, y, eta, out)
        return RowTerms(*out)

    def loglik_constant(self, y: Floats, weight: Floats | None) -> Floats | float:
        from scipy.special import betaln

        if self.current_theta == math.inf:
            return Poisson().loglik_constant(y, weight)
        theta, positive_indices, saturated = self.current_theta, np.flatnonzero(y), np.zeros_like(y)
        counts = y[positive_indices]
        log_coefficient = -np.log(counts) - betaln(counts, theta)
        saturated[positive_indices] = (
            log_coefficient - theta * np.log1p(counts / theta) - counts * np.log1p(theta / counts)
        )
        return saturated if weight is None else saturated * weight

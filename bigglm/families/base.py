"""The base class of response distributions, and the per-row likelihood terms derived from it."""

import abc
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from bigglm.core.arrays import Floats, Mask
from bigglm.errors import UsageError
from bigglm.families.links import REAL_LINE, Interval, Link, estimate_derivative


class RowTerms(NamedTuple):
    """Per-row likelihood terms at unit weight. The caller may overwrite the arrays."""

    deviance: Floats
    # The log-likelihood's first derivative in eta, its negated second derivative, and the
    # expectation of the latter, which is the IRLS weight.
    score: Floats
    observed: Floats
    expected: Floats
    # Squared Pearson residuals; not needed where the dispersion is fixed.
    pearson: Floats | None = None


class LikelihoodSums(NamedTuple):
    deviance: float
    constant: float  # the sum of `Family.loglik_constant`
    weight: float
    nobs: float


@dataclass(frozen=True)
class Support:
    """The interval of values that a response may take.

    Parameters
    ----------
    low : float, default -inf
        Lower bound.
    high : float, default inf
        Upper bound.
    closed : bool, default True
        Whether the bounds belong to the interval.
    """

    low: float = -math.inf
    high: float = math.inf
    closed: bool = True

    def excludes(self, y: Floats) -> Mask:
        """Test which responses lie outside the interval.

        Parameters
        ----------
        y : ndarray
            Responses.

        Returns
        -------
        ndarray of bool
            True where `y` is outside the interval.
        """
        if self.closed:
            return (y < self.low) | (y > self.high)
        return (y <= self.low) | (y >= self.high)

    def describe(self, name: str) -> str:
        """Format the interval as an inequality, for error messages.

        Parameters
        ----------
        name : str
            Name of the response.

        Returns
        -------
        str
            For example, ``"0 <= y <= 1"``.
        """
        equals_sign = "=" * self.closed
        if self.high == math.inf:
            return f"{name} >{equals_sign} {self.low:g}"
        return f"{self.low:g} <{equals_sign} {name} <{equals_sign} {self.high:g}"


class Family(abc.ABC):
    """Base class of response distributions.

    A subclass must implement `variance` and `unit_deviance`. It may set the attributes below, and
    override `variance_derivative` and `is_canonical` for speed, `require_link` to reject links, and
    `loglik_constant` and `loglik` to define the log-likelihood, which is otherwise NaN. Methods
    operate elementwise on float64 arrays, and may be called from several threads.

    Attributes
    ----------
    support : Support
        Valid responses. The default is the real line.
    default_link : str
        Name of the link to use if none is passed. The default is ``"identity"``.
    fixed_dispersion : float or None
        The dispersion, or None (the default) to estimate it from the Pearson residuals.
    counts_trials : bool
        Whether the response may be two-level text or ``cbind(successes, failures)``.
    has_classes, is_ordered : bool
        Whether the response is one of several classes, and whether these are ordered. Only the
        multinomial and ordinal families set them.
    has_normal_errors : bool
        Whether the response is normal around its mean, which a prediction interval needs.
    """

    support = Support()
    default_link = "identity"
    fixed_dispersion: float | None = None
    counts_trials = False
    has_classes = False
    is_ordered = False
    has_normal_errors = False

    @property
    def name(self) -> str:
        """The name in summaries and model files; by default, the class name in snake case."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    def get_initial_family(self) -> Family:
        """Return the family with which the fit starts.

        Returns
        -------
        Family
            This family, or if it has a parameter to estimate, a copy with the initial value.
        """
        return self

    def get_parameters(self) -> dict[str, float]:
        """Return the parameters that a fit can estimate besides the dispersion.

        Returns
        -------
        dict
            The current values by name: ``"theta"``, ``"power"``, or by default none.
        """
        return {}

    def require_link(self, link: Link) -> None:
        """Check that the link can produce the means of this family.

        Parameters
        ----------
        link : Link
            The link to check.

        Raises
        ------
        UsageError
            If the link is incompatible with the family.
        """
        low, high = link.means
        if self.support.high > high and self.support.low >= 0:
            raise UsageError(
                f"The {link} link keeps the mean between {low:g} and {high:g}, "
                f"so it does not suit the {self} family. Try link='log'."
            )

    @abc.abstractmethod
    def variance(self, mu: Floats) -> Floats:
        """Compute the variance function V(mu), the variance at unit dispersion and weight.

        Parameters
        ----------
        mu : ndarray
            Means.

        Returns
        -------
        ndarray
            V(mu), with the shape of `mu`.
        """

    @abc.abstractmethod
    def unit_deviance(self, y: Floats, mu: Floats) -> Floats:
        """Compute each row's deviance at unit weight.

        Parameters
        ----------
        y, mu : ndarray
            Responses and means, of the same shape.

        Returns
        -------
        ndarray
            Twice the integral of (y - t) / V(t) from `mu` to `y`.
        """

    def variance_derivative(self, mu: Floats) -> Floats:
        """Compute dV/dmu. The default is a central finite difference.

        Parameters
        ----------
        mu : ndarray
            Means.

        Returns
        -------
        ndarray
            The derivative of `variance` at `mu`.
        """
        return estimate_derivative(self.variance, mu)

    def is_canonical(self, link: Link) -> bool:
        """Test whether the observed information equals the expected information.

        Parameters
        ----------
        link : Link
            The model's link.

        Returns
        -------
        bool
            True if `link` is the canonical link. False, the default, is always safe.
        """
        return False

    def loglik_constant(self, y: Floats, weight: Floats | None) -> Floats | float:
        """Compute each row's log-likelihood term that depends on no parameter.

        Parameters
        ----------
        y : ndarray
            Responses.
        weight : ndarray or None
            Prior weights, or None if all are 1.

        Returns
        -------
        ndarray or float
            The weighted terms. The default, NaN, means that the family has no likelihood.
        """
        return math.nan

    def loglik(self, sums: LikelihoodSums) -> float:
        """Compute the log-likelihood from sums over all rows.

        Parameters
        ----------
        sums : LikelihoodSums
            Has the fields `deviance`, `constant` (the sum of `loglik_constant`), `weight` (the
            total weight) and `nobs`.

        Returns
        -------
        float
            By default ``sums.constant - sums.deviance / 2``, which assumes a dispersion of 1.
        """
        return sums.constant - sums.deviance / 2

    def get_predictor_domain(self, link: Link) -> Interval:
        """Return the interval of linear predictors that give valid means.

        Parameters
        ----------
        link : Link
            The model's link.

        Returns
        -------
        tuple of float
            Lower and upper bound, possibly infinite.
        """
        means = (self.support.low, self.support.high)
        return REAL_LINE if means == REAL_LINE == link.means else link.get_predictor_domain(means)

    def row_terms(self, link: Link, y: Floats, eta: Floats) -> RowTerms:
        """Compute each row's deviance and log-likelihood derivatives at unit weight.

        The default derives them from the other methods. Override it only for speed or accuracy.

        Parameters
        ----------
        link : Link
            The model's link.
        y, eta : ndarray of shape (rows,)
            Responses and linear predictors.

        Returns
        -------
        RowTerms
            Deviance, score, observed and expected information, and squared Pearson residual.
        """
        mu, d_mu = link.inverse(eta), link.derivative(eta)
        variance, residual = self.variance(mu), y - mu
        # A mean that has underflowed to the boundary of its range contributes no information.
        precision = 1 / np.where(variance > 1e-300, variance, np.inf)
        ratio = d_mu * precision
        expected = d_mu * ratio
        ratio_derivative = link.second_derivative(
            eta
        ) * precision - ratio**2 * self.variance_derivative(mu)
        return RowTerms(
            self.unit_deviance(y, mu),
            residual * ratio,
            expected if self.is_canonical(link) else expected - residual * ratio_derivative,
            expected,
            residual * residual * precision,
        )

    def predict_response(self, link: Link, eta: Floats) -> Floats:
        """Map linear predictors to the response scale.

        Parameters
        ----------
        link : Link
            The model's link.
        eta : ndarray of shape (predictors, rows)
            One linear predictor, or K - 1 for K classes.

        Returns
        -------
        ndarray of shape (outputs, rows)
            The mean, or the probability of each class.
        """
        return link.inverse(eta[0])[None]

    def evaluate_rows(self, link: Link, y: Floats, eta: Floats) -> RowTerms:
        """Compute the likelihood terms of rows that the fit may not have seen.

        Parameters
        ----------
        link : Link
            The model's link.
        y, eta : ndarray
            Responses and linear predictors.

        Returns
        -------
        RowTerms
            As `row_terms`, but with an infinite deviance where the mean is out of range.
        """
        terms, (low, high) = self.row_terms(link, y, eta), self.get_predictor_domain(link)
        return terms._replace(deviance=np.where((eta < low) | (eta > high), np.inf, terms.deviance))

    def build_coefficient_maps(self, column_count: int, class_count: int) -> list[Any]:
        """Relate the model's coefficients to the columns of the design matrix.

        Parameters
        ----------
        column_count, class_count : int
            The numbers of design columns and of classes.

        Returns
        -------
        list of sparse arrays of shape (column_count, coefficients)
            One map per linear predictor. The default is a single identity matrix.
        """
        return [sparse.eye_array(column_count, format="csr")]

    def get_coefficient_names(self, columns: Sequence[str], labels: Sequence[str]) -> list[str]:
        """Name the model's coefficients.

        Parameters
        ----------
        columns, labels : sequence of str
            The names of the design columns, and the labels of the response's levels.

        Returns
        -------
        list of str
            By default, `columns`.
        """
        return list(columns)

    def __str__(self) -> str:
        return self.name


def compute_x_log_y(x: Floats, y: Floats) -> Floats:
    """Return x * log(y), defined as zero where x is zero."""
    return np.where(x == 0, 0.0, x * np.log(np.where(x == 0, 1.0, y)))


def compute_log_gamma(x: Floats) -> Floats:
    from scipy.special import gammaln

    return np.asarray(gammaln(x))

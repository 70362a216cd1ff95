"""Families for a response with K classes, which have K - 1 linear predictors."""

import abc
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from bigglm.core.arrays import Floats, Ints
from bigglm.errors import UsageError
from bigglm.families.base import Family, RowTerms
from bigglm.families.links import Link, Logit, Probit


class CategoricalTerms(NamedTuple):
    """Per-row likelihood terms at unit weight, for the linear predictors that a row depends on."""

    deviance: Floats
    score: Sequence[Floats]
    # The observed information, for the pairs (j, k) with j <= k.
    curvature: dict[tuple[int, int], Floats]


class CategoricalFamily(Family):
    """Base class of families whose response is a zero-based class index."""

    default_link = "logit"
    fixed_dispersion = 1.0
    has_classes = True

    @abc.abstractmethod
    def compute_constant_predictors(self, link: Link, proportions: Floats) -> Floats:
        """Compute constant linear predictors that approximately give the class proportions.

        Parameters
        ----------
        link : Link
            The model's link.
        proportions : ndarray of shape (K,)
            The proportion of each class.

        Returns
        -------
        ndarray of shape (K - 1,)
            One value per linear predictor.
        """

    @abc.abstractmethod
    def compute_terms(self, link: Link, y: Ints, eta: Floats) -> CategoricalTerms:
        """Compute each row's deviance and log-likelihood derivatives at unit weight.

        Parameters
        ----------
        link : Link
            The model's link.
        y : ndarray of shape (rows,)
            Zero-based class indices.
        eta : ndarray of shape (K - 1, rows)
            Linear predictors.

        Returns
        -------
        CategoricalTerms
            Deviance, score and observed information. The ordinal family leaves the information
            to `compute_class_terms`.
        """

    @abc.abstractmethod
    def build_margin_map(self, label: int, predictor_count: int) -> Floats:
        """Build the map from linear predictors to the margins of a class, to detect separation.

        Parameters
        ----------
        label : int
            Zero-based class index.
        predictor_count : int
            The number of linear predictors on which the class's probability depends.

        Returns
        -------
        ndarray of shape (predictor_count, predictor_count)
            The probability of the class increases with each margin.
        """

    def predict_response(self, link: Link, eta: Floats) -> Floats:
        """Compute the class probabilities.

        Parameters
        ----------
        link : Link
            The model's link.
        eta : ndarray of shape (K - 1, rows)
            Linear predictors.

        Returns
        -------
        ndarray of shape (K, rows)
            The probability of each class.
        """
        responses = [np.full(eta.shape[1], label) for label in range(len(eta) + 1)]
        return np.exp([-self.compute_terms(link, y, eta).deviance / 2 for y in responses])

    def evaluate_rows(self, link: Link, y: Floats, eta: Floats) -> RowTerms:
        """Compute each row's deviance at unit weight.

        Parameters
        ----------
        link : Link
            The model's link.
        y : ndarray of shape (rows,)
            Zero-based class indices.
        eta : ndarray of shape (K - 1, rows)
            Linear predictors.

        Returns
        -------
        RowTerms
            The deviance. The other terms are NaN, since they are not scalars.
        """
        deviance = self.compute_terms(link, y.astype(np.int64), eta).deviance
        return RowTerms(deviance, *np.full((3, len(y)), np.nan))

    def loglik_constant(self, y: Floats, weight: Floats | None) -> float:
        return 0.0

    def variance(self, mu: Floats) -> Floats:
        """Reject the call, because a categorical response has no scalar mean.

        Parameters
        ----------
        mu : ndarray
            Unused.

        Raises
        ------
        UsageError
            Always.
        """
        raise UsageError(f"The {self} family has no single mean or variance.")

    def unit_deviance(self, y: Floats, mu: Floats) -> Floats:
        """Reject the call, because a categorical response has no scalar mean.

        Parameters
        ----------
        y, mu : ndarray
            Unused.

        Raises
        ------
        UsageError
            Always.
        """
        return self.variance(mu)


def _list_index_pairs(count: int) -> list[tuple[int, int]]:
    return list(itertools.combinations_with_replacement(range(count), 2))


@dataclass(frozen=True)
class Multinomial(CategoricalFamily):
    """Multinomial family for unordered classes, with the first class as the reference.

    The link is logit (the default) or probit. Under the probit link, the latent utilities have
    independent N(0, 1) errors. Coefficients are named ``class:column``.
    """

    def require_link(self, link: Link) -> None:
        if link not in (Logit(), Probit()):
            raise UsageError(f"The multinomial family takes the logit or probit link, not {link}.")

    def build_coefficient_maps(self, column_count: int, class_count: int) -> list[Any]:
        identity = sparse.eye_array(column_count * (class_count - 1), format="csr")
        return [identity[k * column_count : (k + 1) * column_count] for k in range(class_count - 1)]

    def get_coefficient_names(self, columns: Sequence[str], labels: Sequence[str]) -> list[str]:
        return [f"{label}:{name}" for label in labels[1:] for name in columns]

    def compute_constant_predictors(self, link: Link, proportions: Floats) -> Floats:
        log_odds: Floats = np.log(proportions[1:] / proportions[0])
        return log_odds if link == Logit() else 0.7 * log_odds

    def build_margin_map(self, label: int, predictor_count: int) -> Floats:
        return _build_utility_differences(label, predictor_count)

    def predict_response(self, link: Link, eta: Floats) -> Floats:
        if link != Logit():
            return super().predict_response(link, eta)
        return np.asarray(special.softmax(np.vstack([np.zeros(eta.shape[1]), eta]), axis=0))

    def compute_terms(self, link: Link, y: Ints, eta: Floats) -> CategoricalTerms:
        if link != Logit():
            return _compute_probit_terms(y, eta)
        from bigglm.kernels.likelihood import compute_softmax_terms

        deviance, probability, score = np.empty(len(y)), np.empty(eta.shape), np.empty(eta.shape)
        complement = np.empty(eta.shape)
        compute_softmax_terms(
            np.asarray(y, float),
            np.ascontiguousarray(eta),
            deviance,
            probability,
            complement,
            score,
        )
        curvature = {
            (j, k): probability[j] * (complement[j] if j == k else -probability[k])
            for j, k in _list_index_pairs(len(eta))
        }
        return CategoricalTerms(deviance, list(score), curvature)


def _build_utility_differences(label: int, alternative_count: int) -> Floats:
    """Return the map from linear predictors to the utility of `label` minus each other utility."""
    utilities = np.eye(alternative_count + 1)[:, 1:]
    return np.asarray(utilities[label] - np.delete(utilities, label, 0))


def _compute_probit_terms(y: Ints, eta: Floats) -> CategoricalTerms:
    from bigglm.kernels.multinomial_probit import compute_probit_choice

    alternative_count, row_count = eta.shape
    nodes, weights = np.polynomial.hermite_e.hermegauss(min(16 + 4 * alternative_count, 80))
    deviance, score, curvature = (
        np.empty(row_count),
        np.empty(eta.shape),
        np.empty((alternative_count, alternative_count, row_count)),
    )
    for label in range(alternative_count + 1):
        row_indices, differences = (
            np.flatnonzero(y == label),
            _build_utility_differences(label, alternative_count),
        )
        log_p, gradient, class_curvature = (
            np.empty((*array.shape[:-1], len(row_indices)))
            for array in (deviance, score, curvature)
        )
        compute_probit_choice(
            differences @ eta[:, row_indices], nodes, weights, log_p, gradient, class_curvature
        )
        deviance[row_indices], score[:, row_indices] = -2 * log_p, differences.T @ gradient
        curvature[:, :, row_indices] = np.einsum(
            "aj,bk,abi->jki", differences, differences, class_curvature, optimize=True
        )
    return CategoricalTerms(
        deviance,
        list(score),
        {pair: curvature[pair] for pair in _list_index_pairs(alternative_count)},
    )


@dataclass(frozen=True)
class Ordinal(CategoricalFamily):
    """Cumulative link family for ordered classes: P(Y <= k) = F(threshold_k - x·b).

    F is the inverse of a probability link, by default logit (the proportional odds model). The
    thresholds replace the intercept, and are named ``lower|upper``.
    """

    is_ordered = True

    def require_link(self, link: Link) -> None:
        if link.means != (0, 1):
            raise UsageError(
                f"The ordinal family needs a link such as logit, probit or cloglog, not {link}."
            )

    def build_coefficient_maps(self, column_count: int, class_count: int) -> list[Any]:
        threshold_count = class_count - 1
        signs, slope_indices = (
            np.append(1.0, -np.ones(column_count - 1)),
            np.arange(column_count - 1) + threshold_count,
        )
        return [
            sparse.csr_array(
                (signs, (np.arange(column_count), np.append(k, slope_indices))),
                (column_count, threshold_count + column_count - 1),
            )
            for k in range(threshold_count)
        ]

    def get_coefficient_names(self, columns: Sequence[str], labels: Sequence[str]) -> list[str]:
        return [*map("|".join, itertools.pairwise(labels)), *columns[1:]]

    def compute_constant_predictors(self, link: Link, proportions: Floats) -> Floats:
        return link.link(np.cumsum(proportions[:-1]) / proportions.sum())

    def build_margin_map(self, label: int, predictor_count: int) -> Floats:
        return np.diag([-1.0, 1.0][:predictor_count] if label else [1.0])

    def compute_terms(self, link: Link, y: Ints, eta: Floats) -> CategoricalTerms:
        deviance, score = np.empty(len(y)), np.zeros(eta.shape)
        for label in range(len(eta) + 1):
            row_indices, adjacent = np.flatnonzero(y == label), slice(max(label - 1, 0), label + 1)
            terms = self.compute_class_terms(link, label, eta[adjacent, row_indices])
            deviance[row_indices], score[adjacent, row_indices] = terms.deviance, terms.score
        return CategoricalTerms(deviance, list(score), {})

    def compute_class_terms(self, link: Link, label: int, eta: Floats) -> CategoricalTerms:
        """Compute the likelihood terms of the rows of one class.

        Parameters
        ----------
        link : Link
            The model's link.
        label : int
            Zero-based class index.
        eta : ndarray of shape (1, rows) or (2, rows)
            The linear predictors of the thresholds adjacent to the class.

        Returns
        -------
        CategoricalTerms
            Deviance, score and observed information, at unit weight.
        """
        tails = [link.compute_tails(np.ascontiguousarray(side)) for side in eta]
        lower, upper = tails[0], tails[-1]
        if len(eta) == 1:
            log_p, gradient = (
                (lower.log_q, -lower.negative_d_log_q) if label else (upper.log_p, upper.d_log_p)
            )
            return CategoricalTerms(
                -2 * log_p,
                [gradient],
                {(0, 0): gradient * (gradient - upper.density_log_derivative)},
            )
        # Subtract in the smaller tail, to avoid cancellation.
        is_left_tail = eta[0] < 0
        log_larger = np.where(is_left_tail, upper.log_p, lower.log_q)
        log_p = log_larger + np.log(
            -np.expm1(np.where(is_left_tail, lower.log_p, upper.log_q) - log_larger)
        )
        lower_ratio = np.exp(lower.log_q - log_p) * lower.negative_d_log_q
        upper_ratio = np.exp(upper.log_p - log_p) * upper.d_log_p
        curvature = {
            (0, 0): lower_ratio * (lower_ratio + lower.density_log_derivative),
            (0, 1): -upper_ratio * lower_ratio,
            (1, 1): upper_ratio * (upper_ratio - upper.density_log_derivative),
        }
        return CategoricalTerms(-2 * log_p, [-lower_ratio, upper_ratio], curvature)

"""Means or class probabilities, and their derivatives in the linear predictors."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.families.base import Family
from bigglm.families.categorical import CategoricalFamily, CategoricalTerms
from bigglm.families.links import Link

_MAX_DERIVATIVE_COUNT = 2_000_000


def iterate_spans(row_count: int, predictor_count: int) -> Iterator[slice]:
    """Yield row slices short enough to bound the size of the (class, predictor, row) arrays."""
    step = max(_MAX_DERIVATIVE_COUNT // predictor_count**2, 1)
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))


def build_response(family: Family, link: Link, eta: Floats) -> Response:
    response_class = Response
    if family.has_classes:
        response_class = _OrdinalResponse if family.is_ordered else _MultinomialResponse
    return response_class(family, link, np.atleast_2d(eta))


@dataclass(frozen=True)
class Response:
    family: Family
    link: Link
    # Shape (predictors, rows).
    eta: Floats

    @functools.cached_property
    def values(self) -> Floats:
        """Shape (outputs, rows)."""
        return self.family.predict_response(self.link, self.eta)

    @functools.cached_property
    def first_derivatives(self) -> Floats:
        """Shape (outputs, predictors, rows)."""
        return self._map_to_outputs(np.stack([self.link.derivative(eta) for eta in self.eta]))

    def compute_second_derivatives(self, direction: Floats) -> Floats:
        """Return the derivative of `first_derivatives` along `direction` (predictors, rows)."""
        return self._map_to_outputs(self._second_derivatives * direction)

    @functools.cached_property
    def _second_derivatives(self) -> Floats:
        return np.stack([self.link.second_derivative(eta) for eta in self.eta])

    def _map_to_outputs(self, derivatives: Floats) -> Floats:
        return derivatives[None]


class _OrdinalResponse(Response):
    def _map_to_outputs(self, derivatives: Floats) -> Floats:
        """Difference adjacent thresholds, since P(Y = k) = F(eta_k) - F(eta_{k-1})."""
        differences = np.eye(len(derivatives) + 1, len(derivatives)) - np.eye(
            len(derivatives) + 1, len(derivatives), -1
        )
        return differences[:, :, None] * derivatives


class _MultinomialResponse(Response):
    """Derives the derivatives of each probability from those of its log-likelihood."""

    family: CategoricalFamily

    @functools.cached_property
    def first_derivatives(self) -> Floats:
        return np.stack(
            [
                np.exp(-terms.deviance / 2) * np.stack(terms.score)
                for terms in self._iterate_class_terms()
            ]
        )

    def compute_second_derivatives(self, direction: Floats) -> Floats:
        second_derivatives = np.empty_like(self.first_derivatives)
        for class_derivatives, terms in zip(
            second_derivatives, self._iterate_class_terms(), strict=True
        ):
            score = np.stack(terms.score)
            class_derivatives[:] = score * (score * direction).sum(axis=0)
            for (j, k), curvature in terms.curvature.items():
                class_derivatives[j] -= curvature * direction[k]
                if j != k:
                    class_derivatives[k] -= curvature * direction[j]
            class_derivatives *= np.exp(-terms.deviance / 2)
        return second_derivatives

    def _iterate_class_terms(self) -> Iterator[CategoricalTerms]:
        for class_index in range(len(self.eta) + 1):
            yield self.family.compute_terms(
                self.link, np.full(self.eta.shape[1], class_index), self.eta
            )

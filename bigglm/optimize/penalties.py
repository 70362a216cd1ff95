"""Penalties and constraints, in units of the deviance. An objective may have several of each."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.linalg.information import Information
from bigglm.optimize.constrained_step import ConstrainedStepSolver
from bigglm.optimize.requests import EvaluationRequest, EvaluationResult, ScoreResult


class QuadraticPenalty(Protocol):
    """A quadratic function of the coefficients that is added to the deviance."""

    def compute_value(self, coef: Floats) -> float: ...

    def add_to[R: ScoreResult](self, result: R, request: EvaluationRequest) -> R:
        """Add the penalty's value and derivatives at `request.coef` to `result`."""


@dataclass(frozen=True)
class RidgePenalty:
    """The sum of weights * (coef - centre) ** 2 + 2 * linear_term * (coef - centre)."""

    weights: Floats
    centre: Floats | float = 0.0
    linear_term: Floats | float = 0.0

    def compute_value(self, coef: Floats) -> float:
        deviation = coef - self.centre
        return float(deviation @ (self.weights * deviation + 2 * self.linear_term))

    def add_to[R: ScoreResult](self, result: R, request: EvaluationRequest) -> R:
        score = -self.weights * (request.coef - self.centre) - self.linear_term
        return _add_quadratic(
            result, request, self.compute_value(request.coef), score, self.weights
        )


@dataclass(frozen=True)
class QuadraticApproximation:
    """The deviance of some rows near its minimum `coef`, which replaces those rows in a refit."""

    coef: Floats
    deviance: float
    information: Information

    def compute_value(self, coef: Floats) -> float:
        deviation = coef - self.coef
        return self.deviance + float(deviation @ self.information.multiply_vector(deviation))

    def add_to[R: ScoreResult](self, result: R, request: EvaluationRequest) -> R:
        score = self.information.multiply_vector(self.coef - request.coef)
        value = self.compute_value(request.coef)
        result = _add_quadratic(result, request, value, score, self.information)
        return replace(result, pearson=result.pearson + value)


def _add_quadratic[R: ScoreResult](
    result: R,
    request: EvaluationRequest,
    value: float,
    score: Floats,
    curvature: Information | Floats,
) -> R:
    """`score` and `curvature`, which is a matrix or its diagonal, are on the original basis."""
    basis = request.basis
    score = result.score + basis.transform_gradient(score)
    result = replace(result, deviance=result.deviance + value, score=score)
    if not isinstance(result, EvaluationResult):
        return result
    if not isinstance(curvature, Information) and len(basis.replaced_indices):
        zeros = result.information.mask_columns(np.zeros(len(score), bool))
        curvature = zeros.add_diagonal(curvature)
    if not isinstance(curvature, Information):
        diagonal = curvature
        return result.map_information(lambda information: information.add_diagonal(diagonal))
    transformed = curvature.transform_basis(basis)
    return result.map_information(lambda information: information + transformed)


@dataclass(frozen=True)
class L1Penalty:
    """The lasso penalty 2 * sum(weights * abs(coef))."""

    weights: Floats


@dataclass(frozen=True)
class BoxConstraint:
    """The constraint lower <= coef <= upper. An infinite bound leaves that side open."""

    lower: Floats
    upper: Floats


def build_step_solver(
    penalties: Sequence[L1Penalty], constraints: Sequence[BoxConstraint]
) -> ConstrainedStepSolver | None:
    """Return the solver for the sum of `penalties` in the intersection of `constraints`.

    Returns None if both are empty, so that the step is an unconstrained Newton step.
    """
    if not (penalties or constraints):
        return None
    size = len(penalties[0].weights if penalties else constraints[0].lower)
    return ConstrainedStepSolver(
        sum((penalty.weights for penalty in penalties), np.zeros(size)),
        functools.reduce(np.maximum, (box.lower for box in constraints), np.full(size, -np.inf)),
        functools.reduce(np.minimum, (box.upper for box in constraints), np.full(size, np.inf)),
    )

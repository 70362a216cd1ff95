"""Optimize the smoothing parameters of smooths and random intercepts on the sums of one pass.

Twice the negative Laplace log-likelihood (Wood, 2011) is

    penalized deviance / dispersion + log|information + penalty| - log|penalty|

with the determinants over the coefficients that are integrated out: all of them for REML, and
otherwise the penalized ones.

Each smoothing parameter is scale / expm1(t). The coordinate t is linear in a small variance and
logarithmic in a large one.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bigglm.core.arrays import Floats, Ints, Mask
from bigglm.design.design import Design
from bigglm.linalg.covariance import Covariance
from bigglm.linalg.information import Factorization, Information
from bigglm.optimize.bounded_newton import compute_bounded_step
from bigglm.optimize.requests import EvaluationResult

# At the minimum t, a variance is effectively zero.
MIN_COORDINATE, _MAX_COORDINATE = 1e-8, 45.0
# Below this t, the second derivatives are dominated by rounding error.
_MIN_HESSIAN_COORDINATE = 1e-4
_MAX_ITERATIONS, _MAX_STEP_HALVINGS = 50, 12


@dataclass(frozen=True)
class PenaltyGroups:
    """A diagonal penalty: each coefficient's weight times its group's smoothing parameter.

    `labels` and `is_random` have an entry for each group. `group_indices` and `weights` have one
    for each coefficient, and the group index of an unpenalized coefficient is -1.
    """

    labels: list[str]
    is_random: Mask
    group_indices: Ints
    weights: Floats

    @classmethod
    def from_design(cls, design: Design) -> PenaltyGroups:
        labels, is_random = list[str](), list[bool]()
        group_indices, weights = np.full(design.size, -1), np.zeros(design.size)
        for term in design.terms:
            for label, indices, block_weights in design.iterate_penalty_blocks(term):
                group_indices[indices] = np.where(block_weights, len(labels), -1)
                weights[indices] = block_weights
                labels.append(label)
                is_random.append(design.is_random(term))
        return cls(labels, np.array(is_random), group_indices, weights)

    @functools.cached_property
    def ranks(self) -> Floats:
        """The number of penalized coefficients in each group."""
        return self.sum_by_group(None)

    def sum_by_group(self, values: Floats | None) -> Floats:
        return np.bincount(self.group_indices + 1, values, len(self.labels) + 1)[1:].astype(float)

    def compute_ridge_weights(self, smoothing_parameters: Floats) -> Floats:
        return np.asarray(smoothing_parameters[self.group_indices] * self.weights)

    def compute_cross_traces(self, ridge_weights: Floats, inverse: Covariance) -> Floats:
        """Return trace(V P V Q) for the penalties P and Q of each two groups, and V = `inverse`."""
        diagonal, root = inverse.diagonal_part * ridge_weights, inverse.root
        dense_indices = np.flatnonzero((ridge_weights > 0) & (diagonal == 0))
        scaled_root = root[dense_indices] * np.sqrt(ridge_weights[dense_indices])[:, None]
        identity = sparse.eye_array(len(self.labels), format="csc")
        membership = identity[:, self.group_indices[dense_indices]]
        traces = np.asarray(membership @ (membership @ np.square(scaled_root @ scaled_root.T)).T)
        if len(eliminated := np.flatnonzero(diagonal)):
            # The eliminated levels are contiguous, and share one smoothing parameter.
            group, weight = self.group_indices[eliminated[0]], ridge_weights[eliminated[0]]
            span = slice(eliminated[0], eliminated[-1] + 1)
            diagonal, root = diagonal[span], root[span]
            gram = weight * (root.T @ root)
            cross_traces = membership @ np.sum(scaled_root @ gram * scaled_root, axis=1)
            traces[group] = traces[:, group] = cross_traces
            squared_norms = weight * np.einsum("ij,ij->i", root, root)
            traces[group, group] = diagonal @ (diagonal + 2 * squared_norms) + np.sum(gram**2)
        return traces


@dataclass(frozen=True)
class CriterionValue:
    """The criterion and its derivatives in t, with the optimal coefficients there.

    `linear_term` is half of what the determinant adds to the gradient in the coefficients that are
    maximized over.
    """

    value: float
    gradient: Floats
    hessian: Floats
    coef: Floats
    linear_term: Floats


@dataclass(frozen=True)
class MarginalCriterion:
    """The criterion as a function of t, under the quadratic approximation of a pass at `coef`.

    Attributes
    ----------
    determinant_information, determinant_gradient
        The information within the determinant, and that determinant's gradient in the coefficients.
    damping
        It estimates the determinant's curvature in the other coefficients, and only shortens steps.
    is_restricted : bool
        Whether the criterion is REML.
    residual_df : float or None
        The dispersion's degrees of freedom, if it is profiled out.
    """

    groups: PenaltyGroups
    scales: Floats
    min_smoothing_parameter: float
    coef: Floats
    unpenalized: EvaluationResult
    determinant_information: Information
    determinant_gradient: Floats | None
    damping: Floats | float
    dropped: Mask
    is_restricted: bool
    dispersion: float
    residual_df: float | None

    def to_smoothing_parameters(self, point: Floats) -> Floats:
        return np.asarray(self.scales / np.expm1(point))

    def compute_ridge_weights(self, point: Floats) -> Floats:
        return self.groups.compute_ridge_weights(self.to_smoothing_parameters(point))

    @property
    def max_point(self) -> Floats:
        ratios = self.scales / np.float64(self.min_smoothing_parameter)
        return np.asarray(np.log1p(ratios).clip(1, _MAX_COORDINATE))

    @property
    def is_not_integrated(self) -> Mask:
        if self.is_restricted:
            return self.dropped
        return self.dropped | (self.groups.group_indices < 0)

    def factorize_determinant(self, point: Floats) -> Factorization:
        information = self.determinant_information.add_diagonal(self.compute_ridge_weights(point))
        return Factorization(information, self.is_not_integrated)

    def find_minimum(self, point: Floats, tolerance: float) -> tuple[Floats, CriterionValue]:
        """Run Newton's method from `point`, to within `tolerance` standard errors."""
        bounds = np.full(len(point), MIN_COORDINATE), self.max_point
        current = self.evaluate_at(point)
        for _ in range(_MAX_ITERATIONS):
            hessian = current.hessian
            if point.min() < _MIN_HESSIAN_COORDINATE:
                hessian = self.evaluate_at(point.clip(_MIN_HESSIAN_COORDINATE)).hessian
            if current.value == math.inf and point.max() > _MIN_HESSIAN_COORDINATE:
                point = (point / 2).clip(MIN_COORDINATE)
                current = self.evaluate_at(point)
                continue
            if not np.isfinite(hessian).all():
                break
            target, distance = compute_bounded_step(point, current.gradient, hessian, bounds, 3.0)
            # The error after a Newton step is about the square of its length.
            is_last = distance**2 <= tolerance and np.abs(target - point).max() < 1e-2
            for _ in range(_MAX_STEP_HALVINGS):
                trial = self.evaluate_at(target)
                if trial.value <= current.value + 1e-11 * abs(current.value) + is_last:
                    break
                target = (point + target) / 2
            else:
                break
            point, current = target, trial
            if is_last or distance <= tolerance:
                break
        return point, current

    def evaluate_at(self, point: Floats) -> CriterionValue:
        groups, coef, dispersion = self.groups, self.coef, self.dispersion
        ridge, is_maximized = self.compute_ridge_weights(point), self.is_not_integrated
        information = self.unpenalized.information.add_diagonal(ridge + self.damping)
        score, determinant_gradient = (
            self.unpenalized.score - ridge * coef,
            self.determinant_gradient,
        )
        full_factor = Factorization(information, self.dropped)
        inner_factor = (
            full_factor if self.is_restricted else Factorization(information, is_maximized)
        )
        # The integrated coefficients depend on the others, and the determinant depends on both.
        response, linear_term = np.zeros(len(coef)), np.zeros(len(coef))
        if determinant_gradient is not None:
            response = inner_factor.solve_system(determinant_gradient)
            total_gradient = determinant_gradient - information.multiply_vector(response)
            linear_term = total_gradient * is_maximized * (dispersion / 2)
        step = full_factor.solve_system(score - linear_term)
        new_coef = coef + step
        deviance_change = float(coef @ (ridge * coef) - step @ (score + linear_term))
        value = deviance_change / dispersion
        if determinant_gradient is not None:
            value += float(determinant_gradient @ step)
        if self.residual_df is not None:
            deviance = max(self.unpenalized.deviance, 1e-200)
            new_deviance = max(deviance + deviance_change, 1e-15 * deviance)
            value = self.residual_df * math.log(new_deviance / deviance)
            dispersion = new_deviance / self.residual_df

        # First the derivatives in the logarithms of the smoothing parameters.
        factor = inner_factor
        if self.determinant_information is not self.unpenalized.information:
            factor = self.factorize_determinant(point)
        inverse, penalty_gradient = factor.compute_inverse(), ridge * new_coef
        log_determinants = factor.compute_log_determinant() - float(np.log(ridge[ridge > 0]).sum())
        penalty_values = groups.sum_by_group(penalty_gradient * new_coef) / dispersion
        traces = groups.sum_by_group(
            ridge * inverse.compute_diagonal() - penalty_gradient * response
        )
        gradient = penalty_values + traces - groups.ranks
        hessian = np.diag(gradient + groups.ranks) - groups.compute_cross_traces(ridge, inverse)
        for group, row in enumerate(hessian):
            is_member = groups.group_indices == group
            score_change = penalty_gradient * is_member
            if determinant_gradient is not None:
                response_change = inner_factor.solve_system(ridge * response * is_member)
                coupling = information.multiply_vector(response_change)
                score_change += coupling * is_maximized * (dispersion / 2)
                row += groups.sum_by_group(penalty_gradient * response_change)
            sensitivity = 2 * penalty_gradient / dispersion - ridge * response
            row -= groups.sum_by_group(sensitivity * full_factor.solve_system(score_change))
        if self.residual_df is not None:
            hessian -= np.outer(penalty_values, penalty_values) / self.residual_df
        # Then the chain rule, with d log(smoothing parameter) / dt.
        jacobian = 1 / np.expm1(-point)
        hessian = (hessian + hessian.T) / 2 + np.diag(gradient * np.exp(-point))
        hessian *= np.outer(jacobian, jacobian)
        # A penalty so weak that the matrix loses rank leaves no comparable determinant.
        is_singular = (factor.is_dropped & ~is_maximized).any()
        is_singular |= (full_factor.is_dropped & ~self.dropped).any()
        value = math.inf if is_singular else value + log_determinants
        return CriterionValue(value, gradient * jacobian, hessian, new_coef, linear_term)

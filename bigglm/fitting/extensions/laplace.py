"""Derivatives of the Laplace approximation's determinant log|X'WX + P| in the coefficients."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.core.serialization import Record
from bigglm.design.matrix import DesignMatrix
from bigglm.design.row_variance import RowVarianceFunction
from bigglm.families.base import RowTerms
from bigglm.families.likelihood import ResponseModel
from bigglm.fitting.extensions.marginal_likelihood import PenaltyGroups
from bigglm.fitting.objective import Objective
from bigglm.fitting.pass_generators import PassGenerator
from bigglm.fitting.scalar_likelihood import ScalarLikelihood
from bigglm.fitting.tiles import Tile
from bigglm.linalg.information import Factorization, Information
from bigglm.optimize.requests import EvaluationRequest, EvaluationResult


def _compute_shifted_terms(
    model: ResponseModel, y: Floats, eta: Floats
) -> tuple[RowTerms, RowTerms, Floats]:
    """Return the row terms at eta + step and at eta - step, and the finite-difference step."""
    step = np.full(1, 2e-4 * model.link_scale)
    for boundary in model.boundaries:
        step = np.minimum(step, 1e-3 * np.abs(eta - boundary.eta))
    above, below = (model.family.row_terms(model.link, y, eta + sign * step) for sign in (1, -1))
    return above, below, step


@dataclass
class DeterminantGradient(Record):
    """The gradient of log|X'WX + P|, as an expanded vector."""

    values: Floats

    def __add__(self, other: DeterminantGradient) -> DeterminantGradient:
        return DeterminantGradient(self.values + other.values)


@dataclass(frozen=True)
class DeterminantStatistic:
    """Sums X' (v dw/deta), where `compute_variances` gives each row's v = x'(X'WX + P)⁻¹x."""

    matrix: DesignMatrix
    model: ResponseModel
    compute_variances: RowVarianceFunction
    uses_observed_information: bool

    def create_value(self) -> DeterminantGradient:
        return DeterminantGradient(np.zeros(self.matrix.expanded_size))

    def accumulate_tile(
        self, value: DeterminantGradient, tile: Tile, eta: Floats, terms: RowTerms
    ) -> None:
        above, below, step = _compute_shifted_terms(self.model, tile.y, eta)
        if self.uses_observed_information:
            derivative = above.observed - below.observed
        else:
            derivative = above.expected - below.expected
        derivative *= self.compute_tile_variances(tile) / (2 * step)
        derivative = tile.apply_weights(derivative)
        self.matrix.add_transposed(tile.pointers, tile.start, derivative, value.values)

    def compute_tile_variances(self, tile: Tile) -> Floats:
        return self.compute_variances(tile.block.columns.take(tile.span), len(tile.y))


@dataclass(frozen=True)
class _WeightDerivatives:
    """The `RowAdjustment` that makes a pass sum X'DX for a derivative D of the IRLS weights.

    D is dw/deta, or with `expanded_response` the determinant's second derivative in eta, corrected
    for that change of the random effects.
    """

    statistic: DeterminantStatistic
    expanded_response: Floats | None = None

    def adjust_terms(self, tile: Tile, eta: Floats, terms: RowTerms) -> tuple[RowTerms, float]:
        above, below, step = _compute_shifted_terms(self.statistic.model, tile.y, eta)
        if self.expanded_response is None:
            return terms._replace(observed=(above.expected - below.expected) / (2 * step)), 0.0
        second_derivative = (above.expected + below.expected - 2 * terms.expected) / step**2
        second_derivative *= self.statistic.compute_tile_variances(tile)
        first_derivative = (above.observed - below.observed) / (2 * step)
        eta_change = tile.multiply_vector(self.statistic.matrix, self.expanded_response)
        return terms._replace(observed=second_derivative - first_derivative * eta_change), 0.0


@dataclass(frozen=True)
class LaplaceOptimum:
    """The quantities at the maximum of a mixed model's Laplace likelihood.

    Attributes
    ----------
    ridge_weights : ndarray
        The diagonal of the penalty P.
    observed_factor : Factorization
        Of the observed information plus P.
    expected_diagonal : ndarray
        The diagonal of the expected information plus P.
    free_groups : list of int
        The penalty groups whose variances are estimated and not zero.
    determinant_hessian : ndarray
        The determinant's Hessian in their log smoothing parameters, at fixed coefficients.
    """

    groups: PenaltyGroups
    ridge_weights: Floats
    coef: Floats
    dispersion: float
    observed_factor: Factorization
    expected_diagonal: Floats
    statistic: DeterminantStatistic
    determinant_gradient: Floats
    free_groups: list[int]
    determinant_hessian: Floats


def compute_laplace_information(optimum: LaplaceOptimum) -> PassGenerator[Information | None]:
    """Return the information with lme4's curvature in the fixed coefficients, in two passes.

    That curvature includes the determinant's, and allows for the estimated variances. It is exact
    for one grouping factor; with more, the square of X' diag(dw/deta) X is taken level by level.
    Returns None if there are no fixed coefficients, or the Hessian is not positive definite.
    """
    groups, coef, statistic = optimum.groups, optimum.coef, optimum.statistic
    information, dropped = optimum.observed_factor.information, optimum.observed_factor.is_dropped
    is_fixed = ((groups.group_indices < 0) & ~dropped)[information.dense_indices]
    fixed_indices, excluded = information.dense_indices[is_fixed], dropped.copy()
    excluded[fixed_indices] = True
    if not (fixed_count := len(fixed_indices)):
        return None
    random_factor, half_dispersion = Factorization(information, excluded), optimum.dispersion / 2
    response = random_factor.solve_system(optimum.determinant_gradient)

    def get_group_penalty(group: int) -> Floats:
        return np.asarray(optimum.ridge_weights * (groups.group_indices == group))

    # The derivatives of all coefficients in each fixed one, and in each log smoothing parameter.
    tangents = np.zeros((fixed_count + len(optimum.free_groups), len(coef)))
    for tangent, index in zip(tangents, fixed_indices, strict=False):
        tangent[index] = 1
        tangent -= random_factor.solve_system(information.multiply_vector(tangent))
    for tangent, group in zip(tangents[fixed_count:], optimum.free_groups, strict=True):
        tangent -= random_factor.solve_system(get_group_penalty(group) * coef)

    def project_on_tangents(multiply: Callable[[Floats], Floats]) -> Floats:
        return np.array([tangents @ multiply(tangent) for tangent in tangents])

    base_hessian = project_on_tangents(information.multiply_vector)
    expanded_response = statistic.matrix.expand_coefficients(response)
    second = yield from _sum_derivatives(_WeightDerivatives(statistic, expanded_response), coef)
    if second is None:
        return None
    hessian = base_hessian + half_dispersion * project_on_tangents(second.multiply_vector)
    del second
    if (first := (yield from _sum_derivatives(_WeightDerivatives(statistic), coef))) is None:
        return None
    is_random = np.append(groups.is_random, False)[groups.group_indices]
    inverse_squares = np.nan_to_num(is_random / optimum.expected_diagonal**2)
    hessian -= half_dispersion * project_on_tangents(
        lambda tangent: first.multiply_vector(inverse_squares * first.multiply_vector(tangent))
    )
    for index, group in enumerate(optimum.free_groups, fixed_count):
        penalty = get_group_penalty(group)
        cross_derivatives = tangents @ (
            penalty * (coef - half_dispersion * response)
            - half_dispersion * first.multiply_vector(inverse_squares * penalty)
        )
        hessian[index] += cross_derivatives
        hessian[:, index] += cross_derivatives
        hessian[index, index] += (penalty * coef) @ (coef / 2 - half_dispersion * response)
    hessian[fixed_count:, fixed_count:] += half_dispersion * optimum.determinant_hessian
    if (profiled := _profile_out_variances(hessian, fixed_count)) is None:
        return None
    core = information.core.copy()
    core[np.ix_(is_fixed, is_fixed)] += profiled - base_hessian[:fixed_count, :fixed_count]
    return replace(information, core=(core + core.T) / 2)


def _sum_derivatives(
    adjustment: _WeightDerivatives, coef: Floats
) -> PassGenerator[Information | None]:
    matrix, model = adjustment.statistic.matrix, adjustment.statistic.model
    objective = Objective(ScalarLikelihood(matrix, model, adjustment))
    response = yield from objective.evaluate(EvaluationRequest(coef, matrix.original_basis))
    return response.information if isinstance(response, EvaluationResult) else None


def _profile_out_variances(hessian: Floats, fixed_count: int) -> Floats | None:
    """Return the Schur complement for the first `fixed_count` rows, if `hessian` is definite."""
    scales = np.sqrt(np.abs(np.diag(hessian)))
    scaled = hessian / np.outer(scales, scales)
    if not np.isfinite(scaled).all() or np.linalg.eigvalsh(scaled).min() < 1e-10:
        return None
    cross = hessian[:fixed_count, fixed_count:]
    correction = cross @ np.linalg.solve(hessian[fixed_count:, fixed_count:], cross.T)
    return np.asarray(hessian[:fixed_count, :fixed_count] - correction)

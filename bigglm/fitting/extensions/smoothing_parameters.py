"""Estimate the smoothing parameters of smooths and the variances of random intercepts.

Both are ridge penalties. Between passes, their parameters are optimized on the last pass's sums.
Each pass also sums the gradient of the Laplace determinant in the coefficients.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.design.row_variance import build_row_variance
from bigglm.errors import DataError
from bigglm.families.base import LikelihoodSums
from bigglm.families.likelihood import ResponseModel
from bigglm.fitting.context import FitContext
from bigglm.fitting.extensions.laplace import (
    DeterminantGradient,
    DeterminantStatistic,
    LaplaceOptimum,
    compute_laplace_information,
)
from bigglm.fitting.extensions.marginal_likelihood import (
    MIN_COORDINATE,
    CriterionValue,
    MarginalCriterion,
    PenaltyGroups,
)
from bigglm.fitting.hyperparameters import HyperparameterEstimator, IterationState, Update
from bigglm.fitting.objective import Objective
from bigglm.fitting.pass_generators import PassGenerator
from bigglm.fitting.scalar_likelihood import ScalarLikelihood
from bigglm.fitting.solution import ModelSolution
from bigglm.linalg.information import Factorization
from bigglm.optimize.anderson import AndersonAccelerator
from bigglm.optimize.convergence import Iterate
from bigglm.optimize.penalties import RidgePenalty
from bigglm.optimize.requests import EvaluationResult

# With more rows and more information than this, the determinant's gradient is too small to move a
# smooth's few coefficients. Information is roughly a count of events.
_LARGE_ROW_COUNT, _LARGE_INFORMATION = 200_000, 20_000
# An update has no line search. These limit its change in t, and in the linear predictor.
_MAX_COORDINATE_STEP, _MAX_SMOOTH_STEP, _MAX_MIXED_STEP = 5.0, 5.0, 2.0
# An update that changes the linear predictor by less than this needs no proximal penalty.
_LOCAL_STEP = 0.01
# After this many updates, each large one gets a second pass that updates only the random effects.
_INNER_PASS_THRESHOLD = 6
# If a smooth can separate the events, its penalty would decrease without limit. It stops at this
# standard deviation of a second difference, in units of the link scale.
_MAX_DIFFERENCE_SD = 300.0
# Parameters that still move after this many updates lie where the criterion is flat. Then the
# tolerance doubles with each update, up to this many standard errors. Variances that are maximized
# together with coefficients can drift far, and get a hundredth of that.
_ITERATION_THRESHOLD, _MAX_RELAXED_TOLERANCE = 25, 0.1


@dataclass(frozen=True)
class _Proposal:
    """The minimum of `criterion`, or None for a pass that updates only the random effects."""

    criterion: MarginalCriterion
    current_point: Floats
    minimum: tuple[Floats, CriterionValue] | None


class SmoothingParameterEstimator(HyperparameterEstimator[_Proposal]):
    """Maximizes REML for smooths and Gaussian mixed models, and otherwise Laplace's likelihood."""

    tolerance_multiple = 100.0

    def __init__(self, context: FitContext) -> None:
        self._context, model, profile = context, context.response_model, context.profile
        _require_identified_groups(context)
        self._groups = groups = PenaltyGroups.from_design(context.design)
        is_mixed = bool(groups.is_random.any())
        estimates_dispersion = context.spec.family.fixed_dispersion is None
        self._is_restricted = model.is_quadratic or not is_mixed
        self._is_concave = _is_concave(model, profile.response_range)
        self._max_step = _MAX_MIXED_STEP if is_mixed else _MAX_SMOOTH_STEP
        # mgcv's determinant has the observed information, and lme4's the expected. Only the
        # expected one is stable where a row's log-likelihood is not concave.
        self._uses_observed = self._is_concave and not is_mixed
        information = profile.weight * model.weight * model.link_scale**2
        is_large = profile.row_count > _LARGE_ROW_COUNT
        is_large &= estimates_dispersion or information > _LARGE_INFORMATION
        self._needs_gradient = not model.is_quadratic and (is_mixed or not is_large)
        default = (
            2 * information / profile.nobs if estimates_dispersion else 4
        ) / model.link_scale**2
        previous = context.previous.hyperparameters.smoothing_parameters if context.previous else {}
        self._parameters = np.array([previous.get(label, default) for label in groups.labels])
        self._penalty = RidgePenalty(groups.compute_ridge_weights(self._parameters))
        self._proximal_penalty: RidgePenalty | None = None
        self._statistic: DeterminantStatistic | None = None
        self._scales: Floats | None = None
        self._damping: Floats | float = 0.0
        self._accelerator = AndersonAccelerator(_MAX_COORDINATE_STEP, len(groups.labels))
        self._update_count = 0
        self._is_flat = self._uses_inner_passes = self._is_inner_pass_due = False
        self._log_determinants = self._dispersion = math.nan
        self._optimum: LaplaceOptimum | None = None

    def extend_objective(self, objective: Objective) -> Objective:
        objective = objective.add_penalties(*filter(None, (self._penalty, self._proximal_penalty)))
        if self._statistic:
            objective = objective.add_statistic(self._statistic)
        needs_expected = objective.needs_expected_information or not self._uses_observed
        return replace(
            objective, needs_expected_information=needs_expected, allows_basis_change=False
        )

    def propose_update(self, state: IterationState) -> Update[_Proposal] | None:
        self._optimum, iterate, step = None, state.iterate, state.step
        is_far = step.predictor_change > self._max_step and not iterate.is_flat_step(step)
        if is_far and not iterate.problem.is_quadratic:
            return None
        criterion = self._build_criterion(state)
        current = np.log1p(criterion.scales / self._parameters)
        current = current.clip(MIN_COORDINATE, criterion.max_point)
        if self._is_inner_pass_due:
            return Update(_Proposal(criterion, current, None), math.inf)
        # Far from the optimum the next pass changes the criterion, so a rough minimum suffices.
        tolerance = self.tolerance_multiple * self._context.control.tolerance
        rough_tolerance = min(iterate.compute_distance(step), 10) * 1e-3
        point, minimum = criterion.find_minimum(current, max(tolerance, rough_tolerance))
        shift = minimum.coef - iterate.request.coef - step.change
        squared_shift = abs(shift @ iterate.evaluation.information.multiply_vector(shift))
        # The changes of many levels add up, although none of them matters.
        coef_distance = math.sqrt(squared_shift / criterion.dispersion)
        coef_distance /= math.sqrt(max(self._groups.ranks.sum() / 100, 1))
        distance = max(coef_distance, np.abs(point - current).max() / 10)
        if (excess_count := self._update_count - _ITERATION_THRESHOLD) > 0:
            relaxed_tolerance = min(tolerance * 2.0**excess_count, _MAX_RELAXED_TOLERANCE)
            if self._is_restricted:
                decrease = max(criterion.evaluate_at(current).value - minimum.value, 0)
                self._is_flat |= min(coef_distance, math.sqrt(decrease)) <= relaxed_tolerance
            if self._is_flat or coef_distance <= min(
                relaxed_tolerance, _MAX_RELAXED_TOLERANCE / 100
            ):
                distance = 0.0
        if self._proximal_penalty or (
            self._needs_gradient and criterion.determinant_gradient is None
        ):
            distance = math.inf
        return Update(_Proposal(criterion, current, (point, minimum)), distance)

    def apply_update(self, state: IterationState, values: _Proposal) -> Floats:
        criterion, problem, evaluation = (
            values.criterion,
            state.iterate.problem,
            state.iterate.evaluation,
        )
        if values.minimum is None:
            self._is_inner_pass_due = False
            self._update_statistic(state, criterion.factorize_determinant(values.current_point))
            factor = Factorization(evaluation.information, criterion.is_not_integrated)
            return criterion.coef + factor.solve_system(evaluation.score)
        point, minimum = values.minimum
        coef, self._update_count = minimum.coef, self._update_count + 1
        if not problem.is_quadratic:
            point, coef = self._accelerate_update(state.iterate, values, point, coef)
        self._parameters = criterion.to_smoothing_parameters(point)
        weights = self._groups.compute_ridge_weights(self._parameters)
        # The linear term is centred here, because the optimizer expects a positive deviance.
        self._penalty = RidgePenalty(weights, coef * (weights == 0), minimum.linear_term)
        # It is valid only locally: with rare events, the determinant curves like an exponential.
        self._damping = np.abs(minimum.linear_term) * evaluation.column_max_abs / problem.link_scale
        change = problem.compute_predictor_change(coef - criterion.coef, evaluation.column_max_abs)
        is_large, self._proximal_penalty = change > _LOCAL_STEP, None
        if is_large and minimum.linear_term.any():
            self._proximal_penalty = RidgePenalty(2 * self._damping, coef)
        if self._needs_gradient:
            self._update_statistic(state, criterion.factorize_determinant(point))
        if is_large and not self._is_restricted and self._update_count >= _INNER_PASS_THRESHOLD:
            self._uses_inner_passes = True
        self._is_inner_pass_due = self._uses_inner_passes
        return coef

    def _update_statistic(self, state: IterationState, determinant_factor: Factorization) -> None:
        likelihood, inverse = state.objective.likelihood, determinant_factor.compute_inverse()
        assert isinstance(likelihood, ScalarLikelihood)
        matrix = likelihood.matrix
        inverse = replace(inverse, root=matrix.uncentre_coefficients(inverse.root))
        self._statistic = DeterminantStatistic(
            matrix,
            likelihood.response_model,
            build_row_variance(matrix, inverse),
            self._uses_observed,
        )

    def _accelerate_update(
        self, iterate: Iterate, proposal: _Proposal, point: Floats, coef: Floats
    ) -> tuple[Floats, Floats]:
        """Accelerate and limit the update: the pass's IRLS weights lag behind the parameters."""
        groups, criterion, current = self._groups, proposal.criterion, proposal.current_point
        evaluation = iterate.evaluation
        precisions = np.abs(evaluation.information.get_diagonal()) / criterion.dispersion
        accelerated = self._accelerator(
            np.append(current, criterion.coef),
            np.append(point, coef),
            np.sqrt(np.append(groups.ranks / 2, precisions)),
        )
        lower, step = np.minimum(point, current) / 2, accelerated[len(point) :] - criterion.coef
        max_step = self._max_step if self._is_concave else min(1, evaluation.boundary_distance / 2)
        change = iterate.problem.compute_predictor_change(step, evaluation.column_max_abs)
        step_size, point = 1 / max(change / max_step, 1), accelerated[: len(point)]
        if not (self._is_concave or self._is_restricted):  # Newton may fail at distant variances.
            lower = np.maximum(lower, current / 10 * (current > 1e-3))
            point = current + step_size * (point - current)
        point = point.clip(lower.clip(MIN_COORDINATE), criterion.max_point)
        coef = criterion.coef + step_size * step
        # At any optimum, a group's penalty is at most about its rank.
        penalty_values = groups.sum_by_group(criterion.compute_ridge_weights(point) * coef**2)
        excess = penalty_values / (100 * criterion.dispersion * groups.ranks)
        return point, coef / np.sqrt(np.append(excess.clip(1), 1))[groups.group_indices]

    def _build_criterion(self, state: IterationState) -> MarginalCriterion:
        groups, profile, model = self._groups, self._context.profile, self._context.response_model
        unpenalized, dropped = state.unpenalized, state.step.factor.is_dropped
        if model.is_quadratic:
            # The residuals of a perfect fit are rounding error, which must not be smoothed.
            min_deviance = profile.weight * (1e-11 * np.abs(profile.response_range).max()) ** 2
            unpenalized = replace(unpenalized, deviance=max(unpenalized.deviance, min_deviance))
        if self._scales is None:
            # For each group, about the parameter that halves its best-determined coefficients.
            weights = np.where(groups.weights, groups.weights, np.inf)
            totals = groups.sum_by_group(np.abs(unpenalized.information.get_diagonal()) / weights)
            self._scales = np.where(groups.is_random, totals / groups.ranks, totals).clip(1e-100)
            if self._is_restricted and groups.is_random.any():
                _require_unspanned_groups(groups, self._parameters, self._scales, state.step.factor)
        unpenalized_count = int(np.sum(~dropped & (groups.group_indices < 0)))
        residual_df = max(profile.nobs - self._is_restricted * unpenalized_count, 1e-3)
        dispersion = self._estimate_dispersion(state, unpenalized, residual_df)
        gradient = state.pass_result.find_statistic(DeterminantGradient)
        information = None if self._uses_observed else unpenalized.expected_information
        max_variance = (_MAX_DIFFERENCE_SD * model.link_scale) ** 2
        return MarginalCriterion(
            groups,
            self._scales,
            model.has_asymptotes * min(dispersion, 1) / max_variance,
            state.iterate.request.coef,
            unpenalized,
            information or unpenalized.information,
            self._context.matrix.contract_vector(gradient.values) if gradient else None,
            self._damping,
            dropped,
            self._is_restricted,
            dispersion,
            residual_df if model.is_quadratic else None,
        )

    def _estimate_dispersion(
        self, state: IterationState, unpenalized: EvaluationResult, residual_df: float
    ) -> float:
        """Return the criterion's maximizer, or Pearson's estimate for a quasi-likelihood."""
        family, profile, coef = (
            self._context.spec.family,
            self._context.profile,
            state.iterate.request.coef,
        )
        if family.fixed_dispersion is not None:
            return family.fixed_dispersion
        weights, nobs = self._groups.compute_ridge_weights(self._parameters), profile.nobs
        deviance = max(unpenalized.deviance + float(coef @ (weights * coef)), 1e-200)

        def compute_deviance_ratio(dispersion: float) -> float:
            """Return E[unit deviance] / dispersion, for a row of the mean weight."""
            row_dispersion = dispersion * nobs / profile.weight
            above, below = (
                family.loglik(LikelihoodSums(row_dispersion * math.exp(step), 0, 1, 1))
                for step in (1e-3, -1e-3)
            )
            return (below - above) / 1e-3

        dispersion = deviance / residual_df
        if (
            abs(compute_deviance_ratio(1e-9) - 1) < 1e-3
        ):  # True of any likelihood with a dispersion.
            for _ in range(0 if self._context.response_model.is_quadratic else 30):
                dispersion = deviance / (
                    residual_df + nobs * (compute_deviance_ratio(dispersion) - 1)
                )
            return dispersion
        variances = state.step.factor.compute_inverse().compute_diagonal()
        effective_df = float(np.sum(variances > 0) - weights @ variances)
        return max(unpenalized.pearson / max(nobs - effective_df, 1e-3), 1e-200)

    def record_convergence(self, state: IterationState, values: _Proposal) -> None:
        """Keep what a mixed model's log-likelihood and covariance need from this pass."""
        groups, criterion, point = self._groups, values.criterion, values.current_point
        if not groups.is_random.any():
            return
        factor, self._dispersion = criterion.factorize_determinant(point), criterion.dispersion
        # At a variance of zero the point is clipped, so its weights are not the parameters'.
        point_weights = criterion.compute_ridge_weights(point)
        log_penalty = float(np.log(point_weights[point_weights > 0]).sum())
        self._log_determinants = factor.compute_log_determinant() - log_penalty
        if criterion.determinant_gradient is None or self._statistic is None:
            return
        self._log_determinants += float(criterion.determinant_gradient @ state.step.change)
        inverse, weights = factor.compute_inverse(), groups.compute_ridge_weights(self._parameters)
        free_groups = np.flatnonzero(groups.is_random & (point > 10 * MIN_COORDINATE))
        hessian = np.diag(groups.sum_by_group(weights * inverse.compute_diagonal()))
        hessian -= groups.compute_cross_traces(weights, inverse)
        self._optimum = LaplaceOptimum(
            groups,
            weights,
            criterion.coef,
            criterion.dispersion,
            state.step.factor,
            factor.information.get_diagonal(),
            self._statistic,
            criterion.determinant_gradient,
            free_groups.tolist(),
            hessian[np.ix_(free_groups, free_groups)],
        )

    def finalize_solution(self, solution: ModelSolution) -> ModelSolution:
        design, coefficient_df = self._context.design, solution.coefficient_df
        assert coefficient_df is not None
        del self._accelerator  # Its history holds several copies of the coefficients.
        edf = {
            label: float(coefficient_df[indices].sum())
            for term in design.terms
            for label, indices, _ in design.iterate_penalty_blocks(term)
            if not design.is_random(term)
        }
        parameters = dict(zip(self._groups.labels, self._parameters.tolist(), strict=True))
        hyperparameters = replace(
            solution.hyperparameters, smoothing_parameters=parameters, edf=edf
        )
        solution = replace(solution, hyperparameters=hyperparameters)
        return self._add_variance_components(solution) if self._groups.is_random.any() else solution

    def _add_variance_components(self, solution: ModelSolution) -> ModelSolution:
        groups, profile, parameters = self._groups, self._context.profile, self._parameters
        coef, coefficient_df = solution.main.coef, solution.coefficient_df
        assert self._scales is not None and coefficient_df is not None
        deviance = solution.deviance + float(
            coef @ (groups.compute_ridge_weights(parameters) * coef)
        )
        fixed_count = float(np.sum((coefficient_df > 0) & (groups.weights == 0)))
        nobs = profile.nobs - self._is_restricted * fixed_count
        variances = self._dispersion / parameters
        if self._is_restricted:
            # Both forms agree at the optimum, but the second also holds if the residuals vanish.
            variances, group_df = deviance / nobs / parameters, groups.sum_by_group(coefficient_df)
            variances = np.where(group_df > 0.5, groups.sum_by_group(coef**2) / group_df, variances)
        deviations = np.sqrt(variances) * (self._scales / parameters > 10 * MIN_COORDINATE)
        random_sd = {
            groups.labels[i]: float(deviations[i]) for i in np.flatnonzero(groups.is_random)
        }
        sums = LikelihoodSums(deviance, profile.loglik_constant, profile.weight, nobs)
        return replace(
            solution,
            hyperparameters=replace(solution.hyperparameters, random_sd=random_sd),
            loglik=solution.spec.family.loglik(sums) - self._log_determinants / 2,
        )

    def correct_covariance(self, solution: ModelSolution) -> PassGenerator[ModelSolution]:
        """Use the Hessian of the whole Laplace likelihood, where that is positive definite."""
        main, optimum = solution.main, self._optimum
        if optimum is None or main.on_boundary:
            return solution
        if (information := (yield from compute_laplace_information(optimum))) is None:
            return solution
        covariance = Factorization(
            information, optimum.observed_factor.is_dropped
        ).compute_inverse()
        return replace(solution, main=replace(main, covariance=covariance))


def _is_concave(model: ResponseModel, response_range: Floats) -> bool:
    """A row's observed information is linear in its response, so the extreme responses decide."""
    if model.boundaries:
        return False
    y, eta = np.meshgrid(response_range, model.eta + model.link_scale * np.linspace(-6, 6, 25))
    terms = model.family.row_terms(model.link, y.ravel(), eta.ravel())
    return bool((terms.observed >= -1e-9 * model.weight).all())


def _require_identified_groups(context: FitContext) -> None:
    for term in filter(context.design.is_random, context.design.terms):
        group_count = term.size - 1  # The last level stands for unseen groups.
        if group_count < 2:
            raise DataError(
                f"{term.label} has one value on all the fitted rows, and a variance needs at least "
                f"two groups. Remove (1 | {term.label})."
            )
        if group_count >= context.profile.nobs and context.spec.family.fixed_dispersion is None:
            raise DataError(
                f"Each row is a group of its own in {term.label}, so the groups' variance cannot "
                f"be separated from the dispersion. Remove (1 | {term.label})."
            )


def _require_unspanned_groups(
    groups: PenaltyGroups, parameters: Floats, scales: Floats, factor: Factorization
) -> None:
    """REML is flat in the variance of groups that the fixed terms span."""
    variances = factor.compute_inverse().compute_diagonal()
    shrinkage = groups.sum_by_group(groups.compute_ridge_weights(parameters) * variances)
    is_spanned = groups.is_random & (shrinkage > (1 - 1e-8) * groups.ranks)
    for label in np.array(groups.labels)[is_spanned & (scales > parameters / 100)]:
        raise DataError(
            f"The fixed terms already give each group of {label} a mean of its own, so their "
            f"variance cannot be estimated. Remove those terms or (1 | {label})."
        )

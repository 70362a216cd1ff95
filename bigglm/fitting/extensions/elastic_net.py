"""The elastic net with glmnet's objective: a single alpha, a path, or cross-validation.

About ten alphas of a path, the anchors, are solved by Newton's method. The other alphas and all
folds reuse an anchor's information, so that their passes need only the score.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.design.factors import WEIGHT
from bigglm.design.matrix import DesignMatrix, ProductAccumulator
from bigglm.errors import ConvergenceError, DataError
from bigglm.fitting.context import FitContext
from bigglm.fitting.extensions.coefficient_options import (
    build_box_constraint,
    build_penalty_factors,
)
from bigglm.fitting.extensions.symmetric_multinomial import Parameterization
from bigglm.fitting.objective import Objective, Start, forward_requests
from bigglm.fitting.pass_generators import PassGenerator, combine_generators, run_batches
from bigglm.fitting.passes import Accumulator, PassRequest, PassResult
from bigglm.fitting.solution import Hyperparameters, PenaltyPath
from bigglm.fitting.tiles import Tile
from bigglm.linalg.basis import Basis
from bigglm.optimize.constrained_step import ConstrainedStepSolver
from bigglm.optimize.penalties import L1Penalty, RidgePenalty
from bigglm.optimize.quasi_newton import run_quasi_newton
from bigglm.optimize.requests import EvaluationRequest, EvaluationResult, ScoreResult, Solution
from bigglm.spec.penalties import ElasticNet

_ANCHOR_COUNT = 10
# The number of values that the sums of one pass may hold.
_MAX_PASS_VALUE_COUNT = 8_000_000
# The tolerance of a fold's fit in standard errors, before a last step that is not evaluated.
_FOLD_TOLERANCE = 0.02
# The same for the path on all rows, as a multiple of `Control.tolerance`.
_PATH_TOLERANCE_MULTIPLE = 20


@dataclass(frozen=True)
class _ColumnMoments:
    """Makes a pass sum X'w and X' diag(w) X for the prior weights w."""

    matrix: DesignMatrix

    def create_accumulator(self, request: PassRequest) -> Accumulator:
        return _MomentAccumulator(self.matrix)

    def extract_moments(self, result: PassResult) -> Floats:
        """Return the total weight, then each column's weighted sum, then its sum of squares."""
        matrix, basis, products = (
            self.matrix,
            self.matrix.original_basis,
            result.products["moments"],
        )
        squares = matrix.extract_information(products, basis).get_diagonal()
        return np.concatenate([[products.score[0]], matrix.extract_score(products, basis), squares])


class _MomentAccumulator:
    def __init__(self, matrix: DesignMatrix) -> None:
        self._accumulator = ProductAccumulator(matrix, matrix.original_basis)
        self.result = PassResult(products={"moments": self._accumulator.products})

    def add_tile(self, tile: Tile) -> None:
        weight = tile.apply_weights(np.ones(len(tile.y)))
        self._accumulator.add_rows(tile.pointers, tile.start, weight.copy(), weight)


@dataclass(frozen=True)
class _TrainingSet:
    """The rows in `folds` (None for all), with their penalty weights at an alpha of one."""

    folds: frozenset[int] | None
    total_weight: float
    ridge_weights: Floats
    l1_weights: Floats


class _PenalizedFit(NamedTuple):
    coef: Floats
    unpenalized_deviance: float


class _Anchor(NamedTuple):
    """The unpenalized evaluations at `coef`: of all rows, and of all but each fold."""

    coef: Floats
    total: EvaluationResult
    complements: Sequence[EvaluationResult]


class ChosenPenalty(NamedTuple):
    """The final fit's objective. `parameterization` is None if it has the model's coefficients."""

    objective: Objective
    start: Start
    hyperparameters: Hyperparameters
    parameterization: Parameterization | None


class ElasticNetFitter:
    """Standardizes the penalty, solves its path, and chooses alpha by cross-validation."""

    def __init__(self, context: FitContext, penalty: ElasticNet, start: Start) -> None:
        self._context, self._penalty, self._start = context, penalty, start
        factors = build_penalty_factors(context, penalty.factors)
        self._model_bounds = build_box_constraint(context)
        parameterization = Parameterization.create(context.likelihood, factors, self._model_bounds)
        self._parameterization, self._likelihood = parameterization, parameterization.likelihood
        self._bounds = parameterization.extend_bounds(self._model_bounds)
        self._factors = parameterization.extend_by_mean(factors)
        self._constants = list(map(parameterization.pad_values, start.constant_candidates))
        self._ridge_scale = parameterization.pad_values(parameterization.ridge_scale, 1.0)
        self._size = len(self._factors)
        self._folds = range(penalty.folds if penalty.alpha == "cv" else 1)

    def choose_penalty(self) -> PassGenerator[ChosenPenalty]:
        """Standardize the columns, solve the path if there is one, and choose alpha."""
        parameterization, start, path = self._parameterization, self._start, None
        has_bounds, is_extended = (
            bool(self._context.spec.arguments.bounds),
            len(parameterization.columns) > 0,
        )
        all_rows, *training_sets = yield from self._build_training_sets()
        if isinstance(alpha := self._penalty.alpha, str):
            path, coefs = yield from self._solve_path(all_rows, training_sets)
            index = self._choose_alpha_index(path)
            alpha, start = float(path.alphas[index]), Start([coefs[index]], is_near_optimum=True)
        elif is_extended:
            start = Start(
                list(map(parameterization.pad_values, start.candidates)), start.max_deviance
            )
        hyperparameters = Hyperparameters(alpha=alpha, path=path)
        if is_extended and not alpha:
            # Without a penalty, nothing identifies the first class's coefficients.
            constraints = (self._model_bounds,) if has_bounds else ()
            objective = Objective(self._context.likelihood, constraints=constraints)
            start = Start(list(map(parameterization.to_model, start.candidates)))
            return ChosenPenalty(objective, start, hyperparameters, None)
        objective = self._build_objective(all_rows, alpha)
        if not has_bounds and not (alpha * all_rows.l1_weights).any():
            objective = replace(objective, nonsmooth_penalties=(), constraints=())
        return ChosenPenalty(
            objective, start, hyperparameters, parameterization if is_extended else None
        )

    def _build_objective(self, rows: _TrainingSet, alpha: float) -> Objective:
        return Objective(
            self._likelihood,
            (RidgePenalty(alpha * rows.ridge_weights),),
            (L1Penalty(alpha * rows.l1_weights),),
            (self._bounds,),
            folds=rows.folds,
        )

    def _build_training_sets(self) -> PassGenerator[list[_TrainingSet]]:
        """Return all rows, and then for cross-validation the complement of each fold."""
        matrix = self._context.matrix
        if len(self._folds) == 1 and not self._penalty.standardize:
            weight = self._context.profile.totals[WEIGHT]
            return [self._build_training_set(None, np.append(weight, np.zeros(2 * matrix.size)))]
        moments, request = (
            _ColumnMoments(matrix),
            EvaluationRequest(np.zeros(0), matrix.original_basis),
        )
        results = yield [PassRequest(moments, request, frozenset({fold})) for fold in self._folds]
        by_fold = list(map(moments.extract_moments, results))
        if not all(fold_moments[0] for fold_moments in by_fold):
            raise DataError(f"One of the {len(self._folds)} folds has no rows. Use fewer folds.")
        total = np.sum(by_fold, axis=0)
        complements = [
            self._build_training_set(frozenset(self._folds) - {fold}, total - by_fold[fold])
            for fold in (self._folds if len(by_fold) > 1 else ())
        ]
        return [self._build_training_set(None, total), *complements]

    def _build_training_set(self, folds: frozenset[int] | None, moments: Floats) -> _TrainingSet:
        weight, (means, mean_squares) = moments[0], np.split(moments[1:] / moments[0], 2)
        deviations = np.ones(self._size)
        if self._penalty.standardize:
            # The penalty on a constant column only has to keep its coefficient at zero.
            variances = mean_squares - means**2
            variances = np.where(variances > 1e-9 * mean_squares, variances, 1)
            deviations = np.sqrt(variances)[self._parameterization.column_indices]
        scale, l1_ratio = weight * self._factors, self._penalty.l1_ratio
        ridge_weights = scale * (1 - l1_ratio) * deviations**2 * self._ridge_scale
        return _TrainingSet(folds, weight, ridge_weights, scale * l1_ratio * deviations)

    def _solve_path(
        self, all_rows: _TrainingSet, training_sets: Sequence[_TrainingSet]
    ) -> PassGenerator[tuple[PenaltyPath, list[Floats]]]:
        """Return the path, and the optimizer's own coefficients at each alpha."""
        is_free = self._factors == 0
        free_solution = yield from self._context.minimize_objective(
            Objective(self._likelihood, column_mask=is_free),
            Start([coef * is_free for coef in self._constants]),
            "deviance",
        )
        origin = _require_convergence(free_solution).coef
        request = EvaluationRequest(origin, Basis.create_original(self._size))
        evaluation = yield from Objective(self._likelihood).evaluate(request)
        assert isinstance(evaluation, EvaluationResult)
        alphas = self._choose_alphas(evaluation.score, all_rows)
        anchors = yield from self._solve_anchors(all_rows, alphas, origin, evaluation)
        generators = [
            self._solve_alpha(
                all_rows, training_sets, alpha, anchors[min(anchors, key=lambda a: abs(a - index))]
            )
            for index, alpha in enumerate(alphas)
        ]
        batch_size = _MAX_PASS_VALUE_COUNT // (2 * (len(self._folds) + 1) * self._size + 1)
        fits, fold_deviances = zip(*(yield from run_batches(generators, batch_size)), strict=True)
        means = std_errors = np.full(len(alphas), np.nan)
        if training_sets:
            total_weight = all_rows.total_weight
            fractions = np.array([1 - rows.total_weight / total_weight for rows in training_sets])
            losses = np.array(fold_deviances) / (fractions * total_weight)
            means = losses @ fractions
            std_errors = np.sqrt((losses - means[:, None]) ** 2 @ fractions / (len(fractions) - 1))
        coefs = [fit.coef for fit in fits]
        model_coefs = self._parameterization.to_model(np.transpose(coefs))
        raw_coefs = (self._context.predictors_design.uncentring_matrix @ model_coefs).T
        deviances = np.array([fit.unpenalized_deviance for fit in fits])
        return PenaltyPath(alphas, raw_coefs, deviances, means, std_errors), coefs

    def _choose_alphas(self, score: Floats, rows: _TrainingSet) -> Floats:
        """Space the alphas geometrically, down from the smallest at which all slopes are zero."""
        if not isinstance(self._penalty.alphas, int):
            return np.array(self._penalty.alphas)
        # As in glmnet, ridge regression starts where an l1_ratio of 0.001 would.
        l1_ratio, weights = self._penalty.l1_ratio, rows.l1_weights
        if not l1_ratio:
            ridge_weights = rows.ridge_weights / self._ridge_scale
            weights = np.sqrt(ridge_weights * rows.total_weight * self._factors)
        thresholds = np.abs(score[weights > 0]) / weights[weights > 0]
        thresholds *= min(l1_ratio / 1e-3, 1) if l1_ratio else 1e3
        max_alpha = float(thresholds.max(initial=0)) * (1 + 1e-9) or 1.0
        is_overdetermined = self._context.profile.nobs > self._context.predictors_design.size
        min_ratio = 1e-4 if is_overdetermined else 1e-2
        return np.geomspace(max_alpha, max_alpha * min_ratio, self._penalty.alphas)

    def _choose_alpha_index(self, path: PenaltyPath) -> int:
        if self._penalty.alpha != "cv":
            return len(path.alphas) - 1
        best = int(np.nan_to_num(path.cv_deviance, nan=np.inf).argmin())
        if not np.isfinite(path.cv_deviance[best : best + 2]).all():
            raise DataError(
                f"Under the {self._context.spec.link} link some held-out rows get a mean outside "
                "its range, so the alphas cannot be compared. Use a link such as log or logit."
            )
        margin = path.cv_std_error[best] * (self._penalty.rule == "1se")
        return int(np.argmax(path.cv_deviance <= path.cv_deviance[best] + margin))

    def _solve_anchors(
        self, rows: _TrainingSet, alphas: Floats, origin: Floats, evaluation: EvaluationResult
    ) -> PassGenerator[dict[int, _Anchor]]:
        """Return the anchors by their index in `alphas`. `evaluation` is at `origin`."""
        stride = max(len(alphas) // _ANCHOR_COUNT, 1)
        indices = sorted({*range(0, len(alphas), stride), len(alphas) - 1})
        objectives = [self._build_objective(rows, alphas[index]) for index in indices]
        solvers = [
            self._solve_by_newton(
                objective,
                [_minimize_quadratic(objective, evaluation, origin), origin],
                evaluation.deviance,
            )
            for objective in objectives
        ]
        value_count = 3 * len(self._context.predictors_design.maps) * self._size
        value_count *= len(evaluation.information.dense_indices)
        fits = yield from run_batches(solvers, _MAX_PASS_VALUE_COUNT // max(value_count, 1))
        anchors = yield from run_batches(
            [self._evaluate_anchor(fit.coef) for fit in fits],
            _MAX_PASS_VALUE_COUNT // max(value_count * len(self._folds), 1),
        )
        return dict(zip(indices, anchors, strict=True))

    def _evaluate_anchor(self, coef: Floats) -> PassGenerator[_Anchor]:
        by_fold = yield from self._evaluate_folds(coef, self._folds, is_score_only=False)
        total = functools.reduce(_add_evaluations, by_fold)
        return _Anchor(coef, total, [_add_evaluations(total, part, -1) for part in by_fold])

    def _evaluate_folds(
        self, coef: Floats, folds: Sequence[int], is_score_only: bool = True
    ) -> PassGenerator[list[Any]]:
        request = EvaluationRequest(
            coef, Basis.create_original(self._size), is_score_only=is_score_only
        )
        objectives = (Objective(self._likelihood, folds=frozenset({fold})) for fold in folds)
        return combine_generators([objective.evaluate(request) for objective in objectives])

    def _solve_alpha(
        self,
        all_rows: _TrainingSet,
        training_sets: Sequence[_TrainingSet],
        alpha: float,
        anchor: _Anchor,
    ) -> PassGenerator[list[Any]]:
        """Return the fit to all rows and each fold's held-out deviance, from shared passes."""
        objective = self._build_objective(all_rows, alpha)
        tolerance = _PATH_TOLERANCE_MULTIPLE * self._context.control.tolerance
        fitting = self._solve_from_quadratic(objective, anchor.total, anchor.coef, tolerance)
        return combine_generators(
            [fitting, self._cross_validate(objective, training_sets, alpha, anchor)]
        )

    def _solve_by_newton(
        self, objective: Objective, candidates: list[Floats], max_deviance: float = math.inf
    ) -> PassGenerator[_PenalizedFit]:
        start = Start([*candidates, *self._constants], max_deviance * (1 + 1e-9))
        solution = yield from self._context.minimize_objective(objective, start, "coefficients")
        coef = _require_convergence(solution).coef
        return _PenalizedFit(coef, solution.deviance - objective.compute_quadratic_penalty(coef))

    def _solve_from_quadratic(
        self, objective: Objective, evaluation: EvaluationResult, coef: Floats, tolerance: float
    ) -> PassGenerator[_PenalizedFit]:
        """Iterate with the fixed information of `evaluation`, an unpenalized one at `coef`."""
        solver, is_frozen = _get_step_solver(objective), np.zeros(self._size, bool)
        information = evaluation.information.add_diagonal(np.asarray(objective.sum_ridge_weights()))
        dispersion = self._context.spec.family.fixed_dispersion
        dispersion = dispersion or evaluation.deviance / self._context.profile.nobs
        optimizer = run_quasi_newton(
            _minimize_quadratic(objective, evaluation, coef),
            lambda coef, score: solver.compute_step(information, score, coef, is_frozen),
            lambda state: state.decrement <= tolerance**2 * dispersion,
        )
        state = yield from forward_requests(optimizer, objective.evaluate)
        # Information that is far too small can move the coefficients anywhere.
        initial_value = _compute_objective_value(objective, coef, evaluation.deviance)
        if state is None or state.deviance + solver.compute_value(state.coef) > initial_value * (
            1 + 1e-9
        ):
            return (yield from self._solve_by_newton(objective, [coef]))
        if not state.is_converged:
            return (yield from self._solve_by_newton(objective, [state.coef]))
        coef = solver.project_to_bounds(state.coef + state.step)
        l1_decrease = solver.compute_value(state.coef) - solver.compute_value(coef)
        deviance = state.deviance - state.decrement + l1_decrease
        return _PenalizedFit(coef, deviance - objective.compute_quadratic_penalty(coef))

    def _cross_validate(
        self,
        objective: Objective,
        training_sets: Sequence[_TrainingSet],
        alpha: float,
        anchor: _Anchor,
    ) -> PassGenerator[list[float]]:
        """Return each fold's deviance under the fit to the other folds."""
        if not training_sets:
            return []
        coef = _minimize_quadratic(objective, anchor.total, anchor.coef)
        by_fold = yield from self._evaluate_folds(coef, self._folds)
        # That approximation may be far off, or put some mean out of its range.
        value = _compute_objective_value(objective, coef, sum(map(_get_deviance, by_fold)))
        anchor_deviance = anchor.total.deviance * (1 + 1e-9)
        if not value <= _compute_objective_value(objective, anchor.coef, anchor_deviance):
            coef, by_fold = anchor.coef, (yield from self._evaluate_folds(anchor.coef, self._folds))
        score = np.sum([result.score for result in by_fold], axis=0)
        deviance = sum(result.deviance for result in by_fold)
        # With few rows the likelihood is further from quadratic, and passes are cheap.
        tolerance = min(_FOLD_TOLERANCE, 1e-6 * self._context.profile.nobs)

        def validate_fold(fold: int) -> PassGenerator[float]:
            evaluation = replace(
                anchor.complements[fold],
                deviance=deviance - by_fold[fold].deviance,
                score=score - by_fold[fold].score,
            )
            fold_objective = self._build_objective(training_sets[fold], alpha)
            fit = yield from self._solve_from_quadratic(fold_objective, evaluation, coef, tolerance)
            (response,) = yield from self._evaluate_folds(fit.coef, [fold])
            return _get_deviance(response)

        return (yield from combine_generators(list(map(validate_fold, self._folds))))


def _get_step_solver(objective: Objective) -> ConstrainedStepSolver:
    assert objective.step_solver is not None
    return objective.step_solver


def _get_deviance(response: object) -> float:
    return response.deviance if isinstance(response, ScoreResult) else math.inf


def _compute_objective_value(objective: Objective, coef: Floats, deviance: float) -> float:
    l1_penalty = _get_step_solver(objective).compute_value(coef)
    return deviance + (objective.compute_quadratic_penalty(coef) + l1_penalty)


def _minimize_quadratic(objective: Objective, evaluation: EvaluationResult, coef: Floats) -> Floats:
    """Minimize `objective` with its deviance replaced by the quadratic `evaluation` at `coef`."""
    solver, ridge_weights = _get_step_solver(objective), np.asarray(objective.sum_ridge_weights())
    coef = solver.project_to_bounds(coef)
    information = evaluation.information.add_diagonal(ridge_weights)
    score = evaluation.score - ridge_weights * coef
    return coef + solver.compute_step(information, score, coef, np.zeros(len(coef), bool))[0]


def _add_evaluations(
    first: EvaluationResult, second: EvaluationResult, sign: float = 1
) -> EvaluationResult:
    return replace(
        first,
        deviance=first.deviance + sign * second.deviance,
        score=first.score + sign * second.score,
        information=first.information + second.information.multiply_scalar(sign),
    )


def _require_convergence(solution: Solution) -> Solution:
    if solution.failure:
        raise ConvergenceError(
            f"A fit on the penalty's path did not converge: {solution.failure}. "
            "Increase Control(max_iterations=), or pass larger alphas."
        )
    return solution

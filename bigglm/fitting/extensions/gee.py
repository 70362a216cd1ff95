"""Generalized estimating equations (Liang and Zeger, 1986), over buckets of whole clusters."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigglm.core.arrays import Floats
from bigglm.core.serialization import Record
from bigglm.design.blocks import Block
from bigglm.design.data_profile import DataProfile
from bigglm.design.group_sums import GroupSummer, number_runs
from bigglm.design.key_partitioning import KeyPartitioning, choose_bucket_count
from bigglm.design.matrix import ColumnPointers, ProductAccumulator
from bigglm.errors import DataError
from bigglm.families.base import RowTerms
from bigglm.fitting.context import FitContext
from bigglm.fitting.extensions.robust_covariance import BucketedClusterPass, build_meat
from bigglm.fitting.extensions.working_correlation import (
    Autoregressive,
    ClusterRows,
    Exchangeable,
    WorkingCorrelation,
)
from bigglm.fitting.hyperparameters import (
    HyperparameterEstimator,
    IterationState,
    Update,
    solve_model,
)
from bigglm.fitting.objective import Objective, Start
from bigglm.fitting.passes import Accumulator, PassRequest, PassResult
from bigglm.fitting.scalar_likelihood import ScalarLikelihood
from bigglm.fitting.solution import ModelSolution
from bigglm.fitting.tiles import Tile
from bigglm.linalg.information import ALIASING_TOLERANCE
from bigglm.optimize.anderson import AndersonAccelerator
from bigglm.optimize.requests import (
    DomainViolation,
    EvaluationRequest,
    EvaluationResponse,
    EvaluationResult,
    Problem,
)


@dataclass
class GeeSums(Record):
    """The sum of the IRLS weights, the information's cluster part, and the correlation's sums."""

    total_weight: float
    information: Floats
    correlation_sums: Any

    def __add__(self, other: GeeSums) -> GeeSums:
        return GeeSums(
            self.total_weight + other.total_weight,
            self.information + other.information,
            self.correlation_sums + other.correlation_sums,
        )


@dataclass(frozen=True)
class _EstimatingEquations:
    """The `LikelihoodModel` whose score is X'W^½ R⁻¹ r, for the Pearson residuals r."""

    likelihood: ScalarLikelihood
    correlation: WorkingCorrelation
    group_summer: GroupSummer

    def describe_problem(self, profile: DataProfile) -> Problem:
        return replace(
            self.likelihood.describe_problem(profile),
            is_quadratic=False,
            estimates_dispersion=True,
            allows_boundary_optimum=False,
            allows_basis_change=False,
            has_merit_function=False,
        )

    def create_accumulator(self, request: PassRequest) -> Accumulator:
        return _GeeAccumulator(self, request.evaluation)

    def build_response(self, request: EvaluationRequest, result: PassResult) -> EvaluationResponse:
        matrix, basis, products = self.likelihood.matrix, request.basis, result.products["observed"]
        sums = result.get_statistic(GeeSums)
        if not math.isfinite(
            result.deviance + result.pearson + sums.total_weight + products.score.sum()
        ):
            return DomainViolation(1.0)
        information = matrix.extract_information(products, basis)
        core = information.core + sums.information
        residual_floor = ALIASING_TOLERANCE**2 * np.diag(core)
        information = replace(information, core=core, residual_floor=residual_floor)
        return EvaluationResult(
            result.deviance,
            result.pearson,
            matrix.extract_score(products, basis),
            information,
            matrix.extract_column_max_abs(products, basis),
            sums.total_weight,
            expected_information=information,
        )

    def standardize_rows(self, block: Block, expanded_coef: Floats) -> tuple[RowTerms, ClusterRows]:
        """Return the rows' terms and Pearson residuals, which are NaN for a mean out of range."""
        model = self.likelihood.response_model
        tile = Tile(
            block, ColumnPointers.from_columns(block.columns), 0, block.y.astype(np.float64)
        )
        eta = tile.compute_eta(self.likelihood.matrix, expanded_coef)
        for boundary in model.boundaries:
            eta[boundary.side * (eta - boundary.eta) <= 0] = np.nan
        terms = model.family.row_terms(model.link, tile.y, eta)
        root_weights = np.sqrt(tile.apply_weights(terms.expected)) + 0 * eta
        residuals = tile.apply_weights(terms.score) / np.where(
            root_weights == 0, np.inf, root_weights
        )
        return terms, ClusterRows(block, number_runs(block.keys[0]), root_weights, residuals)

    def compute_row_scores(self, rows: ClusterRows) -> Floats:
        return rows.root_weights * self.correlation.solve_residuals(rows)


class _GeeAccumulator:
    def __init__(self, equations: _EstimatingEquations, request: EvaluationRequest) -> None:
        matrix, size = equations.likelihood.matrix, len(equations.group_summer.dense_indices)
        self._equations, self._expanded_coef = equations, matrix.expand_coefficients(request.coef)
        self._products = ProductAccumulator(matrix, request.basis)
        self.result = PassResult(products={"observed": self._products.products})
        self._sums = GeeSums(0.0, np.zeros((size, size)), equations.correlation.create_sums())
        self.result.add_statistic(self._sums)

    def add_tile(self, tile: Tile) -> None:
        """Add the whole block with its first tile, since a cluster may span several tiles."""
        if tile.start:
            return
        block, equations, sums = tile.block, self._equations, self._sums
        terms, rows = equations.standardize_rows(block, self._expanded_coef)
        deviance = terms.deviance.sum() if block.weight is None else terms.deviance @ block.weight
        self.result.deviance += float(deviance)
        self.result.pearson += float(rows.residuals @ rows.residuals)
        sums.total_weight += float(rows.root_weights @ rows.root_weights)
        weights = equations.correlation.accumulate_sums(
            rows, equations.group_summer, sums.correlation_sums, sums.information
        )
        self._products.add_rows(tile.pointers, 0, weights, equations.compute_row_scores(rows))


@dataclass(frozen=True)
class _GeeScores:
    equations: _EstimatingEquations
    expanded_coef: Floats

    def __call__(self, block: Block) -> list[Floats]:
        _, rows = self.equations.standardize_rows(block, self.expanded_coef)
        return [self.equations.compute_row_scores(rows)]


class _CorrelationEstimator(HyperparameterEstimator[WorkingCorrelation]):
    def __init__(self, equations: _EstimatingEquations, nobs: float) -> None:
        self.equations, self._nobs, self._accelerator = equations, nobs, AndersonAccelerator(1.0)

    def extend_objective(self, objective: Objective) -> Objective:
        return replace(objective, likelihood=self.equations)

    def propose_update(self, state: IterationState) -> Update[WorkingCorrelation]:
        current = self.equations.correlation
        sums = state.pass_result.get_statistic(GeeSums).correlation_sums
        proposed = current.estimate_update(sums, self._estimate_dispersion(state))
        if not proposed.is_close_to(current):
            return Update(proposed, math.inf)
        # Fisher scoring converges only linearly here, so the last step itself must be negligible.
        is_negligible = state.step.predictor_change < 1e-12
        return Update(
            proposed, 0.0 if is_negligible else state.iterate.compute_distance(state.step)
        )

    def apply_update(self, state: IterationState, values: WorkingCorrelation) -> Floats | None:
        coef = None
        if self.equations.correlation.is_initialized:
            values, coef = self._accelerate_update(state, values)
        self.equations = replace(self.equations, correlation=values)
        return coef

    def _estimate_dispersion(self, state: IterationState) -> float:
        return max(state.iterate.evaluation.pearson / self._nobs, 1e-300)

    def _accelerate_update(
        self, state: IterationState, proposed: WorkingCorrelation
    ) -> tuple[WorkingCorrelation, Floats]:
        """Apply Anderson acceleration jointly to the correlation and the scaled coefficients."""
        evaluation, dispersion = state.iterate.evaluation, self._estimate_dispersion(state)
        link_scale = state.iterate.problem.link_scale
        if self.equations.likelihood.response_model.is_quadratic:
            link_scale = 10 * math.sqrt(dispersion)
        scales = evaluation.column_max_abs.clip(1e-100) / link_scale
        precisions = np.sqrt(np.abs(evaluation.information.get_diagonal()) / dispersion) / scales
        accelerated = self._accelerator(
            np.append(self.equations.correlation.parameter, state.iterate.request.coef * scales),
            np.append(proposed.parameter, state.next_coef * scales),
            np.append(math.sqrt(self._nobs), precisions),
        )
        # Near a limit of the correlation the iteration is far from linear, so keep a margin.
        parameter = proposed.parameter
        margins = (
            float(parameter + 2 * (accelerated[0] - parameter)),
            float(2 * parameter - accelerated[0]),
        )
        if all(proposed.move_to(margin).parameter == margin for margin in margins):
            proposed = proposed.move_to(float(accelerated[0]))
        return proposed, accelerated[1:] / scales


def solve_estimating_equations(context: FitContext, independent: ModelSolution) -> ModelSolution:
    """Continue from `independent`, the fit that treats all rows as independent."""
    main, matrix, runner = independent.main, context.matrix, context.runner
    if main.unbounded or main.on_boundary:
        raise DataError(
            "Some rows are fitted perfectly, as in a level with no events, so their residuals "
            f"cannot estimate correlation={context.spec.arguments.correlation!r}. Pool such "
            "levels, or use correlation='independence'."
        )
    time = context.frame_builder.spec.time
    group_summer = GroupSummer.from_predictors(
        context.predictors_design, matrix.original_basis, np.empty((matrix.size, 0))
    )
    equations = _EstimatingEquations(
        ScalarLikelihood(matrix, context.response_model),
        Exchangeable() if time is None else Autoregressive(time.text),
        group_summer,
    )
    estimator = _CorrelationEstimator(equations, context.profile.nobs)
    start = Start([main.coef - main.resolve_aliasing()[0].compute_component(main.coef)])
    bucket_count = choose_bucket_count(context.profile.row_count, context.pilot)
    with runner.shuffle_rows(KeyPartitioning(runner.stages, bucket_count)):
        main = runner.run_passes(solve_model(context, Objective(equations), [estimator], start))
        solution = replace(independent, main=main, deviance=main.deviance)
        if main.failure:
            return solution
        scores = _GeeScores(estimator.equations, matrix.expand_coefficients(main.coef))
        products = runner.scan.reduce(BucketedClusterPass(group_summer, scores), "clusters")
    correlation = estimator.equations.correlation.value
    return replace(
        solution,
        meat=build_meat(context.spec, group_summer, [products], 1.0),
        hyperparameters=replace(solution.hyperparameters, working_correlation=correlation),
    )

"""Fit a model: open the data, fit the transforms, profile, solve, and build the result."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bigglm.core.column_types import Types
from bigglm.core.control import Control
from bigglm.design.blocks import BlockEncoder
from bigglm.design.data_profile import ProfilingPass
from bigglm.design.model_frame import ModelFrameBuilder
from bigglm.design.transform_fitting import fit_response_levels, fit_transforms, has_levels
from bigglm.errors import ConvergenceError, FormulaError, format_suggestion
from bigglm.execution.dataset import Dataset
from bigglm.execution.scan import Scan, open_scan
from bigglm.families.base import LikelihoodSums
from bigglm.fitting.context import FitContext, PassRunner
from bigglm.fitting.extensions.grouped_passes import reserve_group_memory
from bigglm.fitting.extensions.registry import solve_extended_model
from bigglm.fitting.extensions.robust_covariance import compute_robust_meat
from bigglm.fitting.initialization import compute_cold_starts
from bigglm.fitting.objective import Objective, Start
from bigglm.fitting.pass_generators import combine_generators
from bigglm.fitting.provenance import Provenance, Secrets, describe_inputs
from bigglm.fitting.result import Coefficients, FitResult, FitStatistics
from bigglm.fitting.solution import ModelSolution
from bigglm.fitting.speculative_start import WarmStart, resume_from_warm_start, run_partial_scan
from bigglm.fitting.tiles import HIGH_DIMENSIONAL_COLUMNS
from bigglm.formula.evaluation import find_stateful_calls
from bigglm.formula.idioms import NAMED_CONSTANTS
from bigglm.formula.nodes import get_column_names
from bigglm.formula.parser import parse_formula
from bigglm.formula.time_units import validate_time_units
from bigglm.spec.model_spec import ModelSpec, build_spec

_logger = logging.getLogger(__name__)

# The expected number of passes after the first, which decides whether caching rows pays.
_TYPICAL_REREAD_COUNT, _EXTENDED_REREAD_COUNT = 3, 10


def fit_model(spec: ModelSpec, data: Dataset, client: Any, control: Control) -> FitResult:
    """Open the data, fit the transforms, and fit the model to all rows."""
    spec = _bind_data_columns(spec, data)
    for message in spec.formula.discarded_arithmetic:
        raise FormulaError(message)
    transform_pass_count = 2 * bool(find_stateful_calls(*spec.expressions))
    with open_model_scan(spec, data, client, control, transform_pass_count) as scan:
        _validate_against_types(spec, scan.types)
        transform_states = fit_transforms(scan, spec)
        response_levels = fit_response_levels(scan, spec, transform_states)
        frame_builder = ModelFrameBuilder(spec, transform_states, response_levels)
        warm_start = run_partial_scan(scan, frame_builder, control)
        return fit_scan(scan, frame_builder, control, warm_start)


def fit_scan(
    scan: Scan,
    frame_builder: ModelFrameBuilder,
    control: Control,
    warm_start: WarmStart | None,
    previous: FitResult | None = None,
) -> FitResult:
    """Profile the rows, choose starting coefficients, and solve the model and its null model."""
    spec = frame_builder.spec
    with reserve_group_memory(spec, control):
        if warm_start:
            context, starts = resume_from_warm_start(
                scan, frame_builder, control, warm_start, previous
            )
        else:
            profiling_pass = ProfilingPass.from_frame_builder(scan.filter, frame_builder)
            profile = scan.reduce(profiling_pass, "profile")
            context = FitContext.from_profile(scan, frame_builder, profile, control, previous)
            starts = compute_cold_starts(context)
    solve = _solve_plain_model if spec.is_plain else solve_extended_model
    return build_result(context, solve(context, *starts))


def _solve_plain_model(context: FitContext, start: Start, null_start: Start) -> ModelSolution:
    generators = [
        context.minimize_objective(Objective(context.likelihood), start),
        context.minimize_objective(Objective(context.null_likelihood), null_start, "deviance"),
    ]
    main, null = context.runner.run_passes(combine_generators(generators))
    return ModelSolution(context.spec, main, null, main.deviance)


def build_result(context: FitContext, solution: ModelSolution) -> FitResult:
    """Add robust errors, statistics and provenance to `solution`.

    Raises
    ------
    ConvergenceError
        If the model's optimizer failed.
    """
    main, null, scan = solution.main, solution.null, context.runner.scan
    if main.failure:
        raise _build_convergence_error(context, solution)
    if solution.spec.is_robust and not solution.meat:
        aliased, bread = main.resolve_aliasing()
        assert main.basis is not None
        rank = int(np.sum(~aliased.undetermined_mask))
        meat = compute_robust_meat(context, main.coef, main.basis, bread, rank)
        solution = replace(solution, meat=meat)
    information_matrices = None
    if solution.spec.is_plain and main.information and null.information and not main.on_boundary:
        information_matrices = main.information, null.information
    provenance = Provenance(
        scan.data.description,
        describe_inputs(scan.files),
        context.profile,
        null.coef,
        information_matrices,
        secrets=Secrets(scan.data.storage_options),
    )
    statistics, hyperparameters = _compute_statistics(context, solution), solution.hyperparameters
    if solution.coefficient_df is not None:
        fixed_df = solution.coefficient_df[: len(context.coefficient_names)]
        hyperparameters = replace(hyperparameters, effective_df=float(fixed_df.sum()))
    _logger.info(
        "Fitted %r to %d rows in %d passes; deviance %.10g",
        solution.spec.arguments.formula,
        statistics.row_count,
        statistics.pass_count,
        statistics.deviance,
    )
    return FitResult(
        solution.spec,
        context.design,
        scan.types,
        context.frame_builder.response_levels,
        Coefficients.from_solution(solution, context.predictors_design, statistics.dispersion),
        statistics,
        main.history,
        provenance,
        hyperparameters,
    )


def _compute_statistics(context: FitContext, solution: ModelSolution) -> FitStatistics:
    profile, loglik = context.profile, solution.loglik
    if loglik is None:
        loglik = solution.spec.family.loglik(
            LikelihoodSums(solution.deviance, profile.loglik_constant, profile.weight, profile.nobs)
        )
    return FitStatistics(
        int(profile.nobs) if profile.nobs.is_integer() else profile.nobs,
        profile.row_count,
        profile.n_dropped,
        profile.sorted_dropped_counts,
        float(solution.deviance),
        float(solution.null.deviance),
        float(solution.estimate_dispersion(profile.nobs)),
        float(loglik),
        context.runner.scan.pass_count,
        solution.main.on_boundary,
        solution.meat.cluster_counts if solution.meat else (),
    )


def _build_convergence_error(context: FitContext, solution: ModelSolution) -> ConvergenceError:
    spec, names, main = context.spec, context.coefficient_names, solution.main
    return ConvergenceError(
        f"The {spec.arguments.family.name} fit with the {spec.link} link did not converge: "
        f"{main.failure}. Increase Control(max_iterations={context.control.max_iterations}), "
        "check for extreme values, or try another link.",
        pd.Series(
            (context.predictors_design.uncentring_matrix @ main.coef)[: len(names)], index=names
        ),
        main.history,
    )


def open_model_scan(
    spec: ModelSpec,
    data: Dataset,
    client: Any,
    control: Control,
    extra_pass_count: int = 0,
    previous: FitResult | None = None,
) -> contextlib.AbstractContextManager[Scan]:
    """Open the model's columns, in the types of `previous` if it is given."""
    fitted_types = previous.types if previous else {}
    # If numbers were expected, "01" would be read as 1, which a first fit would not do.
    numeric_columns = [n for n, dtype in fitted_types.items() if dtype in ("integer", "number")]
    reread_count = _EXTENDED_REREAD_COUNT
    if spec.is_plain and spec.is_quadratic and not spec.is_robust:
        reread_count = 0
    elif spec.is_plain and len(spec.columns) < HIGH_DIMENSIONAL_COLUMNS:
        reread_count = _TYPICAL_REREAD_COUNT
    previous_coef = previous and previous.coefficients.centred
    return open_scan(
        data,
        spec.columns,
        where=spec.where,
        expected_types={n: dtype for n, dtype in fitted_types.items() if n not in numeric_columns},
        numeric_columns=numeric_columns,
        reread_count=extra_pass_count + reread_count,
        checkpoint_key=[spec.checkpoint_key, control.tolerance, previous_coef],
        client=client,
        control=control,
    )


@contextlib.contextmanager
def reopen_fitted_rows(
    result: FitResult, data: Dataset, client: Any, control: Control
) -> Iterator[PassRunner]:
    """Open the rows that `result` was fitted to, for further passes."""
    spec, control = result.spec, replace(control, checkpoint=None)
    frame_builder = ModelFrameBuilder(spec, result.design.transform_states, result.response_levels)
    with open_model_scan(spec, data, client, control, 2, result) as scan:
        yield PassRunner(scan, [scan.filter, frame_builder, BlockEncoder(result.matrix.layout)])


def _bind_data_columns(spec: ModelSpec, data: Dataset) -> ModelSpec:
    """Parse again with the data's column names, if there is a `.` or a constant such as `pi`."""
    term_names = get_column_names(parse_formula(spec.arguments.formula)[1])
    has_dot = "." in term_names
    if not has_dot and NAMED_CONSTANTS.keys().isdisjoint(
        get_column_names(*spec.expressions, spec.where)
    ):
        return spec
    available = data.get_column_names()
    if has_dot:
        # A misspelled `- name` would otherwise leave the real column in the model.
        for name in set(term_names) - {".", *available, *data.get_index_names(), *spec.columns}:
            suggestion = format_suggestion(name, available)
            raise FormulaError(f"There is no column {name!r} to remove. {suggestion}")
    return build_spec(spec.arguments, available, spec.family)


def _validate_against_types(spec: ModelSpec, types: Types) -> None:
    """Refuse ambiguous expressions in a new fit. Saved models that have them still refit."""
    for product, operand in spec.formula.self_products:
        if not has_levels(operand, types):
            raise FormulaError(
                f"In a formula, {product.text} uses {operand.text} only once, because outside I() "
                f"* and : cross terms. For the square, write I({operand.text}^2)."
            )
    numeric_nodes = set(replace(spec, groupings=()).expressions)
    for node in spec.expressions:
        validate_time_units(node, types, is_number=node in numeric_nodes)

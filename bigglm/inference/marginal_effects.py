"""Marginal effects on the mean, with delta-method standard errors."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bigglm.core.arrays import Floats
from bigglm.core.columns import Batch, Column
from bigglm.core.control import Control
from bigglm.design.design import Design
from bigglm.design.factors import Factor
from bigglm.errors import UsageError, format_suggestion, parse_names, require_choice
from bigglm.execution.dataset import Dataset
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.families.links import IDENTITY
from bigglm.fitting.result import FitResult
from bigglm.formula.differentiation import find_differentiable_inputs
from bigglm.formula.nodes import (
    RANDOM_INTERCEPT,
    Call,
    Name,
    Node,
    build_column_node,
    get_column_names,
    is_call,
)
from bigglm.inference.estimation_sample import open_estimation_sample, remove_response, require_rows
from bigglm.inference.perturbations import (
    BatchState,
    LevelShift,
    LevelSwitch,
    LinearLevelSwitch,
    NumericDerivative,
    Perturbation,
)
from bigglm.inference.reference_row import ReferenceRowPass, describe_row, levels_to_column
from bigglm.inference.tables import build_estimates_table, compute_combinations
from bigglm.prediction.intervals import compute_critical_value, get_test_df
from bigglm.prediction.labeled_rows import LabeledRowBuilder
from bigglm.prediction.predictor import Predictor
from bigglm.prediction.response_scale import iterate_spans
from bigglm.prediction.undefined_counts import UndefinedCounts

# The maximum number of partial sums in one task.
MAX_SUMS = 25_000_000


def compute_marginal_effects(
    result: FitResult,
    at: str,
    level: float,
    data: Dataset,
    client: Any,
    control: Control,
    variables: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    require_choice("value for at:", at, ("average", "means"))
    compute_critical_value(level, None)
    result = result if at == "average" else _zero_random_effects(result)
    # An effect can be estimable where its rows are not, so its gradient is tested instead.
    predictor = replace(
        Predictor.from_result(result, "link", "error", offset=True), estimability=None
    )
    perturbations = _select_perturbations(_build_perturbations(result, predictor), variables)
    _require_size_limit(perturbations, predictor)
    selected, reference_row = list(perturbations.values()), None
    with open_estimation_sample(result, data, client, control) as (scan, row_builder):
        if at == "average":
            nobs, *sums = scan.reduce(
                _EffectPass([scan.filter], row_builder, predictor, selected), "effects"
            )
            require_rows(nobs[0], result)
        else:
            factor_columns = _find_factor_columns(result.design)
            reference_pass = ReferenceRowPass.from_columns(
                scan.filter, row_builder, predictor.columns, factor_columns
            )
            totals = scan.reduce(reference_pass, "means")
            require_rows(totals.nobs, result)
            reference_row = reference_pass.build_row(totals)
            effect_pass = _EffectPass(
                (), remove_response(row_builder, is_weighted=False), predictor, selected
            )
            nobs, *sums = effect_pass.sum_batches([reference_row])
    chunks = [(np.empty(0), np.empty(0), UndefinedCounts())]
    with np.errstate(all="ignore"):
        for perturbation, total in zip(selected, sums, strict=True):
            for value, gradient in perturbation.compute_effects(total / nobs, predictor):
                chunks.append(compute_combinations(result, value, gradient))
        values, std_errors, counts = zip(*chunks, strict=True)
        names = [name for perturbation in selected for name in perturbation.names]
        if predictor.categorical_likelihood and result.response_levels:
            names = [f"{label}:{name}" for name in names for label in result.response_levels.labels]
        table = build_estimates_table(
            names, np.concatenate(values), np.concatenate(std_errors), get_test_df(result), level
        )
    sum(counts, UndefinedCounts()).emit_warnings("effect")
    if reference_row is not None:
        used_columns = get_column_names(*_get_fixed_variables(result).values(), *predictor.offsets)
        table.attrs["at"] = {
            name: value
            for name, value in describe_row(reference_row).items()
            if name in used_columns
        }
    return table


def _zero_random_effects(result: FitResult) -> FitResult:
    """Return `result` with every random intercept and its variance set to zero."""
    coefficients = result.coefficients
    is_fixed = np.arange(result.predictors_design.size) < len(result.names)
    diagonal_part = coefficients.covariance.diagonal_part * is_fixed
    root = coefficients.covariance.root * is_fixed[:, None]
    covariance = replace(coefficients.covariance, diagonal_part=diagonal_part, root=root)
    zeroed = replace(coefficients, centred=coefficients.centred * is_fixed, covariance=covariance)
    return replace(result, coefficients=zeroed)


def _get_fixed_variables(result: FitResult) -> dict[int, Node]:
    nodes = enumerate(result.design.formula.variables)
    return {index: node for index, node in nodes if not is_call(node, RANDOM_INTERCEPT)}


def _build_perturbations(result: FitResult, predictor: Predictor) -> dict[Node, Perturbation]:
    """Return the perturbation of each variable, in formula order."""
    design, perturbations = result.design, dict[Node, Perturbation]()
    factor_columns = _find_factor_columns(design)
    for index, node in _get_fixed_variables(result).items():
        if isinstance(variable := design.variables[index], Factor):
            if variable.size > 1 and factor_columns.get(_get_source_column(node), index) == index:
                perturbations[node] = _build_level_perturbation(result, predictor, index)
            continue
        boolean_columns = [
            name for name in get_column_names(node) if result.types[name] == "boolean"
        ]
        inputs = find_differentiable_inputs(node, design.transform_states)
        # A variable that depends only on text or a comparison gets an effect per unit of itself.
        for input_node in inputs or (
            [] if boolean_columns or set(get_column_names(node)) & set(factor_columns) else [node]
        ):
            if not (
                isinstance(input_node, Name)
                and input_node.name in (*factor_columns, *boolean_columns)
            ):
                perturbations.setdefault(input_node, NumericDerivative(input_node))
        for name in (name for name in boolean_columns if name not in factor_columns):
            boolean_values = Column("boolean", np.array([False, True]))
            perturbations[build_column_node(name)] = LevelSwitch(
                [f"{name}[True]"], index, name, boolean_values
            )
    return perturbations


def _get_source_column(node: Node) -> str:
    """Return the column whose values are the factor's levels, or "" if they are computed."""
    if isinstance(node, Call) and node.function == "factor":
        return _get_source_column(node.args[0])
    return node.name if isinstance(node, Name) else ""


def _find_factor_columns(design: Design) -> dict[str, int]:
    """Map each column that is used as a factor to its variable with the most levels."""
    factors = [i for i, variable in enumerate(design.variables) if isinstance(variable, Factor)]
    factors.sort(key=lambda index: (design.get_factor(index).size, -index))
    index_by_column = {
        _get_source_column(design.formula.variables[index]): index for index in factors
    }
    return {name: index for name, index in index_by_column.items() if name}


def _build_level_perturbation(result: FitResult, predictor: Predictor, index: int) -> Perturbation:
    design, factor = result.design, result.design.get_factor(index)
    other_variables = _get_fixed_variables(result)
    node = other_variables.pop(index)
    names, name = [f"{node.text}[{label}]" for label in factor.labels[1:]], _get_source_column(node)
    if name in get_column_names(*other_variables.values(), *result.spec.offsets):
        values: pa.Array = factor.values.take(np.unique(factor.level_codes, return_index=True)[1])
        return LevelSwitch(names, index, name, levels_to_column(values, name, result.types))
    terms = [term for term in design.terms if index in term.variables]
    if result.spec.link == IDENTITY:
        return LinearLevelSwitch(names, index, coef=result.coefficients.centred)
    partners = {other for term in terms for other in term.variables} - {index}
    sizes = [
        variable.size if isinstance(variable := design.variables[i], Factor) else math.inf
        for i in partners
    ]
    switch = LevelSwitch(names, index)
    if predictor.categorical_likelihood or math.prod(sizes) > factor.size:
        return switch
    shift = LevelShift.from_terms(names, index, terms, result)
    return shift if shift.get_sum_shape(predictor)[0] <= factor.size else switch


def _select_perturbations(
    perturbations: dict[Node, Perturbation], variables: str | Sequence[str] | None
) -> dict[Node, Perturbation]:
    """Select variables by their text or by the name of a column that they use."""
    if variables is None:
        return perturbations
    nodes_by_name: dict[str, list[Node]] = {}
    for node in perturbations:
        for name in {node.text, *get_column_names(node)}:
            nodes_by_name.setdefault(name, []).append(node)
    names = parse_names("variables", variables)
    for name in (name for name in names if name not in nodes_by_name):
        raise UsageError(
            f"The model has no variable {name!r}. {format_suggestion(name, nodes_by_name)}"
        )
    return {node: perturbations[node] for name in names for node in nodes_by_name[name]}


def _require_size_limit(perturbations: dict[Node, Perturbation], predictor: Predictor) -> None:
    sizes = {
        node.text: math.prod(perturbation.get_sum_shape(predictor))
        for node, perturbation in perturbations.items()
    }
    if sum(sizes.values()) > MAX_SUMS:
        raise UsageError(
            f"These effects need {sum(sizes.values()):,} partial sums, mostly for "
            f"{max(sizes, key=sizes.__getitem__)}; the limit is {MAX_SUMS:,}. Request fewer at a "
            "time with variables=[...], or pool rare levels with C(x, min_count=)."
        )


@dataclass(frozen=True)
class _EffectPass:
    """Sums the frequency weights, followed by the sums of each perturbation."""

    stages: Sequence[Stage]
    row_builder: LabeledRowBuilder
    predictor: Predictor
    perturbations: Sequence[Perturbation]

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> list[Floats]:
        return self.sum_batches(items)

    def sum_batches(self, batches: Iterable[Batch]) -> list[Floats]:
        nobs = np.zeros(1)
        sums = [
            np.zeros(perturbation.get_sum_shape(self.predictor))
            for perturbation in self.perturbations
        ]
        for labeled_rows in filter(len, map(self.row_builder, self._split_batches(batches))):
            nobs += labeled_rows.frequency.sum()
            state = BatchState(labeled_rows, self.predictor)
            with np.errstate(all="ignore"):
                for perturbation, total in zip(self.perturbations, sums, strict=True):
                    perturbation.accumulate_sums(state, total)
        return [nobs, *sums]

    def _split_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            for span in iterate_spans(batch.row_count, self.predictor.predictor_count):
                is_entire_batch = span == slice(0, batch.row_count)
                yield batch if is_entire_batch else batch.take(np.arange(span.start, span.stop))

    def merge(self, left: list[Floats], right: list[Floats]) -> list[Floats]:
        return list(map(np.add, left, right, strict=True))

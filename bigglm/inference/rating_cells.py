"""Evaluate each term on the cells of its rating table, and check the tables against rows."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bigglm.core.arrays import Floats, Ints, Mask
from bigglm.core.columns import Batch
from bigglm.core.control import Control
from bigglm.design.factors import Factor
from bigglm.execution.dataset import Dataset
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.fitting.result import FitResult
from bigglm.formula.evaluation import evaluate_expression
from bigglm.formula.levels import to_factor
from bigglm.formula.nodes import Node
from bigglm.formula.operators import to_floats
from bigglm.inference.coefficient_labels import get_term_label
from bigglm.inference.estimation_sample import open_estimation_sample, require_rows
from bigglm.inference.rating_axes import (
    Axis,
    choose_axes,
    compute_effects,
    get_curve_argument,
    map_cells,
)
from bigglm.inference.rating_bands import Domain
from bigglm.prediction.estimability import EstimabilityCheck, find_non_estimable_cells
from bigglm.prediction.labeled_rows import LabeledRowBuilder, LabeledRows

# A larger absolute log relativity can only be cancelled by another table, and may overflow.
_MAX_LOG_RELATIVITY = 50


@dataclass
class TermTable:
    """One term on the log scale. Each array has a dimension for each axis."""

    label: str
    axes: Sequence[Axis]
    effects: Floats
    is_non_estimable: Mask
    notes: list[str]
    weights: Floats | None = None

    @property
    def is_extreme(self) -> bool:
        used_effects = self.effects if self.weights is None else self.effects[self.weights > 0]
        return bool((np.abs(used_effects) > _MAX_LOG_RELATIVITY).any())

    @property
    def is_per_unit(self) -> bool:
        return any(axis.is_per_unit for axis in self.axes)

    def normalize_effects(self, intercept: float) -> float:
        """Subtract a constant from a curve or an extreme table, and return the constant."""
        effects, shift = self.effects.ravel(), 0.0
        is_curve = len(self.axes) == 1 and self.axes[0].points is not None
        if self.weights is not None and (is_curve or self.is_extreme):
            # A curve is 1 at the weighted median, so that the base rate is that of a typical row.
            cumulative = np.cumsum(self.weights)
            shift = effects[np.searchsorted(cumulative, cumulative[-1] / 2)]
        elif self.is_extreme and not self.is_per_unit:
            shift = effects[np.nanargmin(np.abs(effects + intercept))]
        self.effects = self.effects - shift
        return float(shift)

    def build_frame(self) -> pd.DataFrame:
        key_indices = np.indices(self.effects.shape).reshape(len(self.axes), -1)
        columns: dict[str, Floats] = {}
        for axis, indices in zip(self.axes, key_indices, strict=True):
            prefix = f"{axis.node.text} " if len(self.axes) > 1 else ""
            columns |= {prefix + side: edges[indices] for side, edges in axis.edges.items()}
        if self.weights is not None:
            columns["weight"] = self.weights.ravel()
        with np.errstate(over="ignore"):
            relativities = np.exp(self.effects.ravel())
        is_undefined = np.isinf(relativities) | self.is_non_estimable.ravel()
        columns["relativity"] = np.where(is_undefined, np.nan, relativities)
        keys = [axis.keys for axis in self.axes]
        return pd.DataFrame(columns, pd.MultiIndex.from_product(keys) if len(keys) > 1 else keys[0])


def merge_cancelling_tables(tables: Sequence[TermTable]) -> None:
    """Add marginal tables into an extreme interaction, whose sum with them is moderate."""
    candidates = sorted(
        (table for table in tables if not table.is_per_unit), key=lambda table: -len(table.axes)
    )
    for position, target in enumerate(candidates):
        nodes = [axis.node for axis in target.axes]
        if len(nodes) < 2 or not target.is_extreme:
            continue
        for source in candidates[position + 1 :]:
            if not source.effects.any() or any(axis.node not in nodes for axis in source.axes):
                continue
            dimensions = [nodes.index(axis.node) for axis in source.axes]
            absent = tuple(index for index in range(len(nodes)) if index not in dimensions)
            target.effects += np.expand_dims(
                source.effects.transpose(np.argsort(dimensions)), absent
            )
            source.effects = np.zeros_like(source.effects)
            source.notes.append(f"Its effect is included in {target.label}.")


def tabulate_terms(
    result: FitResult, domains: Mapping[Node, Domain] | None
) -> tuple[float, list[TermTable], bool]:
    """Return the intercept, a table for each term, and whether the size limit applied."""
    design, coef = result.design, np.nan_to_num(result.coef)
    term_axes, is_limited = choose_axes(design, result.types, coef, domains)
    tables = [
        TermTable(
            get_term_label(design, term),
            axes,
            compute_effects(design, term, axes, coef),
            map_cells(axes, functools.partial(find_non_estimable_cells, result, term)),
            [axis.note for axis in axes if axis.note],
        )
        for term, axes in zip(design.terms, term_axes, strict=True)
    ]
    return coef[0] if design.formula.has_intercept else 0.0, tables, is_limited


def tabulate_data(
    result: FitResult, data: Dataset, client: Any, control: Control
) -> tuple[float, list[TermTable], bool, float]:
    """As `tabulate_terms`, with weights and the maximum lookup error, in at most two passes."""
    design, types = result.design, result.types
    used_indices = {index for term in design.terms for index in term.variables}
    numeric = (
        index for index in sorted(used_indices) if not isinstance(design.variables[index], Factor)
    )
    arguments = list(dict.fromkeys(get_curve_argument(design, index, types) for index in numeric))
    with open_estimation_sample(result, data, client, control, 1 if arguments else None) as (
        scan,
        row_builder,
    ):
        domains = []
        if arguments:
            domains = scan.reduce(_DomainPass([scan.filter], row_builder, arguments), "values")
            require_rows(len(domains[0].values), result)
        by_argument = dict(zip(arguments, domains, strict=True))
        intercept, tables, is_limited = tabulate_terms(result, by_argument)
        has_empty_cells = any(table.is_non_estimable.any() for table in tables)
        check = EstimabilityCheck.from_result(result) if has_empty_cells else None
        lookup = _LookupPass([scan.filter], row_builder, intercept, tables, check)
        row_count, max_error, weights = scan.reduce(lookup, "weights")
    require_rows(row_count, result)
    for table, weight in zip(tables, weights, strict=True):
        table.weights = weight[0].reshape(table.effects.shape)
        if check is not None:
            # A band's point can be non-estimable although a row in the band is estimable.
            table.is_non_estimable &= weight[1].reshape(table.effects.shape) == 0
    return intercept, tables, is_limited, max_error


def _evaluate_floats(
    node: Node, labeled_rows: LabeledRows, row_builder: LabeledRowBuilder
) -> Floats:
    return to_floats(
        evaluate_expression(node, labeled_rows.batch, row_builder.frame_builder.transform_states)
    )


@dataclass(frozen=True)
class _DomainPass:
    stages: Sequence[Stage]
    row_builder: LabeledRowBuilder
    arguments: Sequence[Node]

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> list[Domain]:
        domains = [Domain(np.empty(0))] * len(self.arguments)
        for labeled_rows in map(self.row_builder, items):
            columns = (
                _evaluate_floats(node, labeled_rows, self.row_builder) for node in self.arguments
            )
            domains = self.merge(domains, list(map(Domain.from_values, columns)))
        return domains

    def merge(self, left: list[Domain], right: list[Domain]) -> list[Domain]:
        return list(map(Domain.merge, left, right, strict=True))


# The row count, the maximum relative error, and an array (1 or 2, cells) for each table:
# the weights, and with a `check` the counts of estimable rows.
type _LookupResult = tuple[int, float, list[Floats]]


@dataclass(frozen=True)
class _LookupPass:
    """Looks up every row, to sum the weights by cell and to compare with the linear predictor."""

    stages: Sequence[Stage]
    row_builder: LabeledRowBuilder
    intercept: float
    tables: Sequence[TermTable]
    check: EstimabilityCheck | None

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> _LookupResult:
        row_count, max_error = 0, 0.0
        sums = [np.zeros((1 + bool(self.check), table.effects.size)) for table in self.tables]
        for labeled_rows in filter(len, map(self.row_builder, items)):
            weight, log_error = labeled_rows.weight, self.intercept - labeled_rows.eta
            if (offset := labeled_rows.frame.offset) is not None:
                weight, log_error = weight * np.exp(offset, dtype=float), log_error + offset
            row_values, is_measured = [weight], np.isfinite(log_error)
            if self.check is not None:
                is_non_estimable = self.check.find_non_estimable(
                    labeled_rows.columns, len(labeled_rows)
                )
                row_values.append((~is_non_estimable).astype(float))
                is_measured &= ~is_non_estimable
            for table, total in zip(self.tables, sums, strict=True):
                cells = np.zeros(len(labeled_rows), np.int64)
                for axis in table.axes:
                    cells = cells * len(axis.keys) + self._find_keys(axis, labeled_rows)
                total += [np.bincount(cells, values, table.effects.size) for values in row_values]
                log_error += table.effects.ravel()[cells]
            with np.errstate(over="ignore"):
                errors = np.abs(np.expm1(log_error[is_measured]))
            max_error = np.where(np.isnan(errors), np.inf, errors).max(initial=max_error)
            row_count += len(labeled_rows)
        return row_count, float(max_error), sums

    def _find_keys(self, axis: Axis, labeled_rows: LabeledRows) -> Ints:
        if axis.points is not None:
            upper_edges = axis.edges.get("high", axis.points)[:-1]
            return np.searchsorted(
                upper_edges, _evaluate_floats(axis.node, labeled_rows, self.row_builder)
            )
        ((index, levels),) = axis.values.items()
        column = to_factor(labeled_rows.frame.variables[index])
        factor = self.row_builder.predictor.matrix.layout.design.get_factor(index)
        return np.argsort(levels)[factor.lookup_levels(column.levels)][column.values]

    def merge(self, left: _LookupResult, right: _LookupResult) -> _LookupResult:
        weights = list(map(np.add, left[2], right[2], strict=True))
        return left[0] + right[0], max(left[1], right[1]), weights

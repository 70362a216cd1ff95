"""Partial effects: the change in the linear predictor along each predictor, others held fixed."""

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bigglm.core.arrays import Array
from bigglm.design.design import Term
from bigglm.design.reference_grid import build_term_rows
from bigglm.diagnostics.aggregation import EXPOSURE
from bigglm.diagnostics.binned_tables import compute_linear_width, compute_quantiles
from bigglm.diagnostics.predictors import PredictorVariable
from bigglm.diagnostics.result import mark_approximate
from bigglm.errors import format_list
from bigglm.fitting.result import UNBOUNDED_ERROR, FitResult
from bigglm.formula.nodes import get_column_names
from bigglm.inference.tables import build_estimates_table
from bigglm.prediction.histogram import BinSketch
from bigglm.prediction.intervals import get_test_df

_GRID_SIZE, _MAX_LINES = 30, 8
_MEASURE_BY_LINK = {"log": "Relativity", "logit": "Odds ratio"}
COLUMNS = ["along", "point", "value", "by", "effect", "std_error", "conf_low", "conf_high"]


@dataclass(frozen=True)
class _Axis:
    """The values at which a predictor is evaluated: level codes, for a factor."""

    predictor: PredictorVariable
    reference: float
    grid: Array
    # The values that each get a separate line in an interaction.
    lines: Array

    @classmethod
    def from_sums(cls, predictor: PredictorVariable, sums: Any) -> _Axis:
        if not isinstance(sums, BinSketch):
            largest_levels = np.argsort(-sums[:-1, EXPOSURE], kind="stable")[:_MAX_LINES]
            return cls(predictor, 0, np.arange(len(sums) - 1), np.sort(largest_levels))
        fractions = [0, 0.001, 0.1, 0.5, 0.9, 0.999]
        minimum, low, *lines, high = np.nan_to_num(compute_quantiles(sums, fractions))
        grid = sums.low
        if sums.shift or len(grid) > 4 * _GRID_SIZE:
            if (min_gap := np.diff(lines).min()) > 0 and not predictor.seconds:
                lines = np.round(lines, 1 - math.floor(math.log10(min_gap))).tolist()
            maximum = sums.high[np.isfinite(sums.high)].max()
            uniform_grid = np.linspace([low, minimum], [high, maximum], _GRID_SIZE).ravel()
            if width := compute_linear_width(sums.low, sums.sums[:, EXPOSURE]):
                first, last = np.arcsinh([minimum / width, maximum / width])
                uniform_grid = (width * np.sinh(np.linspace(first, last, 2 * _GRID_SIZE))).clip(
                    minimum, maximum
                )
            grid = np.append(uniform_grid, compute_quantiles(sums, np.linspace(0, 1, _GRID_SIZE)))
        grid = np.unique(np.append(grid[np.isfinite(grid)], lines[1]))
        return cls(predictor, lines[1], grid, np.unique(lines))

    def format_value(self, value: float) -> str:
        factor = self.predictor.factor
        return factor.labels[int(value)] if factor else self.predictor.format_value(value)


def build_effects_table(
    result: FitResult, predictors: Sequence[PredictorVariable], sums: Sequence[Any]
) -> pd.DataFrame:
    """Tabulate the effects. Terms of the same predictors, as in age + I(age^2), are summed."""
    axes = list(map(_Axis.from_sums, predictors, sums, strict=True))
    predictor_indices = {
        variable: index
        for index, predictor in enumerate(predictors)
        for variable in predictor.variables
    }
    design = result.design
    predictors_by_term = {
        term: frozenset(map(predictor_indices.__getitem__, term.variables))
        for term in itertools.filterfalse(design.is_random, design.terms)
    }
    aliased_columns = abs(sum(result.predictors_design.maps)) @ result.coefficients.aliased
    columns, predictors_by_column = (
        [get_column_names(predictor.node) for predictor in predictors],
        collections.defaultdict(set),
    )
    for index, column_names in enumerate(columns):
        for name in column_names:
            predictors_by_column[name].add(index)
    names, tables, notes = [], [], {}
    for group in dict.fromkeys(predictors_by_term.values()):
        terms = [
            term
            for term, term_predictors in predictors_by_term.items()
            if term_predictors & group and term.size
        ]
        names.append(":".join(predictors[index].name for index in sorted(group)))
        tables.append(_tabulate_effect(result, terms, axes, predictor_indices, sorted(group)))
        fixed_axes = [
            axes[index]
            for index in sorted(set().union(*(predictors_by_term[term] for term in terms)) - group)
        ]
        has_aliased = any(aliased_columns[term.coefficient_slice].any() for term in terms)
        related_indices = set().union(
            *(predictors_by_column[name] for index in group for name in columns[index])
        )
        related_names = [predictors[index].name for index in sorted(related_indices - group)]
        if note := _build_note(
            [axes[index] for index in group], tables[-1], fixed_axes, related_names, has_aliased
        ):
            notes[names[-1]] = note
    table = _concatenate_tables(result, names, tables)
    table.attrs["reference"] = {
        axis.predictor.name: axis.format_value(axis.reference) for axis in axes
    }
    table.attrs["notes"] = notes
    return table


def build_smooths_table(
    result: FitResult, predictors: Sequence[PredictorVariable], sums: Sequence[Any]
) -> pd.DataFrame:
    """Tabulate each smooth's curve, which has mean zero over the fitted rows."""
    design, names, tables = result.design, [], []
    for term in design.terms:
        if not (indexed_smooth := design.find_smooth(term)):
            continue
        (variable_index, smooth), pairs = indexed_smooth, zip(predictors, sums, strict=True)
        axis = next(
            _Axis.from_sums(predictor, predictor_sums)
            for predictor, predictor_sums in pairs
            if variable_index in predictor.variables
        )
        fine_grid = np.linspace(axis.grid[0], axis.grid[-1], _GRID_SIZE + 4 * smooth.k)
        axis = replace(axis, grid=np.union1d(axis.grid, fine_grid))
        basis = sparse.csr_array(
            smooth.evaluate_basis(
                axis.predictor.evaluate_design_variable(design, variable_index, axis.grid)
            ).T
        )
        identity = sparse.eye_array(design.size, format="csr")
        for label, indices, _ in design.iterate_penalty_blocks(term):
            by = label[len(design.formula.variables[variable_index].text) + 1 :]
            curve = _tabulate_with_intervals(result, basis @ identity[indices], axis, [by])
            names.append(term.label)
            tables.append(curve.assign(edf=result.hyperparameters.edf[label]))
    note = "Bands are pointwise and Bayesian, conditional on the smoothing parameters."
    return mark_approximate(_concatenate_tables(result, names, tables), note)


def _concatenate_tables(
    result: FitResult, names: list[str], tables: list[pd.DataFrame]
) -> pd.DataFrame:
    table = pd.concat(tables or [pd.DataFrame(columns=COLUMNS)], keys=names or [""], names=["term"])
    table = table.droplevel(1).set_index("point", append=True)
    measure = table.attrs["measure"] = _MEASURE_BY_LINK.get(str(result.spec.link), "Effect")
    if measure != "Effect":
        table["relativity"] = np.exp(table["effect"].astype(float))
    return table


def _build_note(
    effect_axes: Sequence[_Axis],
    table: pd.DataFrame,
    fixed_axes: Sequence[_Axis],
    related_names: Sequence[str],
    has_aliased: bool,
) -> str:
    sentences = []
    if fixed_axes:
        settings = [
            f"{axis.predictor.name} = {axis.format_value(axis.reference)}" for axis in fixed_axes
        ]
        sentences.append(
            f"The effect depends on other predictors, and is evaluated at {format_list(settings)}."
        )
    others = [axis for axis in effect_axes if axis.predictor.name != table["along"].iloc[0]]
    line_count = math.prod(
        len(axis.grid if axis.predictor.factor else axis.lines) for axis in others
    )
    if line_count > _MAX_LINES:
        sentences.append(
            f"Only {_MAX_LINES} of its {line_count:,} lines are shown, "
            "among those with the largest exposure."
        )
    if related_names:
        sentences.append(
            f"It excludes the effect of the same columns through {format_list(related_names)}."
        )
    if has_aliased:
        sentences.append(
            "Aliased coefficients are treated as zero and have no confidence interval."
        )
    return " ".join(sentences)


def _tabulate_effect(
    result: FitResult,
    terms: Sequence[Term],
    axes: Sequence[_Axis],
    predictor_indices: Mapping[int, int],
    group: Sequence[int],
) -> pd.DataFrame:
    along = max(group, key=lambda index: (not axes[index].predictor.factor, len(axes[index].grid)))
    axis, others = axes[along], [index for index in group if index != along]
    lines = list(
        itertools.islice(itertools.product(*(axes[index].lines for index in others)), _MAX_LINES)
    )
    settings = {along: np.tile(axis.grid, len(lines))}
    settings |= {
        index: np.repeat([line[position] for line in lines], len(axis.grid))
        for position, index in enumerate(others)
    }
    point_count = len(settings[along])

    design, family, maps = result.design, result.spec.family, result.predictors_design.maps

    def build_rows(term: Term, overrides: Mapping[int, Array]) -> Any:
        values = {}
        for variable in term.variables:
            variable_axis = axes[predictor_indices[variable]]
            points = overrides.get(
                predictor_indices[variable], np.full(point_count, variable_axis.reference)
            )
            values[variable] = variable_axis.predictor.evaluate_design_variable(
                design, variable, points
            )
        return build_term_rows(design, term, values)

    changes = (build_rows(term, settings) - build_rows(term, {}) for term in terms)
    rows = sum(changes, sparse.csr_array((point_count, design.size)))
    by = [", ".join(_format_settings(axes, others, line)) for line in lines]
    if family.has_classes and not family.is_ordered and result.response_levels:
        return pd.concat(
            _tabulate_with_intervals(result, rows @ predictor_map, axis, by).assign(
                **{"class": label}
            )
            for label, predictor_map in zip(result.response_levels.labels[1:], maps, strict=True)
        )
    # An ordinal model's effect is on x·b, which its linear predictors subtract.
    return _tabulate_with_intervals(
        result, rows @ maps[0] * (-1 if family.is_ordered else 1), axis, by
    )


def _tabulate_with_intervals(
    result: FitResult, rows: Any, axis: _Axis, by: Sequence[str]
) -> pd.DataFrame:
    """Tabulate the contrasts in `rows`, which cover the axis once for each line of `by`."""
    coefficients, effect = result.coefficients, rows @ np.nan_to_num(result.coef)
    error = np.sqrt(result.compute_variances(rows))
    error[(error > UNBOUNDED_ERROR / 1e3) & (abs(rows) @ coefficients.separated > 0)] = np.inf
    error[abs(rows) @ coefficients.aliased > 0] = np.nan
    points = [axis.format_value(value) for value in axis.grid] * len(by)
    table = build_estimates_table(points, effect, error, get_test_df(result), 0.95)
    return table.assign(
        point=points,
        along=axis.predictor.name,
        value=np.nan if axis.predictor.factor else np.tile(axis.grid, len(by)),
        by=np.repeat(np.array(by, object), len(axis.grid)),
        effect=effect,
    )[COLUMNS]


def _format_settings(
    axes: Sequence[_Axis], indices: Sequence[int], line: Sequence[float]
) -> Iterator[str]:
    for index, value in zip(indices, line, strict=True):
        yield f"{axes[index].predictor.name} = {axes[index].format_value(value)}"

"""The reference row: each numeric column at its mean, and each factor at its mode."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from bigglm.core.arrays import Floats
from bigglm.core.column_types import Types, to_column_type
from bigglm.core.columns import Batch, Column, ValueType, from_arrow
from bigglm.design.factors import COUNT, LevelCounts
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.formula.functions import build_factor
from bigglm.formula.levels import to_factor
from bigglm.formula.operators import to_floats
from bigglm.prediction.labeled_rows import LabeledRowBuilder

_ORIGIN = "the row of means"
_TIME_TYPES: dict[str, ValueType] = {"date": "date", "timestamp": "timestamp"}


@dataclass(frozen=True)
class ColumnTotals:
    nobs: float
    # (numeric columns, 2): the weighted sum, and the weight of the non-missing rows.
    sums: Floats
    level_counts: Sequence[LevelCounts]


@dataclass(frozen=True)
class ReferenceRowPass:
    """The reduction that computes the reference row."""

    stages: Sequence[Stage]
    row_builder: LabeledRowBuilder
    numeric_columns: Sequence[str]
    factor_columns: Sequence[str]

    @classmethod
    def from_columns(
        cls,
        stage: Stage,
        row_builder: LabeledRowBuilder,
        names: Sequence[str],
        factors: Collection[str],
    ) -> ReferenceRowPass:
        types = row_builder.predictor.types
        factor_columns = [
            name
            for name in names
            if name in factors or types[name] in ("text", "category", "boolean")
        ]
        return cls(
            [stage],
            row_builder,
            [name for name in names if name not in factor_columns],
            factor_columns,
        )

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> ColumnTotals:
        totals = ColumnTotals(0.0, np.zeros((len(self.numeric_columns), 2)), [])
        for labeled_rows in filter(len, map(self.row_builder, items)):
            columns, frequency = labeled_rows.batch.columns, labeled_rows.frequency
            sums = np.zeros_like(totals.sums)
            for row, column in zip(
                sums, (columns[name] for name in self.numeric_columns), strict=True
            ):
                present = slice(None) if column.missing is None else ~column.missing
                row[:] = frequency[present] @ to_floats(column)[present], frequency[present].sum()
            factors = [
                (name, build_factor(to_factor(columns[name]), missing="level"))
                for name in self.factor_columns
            ]
            level_counts = LevelCounts.from_columns(factors, [frequency, None, None, None])
            totals = self.merge(totals, ColumnTotals(frequency.sum(), sums, level_counts))
        return totals

    def merge(self, left: ColumnTotals, right: ColumnTotals) -> ColumnTotals:
        if not (left.nobs and right.nobs):
            return left if left.nobs else right
        level_counts = [
            LevelCounts.merge_all(pair)
            for pair in zip(left.level_counts, right.level_counts, strict=True)
        ]
        return ColumnTotals(left.nobs + right.nobs, left.sums + right.sums, level_counts)

    def build_row(self, totals: ColumnTotals) -> Batch:
        types, columns = self.row_builder.predictor.types, {}
        for name, (total, count) in zip(self.numeric_columns, totals.sums, strict=True):
            value_type = _TIME_TYPES.get(types[name], "number")
            missing = None if count else np.ones(1, bool)
            zone = to_column_type(types[name]).zone if value_type == "timestamp" else None
            means = np.array([total / (count or 1)])
            columns[name] = Column(value_type, means, missing, zone=zone or None)
        for level_counts in totals.level_counts:
            counts = level_counts.sums[:, COUNT]
            # Ties go to the first level in sorted order, so the result is independent of
            # partitioning.
            mode = level_counts.values.filter(counts == counts.max()).sort()[:1]
            columns[level_counts.name] = levels_to_column(mode, level_counts.name, types)
        return Batch(columns, 1, ((_ORIGIN, 1),))


def levels_to_column(levels: pa.Array, name: str, types: Types) -> Column:
    """Convert a factor's values to a column of the source column's type."""
    if types[name] == "date":
        levels = levels.cast(pa.date32())
    elif types[name] == "timestamp":
        zone = to_column_type(types[name]).zone
        times = pd.to_datetime(levels.to_pandas(), format="ISO8601", utc=bool(zone))
        levels = pa.array(times)
    elif pa.types.is_string(levels.type):
        levels = levels.dictionary_encode()
    return from_arrow(pa.chunked_array([levels]))


def describe_row(row: Batch) -> Mapping[str, object]:
    def get_value(column: Column) -> object:
        if column.missing is not None and column.missing[0]:
            return None
        return (
            column.levels[0].as_py() if column.value_type == "factor" else column.values[0].item()
        )

    return {name: get_value(column) for name, column in row.columns.items()}

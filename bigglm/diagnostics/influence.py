"""The rows with the largest Cook's distance, and their locations in the data."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bigglm.core.arrays import Floats
from bigglm.core.columns import Column
from bigglm.formula.time_zones import to_arrow_timestamps
from bigglm.prediction.labeled_rows import LabeledRows
from bigglm.prediction.residuals import Influence, compute_residuals

_MAX_ROWS = 20


class InfluentialRow(NamedTuple):
    cooks_distance: float
    leverage: float
    response: float
    fitted: float
    location: tuple[str, int]
    values: dict[str, Any]


@dataclass(frozen=True)
class InfluentialRows:
    """The most influential rows by deletion (`removed`) and by adding one copy (`added`).

    Only `added` is defined for a row that was not fitted, whose leverage may exceed one.
    """

    removed: tuple[InfluentialRow, ...] = ()
    added: tuple[InfluentialRow, ...] = ()

    @classmethod
    def from_rows(cls, labeled_rows: LabeledRows, influence: Influence) -> InfluentialRows:
        leverage, removed = influence(labeled_rows)
        with np.errstate(all="ignore"):
            added = (compute_residuals(labeled_rows, "pearson") / (1 + leverage)) ** 2 * leverage
            added /= influence.dispersion * influence.rank
        return cls(
            _select_largest(labeled_rows, leverage, removed),
            _select_largest(labeled_rows, leverage, added),
        )

    def merge(self, later: InfluentialRows) -> InfluentialRows:
        """Merge the rankings. Ties are resolved in favour of earlier rows."""
        candidates = (self.removed + later.removed, self.added + later.added)
        return InfluentialRows(
            *(tuple(sorted(rows, key=lambda row: -row[0])[:_MAX_ROWS]) for rows in candidates)
        )


def _select_largest(
    labeled_rows: LabeledRows, leverage: Floats, distance: Floats
) -> tuple[InfluentialRow, ...]:
    candidates = np.flatnonzero(distance > 0)
    if len(candidates) > _MAX_ROWS:
        candidates = candidates[
            distance[candidates] >= np.partition(distance[candidates], -_MAX_ROWS)[-_MAX_ROWS]
        ]
    rows = candidates[np.argsort(-distance[candidates], kind="stable")[:_MAX_ROWS]]
    columns = {
        name: _to_python_values(column.take(rows))
        for name, column in labeled_rows.batch.columns.items()
    }
    return tuple(
        InfluentialRow(
            distance[row],
            leverage[row],
            labeled_rows.y[row],
            labeled_rows.mean[row],
            labeled_rows.batch.locate_row(row),
            {name: values[rank] for name, values in columns.items()},
        )
        for rank, row in enumerate(rows)
    )


def _to_python_values(column: Column) -> list[Any]:
    values = column.values.tolist()
    if column.value_type == "factor":
        values = column.levels.take(column.values).to_pylist()
    elif column.value_type in ("date", "timestamp"):
        values = to_arrow_timestamps(column).to_pandas().tolist()
    missing = np.zeros(len(values), bool) if column.missing is None else column.missing
    return [
        None if is_missing else value for is_missing, value in zip(missing, values, strict=True)
    ]


def build_influence_table(rows: tuple[InfluentialRow, ...]) -> pd.DataFrame:
    measures = list(InfluentialRow._fields[:4])
    table = pd.DataFrame([row[: len(measures)] for row in rows], columns=measures)
    values = pd.DataFrame([row.values for row in rows])
    values = values.rename(columns={name: f"{name} (data)" for name in measures})
    return table.join(values).set_axis(
        pd.MultiIndex.from_tuples([row.location for row in rows], names=["file", "row"])
    )

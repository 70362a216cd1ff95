"""Metrics that the gates compute from the data: its age, and hold-out scores."""

import datetime
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigglm.core.arrays import Floats
from bigglm.core.columns import Batch
from bigglm.core.control import Control
from bigglm.errors import DataError
from bigglm.execution.dataset import Dataset
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.execution.scan import open_scan
from bigglm.execution.threads import ThreadExecutor
from bigglm.fitting.result import FitResult
from bigglm.formula.operators import is_text
from bigglm.formula.time_zones import to_local_dates
from bigglm.io.listing import DataFile
from bigglm.prediction.labeled_rows import LabeledRowBuilder, LabeledRows


def find_last_write_date(files: Sequence[DataFile]) -> datetime.date:
    def get_modified_date(file: DataFile) -> datetime.date:
        with file.location.translate_errors("check"):
            filesystem, path = file.location.open_filesystem()
            time: datetime.datetime = filesystem.modified(path)
        return time.astimezone(datetime.UTC).date()

    return max(
        ThreadExecutor(Control()).map(
            get_modified_date, files, is_io_bound=files[0].location.is_remote
        )
    )


def find_last_row_date(
    data: Dataset, column: str, client: Any, control: Control
) -> datetime.date | None:
    """Return the latest date. `data` must have a window on `column`, which excludes nulls."""
    with open_scan(data, [column], client=client, control=control) as scan:
        return max(scan.reduce(_LastDatePass([scan.filter], column), "dates"), default=None)


@dataclass(frozen=True)
class _LastDatePass:
    stages: Sequence[Stage]
    column: str

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> list[datetime.date]:
        return [_find_last_date(batch, self.column) for batch in items if batch.row_count]

    def merge(self, left: list[datetime.date], right: list[datetime.date]) -> list[datetime.date]:
        return sorted(left + right)[-1:]


def _find_last_date(batch: Batch, name: str) -> datetime.date:
    column = batch.columns[name]
    if is_text(column):
        last = pc.max(column.levels.take(np.unique(column.values))).as_py()
        try:
            return datetime.date.fromisoformat(last[:10])
        except ValueError:
            raise DataError(
                f"Column {name!r} contains {last!r:.40}, which is not a date such as 2026-12-31. "
                "Correct it, or choose another date_column."
            ) from None
    days = to_local_dates(column) if column.value_type == "timestamp" else column
    date: datetime.date = pa.scalar(int(days.values.max()), pa.date32()).as_py()
    return date


@dataclass(frozen=True)
class Score:
    """One model's totals on the rows that all models can score."""

    row_count: int
    # Rows that this model can score but another cannot.
    excluded_row_count: int
    deviance: float
    # One total, or one for each class.
    actual: Floats
    expected: Floats

    @property
    def actual_over_expected(self) -> Floats:
        return self.actual / np.where(self.expected == 0, np.nan, self.expected)


def score_models(
    results: Sequence[FitResult], data: Dataset, client: Any, control: Control
) -> list[Score]:
    """Score the models on the same rows: a level unseen by any one excludes its rows for all."""
    row_builders = [LabeledRowBuilder.from_result(result, "nan") for result in results]
    types = {
        name: result.types[name]
        for result in reversed(results)
        for name in result.scoring_spec.columns
    }
    with open_scan(data, list(types), expected_types=types, client=client, control=control) as scan:
        totals = scan.reduce(_JointScoringPass([scan.filter], row_builders), "hold-out")
    return [
        Score(int(total[0]), int(total[1]), float(total[2]), *total[3:].reshape(2, -1))
        for total in totals
    ]


@dataclass(frozen=True)
class _JointScoringPass:
    stages: Sequence[Stage]
    row_builders: Sequence[LabeledRowBuilder]

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> Floats:
        predictor = self.row_builders[0].predictor
        total_count = len(predictor.expanded_coef) + 1 if predictor.categorical_likelihood else 1
        totals = np.zeros((len(self.row_builders), 3 + 2 * total_count))
        for batch in items:
            labeled_by_model = [
                _build_labeled_rows(row_builder, batch) for row_builder in self.row_builders
            ]
            indices = [
                np.arange(batch.row_count)
                if labeled_rows.retained_indices is None
                else labeled_rows.retained_indices
                for labeled_rows in labeled_by_model
            ]
            common = np.bincount(np.concatenate(indices), minlength=batch.row_count) == len(
                labeled_by_model
            )
            for total, labeled_rows, retained_indices in zip(
                totals, labeled_by_model, indices, strict=True
            ):
                is_common = common[retained_indices]
                actual = (
                    (labeled_rows.y == class_index for class_index in range(total_count))
                    if predictor.categorical_likelihood
                    else [labeled_rows.y]
                )
                expected = (
                    labeled_rows.probabilities
                    if predictor.categorical_likelihood
                    else [labeled_rows.mean]
                )
                summands = (labeled_rows.terms.deviance, *actual, *expected)
                weighted = [
                    summand[is_common] @ labeled_rows.weight[is_common] for summand in summands
                ]
                total += [is_common.sum(), (~is_common).sum(), *weighted]
        return totals

    def merge(self, left: Floats, right: Floats) -> Floats:
        return left + right


def _build_labeled_rows(row_builder: LabeledRowBuilder, batch: Batch) -> LabeledRows:
    columns = {name: batch.columns[name] for name in row_builder.frame_builder.spec.columns}
    return row_builder(replace(batch, columns=columns))

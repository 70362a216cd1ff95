"""Goodness-of-fit statistics of a model on training or hold-out rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bigglm.core.arrays import Floats
from bigglm.core.columns import Batch
from bigglm.core.control import Control
from bigglm.errors import DataError
from bigglm.execution.dataset import Dataset
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.execution.scan import open_scan
from bigglm.fitting.result import FitResult
from bigglm.prediction.histogram import BinSketch
from bigglm.prediction.labeled_rows import LabeledRowBuilder
from bigglm.prediction.ranking import RATE_BIN_COUNT, compute_exposure_and_rate, compute_gini
from bigglm.prediction.undefined_counts import UndefinedCounts

# The 8 totals that `evaluate_model` unpacks, and (exposure, actual) binned by predicted rate.
_EvaluationSums = tuple[Floats, BinSketch]


def evaluate_model(
    result: FitResult, unseen: str, data: Dataset, client: Any, control: Control
) -> pd.Series:
    row_builder, columns = (
        LabeledRowBuilder.from_result(result, unseen),
        result.scoring_spec.columns,
    )
    with open_scan(
        data, columns, expected_types=result.types, client=client, control=control
    ) as scan:
        totals, rates = scan.reduce(_EvaluationPass([scan.filter], row_builder), "evaluate")
    nobs, negative_count, deviance, actual, expected, correct_weight, weight, non_estimable = totals
    UndefinedCounts(int(non_estimable)).emit_warnings("row", "The evaluation leaves out")
    require_evaluated_rows(nobs)
    statistics = {"nobs": nobs, "deviance": deviance, "mean_deviance": deviance / nobs}
    gini = compute_gini(rates, rates.sums[:, 0], rates.sums[:, 1], negative_count)
    statistics |= {"actual": actual, "expected": expected, "gini": gini.value}
    if row_builder.predictor.output_count > 2:
        statistics["actual"] = np.nan
    if row_builder.predictor.categorical_likelihood:
        statistics["accuracy"] = correct_weight / weight
    return pd.Series(statistics)


def require_evaluated_rows(nobs: float) -> None:
    if not nobs:
        raise DataError(
            "No rows are left to evaluate: all are filtered out, missing, unseen, non-estimable "
            "or of zero weight."
        )


@dataclass(frozen=True)
class _EvaluationPass:
    stages: Sequence[Stage]
    row_builder: LabeledRowBuilder

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> _EvaluationSums:
        totals, rates = np.zeros(8), BinSketch.create_empty(RATE_BIN_COUNT, 2)
        for labeled_rows in map(self.row_builder, items):
            weighted_sums = [
                values @ labeled_rows.weight
                for values in (labeled_rows.terms.deviance, labeled_rows.y, labeled_rows.mean)
            ]
            totals[:5] += np.array(
                [labeled_rows.frequency.sum(), np.count_nonzero(labeled_rows.y < 0), *weighted_sums]
            )
            if self.row_builder.predictor.categorical_likelihood:
                is_correct = labeled_rows.probabilities.argmax(axis=0) == labeled_rows.y
                totals[5:7] += is_correct @ labeled_rows.weight, labeled_rows.weight.sum()
            totals[7] += labeled_rows.undefined_counts.non_estimable
            exposure, rate = compute_exposure_and_rate(self.row_builder, labeled_rows)
            rates = rates.add_rows(
                rate, np.stack([exposure, labeled_rows.y * labeled_rows.weight], axis=1)
            )
        return totals, rates

    def merge(self, left: _EvaluationSums, right: _EvaluationSums) -> _EvaluationSums:
        return left[0] + right[0], left[1].merge(right[1])

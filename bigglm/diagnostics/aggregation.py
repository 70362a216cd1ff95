"""The pass that sums actual and expected values by factor level and by predictor bin."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigglm.core.arrays import Floats, Ints
from bigglm.core.columns import Batch
from bigglm.diagnostics.influence import InfluentialRows
from bigglm.diagnostics.predictors import FactorInteraction, PredictorVariable
from bigglm.diagnostics.sampling import compute_row_copies
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.formula.levels import to_factor
from bigglm.prediction.histogram import BinSketch
from bigglm.prediction.labeled_rows import LabeledRowBuilder, LabeledRows
from bigglm.prediction.ranking import RATE_BIN_COUNT, compute_exposure_and_rate, is_offset_exposure
from bigglm.prediction.residuals import Influence
lazy from bigglm.kernels.binning import add_level_sums

# Columns of the binned sums. VARIANCE is the variance of ACTUAL at unit dispersion.
ROWS, WEIGHT, EXPOSURE, ACTUAL, EXPECTED, VARIANCE, DEVIANCE, PEARSON = SUM_COLUMNS = range(8)
# Indices of `DiagnosticSums.counts`: unused rows, rows with a negative response, the null deviance,
# and non-estimable rows.
UNUSED, NEGATIVE, NULL_DEVIANCE, NON_ESTIMABLE = range(4)
_PREDICTOR_BINS, _CLASS_BINS = 2048, 4096


@dataclass
class BinnedSums:
    """Binned sums of the response, or of the indicator of one class."""

    fitted: BinSketch
    # Empty if the rate equals the fitted mean.
    rates: BinSketch
    # Per predictor: a BinSketch if numeric, else one row per level and a last for unseen levels.
    predictors: list[Any]
    interactions: list[Floats]

    @property
    def totals(self) -> Floats:
        with np.errstate(all="ignore"):
            return np.asarray(self.fitted.sums.sum(axis=0))

    def add_rows(
        self, mean: Floats, summands: Floats, values: Sequence[Any], cells: Sequence[Ints]
    ) -> None:
        self.fitted = self.fitted.add_rows(mean, summands)
        for index, (sums, row_keys) in enumerate(zip(self.predictors, values, strict=True)):
            if isinstance(sums, BinSketch):
                self.predictors[index] = sums.add_rows(row_keys, summands)
            else:
                add_level_sums(row_keys, summands, sums)
        for table, row_keys in zip(self.interactions, cells, strict=True):
            add_level_sums(row_keys, summands, table)

    def merge(self, other: BinnedSums) -> BinnedSums:
        pairs = zip(self.predictors, other.predictors, strict=True)
        return BinnedSums(
            self.fitted.merge(other.fitted),
            self.rates.merge(other.rates),
            [
                left.merge(right) if isinstance(left, BinSketch) else left + right
                for left, right in pairs
            ],
            list(map(np.add, self.interactions, other.interactions, strict=True)),
        )


@dataclass
class DiagnosticSums:
    """The pass's result. It grows with the predictors, levels, classes and work units."""

    counts: Floats
    binned_sums: list[BinnedSums]
    # Total weight by actual class (rows) and most probable class (columns).
    confusion: Floats
    influential_rows: InfluentialRows
    # The total frequency weight of each work unit.
    copies: list[float]


@dataclass(frozen=True)
class AggregationPass:
    stages: Sequence[Stage]
    row_builder: LabeledRowBuilder
    predictors: Sequence[PredictorVariable]
    interactions: Sequence[FactorInteraction]
    influence: Influence | None
    # The fitted null model's intercept for each linear predictor; empty without an intercept.
    null_intercepts: Floats

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> DiagnosticSums:
        predictor = self.row_builder.predictor
        table_count = len(predictor.expanded_coef) + 1 if predictor.categorical_likelihood else 1
        binned_sums = [
            self._create_empty_sums(
                _CLASS_BINS if predictor.categorical_likelihood else RATE_BIN_COUNT
            )
            for _ in range(table_count)
        ]
        sums = DiagnosticSums(
            np.zeros(4), binned_sums, np.zeros((table_count, table_count)), InfluentialRows(), [0.0]
        )
        for batch in items:
            labeled_rows = self.row_builder(batch)
            sums.counts[UNUSED] += batch.row_count - len(labeled_rows)
            sums.counts[NON_ESTIMABLE] += labeled_rows.undefined_counts.non_estimable
            sums.copies[0] += compute_row_copies(self.row_builder, batch).sum()
            if len(labeled_rows):
                self._add_rows(sums, labeled_rows)
        return sums

    def _create_empty_sums(self, max_bins: int) -> BinnedSums:
        rates, bins = (
            BinSketch.create_empty(bin_count, len(SUM_COLUMNS))
            for bin_count in (max_bins, _PREDICTOR_BINS)
        )
        predictor_sums = [
            np.zeros((predictor.factor.size + 1, len(SUM_COLUMNS))) if predictor.factor else bins
            for predictor in self.predictors
        ]
        return BinnedSums(
            rates,
            rates,
            predictor_sums,
            [
                np.zeros((interaction.size + 1, len(SUM_COLUMNS)))
                for interaction in self.interactions
            ],
        )

    def _add_rows(self, sums: DiagnosticSums, labeled_rows: LabeledRows) -> None:
        sums.counts[NEGATIVE] += np.count_nonzero(labeled_rows.y < 0)
        sums.counts[NULL_DEVIANCE] += self._compute_null_deviance(labeled_rows)
        values = [
            self._evaluate_predictor(predictor, labeled_rows) for predictor in self.predictors
        ]
        cells = [interaction.compute_cell_indices(values) for interaction in self.interactions]
        if self.influence:
            sums.influential_rows = sums.influential_rows.merge(
                InfluentialRows.from_rows(labeled_rows, self.influence)
            )
        if self.row_builder.predictor.categorical_likelihood:
            y, probabilities = labeled_rows.y.astype(np.int64), labeled_rows.probabilities
            np.add.at(sums.confusion, (y, probabilities.argmax(axis=0)), labeled_rows.weight)
            for class_index, (binned_sums, probability) in enumerate(
                zip(sums.binned_sums, probabilities, strict=True)
            ):
                deviance = np.where(y == class_index, labeled_rows.terms.deviance, 0)
                summands = _stack_summands(
                    labeled_rows,
                    labeled_rows.weight,
                    y == class_index,
                    probability,
                    probability * (1 - probability),
                    deviance,
                )
                binned_sums.add_rows(probability, summands, values, cells)
            return
        (binned_sums,), (exposure, rate) = (
            sums.binned_sums,
            compute_exposure_and_rate(self.row_builder, labeled_rows),
        )
        with np.errstate(all="ignore"):
            variance = labeled_rows.spec.family.variance(labeled_rows.mean)
        summands = _stack_summands(
            labeled_rows,
            exposure,
            labeled_rows.y,
            labeled_rows.mean,
            variance,
            labeled_rows.terms.deviance,
        )
        binned_sums.add_rows(labeled_rows.mean, summands, values, cells)
        if is_offset_exposure(self.row_builder.frame_builder.spec):
            binned_sums.rates = binned_sums.rates.add_rows(rate, summands)

    def _evaluate_predictor(self, predictor: PredictorVariable, labeled_rows: LabeledRows) -> Any:
        if not predictor.factor:
            return predictor.evaluate_batch(
                labeled_rows.batch, self.row_builder.frame_builder.transform_states
            )
        column = to_factor(labeled_rows.frame.variables[predictor.variables[0]])
        return predictor.factor.lookup_levels(column.levels).take(column.values)

    def _compute_null_deviance(self, labeled_rows: LabeledRows) -> float:
        categorical_likelihood, offset = (
            self.row_builder.predictor.categorical_likelihood,
            labeled_rows.frame.offset,
        )
        eta = np.zeros(labeled_rows.eta.shape) + (
            self.null_intercepts[:, None]
            if len(self.null_intercepts) > 1
            else self.null_intercepts.sum()
        )
        if offset is not None:
            eta = (
                categorical_likelihood.apply_offset(eta, offset)
                if categorical_likelihood
                else eta + offset
            )
        with np.errstate(all="ignore"):
            return float(replace(labeled_rows, eta=eta).terms.deviance @ labeled_rows.weight)

    def merge(self, left: DiagnosticSums, right: DiagnosticSums) -> DiagnosticSums:
        return DiagnosticSums(
            left.counts + right.counts,
            list(map(BinnedSums.merge, left.binned_sums, right.binned_sums, strict=True)),
            left.confusion + right.confusion,
            left.influential_rows.merge(right.influential_rows),
            left.copies + right.copies,
        )


def _stack_summands(
    labeled_rows: LabeledRows,
    exposure: Floats,
    y: Floats,
    mean: Floats,
    variance: Floats,
    deviance: Floats,
) -> Floats:
    with np.errstate(all="ignore"):
        squares = (y - mean) ** 2
        pearson = np.where(squares == 0, 0, squares / variance)
        weighted = [
            summand * labeled_rows.weight for summand in (y, mean, variance, deviance, pearson)
        ]
    return np.stack([labeled_rows.frequency, labeled_rows.weight, exposure, *weighted], axis=1)

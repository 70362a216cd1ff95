"""The pass that draws a seeded sample, and the Q-Q table of its residuals."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from bigglm.core.arrays import Floats, Ints
from bigglm.core.columns import Batch
from bigglm.execution.reduction import Stage, UnitContext
from bigglm.families.base import Family
from bigglm.families.quantile_residuals import NoDistributionError, compute_quantile_residuals
from bigglm.formula.evaluation import evaluate_expression
from bigglm.formula.operators import to_floats
from bigglm.prediction.labeled_rows import LabeledRowBuilder
from bigglm.prediction.residuals import compute_residuals

SAMPLE_ROWS = 50_000
_SEED, _MAX_POINTS = 0, 200


def compute_row_copies(row_builder: LabeledRowBuilder, batch: Batch) -> Floats:
    """Return each row's frequency weight (0 if invalid), even for rows the model cannot use."""
    node = row_builder.frame_builder.spec.freq_weights
    if node is None:
        return np.ones(batch.row_count)
    column = evaluate_expression(node, row_builder.predictor.convert_types(batch), {})
    values = to_floats(column)
    usable = np.isfinite(values) & (values > 0)
    return np.where(usable if column.missing is None else usable & ~column.missing, values, 0)


@dataclass(frozen=True)
class SamplingPass:
    """Draws one row from each stratum of `stride` rows, independently of file boundaries.

    The result has shape (5, rows): response, mean, prior weight, deviance residual and a uniform
    random number.
    """

    stages: Sequence[Stage]
    row_builder: LabeledRowBuilder
    # The total frequency weight before each work unit.
    starts: Floats
    stride: float

    def map_unit(self, items: Iterator[Batch], context: UnitContext) -> Floats:
        start, samples = self.starts[context.index], [np.empty((5, 0))]
        for batch in items:
            edges = start + np.append(0, np.cumsum(compute_row_copies(self.row_builder, batch)))
            start = edges[-1]
            strata = np.arange(edges[0] // self.stride, math.ceil(edges[-1] / self.stride))
            generator = np.random.Generator(
                np.random.PCG64(_SEED).advance(2 * int(edges[0] // self.stride))
            )
            offsets, uniform = generator.random((len(strata), 2)).T
            rows = np.searchsorted(edges, (strata + offsets) * self.stride, side="right") - 1
            is_in_batch = (rows >= 0) & (rows < batch.row_count)
            labeled_rows, uniform = (
                self.row_builder(batch.take(rows[is_in_batch])),
                uniform[is_in_batch],
            )
            prior = (
                np.ones(len(labeled_rows))
                if labeled_rows.frame.prior_weight is None
                else labeled_rows.frame.prior_weight
            )
            uniform = (
                uniform
                if labeled_rows.retained_indices is None
                else uniform[labeled_rows.retained_indices]
            )
            deviance = compute_residuals(labeled_rows, "deviance")
            samples.append(np.stack([labeled_rows.y, labeled_rows.mean, prior, deviance, uniform]))
        return np.hstack(samples)

    def merge(self, left: Floats, right: Floats) -> Floats:
        return np.hstack([left, right])


def select_ranks(count: int) -> Ints:
    """Return all ranks from 1 to `count`, or a subset at equal steps of the normal quantile."""
    if count <= _MAX_POINTS:
        return np.arange(1, count + 1)
    scores = np.linspace(-1, 1, _MAX_POINTS) * special.ndtri(1 - 0.5 / count)
    return np.unique(np.round(special.ndtr(scores) * count + 0.5).astype(int))


def build_qq_table(
    sample: Floats, family: Family, dispersion: float, is_complete: bool
) -> pd.DataFrame:
    """Tabulate sorted residuals, with the 95% range of standard normal order statistics."""
    y, mean, prior, deviance, uniform = sample[:, np.isfinite(sample[3])]
    notes = [] if is_complete else [f"From a seeded sample of {len(y):,} rows."]
    try:
        residual_type = "quantile"
        values = compute_quantile_residuals(family, y, mean, prior, dispersion, uniform)
        if family.support.closed and math.isfinite(family.support.low):
            notes.append("Residuals of counts and of zeros are randomised, with a fixed seed.")
    except NoDistributionError as reason:
        residual_type = "deviance"
        values = deviance / np.sqrt(dispersion)
        notes.append(
            f"There are no quantile residuals, as {reason}. These are scaled deviance residuals, "
            "which need not be normal even if the model is correct."
        )
    count = len(values)
    ranks = select_ranks(count)
    limits = (special.betaincinv(ranks, count + 1 - ranks, tail) for tail in (0.025, 0.975))
    table = pd.DataFrame(
        {
            "theoretical": special.ndtri((ranks - 0.5) / count),
            "residual": np.sort(values)[ranks - 1],
            **dict(zip(("low", "high"), map(special.ndtri, limits), strict=True)),
        },
        index=pd.Index(ranks, name="rank"),
    )
    table.attrs = {"residuals": residual_type, "approximate": " ".join(notes)}
    return table

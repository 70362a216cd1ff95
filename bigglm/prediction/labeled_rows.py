"""Rows with an observed response, together with a fitted model's values for them."""

import functools
from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Floats, Ints
from bigglm.core.columns import Batch
from bigglm.design.layout import EncodedColumns
from bigglm.design.model_frame import ModelFrame, ModelFrameBuilder
from bigglm.families.base import RowTerms
from bigglm.fitting.result import FitResult
from bigglm.prediction.predictor import Predictor
from bigglm.prediction.undefined_counts import UndefinedCounts
from bigglm.spec.model_spec import ModelSpec


@dataclass(frozen=True)
class LabeledRows:
    """The usable rows of one batch: complete, estimable and of positive weight."""

    spec: ModelSpec
    batch: Batch
    # Indices into the input batch, or None if all its rows are retained.
    retained_indices: Ints | None
    frame: ModelFrame
    columns: EncodedColumns
    # Includes the offset. Shape (rows,), or (predictors, rows) for a categorical family.
    eta: Floats
    # Counts the excluded rows.
    undefined_counts: UndefinedCounts

    def __len__(self) -> int:
        return len(self.frame)

    @functools.cached_property
    def y(self) -> Floats:
        return self.frame.y.astype(np.float64, copy=False)

    @functools.cached_property
    def weight(self) -> Floats:
        """The prior weight times the frequency."""
        return np.ones(len(self)) if (weight := self.frame.weight) is None else weight

    @functools.cached_property
    def frequency(self) -> Floats:
        return np.ones(len(self)) if self.frame.frequency is None else self.frame.frequency

    @functools.cached_property
    def probabilities(self) -> Floats:
        """Class probabilities (classes, rows) of a categorical family. `y` is a class index."""
        with np.errstate(all="ignore"):
            return self.spec.family.predict_response(self.spec.link, self.eta)

    @functools.cached_property
    def mean(self) -> Floats:
        """The fitted mean. For two classes, the probability of the second; for more, NaN."""
        if self.spec.family.has_classes:
            return self.probabilities[1] if len(self.eta) == 1 else np.full(len(self), np.nan)
        with np.errstate(all="ignore"):
            return self.spec.link.inverse(self.eta)

    @functools.cached_property
    def terms(self) -> RowTerms:
        """Likelihood terms at unit weight. The deviance is infinite for a mean out of range."""
        with np.errstate(all="ignore"):
            return self.spec.family.evaluate_rows(self.spec.link, self.y, self.eta)


@dataclass(frozen=True)
class LabeledRowBuilder:
    """Maps a `Batch` with the columns `frame_builder.spec.columns` to `LabeledRows`."""

    frame_builder: ModelFrameBuilder
    predictor: Predictor

    @classmethod
    def from_result(cls, result: FitResult, unseen: str = "error") -> LabeledRowBuilder:
        frame_builder = ModelFrameBuilder(
            result.scoring_spec, result.design.transform_states, result.response_levels
        )
        return cls(frame_builder, Predictor.from_result(result, "link", unseen, offset=False))

    def __call__(self, batch: Batch) -> LabeledRows:
        batch, retained_indices = self.predictor.convert_types(batch), None
        frame, skipped = self.frame_builder.build_frame(batch)
        if skipped is not None:
            batch = batch.take(retained_indices := np.flatnonzero(~skipped))
        columns, unseen = self.predictor.encode_variables(frame.variables, batch, None)
        unseen, undefined = self.predictor.skip_non_estimable(columns, len(frame), unseen)
        if unseen is not None and unseen.any():
            valid_indices = np.flatnonzero(~unseen)
            batch, frame, columns = (
                batch.take(valid_indices),
                frame.take(valid_indices),
                columns.take(valid_indices),
            )
            retained_indices = (
                valid_indices if retained_indices is None else retained_indices[valid_indices]
            )
        eta = self.predictor.apply_offset(
            self.predictor.multiply_columns(columns, len(frame)), frame.offset
        )
        return LabeledRows(
            self.frame_builder.spec, batch, retained_indices, frame, columns, eta, undefined
        )

"""Compute a fitted model's linear predictor on new rows, with the encoding of the fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bigglm.core.arrays import Floats, Mask
from bigglm.core.column_types import Types
from bigglm.core.columns import Batch, Column, union_masks
from bigglm.design.factors import MISSING_LABEL, Factor
from bigglm.design.layout import EncodedColumns
from bigglm.design.matrix import ColumnPointers, DesignMatrix
from bigglm.design.model_frame import require_finite, sum_offsets, to_design_variable
from bigglm.errors import DataError, UsageError, format_list, require_choice
from bigglm.families.links import Link
from bigglm.fitting.categorical_likelihood import CategoricalLikelihood
from bigglm.fitting.result import FitResult
from bigglm.formula.evaluation import evaluate_expression
from bigglm.formula.fitted_types import build_changed_type_error, convert_batch
from bigglm.formula.levels import to_factor
from bigglm.formula.nodes import Node, get_column_names
from bigglm.formula.operators import is_text
from bigglm.prediction.estimability import EstimabilityCheck
from bigglm.prediction.undefined_counts import UndefinedCounts


@dataclass(frozen=True)
class Predictor:
    """The part of a fit result that prediction needs. It is sent to every worker."""

    matrix: DesignMatrix
    # Shape (expanded size,), or (predictors, expanded size) for a categorical family.
    expanded_coef: Floats
    offsets: tuple[Node, ...]
    link: Link | None
    types: Types
    unseen: str
    categorical_likelihood: CategoricalLikelihood | None = None
    # None for a model of full rank, or to score rows whether or not they are estimable.
    estimability: EstimabilityCheck | None = None

    @classmethod
    def from_result(cls, result: FitResult, scale: str, unseen: str, offset: bool) -> Predictor:
        require_choice("type of prediction", scale, ("response", "link"))
        require_choice("value for unseen:", unseen, ("error", "nan", "baseline"))
        if not isinstance(offset, bool | np.bool_):
            raise UsageError(
                "offset must be True, which evaluates the model's offset on the data, or False, "
                f"not {offset!r:.80}."
            )
        categorical_likelihood = (
            result.likelihood if isinstance(result.likelihood, CategoricalLikelihood) else None
        )
        expanded_coef = result.predictors_design.expand_coefficients(result.coefficients.centred)
        return cls(
            result.matrix,
            np.stack(expanded_coef) if categorical_likelihood else expanded_coef[0],
            result.spec.offsets if offset else (),
            result.spec.link if scale == "response" else None,
            result.types,
            unseen,
            categorical_likelihood,
            EstimabilityCheck.from_result(result),
        )

    @property
    def columns(self) -> list[str]:
        return get_column_names(*self.matrix.layout.design.formula.variables, *self.offsets)

    @property
    def predictor_count(self) -> int:
        return len(self.expanded_coef) if self.categorical_likelihood else 1

    @property
    def output_count(self) -> int:
        """The number of class probabilities, or 1 for a scalar mean."""
        return self.predictor_count + bool(self.categorical_likelihood)

    def predict(self, batch: Batch) -> tuple[Floats, UndefinedCounts]:
        eta, _, counts = self.compute_linear_predictor(batch)
        return self.to_output_scale(eta), counts

    def to_output_scale(self, eta: Floats) -> Floats:
        with np.errstate(all="ignore"):
            if self.categorical_likelihood and self.link:
                is_defined = ~np.isnan(eta).any(axis=0)
                return np.where(
                    is_defined,
                    self.categorical_likelihood.family.predict_response(
                        self.link, np.nan_to_num(eta)
                    ),
                    np.nan,
                )
            return eta if self.link is None else self.link.inverse(eta)

    def compute_linear_predictor(
        self, batch: Batch, overrides: Mapping[Node, Column] | None = None
    ) -> tuple[Floats, EncodedColumns, UndefinedCounts]:
        """Return the linear predictor (NaN if undefined), the encoded rows and the NaN counts.

        `overrides` has the values of variables that are not to be evaluated from `batch`.
        """
        design, batch = self.matrix.layout.design, self.convert_types(batch)
        nodes = (*design.formula.variables, *self.offsets)
        values = {
            node: evaluate_expression(node, batch, design.transform_states) for node in nodes
        } | {**(overrides or {})}
        missing = union_masks(*(column.missing for column in values.values()))
        for node, column in values.items():
            require_finite(node, column, batch, missing)
        variables = [to_design_variable(values[node]) for node in design.formula.variables]
        columns, skipped = self.encode_variables(variables, batch, missing)
        eta = self.multiply_columns(columns, batch.row_count)
        skipped, counts = self.skip_non_estimable(columns, batch.row_count, skipped)
        if skipped is not None:
            eta[..., skipped] = np.nan
        with np.errstate(all="ignore"):
            return self.apply_offset(eta, sum_offsets(self.offsets, values)), columns, counts

    def skip_non_estimable(
        self, columns: EncodedColumns, row_count: int, skipped: Mask | None
    ) -> tuple[Mask | None, UndefinedCounts]:
        """Add the non-estimable rows to `skipped`, and count those that were not in it."""
        if self.estimability is None:
            return skipped, UndefinedCounts()
        mask = self.estimability.find_non_estimable(columns, row_count)
        mask = mask if skipped is None else mask & ~skipped
        return union_masks(skipped, mask), UndefinedCounts(int(mask.sum()))

    def apply_offset(self, eta: Floats, offset: Floats | None) -> Floats:
        if self.categorical_likelihood:
            return self.categorical_likelihood.apply_offset(eta, offset)
        return eta if offset is None else eta + offset

    def convert_types(self, batch: Batch) -> Batch:
        """Return `batch` with each column converted to the type and units of the fit."""
        return convert_batch(batch, self.types)

    def multiply_columns(self, columns: EncodedColumns, row_count: int) -> Floats:
        """Return the linear predictor without the offset."""
        if self.categorical_likelihood:
            return self.categorical_likelihood.compute_predictors(
                columns, list(self.expanded_coef), row_count
            )
        return self.matrix.multiply_rows(
            ColumnPointers.from_columns(columns), self.expanded_coef, 0, row_count
        )

    def encode_variables(
        self, variables: Sequence[Column], batch: Batch, skipped: Mask | None
    ) -> tuple[EncodedColumns, Mask | None]:
        """Return the encoded rows, and `skipped` plus, if `unseen="nan"`, the unseen levels."""
        layout, levels, variables = self.matrix.layout, {}, list(variables)
        for index, factor in enumerate(layout.design.variables):
            name, column = layout.design.formula.variables[index].text, variables[index]
            if is_text(column) != (isinstance(factor, Factor) and factor.is_text):
                actual_type = "text" if is_text(column) else "numbers"
                raise build_changed_type_error(name, actual_type, batch.origins[0][0])
            if not isinstance(factor, Factor):
                continue
            column = variables[index] = to_factor(column)
            levels[index] = factor.lookup_levels(column.levels)
            if self.unseen != "baseline" and (levels[index] < 0).any():
                is_unseen = (levels[index] < 0)[column.values]
                is_unseen = is_unseen if skipped is None else is_unseen & ~skipped
                if self.unseen == "error" and is_unseen.any():
                    raise _build_unseen_level_error(name, column, is_unseen, batch)
                skipped = union_masks(skipped, is_unseen)
        with np.errstate(all="ignore"):
            return layout.encode_columns(variables, levels, batch.row_count), skipped


def _build_unseen_level_error(
    name: str, column: Column, is_unseen: Mask, batch: Batch
) -> DataError:
    levels = column.levels.take(np.unique(column.values[is_unseen])).to_pylist()
    level_list = format_list([MISSING_LABEL if level is None else repr(level) for level in levels])
    return DataError(
        f"{name} has levels in {batch.get_source_file(int(is_unseen.argmax()))} that the model "
        f"has not seen: {level_list}. Pass unseen='nan' or 'baseline' (--unseen), or refit with "
        "these levels."
    )

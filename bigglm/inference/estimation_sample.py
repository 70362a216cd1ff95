"""The estimation sample: the rows that pass a model's `where` and that a fit would use."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bigglm.core.control import Control
from bigglm.errors import DataError
from bigglm.execution.dataset import Dataset
from bigglm.execution.scan import Scan, open_scan
from bigglm.fitting.result import FitResult
from bigglm.formula.nodes import Literal, get_column_names
from bigglm.prediction.labeled_rows import LabeledRowBuilder


@contextlib.contextmanager
def open_estimation_sample(
    result: FitResult, data: Dataset, client: Any, control: Control, reread_count: int | None = None
) -> Iterator[tuple[Scan, LabeledRowBuilder]]:
    """Yield a scan and its row builder. The data may lack the response's columns."""
    row_builder = LabeledRowBuilder.from_result(result)
    # Non-estimable rows belong to the sample too; callers test their own results.
    row_builder = replace(row_builder, predictor=replace(row_builder.predictor, estimability=None))
    if set(get_column_names(*result.spec.response)).isdisjoint(data.get_column_names()):
        row_builder = remove_response(row_builder)
    with open_scan(
        data, row_builder.frame_builder.spec.columns, where=result.spec.where,
        expected_types=result.types, reread_count=reread_count, client=client, control=control,
    ) as scan:  # fmt: skip
        yield scan, row_builder


def remove_response(row_builder: LabeledRowBuilder, is_weighted: bool = True) -> LabeledRowBuilder:
    spec = replace(row_builder.frame_builder.spec, response=(Literal(1),))
    if not is_weighted:
        spec = replace(spec, weights=None, freq_weights=None)
    return replace(
        row_builder,
        frame_builder=replace(row_builder.frame_builder, spec=spec, response_levels=None),
    )


def require_rows(row_count: float, result: FitResult) -> None:
    if not row_count:
        where = result.spec.arguments.where
        raise DataError(
            "No rows are left: all are filtered out, missing or of zero weight."
            + (f" The model's filter where={where!r} also applies here." if where else "")
        )

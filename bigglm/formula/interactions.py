"""R's `interaction`: one factor with a level for each combination, the first varying fastest."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigglm.core.arrays import Floats
from bigglm.core.columns import Column, select_code_dtype, union_masks
from bigglm.core.serialization import Record
from bigglm.formula.casts import convert_to_text, format_level
from bigglm.formula.levels import to_factor
from bigglm.formula.operators import OperandError
from bigglm.formula.sketches import TransformFitGenerator

MAX_COMBINATIONS = 100_000
_COMBINATION_LIMIT_MESSAGE = (
    f"has more than {MAX_COMBINATIONS:,} combinations, which is the limit. Write a:b"
)


@dataclass(frozen=True)
class DistinctLevels(Record):
    """The levels that occur, and their declared order if all the rows agree on one."""

    values: tuple[Any, ...] = ()
    order: tuple[Any, ...] | None = None

    def summarize(self, values: Column | Floats, counts: Floats | None) -> DistinctLevels:
        if not isinstance(values, Column):
            return DistinctLevels()
        factor = to_factor(values)
        present = factor.levels.take(np.unique(factor.values))
        if present.null_count:
            raise OperandError('cannot combine factors that have missing="level". Write a:b')
        order = tuple(factor.levels.to_pylist()) if factor.has_declared_order else None
        return DistinctLevels(tuple(present.to_pylist()), order)

    def merge(self, other: DistinctLevels) -> DistinctLevels:
        if not (self.values and other.values):
            return self if self.values else other
        values = tuple(dict.fromkeys((*self.values, *other.values)))
        if len(values) > MAX_COMBINATIONS:
            raise OperandError(_COMBINATION_LIMIT_MESSAGE)
        return DistinctLevels(values, self.order if self.order == other.order else None)


def fit_levels() -> TransformFitGenerator:
    (levels,) = yield [DistinctLevels()]
    if not levels.values:
        raise OperandError("has no non-missing values")
    present = set(levels.values)
    return {"values": [value for value in levels.order or sorted(present) if value in present]}


@functools.lru_cache(maxsize=32)
def _build_labels(labels: tuple[tuple[str, ...], ...], separator: str) -> pa.Array:
    if math.prod(map(len, labels)) > MAX_COMBINATIONS:
        raise OperandError(_COMBINATION_LIMIT_MESSAGE)
    joined = [separator.join(cell[::-1]) for cell in itertools.product(*labels[::-1])]
    if len(set(joined)) < len(joined):
        raise OperandError('gives two combinations the same name. Choose another sep=, such as "|"')
    return pa.array(joined, pa.string())


def combine_factors(*arguments: Any) -> Column:
    """The arguments are the factors, and then the options `sep`, `drop` and `levels`."""
    *columns, separator, _, levels = arguments
    if not isinstance(separator, str):
        raise OperandError("needs text for sep")
    fitted_labels = _build_labels(
        tuple(tuple(map(format_level, factor)) for factor in levels), separator
    )
    factors = list(map(convert_to_text, columns))
    codes = np.broadcast_arrays(*(np.atleast_1d(factor.values) for factor in factors))
    texts = [
        factor.levels.fill_null("").take(factor_codes)
        for factor, factor_codes in zip(factors, codes, strict=True)
    ]
    encoded = pc.binary_join_element_wise(*texts, separator).dictionary_encode()
    missing = union_masks(*(factor.missing for factor in factors))
    undefined = union_masks(*(factor.undefined for factor in factors))
    # Combinations that were not fitted come last. The placeholders of missing rows are not levels.
    invalid, indices = union_masks(missing, undefined), encoded.indices.to_numpy()
    present = encoded.dictionary.take(np.unique(indices if invalid is None else indices[~invalid]))
    labels = pa.concat_arrays(
        [fitted_labels, present.filter(pc.invert(pc.is_in(present, fitted_labels))).sort()]
    )
    recoded = pc.index_in(encoded.dictionary, labels).fill_null(0).to_numpy()
    values = recoded.astype(select_code_dtype(len(labels)))[indices]
    return Column("factor", values, missing, undefined, labels, True)

"""Convert columns to factors, and match levels by value."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigglm.core.arrays import Array
from bigglm.core.columns import Column, select_code_dtype, shorten_floats, union_masks
from bigglm.formula.operators import (
    OperandError,
)


def to_factor(x: Column) -> Column:
    """Convert a column of any type to level codes and levels."""
    if x.value_type == "factor":
        return x
    if x.value_type == "boolean":
        return replace(
            x, value_type="factor", values=x.values.view(np.uint8), levels=_BOOLEAN_LEVELS
        )
    if x.values.ndim > 1:
        raise OperandError("cannot make a factor of a basis of several columns")
    values, undefined = np.atleast_1d(x.values), x.find_invalid_rows()
    if values.dtype.kind == "f":
        values = np.where(np.isfinite(values), values, 0.0) + np.float64(0)  # -0.0 joins 0.0
    encoded = pa.array(values).dictionary_encode()
    levels, indices = encoded.dictionary, encoded.indices.to_numpy()
    if x.value_type == "date":
        levels = levels.cast(pa.date32()).cast(pa.string())
    elif x.value_type == "timestamp":
        microseconds = np.round(levels.to_numpy() * 1e6).astype(np.int64)
        timestamp_texts = pa.array(microseconds, pa.timestamp("us", x.zone)).cast(pa.string())
        levels = pc.replace_substring(timestamp_texts, ".000000", "")
    elif values.dtype.kind == "f":
        shortened = shorten_floats(levels).dictionary_encode()
        levels, indices = shortened.dictionary, shortened.indices.to_numpy()[indices]
    elif values.dtype != np.uint64:
        levels = levels.cast(pa.int64())
    codes = indices.astype(select_code_dtype(len(levels))).reshape(x.values.shape)
    return Column("factor", codes, x.missing, undefined, levels)


_BOOLEAN_LEVELS = pa.array([False, True])


def build_grouping_factor(*columns: Column) -> Column:
    """Build a factor with one level, labeled "a:b", for each observed combination."""
    if len(columns) == 1:
        return to_factor(columns[0])
    factors = list(map(to_factor, columns))
    texts = [
        pc.replace_substring_regex(
            _format_levels(factor.levels).fill_null(""), r"([:\\])", r"\\\1"
        ).take(np.atleast_1d(factor.values))
        for factor in factors
    ]
    joined = pc.binary_join_element_wise(*texts, ":").dictionary_encode()
    codes = joined.indices.to_numpy().astype(select_code_dtype(len(joined.dictionary)))
    missing, undefined = (
        union_masks(*(getattr(factor, name) for factor in factors))
        for name in ("missing", "undefined")
    )
    return Column("factor", codes, missing, undefined, joined.dictionary)


def _format_levels(levels: pa.Array) -> pa.Array:
    """Return text that depends on a number's value alone: Arrow casts the float 1e10 to "1e+10"."""
    texts = levels.cast(pa.string())
    if not pa.types.is_floating(levels.type):
        return texts
    is_integer = pc.and_(pc.equal(pc.floor(levels), levels), pc.less(pc.abs(levels), 2.0**63))
    integers = pc.if_else(is_integer, levels, 0.0).cast(pa.int64(), safe=False)
    return pc.if_else(is_integer, integers.cast(pa.string()), texts)


def find_level_indices(levels: pa.Array, reference_levels: pa.Array) -> Array:
    """Return each level's index in `reference_levels`, or -1. Numbers match by value."""
    if levels.type != reference_levels.type:
        # Neither int64 nor uint64 contains the other's range, and float64 would merge long IDs.
        are_integers = pa.types.is_integer(levels.type) and pa.types.is_integer(
            reference_levels.type
        )
        common_type = pa.decimal128(20) if are_integers else pa.float64()
        levels, reference_levels = (
            side.cast(common_type, safe=False) for side in (levels, reference_levels)
        )
    return np.asarray(pc.index_in(levels, reference_levels).fill_null(-1))

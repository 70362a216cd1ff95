"""Lossless conversion of Arrow columns to the type in which they are read."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bigglm.core.column_types import TIME_TYPE_NAMES, Type, to_column_type
from bigglm.core.columns import TICKS_PER_SECOND, Column, from_arrow
from bigglm.errors import DataError
from bigglm.formula.fitted_types import convert_times
from bigglm.io.schemas import PERIOD_EXTENSION, infer_type, is_text_type

_ARROW_TYPES = {
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "text": pa.string(),
    "category": pa.string(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
}


def decode_column(values: pa.ChunkedArray, target: Type, name: str, file: str) -> Column:
    """Return Arrow `values` as a column of type `target`; `name` and `file` are for messages."""
    column = from_arrow(cast_to_type(values, target, name, file))
    if target in TIME_TYPE_NAMES:
        return convert_times(column, target, name, file)
    is_declared = to_column_type(target).has_declared_order and pa.types.is_dictionary(values.type)
    if is_declared and _have_same_order(values.chunks):
        return replace(column, has_declared_order=True, is_nominal=not values.type.ordered)
    return column


def _have_same_order(chunks: Iterable[pa.DictionaryArray]) -> bool:
    """Whether all chunks that have levels list the same ones in the same order."""
    orders = [chunk.dictionary for chunk in chunks if len(chunk.dictionary)]
    return all(order.equals(orders[0]) and not order.null_count for order in orders)


def cast_to_type(column: pa.ChunkedArray, target: Type, name: str, file: str) -> pa.ChunkedArray:
    """Cast `column` to an Arrow type that `from_arrow` accepts, or raise `DataError`."""
    try:
        return _cast_column(column, target)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        remedy = f"choose the type with types={{{name!r}: 'text'}} (--type {name}=text)"
        if target in ("text", "category"):
            remedy = "store raw bytes in hexadecimal"
        raise DataError(
            f"Cannot read column {name!r} of {file} as {target}: {error}. Correct the value, or "
            f"{remedy}."
        ) from None


def unify_arrow_types(dtypes: Iterable[pa.DataType]) -> pa.DataType | None:
    """Return the Arrow type that represents all `dtypes` without loss, or None."""
    schemas = [pa.schema({"column": _normalize_arrow_type(dtype)}) for dtype in dtypes]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def select_passthrough_type(
    shared_type: pa.DataType | None, fallback_type: Type | None
) -> pa.DataType:
    """Return the Arrow type that the files share, or else the one for `fallback_type`."""
    return (
        _ARROW_TYPES[fallback_type or "text"]
        if shared_type is None or shared_type == pa.null()
        else _normalize_arrow_type(shared_type)
    )


def _normalize_arrow_type(dtype: pa.DataType) -> pa.DataType:
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    # Arrow's `take` does not support view types.
    if pa.types.is_string_view(dtype):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(dtype) else dtype


def cast_passthrough(
    column: pa.ChunkedArray, dtype: pa.DataType, name: str, file: str
) -> pa.ChunkedArray:
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), dtype)])
    try:
        return column.cast(dtype)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DataError(f"Cannot copy column {name!r} of {file} as {dtype}: {error}.") from None


def _cast_column(column: pa.ChunkedArray, target: Type) -> pa.ChunkedArray:
    dtype, types = column.type, pa.types
    if target == "number" and dtype in (pa.float64(), pa.float32()):
        return column
    if isinstance(dtype, pa.BaseExtensionType):
        storage = pa.chunked_array([chunk.storage for chunk in column.chunks], dtype.storage_type)
        if dtype.extension_name == PERIOD_EXTENSION:
            storage = _format_periods(storage, dtype.freq)
        return _cast_column(
            _format_uuids(storage) if dtype.extension_name == "arrow.uuid" else storage, target
        )
    if column.null_count == len(column):
        level_type = to_column_type(target).storage if target == "category" else None
        column = pa.chunked_array([pa.nulls(len(column), _ARROW_TYPES[level_type or target])])
        dtype = column.type
    if target in ("text", "category"):
        return _encode_dictionary(column, keep_numbers=target == "category")
    if types.is_dictionary(dtype):
        return _cast_column(column.cast(dtype.value_type), target)
    if is_text_type(dtype):
        column = column.cast(pa.string())
    elif types.is_duration(dtype):
        ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
        column = pc.divide(ticks, TICKS_PER_SECOND[dtype.unit])
    elif types.is_decimal(dtype) and dtype.scale > 0:
        column = _round_to_floats(column)
    elif types.is_decimal(dtype) and target == "number":
        # Integers that a float cannot represent would merge as levels; the checked casts reject
        # them.
        column = column.cast(pa.int64())
    elif target == "integer" and infer_type(dtype) == target:
        return column.cast(pa.int64()) if types.is_decimal(dtype) else column
    elif target in TIME_TYPE_NAMES and (types.is_timestamp(dtype) or types.is_date(dtype)):
        # `convert_times` converts between the two, in the right time zone.
        return column if types.is_timestamp(dtype) else column.cast(pa.date32())
    return column.cast(_ARROW_TYPES[target])


def _format_periods(ordinals: pa.ChunkedArray, frequency: str) -> pa.ChunkedArray:
    """Return periods as pandas prints them, such as "2024Q3", which sorts chronologically."""
    encoded = ordinals.combine_chunks().dictionary_encode()
    periods = pd.PeriodIndex.from_ordinals(encoded.dictionary.to_numpy(), freq=frequency)
    labels = pa.array(list(periods.astype(str)), pa.string())
    return pa.chunked_array([pa.DictionaryArray.from_arrays(encoded.indices, labels)])


def _format_uuids(uuids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Format 16-byte UUIDs in the canonical 8-4-4-4-12 hexadecimal form."""
    filled = uuids.fill_null(bytes(16)).combine_chunks()
    raw = np.frombuffer(filled.buffers()[1], np.uint8)[16 * filled.offset :][: 16 * len(filled)]
    digits = np.frombuffer(raw.tobytes().hex().encode(), np.uint8).reshape(-1, 32)
    characters = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1)
    texts = pa.array(characters.reshape(-1).view("S36")).cast(pa.string())
    return pc.if_else(uuids.is_valid(), texts, None)


def _round_to_floats(decimals: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert decimals to the nearest float64, which Arrow's cast does not guarantee."""
    dtype = decimals.type
    unscaled = getattr(pa, f"decimal{dtype.bit_width}")(dtype.precision, 0)
    digits = pa.chunked_array([chunk.view(unscaled) for chunk in decimals.chunks])
    digits = digits.cast(pa.float64())
    # A division rounds only once, provided that both operands are exact.
    if dtype.scale <= 22 and pc.max(pc.abs(digits)).as_py() < 2**53:
        return pc.divide(digits, 10.0**dtype.scale)
    return decimals.cast(pa.string()).cast(pa.float64())


def _encode_dictionary(column: pa.ChunkedArray, keep_numbers: bool) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type) and any(
        chunk.dictionary.null_count for chunk in column.chunks
    ):
        # Arrow cannot unify dictionaries that contain a null.
        column = column.cast(column.type.value_type)
    if not pa.types.is_dictionary(column.type):
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        column = column.dictionary_encode()
    value_dtype = column.type.value_type
    if value_dtype == pa.string():
        return column
    value_type_name = infer_type(value_dtype)
    level_dtype = _ARROW_TYPES[
        value_type_name
        if keep_numbers and value_type_name in ("integer", "number", "boolean")
        else "text"
    ]
    return column.cast(pa.dictionary(pa.int32(), level_dtype))

"""Validate the contents of a model file, because the kernels do not check array bounds."""

from typing import Any

import pyarrow as pa

from bigglm.core.arrays import Array
from bigglm.core.columns import normalize_text, shorten_floats

_LEVEL_TYPES = ("string", "int64", "uint64", "double", "bool")


def require_valid(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def decode_levels(type_name: str, values: list[Any]) -> pa.Array:
    require_valid(type_name in _LEVEL_TYPES, "a factor is of an unknown type")
    # Format 2 stored levels without Unicode or float normalization.
    return shorten_floats(normalize_text(pa.array(values, pa.type_for_alias(type_name))))


def get_array(
    arrays: dict[str, Array], name: str, *shape: int | None, dtype: type = float
) -> Array:
    """Return `arrays[name]` after validating it. None in `shape` matches any length."""
    values = arrays[name]
    has_shape = values.ndim == len(shape) and all(
        expected in (None, actual) for expected, actual in zip(shape, values.shape, strict=True)
    )
    require_valid(
        values.dtype == dtype and has_shape, f"the array {name} does not match the formula"
    )
    return values

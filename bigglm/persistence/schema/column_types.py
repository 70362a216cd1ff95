"""Serialize the types of a model's columns."""

from typing import Any

from bigglm.core.column_types import TYPE_NAMES, ColumnType, Types, to_column_type
from bigglm.persistence.validation import require_valid


def encode_types(types: Types) -> dict[str, Any]:
    dtypes = {name: to_column_type(dtype) for name, dtype in types.items()}
    return {
        "types": {name: str(dtype) for name, dtype in dtypes.items()},
        "time_zones": {
            name: dtype.zone for name, dtype in dtypes.items() if dtype.zone is not None
        },
        "storage_types": {
            name: dtype.storage for name, dtype in dtypes.items() if dtype.storage is not None
        },
    }


def decode_types(document: dict[str, Any]) -> Types:
    """Invert `encode_types`. Format 2 has only the names, so each column keeps its own zone."""
    zones, storages = document.get("time_zones", {}), document.get("storage_types", {})
    require_valid(
        all(name in TYPE_NAMES for name in document["types"].values()), "a type is unknown"
    )
    require_valid(all(isinstance(zone, str) for zone in zones.values()), "a time zone is not text")
    return {
        column: ColumnType(name, zones.get(column), storages.get(column))
        for column, name in document["types"].items()
    }

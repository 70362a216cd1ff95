"""The type of a column across all files, as a model records it."""

from collections.abc import Mapping
from typing import Self

TYPE_NAMES = ("integer", "number", "boolean", "text", "category", "date", "timestamp")
TIME_TYPE_NAMES = ("date", "timestamp")

# Values of `ColumnType.zone` that name no time zone.
NAIVE_ZONE, MIXED_ZONES = "", "(mixed)"
_UTC_ALIASES = ("Etc/UTC", "+00:00", "Z", "GMT", "Etc/GMT", "utc")

# One of `TYPE_NAMES`, or a `ColumnType` if its attributes are known.
type Type = str
type Types = Mapping[str, Type]


class ColumnType(str):
    """A type name, with the attributes that decide how values are interpreted.

    It compares and hashes as its name. An attribute is None where it is not known.

    Attributes
    ----------
    zone : str or None
        A timestamp's time zone, `NAIVE_ZONE` or `MIXED_ZONES`. For a date, the zone of the
        timestamps that `types=` converted to it.
    storage : str or None
        For a number: "float64", "float32" or "duration" (in seconds). For a category: the type
        name of its levels. For a date or timestamp: "date" if some files store dates.
    has_declared_order : bool
        Whether the user chose the order of a category's dictionary.
    """

    zone: str | None
    storage: str | None
    has_declared_order: bool

    def __new__(
        cls,
        name: str,
        zone: str | None = None,
        storage: str | None = None,
        has_declared_order: bool = False,
    ) -> Self:
        self = super().__new__(cls, name)
        self.zone, self.storage = normalize_zone(zone), storage
        self.has_declared_order = has_declared_order
        return self

    def get_key(self) -> tuple[str, str | None, str | None, bool]:
        """Return the constructor's arguments, which distinguish types of one name."""
        return str(self), self.zone, self.storage, self.has_declared_order

    def format_option(self) -> str:
        """Return the type as a value of the `types` argument, such as "timestamp[UTC]"."""
        return f"{self}[{self.zone}]" if self.zone else str(self)


def to_column_type(dtype: Type) -> ColumnType:
    return dtype if isinstance(dtype, ColumnType) else ColumnType(dtype)


def normalize_zone(zone: str | None) -> str | None:
    return "UTC" if zone in _UTC_ALIASES else zone

"""Text that holds ISO 8601 dates, such as the key of `day=2025-01-05`, as an operand of dates."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigglm.core.columns import Column

# The optional time has no offset, so the date does not depend on a time zone.
_ISO_DATE = r"^(?P<date>\d{4}-\d\d-\d\d)(?:[ T]\d\d(?::\d\d(?::\d\d(?:\.\d+)?)?)?)?$"


def parse_date_text(column: Column) -> Column:
    """Return `column` as dates if it is text and every value is an ISO date, else unchanged."""
    if column.value_type != "factor" or not pa.types.is_string(column.levels.type):
        return column
    is_present = np.ones(column.values.shape, bool) if column.missing is None else ~column.missing
    is_used = np.bincount(column.values[is_present], minlength=max(len(column.levels), 1)) > 0
    used_levels = column.levels.take(np.flatnonzero(is_used))
    try:
        dates = pc.struct_field(pc.extract_regex(used_levels, _ISO_DATE), "date").cast(pa.date32())
    except pa.ArrowInvalid:
        return column
    if dates.null_count:
        return column
    days = np.zeros(len(is_used), np.int32)
    days[is_used] = dates.cast(pa.int32()).to_numpy()
    values = np.asarray(days[np.where(is_present, column.values, 0)])
    return Column("date", values, column.missing, column.undefined)

"""Calendar functions of dates and timestamps."""

import pyarrow.compute as pc

from bigglm.core.columns import Column
from bigglm.formula.date_text import parse_date_text
from bigglm.formula.operators import (
    OperandError,
    build_derived_column,
)
from bigglm.formula.time_zones import to_arrow_timestamps


def extract_calendar_field(field_name: str, x: Column) -> Column:
    x = parse_date_text(x)
    if x.value_type not in ("date", "timestamp"):
        raise OperandError("needs a date or a timestamp. Convert text with types={'name': 'date'}")
    return build_derived_column(getattr(pc, field_name)(to_arrow_timestamps(x)).to_numpy(), x)

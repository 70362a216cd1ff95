"""Format tables as CSV, with round-trip precision and without spreadsheet formula injection."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bigglm.fitting.result import FitResult
from bigglm.inference.tables import build_coefficient_table
from bigglm.io.schemas import is_text_type

# Prefixes that a spreadsheet evaluates as a formula. A leading apostrophe is escaped too, so that
# removing one apostrophe always restores the original text.
_FORMULA_PREFIX = r"^( *[=+\-@\t\r\n]|')"


def format_coefficients_csv(result: FitResult) -> str:
    table, coefficients = build_coefficient_table(result, 0.95), result.coefficients
    is_constrained = np.isnan(coefficients.covariance.diagonal_part)
    status_masks = {
        "aliased": coefficients.aliased,
        "separated": coefficients.separated,
        "shrunk" if result.hyperparameters.alpha else "at_bound": is_constrained,
    }
    status = np.select(list(status_masks.values()), list(status_masks), "estimated")[: len(table)]
    return format_csv(table.assign(status=status).reset_index())


def format_csv(frame: pd.DataFrame) -> str:
    """Return CSV with quoted text, unquoted numbers, and empty cells for missing values."""
    table = pa.Table.from_pandas(frame, preserve_index=False)
    columns = [
        _escape_formulas(column) if is_text_type(column.type) else column
        for column in table.columns
    ]
    names = _escape_formulas(pa.chunked_array([table.column_names])).to_pylist()
    sink = io.BytesIO()
    pyarrow.csv.write_csv(pa.table(columns, names=names), sink)
    return sink.getvalue().decode()


def _escape_formulas(text: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring_regex(text, _FORMULA_PREFIX, r"'\1", max_replacements=1)

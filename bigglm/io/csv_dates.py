"""Dates of CSV files that are not ISO 8601, parsed by DuckDB's `strptime` with fixed formats."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from bigglm.io.csv_text import connect_duckdb, quote_literal

# The formats of each date order. Formats of one order may be mixed in a column.
DATE_FORMATS = {
    "year first": ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d"),
    "day first": ("%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y"),
    "month first": ("%m/%d/%Y", "%m.%d.%Y", "%m-%d-%Y"),
    "month name": (
        *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%B-%Y", "%d/%b/%Y", "%d%b%Y", "%Y-%b-%d"),
        *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
    ),
}
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
# `%Y` also accepts one or two digits, whose century is unknown.
_MIN_YEAR = 1000


def parse_dates(cells: pa.ChunkedArray, date_order: str, file_name: str) -> pa.ChunkedArray:
    """Return naive timestamps, with null where a cell matches no format of `date_order`."""
    values = cells.unique()
    return _parse_values(values, [date_order], file_name).column(0).take(pc.index_in(cells, values))


def find_date_orders(cells: pa.ChunkedArray, file_name: str) -> tuple[str, ...]:
    """Return the keys of `DATE_FORMATS` under which the most distinct values are valid dates."""
    values = cells.unique().drop_null()
    date_orders = list(DATE_FORMATS)
    failure_counts = [
        column.null_count for column in _parse_values(values, date_orders, file_name).columns
    ]
    if min(failure_counts) == len(values):
        return ()
    return tuple(
        order
        for order, count in zip(date_orders, failure_counts, strict=True)
        if count == min(failure_counts)
    )


def _parse_values(values: pa.Array, date_orders: Sequence[str], file_name: str) -> pa.Table:
    expressions = []
    for date_order in date_orders:
        formats = (
            quote_literal(date + time)
            for time in _TIME_FORMATS
            for date in DATE_FORMATS[date_order]
        )
        parsed = f"try_strptime(cell, [{', '.join(formats)}])"
        expressions.append(f"CASE WHEN year({parsed}) >= {_MIN_YEAR} THEN {parsed} END")
    with connect_duckdb(file_name) as database:
        relation = database.from_arrow(pa.table({"cell": values}))
        return relation.select(", ".join(expressions)).to_arrow_table()

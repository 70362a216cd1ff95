"""The differences between SQL engines, as snippets in each dialect."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Engine:
    """One dialect. In a snippet, _a, _b and _c are expressions, and {v} is a generated name."""

    dialect: str
    # A let-binding: _b, of SQL type {type}, evaluated with {v} bound to _a.
    let: str
    # The item of the JSON list _c at the index of _a in the JSON list _b; or with
    # `uses_json_object`, the member _a of the JSON object _b.
    lookup: str
    epoch_days: str
    epoch_seconds: str
    # A timestamp as wall-clock time in the session's time zone.
    local_time: str = "CAST(_a AS TIMESTAMP)"
    # The wall-clock time in the zone _b at the integer _a of seconds from 1970.
    wall_clock: str = "(TO_TIMESTAMP(_a) AT TIME ZONE _b)"
    # The instant at which the date _a begins in the zone _b.
    midnight: str = "(CAST(_a AS TIMESTAMP) AT TIME ZONE _b)"
    variable: str = "{v}"
    # The text _a as a number or a date, or NULL. _b is a regular expression for valid text.
    parse_number: str = "TRY_CAST(_a AS DOUBLE)"
    parse_date: str = "TRY_CAST(_a AS DATE)"
    # Replaces NaN by NULL in a column of doubles, where comparisons do not detect NaN reliably.
    nullify_nan: str | None = None
    code_point_collation: str = "_a"
    remainder: str | None = "_a % _b"
    uses_json_object: bool = True
    # Whether 1e0 is a double, rather than a decimal.
    has_float_literals: bool = True
    # Whether floating-point overflow or underflow is an error.
    raises_on_overflow: bool = False
    # The prefix of variables that the engine substitutes before parsing, even inside quotes.
    substitution_prefix: str | None = None
    # Substrings that the engine does not accept in a column name, even inside quotes.
    forbidden_in_names: tuple[str, ...] = ()


_SINCE_1970 = "(_a - CAST('1970-01-01' AS DATE))"
_POSTGRES = Engine(
    "postgres",
    # OFFSET stops the planner from copying _a into each of its uses.
    let="(SELECT _b FROM (SELECT _a AS {v} OFFSET 0) AS {v})",
    lookup="JSONB_OBJECT_FIELD_TEXT(CAST(_b AS JSONB), _a)",
    epoch_days=_SINCE_1970,
    epoch_seconds="EXTRACT(EPOCH FROM _a)",
    parse_number="CAST(SUBSTRING(_a FROM '(' || _b || ')') AS DOUBLE PRECISION)",
    parse_date="CAST(SUBSTRING(_a FROM _b) AS DATE)",
    code_point_collation='(_a COLLATE "C")',
    remainder=None,
    has_float_literals=False,
    raises_on_overflow=True,
)
ENGINES = {
    "duckdb": Engine(
        "duckdb",
        # sqlglot would turn [_a] into ARRAY(_a) if _a held a subquery.
        let="LIST_TRANSFORM(LIST_PACK(_a), LAMBDA {v}: _b)[1]",
        # This is planned as a hash join, whereas a MAP is searched linearly for each row.
        lookup="(SELECT {v}_value FROM (SELECT UNNEST(FROM_JSON(_b, '[\"VARCHAR\"]')) AS {v}_key, "
        "UNNEST(FROM_JSON(_c, '[\"VARCHAR\"]')) AS {v}_value) WHERE {v}_key = _a)",
        epoch_days=_SINCE_1970,
        epoch_seconds="(EPOCH_US(_a) / 1e6)",
        # DuckDB evaluates comparisons from Parquet min/max statistics, which omit NaN.
        nullify_nan="CASE WHEN NOT ISNAN(_a) THEN _a END",
        uses_json_object=False,
    ),
    "postgres": _POSTGRES,
    "postgresql": _POSTGRES,
    "spark": Engine(
        "spark",
        let="TRANSFORM(ARRAY(_a), {v} -> _b)[0]",
        lookup="TRY_ELEMENT_AT(FROM_JSON(_b, 'MAP<STRING, STRING>'), _a)",
        epoch_days="UNIX_DATE(_a)",
        # A cast would read a timestamp that has no zone in the session's.
        epoch_seconds="(IF(TYPEOF(_a) = 'timestamp', UNIX_MICROS(CAST(_a AS TIMESTAMP)), "
        "TIMESTAMPDIFF(MICROSECOND, CAST('1970-01-01' AS TIMESTAMP_NTZ), "
        "CAST(_a AS TIMESTAMP_NTZ))) / 1e6)",
        local_time="CAST(_a AS TIMESTAMP_NTZ)",
        wall_clock="CONVERT_TIMEZONE('UTC', _b, TIMESTAMPADD(SECOND, CAST(_a AS BIGINT), "
        "CAST('1970-01-01' AS TIMESTAMP_NTZ)))",
        midnight="CONVERT_TIMEZONE(_b, 'UTC', CAST(_a AS TIMESTAMP_NTZ))",
        substitution_prefix="${",
        forbidden_in_names=("${",),
    ),
    "bigquery": Engine(
        "bigquery",
        let="(SELECT _b FROM (SELECT _a AS {v}))",
        lookup="STRING(PARSE_JSON(_b)[_a])",
        epoch_days="UNIX_DATE(_a)",
        epoch_seconds="(UNIX_MICROS(CAST(_a AS TIMESTAMP)) / 1e6)",
        local_time="CAST(_a AS DATETIME)",
        wall_clock="DATETIME(TIMESTAMP_SECONDS(CAST(_a AS INT64)), _b)",
        midnight="TIMESTAMP(_a, _b)",
        parse_number="SAFE_CAST(_a AS FLOAT64)",
        parse_date="SAFE_CAST(_a AS DATE)",
        forbidden_in_names=(".",),
        remainder=None,
        raises_on_overflow=True,
    ),
    "snowflake": Engine(
        "snowflake",
        let="CAST(GET(TRANSFORM([_a], {v} -> _b), 0) AS {type})",
        lookup="GET(PARSE_JSON(_b), _a)",
        epoch_days=_SINCE_1970,
        epoch_seconds="(CAST(DATE_PART(EPOCH_MICROSECOND, _a) AS DOUBLE) / 1e6)",
        local_time="CAST(_a AS TIMESTAMPNTZ)",
        wall_clock="CONVERT_TIMEZONE('UTC', _b, TO_TIMESTAMP_NTZ(CAST(_a AS BIGINT)))",
        midnight="CONVERT_TIMEZONE(_b, 'UTC', CAST(_a AS TIMESTAMPNTZ))",
        variable="CAST({v} AS {type})",
        has_float_literals=False,
        raises_on_overflow=True,
    ),
}

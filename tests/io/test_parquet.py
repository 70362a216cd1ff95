"""Parquet files from different writers give the same fit as the reference layout."""

import datetime as dt
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from synthetic import assert_same_fit, make_policies, write_parts

import bigglm
from bigglm.errors import DataError, UsageError
from bigglm.formula.conditions import parse_condition
from bigglm.io import parquet_metadata
from bigglm.io.partitions import ScanRequest

FORMULA = "claims ~ region + age + power"
ROWS = make_policies(1200).round({"power": 2})
TABLE = pa.Table.from_pandas(ROWS, preserve_index=False)
FIRST, SECOND = TABLE.slice(0, 600), TABLE.slice(600)
ORDER = ["west", "south", "unused", "north", "east", "centre"]


def fit_model(data, formula=FORMULA, **options):
    return bigglm.fit(formula, data, family="poisson", client=False, **options)


def write_tables(directory, *tables, **options):
    directory.mkdir(exist_ok=True)
    for index, table in enumerate(tables):
        pq.write_table(table, directory / f"part-{index}.parquet", **options)
    return directory


def replace_columns(table, **columns):
    """Replace or add columns. An Arrow type as a value casts the column to it."""
    casts = {
        name: table[name].cast(value)
        for name, value in columns.items()
        if isinstance(value, pa.DataType)
    }
    return pa.table({name: table[name] for name in table.column_names} | columns | casts)


def plan_scan(path, columns, where=None):
    request = ScanRequest(columns, parse_condition(where))
    return bigglm.dataset(path).source.plan_scan(
        request, lambda function, items, _: [function(item) for item in items]
    )


def write_with_duckdb(rows, path, row_group_size=2048):
    duckdb.from_arrow(rows).write_parquet(str(path), row_group_size=row_group_size)


def write_with_polars(rows, path, row_group_size=500):
    pl.from_arrow(rows).write_parquet(path, row_group_size=row_group_size)


def write_with_pandas(rows, path, row_group_size=500):
    frame = rows.to_pandas()
    frame.set_axis(frame.index.astype(str)).to_parquet(path, row_group_size=row_group_size)


def write_with_arrow(rows, path, row_group_size=500):
    pq.write_table(rows, path, row_group_size=row_group_size)


def write_spark_layout(rows, path, row_group_size=500):
    pq.write_table(rows, path, row_group_size=row_group_size, flavor="spark", store_schema=False)


def write_impala_layout(rows, path):
    rows = replace_columns(rows, region=pa.binary(), age=pa.int32(), power=pa.decimal128(9, 2))
    pq.write_table(rows, path, version="1.0", store_schema=False, write_statistics=False)


WRITERS = [
    write_with_duckdb,
    write_with_polars,
    write_with_pandas,
    write_with_arrow,
    write_spark_layout,
    write_impala_layout,
]


@pytest.fixture(scope="module")
def reference_model(tmp_path_factory):
    return fit_model(write_tables(tmp_path_factory.mktemp("clean"), TABLE))


def test_reference_layout_matches_a_dense_newton_fit(reference_model):
    dummies = pd.get_dummies(ROWS["region"], drop_first=True)
    x = np.column_stack([np.ones(len(ROWS)), dummies, ROWS["age"], ROWS["power"]])
    beta = np.zeros(x.shape[1])
    for _ in range(25):
        mu = np.exp(x @ beta)
        covariance = np.linalg.inv(x.T * mu @ x)
        beta += covariance @ (x.T @ (ROWS["claims"].to_numpy() - mu))
    std_errors = np.sqrt(np.diag(covariance))
    np.testing.assert_array_less(abs(reference_model.coef - beta) / std_errors, 1e-6)
    np.testing.assert_allclose(reference_model.std_error, std_errors, rtol=1e-5)


@pytest.mark.parametrize("writer", WRITERS)
def test_each_writer_gives_the_reference_fit(tmp_path, reference_model, writer):
    writer(TABLE, tmp_path / "rows.parquet")
    assert_same_fit(
        fit_model(tmp_path, "claims ~ . - exposure - fuel"),
        fit_model(ROWS, "claims ~ age + power + region"),
    )
    assert_same_fit(fit_model(tmp_path), reference_model)


def test_directory_may_mix_writers(tmp_path, reference_model):
    for index, writer in enumerate(WRITERS):
        writer(TABLE.slice(200 * index, 200), tmp_path / f"{index}.csv.parquet")
    assert_same_fit(fit_model(tmp_path), reference_model)


@pytest.mark.parametrize(
    "narrow_type",
    [pa.int8(), pa.uint64(), pa.float16(), pa.float32(), pa.decimal128(38, 0)],
    ids=str,
)
def test_types_widen_without_loss(tmp_path, narrow_type):
    first, second = (
        replace_columns(FIRST, age=narrow_type),
        replace_columns(SECOND, age=ROWS["age"][600:] + 1 / 7),
    )
    rows = ROWS.assign(age=ROWS["age"] + (ROWS.index >= 600) / 7)
    assert_same_fit(fit_model(write_tables(tmp_path, first, second)), fit_model(rows))


def test_integers_too_long_to_widen_are_rejected(tmp_path):
    write_tables(
        tmp_path,
        replace_columns(FIRST, age=[2**53 + 1] * 600),
        replace_columns(SECOND, age=pa.float64()),
    )
    with pytest.raises(DataError, match=r"'age' of .*part-0"):
        fit_model(tmp_path)


def test_text_and_number_files_need_an_explicit_type(tmp_path, reference_model):
    write_tables(tmp_path, FIRST, replace_columns(SECOND, age=pa.string()))
    with pytest.raises(DataError, match=r"'age' is integer in .*part-0.* and text in .*part-1"):
        fit_model(tmp_path)
    assert_same_fit(fit_model(bigglm.dataset(tmp_path, types={"age": "number"})), reference_model)


@pytest.mark.parametrize("digits", [(9, 2), (38, 18), (38, 30)])
def test_decimals_become_the_nearest_float(tmp_path, digits):
    texts = [f"{power * 7.77:.2f}" for power in ROWS["power"]]
    write_tables(tmp_path, pa.table({"x": pa.array(map(Decimal, texts), pa.decimal128(*digits))}))
    (batch,) = plan_scan(tmp_path, ["x"]).units[0].iterate_batches()
    assert batch.columns["x"].values.tolist() == [float(text) for text in texts]


def test_each_row_group_has_its_own_dictionary(tmp_path, reference_model):
    rows = TABLE.sort_by([("region", "descending")])
    assert_same_fit(
        fit_model(write_tables(tmp_path, rows[:500], rows[500:], row_group_size=70)),
        reference_model,
    )


def declare_level_order(table, order=ORDER):
    levels = pd.Categorical(table["region"].to_pylist(), order, ordered=True)
    return replace_columns(table, region=pa.array(levels))


def test_declared_order_sets_the_baseline(tmp_path):
    model = fit_model(
        write_tables(
            tmp_path, declare_level_order(FIRST), declare_level_order(SECOND), row_group_size=7
        )
    )
    assert list(model.coef.index[1:5]) == [
        f"region[{level}]" for level in ORDER[1:] if level != "unused"
    ]


@pytest.mark.parametrize("second", [SECOND, declare_level_order(SECOND, ORDER[::-1])])
def test_files_that_disagree_on_the_order_are_sorted(tmp_path, reference_model, second):
    assert_same_fit(
        fit_model(write_tables(tmp_path, declare_level_order(FIRST), second)), reference_model
    )


@pytest.mark.parametrize("dtype", [pa.null(), declare_level_order(FIRST)["region"].type], ids=str)
def test_a_file_with_no_levels_leaves_the_declared_order(tmp_path, dtype):
    write_tables(
        tmp_path, replace_columns(FIRST, region=pa.nulls(600, dtype)), declare_level_order(SECOND)
    )
    assert_same_fit(fit_model(tmp_path), fit_model(declare_level_order(SECOND)))


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(ORDER)], ids=["categorical", "enum"])
def test_polars_file_fits_like_its_frame(tmp_path, dtype):
    frame = pl.from_arrow(TABLE.sort_by([("region", "descending")])).cast({"region": dtype})
    frame.write_parquet(tmp_path / "rows.parquet")
    assert_same_fit(fit_model(tmp_path), fit_model(frame))


@pytest.mark.parametrize("name", ["region", "power"])
@pytest.mark.parametrize("dtype", [pa.null(), pa.int32(), pa.float64(), pa.string()], ids=str)
def test_a_column_with_no_values_may_have_any_type(tmp_path, name, dtype):
    model = fit_model(
        write_tables(tmp_path, replace_columns(FIRST, **{name: pa.nulls(600, dtype)}), SECOND)
    )
    assert_same_fit(model, fit_model(SECOND))
    assert model.n_dropped == 600


def test_files_with_no_rows_need_no_columns(tmp_path, reference_model):
    assert_same_fit(
        fit_model(write_tables(tmp_path, pa.table({"other": pa.nulls(0)}), TABLE)), reference_model
    )


def test_unusable_columns_are_named(tmp_path):
    write_tables(
        tmp_path,
        replace_columns(FIRST, tags=[[1]] * 600),
        replace_columns(SECOND, tags=[[2]] * 600, new=[1] * 600),
    )
    with pytest.raises(DataError, match=r"'new' is absent from .*part-0"):
        fit_model(tmp_path, "claims ~ new")
    with pytest.raises(DataError, match=r"'tags'.*list"):
        fit_model(tmp_path, "claims ~ tags")
    with pytest.raises(UsageError, match="Did you mean 'power'"):
        fit_model(tmp_path, "claims ~ powre")
    write_tables(tmp_path, TABLE.append_column("age", TABLE["power"]))
    with pytest.raises(DataError, match="two columns named 'age'"):
        fit_model(tmp_path)


def test_dots_in_names_are_not_nesting(tmp_path, reference_model):
    write_tables(tmp_path, TABLE.rename_columns({"power": "age.x"}))
    model = fit_model(tmp_path, "claims ~ region + age + `age.x`", where="`age.x` > 0")
    np.testing.assert_allclose(model.coef, reference_model.coef)


@pytest.mark.parametrize(
    "dtype", [pa.date32(), pa.date64(), pa.timestamp("s"), pa.timestamp("ns")], ids=str
)
def test_each_date_and_timestamp_type_is_read(tmp_path, dtype):
    days = pd.Timestamp("1969-06-01") + pd.to_timedelta(np.arange(1200), "D")
    write_tables(
        tmp_path, replace_columns(TABLE, day=pa.array(days).cast(dtype)), row_group_size=100
    )
    model = fit_model(tmp_path, "claims ~ month(day)", where='day >= "1970-03-05"')
    expected = fit_model(ROWS.assign(m=days.month)[days >= "1970-03-05"], "claims ~ m")
    np.testing.assert_allclose(model.coef, expected.coef)


def test_timestamps_use_their_stored_time_zone(tmp_path):
    times = pd.date_range("2023-12-10", periods=1200, freq="h", tz="Pacific/Auckland")
    write_tables(tmp_path, replace_columns(TABLE, time=pa.array(times)), row_group_size=10)
    for where in ("year(time) == 2024", 'time >= "2024-01-01"'):
        assert fit_model(tmp_path, where=where).nobs == (times.year == 2024).sum()


def test_int96_timestamps_reach_the_year_9999(tmp_path, reference_model):
    end_dates = [dt.datetime(2020, 5, 1)] * 500 + [dt.datetime(9999, 12, 31)] * 700
    data = write_tables(
        tmp_path / "in", replace_columns(TABLE, end=end_dates), use_deprecated_int96_timestamps=True
    )
    assert fit_model(data, where='end > "2500-01-01"').nobs == 700
    reference_model.predict(data, output=tmp_path / "out", keep=["end"], client=False)
    assert pq.read_table(tmp_path / "out")["end"].to_pylist() == end_dates


def test_a_flipped_bit_fails_the_page_checksum(tmp_path):
    write_tables(
        tmp_path, TABLE, compression="none", use_dictionary=False, write_page_checksum=True
    )
    path = tmp_path / "part-0.parquet"
    content = bytearray(path.read_bytes())
    content[content.index(ROWS["power"].to_numpy()[50:60].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(DataError, match=r"part-0.parquet is corrupt.*checksum"):
        fit_model(tmp_path)


@pytest.mark.parametrize("length", [0, 3, 5000])
def test_truncated_file_is_named(tmp_path, length):
    path = write_tables(tmp_path, FIRST, SECOND) / "part-1.parquet"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(DataError, match=r"part-1.parquet is corrupt, truncated"):
        fit_model(tmp_path)


@pytest.mark.parametrize(("file_count", "row_group_size"), [(1, 3), (300, None)])
def test_small_partitions_are_concatenated_into_one_batch(
    tmp_path, reference_model, file_count, row_group_size
):
    assert_same_fit(
        fit_model(write_parts(tmp_path, ROWS, file_count, row_group_size)), reference_model
    )
    (unit,) = plan_scan(tmp_path, ["region", "age"]).units
    assert [batch.row_count for batch in unit.iterate_batches()] == [len(ROWS)]


def test_large_row_group_is_read_in_slices(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_metadata, "_SLICING_ROW_THRESHOLD", 0)
    rows = make_policies(300_000)
    write_parts(tmp_path, rows)
    units = plan_scan(tmp_path, ["power"]).units
    assert len(units) == 3
    starts = np.cumsum([0, *(unit.row_count for unit in units)])
    for index in (1, 2, 0, 2, 2, 1):
        actual = np.concatenate(
            [batch.columns["power"].values for batch in units[index].iterate_batches()]
        )
        np.testing.assert_array_equal(actual, rows["power"][starts[index] : starts[index + 1]])
    assert_same_fit(fit_model(tmp_path), fit_model(rows))


def test_pruned_row_groups_are_never_read(tmp_path):
    rows = TABLE.sort_by("age")
    path = write_tables(tmp_path, rows, row_group_size=100) / "part-0.parquet"
    start = pq.read_metadata(path).row_group(0).column(0).dictionary_page_offset
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 60)
    with pytest.raises(DataError, match="corrupt"):
        fit_model(path)
    for where in ("age > 40", "40 < age & TRUE", "age %in% c(50, 60, 70) | age >= 75"):
        assert_same_fit(fit_model(path, where=where), fit_model(rows, where=where))


def generate_condition(rng, values, depth=2):
    """Return a random filter and the masks where it is true and false; missing rows are neither."""
    if depth and rng.random() < 0.6:
        (left, left_true, left_false), (right, right_true, right_false) = (
            generate_condition(rng, values, depth - 1) for _ in range(2)
        )
        return [
            (f"({left}) & ({right})", left_true & right_true, left_false | right_false),
            (f"({left}) | ({right})", left_true | right_true, left_false & right_false),
            (f"!({left})", left_false, left_true),
        ][rng.choice(3, p=[0.5, 0.35, 0.15])]
    name = rng.choice(values.columns)
    column = values[name]
    first, second = column.dropna().iloc[rng.integers(column.count(), size=2)].tolist()
    left, right = (
        repr(value if isinstance(value, int | float) else str(value)) for value in (first, second)
    )
    text, is_true = [
        (f"{name} < {left}", column < first),
        (f"{name} <= {left}", column <= first),
        (f"{left} < {name}", column > first),
        (f"{name} >= {left}", column >= first),
        (f"{name} == {left}", column == first),
        (f"{name} != {left}", column != first),
        (f"{name} %in% c({left}, {right})", column.isin([first, second])),
    ][rng.integers(7)]
    return text, (is_true & column.notna()).to_numpy(), (~is_true & column.notna()).to_numpy()


@pytest.mark.parametrize(
    "writer", [write_with_duckdb, write_with_polars, write_with_arrow, write_spark_layout]
)
def test_pruning_does_not_change_the_selected_rows(tmp_path, writer):
    rng, row_count = np.random.default_rng(5), 9000
    steps = np.arange(row_count) // 300 + rng.integers(3, size=row_count)
    words = np.array(sorted(f"{start}{end}" for start in "AZazÉé中😀" for end in "abcd"))
    values = pd.DataFrame(
        {
            "integer": steps - 10,
            "unsigned": (steps * 2**27).astype("uint32"),
            "real": np.where(rng.random(row_count) < 0.1, np.nan, (15 - steps) / 10),
            "single": (steps / 10).astype("float32").astype(float),
            "word": pd.Series(words[steps]).mask((steps > 8) & (steps < 14)),
            "time": pd.Timestamp("1969-12-25", tz="Asia/Tokyo") + pd.to_timedelta(steps * 11, "h"),
            "day": pd.Timestamp("1969-12-25") + pd.to_timedelta(steps, "D"),
        }
    )
    rows = pa.Table.from_pandas(values.assign(x=np.arange(row_count)))
    real = pa.array(values["real"].to_numpy())  # NaN rather than null
    rows = replace_columns(rows, real=real, single=pa.float32(), day=pa.date32())
    writer(rows.replace_schema_metadata(), tmp_path / "rows.parquet")
    model = bigglm.fit("y ~ x", pd.DataFrame({"x": [0, 0, 1, 1], "y": [-1, 1, 0, 2]}), client=False)
    pruned_count = 0
    for _ in range(50):
        where, is_true, _ = generate_condition(rng, values)
        predictions = model.predict(bigglm.dataset(tmp_path, where=where), client=False)
        np.testing.assert_array_equal(predictions.round(), np.flatnonzero(is_true), err_msg=where)
        pruned_count += (
            sum(unit.row_count for unit in plan_scan(tmp_path, list(values), where).units)
            < row_count
        )
    assert pruned_count > 15


def test_passthrough_columns_are_copied_unchanged(tmp_path, reference_model):
    passthrough_columns = {
        "id": pa.array(range(2**63, 2**63 + 1200), pa.uint64()),
        "code": [" 007", "NA", None] * 400,
        "blob": [b"\xff\x00"] * 1200,
        "price": pa.array([Decimal("12345678901234567.891")] * 1200),
        "time": pa.array(range(1200), pa.timestamp("ns", "Europe/Paris")),
        "tags": [[1, 2], None] * 600,
        "record": [{"a": 1}] * 1200,
    }
    rows, keep = (
        replace_columns(TABLE, **passthrough_columns),
        [*passthrough_columns, "region", "age"],
    )
    data = write_tables(tmp_path / "in", rows[:500], rows[500:], row_group_size=128)
    filtered = bigglm.dataset(data, where="age > 30")
    reference_model.predict(filtered, output=tmp_path / "out", keep=keep, client=False)
    expected = pq.read_table(data).filter(pa.array(ROWS["age"] > 30)).select(keep)
    assert pq.read_table(tmp_path / "out").select(keep).equals(expected)


@pytest.mark.parametrize(
    "id_arrays",
    [
        ([None], [Decimal("12345678901234567.891")]),
        ([Decimal("1.5")], [Decimal("12345678901234567.891")]),
        (pa.array([1], pa.int8()), [2**62 + 1]),
        (
            pa.array([1], pa.timestamp("ms", "Asia/Tokyo")),
            pa.array([1], pa.timestamp("ns", "Asia/Tokyo")),
        ),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.large_string())),
    ],
)
def test_passthrough_columns_widen_without_loss(tmp_path, reference_model, id_arrays):
    tables = [replace_columns(TABLE[:1], id=ids) for ids in id_arrays]
    data = write_tables(tmp_path / "in", *tables)
    reference_model.predict(data, output=tmp_path / "out", keep=["id"], client=False)
    assert pq.read_table(tmp_path / "out")["id"].to_pylist() == [
        table["id"][0].as_py() for table in tables
    ]

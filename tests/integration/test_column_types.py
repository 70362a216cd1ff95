"""A column gives the same fit however its values are stored."""

import unicodedata
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import bigglm
from bigglm.core.columns import shorten_floats

ROW_COUNT = 240
CODES = np.arange(ROW_COUNT)[::-1] % 3
NOISE = np.random.default_rng(0).normal(size=ROW_COUNT)
RESPONSE = CODES * 2.0 + NOISE
GROUP_MEANS = np.array([RESPONSE[code == CODES].mean() for code in range(3)])
EXPECTED_COEF = [GROUP_MEANS[0], *(GROUP_MEANS[1:] - GROUP_MEANS[0])]


def build_frame(levels):
    return pd.DataFrame({"y": RESPONSE, "g": [levels[code] for code in CODES]})


def build_table(values):
    return pa.table({"y": RESPONSE, "g": values})


def write_tables(directory, *tables, **options):
    for index, table in enumerate(tables):
        pq.write_table(table, directory / f"part-{index}.parquet", **options)
    return str(directory)


def assert_group_means(data, formula="y ~ g"):
    model = bigglm.fit(formula, data)
    assert_allclose(model.coef, EXPECTED_COEF, atol=1e-9)
    assert_allclose(model.predict(data), GROUP_MEANS[CODES], atol=1e-9)
    return model


@pytest.mark.parametrize("levels", [["a", "b", "c"], [1, 2, 30]])
@pytest.mark.parametrize("types", [None, {"g": "category"}])
def test_dictionary_in_order_of_appearance_is_sorted(levels, types):
    table = build_table(pa.array(build_frame(levels)["g"]).dictionary_encode())
    assert table["g"].chunk(0).dictionary[0].as_py() == levels[2]
    assert_group_means(bigglm.dataset(table, types=types))


def test_undeclared_dictionary_is_sorted_in_parquet_and_from_polars(tmp_path):
    frame = build_frame(["a", "b", "c"])
    encoded = pa.array(frame["g"]).dictionary_encode()
    # The pandas metadata says that the column is text, and so declares nothing.
    table = pa.Table.from_pandas(frame).set_column(1, "g", encoded)
    assert_group_means(write_tables(tmp_path, table))
    assert_group_means(pl.from_pandas(frame).cast({"g": pl.Categorical}).to_arrow())


def test_declared_order_is_kept_by_every_source(tmp_path):
    order = ["low", "medium", "high"]
    frame = build_frame(order).astype({"g": pd.CategoricalDtype(order)})
    enum = pl.from_pandas(build_frame(order)).cast({"g": pl.Enum(order)})
    ordered = build_table(pa.array(frame["g"].cat.as_ordered()))
    frame.to_parquet(tmp_path / "pandas.parquet")
    enum.write_parquet(tmp_path / "polars.parquet")
    pq.write_table(ordered, tmp_path / "arrow.parquet")
    frames = [frame, pa.Table.from_pandas(frame), dd.from_pandas(frame, 2), enum, enum.to_arrow()]
    for data in [*frames, ordered, *tmp_path.iterdir()]:
        assert_allclose(bigglm.fit("y ~ g", data).coef, EXPECTED_COEF, atol=1e-9)


@pytest.mark.parametrize("levels", [[1, 2, 30], [0.5, 1.5, 4.0]])
def test_categorical_of_numbers_is_a_factor_in_parquet(tmp_path, levels):
    build_frame(levels).astype({"g": "category"}).to_parquet(tmp_path / "rows.parquet")
    assert_group_means(str(tmp_path))


@pytest.mark.parametrize(("frequency", "start"), [("Q", "2024Q3"), ("M", "2024-11"), ("Y", "1999")])
def test_periods_are_levels_in_chronological_order(tmp_path, frequency, start):
    periods = pd.period_range(start, periods=3, freq=frequency)
    frame = build_frame(periods)
    frame.to_parquet(tmp_path / "rows.parquet")
    for data in (frame, str(tmp_path)):
        assert list(assert_group_means(data).coef.index[1:]) == [
            f"g[{period}]" for period in periods[1:]
        ]


def test_decimal_ids_of_18_digits_stay_distinct(tmp_path):
    ids = pa.array([Decimal(10**17 + int(code)) for code in CODES], pa.decimal128(38, 0))
    assert_group_means(write_tables(tmp_path, build_table(ids)), "y ~ factor(g)")


def test_decimal_ids_beyond_int64_are_rejected_or_read_as_text():
    ids = pa.array([Decimal(10**25 + int(code)) for code in CODES], pa.decimal128(38, 0))
    with pytest.raises(bigglm.DataError, match="'g': 'text'"):
        bigglm.fit("y ~ factor(g)", build_table(ids))
    assert_group_means(bigglm.dataset(build_table(ids), types={"g": "text"}))


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_delta_encoded_file_follows_a_dictionary_encoded_file(tmp_path, encoding):
    table = pa.Table.from_pandas(build_frame(["a", "b", "c"]))
    pq.write_table(table[:100], tmp_path / "0.parquet")
    options = {"use_dictionary": False, "column_encoding": {"g": encoding}}
    pq.write_table(table[100:], tmp_path / "1.parquet", **options)
    assert_group_means(str(tmp_path))


@pytest.mark.parametrize(
    ("where", "expected_codes"),
    [
        ("g <= 0.2", [0, 1]),
        ("g == 0.3", [2]),
        ("0.1 < g", [1, 2]),
        ("g %in% c(0.1, 0.3)", [0, 2]),
        ("g <= limit", [0, 1]),
    ],
)
def test_float32_equals_the_decimal_it_was_stored_from(tmp_path, where, expected_codes):
    frame = build_frame([0.1, 0.2, 0.3]).astype({"g": "float32"}).assign(limit=0.2)
    table = pa.Table.from_pandas(frame.sort_values("g"))
    directory = write_tables(tmp_path, table, row_group_size=ROW_COUNT // 3)
    model = bigglm.fit("y ~ 1", directory, where=where)
    assert_allclose(model.coef, RESPONSE[np.isin(CODES, expected_codes)].mean())


def test_float32_and_float64_files_share_levels_and_bands(tmp_path):
    frame = build_frame([0.1, 0.2, 0.3])
    frames = frame[:100].astype({"g": "float32"}), frame[100:]
    directory = write_tables(tmp_path, *map(pa.Table.from_pandas, frames))
    model = assert_group_means(directory, "y ~ factor(g)")
    assert list(model.coef.index[1:]) == ["factor(g)[0.2]", "factor(g)[0.3]"]
    assert_group_means(directory, "y ~ cut(g, c(0, 0.1, 0.2, 0.3))")


def test_shorten_floats_recovers_short_decimals_and_keeps_others():
    rng = np.random.default_rng(1)
    decimals = np.array([float(f"{value:.3g}") for value in rng.lognormal(-2, 2, 2000)])
    widened = decimals.astype(np.float32).astype(np.float64)
    assert shorten_floats(pa.array(widened)).to_pylist() == decimals.tolist()
    others = [*rng.normal(size=2000), 100000.125, 16777216.0, 1e300]
    assert shorten_floats(pa.array(others)).to_pylist() == others


@pytest.mark.parametrize(
    ("levels", "dtype", "formula"),
    [
        (["a", "b", "c"], "str", "y ~ g"),
        (["a", "b", "c"], "category", "y ~ I(g == 'a')"),
        ([1, 2, 3], "category", "y ~ g"),
        ([True, False, True], "bool", "y ~ g"),
        (pd.date_range("2024-01-01", periods=3, freq="MS"), "datetime64[us]", "y ~ month(g)"),
    ],
)
@pytest.mark.parametrize("missing_value", [np.nan, None])
def test_column_without_values_predicts_nan(levels, dtype, formula, missing_value):
    model = bigglm.fit(formula, build_frame(levels).astype({"g": dtype}))
    assert model.predict(pd.DataFrame({"g": [missing_value] * 2})).isna().tolist() == [True] * 2


def test_unicode_normal_forms_are_one_level(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "zürich") for form in ("NFC", "NFD"))
    frame = build_frame(["a", "b", composed])
    frame.loc[::2, "g"] = frame["g"].replace(composed, decomposed)
    table = pa.Table.from_pandas(frame)
    directory = write_tables(tmp_path, table, row_group_size=1)
    assert_group_means(frame)
    for name in (composed, decomposed):
        for where in (f"g == '{name}'", f"g %in% c('{name}')"):
            assert bigglm.fit("y ~ 1", directory, where=where).nobs == ROW_COUNT // 3


def test_missing_value_is_in_no_set():
    frame = build_frame(["a", "b", None]).assign(x=np.where(CODES == 2, np.nan, CODES))
    for where in ("!(g %in% c('a'))", "!(x %in% c(0))"):
        assert_allclose(bigglm.fit("y ~ 1", frame, where=where).coef, RESPONSE[CODES > 0].mean())


def test_nested_groups_match_between_integers_and_floats():
    frame = pd.DataFrame({"shop": 10**12 + CODES * 10**10, "till": np.arange(ROW_COUNT) % 4})
    frame["y"] = RESPONSE + np.sin(5 * (4 * CODES + frame["till"]))
    model = bigglm.fit("y ~ (1 | shop:till)", frame)
    assert_allclose(model.predict(frame.astype(float)), model.predict(frame))


@pytest.mark.parametrize("index_name", [None, "policy"])
def test_dot_excludes_a_stored_index(tmp_path, index_name):
    frame = build_frame(["a", "b", "c"]).set_axis(
        pd.Index(np.arange(ROW_COUNT) ** 2, name=index_name)
    )
    dd.from_pandas(frame, 2).to_parquet(tmp_path / "dask")
    frame.to_parquet(tmp_path / "pandas.parquet")
    for data in (tmp_path / "dask", tmp_path / "pandas.parquet", pa.Table.from_pandas(frame)):
        assert_group_means(data, "y ~ .")
        persisted = bigglm.dataset(data).persist()
        assert_group_means(persisted, "y ~ .")
        if index_name:
            assert "policy" in bigglm.fit("y ~ policy", persisted).coef


def test_relearn_expands_the_dot_again():
    frame = build_frame(["a", "b", "c"]).assign(x=NOISE**2)
    model = bigglm.fit("y ~ .", frame[["y", "x"]]).refit(frame[["y", "g"]], relearn=True)
    assert_allclose(model.coef, EXPECTED_COEF, atol=1e-9)


def test_persist_takes_one_name_and_a_snapshot():
    values = RESPONSE.copy()
    frame = pd.DataFrame({"cost": values}, copy=False)
    persisted = [
        bigglm.dataset(data).persist("cost") for data in (frame, pl.DataFrame({"cost": values}))
    ]
    values[:100] = 0
    frame.loc[100:, "cost"] = 0.0
    for dataset in persisted:
        assert_allclose(bigglm.fit("cost ~ 1", dataset).coef, RESPONSE.mean())

"""pandas, Polars and Arrow frames must give the fit of the same rows in a Parquet file."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from synthetic import assert_same_fit, make_policies, write_parts

import bigglm
from bigglm.errors import DataError, UsageError
from bigglm.io.frames import TablePartition

FORMULA = "claims ~ region + age + power + diesel"
ROWS = make_policies(1000).round({"power": 2}).assign(diesel=lambda rows: rows["fuel"] == "diesel")
TABLE = pa.Table.from_pandas(ROWS)
POLARS = pl.from_arrow(TABLE)
ORDER = ["west", "south", "unused", "north", "east", "centre"]


def fit_model(data, formula=FORMULA, **options):
    return bigglm.fit(formula, data, family="poisson", client=False, **options)


@pytest.fixture(scope="module")
def reference_model(tmp_path_factory):
    return fit_model(write_parts(tmp_path_factory.mktemp("clean"), ROWS))


FRAMES = {
    "pandas": ROWS,
    "nullable": ROWS.convert_dtypes(),
    "arrow-backed": ROWS.convert_dtypes(dtype_backend="pyarrow"),
    "objects": ROWS.astype(object),
    "decimals": ROWS.assign(power=[Decimal(str(power)) for power in ROWS["power"]]),
    "categorical": ROWS.astype({"region": "category", "diesel": "category"}),
    "narrow": ROWS.astype({"age": "float16", "claims": "uint8"}),
    "sparse": ROWS.astype({"claims": pd.SparseDtype(int, 0), "diesel": pd.SparseDtype(bool)}),
    "strided": ROWS[::-1].reset_index(drop=True)[::-1],
    "unused object column": ROWS.assign(odd=[object(), 1j] * 500),
    "polars": POLARS,
    "lazy": POLARS.lazy(),
    "polars categorical": POLARS.cast({"region": pl.Categorical}),
    "polars decimal": POLARS.cast({"power": pl.Decimal(12, 2), "age": pl.UInt8}),
    "arrow": TABLE,
    "chunks": pa.concat_tables([TABLE[:3], TABLE[3:3], TABLE[3:501], TABLE[501:]]),
    "record batch": TABLE.combine_chunks().to_batches()[0],
}


@pytest.mark.parametrize("name", FRAMES)
def test_each_frame_type_gives_the_reference_fit(reference_model, name):
    assert_same_fit(fit_model(FRAMES[name]), reference_model)
    predictions = reference_model.predict(FRAMES[name], client=False)
    np.testing.assert_allclose(predictions, reference_model.predict(ROWS, client=False))


@pytest.mark.parametrize(
    ("name", "dtype", "null_value"),
    [
        ("age", "Int64", pd.NA),
        ("age", object, None),
        ("power", "Float64", pd.NA),
        ("power", float, np.nan),
        ("power", object, pd.NA),
        ("diesel", "boolean", pd.NA),
        ("diesel", object, np.nan),
        ("region", "string", pd.NA),
        ("region", object, np.nan),
        ("region", "category", np.nan),
    ],
)
def test_each_null_representation_is_missing(name, dtype, null_value):
    rows = ROWS.astype({name: dtype})
    rows.loc[:99, name] = null_value
    model = fit_model(rows[3:])
    assert_same_fit(model, fit_model(ROWS[100:]))
    assert model.n_dropped == 97


def test_polars_nan_and_null_are_both_missing():
    power = pl.Series([None, np.nan, *ROWS["power"][2:]])
    assert_same_fit(fit_model(POLARS.with_columns(power=power)), fit_model(ROWS[2:]))


def test_a_null_among_the_levels_is_missing():
    chunks = [TABLE["region"][:500].to_pylist(), [None, *TABLE["region"][501:].to_pylist()]]
    region = pa.chunked_array([pa.array(chunk).dictionary_encode("encode") for chunk in chunks])
    rows = TABLE.drop_columns("region").append_column("region", region)
    assert_same_fit(fit_model(rows), fit_model(ROWS.drop(500)))


@pytest.mark.parametrize(
    "frame",
    [
        ROWS.astype({"region": pd.CategoricalDtype(ORDER)}),
        ROWS.astype({"region": pd.CategoricalDtype(ORDER, ordered=True)}),
        POLARS.cast({"region": pl.Enum(ORDER)}),
    ],
    ids=["categorical", "ordered", "enum"],
)
def test_declared_order_sets_the_baseline(reference_model, frame):
    model = fit_model(frame)
    assert list(model.coef.index[1:5]) == [
        f"region[{level}]" for level in ORDER[1:] if level != "unused"
    ]
    assert model.coef["region[centre]"] == pytest.approx(
        -reference_model.coef["region[west]"], abs=1e-6
    )


def test_categories_of_numbers_and_bands_are_factors():
    rows = ROWS.assign(
        n=(ROWS["age"] // 9).astype("category"), band=pd.cut(ROWS["power"], [0, 70, 100, 999])
    )
    assert list(fit_model(rows, "claims ~ n").coef.index[1:]) == [
        f"n[{level}]" for level in range(3, 10)
    ]
    bands = fit_model(ROWS, "claims ~ cut(power, c(0, 70, 100, 999))")
    np.testing.assert_allclose(fit_model(rows, "claims ~ band").coef, bands.coef)


def test_labels_need_not_be_text(reference_model):
    rows = ROWS[["claims", "region", "age", "power", "diesel"]].set_axis(range(5), axis=1)
    np.testing.assert_allclose(fit_model(rows, "`0` ~ .").coef, reference_model.coef)


def test_polars_names_are_never_patterns(reference_model):
    rows = POLARS.rename({"age": "^a.*$", "power": "*"})
    model = fit_model(rows, "claims ~ region + `^a.*$` + `*` + diesel")
    np.testing.assert_allclose(model.coef, reference_model.coef)


def test_predictions_keep_the_index(reference_model):
    rows = ROWS.set_axis([f"p{index % 7}" for index in range(1000)])
    predictions = reference_model.predict(bigglm.dataset(rows, where="age > 50"), client=False)
    pd.testing.assert_series_equal(
        predictions, reference_model.predict(rows[rows["age"] > 50], client=False)
    )


def test_types_override_the_frame(reference_model):
    assert_same_fit(
        fit_model(bigglm.dataset(ROWS.astype({"age": str}), types={"age": int})), reference_model
    )


@pytest.mark.parametrize("name", ["pandas", "categorical", "lazy", "polars categorical", "chunks"])
def test_passthrough_columns_are_copied(tmp_path, reference_model, name):
    data = bigglm.dataset(FRAMES[name], where="age > 50")
    reference_model.predict(data, output=tmp_path / "out", keep=["region", "fuel"], client=False)
    actual = pq.read_table(tmp_path / "out", columns=["region", "fuel"]).to_pydict()
    assert actual == ROWS.loc[ROWS["age"] > 50, ["region", "fuel"]].to_dict("list")


@pytest.mark.parametrize(
    ("frame", "error", "pattern"),
    [
        (ROWS.rename(columns={"age": "Age"}), UsageError, "Did you mean 'Age'"),
        (ROWS.rename(columns={"fuel": "age"}), DataError, "two columns named 'age'"),
        (ROWS.assign(age=[1, "unknown"] * 500), DataError, "'age'.*to_numeric"),
        (ROWS.assign(age=["unknown", 1] * 500), DataError, "'age'.*to_numeric"),
        (ROWS.assign(age=[[1]] * 1000), DataError, "'age'.*list"),
        (POLARS.with_columns(age=pl.Series([object()] * 1000)), DataError, "'age'"),
        (POLARS.cast({"age": pl.Int128}), DataError, "'age'.*Int128"),
        (ROWS[:0], DataError, "No rows"),
        (POLARS[:0], DataError, "No rows"),
    ],
)
def test_invalid_frames_are_reported(frame, error, pattern):
    with pytest.raises(error, match=pattern):
        fit_model(frame)


def test_pickled_slice_excludes_the_rest_of_its_table():
    full_pickle, slice_pickle = (
        pickle.dumps(TablePartition(TABLE[:row_count], row_count)) for row_count in (1000, 10)
    )
    assert len(slice_pickle) < len(full_pickle) / 10
    assert pickle.loads(slice_pickle).table.equals(TABLE[:10])

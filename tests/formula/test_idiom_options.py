"""Options of R's `cut`, `pmax`, `ifelse` and `%in%`, against columns computed with pandas."""

import databases
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import bigglm

RNG = np.random.default_rng(3)
DATA = pd.DataFrame(
    {
        "y": RNG.poisson(2, 120),
        "x": RNG.normal(size=120),
        "a": RNG.choice([-1, 1, 2, np.nan], 120),
        "b": RNG.choice([-2, 0.5, 3, np.nan], 120),
        "g": RNG.choice(["p", "q", None], 120),
    }
)
EXPECTED_COLUMNS = {
    "cut(x, c(-Inf, 0, 1, Inf), labels=FALSE)": 1 + (DATA.x > 0) + (DATA.x > 1),
    "cut(x, 12, F)": 1 + pd.cut(DATA.x, 12, labels=False),
    "cut(x, quantile(x), labels=F, include.lowest=T)": 1 + pd.qcut(DATA.x, 4, labels=False),
    "pmax(a, 0, na.rm=TRUE)": np.fmax(DATA.a, 0),
    "pmin(a, b, na.rm=T)": np.fmin(DATA.a, DATA.b),
    "pmax(a, b, x, na.rm=TRUE)": DATA[["a", "b", "x"]].max(axis=1),
    "pmax(a, b, na.rm=FALSE)": np.maximum(DATA.a, DATA.b),
    "ifelse(no=0, yes=x, test=x > 0)": DATA.x.clip(0),
    "if_else(x > 0, true=x, false=0)": DATA.x.clip(0),
    "I(a %in% c(1, NA))": (DATA.a == 1) | DATA.a.isna(),
    "I(g %in% c(NA, 'p'))": DATA.g != "q",
    "I(a %in% c(NA))": DATA.a.isna(),
}


def fit_model(terms, data=DATA, **options):
    return bigglm.fit(f"y ~ {terms}", data, family="poisson", client=False, **options)


@pytest.mark.parametrize("term", EXPECTED_COLUMNS)
def test_option_matches_precomputed_column(term, tmp_path):
    precomputed = DATA.assign(column=EXPECTED_COLUMNS[term].astype(float))
    reference = fit_model("column", precomputed)
    expected = reference.predict(precomputed)
    fit_model(term).save(tmp_path / "model.bigglm")
    model = bigglm.load(tmp_path / "model.bigglm")
    assert_allclose(model.coef, reference.coef, rtol=1e-7)
    assert_allclose(model.predict(DATA), expected, rtol=1e-7)
    engine = databases.DuckDB(tmp_path)
    engine.load(pa.table(DATA))
    assert_allclose(engine.score(model.to_sql("duckdb")), expected, rtol=1e-7)
    assert np.isfinite(model.marginal_effects(DATA)["estimate"]).all()


def test_where_keeps_missing_values_listed_as_na(tmp_path):
    DATA.sort_values("a").to_parquet(tmp_path / "rows.parquet", index=False, row_group_size=10)
    model = fit_model("x", tmp_path / "rows.parquet", where="a %in% c(1, NA)")
    assert model.nobs == EXPECTED_COLUMNS["I(a %in% c(1, NA))"].sum()


def test_dig_lab_grows_until_the_edges_differ():
    model = fit_model("0 + cut(x, c(-9.876, 0.1234, 0.1244, Inf), dig.lab=2)")
    assert model.coef.index[0].endswith("[(-9.88,0.123]]")


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("as.numeric(cut(x, 3))", "labels=FALSE"),
        ("factor(g, levels=c('p', NA))", 'missing="level"'),
        ("pmax(a, 0, na.rm=x)", "na.rm must be TRUE or FALSE"),
        ("ifelse(test=x > 0, yes=1)", "required argument: 'no'"),
        ("cut(x, 3, dig.lab=0)", "dig.lab"),
        ("substr(g, 1, 1)", "no string functions"),
    ],
)
def test_error_names_the_remedy(term, message):
    with pytest.raises(bigglm.FormulaError, match=message):
        fit_model(term)

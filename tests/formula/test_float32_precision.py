"""Functions that select float32 values compare as the decimals that were stored."""

import databases
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import bigglm

ROW_INDEX = np.arange(140)
# float32 rounds 0.1, 0.2 and 0.3 up, and 0.7 down.
R = np.repeat([-0.7, -0.2, 0.1, 0.2, 0.3, 0.7, 0.9], 20)
X = np.resize([0.2, 0.7, 0.25], len(R))
B = ROW_INDEX % 2 == 0
IDS = 2**24 + ROW_INDEX % 4
Y = np.random.default_rng(0).normal(size=len(R))
TABLE = pa.table({"y": Y, "r": R.astype(np.float32), "x": X, "b": B, "id": IDS})

# Each expected value is computed from the float64 decimals.
EXPECTED_CONDITIONS = {
    "abs(r) <= 0.2": abs(R) <= 0.2,
    "-r >= -0.2": R <= 0.2,
    "0.7 <= -(-r)": R >= 0.7,
    "pmin(r, .5) <= 0.2": R <= 0.2,
    "pmin(r, 0.3) == 0.3": R >= 0.3,
    "pmax(0.2, r) == 0.2": R <= 0.2,
    "pmax(r, x) >= 0.7": np.maximum(R, X) >= 0.7,
    "pmin(r, 0.2) == pmax(r, 0.2)": R == 0.2,
    "abs(r) == x": abs(R) == X,
    "abs(r) %in% c(0.2, 0.7)": np.isin(abs(R), [0.2, 0.7]),
    "ifelse(b, r, 0.2) <= 0.2": np.where(B, R, 0.2) <= 0.2,
    "ifelse(b, x, -r) == 0.7": np.where(B, X, -R) == 0.7,
    "ifelse(b, r, id) == 16777217": IDS == 2**24 + 1,
    "between(np.clip(coalesce(I(r), 0), 0.1, 0.8), 0.2, 0.3)": (R >= 0.2) & (R <= 0.3),
    # A float32 condition does not lower the precision of the branches.
    "ifelse(r, x, 0) > 0.2 - 1e-12 & x < 0.21": X == 0.2,
}
EXPECTED_GROUPS = {f"I({text})": mask for text, mask in EXPECTED_CONDITIONS.items()} | {
    "cut(abs(r), c(0, 0.2, 0.7, 1))": np.digitize(abs(R), [0.2, 0.7], right=True),
    "cut(-r, c(-1, -0.2, 0.7, 1), right=FALSE)": np.digitize(-R, [-0.2, 0.7]),
    "cut(pmin(r, 0.7), c(-1, 0.2, 0.7))": R > 0.2,
    "cut(pmax(r, 0.2), c(0.2, 0.3, 1), include.lowest=TRUE)": R > 0.3,
}


@pytest.fixture(scope="module", params=["duckdb", "postgres"])
def engine(request, tmp_path_factory):
    if request.param == "duckdb":
        yield databases.DuckDB(tmp_path_factory.mktemp("duckdb"))
    else:
        with databases.run_postgres_server() as server:
            yield server


@pytest.mark.parametrize("term", EXPECTED_GROUPS)
def test_predictions_and_sql_are_group_means(engine, term):
    groups = EXPECTED_GROUPS[term]
    expected = [Y[groups == group].mean() for group in groups]
    model = bigglm.fit(f"y ~ {term}", TABLE, client=False)
    assert_allclose(model.predict(TABLE, client=False), expected)
    engine.load(TABLE)
    assert_allclose(engine.score(model.to_sql(engine.dialect)), expected)


@pytest.mark.parametrize("where", EXPECTED_CONDITIONS)
def test_filter_selects_the_expected_rows(tmp_path, where):
    pq.write_table(TABLE, tmp_path / "rows.parquet", row_group_size=20)
    model = bigglm.fit("y ~ 1", tmp_path, where=where, client=False)
    assert_allclose(model.coef, Y[EXPECTED_CONDITIONS[where]].mean())


def test_selected_constants_are_not_rounded_in_the_model():
    model = bigglm.fit("y ~ 0", TABLE, offset="pmin(r, 0.25 + 1e-12)", client=False)
    expected = np.minimum(R.astype(np.float32).astype(float), 0.25 + 1e-12)
    assert_allclose(model.predict(TABLE, client=False), expected, rtol=1e-15)

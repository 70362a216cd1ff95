"""Each registered function's derivative against finite differences, and SQL against predict."""

import datetime as dt
from dataclasses import replace

import databases
import numpy as np
import pyarrow as pa
import pytest
import sqlglot
from numpy.testing import assert_allclose

import bigglm
from bigglm.core.columns import Batch, from_arrow
from bigglm.formula.differentiation import differentiate_expression
from bigglm.formula.evaluation import evaluate_expression
from bigglm.formula.nodes import Call, Name, walk_nodes
from bigglm.formula.registry import EQUAL_BREAKS, FUNCTIONS, LEVELS, RELABEL
from bigglm.formula.smooths import Smooth

ROW_COUNT = 200
rng = np.random.default_rng(5)
START = dt.datetime(2023, 12, 1, tzinfo=dt.UTC)
COLUMNS = {
    "x": rng.uniform(0.01, 0.99, ROW_COUNT),
    "z": rng.uniform(1, 3, ROW_COUNT),
    "g": rng.choice(["a", "b", "c"], ROW_COUNT),
    "digits": rng.choice(["1.5", " -2", "3e1"], ROW_COUNT),
    "flag": rng.choice(["TRUE", "F"], ROW_COUNT),
    "day": rng.choice(["2024-02-29", "2023/12/31", "2024-01-05 10:00"], ROW_COUNT),
    "f": rng.integers(0, 5, ROW_COUNT).astype(np.float32) / np.float32(10),
    "d": [START.date() + dt.timedelta(int(n)) for n in rng.integers(0, 3, ROW_COUNT)],
    "t": [START + dt.timedelta(hours=int(n) ** 2) for n in rng.integers(0, 60, ROW_COUNT)],
}
TABLE = pa.table(
    {name: pa.array(values, mask=rng.random(ROW_COUNT) < 0.03) for name, values in COLUMNS.items()}
    | {"y": rng.normal(size=ROW_COUNT)}
)
TABLE = TABLE.set_column(8, "t", TABLE["t"].cast(pa.timestamp("us", "Asia/Tokyo")))

# A term that uses each function. The default is name(x).
EXAMPLES = {
    **{
        sign: f"I((x + 2) {sign} z)"
        for sign in ["+", "*", "/", "^", "%%", "%/%", "<", ">", "<=", ">="]
    },
    **{name: f"{name}(t)" for name in ("year", "quarter", "month", "day", "weekday", "hour")},
    **{
        name: f"I(z * {name}(x))"
        for name in ["mean", "median", "min", "max", "sum", "var", "sd", "IQR"]
    },
    **{name: f"{name}(x * 40 - 20)" for name in ["floor", "ceil", "trunc", "sign", "as.integer"]},
    **{name: f"{name}(x * 3, z)" for name in ("pmin", "pmax")},
    **{name: f"{name}(x, df=4)" for name in ("bs", "ns")},
    "negate": "I(-x)",
    "==": "I(f == 0.2) + I(as.Date(t) == d)",
    "!=": "I(g != 'a') + I(t > d) + I(t < '2023-12-02 03:00')",
    "&": "I(x > 0.5 & z > 2)",
    "|": "I(x > 0.5 | f <= 0.1)",
    "!": "I(!(x > 0.5))",
    "%in%": "I(g %in% c('a')) + I(f %in% c(0.1, 0.3)) + I(floor(z) %in% 1)",
    "log": "log(x, 3) + log(z)",
    "acosh": "acosh(x + 1)",
    "qnorm": "qnorm(x) + qnorm(x^40)",
    "round": "round(floor(x * 40) / 2) + round(z, 2) + round(x * 100, -1)",
    "fold": "fold(g, 100)",
    "ifelse": "ifelse(z > 2, x^2, -x)",
    "NA": "ifelse(z > 1.2, x, NA) + ifelse(z > 1.4, g, NA)",
    "as.numeric": "as.numeric(digits) + as.numeric(x) + as.numeric(z > 2)",
    "as.logical": "as.logical(flag) + as.logical(f)",
    "as.character": "as.character(floor(z * 4) / 2) + as.character(x > 0.5) + as.character(d)",
    "as.Date": "as.Date(day) + as.Date(t) + I(d > as.Date('2023-12-01')) + day(d)",
    "factor": "factor(f)",
    "cut": "cut(f, c(-1, 0.1, 0.3, 1))",
    "interaction": "interaction(d, x > 0.5)",
    "range": "ns(x, df=2, Boundary.knots=range(x))",
    "quantile": "pmin(x, quantile(z, 0.1) / 2)",
    "poly": "poly(x, 3)",
    "1|": "(1 | g)",
    RELABEL: "factor(g, levels=c('a', 'b', 'c'), labels=c('u', 'v', 'u'))",
    EQUAL_BREAKS: "cut(x, 3)",
    LEVELS: "interaction(g, f)",
}

pytestmark = pytest.mark.filterwarnings("ignore::bigglm.BigGLMWarning")


@pytest.fixture(scope="module", params=["duckdb", "postgres"])
def engine(request, tmp_path_factory):
    def prepare_engine(engine):
        engine.load(TABLE)
        engine.set_zone("America/New_York")
        return engine

    if request.param == "duckdb":
        yield prepare_engine(databases.DuckDB(tmp_path_factory.mktemp("duckdb")))
    else:
        with databases.run_postgres_server() as server:
            yield prepare_engine(server)


def fit_example(name):
    model = bigglm.fit(f"y ~ {EXAMPLES.get(name, f'{name}(x)')}", TABLE, client=False)
    nodes = (
        descendant
        for node in model.result.design.formula.variables
        for descendant in walk_nodes(node)
    )
    assert any(isinstance(node, Call) and node.function == name for node in nodes)
    return model


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "fold"])
def test_sql_matches_evaluation(engine, name):
    model = fit_example(name)
    expected = model.predict(TABLE, client=False)
    assert_allclose(engine.score(model.to_sql(engine.dialect)), expected, rtol=1e-9, atol=1e-11)
    # sqlglot's parser reaches Python's recursion limit in the long polynomial of pnorm.
    if engine.dialect == "duckdb" and name != "pnorm":
        for dialect in ("spark", "bigquery", "snowflake"):
            sqlglot.parse_one(model.to_sql(dialect), dialect)


@pytest.mark.parametrize(
    "name", [name for name, function in FUNCTIONS.items() if function.derivative]
)
def test_derivative_matches_finite_differences(name):
    design = fit_example(name).result.design
    table = TABLE.drop_null()
    columns = {key: from_arrow(table[key]) for key in ("x", "z")}
    columns["digits"] = from_arrow(table["digits"].dictionary_encode())

    def compute_values(node, along, step):
        shifted = replace(columns[along], values=columns[along].values + step)
        batch = Batch(columns | {along: shifted}, len(table), ())
        values = evaluate_expression(node, batch, design.transform_states).values
        return (
            Smooth.from_state(design.transform_states[node]).locate_pieces(values)[1]
            if name == "s"
            else values
        )

    for node in design.formula.variables:
        for along in ("x", "z"):
            difference = compute_values(node, along, 1e-7) - compute_values(node, along, -1e-7)
            actual = differentiate_expression(
                node, Name(along), Batch(columns, len(table), ()), design.transform_states
            )
            assert_allclose(actual, difference / 2e-7, rtol=1e-5, atol=1e-6)


def test_sql_is_null_in_an_empty_cell(engine):
    table = TABLE.to_pandas()
    model = bigglm.fit("y ~ g * flag", table[(table.g != "b") | (table.flag != "F")], client=False)
    expected = model.predict(TABLE, client=False)
    assert expected[(table.g == "b") & (table.flag == "F")].isna().all()
    assert_allclose(engine.score(model.to_sql(engine.dialect)), expected)

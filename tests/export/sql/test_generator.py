"""`to_sql` against `predict`, in real engines."""

import dataclasses
import datetime as dt
import random
import sys
import unicodedata

import databases
import numpy as np
import pyarrow as pa
import pytest
import sqlglot
from scipy import special

import bigglm
from bigglm.core.columns import Batch, from_arrow
from bigglm.export.sql import expressions, operations
from bigglm.export.sql.builder import Writer
from bigglm.export.sql.dialects import ENGINES
from bigglm.export.sql.generator import generate_sql
from bigglm.families.links import NAMED_LINKS, Log, Power
from bigglm.formula import evaluation
from bigglm.formula.parser import parse_expression
from bigglm.formula.registry import FUNCTIONS
from bigglm.spec.model_spec import build_spec

DIALECTS = ["duckdb", "postgres", "spark", "bigquery", "snowflake"]
SPECIAL_TEXT = [
    "it's",
    'a"b',
    "back\\slash\\",
    "two\nlines\r",
    "--x",
    "/*y*/",
    "a;b",
    "007",
    "7",
    "",
]
SPECIAL_TEXT += [
    "é漢😀",
    "%s",
    "$$",
    "${x}",
    "`",
    "NULL",
    "\\'",
    "{a}",
    " a",
    "a ",
    "A",
    "a",
    "?",
    ":x",
]
START = dt.datetime(2023, 12, 30)


@pytest.fixture(scope="module", params=["duckdb", "postgres"])
def engine(request, tmp_path_factory):
    if request.param == "duckdb":
        yield databases.DuckDB(tmp_path_factory.mktemp("duckdb"))
    else:
        with databases.run_postgres_server() as server:
            yield server


def build_table(row_count, seed, is_new=False):
    """Build seeded rows. New rows have a wider range, NaN and unseen levels."""
    rng = np.random.default_rng(seed)
    scale = 1 + is_new
    columns = {
        "x": rng.normal(0, scale, row_count),
        "z": rng.lognormal(0, scale / 2, row_count),
        "f": rng.integers(0, 4 + is_new, row_count).astype(np.float32) / np.float32(10),
        "i": rng.integers(-3 - is_new, 4, row_count).astype(np.int32),
        "big": 2**62 + rng.integers(0, 3 + is_new, row_count),
        "g": rng.choice(
            list("abcde"), row_count, p=[0.2] * 5 if is_new else [0.5, 0.3, 0.17, 0.03, 0]
        ),
        "h": rng.choice(["u", "V", "é"], row_count),
        "b": rng.random(row_count) < 0.4,
        "d": [
            START.date() + dt.timedelta(int(n) * 16) for n in rng.integers(0, 5 + is_new, row_count)
        ],
        "t": [
            START + dt.timedelta(hours=int(n) * 23.5)
            for n in rng.integers(0, 5 + is_new, row_count)
        ],
    }
    if is_new:
        for name in "xzf":
            columns[name][rng.random(row_count) < 0.03] = np.nan
    table = {
        name: pa.array(values, mask=rng.random(row_count) < 0.04)
        for name, values in columns.items()
    }
    table["c"] = table["g"].dictionary_encode()
    return pa.table(table | {"y": rng.uniform(0.2, 0.8, row_count)})


TRAINING_TABLE, NEW_TABLE = build_table(1500, 1), build_table(250, 2, is_new=True)


def fit_model(formula, table=TRAINING_TABLE, **options):
    return bigglm.fit(formula, table, client=False, **options)


def assert_scores(engine, model, table=None, atol=1e-13, **options):
    """Compare SQL with `predict` on `table`, or on NEW_TABLE, which must already be loaded."""
    if table is not None:
        engine.load(table)
    expected = model.predict(
        NEW_TABLE if table is None else table, unseen="nan", client=False, **options
    )
    assert expected.notna().any()
    actual = engine.score(model.to_sql(engine.dialect, **options))
    np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=atol, err_msg=model.formula)


TERMS = [
    "1",
    "x + z + i + f + b + g + c:x + d + t",
    "0 + g * h + x:z",
    "g:h:x + b * i",
    'C(g, contrast="sum") * C(h, ref="u") * x',
    'C(g, min_count=100) * z + C(h, missing="level") + C(b, missing="level")',
    'C(g, min_count=100, missing="level") + C(i, min_count=5000) + C(x > 0, missing="level")',
    'C(f, missing="level") + factor(i) + C(h, levels=c("é", "u", "V"))',
    "factor(big) + factor(d) + factor(t)",
    "I(big == 4611686018427387905) + I(big %in% c(4611686018427387904, 3)) + I(big > i)",
    "factor(ifelse(b, big, 0)) + factor(ifelse(x > 0, g, 'other'))",
    "bs(x, df=6) + ns(z, df=4) + bs(i, degree=1, knots=c(0, 0))",
    "g * ns(x, df=3) + bs(x, degree=2):poly(z, 2) + I(ns(log(z), df=2))",
    "poly(x, 5) + poly(z, 3, raw=TRUE) + poly(i, 1) + scale(t) + I(center(d)^2)",
    "cut(x, c(-Inf, -1, 0, Inf)) + cut(i, c(-4, 0, 3), right=FALSE, include.lowest=TRUE)",
    "cut(i, c(-4, 1, 3), include.lowest=TRUE, labels=c('lo', 'hi')):z",
    "year(d) + month(t) + factor(weekday(d)) + weekday(t) + I(as.Date(t) - d)",
    'I(d >= "2024-01-15") + I("2024-01-01 12:00" < t) + I(t > d) + I(t < "2024-01-01T00:00+02:00")',
    'I(d %in% c("2024-01-15", "2023-12-30")) + I(g %in% c("a", "e")) + I(i %in% 1:2) + I(h < "a")',
    'I(g > h) + I(c == "b") + is.na(x) + is.na(g) + is.na(pmin(z, i)) + I(b | f > 0) + I(!b & i)',
    "ifelse(i > 0, log(i), 0) + pmax(log(abs(i)), -2) + pmin(1 / abs(i), 5, z) + I(i / 2)",
    "I(i %% 3) + I(i %/% 2) + I(x %% -0.3) + I(big * i / 1e18) + I(2^i) + I(x - -1 - (z - i))",
    "x + I(2 * x) + factor(x > 100) + offset(log(z)) + offset(b)",
    "I(exp(-z^5) * x) + I(1 / (1 + exp(400 * x))) + exp(-1000 * abs(x)):exp(-900 * z)",
]


@pytest.mark.parametrize("terms", TERMS)
def test_terms_match_predict(engine, terms):
    assert_scores(engine, fit_model(f"y ~ {terms}"), NEW_TABLE)


PENALISED = [
    "s(x, k=6) + s(z, cyclic=TRUE, knots=c(0.5, 1.5)) + s(t, k=4)",
    "h + s(x, by=h, k=5) + s(log(z), by=b, k=5)",
    "x + (1 | g) + (1 | big) + (1 | d)",
    "(1 | g/i) + (1 | b:f:d) + (1 | big:t) + (1 | c:h)",
    "(1 | floor(x * 80):h)",
]


@pytest.mark.filterwarnings("ignore::bigglm.BigGLMWarning")
@pytest.mark.parametrize("terms", PENALISED)
def test_smooths_and_random_intercepts(engine, terms):
    signal = 'sin(3 * x) + sin(6 * z) + i * (g > "b") + (big > 4611686018427387904) * weekday(t)'
    model = fit_model(f'I(y + {signal} + b * f * month(d) + (c == "a") * (h == "u")) ~ {terms}')
    assert model.random_sd.drop("g", errors="ignore").all()
    assert_scores(engine, model, NEW_TABLE, atol=1e-11)
    for dialect in DIALECTS[2:]:
        sqlglot.parse_one(model.to_sql(dialect), dialect)


def test_group_labels_may_contain_colons(engine):
    pairs = [("a:b", "c"), ("a", "b:c"), ("a\\", ":c"), ("", ""), ("it's\n", "\\")]
    a, b = zip(*pairs * 20, strict=True)
    table = pa.table({"a": a, "b": b, "y": np.arange(100) % 5 + np.sin(np.arange(100))})
    new_table = pa.table({"a": [*a[:5], "a", "new", None], "b": [*b[:5], "c", "c", "c"]})
    assert_scores(engine, fit_model("y ~ (1 | a:b)", table), new_table)


def test_lasso_omits_zero_terms_but_propagates_their_missing_values(engine):
    formula = "I(y + x) ~ x * g + bs(z, df=8) + C(h, min_count=480)"
    model = fit_model(formula, penalty="lasso(0.5)")
    assert list(model.coef[model.coef != 0].index) == ["Intercept", "x"]
    assert_scores(engine, model, NEW_TABLE)
    assert len(model.to_sql(engine.dialect)) < len(fit_model(formula).to_sql(engine.dialect)) / 3


@pytest.mark.parametrize(
    ("family", "link"),
    [("multinomial", "logit"), *(("ordinal", k) for k in ("logit", "probit", "cloglog", "loglog"))],
)
def test_class_probabilities_match_predict(engine, family, link):
    offset = " + offset(f)" * (family == "ordinal")
    model = fit_model(
        f"floor(pmax(pmin(x + 6 * y, 4.5), 1)) ~ x + g{offset}", family=family, link=link
    )
    engine.load(NEW_TABLE)
    link_outcomes = model.classes[:-1] if family == "ordinal" else model.classes[1:]
    for prediction_type, outcomes in (("response", model.classes), ("link", link_outcomes)):
        expected = (
            model.predict(NEW_TABLE, prediction_type, unseen="nan", client=False).to_numpy().T
        )
        for outcome, column in zip(outcomes, expected, strict=True):
            sql = generate_sql(model.result, engine.dialect, True, prediction_type, int(outcome))
            np.testing.assert_allclose(engine.score(sql), column, rtol=1e-9, atol=1e-280)


def test_unsupported_outcomes_raise():
    probit = fit_model("h ~ x", family="multinomial", link="probit").result
    for result, outcome, message in [
        (probit, "u", "no closed form"),
        (probit, None, "Choose it with outcome="),
        (probit, "w", "outcome"),
        (fit_model("y ~ x").result, "u", "Only a multinomial or ordinal"),
    ]:
        with pytest.raises(bigglm.UsageError, match=message):
            generate_sql(result, "duckdb", True, "response", outcome)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_parses(dialect):
    terms = " + ".join(TERMS[1::3]).replace("0 + ", "") + " + factor(floor(x * 100))"
    sql = fit_model(f"y ~ {terms}", family="quasibinomial", link="probit").to_sql(dialect)
    (tree,) = sqlglot.parse(f"SELECT {sql} FROM scored", dialect)
    used_columns = {
        column.name for column in tree.find_all(sqlglot.exp.Column) if column.this.quoted
    }
    assert used_columns == set(TRAINING_TABLE.column_names) - {"y"}


EDGE_VALUES = [
    0.0,
    1,
    -1,
    2,
    -3,
    0.1,
    -0.3,
    0.5,
    7.5,
    1e-9,
    1000,
    2.0**29,
    709.7,
    -745,
    800,
    1e17,
    -3e22,
]
EDGE_VALUES += [np.inf, -np.inf, np.nan, None]
BINARY = "+ - * / ^ %% %/% == != < <= > >= & |"
UNARY = "log log1p log2 log10 exp expm1 sqrt abs floor ceil sin cos sign"
OPERATIONS = [f"{name}(x)" for name in UNARY.split()] + ["pmin(x, z)", "pmax(x, z, 1)", "!x"]
OPERATIONS += [f"x {sign} z" for sign in BINARY.split()]
OPERATIONS += ["x^2", "x^-1.5", "x^0", "x / 0", "x %% 0", "x %/% 0", "x %% 0.1", "ifelse(x, z, 2)"]
OPERATIONS += ["exp(x) * exp(z)", "exp(x) / exp(z)", "floor(log10(x))", "floor(log2(x))"]


@pytest.mark.parametrize("text", OPERATIONS)
def test_operations_match_on_edge_values(engine, text):
    """An infinite or undefined intermediate value may still give a finite result."""
    edge_values = np.array(EDGE_VALUES, object)
    table = pa.table(
        {"x": edge_values.repeat(len(edge_values)), "z": np.tile(edge_values, len(edge_values))}
    )
    node, types = parse_expression(text), {"x": "number", "z": "number"}
    batch = Batch({name: from_arrow(table[name]) for name in types}, len(table), ())
    column = evaluation.evaluate_expression(node, batch, {})
    expected = column.values.astype(float)
    for mask in (column.missing, column.undefined):
        if mask is not None:
            expected[mask] = np.nan
    writer = Writer(ENGINES[engine.dialect], types)
    value = operations.to_number(expressions.Translator(writer, types, {}).translate(node))
    engine.load(table)
    actual = engine.score(value.nullify_nan().sql.sql(engine.dialect))
    # Engines disagree with each other on these, and with C.
    x, z = (table[name].to_numpy() for name in types)
    is_comparable = ~(np.isinf(z) & (abs(x) == 1) | (x == -np.inf)) if "^" in text else slice(None)
    np.testing.assert_allclose(actual[is_comparable], expected[is_comparable], rtol=2e-15)


def test_every_function_but_fold_is_translated():
    assert {
        name
        for name, function in FUNCTIONS.items()
        if function.input_count != 0 and not function.sql
    } == {"fold"}


def generate_number(rng, depth):
    """Return an expression that is finite wherever it is not missing."""
    if not depth:
        return rng.choice(["x", "z", "i", "f", "b", "month(d)", "x", "z"])
    a, b = generate_number(rng, depth - 1), generate_number(rng, rng.randrange(depth))
    forms = "(A+B) (A-B) (A*B) (-A) (A/(1+abs(B))) (A^2) log1p(abs(A)) sqrt(abs(A)) sin(A) cos(A)"
    forms += " exp(-abs(A)) pmin(A,B) pmax(A,B,0.5) ifelse(C,A,B) (i%%3*A) (i%/%2+A) scale(A+x)"
    forms += " pmax(log(abs(A)),-3) ifelse(is.na(A),1,A) (abs(A)^0.7) expm1(pmin(A,2)) (C*A)"
    return rng.choice(forms.split()).translate({65: a, 66: b, 67: generate_condition(rng)})


def generate_condition(rng):
    simple = [
        "x>0.2",
        "g=='a'",
        "h!='u'",
        "b",
        "i%in%c(1,-2)",
        "is.na(z)",
        "d<'2024-02-01'",
        "z<=i",
    ]
    return rng.choice(["({})", "(!{})", "({}&{})", "({}|{})"]).format(*rng.sample(simple, 2))


def generate_variable(rng):
    forms = "I(A) I(A) bs(A+x,df=4) ns(A+z,df=3) poly(A+x,2) cut(A,c(-Inf,0.55,1.55,Inf)) I(B) g h"
    forms += " factor(i) C(g,min_count=80) C(h,contrast='sum') C(g,missing='level')"
    inner = {65: generate_number(rng, rng.randrange(4)), 66: generate_condition(rng)}
    return rng.choice(forms.split()).translate(inner)


@pytest.mark.parametrize("seed", range(30))
def test_random_formulas(engine, seed):
    rng = random.Random(seed)
    terms = [
        rng.choice("*:").join(generate_variable(rng) for _ in range(rng.choice([1, 1, 2])))
        for _ in range(rng.randint(1, 3))
    ]
    model = fit_model(f"y ~ {rng.choice('011')} + {' + '.join(terms)}")
    assert_scores(engine, model, NEW_TABLE, atol=1e-12 * max(1, model.coef.abs().max()))


def build_link_model(link):
    """Return a model with this link, whose linear predictor is x."""
    model = fit_model("y ~ 0 + offset(x) + z")
    result = model.result
    coefficients = dataclasses.replace(result.coefficients, centred=np.zeros(1))
    spec = build_spec(dataclasses.replace(result.spec.arguments, link=link))
    return bigglm.Model(dataclasses.replace(result, spec=spec, coefficients=coefficients))


@pytest.mark.parametrize("link", [*NAMED_LINKS.values(), Power(0.3)], ids=str)
def test_inverse_links_match_in_the_tails(engine, link):
    magnitudes = np.concatenate(
        [np.geomspace(1e-12, 1e12, 97), np.linspace(0.1, 37, 200), [690, 750]]
    )
    table = pa.table(
        {"x": [*magnitudes, *-magnitudes, None], "z": np.ones(2 * len(magnitudes) + 1)}
    )
    assert_scores(engine, build_link_model(link), table, atol=1e-300)


def test_probit_is_as_accurate_as_scipy(engine):
    x = np.linspace(-10, 8, 1001)
    engine.load(pa.table({"x": x, "z": x}))
    actual = engine.score(build_link_model(NAMED_LINKS["probit"]).to_sql(engine.dialect))
    np.testing.assert_allclose(actual, special.ndtr(x), rtol=5e-14)


def test_offsets_and_the_link_scale(engine):
    model = fit_model("y ~ g + offset(log(z))", family="quasipoisson", offset="x / 10")
    assert_scores(engine, model, NEW_TABLE, type="link")
    assert_scores(engine, model, NEW_TABLE.select(["g"]), offset=False)


@pytest.mark.parametrize(
    "term", ["log(x)", "I(1 / x)", "cut(x, c(0, 5, 9))", "is.na(sqrt(x - 1))", "C(x, levels=1:8)"]
)
def test_rows_that_predict_rejects_are_null(engine, term):
    table = pa.table({"x": np.arange(1.0, 9), "y": np.arange(8) % 3 + 1})
    model = fit_model(f"y ~ {term}", table, family="poisson")
    table = pa.table({"x": [2.0, 0.0]})
    with pytest.raises(bigglm.DataError):
        model.predict(table, client=False)
    engine.load(table)
    assert list(np.isnan(engine.score(model.to_sql(engine.dialect)))) == [False, True]


def test_polynomial_of_maximum_degree(engine):
    rng = np.random.default_rng(0)
    table = pa.table({"x": rng.uniform(1990, 2020, 500), "y": rng.normal(size=500)})
    assert_scores(engine, fit_model("y ~ poly(x, 25)", table), table, atol=1e-12)


def test_times_match_in_a_non_utc_session(engine):
    def convert_zone(table):
        return pa.table({"t": table["t"].cast(pa.timestamp("us", "Asia/Tokyo")), "y": table["y"]})

    engine.set_zone("Asia/Tokyo")
    for terms in ('weekday(t) + year(t) + I(t > "2024-01-01 03:00") + t', "factor(t)"):
        assert_scores(
            engine, fit_model(f"y ~ {terms}", convert_zone(TRAINING_TABLE)), convert_zone(NEW_TABLE)
        )
        assert_scores(engine, fit_model(f"y ~ {terms}"), NEW_TABLE)
    engine.set_zone("UTC")


def build_special_table(extra_levels=0):
    levels = SPECIAL_TEXT + [f"level {n}" for n in range(extra_levels)]
    names = ["a \"b\" 'c'", "back\\slash\\", "--x\n/*", "select", "_v1", "_a", "a.b", "%s é"]
    rng = np.random.default_rng(3)
    numbers = {name: rng.normal(size=3 * len(levels)) for name in (*names, "y")}
    return pa.table({"the; level": levels * 3, **numbers})


@pytest.mark.parametrize("extra_levels", [0, 300])
def test_names_and_levels_are_escaped(engine, extra_levels):
    table = build_special_table(extra_levels)
    assert_scores(engine, fit_model("y ~ .", table), table)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_names_and_levels_round_trip_in_every_dialect(dialect):
    table = build_special_table().drop_columns(["a.b"] if dialect == "bigquery" else [])
    tree = sqlglot.parse_one(fit_model("y ~ .", table).to_sql(dialect), dialect)
    names = {name.name for name in tree.find_all(sqlglot.exp.Identifier) if name.quoted}
    assert names == set(table.column_names) - {"y"}
    case = next(case for case in tree.find_all(sqlglot.exp.Case) if case.this)
    branches = (branch.this.find_all(sqlglot.exp.Literal) for branch in case.args["ifs"])
    expected = {*SPECIAL_TEXT, *(unicodedata.normalize("NFD", text) for text in SPECIAL_TEXT)}
    assert sorted("".join(literal.name for literal in branch) for branch in branches) == sorted(
        expected
    )


@pytest.mark.parametrize(
    "terms",
    [
        "s * b + x",
        "C(s, min_count=5, missing='level') + C(n, min_count=3):x",
        "factor(n + 0) + factor(n / 8)",
        "factor(long) + factor(day)",
        "factor(n):ns(x, df=2)",
    ],
)
def test_large_lookup_tables(engine, terms):
    def build_level_table(seed, levels):
        rng = np.random.default_rng(seed)
        n, is_missing = rng.integers(-5, levels, 2500), rng.random(2500) < 0.02
        columns = {"n": n, "s": n.astype(str), "long": n + 2**62, "day": n.astype("datetime64[D]")}
        others = {
            "x": rng.normal(size=2500),
            "y": rng.normal(size=2500),
            "b": rng.random(2500) < 0.5,
        }
        return pa.table(
            {name: pa.array(values, mask=is_missing) for name, values in columns.items()} | others
        )

    assert_scores(
        engine,
        fit_model(f"y ~ {terms}", build_level_table(1, 220)),
        build_level_table(2, 240)[:300],
        atol=1e-10,
    )


@pytest.fixture(scope="module")
def large_factor_model():
    levels = np.char.add("L", np.arange(200_000).astype(str))
    table = pa.table({"g": levels.repeat(2), "y": np.random.default_rng(0).normal(size=400_000)})
    return fit_model("y ~ g", table)


def test_factor_with_200_000_levels(engine, large_factor_model):
    assert_scores(
        engine,
        large_factor_model,
        pa.table({"g": [None, *(f"L{n}" for n in range(0, 210_000, 99))]}),
    )


def test_term_count_above_the_engine_depth_limit(engine):
    values = np.random.default_rng(0).normal(size=(1101, 1300))
    table = pa.table(list(values), names=["y", *(f"x{n}" for n in range(1100))])
    float32_table = pa.table(
        {name: table[name][:5].cast(pa.float32()) for name in table.column_names}
    )
    assert_scores(engine, fit_model("y ~ .", table), float32_table, atol=1e-11)


def test_sql_length_is_linear_in_nesting_depth(engine):
    term = "x"
    for _ in range(8):
        term = f"pmax(log1p(z), sqrt(abs({term} - z)))"
    model = fit_model(f"y ~ {term}")
    assert len(model.to_sql(engine.dialect)) < 30_000
    assert_scores(engine, model, NEW_TABLE)


def test_long_ifelse_chain(engine):
    term = "0"
    for step in range(55):
        term = f"ifelse(z < {(55 - step) / 10}, {step % 7}, {term})"
    assert_scores(engine, fit_model(f"y ~ {term}"), NEW_TABLE)


def test_node_limit_raises(monkeypatch):
    monkeypatch.setattr("bigglm.export.sql.generator.MAX_NODES", 20_000)
    term = "i"
    for _ in range(30):
        term = f"ifelse({term} > i, i, big)"
    with pytest.raises(bigglm.UsageError, match="nested too deeply"):
        fit_model(f"y ~ 0 + {term}").to_sql("duckdb")


def test_inexpressible_models_raise(monkeypatch):
    class Shifted(Log):
        def inverse(self, eta):
            return np.exp(eta) + 1

    model = fit_model("y ~ x")
    cases = [
        (fit_model("y ~ fold(i, 3)"), "duckdb", r"fold\(i, 3\) in SQL"),
        (fit_model("y ~ is.na(C(g, missing='level'))"), "duckdb", "inside another call"),
        (build_link_model(Shifted()), "duckdb", "shifted link"),
        (fit_model("y ~ g", pa.table({"g": ["a\0", "b"] * 2, "y": [1, 2, 3, 5]})), "duckdb", "NUL"),
        (
            fit_model("y ~ .", pa.table({"${x}": [1, 2, 3], "y": [1, 2, 5]})),
            "spark",
            "Rename the column",
        ),
        (fit_model("y ~ a.b", build_special_table()), "bigquery", "Rename the column"),
        (model, "postgress", "Did you mean 'postgres'"),
    ]
    for invalid_model, dialect, message in cases:
        with pytest.raises(bigglm.UsageError, match=message):
            invalid_model.to_sql(dialect)
    assert build_link_model(Shifted()).to_sql("postgresql", type="link")
    monkeypatch.setitem(sys.modules, "sqlglot", None)
    with pytest.raises(bigglm.UsageError, match=r"\[sql\] extra"):
        model.to_sql("duckdb")

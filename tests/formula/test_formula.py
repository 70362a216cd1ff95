"""The formula language: its grammar, functions, factors, stateful transforms and limits."""

import contextlib
import datetime as dt
import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import BSpline, CubicSpline
from synthetic import write_parts

import bigglm
from bigglm.formula.parser import MAX_DEPTH, MAX_LENGTH, parse_expression
from bigglm.formula.terms import expand_formula

ROW_COUNT = 48
rng = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "y": rng.normal(size=ROW_COUNT),
        "x": rng.uniform(1, 9, ROW_COUNT),
        "z": rng.normal(size=ROW_COUNT),
        "k": np.resize([10, 9, 2, -1], ROW_COUNT),
        "g": rng.permutation(["a"] * 10 + ["b"] * 30 + ["C"] * 5 + ["é"] * 3),
        "b": rng.random(ROW_COUNT) < 0.5,
        "m": np.where(np.arange(ROW_COUNT) % 5, rng.normal(size=ROW_COUNT), np.nan),
        "h": np.resize(np.array(["u", "v", None], object), ROW_COUNT),
        "d": [dt.date(2019, 12, 1) + dt.timedelta(17 * row) for row in range(ROW_COUNT)],
    }
)
x, z, k, m = (DATA[name].to_numpy() for name in "xzkm")


def fit_model(formula, data=DATA, **options):
    return bigglm.fit(formula, data, client=False, **options)


def fit_coefficient_names(formula, data=DATA, **options):
    return list(fit_model(formula, data, **options).coef.index)


def evaluate_offset(expression, data=DATA):
    """Evaluate `expression` as the offset of an empty model, which predicts NaN where it is
    missing.
    """
    data = data.assign(y=0.0)
    return fit_model("y ~ 0", data, offset=expression).predict(data, client=False).to_numpy()


def assert_matches_least_squares(model, columns, y=DATA.y):
    """Assert that the coefficients equal least squares on an intercept and `columns`."""
    expected = np.linalg.lstsq(np.column_stack([np.ones(len(y)), columns]), y)[0]
    assert_allclose(model.coef, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    ("right", "terms"),
    [
        ("a*b*c", "1 a b c a:b a:c b:c a:b:c"),
        ("b:a + a + c", "1 a c b:a"),
        ("a + b:c * d", "1 a d b:c b:c:d"),
        ("(a + b + c)^2 - a:b", "1 a b c a:c b:c"),
        ("(a + b)**9", "1 a b a:b"),
        ("a/b/c", "1 a a:b a:b:c"),
        ("(a + b)/c", "1 a b a:b:c"),
        ("a + b %in% a", "1 a a:b"),
        ("a - a + b + a + a:a", "1 b a"),
        ("a - (b - 1)", "1 a"),
        ("0 + a", "a"),
        ("-1 + a + 1", "1 a"),
        ("a - 1", "a"),
        ("a - 0", "1 a"),
        ("log(a) + np.log( a ) + offset(b)", "1 log(a)"),
        (". - b", "1 a c"),
        (".^2", "1 a b c a:b a:c b:c"),
    ],
)
def test_terms_expand_as_in_r(right, terms):
    formula = expand_formula(f"log(y) ~ {right}", ["a", "y", "b", "c"])
    assert ["1"] * formula.has_intercept + list(
        map(formula.get_term_label, formula.terms)
    ) == terms.split()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("1 + 2 * x - z / 4 / 2", 1 + 2 * x - z / 8),
        ("x - z - 1", (x - z) - 1),
        ("-x^2", -(x**2)),
        ("2^3^2 + x**-1", 512 + 1 / x),
        ("2 * k %% 3", 2 * (k % 3)),
        ("-k %% 3 + k %/% 4", (-k) % 3 + k // 4),
        ("k^-1 + k^20", 1 / k + k.astype(float) ** 20),
        ("x + 1 > 2 * 3", x > 5),
        ("!x > 5 & z < 0 | k == 2", ((x <= 5) & (z < 0)) | (k == 2)),
        ("(k >= 9) + (k <= 2) * 2 + (k != 10)", 1 * (k >= 9) + 2 * (k <= 2) + (k != 10)),
        ("k %in% c(-1, 10)", (k == -1) | (k == 10)),
        ("k %in% [2.0, 9.5] | k %in% 3:9", (k == 2) | (k == 9)),
        ("g %in% c('a', \"é\")", DATA.g.isin(["a", "é"])),
        ("g < 'a'", DATA.g == "C"),
        ("x < Inf & b == TRUE", DATA.b),
        ("d >= '2021-01-01'", DATA.d >= dt.date(2021, 1, 1)),
        *(
            (f"{prefix}{name}(x)", getattr(np, name)(x))
            for prefix in ("", "np.")
            for name in ("log", "log1p", "log2", "log10", "exp", "sqrt", "floor", "sin", "cos")
        ),
        ("abs(z) + ceiling(x)", abs(z) + np.ceil(x)),
        ("pmin(x, 5, k) + pmax(z, 0)", np.minimum(x.clip(max=5), k) + z.clip(0)),
        ("ifelse(z > 0, log(z), k)", np.where(z > 0, np.log(abs(z)), k)),
        ("year(d) * 100 + month(d)", [day.year * 100 + day.month for day in DATA.d]),
        ("weekday(d)", [day.weekday() for day in DATA.d]),
        ("scale(x)", (x - x.mean()) / x.std(ddof=1)),
        ("scale(x, 2, 4) + center(m)", (x - 2) / 4 + m - np.nanmean(m)),
        ("center(scale(x)^2)", (x - x.mean()) ** 2 / x.var(ddof=1) - (ROW_COUNT - 1) / ROW_COUNT),
        # Missing values.
        ("m^0 + pmax(m, 0) * 0", m * 0 + 1),
        ("m > 0", np.where(np.isnan(m), np.nan, m > 0)),
        ("h %in% c('u')", np.resize([1, 0, 0], ROW_COUNT)),
        ("is.na(log(abs(m))) + is.na(h)", 1 * np.isnan(m) + DATA.h.isna()),
        ("ifelse(is.na(m), 7, m)", np.nan_to_num(m, nan=7)),
        ("ifelse(m > 0, 1, 1)", m * 0 + 1),
        ("fold(m, 1)", m * 0),
        ("sqrt(C(b, missing='level'))", DATA.b),
        ("m > -9 | b", np.where(DATA.b, 1, m * 0 + 1)),
        ("m > -9 & b", np.where(DATA.b, m * 0 + 1, 0)),
    ],
)
def test_expression_matches_numpy(expression, expected):
    assert_allclose(
        evaluate_offset(expression), np.asarray(expected, float), rtol=1e-12, atol=1e-12
    )


def test_timestamps_use_their_own_zone():
    timestamps = pd.to_datetime(["2020-12-31 23:30", "2020-12-31 12:00"], utc=True)
    data = pd.DataFrame({"t": timestamps.tz_convert("Asia/Tokyo")})
    assert_array_equal(evaluate_offset("year(t)", data), [2021, 2020])
    assert_array_equal(evaluate_offset("t >= '2021-01-01'", data), [1, 0])


def test_missing_rows_are_dropped_and_counted_but_not_by_where():
    model = fit_model("y ~ m + h")
    assert model.n_dropped == DATA[["m", "h"]].isna().any(axis=1).sum() == ROW_COUNT - model.nobs
    assert "h 16, m 10" in str(model.summary())
    filtered = fit_model("y ~ x", where="m > 0")
    assert (filtered.nobs, filtered.n_dropped) == ((m > 0).sum(), 0)


def test_undefined_values_raise_instead_of_dropping_rows():
    for term in ("log(z)", "I(log(z) > 0)", "is.na(sqrt(z))", "I(1 / (k - 2))", "C(sqrt(k))"):
        with pytest.raises(bigglm.DataError, match=r"first: [zk] = "):
            fit_model(f"y ~ {term}")
    assert fit_model("y ~ log(z)", weights="z > 0").nobs == (z > 0).sum()


def test_coefficient_names():
    data = DATA.assign(**{"a b": x, "Intercept": z})
    expected = ["Intercept", "a b", "`Intercept`", "b[True]", "a b:b[True]"]
    assert fit_coefficient_names("y ~ `a b` + Intercept + b + b:`a b`", data) == expected
    assert fit_coefficient_names("y ~ 0 + h + b") == ["h[u]", "h[v]", "b[True]"]
    assert fit_coefficient_names("y ~ 0 + h:x") == ["h[u]:x", "h[v]:x"]


@pytest.mark.parametrize(
    ("term", "levels"),
    [
        ("g", "a b é"),
        ("factor(k)", "2 9 10"),
        ("C(k, ref=9)", "-1 2 10"),
        ("C(g, ref='a')", "C b é"),
        ("C(g, ref=largest())", "C a é"),
        ("C(g, levels=c('é', 'unused', 'b', 'a', 'C'))", "b a C"),
        ("C(k, levels=[10, 9, 2.0, -1, TRUE])", "9 2 -1"),
        ("C(g, min_count=10)", "b (other)"),
        ("C(g, min_count=11, ref='(other)')", "b"),
        ("C(h, missing='level')", "v (missing)"),
        ("C(ifelse(h == 'u', '(missing)', h), missing='level')", "v ((missing))"),
        ("C(ifelse(g == 'a', '(other)', g), min_count=9)", "b ((other))"),
        ("cut(k, c(100, -5, 2, 9))", "(2,9] (9,100]"),
        ("cut(k, c(-1, 2, 10, Inf), right=FALSE)", "[2,10) [10,Inf)"),
        ("cut(k, c(-1, 9, 10), right=FALSE, include.lowest=TRUE)", "[9,10]"),
        ("cut(k, c(-1, 2, 10), labels=c('low', 'high'), include.lowest=TRUE)", "high"),
    ],
)
def test_level_labels_and_order(term, levels):
    assert fit_coefficient_names(f"y ~ {term}")[1:] == [
        f"{term}[{level}]" for level in levels.split()
    ]


def test_factor_codings_give_group_means():
    means = DATA.groupby("g").y.mean()[["C", "a", "b", "é"]]
    summed = fit_model("y ~ C(g, contrast='sum')")
    assert_allclose(summed.coef, [means.mean(), *(means - means.mean())[:-1]])
    assert_matches_least_squares(
        fit_model("y ~ C(h, missing='level')"), np.c_[DATA.h == "v", DATA.h.isna()]
    )
    assert_matches_least_squares(fit_model("y ~ cut(k, c(-5, 2, 10))"), k > 2)


def test_rare_and_unseen_levels_are_pooled():
    new = pd.DataFrame({"g": ["C", "é", "never seen"]})
    predicted = fit_model("y ~ C(g, min_count=6)").predict(new)
    assert_allclose(predicted, DATA.y[DATA.g.isin(["C", "é"])].mean())


def test_largest_uses_weight_and_min_count_uses_frequency():
    weight_expression = "ifelse(g == 'é', 50, 1)"
    assert not any(
        "[é]" in name
        for name in fit_coefficient_names("y ~ C(g, ref=largest())", weights=weight_expression)
    )
    assert any(
        "[é]" in name
        for name in fit_coefficient_names("y ~ C(g, min_count=9)", freq_weights=weight_expression)
    )
    assert not any(
        "[é]" in name
        for name in fit_coefficient_names("y ~ C(g, min_count=9)", weights=weight_expression)
    )


def test_declared_level_order_is_preserved():
    data = DATA.assign(h=pd.Categorical(DATA.h, ["w", "v", "u"]))
    assert fit_coefficient_names("y ~ h", data) == ["Intercept", "h[u]"]


@pytest.mark.parametrize(
    ("response", "success"),
    [("h", "v"), ("C(h, ref='v')", "u"), ("ifelse(h == 'u', 'yes', 'no')", "u"), ("c == 1", "u")],
)
def test_the_second_level_of_a_response_is_success(response, success):
    data = DATA.dropna()
    data = data.assign(c=pd.Categorical((data.h == "u").astype(int)))[:-3]
    predicted = fit_model(f"{response} ~ 1", data, family="binomial").predict(data)
    assert_allclose(predicted, (data.h == success).mean(), rtol=1e-7)


def test_large_integers_stay_exact():
    ids = 2**60 + np.arange(ROW_COUNT) % 3
    data = DATA.assign(id=ids)
    assert_array_equal(evaluate_offset(f"id == {2**60 + 1}", data), ids == 2**60 + 1)
    assert_array_equal(evaluate_offset(f"id %in% c({2**60 + 1}, 7)", data), ids == 2**60 + 1)
    model = fit_model(f"y ~ C(id, ref={2**60 + 1})", data)
    assert model.coef.index[2].endswith(f"[{2**60 + 2}]")
    means = data.groupby("id").y.transform("mean")
    for dtype in ("int64", "uint64", "category"):
        assert_allclose(model.predict(data.astype({"id": dtype})), means)


def compute_splitmix(key, seed):
    state = (key + (seed + 1) * 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


@pytest.mark.parametrize("dtype", ["int8", "int64", "float32", "category", "str"])
def test_fold_is_a_fixed_hash_of_the_value(dtype):
    """Users' holdout sets depend on the hash, so it must never change."""
    ids = range(-100, 100)
    keys = [zlib.crc32(str(id).encode()) for id in ids] if dtype == "str" else ids
    data = pd.DataFrame({"id": ids}).astype(dtype)
    assert_array_equal(
        evaluate_offset("fold(id, 7)", data), [compute_splitmix(key, 0) % 7 for key in keys]
    )
    assert_array_equal(
        evaluate_offset("fold(id, 5, seed=3)", data), [compute_splitmix(key, 3) % 5 for key in keys]
    )


def test_poly_is_orthonormal_and_applies_to_new_rows():
    powers = np.vander(x, 4, increasing=True)
    q, r = np.linalg.qr(powers)
    model = fit_model("y ~ poly(x, 3)")
    assert_matches_least_squares(model, (q * np.sign(np.diag(r)))[:, 1:])
    assert_matches_least_squares(fit_model("y ~ poly(x, 3, raw=TRUE)"), powers[:, 1:])
    new = np.array([-3.0, 20.0])
    expected = np.polyval(np.polyfit(x, DATA.y, 3), new)
    assert_allclose(model.predict(pd.DataFrame({"x": new})), expected)


def test_splines_match_scipy():
    interior_knots = np.quantile(x, [1 / 3, 2 / 3])
    padded = np.r_[[x.min()] * 4, interior_knots, [x.max()] * 4]
    assert_matches_least_squares(
        fit_model("y ~ bs(x, df=5)"), BSpline.design_matrix(x, padded, 3).toarray()[:, 1:]
    )
    natural = CubicSpline(np.r_[x.min(), interior_knots, x.max()], np.eye(4), bc_type="natural")
    coef = np.linalg.lstsq(natural(x), DATA.y)[0]
    model = fit_model("y ~ ns(x, df=3)")
    assert_allclose(model.predict(DATA), natural(x) @ coef)
    extrapolated = (natural(x.max()) + 5 * natural(x.max(), 1)) @ coef
    assert_allclose(model.predict(pd.DataFrame({"x": [x.max() + 5]})), extrapolated)


def fit_knots(data, **options):
    (state,) = fit_model("y ~ bs(x, df=9)", data, **options).result.design.transform_states.values()
    return state["knots"]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("shape", ["distinct", "sorted", "few", "atom"])
def test_knots_are_exact_quantiles(shape, weighted, tmp_path):
    rng, row_count = np.random.default_rng(1), 150_001
    x = rng.lognormal(size=row_count)
    x = {"sorted": np.sort(x), "few": x.round(1), "atom": np.where(abs(x - 1) < 0.2, 1, x)}.get(
        shape, x
    )
    counts = rng.integers(0, 4, row_count) if weighted else np.ones(row_count, int)
    data = pd.DataFrame({"y": rng.normal(size=row_count), "x": x, "n": counts})
    actual = fit_knots(write_parts(tmp_path, data, 2), freq_weights="n" if weighted else None)
    assert_allclose(actual, np.quantile(np.repeat(x, counts), np.arange(8) / 7), rtol=1e-13)


def test_transforms_use_dropped_rows_but_not_filtered_or_zero_weight_rows():
    actual = fit_knots(DATA.assign(y=m), where="k != 2", weights="k != 9")
    assert_allclose(actual, np.quantile(x[(k != 2) & (k != 9)], np.arange(8) / 7))


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("(" * 5_000 + "x" + ")" * 5_000, f"more than {MAX_DEPTH} deep"),
        ("I(" + "-" * 5_000 + "x)", f"more than {MAX_DEPTH} deep"),
        ("x+" * MAX_LENGTH + "x", "the limit is 100,000"),
        ("*".join(f"x{i}" for i in range(40)), "more than 10,000 terms"),
        (f"({'+'.join(f'x{i}' for i in range(200))})^200", "more than 10,000 terms"),
        (f"I(k %in% c({'1:99999,' * 5_000}1))", "at most 100,000"),
        ("bs(x, df=1000000)", "to 1,000"),
        ("poly(x, 1000)", "to 25"),
    ],
    ids=lambda text: text[:16],
)
def test_formula_beyond_a_limit_raises(right, message):
    with pytest.raises(bigglm.FormulaError, match=message):
        fit_model(f"y ~ {right}")


def test_long_sum_is_within_the_depth_limit():
    assert len(expand_formula("y ~ " + " + ".join(f"x{i}" for i in range(5_000))).terms) == 5_000


SEEDED_SETTINGS = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
TOKENS = [*"~+-*/:^()[],=!<>&|.`'\"\\ 01xg\n\ud800", "%in%", "%%", "log(", "C(", "offset(", "1e999"]


@settings(SEEDED_SETTINGS, max_examples=600)
@given(st.text() | st.lists(st.sampled_from(TOKENS), max_size=12).map("".join))
def test_any_text_parses_or_raises_formula_error(text):
    for parse in (
        parse_expression,
        expand_formula,
        lambda right: expand_formula(f"y ~ {right}", ["x", "g"]),
    ):
        with contextlib.suppress(bigglm.FormulaError):
            parse(text)


def fill_templates(templates, *strategies):
    return st.builds(str.format, st.sampled_from(templates), *strategies)


COLUMNS = st.sampled_from([*DATA.columns[1:], "t", "c"])
CONSTANTS = st.sampled_from(
    ["0", "2", "4", "-1", "0.5", "Inf", "TRUE", "'a'", "c(-Inf, 2, Inf)", "c('u', 'v')", "c()"]
)
CALLS = [
    *(f"{name}({{0}})" for name in ("log", "exp", "I", "is.na", "month", "C", "scale", "ns")),
    *(f"I({{0}} {sign} {{1}})" for sign in ("+", "-", "/", "^", "%%", "==", "<", "&", "|")),
    *(f"{name}({{0}}, {{2}})" for name in ("fold", "cut", "poly", "bs", "ns", "scale", "pmin")),
    *(f"C({{0}}, {key}={{2}})" for key in ("ref", "levels", "min_count")),
    *("C({0}, missing='level')", "C({0}, contrast='sum', ref=largest())", "I(!{0})"),
    *("bs({0}, knots={2})", "I({0} %in% {2})", "ifelse(b, {0}, {1})", "ifelse({0}, {1}, {2})"),
]
VARIABLES = st.recursive(
    COLUMNS,
    lambda children: fill_templates(CALLS, *[children | CONSTANTS] * 2, CONSTANTS),
    max_leaves=4,
)
FORMULAS = fill_templates(
    ["y ~ {0}", "y ~ {0} * {1}", "y ~ 0 + {0}:{1}", "y ~ {0} + offset({1})", "{0} ~ {1}"],
    VARIABLES,
    VARIABLES,
)
MIXED_TYPE_TABLE = pa.table(
    DATA.assign(t=pd.to_datetime(DATA.d).dt.tz_localize("UTC"), c=pd.Categorical(k))
)


@pytest.mark.filterwarnings("ignore::bigglm.BigGLMWarning")
@settings(SEEDED_SETTINGS, max_examples=500)
@given(FORMULAS, st.sampled_from(["gaussian", "gaussian", "binomial"]))
def test_any_formula_fits_or_raises_bigglm_error(formula, family):
    family = "gaussian" if formula.startswith("y") else family
    try:
        model = fit_model(formula, MIXED_TYPE_TABLE, family=family)
    except bigglm.BigGLMError:
        return
    assert model.evaluate(MIXED_TYPE_TABLE).deviance == pytest.approx(
        model.deviance, rel=1e-4, abs=1e-4
    )
    assert str(model.summary())

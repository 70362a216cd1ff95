"""The spellings of R, patsy and NumPy in formulas and families, against R's results."""

import json

import databases
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from paths import R_DIRECTORY, RELEASED_MODEL_DIRECTORY

import bigglm
from bigglm.core.columns import Batch, Column
from bigglm.formula import transforms
from bigglm.formula.evaluation import evaluate_expression
from bigglm.formula.parser import parse_expression
from bigglm.persistence.schema.design import upgrade_natural_spline

DATA = pd.read_csv(R_DIRECTORY / "idioms.csv")
R_RESULTS = json.loads((R_DIRECTORY / "idiom_answers.json").read_text())


def fit_model(formula, data=DATA, **options):
    return bigglm.fit(formula, data, client=False, **options)


def predict_with_sql(model, directory, data=DATA):
    engine = databases.DuckDB(directory)
    engine.load(pa.table(data))
    return engine.score(model.to_sql("duckdb"))


@pytest.mark.parametrize("answer", R_RESULTS["fits"], ids=lambda answer: answer["terms"][:40])
def test_idiom_matches_r_in_every_interface(answer, tmp_path):
    model = fit_model(f"y ~ {answer['terms']}")
    assert_allclose(model.coef, answer["coef"], rtol=1e-7, atol=1e-9)
    model.save(tmp_path / "model.bigglm")
    loaded = bigglm.load(tmp_path / "model.bigglm")
    expected = model.predict(DATA).to_numpy()
    assert_allclose(loaded.predict(DATA[:4]), expected[:4], rtol=1e-12)
    assert_allclose(loaded.refit(DATA, client=False).coef, answer["coef"], rtol=1e-7, atol=1e-9)
    assert_allclose(predict_with_sql(loaded, tmp_path), expected, rtol=1e-9)
    assert np.isfinite(loaded.marginal_effects(DATA)["estimate"]).all()


@pytest.mark.parametrize("answer", R_RESULTS["bases"], ids=lambda answer: answer["call"])
def test_spline_basis_matches_r(answer):
    design = fit_model(f"y ~ 0 + {answer['call']}").result.design
    columns = {name: Column("number", DATA[name].to_numpy()[:3]) for name in ("x", "z", "amount")}
    basis = evaluate_expression(
        design.formula.variables[0], Batch(columns, 3, ()), design.transform_states
    )
    assert_allclose(basis.values.T, answer["rows"], atol=1e-11)


@pytest.mark.parametrize("answer", R_RESULTS["families"], ids=lambda answer: answer["family"])
def test_family_call_matches_r(answer):
    assert_allclose(fit_model("k ~ x", family=answer["family"]).coef, answer["coef"], atol=1e-6)


def test_link_in_family_must_agree_with_link_argument():
    with pytest.raises(bigglm.UsageError, match="conflicts"):
        fit_model("k ~ x", family="poisson(link=sqrt)", link="log")
    with pytest.raises(bigglm.UsageError, match="Cannot read 'lnk=log'"):
        fit_model("k ~ x", family="poisson(lnk=log)")


@pytest.mark.parametrize(
    ("idiom", "equivalent"),
    [
        ("np.square(x) + np.power(z, 3)", "I(x^2) + I(z^3)"),
        ("np.clip(x, 2, None) + np.minimum(z, 0)", "pmax(x, 2) + pmin(z, 0)"),
        ("np.logical_and(x > 3, np.logical_not(z > 0))", "I(x > 3 & z <= 0)"),
        ("np.logical_or(x > 7, z > 0) + between(x, 2, 4)", "I(x > 7 | z > 0) + I(x >= 2 & x <= 4)"),
        ("standardize(x)", "I((x - np.mean(x)) / np.std(x))"),
        ("I(x / np.var(x))", "I(x / mean((x - mean(x))^2))"),
        ("pmin(x, np.percentile(x, 90))", "pmin(x, quantile(x, 0.9))"),
        ("C(g, Treatment('b')) + C(k, Sum)", "C(g, ref='b') + C(k, contrast='sum')"),
        ("ordered(k, levels=c(9, 2, 10)) + Q('x')", "factor(k, c(9, 2, 10)) + x"),
        ("cut(x, np.arange(0, 12, 3))", "cut(x, np.linspace(0, 9, 4))"),
        ("coalesce(ifelse(x > 3, x, NA), 0)", "np.where(x > 3, x, 0)"),
        ("I((x > 3) == T) + I((z > 0) %in% c(F))", "I(x > 3) + I(z <= 0)"),
    ],
)
def test_idiom_equals_its_equivalent(idiom, equivalent):
    assert_allclose(fit_model(f"y ~ {idiom}").coef, fit_model(f"y ~ {equivalent}").coef)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x + x^2", r"I\(x\^2\)"),
        ("log(x)**2", r"I\(log\(x\)\*\*2\)"),
        ("x*z*x", r"I\(x\^2\)"),
        ("x:x", r"I\(x\^2\)"),
        ("x - mean(x)", r"I\(x - mean\(x\)\)"),
        ("max(x, 0)", r"pmax\(x, 0\)"),
        ("I(x - weighted.mean(x, k))", r"sum\(w \* x\) / sum\(w\)"),
        ("lag(x)", "other rows"),
        ("cr(x, df=3)", r"ns\(x"),
        ("I(x % 2)", "%%"),
        ("I(x - quantile(x))", "5 values"),
        ("relevel(factor(k), 9)", "quote it"),
        ("factor(k, labels=c('a', 'b', 'c'))", "needs the levels"),
        ("as.numeric(g)", "undefined"),
        ("as.Date(k)", "format="),
        ("coalesce(" * 40 + "x" + ", 0)" * 40, "nested"),
    ],
    ids=lambda text: text[:30],
)
def test_unsupported_idiom_names_the_equivalent(terms, message):
    with pytest.raises(bigglm.BigGLMError, match=message):
        fit_model(f"y ~ {terms}")


def test_columns_shadow_named_constants():
    renamed = DATA.rename(columns={"x": "pi", "z": "T", "k": "F"})
    model = fit_model("y ~ sin(2 * pi) + poly(T, 2, raw=T) + I(F * T)", renamed, where="T < F")
    expected = fit_model("y ~ sin(2 * x) + poly(z, 2, raw=TRUE) + I(k * z)", where="z < k")
    assert_allclose(model.coef, expected.coef)
    # A constant stays one when later data has a column of its name.
    model = fit_model("y ~ sin(pi * x)")
    assert_allclose(model.predict(DATA.assign(pi=0.0)), model.predict(DATA))
    with pytest.raises(bigglm.BigGLMError, match="'T'"):
        fit_model("y ~ x + log(T)")


def test_aggregates_use_frequency_weights_and_persist_on_refit(tmp_path):
    for index in range(3):
        DATA[index::3].to_parquet(tmp_path / f"{index}.parquet", index=False)
    formula = "y ~ I((x - mean(x)) / sd(x)) + I((z - median(z))^2) + cut(amount, 2)"
    model = fit_model(formula, tmp_path, freq_weights="k")
    repeated = DATA.loc[DATA.index.repeat(DATA.k)]
    assert_allclose(model.coef, fit_model(formula, repeated).coef)
    standardized = (DATA.x - repeated.x.mean()) / repeated.x.std()
    subset = DATA.assign(s=standardized)[:30]
    refitted = fit_model("y ~ I((x - mean(x)) / sd(x))", repeated).refit(subset, client=False)
    assert_allclose(refitted.coef, fit_model("y ~ s", subset).coef)
    effects = model.marginal_effects(DATA)["estimate"]
    assert effects["x"] == pytest.approx(model.coef.iloc[1] / repeated.x.std())


def test_rating_table_has_the_fitted_breaks():
    model = fit_model("k ~ cut(x, quantile(x), include.lowest=TRUE)", family="poisson")
    *_, table = model.rating_tables().values()
    assert_allclose(table["high"], DATA.x.quantile([0.25, 0.5, 0.75, 1]))


def test_format_2_natural_splines_keep_their_basis(tmp_path):
    directory = RELEASED_MODEL_DIRECTORY
    expected = json.loads((directory / "natural_splines.json").read_text())
    released = bigglm.load(directory / "natural_splines.model")
    assert any("reflections" in state for state in released.result.design.transform_states.values())
    released.save(tmp_path / "saved.bigglm")
    refitted = released.refit(DATA, client=False)
    for model in (released, bigglm.load(tmp_path / "saved.bigglm"), refitted):
        assert_allclose(model.coef, expected["coef"], rtol=1e-8)
        assert_allclose(model.std_error, expected["std_error"], rtol=1e-8)
        assert_allclose(model.predict(DATA), expected["predictions"], rtol=1e-8)
        assert_allclose(predict_with_sql(model, tmp_path), expected["predictions"], rtol=1e-8)


def test_upgrade_reproduces_any_format_2_rotation():
    rng = np.random.default_rng(3)
    for _ in range(300):
        scale, intercept = 10.0 ** rng.integers(-3, 9), bool(rng.integers(2))
        interior = np.sort(rng.choice([0, 1, *rng.random(8)], rng.integers(0, 6)))
        knots = (np.array([0, *interior, 1]) * scale).tolist()
        state = {"knots": knots, "degree": 3, "intercept": intercept, "natural": True}
        pieces = transforms.build_b_spline_pieces(knots, 3, intercept)[1]
        expected = np.linalg.qr(pieces[[0, -1], :, 2].T, mode="complete").Q[:, 2:]
        reflections = upgrade_natural_spline(state).get("reflections", (1, 1))
        assert_allclose(
            transforms.compute_natural_rotation(pieces, reflections), expected, atol=1e-8
        )


@pytest.mark.parametrize("count", [70, 5000])
def test_flat_chain_is_within_the_depth_limit(count, tmp_path):
    data = DATA.assign(i=np.arange(len(DATA)) * 3)
    data.to_parquet(tmp_path / "rows.parquet", index=False, row_group_size=30)
    expected_count = np.isin(data.i, np.arange(count) * 2).sum()
    any_of = " | ".join(f"i == {2 * index}" for index in range(count))
    assert fit_model("y ~ x", tmp_path, where=any_of).nobs == expected_count
    none_of = " & ".join(f"i != {2 * index}" for index in range(count))
    assert fit_model("y ~ x", data, where=none_of).nobs == len(data) - expected_count


def test_long_chains_in_terms_and_sql(tmp_path):
    data = DATA.assign(x=DATA.x.where(DATA.index % 7 > 0))
    thresholds = np.arange(100) / 10
    branches = "".join(
        f"ifelse(x < {threshold}, {index % 7}, " for index, threshold in enumerate(thresholds)
    )
    any_of = " | ".join(f"x == {value}" for value in DATA.x[:35].tolist() * 2)
    product = "z" + " * 1.01" * 100
    terms = [f"{branches}0{')' * 100}", f"I({any_of})", f"I({product})"]
    model = fit_model(f"y ~ {' + '.join(terms)}", data)
    assert model.coef.index[1] == terms[0]
    columns = {
        "band": np.searchsorted(thresholds, data.x, side="right") % 7 + 0 * data.x,
        "member": data.x.isin(DATA.x[:35]),
        "product": data.z * 1.01**100,
    }
    assert_allclose(
        model.coef, fit_model("y ~ band + member + product", data.assign(**columns)).coef
    )
    assert_allclose(predict_with_sql(model, tmp_path, data), model.predict(data))


def test_parenthesized_chain_is_balanced():
    node = parse_expression("(" * 500 + "x > 0" + " | x > 1)" * 500)
    result = evaluate_expression(
        node, Batch({"x": Column("number", np.array([-1.0, 0.5]))}, 2, ()), {}
    )
    assert result.values.tolist() == [False, True]

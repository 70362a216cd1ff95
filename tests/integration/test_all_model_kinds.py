"""Every inference and prediction method, on every type of model."""

import warnings
from dataclasses import replace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from fitted_models import MODEL_CASES, get_fitted_model, load_kinds_data
from numpy.testing import assert_allclose
from scipy import special, stats

import bigglm
from bigglm.prediction import response_scale


@pytest.mark.parametrize("model_name", ["multinomial", "probit", "ordinal", "smooths", "random"])
def test_training_rows_reproduce_the_deviance(model_name):
    assert get_fitted_model(model_name).evaluate(load_kinds_data())["deviance"] == pytest.approx(
        get_fitted_model(model_name).deviance
    )


@pytest.mark.parametrize("model_name", ["smooth", "smooths", "random", "lasso"])
def test_rating_tables_multiply_to_the_prediction(model_name):
    model, data = get_fitted_model(model_name), load_kinds_data().head(200)
    tables, product = model.rating_tables(data), 1.0
    for table in tables.values():
        keys = data[table.index.names].astype({"g": str} if table.index.name == "g" else {})
        keys = pd.MultiIndex.from_frame(keys) if keys.shape[1] > 1 else keys.iloc[:, 0]
        product *= table["relativity"].reindex(keys).to_numpy()
    assert_allclose(tables.base * product, model.predict(data, offset=False), 1e-9)
    assert list(model.rating_tables()) == list(tables)


def build_nested_pair(model, model_name):
    formula, options = MODEL_CASES[model_name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bigglm.BoundaryWarning)
        return bigglm.fit(formula.replace(" + f", "", 1), load_kinds_data(), **options), model


CALLS = {
    "predict": lambda model, model_name: model.predict(load_kinds_data()),
    "interval": lambda model, model_name: model.predict(load_kinds_data(), interval="confidence"),
    "evaluate": lambda model, model_name: model.evaluate(load_kinds_data())[["nobs", "deviance"]],
    "rank": lambda model, model_name: bigglm.compare(model, model, data=load_kinds_data())[
        ["deviance", "rank"]
    ],
    "compare": lambda model, model_name: bigglm.compare(*build_nested_pair(model, model_name)).iloc[
        1:, :4
    ],
    "anova": lambda model, model_name: model.anova(load_kinds_data()),
    "residuals": lambda model, model_name: pd.concat(
        [model.residuals(load_kinds_data(), residual_type) for residual_type in RESIDUAL_TYPES],
        axis=1,
    ).sum(),
    "working": lambda model, model_name: model.residuals(load_kinds_data(), "working"),
    "influence": lambda model, model_name: model.influence(load_kinds_data()),
    "contrast": lambda model, model_name: model.contrast(np.ones(len(model.coef))),
    "wald_test": lambda model, model_name: model.wald_test("x, f"),
    "effects": lambda model, model_name: model.marginal_effects(load_kinds_data())["estimate"],
    "relativities": lambda model, model_name: model.relativities()["estimate"],
    "rating": lambda model, model_name: model.rating_tables(load_kinds_data()).to_frame()[
        "relativity"
    ],
    "vif": lambda model, model_name: model.vif(),
    "dispersion": lambda model, model_name: model.overdispersion_test(load_kinds_data()),
}
RESIDUAL_TYPES = ("deviance", "pearson", "response")
UNSUPPORTED_FOR_CLASSES = "working influence rating dispersion"
NEEDS_STD_ERRORS = "interval contrast wald_test vif"
UNSUPPORTED_CALLS = {
    **dict.fromkeys(["theta", "infinite theta", "power", "quasi"], "dispersion"),
    **dict.fromkeys(["multinomial", "two classes", "ordinal"], UNSUPPORTED_FOR_CLASSES),
    **dict.fromkeys(["lasso", "ridge", "bounds"], f"{NEEDS_STD_ERRORS} compare anova"),
    **dict.fromkeys(["prior", "smooth", "smooths"], "compare anova"),
    "probit": f"{UNSUPPORTED_FOR_CLASSES} relativities",
    "lasso of classes": f"{UNSUPPORTED_FOR_CLASSES} {NEEDS_STD_ERRORS} compare anova",
    "firth": "compare anova rating dispersion",
    "random": "anova dispersion",
    "nested": "compare anova relativities rating dispersion",
    "gee": "compare anova influence dispersion",
}


@pytest.mark.parametrize("model_name", MODEL_CASES)
def test_each_method_returns_finite_values_or_explains_its_error(model_name):
    for name, call in CALLS.items():
        if name in UNSUPPORTED_CALLS[model_name].split():
            with pytest.raises(bigglm.BigGLMError, match=r"\w+\. [A-Z]"):
                call(get_fitted_model(model_name), model_name)
        else:
            actual = np.asarray(call(get_fitted_model(model_name), model_name), float)
            assert actual.size and np.isfinite(actual).all(), name


def estimate_gradient(model, function):
    """Return the finite-difference Jacobian in the centred coefficients, and the centring map."""
    result, columns = model.result, []
    coefficients = result.coefficients
    for step in 1e-4 * np.eye(len(coefficients.centred)):
        perturbed = (
            replace(coefficients, centred=coefficients.centred + side * step) for side in (1, -1)
        )
        up, down = (
            function(bigglm.Model(replace(result, coefficients=candidate)))
            for candidate in perturbed
        )
        columns.append(np.ravel(up - down) / 2e-4)
    return np.stack(columns, axis=1), np.linalg.inv(
        result.predictors_design.uncentring_matrix.toarray()
    )


def compute_delta_errors(model, function):
    jacobian, centring = estimate_gradient(model, function)
    return np.sqrt(model.result.coefficients.covariance.compute_variances(jacobian @ centring))


COMPLEX_MODELS = {
    "logit": ("choice ~ f * x + log(z + 1) + I(x * (f == 'b'))", {"family": "multinomial"}),
    "probit": ("choice ~ f + x * z", {"family": "multinomial", "link": "probit"}),
    "ordinal": ("grade ~ f * x + z + offset(z^2 / 9)", {"family": "ordinal", "link": "cloglog"}),
    "smooths": (
        "count ~ f + s(z, k=5, by=f) + s(exp(x / 3), k=5, cyclic=TRUE)",
        {"family": "poisson"},
    ),
    "linear smooth": ("size ~ x + s(z, k=5, by=f) + f", {}),
    "random": ("flag ~ x + z + f + (1 | g %/% 5)", {"family": "binomial"}),
}


@pytest.mark.parametrize("model_name", COMPLEX_MODELS)
def test_marginal_effects_match_differences_of_predictions(model_name):
    formula, options = COMPLEX_MODELS[model_name]
    model = bigglm.fit(formula, load_kinds_data(), freq_weights="copies", **options)
    data = load_kinds_data()[::20]
    data = data.assign(z=data["z"] * 1.1 - 0.2)  # some lie beyond a smooth's knots
    perturbed = [
        data.assign(**{column: data[column] + step}) for column in "xz" for step in (1e-4, -1e-4)
    ]
    perturbed = pd.concat([*perturbed, *(data.assign(f=level) for level in "abc")])

    def compute_effects(model):
        predictions = model.predict(perturbed).to_numpy().reshape(7, len(data), -1)
        means = np.average(predictions, axis=1, weights=data["copies"])
        return np.ravel(
            [
                (means[0] - means[1]) / 2e-4,
                (means[2] - means[3]) / 2e-4,
                means[5] - means[4],
                means[6] - means[4],
            ]
        )

    table = model.marginal_effects(data, variables=["x", "z", "f"])
    prefixes = [f"{label}:" for label in model.classes or []] or [""]
    table = table.loc[[prefix + name for name in ("x", "z", "f[b]", "f[c]") for prefix in prefixes]]
    assert_allclose(table["estimate"], compute_effects(model), 1e-5, 1e-8)
    assert_allclose(table["std_error"], compute_delta_errors(model, compute_effects), 1e-4)


def test_effects_fix_random_intercepts_and_reference_row_omits_them():
    model = bigglm.fit("size ~ f + I(x * (f == 'b')) + (1 | f:g)", load_kinds_data())
    expected = model.table().loc["f[c]"]
    assert_allclose(model.marginal_effects(load_kinds_data()).loc["f[c]"], expected, 1e-7)
    model = get_fitted_model("random")
    table = model.marginal_effects(load_kinds_data().assign(g=3), at="means")
    assert list(table.index) == ["x", "z", "f[b]", "f[c]"] and "g" not in table.attrs["at"]
    rate = model.predict(pd.DataFrame([table.attrs["at"] | {"g": -1}]))[0]
    assert table.loc["x", "estimate"] == pytest.approx(rate * model.coef["x"])


@pytest.mark.parametrize("model_name", ["multinomial", "probit", "ordinal"])
@pytest.mark.parametrize(("scale", "inverse"), [("response", special.logit), ("link", np.array)])
def test_intervals_of_classes_follow_the_delta_method(model_name, scale, inverse):
    model, data = get_fitted_model(model_name), load_kinds_data().head(6)
    errors = compute_delta_errors(
        model, lambda model: inverse(model.predict(data, scale).to_numpy())
    )
    actual = inverse(model.predict(data, scale, interval="confidence", level=0.9).to_numpy())
    centre, low, high = np.split(actual, 3, axis=1)
    for half_width in (high - centre, centre - low):
        assert_allclose(half_width.ravel(), stats.norm.ppf(0.95) * errors, 1e-5)


def test_two_class_multinomial_equals_binomial():
    model, data = get_fitted_model("two classes"), load_kinds_data().copy()
    binomial, data.loc[3, "x"] = (
        bigglm.fit(model.formula, load_kinds_data(), family="binomial"),
        np.nan,
    )
    assert list(model.predict(data, "link")) == ["1"]
    actual = model.predict(data, interval="confidence")[["1", "conf_low[1]", "conf_high[1]"]]
    assert_allclose(actual, binomial.predict(data, interval="confidence"), 1e-5)
    assert_allclose(model.evaluate(data).drop("accuracy"), binomial.evaluate(data), 1e-6)
    assert_allclose(model.residuals(data), binomial.residuals(data), 1e-6)
    squares = (model.residuals(data, "pearson") ** 2).sum(axis=1, min_count=1)
    assert_allclose(squares, binomial.residuals(data, "pearson") ** 2, 1e-6)
    assert_allclose(model.vif(), binomial.vif(), 1e-5)


@pytest.mark.parametrize("model_name", ["multinomial", "probit", "ordinal"])
@pytest.mark.parametrize("robust", [{"cov": "HC0"}, {"cluster": "g"}])
def test_robust_errors_of_classes_are_the_sandwich_of_numerical_scores(model_name, robust):
    model_based, data, (formula, options) = (
        get_fitted_model(model_name),
        load_kinds_data(),
        MODEL_CASES[model_name],
    )
    scores, centring = estimate_gradient(
        model_based, lambda model: -(model.residuals(data) ** 2) / 2
    )
    scores, (n, p), scale = scores @ centring, scores.shape, 1.0
    if "cluster" in robust:
        scores, scale = pd.DataFrame(scores).groupby(data["g"]).sum(), 30 / 29 * (n - 1) / (n - p)
    weighted_scores = np.asarray(scores) @ model_based.cov.to_numpy()
    model = bigglm.fit(formula, data, **options, **robust)
    assert_allclose(model.cov, scale * weighted_scores.T @ weighted_scores, 1e-4, 1e-6)


def test_classes_keep_their_names_in_parquet_and_dask(tmp_path):
    names = {"bus": "", "car": "a.b/c", "on foot": "x"}
    data = load_kinds_data().assign(choice=load_kinds_data()["choice"].map(names))
    model = bigglm.fit("choice ~ x + f", data, family="multinomial")
    expected = model.predict(data, interval="confidence")
    assert list(expected)[:4] == ["", "a.b/c", "x", "conf_low[]"]
    model.predict(data, interval="confidence", output=tmp_path / "out", keep="g")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out").drop(columns="g"), expected)
    lazy = model.predict(dd.from_pandas(data, npartitions=3), "link")
    pd.testing.assert_frame_equal(lazy.compute(scheduler="sync"), model.predict(data, "link"))
    with pytest.raises(bigglm.BigGLMError, match="Cannot keep a column named 'x'"):
        model.predict(data, output=tmp_path / "other", keep="x")


def test_zero_weight_rows_have_class_response_residuals():
    data = load_kinds_data().assign(w=load_kinds_data()["copies"] - 1)
    model = bigglm.fit("choice ~ x", data, family="multinomial", weights="w")
    expected = pd.get_dummies(data["choice"]) - model.predict(data)
    assert_allclose(model.residuals(data, "response"), expected, atol=1e-12)
    assert (model.residuals(data) ** 2).sum() == pytest.approx(model.deviance)


def test_categorical_ranking_is_independent_of_class_order():
    ordered = "factor(choice, levels=c('on foot', 'bus', 'car')) ~ x"
    models = (
        get_fitted_model("multinomial"),
        bigglm.fit(ordered, load_kinds_data(), family="ordinal"),
        get_fitted_model("probit"),
    )
    table = bigglm.compare(*models, data=load_kinds_data())
    assert_allclose(table["common_deviance"], [model.deviance for model in models])
    with pytest.raises(bigglm.BigGLMError, match="same classes"):
        bigglm.compare(
            get_fitted_model("two classes"), get_fitted_model("firth"), data=load_kinds_data()
        )


def test_restricted_likelihoods_are_not_ranked_against_others():
    table = bigglm.compare(
        get_fitted_model("nested"),
        bigglm.fit("size ~ x", load_kinds_data()),
        data=load_kinds_data(),
    )
    assert table["aic_rank"].isna().all() and list(table["rank"]) == [1, 2]


def test_class_coefficients_are_addressable_by_name():
    model = get_fitted_model("multinomial")
    actual, cov = model.contrast("car:x - on foot:x + car:f[a]").iloc[0], model.cov
    variance = cov["car:x"]["car:x"] + cov["on foot:x"]["on foot:x"] - 2 * cov["car:x"]["on foot:x"]
    assert actual["estimate"] == pytest.approx(model.coef["car:x"] - model.coef["on foot:x"])
    assert actual["std_error"] == pytest.approx(variance**0.5)
    model = get_fitted_model("ordinal")
    assert_allclose(model.contrast("1|2, f[b]"), model.table().loc[["1|2", "f[b]"]])


def test_only_an_active_bound_prevents_a_test():
    assert get_fitted_model("bounds").wald_test("f")["df"] == 2
    with pytest.raises(bigglm.BigGLMError, match="lies on its bound"):
        get_fitted_model("bounds").wald_test("x")


def test_penalized_estimates_have_no_std_errors():
    model = get_fitted_model("lasso")
    table = model.relativities().drop("f[a]")
    assert (model.coef == 0).any() and table["std_error"].isna().all()
    assert_allclose(table["estimate"], np.exp(model.coef))
    assert model.marginal_effects(load_kinds_data())["std_error"].isna().all()


@pytest.mark.parametrize("model_name", ["lasso", "ridge", "bounds", "firth", "prior", "smooths"])
def test_leverages_sum_to_the_effective_df(model_name):
    model = get_fitted_model(model_name)
    total = model.influence(load_kinds_data())["leverage"].sum()
    assert total == pytest.approx(model.nobs - model.df_resid, rel=1e-4)


def test_smooths_and_groups_have_no_relativities():
    for model_name in ("smooth", "random"):
        names = set(get_fitted_model(model_name).relativities().index)
        assert names - {"z"} == {"Intercept", "x", "f[a]", "f[b]", "f[c]"}


def test_column_can_be_both_fixed_term_and_grouping_factor():
    model = bigglm.fit("count ~ g + (1 | g)", load_kinds_data(), family="poisson")
    assert list(model.rating_tables(load_kinds_data())) == ["g", "(1 | g)"]
    assert model.wald_test("g")["p_value"] == pytest.approx(model.table()["p_value"]["g"])
    with pytest.raises(bigglm.BigGLMError, match="is a random intercept"):
        model.wald_test("(1 | g)")


def test_factor_smooth_is_tested_jointly_or_by_curve():
    model = get_fitted_model("smooths")
    curves = [model.wald_test(label)["df"] for label in model.edf.index if "f[" in label]
    (term,) = (label for label in model.vif().index if ":" in label)
    assert len(curves) == 3 and model.wald_test(term)["df"] == sum(curves)


@pytest.mark.parametrize(("response", "family"), [("grade", "ordinal"), ("choice", "multinomial")])
def test_vif_of_classes_is_a_ratio_of_determinants_also_with_a_large_factor(response, family):
    data = pd.concat([load_kinds_data()] * 12, ignore_index=True)
    data["many"] = np.random.default_rng(0).permutation(len(data)) % 201
    model = bigglm.fit(f"{response} ~ x + z + factor(many)", data, family=family)
    names = model.coef.index[~model.coef.index.str.contains(r"Intercept|\|")]
    block, expected = model.cov_of(list(names)).to_numpy(), []
    for is_in_term in (names.str.endswith(suffix) for suffix in "xz]"):
        log_dets = [
            np.linalg.slogdet(block[np.ix_(mask, mask)])[1]
            for mask in (is_in_term, ~is_in_term, is_in_term | ~is_in_term)
        ]
        expected.append(np.exp(log_dets[0] + log_dets[1] - log_dets[2]))
    assert_allclose(model.vif()["gvif"], expected, 1e-6)


@pytest.mark.parametrize("model_name", ["probit", "ordinal", "smooths"])
def test_results_are_independent_of_partitioning_and_executor(
    model_name, client, tmp_path, monkeypatch
):
    def compute_results(data, client):
        return [
            model.predict(data, interval="confidence", client=client),
            model.marginal_effects(data, client=client).iloc[:, :2],
            model.evaluate(data, client=client),
        ]

    model = get_fitted_model(model_name)
    expected = compute_results(load_kinds_data(), False)
    for number, start in enumerate(range(0, len(load_kinds_data()), 250)):
        load_kinds_data()[start : start + 250].to_parquet(tmp_path / f"{number}.parquet")
    monkeypatch.setattr(response_scale, "_MAX_DERIVATIVE_COUNT", 200)
    for actual, reference in zip(compute_results(tmp_path, client), expected, strict=True):
        assert_allclose(actual, reference, 1e-9)


def test_unseen_group_interval_includes_between_group_variance():
    model = get_fitted_model("random")
    row = {"x": 0.0, "z": 0.0, "f": "a", "exposure": 1.0, "g": -1}
    actual = model.predict(pd.DataFrame([row]), "link", interval="confidence").iloc[0]
    error = np.hypot(model.std_error["Intercept"], model.random_sd["g"])
    assert actual["conf_high"] == pytest.approx(model.coef["Intercept"] + 1.959964 * error)

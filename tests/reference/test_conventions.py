"""Clustered degrees of freedom, undefined variances, Tweedie errors, multinomial nets and folds."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from paths import R_DIRECTORY
from scipy import stats

import bigglm
from bigglm import ElasticNet

ANSWERS = json.loads((R_DIRECTORY / "convention_answers.json").read_text())
POLICIES = pd.read_csv(R_DIRECTORY / "policies.csv").assign(
    two=lambda frame: np.where(frame["b"] == frame["b"].min(), "first", "other"),
    fold=lambda frame: (frame.index + 1) % 3 + 1,
)


def make_frame(row_count=240):
    rng, index = np.random.default_rng(3), np.arange(row_count)
    x = rng.normal(size=row_count)
    return pd.DataFrame({
        "x": x, "z": x + rng.normal(size=row_count), "y": rng.poisson(np.exp(1 + 0.2 * x)),
        "g": rng.choice(["a", "b", "c"], row_count), "state": index % 8, "firm": index // 3,
    })  # fmt: skip


FRAME = make_frame()


@pytest.mark.parametrize("cluster", ["state", ["firm", "state"]])
def test_clustered_results_use_the_smaller_cluster_count(cluster):
    """One of the 8 states has no weight, which leaves 6 degrees of freedom."""
    frame, distribution = FRAME.assign(w=1.0 * (FRAME["state"] > 0)), stats.t(6)
    model = bigglm.fit("y ~ x + z", frame, family="poisson", cluster=cluster, weights="w")
    quantile = distribution.ppf(0.975)
    for table in (model.table(), model.contrast("x - z"), model.marginal_effects(frame)):
        assert_allclose(table["p_value"], 2 * distribution.sf(table["statistic"].abs()))
        assert_allclose(table["conf_high"], table["estimate"] + quantile * table["std_error"])
    assert_allclose(model.relativities()["conf_high"], np.exp(model.table()["conf_high"]))
    slopes = model.coef[1:]
    statistic = slopes @ np.linalg.solve(model.cov.iloc[1:, 1:], slopes) / 2
    assert_allclose(model.wald_test("x, z"), [statistic, 2, stats.f(2, 6).sf(statistic)])
    origin = pd.DataFrame({"x": [0.0], "z": [0.0]})
    interval = model.predict(origin, type="link", interval="confidence")
    assert_allclose(interval["conf_high"], model.coef.iloc[0] + quantile * model.std_error.iloc[0])


def test_gee_uses_z_tests():
    table = bigglm.fit("y ~ x", FRAME, cluster="state", correlation="independence").table()
    assert_allclose(table["p_value"], 2 * stats.norm.sf(table["statistic"].abs()))


def test_anova_and_compare_respect_clusters():
    smaller, larger = (
        bigglm.fit(formula, FRAME, cluster="state") for formula in ("y ~ x", "y ~ x + z")
    )
    expected = larger.table()["p_value"]
    assert_allclose(larger.anova(FRAME, type=3)["p_value"], expected[1:])
    assert bigglm.compare(smaller, larger)["p_value"].iloc[1] == pytest.approx(expected["z"])
    # Type 1 tests the slope of the model without z, with the full model's residuals.
    x = FRAME["x"] - FRAME["x"].mean()
    sums = (x * larger.residuals(FRAME)).groupby(FRAME["state"]).sum()
    variance = sums @ sums / (x @ x) ** 2 * 8 / 7 * 239 / 237
    statistic = larger.anova(FRAME, type=1).loc["x", "statistic"]
    assert statistic == pytest.approx(smaller.coef["x"] ** 2 / variance)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_zero_robust_variance_gives_no_test_or_interval(family):
    with pytest.warns(bigglm.InferenceWarning, match="variance is zero"):
        model = bigglm.fit("y ~ g", FRAME, family=family, cluster="g")
    for compute in (
        lambda: model.contrast("g[b] - g[c]"),
        lambda: model.marginal_effects(FRAME),
        lambda: model.predict(FRAME, interval="confidence"),
        lambda: model.anova(FRAME)[["deviance", "p_value"]],
    ):
        with pytest.warns(bigglm.InferenceWarning, match="too few"):
            table = compute()
        assert table.iloc[:, 0].notna().all()
        assert table.iloc[:, 1:].isna().all(axis=None)


def test_robust_errors_are_invariant_to_poisson_response_scale():
    expected, actual = (
        bigglm.fit(f"I(y * {scale}) ~ x", FRAME, family="poisson", cov="HC1").std_error
        for scale in (1, 1e-12)
    )
    assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("cov", ["HC2", "HC3"])
@pytest.mark.parametrize("family", ["gaussian", "poisson", "gamma"])
def test_leverage_one_makes_every_error_nan(family, cov):
    frame = FRAME.assign(y=FRAME["y"] + 1, g=FRAME["g"].mask(FRAME.index == 7, "single"))
    with pytest.warns(bigglm.InferenceWarning, match="leverage one"):
        model = bigglm.fit("y ~ x + g", frame, family=family, cov=cov)
    assert model.std_error.isna().all()
    assert_allclose(model.coef, bigglm.fit("y ~ x + g", frame, family=family).coef)
    with pytest.warns(bigglm.InferenceWarning, match="leverage one"):
        assert model.predict(frame, interval="confidence")["conf_low"].isna().all()


@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("0.1 + 0.7 * x", {}),
        ("1e9 + 0.7 * x", {"cov": "HC1"}),
        ("0.3 + 0 * x", {}),
        ("exp(0.1 + 0.7 * x)", {"family": "gamma", "link": "log"}),
        ("exp(0.1 + 0.7 * x)", {"family": "quasipoisson"}),
    ],
)
def test_perfect_fit_has_no_tests(response, options):
    model = bigglm.fit(f"I({response}) ~ x + z", FRAME, **options)
    assert "Perfect fit" in str(model.summary())
    with pytest.warns(bigglm.InferenceWarning, match="Perfect fit"):
        assert model.table()["p_value"].isna().all()


def test_small_residuals_are_not_a_perfect_fit():
    expected = bigglm.fit("y ~ x", FRAME).std_error * 1e-9
    assert_allclose(bigglm.fit("I(x + 1e-9 * y) ~ x", FRAME).table()["std_error"], expected, 1e-4)


def test_estimated_tweedie_power_uses_pearson_dispersion():
    formula = "loss ~ a + x + offset(log(exposure))"
    model = bigglm.fit(formula, POLICIES, family="tweedie", weights="w")
    assert_allclose(model.std_error, ANSWERS["tweedie_std_error"], rtol=1e-5)


@pytest.mark.parametrize(
    "case", ANSWERS["nets"], ids=lambda case: f"{case['response']}-{case['l1_ratio']}"
)
def test_multinomial_net_matches_glmnet(case):
    penalty = ElasticNet(0.01, l1_ratio=case["l1_ratio"])
    formula = f"{case['response']} ~ a + x"
    model = bigglm.fit(formula, POLICIES, family="multinomial", weights="w", penalty=penalty)
    assert_allclose(model.predict(POLICIES[:6]), case["probabilities"], atol=1e-6)


def test_multinomial_cross_validation_matches_glmnet():
    penalty = ElasticNet("cv", l1_ratio=0.5, alphas=6, folds=3, fold_by="fold")
    cv = bigglm.fit("b ~ a + x", POLICIES, family="multinomial", penalty=penalty).cv
    assert_allclose(cv.index, ANSWERS["cv"]["alphas"], rtol=1e-6)
    assert_allclose(cv["cv_deviance"], ANSWERS["cv"]["cv_deviance"], rtol=1e-5)


@pytest.mark.parametrize("penalty", [ElasticNet(0.01), ElasticNet(0.01, 0.5, factors={"x": 0})])
def test_multinomial_net_does_not_depend_on_the_first_class(penalty):
    frame = FRAME.assign(label=FRAME["y"].clip(1, 4))
    expected, reversed_classes = (
        bigglm.fit(f"{response} ~ x + z + g", frame, family="multinomial", penalty=penalty)
        for response in ("label", "I(5 - label)")
    )
    assert_allclose(reversed_classes.predict(frame).iloc[:, ::-1], expected.predict(frame), 1e-6)
    assert_allclose(expected.refit(frame).coef, expected.coef, atol=1e-6)


def test_multinomial_path_can_end_without_a_penalty():
    penalty = ElasticNet("path", alphas=[0.1, 0.0])
    model = bigglm.fit("g ~ x + z", FRAME, family="multinomial", penalty=penalty)
    expected = bigglm.fit("g ~ x + z", FRAME, family="multinomial").coef
    assert_allclose([model.coef, model.path.iloc[-1]], [expected, expected], atol=1e-5)


@pytest.mark.parametrize("row_count", [240, 200_000])
def test_five_groups_in_five_folds_leave_one_group_out(row_count):
    frame = make_frame(row_count)
    frame["group"] = (frame.index % 4 * 10 + 10).where(frame.index != 77, 99)
    penalty = ElasticNet("cv", alphas=[1e3, 1e2], folds=5, fold_by="group")
    # These alphas leave only the intercept.
    losses = [
        ((held_out["y"] - frame["y"].drop(held_out.index).mean()) ** 2).sum()
        for _, held_out in frame.groupby("group")
    ]
    cv = bigglm.fit("y ~ x", frame, penalty=penalty).cv
    assert_allclose(cv["cv_deviance"], sum(losses) / row_count)


def test_fewer_groups_than_folds_are_rejected():
    with pytest.raises(bigglm.DataError, match="3 distinct values, too few for folds=5"):
        bigglm.fit("y ~ x", FRAME, penalty=ElasticNet("cv", fold_by="g"))

"""Random intercepts: agreement with lme4, and edge cases."""

import numpy as np
import pytest
from panel import (
    ANSWERS,
    PANEL,
    PREDICTION_ROWS,
    assert_same_fit,
    fit_panel,
    fit_without_warnings,
    make_grouped_data,
    make_hard_problem,
    select_cases,
    write_shuffled_files,
)

import bigglm
from bigglm.errors import BigGLMError, BoundaryWarning, DataError, SeparationWarning
from bigglm.execution.memory import MEMORY_TRACKER
from bigglm.fitting.extensions import grouped_passes


@select_cases("mixed")
def test_against_lme4(case):
    model = fit_without_warnings(**case["asked"])
    assert np.abs((model.coef - case["coef"]) / case["error"]).max() < 2e-4
    # With several grouping factors, one term of the Laplace Hessian is approximate.
    is_approximate = len(model.random_sd) > 1 and case["asked"]["family"] != "gaussian"
    np.testing.assert_allclose(
        model.std_error, case["error"], rtol=5e-3 if is_approximate else 1e-4
    )
    np.testing.assert_allclose(np.sort(model.random_sd), case["sd"], atol=1e-4)
    np.testing.assert_allclose(model.predict(PREDICTION_ROWS, type="link"), case["link"], atol=1e-4)
    assert model.loglik == pytest.approx(case["loglik"], abs=1e-4)
    assert model.passes <= 32


def test_standard_error_matches_laplace_likelihood_hessian():
    """The model has no intercept. lme4's finite-difference value differs from this one by 1%."""
    model = fit_panel("count ~ 0 + z + (1 | g)", family="poisson", weights="w")
    g, y, z, w = (PANEL[name].to_numpy() for name in ("g", "count", "z", "w"))

    def compute_loss(slope, sd):
        effects = np.zeros(71)
        for _ in range(30):
            mu = np.exp(slope * z + effects[g])
            curvatures = np.bincount(g, w * mu) + sd**-2
            effects += (np.bincount(g, w * (y - mu)) - effects / sd**2) / curvatures
        return (
            w @ (mu - y * np.log(mu)) + np.sum((effects / sd) ** 2 + np.log(curvatures * sd**2)) / 2
        )

    def compute_second_difference(a, b):
        estimate = np.array([model.coef["z"], model.random_sd["g"]])
        return (
            sum(i * j * compute_loss(*estimate + i * a + j * b) for i in (1, -1) for j in (1, -1))
            / 4e-6
        )

    hessian = [
        [compute_second_difference(a, b) for a in np.eye(2) / 1000] for b in np.eye(2) / 1000
    ]
    assert model.std_error["z"] ** 2 == pytest.approx(np.linalg.inv(hessian)[0, 0], rel=1e-5)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_zero_variance_warns_and_gives_glm(family):
    data = PANEL.loc[PANEL.index.repeat(3)].assign(g=list("abc") * len(PANEL))
    with pytest.warns(BoundaryWarning, match="variance of g is zero"):
        model = fit_panel("count ~ z + (1 | g)", data, family=family)
    assert model.random_sd["g"] == 0
    assert not model.random_effects["g"].any()
    assert_same_fit(model, fit_panel("count ~ z", data, family=family))


def test_unseen_group_has_zero_random_effect():
    model = fit_panel("y ~ (1 | f) + (1 | g)")
    actual = model.predict(PREDICTION_ROWS[:3].assign(f=["b", "new", "new"], g=[5, 5, 999]))
    effects, intercept = model.random_effects, model.coef["Intercept"]
    expected = [
        intercept + effects["f"]["b"] + effects["g"][5],
        intercept + effects["g"][5],
        intercept,
    ]
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize("group_type", [int, str])
def test_small_batch_prediction_with_many_groups(group_type):
    data = make_grouped_data(30_000, 15_000).astype({"g": group_type})
    model = fit_panel("y ~ (1 | g)", data)
    subset = data.iloc[[5, 0, 5, 9]].assign(g=lambda subset: [*subset.g[:3], group_type(-1)])
    expected = model.random_effects["g"].reindex(subset.g, fill_value=0) + model.coef["Intercept"]
    np.testing.assert_allclose(model.predict(subset), expected)


def test_rare_events_in_small_groups():
    case = ANSWERS["rare"]
    model = fit_panel(**case["asked"])
    assert np.abs((model.coef - case["coef"]) / case["error"]).max() < 1e-3
    assert model.loglik == pytest.approx(case["loglik"], abs=1e-4)


def test_all_zero_response():
    model = fit_without_warnings("event ~ (1 | g)", PANEL.assign(event=0), family="binomial")
    assert list(model.separated) == ["Intercept"]
    assert model.predict(PREDICTION_ROWS).max() < 1e-12


def test_separation_leaves_other_estimates_unchanged():
    data, formula = PANEL.assign(event=PANEL.event * (PANEL.f != "c")), "event ~ f + z + (1 | g)"
    with pytest.warns(SeparationWarning):
        model = fit_panel(formula, data, family="binomial")
    unseparated = fit_panel(formula, data[data.f != "c"], family="binomial")
    assert list(model.separated) == ["f[c]"]
    assert_same_fit(
        model.table().drop("f[c]").rename(columns={"estimate": "coef"}), unseparated, 1e-3
    )
    assert model.random_sd["g"] == pytest.approx(unseparated.random_sd["g"], rel=1e-3)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_aliased_columns_and_frequency_weights(family):
    data, formula = PANEL.assign(n=PANEL.row % 3 + 1), "count ~ z + (1 | g)"
    repeated = fit_panel(formula, data.loc[data.index.repeat(data.n)], family=family)
    model = fit_panel(f"{formula} + I(2 * z)", data, family=family, freq_weights="n")
    assert list(model.aliased) == ["I(2 * z)"]
    np.testing.assert_allclose(model.table().dropna(), repeated.table(), rtol=1e-4, atol=1e-7)
    assert model.loglik == pytest.approx(repeated.loglik)


def test_eliminated_fixed_factor_with_random_intercept(monkeypatch):
    data = make_grouped_data(4000, 30).assign(k=np.arange(4000) % 205)
    model = fit_without_warnings("event ~ x + factor(k) + (1 | g)", data, family="binomial")
    monkeypatch.setattr("bigglm.design.layout._MIN_ELIMINATED_COLUMNS", 1000)
    dense = fit_without_warnings("event ~ x + factor(k) + (1 | g)", data, family="binomial")
    np.testing.assert_allclose(model.coef, dense.coef, atol=1e-4)
    np.testing.assert_allclose(model.std_error, dense.std_error, rtol=2e-2)


def test_perfect_fit_within_groups():
    effects = np.random.default_rng(0).normal(size=71)
    data = PANEL.assign(y=PANEL.z + effects[PANEL.g])
    model = fit_panel("y ~ z + (1 | g)", data)
    np.testing.assert_allclose(model.predict(data), data.y, atol=1e-6)
    assert model.random_sd["g"] == pytest.approx(effects[1:].std(ddof=1), rel=1e-2)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ (1 | row)", "group of its own"),
        ("y ~ (1 | I(0 * g))", "at least two groups"),
        ("y ~ f + (1 | f)", "mean of its own"),
        ("y ~ (x | g)", "must be an intercept"),
        ("y ~ (1 | g + h)", "crossed groups"),
        ("y ~ x:(1 | g)", "interaction"),
    ],
)
def test_invalid_random_terms_are_rejected(formula, message):
    with pytest.raises(BigGLMError, match=message):
        fit_panel(formula)


@pytest.mark.parametrize(
    ("formula", "family"),
    [("y ~ x + f + (1 | g)", "gaussian"), ("event ~ x:f + (1 | g) + (1 | h)", "binomial")],
)
def test_grouped_passes_give_same_fit(formula, family, tmp_path, monkeypatch, cluster):
    data = write_shuffled_files(make_grouped_data(110_000, 9000), tmp_path / "rows")
    expected, initial_reserved_bytes = (
        fit_panel(formula, data, family=family),
        MEMORY_TRACKER.reserved_bytes,
    )
    monkeypatch.setattr(grouped_passes, "_MIN_GROUPED_VALUE_COUNT", 0)
    control = bigglm.Control(checkpoint=str(tmp_path / "passes"))
    model = fit_panel(formula, data, family=family, control=control)
    assert model.passes == expected.passes + 1
    assert_same_fit(model, expected, 1e-6)
    assert fit_panel(formula, data, cluster, family=family).table().equals(model.table())
    assert initial_reserved_bytes >= MEMORY_TRACKER.reserved_bytes
    with pytest.raises(DataError, match=r"groups of g .* Increase Control"):
        fit_panel(formula, data, family=family, control=bigglm.Control(memory="2MB"))


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_small_hard_problems_converge(family):
    for seed in range(12):
        formula = ["y ~ z + (1 | g)", "y ~ f + (1 | g) + (1 | h)"][seed % 2]
        data = make_hard_problem(seed, family)
        model = fit_without_warnings(formula, data, family=family)
        assert np.isfinite([*model.random_sd, *model.std_error]).all()
        if family != "gaussian":  # the GLM is the special case of zero variance
            glm = fit_without_warnings(formula.split(" + ")[0], data, family=family)
            assert model.loglik >= glm.loglik - 1e-5

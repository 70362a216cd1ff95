"""Penalized splines: agreement with mgcv, and edge cases."""

import numpy as np
import pytest
from panel import (
    PANEL,
    PREDICTION_ROWS,
    assert_same_fit,
    fit_panel,
    fit_without_warnings,
    make_grouped_data,
    make_hard_problem,
    select_cases,
)
from scipy import stats

import bigglm
from bigglm.errors import BigGLMError, SeparationWarning
from bigglm.fitting.extensions import marginal_likelihood, smoothing_parameters


@select_cases("smooths")
def test_against_mgcv(case):
    model = fit_panel(**case["asked"])
    # With unequal weights, the gamma dispersion is evaluated at the mean weight.
    tolerance = 1e-2 if case["asked"].keys() >= {"link", "weights"} else 1e-4
    intervals = model.predict(PREDICTION_ROWS, type="link", interval="confidence")
    has_estimated_dispersion = case["asked"]["family"] in ("gaussian", "gamma")
    quantile = (
        stats.t.ppf(0.975, model.df_resid) if has_estimated_dispersion else stats.norm.ppf(0.975)
    )
    assert (
        np.abs((intervals.prediction.to_numpy() - case["link"]) / case["error"]).max() < tolerance
    )
    std_errors = (intervals.conf_high - intervals.prediction) / quantile
    np.testing.assert_allclose(std_errors, case["error"], rtol=tolerance)
    np.testing.assert_allclose(model.edf, case["edf"][: len(model.edf)], atol=tolerance)
    assert model.dispersion == pytest.approx(case["dispersion"], rel=tolerance)


@pytest.mark.parametrize(
    "formula", ["y ~ s(x) + (1 | pair)", "event ~ s(x) + (1 | h) + (1 | pair)"]
)
def test_criterion_derivatives_match_finite_differences(formula, monkeypatch):
    criteria, find_minimum = [], marginal_likelihood.MarginalCriterion.find_minimum
    monkeypatch.setattr(
        marginal_likelihood.MarginalCriterion,
        "find_minimum",
        lambda *arguments: criteria.append(arguments[0]) or find_minimum(*arguments),
    )
    fit_without_warnings(formula, family="binomial" if "event" in formula else "gaussian")
    criterion = criteria[-1]
    point = np.linspace(2, 0.5, len(criterion.scales))
    center = criterion.evaluate_at(point)
    for index, step in enumerate(1e-4 * np.eye(len(point))):
        above, below = criterion.evaluate_at(point + step), criterion.evaluate_at(point - step)
        assert (above.value - below.value) / 2e-4 == pytest.approx(center.gradient[index], rel=1e-5)
        hessian_row = (above.gradient - below.gradient) / 2e-4
        np.testing.assert_allclose(hessian_row, center.hessian[index], rtol=1e-4, atol=1e-6)


def test_linear_effect_has_one_degree_of_freedom():
    model, linear = fit_panel("y ~ s(z)"), fit_panel("y ~ z")
    assert model.edf["s(z)"] == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(
        model.predict(PREDICTION_ROWS), linear.predict(PREDICTION_ROWS), atol=1e-6
    )


def test_term_in_span_of_smooth_is_aliased():
    model, smooth_only = fit_panel("y ~ x + s(x)"), fit_panel("y ~ s(x)")
    assert len(model.aliased) == 1
    np.testing.assert_allclose(
        model.predict(PREDICTION_ROWS), smooth_only.predict(PREDICTION_ROWS), atol=1e-6
    )


@pytest.mark.parametrize("distinct_count", [2, 3])
def test_few_distinct_values_bound_the_degrees_of_freedom(distinct_count):
    data = PANEL.assign(x=PANEL.row % distinct_count)
    data["y"] += 30 * (data.x == 1)
    model = fit_panel("y ~ s(x)", data)
    assert model.edf.item() == pytest.approx(distinct_count - 1, abs=1e-3)
    np.testing.assert_allclose(
        model.predict(data), data.groupby("x").y.transform("mean"), atol=0.01
    )


@pytest.mark.parametrize("curve", ["x", "x**2", "0 * x"])
def test_perfect_fit(curve):
    data = PANEL.assign(y=1 + PANEL.eval(curve))
    np.testing.assert_allclose(fit_panel("y ~ s(x)", data).predict(data), data.y, atol=1e-6)


def test_cyclic_smooth_is_periodic_and_noncyclic_extrapolates_linearly():
    model = fit_panel("y ~ s(hour, cyclic=TRUE, knots=c(0, 24)) + s(x)")
    predictions = model.predict(PREDICTION_ROWS[:4].assign(x=0.5, hour=[0, 24, 5, -19])).to_numpy()
    np.testing.assert_allclose(predictions[::2], predictions[1::2])
    extrapolated = model.predict(PREDICTION_ROWS[:3].assign(x=[2, 3, 4], hour=1))
    assert np.diff(extrapolated, 2) == pytest.approx(0, abs=1e-9)


def test_separation_leaves_smooth_unchanged():
    data = PANEL.assign(event=PANEL.event * (PANEL.f != "c"))
    formula, unseparated = "event ~ f + s(x, knots=c(0, 1))", data[data.f != "c"]
    with pytest.warns(SeparationWarning):
        model = fit_panel(formula, data, family="binomial")
    assert list(model.separated) == ["f[c]"]
    expected = fit_panel(formula, unseparated, family="binomial").predict(unseparated)
    np.testing.assert_allclose(model.predict(unseparated), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ s(I(0 * x))", "values that vary"),
        ("y ~ s(x, k=3)", "k"),
        ("y ~ s(x, bs='tp')", "P-spline"),
        ("y ~ s(x, by=z)", "only by a factor"),
        ("y ~ s(x):s(z)", "interaction"),
        ("y ~ s(f)", "number"),
        ("y ~ s(x, z)", r"s\(x, z\)"),
    ],
)
def test_invalid_smooth_terms_are_rejected(formula, message):
    with pytest.raises(BigGLMError, match=message):
        fit_panel(formula)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_frequency_weights_equal_repeated_rows(family):
    data, formula = PANEL.assign(n=PANEL.row % 3), "count ~ s(x) + z"
    repeated = fit_panel(formula, data.loc[data.index.repeat(data.n)], family=family)
    assert_same_fit(fit_panel(formula, data, family=family, freq_weights="n"), repeated)


def test_large_fit_omits_determinant_gradient_and_needs_few_passes(monkeypatch):
    data, formula = make_grouped_data(210_000, 50), "event ~ s(x) + f"
    model = fit_panel(formula, data, family="binomial")
    assert model.passes <= 7
    monkeypatch.setattr(smoothing_parameters, "_LARGE_ROW_COUNT", len(data))
    assert_same_fit(model, fit_panel(formula, data, family="binomial"), 1e-3)


def test_theta_is_estimated_jointly_with_smoothing_parameters():
    model = fit_panel("over ~ s(x) + z", family="negative_binomial")
    fixed_theta = fit_panel("over ~ s(x) + z", family=bigglm.NegativeBinomial(model.family.theta))
    assert_same_fit(model, fixed_theta)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_small_hard_problems_converge(family):
    for seed in range(12):
        formula = ["y ~ s(x) + s(z, k=5)", "y ~ f + s(x, k=5, by=f)"][seed % 2]
        model = fit_without_warnings(formula, make_hard_problem(seed, family), family=family)
        assert model.deviance <= model.null_deviance
        assert model.edf.between(-1e-6, 9).all()

"""Generalized estimating equations: against geepack, and against their definition."""

import numpy as np
import pandas as pd
import pytest
from panel import PANEL, assert_same_fit, fit_panel, make_grouped_data, select_cases
from scipy import optimize

from bigglm.errors import DataError

CORRELATIONS = ["exchangeable", "ar1(t)"]


@select_cases("gee")
def test_against_geepack(case):
    model = fit_panel(**case["asked"])
    assert np.abs((model.coef - case["coef"]) / case["error"]).max() < 1e-6
    np.testing.assert_allclose(model.std_error, case["error"], rtol=1e-6)
    assert model.working_correlation == pytest.approx(case["alpha"], abs=1e-7)
    assert model.dispersion == pytest.approx(case["dispersion"], rel=1e-7)


def assert_solves_estimating_equations(data, correlation, formula="y ~ x", x=None):
    """Check a weighted linear GEE against the estimating equations on dense matrices."""
    model = fit_panel(formula, data, cluster="g", correlation=correlation, weights="w")
    x = np.column_stack([np.ones(len(data)), data.x]) if x is None else x
    sqrt_weights, t, alpha = (
        np.sqrt(data.w.to_numpy()),
        data.t.to_numpy(),
        model.working_correlation,
    )
    residuals, x = (data.y.to_numpy() - x @ model.coef) * sqrt_weights, x * sqrt_weights[:, None]
    bread, scores, products, lags = 0, [], [], []
    for indices in data.groupby("g").indices.values():
        lag_matrix = (
            np.abs(t[indices] - t[indices, None])
            if "ar1" in correlation
            else 1 - np.eye(len(indices))
        )
        weighted_x = np.linalg.solve(alpha**lag_matrix, x[indices])
        bread, pairs = bread + x[indices].T @ weighted_x, np.triu_indices(len(indices), 1)
        scores.append(residuals[indices] @ weighted_x)
        products.append(
            np.outer(residuals[indices], residuals[indices])[pairs] / np.mean(residuals**2)
        )
        lags.append(lag_matrix[pairs])
    influence = np.array(scores) @ np.linalg.inv(bread)
    np.testing.assert_allclose(model.std_error, np.linalg.norm(influence, axis=0), rtol=1e-5)
    assert np.abs(influence.sum(axis=0) / model.std_error).max() < 1e-5
    products, lags = np.concatenate(products), np.concatenate(lags)
    optimum = optimize.minimize_scalar(
        lambda value: np.sum((products - value**lags) ** 2),
        bounds=(-0.999 * (lags % 1 == 0).all(), 0.999),
        options={"xatol": 1e-10},
    )
    assert alpha == pytest.approx(optimum.x, abs=1e-6)
    return model


@pytest.mark.parametrize("correlation", CORRELATIONS)
def test_weights_singletons_time_gaps_and_large_cluster(correlation):
    assert_solves_estimating_equations(PANEL, correlation)
    is_large_cluster = PANEL.g < 45
    data = PANEL.assign(
        g=PANEL.g.mask(is_large_cluster, 0), t=PANEL.t.mask(is_large_cluster, PANEL.row)
    )
    assert_solves_estimating_equations(data.assign(y=data.y + 2 * ~is_large_cluster), correlation)


@pytest.mark.parametrize("correlation", CORRELATIONS)
def test_negative_correlation(correlation):
    t, shock = 1 * (PANEL.row > 300), np.random.default_rng(0).normal(size=301)[PANEL.pair]
    data = PANEL.assign(g=PANEL.pair, t=t, y=PANEL.y + shock * (2 * t - 1))
    assert assert_solves_estimating_equations(data, correlation).working_correlation < -0.2


@pytest.mark.parametrize("time_scale", [0.37, 1, 30])
def test_fractional_times(time_scale):
    assert_solves_estimating_equations(
        PANEL.assign(t=(PANEL.t + PANEL.x / 2) * time_scale), "ar1(t)"
    )


@pytest.mark.parametrize("correlation", CORRELATIONS)
def test_high_cardinality_factor(correlation):
    data = make_grouped_data(2500, 600).assign(w=1.0, k=np.arange(2500) % 210)
    x = np.column_stack([np.ones(2500), data.x, np.eye(210)[data.k, 1:]])
    assert_solves_estimating_equations(data, correlation, "y ~ x + factor(k)", x)


@pytest.mark.parametrize(("dtype", "units_per_week"), [("date", 7), ("timestamp", 7 * 86400)])
def test_lags_are_days_for_dates_and_seconds_for_timestamps(dtype, units_per_week):
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * PANEL.t, "D")
    data, options = PANEL.assign(t=times.dt.date if dtype == "date" else times), {"cluster": "g"}
    model, weekly = (
        fit_panel("y ~ z", frame, correlation="ar1(t)", **options) for frame in (data, PANEL)
    )
    assert_same_fit(model, weekly, 1e-6)
    assert model.working_correlation**units_per_week == pytest.approx(weekly.working_correlation)


@pytest.mark.parametrize("correlation", CORRELATIONS)
def test_singleton_clusters_give_glm_with_robust_errors(correlation):
    model = fit_panel("event ~ z", family="binomial", cluster="row", correlation=correlation)
    assert_same_fit(model, fit_panel("event ~ z", family="binomial", cov="HC0"), 1e-6)
    assert model.working_correlation == 0


@pytest.mark.parametrize("correlation", CORRELATIONS)
def test_missing_values_aliased_columns_and_a_perfect_fit(correlation):
    options = {"cluster": "g", "correlation": correlation}
    model = fit_panel("y ~ gappy + x + I(2 * x)", **options)
    expected = fit_panel("y ~ gappy + x", PANEL.dropna(), **options)
    assert list(model.aliased) == ["I(2 * x)"]
    np.testing.assert_allclose(model.table().dropna(), expected.table(), rtol=1e-5, atol=1e-9)
    np.testing.assert_allclose(fit_panel("I(1 + 2 * x) ~ x", **options).coef, [1, 2])


def test_invalid_data_is_rejected():
    with pytest.raises(DataError, match="same t"):
        fit_panel("y ~ x", PANEL.assign(t=1), cluster="g", correlation="ar1(t)")
    with pytest.raises(DataError, match="at least two"):
        fit_panel("y ~ x", PANEL.assign(g=1), cluster="g", correlation="exchangeable")
    data = PANEL.assign(event=PANEL.event * (PANEL.f != "c"))
    with pytest.raises(DataError, match="fitted perfectly"):
        fit_panel("event ~ f", data, family="binomial", cluster="g", correlation="exchangeable")

"""Effects, residuals, influence, intervals and tests agree with r/make_effects_answers.R."""

import contextlib
import functools
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from paths import R_DIRECTORY

import bigglm

ANSWERS = json.loads((R_DIRECTORY / "effects_answers.json").read_text())
CASES, ROW_INDICES = ANSWERS["cases"], ANSWERS["rows"]
POLICIES = pd.read_csv(R_DIRECTORY / "policies.csv")
parametrize_cases = pytest.mark.parametrize("name", CASES)


@functools.cache
def get_fitted_model(name):
    return bigglm.fit(data=POLICIES, **CASES[name]["arguments"])


def to_float_array(values):
    return np.array(values, dtype=float)


def get_zero_weight_mask(name):
    arguments = CASES[name]["arguments"]
    columns = [arguments[key] for key in ("weights", "freq_weights") if key in arguments]
    return (POLICIES.loc[ROW_INDICES, columns] == 0).any(axis=1).to_numpy()


@parametrize_cases
@pytest.mark.parametrize(("at", "key"), [("average", "effects"), ("means", "at_means")])
def test_marginal_effects(name, at, key):
    expected = pd.DataFrame(CASES[name][key], index=["estimate", "std_error"]).T
    # Each level of a has one altitude, so neither can change while the other is held fixed.
    non_estimable = ["a[east]", "a[north]", "a[south]", "altitude"] if name == "aliased" else []
    if non_estimable and at == "means":  # the modal level does not have the mean altitude
        non_estimable = list(expected.index)
    warns = pytest.warns(bigglm.InferenceWarning, match="non-estimable")
    with warns if non_estimable else contextlib.nullcontext():
        table = get_fitted_model(name).marginal_effects(POLICIES, at=at)
    assert sorted(table.index) == sorted(expected.index)
    assert set(table.index[table["estimate"].isna()]) == set(non_estimable)
    expected = expected.drop(non_estimable)
    table = table.loc[expected.index]
    assert_allclose(table["std_error"], expected["std_error"], rtol=1e-5)
    assert (abs(table["estimate"] - expected["estimate"]) <= 1e-5 * expected["std_error"]).all()


@parametrize_cases
@pytest.mark.parametrize("residual_type", ["deviance", "pearson", "response", "working"])
def test_residuals(name, residual_type):
    actual = get_fitted_model(name).residuals(POLICIES, residual_type)[ROW_INDICES].to_numpy()
    # R's fit of repeated rows omits the rows of zero frequency.
    comparable = ~get_zero_weight_mask(name) if name == "frequencies" else slice(None)
    assert_allclose(
        actual[comparable],
        to_float_array(CASES[name]["residuals"][residual_type])[comparable],
        atol=1e-6,
    )


@parametrize_cases
def test_influence(name):
    expected = to_float_array(CASES[name]["influence"])
    expected[get_zero_weight_mask(name)] = 0
    assert_allclose(
        get_fitted_model(name).influence(POLICIES).loc[ROW_INDICES], expected, rtol=1e-5, atol=1e-10
    )


@parametrize_cases
def test_confidence_intervals(name):
    actual = get_fitted_model(name).predict(
        POLICIES.loc[ROW_INDICES], interval="confidence", level=0.9
    )
    assert list(actual) == ["prediction", "conf_low", "conf_high"]
    assert list(actual.index) == ROW_INDICES
    assert_allclose(actual, to_float_array(CASES[name]["interval"]), rtol=1e-6)


def test_prediction_intervals():
    model = bigglm.fit("y ~ a + x * z", POLICIES, weights="w")
    actual = model.predict(POLICIES.loc[ROW_INDICES], interval="prediction", level=0.9)
    assert_allclose(actual, ANSWERS["prediction"], rtol=1e-9)


@pytest.mark.parametrize("name", [name for name in CASES if "gvif" in CASES[name]])
def test_vif_and_wald(name):
    model, wald = get_fitted_model(name), CASES[name]["wald"]
    assert_allclose(model.vif()["gvif"], CASES[name]["gvif"], rtol=1e-5)
    actual = model.wald_test(wald["rows"])
    assert_allclose(actual["statistic"], wald["answer"][0], rtol=1e-5)
    assert_allclose(actual["p_value"], wald["answer"][1], rtol=1e-3)
    assert actual["df"] == 2


@pytest.mark.parametrize("name", ["poisson", "frequencies"])
def test_overdispersion(name):
    actual = get_fitted_model(name).overdispersion_test(POLICIES)[
        ["dispersion", "statistic", "p_value"]
    ]
    assert_allclose(actual, CASES[name]["overdispersion"], rtol=1e-5)

"""Robust errors and analyses of deviance agree with r/make_robust_answers.R."""

import contextlib
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from paths import R_DIRECTORY

import bigglm
from bigglm.fitting.extensions import robust_covariance

CASES = json.loads((R_DIRECTORY / "robust_answers.json").read_text())["cases"]
POLICIES = pd.read_csv(R_DIRECTORY / "policies.csv")
parametrize_cases = pytest.mark.parametrize("name", CASES)


def fit_case(name, **options):
    return bigglm.fit(data=POLICIES, client=False, **CASES[name]["arguments"], **options)


@parametrize_cases
@pytest.mark.parametrize("shuffled", [False, True])
def test_covariances(name, shuffled, monkeypatch):
    if shuffled:
        monkeypatch.setattr(robust_covariance, "_MAX_UNSHUFFLED_VALUE_COUNT", 0)
    for expected in CASES[name]["covariances"]:
        if shuffled and "cluster" not in expected["arguments"]:
            continue
        has_negative_variance = min(expected["variances"]) < 0
        warns = pytest.warns(bigglm.InferenceWarning, match="zero or negative")
        with warns if has_negative_variance else contextlib.nullcontext():
            model = fit_case(name, **expected["arguments"])
        cov = model.cov.drop(index=model.aliased, columns=model.aliased).to_numpy()
        actual_values, expected_values = (
            [*np.diag(cov), cov.sum()],
            [*expected["variances"], expected["total"]],
        )
        assert_allclose(
            actual_values, expected_values, rtol=1e-5, err_msg=str(expected["arguments"])
        )


@parametrize_cases
def test_anova(name):
    model = fit_case(name)
    for anova_type, rows in CASES[name]["anova"].items():
        degrees_of_freedom, deviance, p_value = np.array(rows, dtype=float).T
        table = model.anova(POLICIES, type=int(anova_type))
        assert list(table["df"]) == list(degrees_of_freedom)
        assert_allclose(table["deviance"], deviance, rtol=1e-6, atol=1e-5)
        assert_allclose(table["p_value"], p_value, rtol=1e-3)

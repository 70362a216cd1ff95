"""Inference for the extended model types agrees with r/make_kinds_answers.R."""

import json

import numpy as np
import pytest
from fitted_models import get_fitted_model, load_kinds_data
from numpy.testing import assert_allclose
from paths import R_DIRECTORY
from scipy import stats

import bigglm

ANSWERS = json.loads((R_DIRECTORY / "kinds_answers.json").read_text())


def compute_link_std_error(model):
    actual = model.predict(load_kinds_data().head(10), "link", interval="confidence")
    return (actual["conf_high"] - actual["prediction"]) / stats.norm.ppf(0.975)


def compute_likelihood_ratio(model):
    smaller = bigglm.fit("size ~ x + z + f + (1 | g)", load_kinds_data())
    return bigglm.compare(smaller, model)["statistic"].iloc[1]


STATISTICS = {
    "chances": lambda model: model.predict(load_kinds_data().head(10)),
    "response": lambda model: model.residuals(load_kinds_data().head(10), "response"),
    "odds": lambda model: model.relativities().query("std_error > 0")["estimate"],
    "accuracy": lambda model: model.evaluate(load_kinds_data())["accuracy"],
    "wald": lambda model: model.wald_test("f")["statistic"],
    "anova": lambda model: model.anova(load_kinds_data())["deviance"],
    "vif": lambda model: model.vif()["gvif"],
    "leverage": lambda model: model.influence(load_kinds_data().head(10))["leverage"],
    "cooks": lambda model: model.influence(load_kinds_data().head(10))["cooks_distance"],
    "link_error": compute_link_std_error,
    "ratio": compute_likelihood_ratio,
}
CASES = [
    (model_type, name)
    for model_type in ANSWERS
    for name in ANSWERS[model_type]
    if name in STATISTICS
]


@pytest.mark.parametrize(("model_type", "name"), CASES)
def test_agrees_with_r(model_type, name):
    # R's general-purpose optimizers and numerical Hessians are accurate to about four digits.
    assert_allclose(
        STATISTICS[name](get_fitted_model(model_type)), ANSWERS[model_type][name], rtol=2e-4
    )


def test_smooth_wald_test_matches_mgcv():
    (df, statistic), actual = (
        ANSWERS["smooth"]["test"],
        get_fitted_model("smooth").wald_test("s(z)"),
    )
    assert actual["df"] == np.ceil(df - 0.05)
    assert actual["statistic"] == pytest.approx(statistic, rel=0.03)

"""Estimated family parameters, categorical families and penalties agree with R."""

import json

import numpy as np
import pandas as pd
import pytest
from paths import R_DIRECTORY
from synthetic import write_parts

import bigglm
from bigglm import ElasticNet

ANSWERS = json.loads((R_DIRECTORY / "family_answers.json").read_text())
TERMS, PENALIZED_TERMS = "a + x + offset(log(exposure))", "a + x + z + age"
POISSON = {"family": "poisson", "weights": "w"}
BINOMIAL = {"family": "binomial", "weights": "w"}
FIRTH = {"family": "binomial", "penalty": "firth"}
BOUNDS = {"a": (0, None), "x": (None, 0.1)}
CASES = {
    "negative_binomial": (f"lumpy ~ {TERMS}", {"family": "negative_binomial", "weights": "w"}),
    "tweedie": (f"loss ~ {TERMS}", {"family": "tweedie", "weights": "w"}),
    "quasi": ("cost ~ a + x", {"family": "quasi(3)", "weights": "w"}),
    "multinomial": ("b ~ a + x", {"family": "multinomial", "weights": "w"}),
    **{
        f"ordinal_{link}": (f"band ~ {TERMS}", {"family": "ordinal", "link": link, "weights": "w"})
        for link in ("logit", "probit", "cloglog", "loglog")
    },
    "firth_logit": ("cbind(wins, trials - wins) ~ a + x", FIRTH),
    "firth_probit": (f"hit ~ {TERMS}", FIRTH | {"link": "probit"}),
    "firth_poisson": (f"count ~ {TERMS}", FIRTH | {"family": "poisson"}),
    "firth_separated": ("I(x > 0) ~ a + x", FIRTH),
    "lasso": (f"y ~ {PENALIZED_TERMS}", {"weights": "w", "penalty": "lasso(0.05)"}),
    "elastic_net": (
        f"count ~ {PENALIZED_TERMS} + offset(log(exposure))",
        POISSON | {"penalty": ElasticNet(0.05, 0.4)},
    ),
    "ridge": (f"hit ~ {PENALIZED_TERMS}", BINOMIAL | {"penalty": "ridge(0.05)"}),
    "unstandardized": (
        f"hit ~ {PENALIZED_TERMS}",
        BINOMIAL | {"penalty": ElasticNet(0.01, 1, False)},
    ),
    "factors": (
        f"count ~ {PENALIZED_TERMS}",
        POISSON | {"penalty": ElasticNet(0.05, factors={"a": 2, "x": 0})},
    ),
    "bounded": (
        f"count ~ {PENALIZED_TERMS}",
        POISSON | {"penalty": "lasso(0.01)", "bounds": BOUNDS},
    ),
    "no_intercept": ("count ~ 0 + x + z + age", POISSON | {"penalty": "lasso(0.05)"}),
}
TOLERANCES = {"std_error": 1e-5, "deviance": 1e-9, "loglik": 1e-9}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    frame = pd.read_csv(R_DIRECTORY / "policies.csv")
    frame = frame.assign(band=np.digitize(frame.y, [2, 3, 4]), lumpy=frame["count"] * frame.freq)
    return str(write_parts(tmp_path_factory.mktemp("policies"), frame, 3))


@pytest.mark.parametrize("name", CASES)
def test_fit_matches_r(name, data_directory):
    formula, options = CASES[name]
    model, expected = bigglm.fit(formula, data_directory, **options), dict(ANSWERS[name])
    coef = np.array(expected.pop("coef"))
    np.testing.assert_allclose(model.coef, coef, rtol=1e-6, atol=1e-7)
    np.testing.assert_array_equal(model.coef == 0, coef == 0)
    for attribute, value in expected.items():
        actual = getattr(model.family if attribute in ("theta", "power") else model, attribute)
        # A deviance that the fit does not minimize is only as accurate as the estimates.
        is_stationary = attribute != "deviance" or not name.startswith(("firth", "negative"))
        tolerance = TOLERANCES.get(attribute, 1e-6) if is_stationary else 1e-7
        np.testing.assert_allclose(actual, value, rtol=tolerance, err_msg=attribute)


def test_path_matches_glmnet(data_directory):
    penalty = ElasticNet("path", alphas=15)
    path = bigglm.fit(f"count ~ {PENALIZED_TERMS}", data_directory, **POISSON, penalty=penalty).path
    np.testing.assert_allclose(path.index, ANSWERS["path"]["alphas"], rtol=1e-7)
    np.testing.assert_allclose(path, ANSWERS["path"]["coef"], atol=1e-7)
